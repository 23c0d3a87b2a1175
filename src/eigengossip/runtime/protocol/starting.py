"""Waiting for other sites, which start in any order."""

import logging
import math
from collections.abc import Iterable

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.protocol.linking import Linking
from eigengossip.runtime.protocol.messages import READY
from eigengossip.runtime.protocol.state import GRACE, State

_LOOK_SECONDS, _FIRST_NOTICE, _NOTICE_SECONDS = 1.0, 5.0, 30.0


class Wait:
    """A wait for other sites, which logs who they are and what has been seen of them."""

    def __init__(self, state: State, *, start: bool = False) -> None:
        self._state, self._start, self._said = state, start, ""
        self._level = logging.WARNING if start and state.job.kind == "site" else logging.INFO
        self._began = self._looked = state.now
        self._notice = state.now + (_FIRST_NOTICE if start else _NOTICE_SECONDS)

    def check(self, sites: Iterable[int], limit: float | None = None) -> None:
        """Tell the user now and then, and raise `PeerError` once it has lasted too long."""
        state = self._state
        late = limit is not None and state.now - self._began > limit
        if not late and state.now - self._looked < _LOOK_SECONDS:
            return
        sites, self._looked = sorted(sites), state.now
        who = "; and for ".join(map(self._describe, sites))
        if late:
            raise PeerError(
                f"{state.name} waited {limit:g} s for {who}. Start all with the same sites and the "
                "same key, and open the port of each that has an address.",
                sites,
            )
        news = (
            who != self._said and self._start and not state.call_outcomes.keys().isdisjoint(sites)
        )
        if news or state.now > self._notice:
            self._notice, self._said = state.now + _NOTICE_SECONDS, who
            state.log(f"is waiting for {who}", self._level)

    def _describe(self, site: int) -> str:
        state, who = self._state, f"{self._state.job.kind} {site}"
        places = " or ".join(state.addresses_of(site))
        who += f" at {places}" if places else ""
        if site in state.directory.view.reachable:
            return f"{who}, which is connected"
        usual = "has not answered yet" if places else "only dials out, and has not called"
        if site not in state.call_outcomes and state.now - state.wrong_key_at < 120:
            usual += ", unless it was the one with a wrong key"
        return f"{who}, which {state.call_outcomes.get(site, usual)}"


class Stage:
    """A stage of the start, in a job whose sites may come and go.

    It is over once ``least`` sites have come, and all that have are agreed on their models. If the
    job is running already, it is over once this site has that job's model.
    """

    def __init__(self, state: State, linking: Linking, stage: int, least: int, limit: float):
        self._state, self._linking, self._wait = state, linking, Wait(state, start=True)
        self._stage, self._least, self._limit = stage, least, limit
        self._enough_since = math.inf

    def is_over(self) -> bool:
        """Return whether this site may go on."""
        state, stage, view = self._state, self._stage, self._state.directory.view
        if state.now > state.deadline:
            return True
        neighbours = set(state.job.overlay.neighbours[state.site])
        records = [view.records[site] for site in view.reachable]
        running = {it.site for it in records if it.running}
        missing = set(range(state.n)) - view.reachable
        ahead = any(it.stage > stage for it in records)
        if not (running or ahead) and (len(records) < self._least or self._linking.contested):
            self._wait.check(neighbours & missing or missing, self._limit or None)
            self._enough_since = math.inf
            return False
        self._enough_since = min(self._enough_since, state.now)
        waited = state.now - self._enough_since
        if waited > state.stall_timeout:
            return True
        if stage < READY and running:
            return any(it.running for it in state.neighbours.values())
        if ahead:
            return True
        due = neighbours & view.reachable if waited < GRACE else set()
        agreed = (due | state.neighbours.keys()) - running <= state.paired.keys()
        if running:
            return bool(running & view.present) and (agreed or waited > GRACE / 5)
        early = bool(missing) and stage == 1 and waited < GRACE
        together = all(it.stage == stage and it.site in view.present for it in records)
        unlinked = (it for it in state.job.overlay.links - view.links if view.reachable >= set(it))
        early = early or (stage == READY and waited < 2 * GRACE and any(unlinked))
        return agreed and together and not early
