"""The state that the parts of the protocol share: a site's settings, and its links."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import count
from random import Random
from typing import Any

from eigengossip.runtime.protocol.directory import Directory, Layout
from eigengossip.runtime.protocol.events import CLOSED, Action, Close, Log, Receipt, Send
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.protocol.messages import (
    Between,
    Claim,
    Grown,
    Heartbeat,
    Hello,
    Key,
    Message,
    Offer,
    Record,
    Records,
    StateTransfer,
)
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.standing import Standing

#: For how many timeouts a site that is alive may keep another waiting.
PATIENCE = 20
#: For how many seconds sites that have lost sight of each other still count as one part.
GRACE = 5.0


@dataclass(frozen=True)
class Job:
    """What a site is told of its job.

    Attributes
    ----------
    core
        If sites that were not listed may join, the facts that they must share.
    settings
        This site's starting hyperparameters, in words.
    timeout
        The seconds of silence after which a link ends.
    elastic, survive, by_clock
        Whether sites may come, go and lag; whether one may die; and whether each counts its own
        rounds.
    earlier
        The digests of this process's earlier jobs. A site that is still in one is just late.
    kind
        What messages call a site.
    origin
        A digest of the weights that this site was built with.
    """

    site: int
    roster: Roster
    facts: Facts
    timeout: float
    elastic: bool = False
    survive: bool = False
    by_clock: bool = False
    settings: str = ""
    earlier: Collection[str] = ()
    kind: str = "site"
    core: Facts | None = None
    origin: str = ""

    @property
    def addresses(self) -> tuple[str, ...]:
        """Where each site is reached, or nothing for one that only dials out."""
        return self.roster.addresses

    @property
    def untrained(self) -> Standing:
        """The version of this site's model as it was built."""
        return Standing(0, 0, self.site, frozenset(range(len(self.addresses))), origin=self.origin)

    @cached_property
    def layout(self) -> Layout:
        """The links that it wants."""
        return Layout(len(self.addresses), self.roster.links)

    @cached_property
    def digest(self) -> str:
        """That of its facts."""
        return self.facts.digest

    @property
    def founding(self) -> str:
        """What the name of a run begins with, if that starts afresh."""
        return f"{zlib.crc32(repr(self.addresses).encode()):08x}"

    @cached_property
    def beat(self) -> float:
        """The seconds between two heartbeats."""
        return min(0.4, self.timeout / 5)

    @cached_property
    def suspicion(self) -> float:
        """The seconds of silence after which exchanges go on without a neighbour."""
        return max(3 * self.beat, self.timeout / 10)


class Phase(Enum):
    """How far a link has come."""

    DIALLING = "dialling"
    GREETING = "greeting"
    WILLING = "willing"
    OPEN = "open"
    ENDED = "ended"


class Relation(Enum):
    """What two sites have settled about their present models."""

    UNDECIDED = "undecided"
    PAIRED = "paired"
    AHEAD = "ahead"
    BEHIND = "behind"


@dataclass(eq=False)
class Exchange:
    """One end of an exchange on one link.

    Attributes
    ----------
    pairing
        That under which it began.
    open, answer, payload
        Whether the other site may still send its offer, and that offer if it has come.
    began, late
        When it was opened, and whether this site has stopped waiting for the answer.
    sent
        What the training thread wants to remember of its own message.
    """

    link: "Link"
    pairing: "Pairing"
    key: Key
    round: int
    weight: float
    began: float
    late: bool = False
    open: bool = True
    answer: Offer | None = None
    payload: Any = None
    sent: Any = None


