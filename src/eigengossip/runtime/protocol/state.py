"""The state that the parts of the protocol share."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random
from typing import Any

from eigengossip.runtime.protocol import messages as m
from eigengossip.runtime.protocol.directory import Directory, Overlay
from eigengossip.runtime.protocol.events import CLOSED, Action, Close, Log, Receipt, Send
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.protocol.link import Link, Phase
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.version import ModelVersion

#: For how many timeouts a site that is alive, but does not step, may keep another waiting.
STALL_TIMEOUTS = 20
#: For how many seconds sites that have lost sight of each other still count as one part.
GRACE = 5.0


@dataclass(frozen=True)
class Job:
    """What a site is told of its job.

    Attributes
    ----------
    join_facts
        If sites that were not listed may join, the facts that they must share with the job.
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
    join_facts: Facts | None = None
    origin: str = ""

    @property
    def addresses(self) -> tuple[str, ...]:
        """Where each site is reached, or nothing for one that only dials out."""
        return self.roster.addresses

    @property
    def untrained(self) -> ModelVersion:
        """The version of this site's model as it was built."""
        return ModelVersion(
            0, 0, self.site, frozenset(range(len(self.addresses))), origin=self.origin
        )

    @cached_property
    def overlay(self) -> Overlay:
        """The links that it wants."""
        return Overlay(len(self.addresses), self.roster.links)

    @cached_property
    def digest(self) -> str:
        """The digest of its facts."""
        return self.facts.digest

    @property
    def lineage_prefix(self) -> str:
        """What the lineage of a run at these addresses begins with."""
        return f"{zlib.crc32(repr(self.addresses).encode()):08x}"

    @cached_property
    def heartbeat_interval(self) -> float:
        """The seconds between two heartbeats."""
        return min(0.4, self.timeout / 5)

    @cached_property
    def suspect_timeout(self) -> float:
        """The seconds of silence after which exchanges go on without a neighbour."""
        return max(3 * self.heartbeat_interval, self.timeout / 10)


