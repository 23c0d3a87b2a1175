"""How a job starts, with sites that come in any order."""

import logging
from collections.abc import Callable, Iterable

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.protocol.events import Call
from eigengossip.runtime.protocol.linking import Linking
from eigengossip.runtime.protocol.membership import Membership
from eigengossip.runtime.protocol.messages import READY
from eigengossip.runtime.protocol.state import GRACE, State

_LOOK_SECONDS, _FIRST_NOTICE, _NOTICE_SECONDS = 1.0, 5.0, 30.0


class Wait:
    """A wait for other sites, which says who they are and what has been seen of them."""

    def __init__(self, state: State, linking: Linking, *, start: bool) -> None:
        self._state, self._linking, self._start, self._said = state, linking, start, ""
        self._level = logging.WARNING if start and state.job.kind == "site" else logging.INFO
        self._began, self._told = state.now, state.now - (_NOTICE_SECONDS - _FIRST_NOTICE) * start
        self._looked = self._began

    def check(self, sites: Iterable[int], limit: float | None = None) -> None:
        """Tell the user now and then, and raise `PeerError` once it has lasted too long."""
        state = self._state
        late = limit is not None and state.now - self._began > limit
        if not late and state.now - self._looked < _LOOK_SECONDS:
            return
        sites, self._looked = sorted(sites), state.now
        who = "; and for ".join(map(self._linking.describe, sites))
        if late:
            raise PeerError(
                f"{state.name} waited {limit:g} s for {who}. Start all with the same sites and the "
                "same key, and open the port of each that has an address.",
                sites,
            )
        news = who != self._said and self._start and not state.seen.keys().isdisjoint(sites)
        if news or state.now - self._told > _NOTICE_SECONDS:
            self._told, self._said = state.now, who
            state.log(f"is waiting for {who}", self._level)


def connect(state: State, linking: Linking, limit: float) -> Call[None]:
    """Wait for all neighbours, in a job that needs every site."""
    wait = Wait(state, linking, start=True)
    while missing := set(state.job.layout.neighbours[state.site]) - state.neighbours.keys():
        if state.disagreements:
            raise ValueError(state.disagreements[0])
        wait.check(missing, limit)
        yield None
    state.publish(running=True)


def agree(
    state: State, linking: Linking, membership: Membership, stage: int, least: int, limit: float
) -> Call[None]:
    """Go through a stage of the start, in a job whose sites may come and go.

    It is over once ``least`` sites have come, and all that have are agreed on their models. If the
    job is running already, it is over once this site has what that has.
    """
    membership.enter(stage)
    over = _stage(state, linking, stage, least, limit)
    yield from membership.attend(lambda: state.now > state.deadline or over())
    if stage == READY:
        membership.taken_at = None
        state.publish(running=True)


def _stage(
    state: State, linking: Linking, stage: int, least: int, limit: float
) -> Callable[[], bool]:
    enough_since, wait = None, Wait(state, linking, start=True)

    def over() -> bool:
        nonlocal enough_since
        view, neighbours = state.directory.view, set(state.job.layout.neighbours[state.site])
        records = [view.records[site] for site in view.reachable]
        running = {it.site for it in records if it.running}
        missing = set(range(state.n)) - view.reachable
        ahead = any(it.stage > stage for it in records)
        if not (running or ahead) and (len(records) < least or linking.contested):
            wait.check(neighbours & missing or missing, limit or None)
            enough_since = None
            return False
        enough_since = state.now if enough_since is None else enough_since
        waited = state.now - enough_since
        if waited > state.patience:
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
        unlinked = (it for it in state.job.layout.links - view.links if view.reachable >= set(it))
        early = early or (stage == READY and waited < 2 * GRACE and any(unlinked))
        return agreed and together and not early

    return over