@dataclass(eq=False)
class Pairing:
    """All that depends on the models at the two ends of a link, and is forgotten with either.

    Attributes
    ----------
    between
        The incarnations of this site and of the other.
    claim
        What the lower of the two has last asked.
    exchanges, offers
        This site's exchanges that have not been collected, and the other's offers that met none.
    mixed
        The fragments of the latest exchanges that were answered.
    number
        What no other has in this process, and under which a codec's state is kept for it.
    """

    between: Between = (0, 0)
    relation: Relation = Relation.UNDECIDED
    claim: Claim | None = None
    exchanges: dict[Key, Exchange] = field(default_factory=dict)
    offers: dict[tuple[Key, int], tuple[Offer, Any]] = field(default_factory=dict)
    mixed: list[int] = field(default_factory=list)
    number: int = field(default_factory=count().__next__)


@dataclass(eq=False)
class Link:
    """A link, from its call to its end.

    Attributes
    ----------
    site
        At its other end. On a link that the other has called, it is -1 until its `Hello`.
    heard, flowed, needed
        When something last arrived, when a payload last moved, and when it was last of use.
    unsent
        The ids of the payloads for which a receipt is awaited.
    requested, transfer
        Whether the other has asked for this site's model, and its own once it has come.
    """

    id: int
    site: int
    phase: Phase
    heard: float
    heartbeat: Heartbeat
    called: bool = False
    relay: int | None = None
    round_trip: float = 0.0
    hello: Hello | None = None
    flowed: float = 0.0
    needed: float = 0.0
    record: Record | None = None
    unsent: list[int] = field(default_factory=list)
    pairing: Pairing = field(default_factory=Pairing)
    requested: bool = False
    transfer: tuple[StateTransfer, Any] | None = None

    @property
    def process(self) -> int:
        """That at its other end."""
        return self.hello.process if self.hello else 0

    @property
    def paired(self) -> bool:
        """Whether the two sites exchange."""
        return self.pairing.relation is Relation.PAIRED

    @property
    def running(self) -> bool:
        """Whether the other site's start is over."""
        return bool(self.record and self.record.running)

    def reset(self, between: Between = (0, 0)) -> None:
        """Begin anew, as a model at either end has been replaced or the link has ended."""
        for exchange in self.pairing.exchanges.values():
            exchange.open = False
        self.pairing = Pairing(between)


