"""Transfers between given sites, and collective calls among whichever sites are present.

Each site says in its record that it waits for a collective call. When all do, the lowest names the
tree along which they will talk. A site that is about to step, and is yet to be paired, is awaited
too. So is one that was present a moment ago, as it may only be behind a gap that is about to be
bridged. A site that finds the call under way without it, or over, makes it alone.
"""

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.protocol.events import LEFT, Call, Receipt
from eigengossip.runtime.protocol.link import Link
from eigengossip.runtime.protocol.membership import Membership
from eigengossip.runtime.protocol.messages import READY, Data, Ready
from eigengossip.runtime.protocol.starting import Wait
from eigengossip.runtime.protocol.state import State

_HELD_UP = 0.05  # the seconds after which a site that waits in a step says so at once


def peer_error(kind: str, own: int, nodes: list[int], purpose: str, waited: float = 0) -> PeerError:
    """Return the error of a transfer that has ``waited`` in vain, or else has been cut off."""
    who = " or ".join(f"{kind} {node}" for node in nodes)
    text = f"lost its connection to {who} in {purpose}; see that {kind}'s log"
    if waited:
        text = (
            f"waited {waited:g} s for {who} in {purpose}; that {kind} is frozen, held up or at "
            "another call, so see its log, or raise the timeout"
        )
    return PeerError(f"{kind.title()} {own} {text}.", nodes)