class State:
    """One site's state.

    Attributes
    ----------
    now, active
        The time of the latest event, and when the training thread last made a call.
    links, neighbours
        All links by their numbers, and the open ones by their sites.
    heartbeat
        What this site says of itself, with the version of its model.
    end_reasons, call_outcomes
        Why the last open link to each site ended, and what became of the last call to it.
    disagreements, warnings
        What the training thread is yet to report: how refused sites differ, and all else.
    duplicate_error
        Why this process must stop, if another has its number.
    positions
        For each data set, how far the job has read in each lane.
    deadline
        If this site has been told to stop, the time after which it waits for no other.
    resumed, woke
        When it last woke from a freeze that was long enough to be suspected, or declared dead.
    cut_off
        Whether it has lost its last partner on waking, so that its model may be out of date.
    changed
        Whether anything has happened that may alter who is linked or paired.
    """

    def __init__(self, job: Job, version: ModelVersion, random: Random, now: float) -> None:
        self.job, self.site, self.random = job, job.site, random
        self.name = f"{job.kind.title()} {job.site}"
        self.now = self.began = self.active = self.progressed = now
        names = self.new_name(), self.new_name()
        own = m.Record(job.site, 0, *names, job.addresses[job.site], job.settings)
        self.directory = Directory(own, job.overlay)
        self.heartbeat = m.Heartbeat(version, frozenset([job.site]))
        self.links: dict[int, Link] = {}
        self.neighbours: dict[int, Link] = {}
        self.end_reasons: dict[int, str] = {}
        self.call_outcomes: dict[int, str] = {}
        self.disagreements: list[str] = []
        self.reported: set[str] = set()
        self.warnings: list[str] = []
        self.duplicate_error = ""
        self.positions = defaultdict[str, dict[int, int]](dict)
        self.actions: list[Action] = []
        self.deadline = math.inf
        self.resumed = self.woke = self.wrong_key_at = -math.inf
        self.changed, self.leaving, self.cut_off = True, False, False

    @property
    def n(self) -> int:
        """How many sites are listed."""
        return len(self.job.addresses)

    @property
    def own(self) -> m.Record:
        """The record of this site."""
        return self.directory.own

    @property
    def paired(self) -> dict[int, Link]:
        """The neighbours with which it exchanges."""
        return {site: link for site, link in self.neighbours.items() if link.paired}

    @property
    def just_woke(self) -> bool:
        """Whether this process was frozen a moment ago, for long enough to be declared dead."""
        return self.now - self.woke < self.job.timeout / 2

    @property
    def stall_timeout(self) -> float:
        """The seconds for which a site that is alive may keep another waiting."""
        return STALL_TIMEOUTS * self.job.timeout

    def addresses_of(self, site: int) -> list[str]:
        """Return where a site is listed, and where it says that it is."""
        record = self.directory.records.get(site)
        found = self.job.addresses[site], record.address if record else ""
        return [it for it in dict.fromkeys(found) if it]

    def new_name(self) -> int:
        """Return a number that nothing else has."""
        return self.random.getrandbits(62) or 1

    def suspect(self, link: Link) -> bool:
        """Return whether a neighbour has been silent for too long to be waited for."""
        return self.now - link.heard > self.job.suspect_timeout + 2 * link.round_trip

    def send(
        self, link: Link, message: m.Message, payload: Any = None, receipt: Receipt | None = None
    ) -> None:
        """Send a message, if the link has not ended."""
        if link.phase is not Phase.ENDED:
            self.actions.append(Send(link.id, message, payload, receipt))
            if receipt:
                link.unsent.append(id(payload))

    def send_heartbeat(self, links: Iterable[Link] | None = None) -> None:
        """Send a heartbeat to some neighbours, or to all."""
        for link in self.neighbours.values() if links is None else links:
            self.send(link, self.heartbeat)

    def publish(self, **fields: Any) -> None:
        """Change this site's record."""
        before = self.own
        self.directory.change(**fields)
        self.changed |= self.own is not before

    def grow(self, roster: Roster) -> None:
        """Merge another roster into this site's, and tell the neighbours of any change."""
        own = self.job.roster
        if not self.job.join_facts or (merged := own.merged(roster)) == own:
            return
        self.job, self.changed = replace(self.job, roster=merged), True
        self.directory.use_overlay(self.job.overlay)
        for link in self.neighbours.values():
            self.send(link, m.RosterUpdate(merged))

    def flood(self) -> None:
        """Pass new records on to the neighbours that do not get them directly."""
        if not (news := self.directory.news):
            return
        records = [(self.directory.records[site], source) for site, source in news.items()]
        for site, link in self.neighbours.items():
            if told := tuple(
                it
                for it, source in records
                if it.site == self.site or not (site == source or site in it.links)
            ):
                self.send(link, m.Records(told))
        news.clear()

    def close(self, link: Link, reason: str = CLOSED) -> None:
        """End a link from this side."""
        if link.phase is not Phase.ENDED:
            self.actions.append(Close(link.id))
            self.forget(link, reason)

    def hang_up(self, link: Link, outcome: str | None) -> None:
        """End a link that has not opened, and note what has become of the call."""
        if outcome and 0 <= link.site < self.n:
            self.call_outcomes[link.site] = outcome
        self.close(link)

    def refuse_lineage(self, link: Link, theirs: ModelVersion) -> None:
        """Refuse a site whose model descends from another run."""
        self.disagree(
            f"site {link.site} has a model of another job, {theirs.lineage}, and site {self.site} "
            f"one of {self.heartbeat.version.lineage}; check the folders of their checkpoints, "
            "and their lists of sites."
        )
        self.hang_up(link, "runs another job")

    def disagree(self, difference: str) -> None:
        """Keep a difference between two jobs for the training thread to report, once."""
        if difference not in self.reported:
            self.reported.add(difference)
            self.disagreements.append(f"The sites disagree: {difference}")

    def forget(self, link: Link, reason: str) -> None:
        """Note that a link has ended."""
        del self.links[link.id]
        if link.phase is Phase.OPEN:
            del self.neighbours[link.site]
            self.log(f"has lost its link to {self.job.kind} {link.site}, which {reason}")
            if link.paired:
                self.end_reasons[link.site] = reason
            elif not self.job.elastic:
                self.end_reasons.setdefault(link.site, reason)
        link.phase, self.changed = Phase.ENDED, True
        link.unsent.clear()
        link.reset()

    def drop_stalled(self, awaited: Iterable[Link]) -> None:
        """Close the links to those of some neighbours that have kept this site waiting too long."""
        for link in list(awaited):
            stalled = link.record and link.record.stalled
            if stalled or self.now - link.heard > self.stall_timeout:
                self.close(link, f"has not stepped for {self.stall_timeout:g} s")
            elif self.now > self.deadline:
                self.close(link, "did not answer in time")

    def log(self, text: str, level: int = logging.INFO, *, warns: bool = False) -> None:
        """Tell the user something about this site, and if it ``warns``, by a `PeerWarning` too."""
        self.actions.append(Log(level, text := f"{self.name} {text}."))
        if warns:
            self.warnings.append(text)