class State:
    """One site's state.

    Attributes
    ----------
    now, active
        The time of the latest event, and when the training thread last made a call.
    links, neighbours
        All links by their numbers, and the open ones by their sites.
    heartbeat
        What this site says of itself, with its standing.
    endings, seen
        Why the last open link to each site ended, and what became of the last call to it.
    disagreements, warnings
        What the training thread is yet to tell: how the jobs of refused sites differ, and the rest.
    ousted
        Why this process must stop, if another has its number.
    positions
        For each data set, how far the job has read in each lane.
    deadline
        When a site that has been told to stop will wait for no other any more.
    resumed, woke
        When it last ran again after standing still for long enough to be suspected, or given up.
    changed
        Whether anything has happened that may alter who is linked or paired.
    """

    def __init__(self, job: Job, standing: Standing, random: Random, now: float) -> None:
        self.job, self.site, self.random = job, job.site, random
        self.name = f"{job.kind.title()} {job.site}"
        self.now = self.began = self.active = self.progressed = now
        names = self.new_name(), self.new_name()
        own = Record(job.site, 0, *names, job.addresses[job.site], job.settings)
        self.directory = Directory(own, job.layout)
        self.heartbeat = Heartbeat(standing, frozenset([job.site]))
        self.links: dict[int, Link] = {}
        self.neighbours: dict[int, Link] = {}
        self.endings: dict[int, str] = {}
        self.seen: dict[int, str] = {}
        self.disagreements: list[str] = []
        self.warnings: list[str] = []
        self.ousted = ""
        self.positions = defaultdict[str, dict[int, int]](dict)
        self.actions: list[Action] = []
        self.deadline = math.inf
        self.resumed = self.woke = self.intruded = -math.inf
        self.changed, self.leaving, self.stranded = True, False, False

    @property
    def n(self) -> int:
        """How many sites are listed."""
        return len(self.job.addresses)

    @property
    def own(self) -> Record:
        """The record of this site."""
        return self.directory.own

    @property
    def paired(self) -> dict[int, Link]:
        """The neighbours with which it exchanges."""
        return {site: link for site, link in self.neighbours.items() if link.paired}

    @property
    def just_woke(self) -> bool:
        """Whether this process was frozen a moment ago, for long enough to be given up."""
        return self.now - self.woke < self.job.timeout / 2

    @property
    def patience(self) -> float:
        """The seconds for which a site that is alive may keep another waiting."""
        return PATIENCE * self.job.timeout

    def new_name(self) -> int:
        """Return a number that nothing else has."""
        return self.random.getrandbits(62) or 1

    def suspect(self, link: Link) -> bool:
        """Return whether a neighbour has been silent for too long to be waited for."""
        return self.now - link.heard > self.job.suspicion + 2 * link.round_trip

    def send(
        self, link: Link, message: Message, payload: Any = None, receipt: Receipt | None = None
    ) -> None:
        """Send a message, if the link has not ended."""
        if link.phase is not Phase.ENDED:
            self.actions.append(Send(link.id, message, payload, receipt))
            if receipt:
                link.unsent.append(id(payload))

    def beat(self, links: Iterable[Link] | None = None) -> None:
        """Send a heartbeat to some neighbours, or to all."""
        for link in self.neighbours.values() if links is None else links:
            self.send(link, self.heartbeat)

    def publish(self, **fields: Any) -> None:
        """Change this site's record."""
        before = self.own
        self.directory.change(**fields)
        self.changed |= self.own is not before

    def grow(self, roster: Roster) -> None:
        """Hear of a roster, and tell the neighbours if this site's changes by it."""
        own = self.job.roster
        if not self.job.core or (merged := own.merged(roster)) == own:
            return
        self.job, self.changed = replace(self.job, roster=merged), True
        self.directory.lay_out(self.job.layout)
        for link in self.neighbours.values():
            self.send(link, Grown(merged))

    def flood(self) -> None:
        """Pass news on to the neighbours that do not get it from its own site."""
        if not (news := self.directory.news):
            return
        records = [(self.directory.records[site], source) for site, source in news.items()]
        for site, link in self.neighbours.items():
            if told := tuple(
                it
                for it, source in records
                if it.site == self.site or not (site == source or site in it.links)
            ):
                self.send(link, Records(told))
        news.clear()

    def close(self, link: Link, reason: str = CLOSED) -> None:
        """End a link from this side."""
        if link.phase is not Phase.ENDED:
            self.actions.append(Close(link.id))
            self.forget(link, reason)

    def forget(self, link: Link, reason: str) -> None:
        """Note that a link has ended."""
        del self.links[link.id]
        if link.phase is Phase.OPEN:
            del self.neighbours[link.site]
            self.log(f"has lost its link to {self.job.kind} {link.site}, which {reason}")
            if link.paired:
                self.endings[link.site] = reason
            elif not self.job.elastic:
                self.endings.setdefault(link.site, reason)
        link.phase, self.changed = Phase.ENDED, True
        link.unsent.clear()
        link.reset()

    def wait(self, awaited: Iterable[Link]) -> None:
        """Give up those of some neighbours that have kept this site waiting for too long."""
        for link in list(awaited):
            stalled = link.record and link.record.stalled
            if stalled or self.now - link.heard > self.patience:
                self.close(link, f"has not stepped for {self.patience:g} s")
            elif self.now > self.deadline:
                self.close(link, "did not answer in time")

    def log(self, text: str, level: int = logging.INFO, *, warns: bool = False) -> None:
        """Tell the user something about this site, and if it ``warns``, by a `PeerWarning` too."""
        self.actions.append(Log(level, text := f"{self.name} {text}."))
        if warns:
            self.warnings.append(text)