class Collectives:
    """A site's transfers and collective calls."""

    def __init__(self, state: State, membership: Membership) -> None:
        self._state, self._membership = state, membership
        self._inbox: dict[tuple[int, int], deque[Any]] = {}  # by site and tag
        self._ready: set[tuple[int, int]] = set()
        self._held: dict[tuple[int, int], Any] = {}

    def arrived(self, link: Link, message: Data, payload: Any) -> None:
        """Keep a payload until it is fetched."""
        self._inbox.setdefault((link.site, message.tag), deque()).append(payload)

    def expect(self, tag: int, senders: Collection[int]) -> None:
        """Tell some sites that they may send what they hold back for a tag."""
        for site in self._state.neighbours.keys() & senders:
            self._state.send(self._state.neighbours[site], Ready(tag))

    def ready(self, link: Link, ready: Ready) -> None:
        """Send what has been held back, or note that it need not be."""
        if (held := self._held.pop((link.site, ready.tag), None)) is None:
            self._ready.add((link.site, ready.tag))
        else:
            self._send(link, ready.tag, held)

    def post(self, tag: int, payloads: Mapping[int, Any], *, held: bool = False) -> None:
        """Send each site its payload: now, or once it expects that if it is ``held``."""
        for site in self._state.neighbours.keys() & payloads.keys():
            if not held or (site, tag) in self._ready:
                self._ready.discard((site, tag))
                self._send(self._state.neighbours[site], tag, payloads[site])
            else:
                self._held[site, tag] = payloads[site]
        self.progress()

    def fetch(
        self,
        tag: int,
        posted: Mapping[int, Any],
        senders: Collection[int],
        purpose: str,
        limit: float,
    ) -> Call[dict[int, Any]]:
        """Wait until what was posted has gone, and return the senders' payloads.

        In an elastic job, a sender that has dropped out is left out. Otherwise that raises
        `PeerError`, as does a job in which nothing has moved for ``limit`` seconds.
        """
        state, began = self._state, self._state.now
        wait, told = Wait(state), state.job.elastic
        while True:
            missing = [site for site in senders if (site, tag) not in self._inbox]
            links, stuck = state.neighbours, state.now - max(began, state.progressed) > limit
            awaited = [site for site, it in posted.items() if self._is_unsent(site, tag, it)]
            if state.job.elastic:
                awaited += [it for it in missing if it in links and self._takes_part(links[it])]
                state.drop_stalled(links[site] for site in awaited)
                for site in {*awaited} & links.keys() if stuck else ():
                    state.close(links[site], "is at another call")
            else:
                awaited += missing
                self._require(missing, posted, purpose)
                if awaited and stuck:
                    raise peer_error(state.job.kind, state.site, awaited[:1], purpose, limit)
            if not awaited:
                break
            if not told and state.now - began > _HELD_UP:
                told = True
                state.send_heartbeat()
            wait.check(awaited)
            yield None
        return {site: self._pop(site, tag) for site in senders if site not in missing}

    def progress(self, heard: int | None = None) -> None:
        """Advance the job's Lamport clock: by one, or to what was ``heard`` from a neighbour."""
        state, own = self._state, self._state.heartbeat.progress
        if heard is None or heard > own:
            self._membership.advertise(progress=own + 1 if heard is None else heard)
            state.progressed = state.now

    def stepping(self, step: tuple[int, int] | None) -> None:
        """Note the epoch and the round of the step that is under way, if one is."""
        self._membership.advertise(stepping=step)
        self.progress()

    def held_up(self, epoch: int) -> int:
        """Return the latest round whose step a neighbour is known to have begun, or -1."""
        steps = (link.heartbeat.stepping for link in self._state.neighbours.values())
        return max((it[1] for it in steps if it and it[0] == epoch), default=-1)

    def enter_collective(self, purpose: str) -> Call[tuple[int, tuple[tuple[int, int], ...]]]:
        """Wait for the sites that are present, and return the call's number and its tree."""
        state, wait = self._state, Wait(self._state)
        state.send_heartbeat()  # By the clock, the others then skip to this round.
        yield from self._membership.sync_models(lambda: self._all_arrived(purpose, wait))
        for site in range(state.n) if state.own.running else ():
            if site not in state.directory.view.present:
                self._membership.mark_lost(site, purpose)
        return state.own.collective, state.own.tree or ()

    def leave_collective(self) -> None:
        """End a collective call, and drop the payloads of those who were too late for it."""
        self._inbox.clear()
        self._state.publish(purpose="")

    def _all_arrived(self, purpose: str, wait: Wait) -> bool:
        state, view, own = self._state, self._state.directory.view, self._state.own
        alone = state.deadline < float("inf")
        others = [] if alone else [view.records[site] for site in view.present - {own.site}]
        unpaired = () if alone or not own.running else view.reachable - view.present
        records = (view.records[site] for site in unpaired)
        rejoining = [it for it in records if it.running or it.stage == READY]
        number = max(
            [own.collective + (not own.waits), *(it.collective for it in others if it.waits)]
        )
        absent = [it.site for it in others if it.collective < number or not it.waits]
        absent += [it.site for it in rejoining if not it.stalled]
        absent += () if alone else self._membership.just_lost()
        tree = None
        if begun := [it for it in others if it.collective >= number and not it.waits]:
            trees = (it.tree for it in begun if it.collective == number and it.tree)
            tree = next((it for it in trees if any(own.site in edge for edge in it)), ())
            number = number if tree else max(it.collective for it in begun)
            if not tree:
                state.log(f"is too late for {purpose}, and has only its own model", warns=True)
        elif absent:
            wait.check(absent)
        elif all(it.site > own.site for it in others):
            tree = tuple(view.tree({it.site for it in others if it.purpose == purpose}).items())
        state.publish(collective=number, purpose=purpose, tree=tree)
        return tree is not None

    def _takes_part(self, link: Link) -> bool:
        own, record = self._state.own, link.record
        if not (link.paired and record):
            return False
        if (
            record.collective < own.collective
        ):  # The tree has come by a quicker way than its record.
            return True
        if not record.purpose:
            return False
        if record.waits:
            return record.collective == own.collective
        return (record.collective, record.tree) == (own.collective, own.tree)

    def _is_unsent(self, site: int, tag: int, payload: Any) -> bool:
        if (site, tag) in self._held:
            return site not in self._state.end_reasons
        link = self._state.neighbours.get(site)
        return bool(link and id(payload) in link.unsent)

    def _require(self, missing: list[int], posted: Collection[int], purpose: str) -> None:
        """Raise `PeerError` if a site is lost whose payload is missing, or that was sent one."""
        state = self._state
        for site in [*missing, *(it for it in posted if state.end_reasons.get(it) != LEFT)]:
            if site in state.end_reasons or site not in state.neighbours:
                reason = state.end_reasons.get(site, LEFT)
                raise peer_error(state.job.kind, state.site, [site], f"{purpose}, which {reason}")

    def _send(self, link: Link, tag: int, payload: Any) -> None:
        """In an elastic job, a payload must arrive before its sender leaves the collective call."""
        receipt = Receipt.DELIVERED if self._state.job.elastic else Receipt.COPIED
        self._state.send(link, Data(tag), payload, receipt)

    def _pop(self, site: int, tag: int) -> Any:
        payload = (queue := self._inbox[site, tag]).popleft()
        if not queue:
            del self._inbox[site, tag]
        return payload
