"""The protocol of one site: events and the time go in, and actions come out."""

from collections.abc import Callable
from random import Random
from typing import Any, TypeVar

from eigengossip.runtime.protocol import events as e
from eigengossip.runtime.protocol import messages as m
from eigengossip.runtime.protocol.collectives import Collectives
from eigengossip.runtime.protocol.events import Call
from eigengossip.runtime.protocol.exchanges import Exchanges
from eigengossip.runtime.protocol.link import Link, Phase
from eigengossip.runtime.protocol.linking import Linking
from eigengossip.runtime.protocol.membership import Membership
from eigengossip.runtime.protocol.polls import Polls
from eigengossip.runtime.protocol.positions import Positions
from eigengossip.runtime.protocol.starting import Stage, Wait
from eigengossip.runtime.protocol.state import Job, State
from eigengossip.runtime.protocol.version import ModelVersion

T = TypeVar("T")
_MAINTENANCE_SECONDS = 0.1
_SHUTDOWN_SECONDS = 2.0


class Protocol:
    """One site's part.

    The network passes each event to `handle`, and a `Tick` after each batch and whenever `due`. The
    training thread uses `membership`, `exchanges` and `collectives`. What may have to wait is a
    generator, which it drives by `resume`.
    """

    def __init__(self, job: Job, version: ModelVersion, random: Random, now: float) -> None:
        self.state = state = State(job, version, random, now)
        self.linking = Linking(state)
        self.membership = Membership(state)
        self.exchanges = Exchanges(state, self.membership)
        self.collectives = Collectives(state, self.membership)
        self.polls, self.positions = Polls(state), Positions(state)
        self._last_heartbeat = self._maintained = now

    @property
    def due(self) -> float:
        """When the next `Tick` is needed."""
        state = self.state
        calling = (
            state.call_outcomes or len(state.links) > len(state.neighbours) or not state.own.running
        )
        beat = self._last_heartbeat + state.job.heartbeat_interval
        return min(beat, self._maintained + _MAINTENANCE_SECONDS) if calling else beat

    def handle(self, event: e.Event, now: float) -> list[e.Action]:
        """Take an event, and return all that is to be done."""
        state = self.state
        self._set_clock(now)
        if isinstance(event, e.Tick):
            self._tick()
        elif isinstance(event, e.Opened):
            self.linking.opened(event)
        elif isinstance(event, e.WrongKey):
            self.linking.wrong_key()
        elif link := state.links.get(event.link):
            self._on_link(link, event)
        elif isinstance(event, e.Ended) and event.fatal:
            state.disagree(f"a site that has called {event.reason}.")
        actions, state.actions = state.actions, []
        return actions

    def resume(self, call: Call[T], now: float) -> e.Task | None:
        """Advance a call of the training thread, which raises StopIteration with its result."""
        self._set_clock(now)
        self.state.active = now
        if self.state.changed:
            self._review()
        return next(call)

    def connect(self, limit: float) -> Call[None]:
        """Wait for all neighbours, in a job that needs every site."""
        state, wait = self.state, Wait(self.state, start=True)
        while missing := set(state.job.overlay.neighbours[state.site]) - state.neighbours.keys():
            if state.disagreements:
                raise ValueError(state.disagreements[0])
            wait.check(missing, limit)
            yield None
        state.publish(running=True)

    def agree(self, stage: int, least: int, limit: float) -> Call[None]:
        """Agree with the others on the model to start from, at some `Stage` of the start."""
        self.membership.enter(stage)
        is_over = Stage(self.state, self.linking, stage, least, limit).is_over
        yield from self.membership.sync_models(is_over)
        if stage == m.READY:
            self.membership.taken_at = None
            self.state.publish(running=True)

    def begin_shutdown(self) -> None:
        """Stop waiting for other sites soon, as this one has been told to stop."""
        self.state.deadline = min(self.state.deadline, self.state.now + _SHUTDOWN_SECONDS)

    def leave(self, limit: float) -> Call[None]:
        """Leave, once what was sent has arrived and no other site depends on this one as a relay.

        It gives up waiting when nothing has moved for ``limit`` seconds.
        """
        state, began = self.state, self.state.now
        links = state.neighbours.values()

        def wait(busy: Callable[[], bool]) -> Call[None]:
            while busy() and state.now < min(max(began, state.progressed) + limit, state.deadline):
                yield None

        def relaying() -> bool:
            """Elastic sites can find another relay, except in the middle of a collective call."""
            records = [it.record for it in links if it.record]
            if state.job.elastic:
                records = [
                    it for it in records if it.purpose and it.collective <= state.own.collective
                ]
            return any(state.site in it.relayed.values() for it in records)

        state.leaving = True
        self.exchanges.match()
        yield from wait(lambda: state.job.elastic and relaying())
        self.polls.refresh()
        state.publish(left=True)
        state.flood()
        state.send_heartbeat()
        for link in links:
            state.send(link, m.Leave(), (), e.Receipt.DELIVERED)
        yield from wait(lambda: any(link.unsent for link in links) or relaying())
        for link in list(state.links.values()):
            state.close(link, "was left")

    def _set_clock(self, now: float) -> None:
        """Note the time. A pause of this process does not count as a neighbour's silence."""
        state = self.state
        if (pause := now - state.now) > 2 * state.job.heartbeat_interval:
            for link in state.links.values():
                link.heard += pause
            state.progressed += pause
            state.resumed = now if pause > state.job.suspect_timeout else state.resumed
            if pause > 0.75 * state.job.timeout:
                state.woke = now
        state.now = now

    def _on_link(self, link: Link, event: e.Received | e.Flowing | e.Sent | e.Ended) -> None:
        if isinstance(event, e.Ended):
            self.linking.ended(link, event)
            return
        link.heard = self.state.now
        if isinstance(event, e.Flowing):
            link.flowed = self.state.now
            self.collectives.progress()
        elif isinstance(event, e.Sent):
            link.unsent.remove(id(event.payload))
        elif link.phase is Phase.OPEN:
            self._receive(link, event.message, event.payload)
        elif isinstance(event.message, m.Hello) and link.phase is Phase.GREETING:
            self.linking.hello(link, event.message)
        elif isinstance(event.message, m.Accept) and link.phase is Phase.ACCEPTING:
            self.linking.accept(link)
        elif isinstance(event.message, m.StatusRequest) and link.phase is Phase.GREETING:
            self.polls.asked(link)
        elif isinstance(event.message, m.Refusal):
            self.linking.refusal(link, event.message)

    def _receive(self, link: Link, message: m.Message, payload: Any) -> None:
        state = self.state
        if isinstance(message, m.Offer | m.Decline | m.PairRequest | m.PairReply):
            if state.changed:
                self._follow_records()
            if message.incarnations[::-1] != link.pairing.incarnations:
                return
        match message:
            case m.Heartbeat():
                state.changed |= message.finite != link.heartbeat.finite
                link.heartbeat = message
                self.membership.follow_heartbeat(link, message)
                self.collectives.progress(message.progress)
            case m.Offer() if link.paired:
                self.exchanges.offered(link, message, payload)
            case m.Decline():
                self.exchanges.declined(link, message)
            case m.Ready():
                self.collectives.ready(link, message)
            case m.Data():
                self.collectives.arrived(link, message, payload)
            case m.Records():
                for record in message.records:
                    if record.site < state.n:
                        state.directory.learn(record, link.site)
                    if record.poll > state.own.poll:
                        self.polls.refresh(record.poll)
                if state.directory.duplicate:
                    self.linking.stop_as_duplicate()
                state.changed |= bool(state.directory.news)
            case m.RosterUpdate():
                state.grow(message.roster)
            case m.DataPositions():
                self.positions.advance(message.data, message.lanes, link)
            case m.PairRequest():
                link.pairing.request, state.changed = message, True
            case m.PairReply():
                self.membership.reply(link, message)
                state.changed = True
            case m.StateRequest():
                link.requested = True
            case m.StateTransfer():
                link.transfer = message, payload
            case m.Leave() if state.job.elastic:
                state.close(link, e.LEFT)
            case m.Leave():  # It may still be needed as a relay.
                state.end_reasons[link.site] = e.LEFT

    def _tick(self) -> None:
        state = self.state
        if beats := state.now >= self._last_heartbeat + state.job.heartbeat_interval:
            self._last_heartbeat = state.now
            stalled = state.job.elastic and state.now - state.active > state.stall_timeout
            state.publish(stalled=stalled)
        if state.changed or beats:
            self._review()
        if beats:
            state.send_heartbeat()
        if state.changed or state.now >= self._maintained + _MAINTENANCE_SECONDS:
            self._maintained, state.changed = state.now, False
            self.linking.maintain()
            self.polls.review()
        state.flood()

    def _review(self) -> None:
        """Bring this site's record, and all that follows from the records, up to date."""
        self._follow_records()
        self._describe_links()
        if self.state.job.elastic:
            self.membership.review()
            self._describe_links()
            self.exchanges.match()

    def _follow_records(self) -> None:
        state = self.state
        for site, link in state.neighbours.items():
            if (record := state.directory.records.get(site)) and record.process == link.process:
                link.record = record
            incarnations = state.own.incarnation, link.record.incarnation if link.record else 0
            if incarnations != link.pairing.incarnations:
                link.reset(incarnations)

    def _describe_links(self) -> None:
        links = self.state.neighbours
        self.state.publish(
            links={site: it.round_trip for site, it in links.items() if it.relay is None},
            relayed={site: it.relay for site, it in links.items() if it.relay is not None},
            paired=frozenset(it.pairing.incarnations[1] for it in links.values() if it.paired),
        )
