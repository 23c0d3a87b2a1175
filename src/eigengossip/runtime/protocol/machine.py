"""The protocol of one site: events and the time go in, and actions come out."""

from collections.abc import Callable
from random import Random
from typing import Any, TypeVar

from eigengossip.runtime.protocol import messages as m
from eigengossip.runtime.protocol import starting
from eigengossip.runtime.protocol.collectives import Collectives
from eigengossip.runtime.protocol.events import (
    LEFT,
    Action,
    Call,
    Ended,
    Event,
    Flowing,
    Intruded,
    Opened,
    Receipt,
    Received,
    Sent,
    Task,
    Tick,
)
from eigengossip.runtime.protocol.exchanges import Exchanges
from eigengossip.runtime.protocol.inquiries import Inquiries
from eigengossip.runtime.protocol.linking import Linking
from eigengossip.runtime.protocol.membership import Membership
from eigengossip.runtime.protocol.positions import Positions
from eigengossip.runtime.protocol.standing import Standing
from eigengossip.runtime.protocol.state import Job, Link, Phase, State

T = TypeVar("T")
_MAINTENANCE_SECONDS = 0.1
_HURRY_SECONDS = 2.0


class Protocol:
    """One site's part.

    The network passes each event to `handle`, and a `Tick` after each batch and whenever `due`. The
    training thread uses `membership`, `exchanges` and `collectives`. What may have to wait is a
    generator, which it drives by `resume`.
    """

    def __init__(self, job: Job, standing: Standing, random: Random, now: float) -> None:
        self.state = state = State(job, standing, random, now)
        self.linking = Linking(state)
        self.membership = Membership(state, self.linking)
        self.exchanges = Exchanges(state, self.linking, self.membership)
        self.collectives = Collectives(state, self.linking, self.membership)
        self.inquiries, self.positions = Inquiries(state), Positions(state)
        self._beaten = self._maintained = now

    @property
    def due(self) -> float:
        """When the next `Tick` is needed."""
        state = self.state
        calling = state.seen or len(state.links) > len(state.neighbours) or not state.own.running
        beat = self._beaten + state.job.beat
        return min(beat, self._maintained + _MAINTENANCE_SECONDS) if calling else beat

    def handle(self, event: Event, now: float) -> list[Action]:
        """Take an event, and return all that is to be done."""
        state = self.state
        self._set_clock(now)
        if isinstance(event, Tick):
            self._tick()
        elif isinstance(event, Opened):
            self.linking.opened(event)
        elif isinstance(event, Intruded):
            self.linking.intruded()
        elif link := state.links.get(event.link):
            self._on_link(link, event)
        elif isinstance(event, Ended) and event.fatal:
            self.linking.disagree(f"The sites disagree: a site that has called {event.reason}.")
        actions, state.actions = state.actions, []
        return actions

    def resume(self, call: Call[T], now: float) -> Task | None:
        """Advance a call of the training thread, which raises StopIteration with its result."""
        self._set_clock(now)
        self.state.active = now
        if self.state.changed:
            self._review()
        return next(call)

    def connect(self, limit: float) -> Call[None]:
        """Wait for all neighbours, in a job that needs every site."""
        return starting.connect(self.state, self.linking, limit)

    def agree(self, stage: int, least: int, limit: float) -> Call[None]:
        """Agree with the others on the model to start from, at some stage of the start."""
        return starting.agree(self.state, self.linking, self.membership, stage, least, limit)

    def hurry(self) -> None:
        """Soon wait for no other site, as this one has been told to stop."""
        self.state.deadline = min(self.state.deadline, self.state.now + _HURRY_SECONDS)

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
            """Sites that can repair a link need it only for the meeting that they are in."""
            records = [it.record for it in links if it.record]
            if state.job.elastic:
                records = [it for it in records if it.purpose and it.meeting <= state.own.meeting]
            return any(state.site in it.relayed.values() for it in records)

        state.leaving = True
        self.exchanges.match()
        yield from wait(lambda: state.job.elastic and relaying())
        self.inquiries.refresh()
        state.publish(left=True)
        state.flood()
        state.beat()
        for link in links:
            state.send(link, m.Leave(), (), Receipt.DELIVERED)
        yield from wait(lambda: any(link.unsent for link in links) or relaying())
        for link in list(state.links.values()):
            state.close(link, "was left")

    def _set_clock(self, now: float) -> None:
        """Note the time. What was not heard while this process stood still is no silence."""
        state = self.state
        if (pause := now - state.now) > 2 * state.job.beat:
            for link in state.links.values():
                link.heard += pause
            state.progressed += pause
            state.resumed = now if pause > state.job.suspicion else state.resumed
            if pause > 0.75 * state.job.timeout:
                state.woke = now
        state.now = now

    def _on_link(self, link: Link, event: Received | Flowing | Sent | Ended) -> None:
        if isinstance(event, Ended):
            self.linking.ended(link, event)
            return
        link.heard = self.state.now
        if isinstance(event, Flowing):
            link.flowed = self.state.now
            self.collectives.progress()
        elif isinstance(event, Sent):
            link.unsent.remove(id(event.payload))
        elif link.phase is Phase.OPEN:
            self._receive(link, event.message, event.payload)
        elif isinstance(event.message, m.Hello) and link.phase is Phase.GREETING:
            self.linking.hello(link, event.message)
        elif isinstance(event.message, m.Welcome) and link.phase is Phase.WILLING:
            self.linking.welcome(link, event.message)
        elif isinstance(event.message, m.Inquiry) and link.phase is Phase.GREETING:
            self.inquiries.asked(link)
        elif isinstance(event.message, m.Refusal):
            self.linking.refusal(link, event.message)

    def _receive(self, link: Link, message: m.Message, payload: Any) -> None:
        state = self.state
        if isinstance(message, m.Offer | m.Decline | m.Claim | m.Verdict):
            if state.changed:
                self._follow_records()
            if message.between[::-1] != link.pairing.between:
                return
        match message:
            case m.Heartbeat():
                state.changed |= message.finite != link.heartbeat.finite
                link.heartbeat = message
                self.membership.hear(link, message)
                self.collectives.progress(message.progress)
            case m.Offer() if link.paired:
                self.exchanges.offered(link, message, payload)
            case m.Decline():
                self.exchanges.declined(link, message)
            case m.Ready():
                self.collectives.ready(link, message)
            case m.Parcel():
                self.collectives.arrived(link, message, payload)
            case m.Records():
                for record in message.records:
                    if record.site < state.n:
                        state.directory.learn(record, link.site)
                    if record.poll > state.own.poll:
                        self.inquiries.refresh(record.poll)
                if state.directory.rival:
                    self.linking.oust()
                state.changed |= bool(state.directory.news)
            case m.Grown():
                state.grow(message.roster)
            case m.Drawn():
                self.positions.advance(message.data, message.lanes, link)
            case m.Claim():
                link.pairing.claim, state.changed = message, True
            case m.Verdict():
                self.membership.verdict(link, message)
                state.changed = True
            case m.StateRequest():
                link.requested = True
            case m.StateTransfer():
                link.transfer = message, payload
            case m.Leave() if state.job.elastic:
                state.close(link, LEFT)
            case m.Leave():  # It may still be needed as a relay.
                state.endings[link.site] = LEFT

    def _tick(self) -> None:
        state = self.state
        if beats := state.now >= self._beaten + state.job.beat:
            self._beaten = state.now
            stalled = state.job.elastic and state.now - state.active > state.patience
            state.publish(stalled=stalled)
        if state.changed or beats:
            self._review()
        if beats:
            state.beat()
        if state.changed or state.now >= self._maintained + _MAINTENANCE_SECONDS:
            self._maintained, state.changed = state.now, False
            self.linking.maintain()
            self.inquiries.review()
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
            between = state.own.incarnation, link.record.incarnation if link.record else 0
            if between != link.pairing.between:
                link.reset(between)

    def _describe_links(self) -> None:
        links = self.state.neighbours
        self.state.publish(
            links={site: it.round_trip for site, it in links.items() if it.relay is None},
            relayed={site: it.relay for site, it in links.items() if it.relay is not None},
            paired=frozenset(it.pairing.between[1] for it in links.values() if it.paired),
        )
