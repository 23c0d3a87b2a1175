"""Calling other sites, and agreeing on one link to each.

Both ends call if they can, and the lower site chooses among the links that come about. Two sites
that cannot reach each other go through a third, which both have a connection to.
"""

import logging
import math
from collections import Counter

from eigengossip.core.striping import RELAYS
from eigengossip.gossip.repair import pair
from eigengossip.runtime.protocol.events import (
    LEFT,
    NO_ANSWER,
    REFUSED,
    Dial,
    DialThrough,
    Ended,
    Establish,
    Opened,
)
from eigengossip.runtime.protocol.facts import OF_THE_GOSSIP
from eigengossip.runtime.protocol.messages import (
    Drawn,
    Grown,
    Heartbeat,
    Hello,
    Leave,
    Records,
    Refusal,
    Welcome,
)
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.standing import Standing
from eigengossip.runtime.protocol.state import GRACE, Link, Phase, State

_FIRST_RETRY, _LAST_RETRY, _UPGRADE_RETRY = 0.1, 1.5, 30.0
_RELAY_WAIT, _DIRECT_WAIT = 1.0, 5.0  # the seconds for relays, and for a direct call, to connect
_GREETING_SECONDS = 30.0
_MOST_FACTS = 8000  # that fit a message
_TAKEN = "is connected to another process that says it is site"


class Linking:
    """Keeps a link open to each site that this one needs."""

    def __init__(self, state: State) -> None:
        self._state, self._failures = state, Counter[int]()
        self._retry: dict[tuple[int, bool], float] = {}  # by site, and whether it is by a relay
        self._missed: dict[int, float] = {}  # since when each site that is wanted has had no link
        self._told: set[str] = set()
        self._first_refused = self._refused = -math.inf  # for another process with its number

    @property
    def contested(self) -> bool:
        """Whether the job has just said that another process is this site."""
        return not self._state.neighbours and self._state.now < self._refused + GRACE

    def opened(self, event: Opened) -> None:
        """Greet the other end of a new link."""
        state, job = self._state, self._state.job
        link = state.links.get(event.link) or self._new(event.link, -1)
        link.phase, link.heard = Phase.GREETING, state.now
        link.round_trip, link.relay = event.round_trip, event.relay
        own = job.site, state.own.process, job.digest, job.settings, state.heartbeat.standing
        state.send(link, Hello(*own, job.core.digest if job.core else "", job.roster.outline))

    def ended(self, link: Link, event: Ended) -> None:
        """Note the end of a link or of a call."""
        state, reason = self._state, event.reason
        if link.phase is Phase.DIALLING and link.relay is None:
            state.seen[link.site] = reason
        if event.fatal:
            self.disagree(f"The sites disagree: site {link.site} {reason}.")
        if link.phase is Phase.OPEN and state.now - link.heard > 0.75 * state.job.timeout:
            reason = f"was silent for {state.job.timeout:g} s"
        if link.paired and state.just_woke and len(state.paired) == 1:
            state.stranded = True
        state.forget(link, reason)

    def hello(self, link: Link, hello: Hello) -> None:
        """Check the other end, and say if this one is willing."""
        state, job = self._state, self._state.job
        dialled, link.hello = link.site, hello
        listed = hello.outline.sites if hello.outline and self._joins(hello) else state.n
        link.site = dialled if link.called else hello.site
        if hello.job in job.earlier and hello.job != job.digest:
            self._refuse(link, "is still in the job before this one", "has gone on to another job")
        elif hello.job != job.digest and not self._joins(hello):
            # The link ends when the other's facts have come.
            state.send(link, Refusal("runs another job", dict([*job.facts.items()][:_MOST_FACTS])))
        elif hello.site != link.site or hello.site == job.site or hello.site >= listed:
            self._refuse(link, f"answers as site {hello.site}", "has another list of sites")
        elif not hello.standing.related(state.heartbeat.standing):
            self.stranger(link, hello.standing)
        elif objection := self._objection(hello):
            self._refuse(link, None, objection)
        else:
            link.phase = Phase.WILLING
            if job.site > link.site:
                state.send(link, Welcome(self._roster_for(hello)))

    def welcome(self, link: Link, welcome: Welcome) -> None:
        """Open a link, unless this is the lower site and has a better one."""
        state, old = self._state, self._state.neighbours.get(link.site)
        if state.site < link.site:
            direct = old and old.relay is not None and link.relay is None
            repairable = state.job.elastic and not state.own.purpose  # A meeting's tree is not.
            # A job that needs every site would not send again what is on the old link.
            dispensable = old and (state.job.elastic or old.process != link.process)
            if old and not ((direct and repairable) or (dispensable and state.suspect(old))):
                state.close(link)
                return
            state.send(link, Welcome())
        if old:
            state.close(old)
        if welcome.roster:
            state.grow(welcome.roster)
        if link.hello and (roster := self._roster_for(link.hello)):
            state.send(link, Grown(roster))
        link.phase, link.needed, state.neighbours[link.site] = Phase.OPEN, state.now, link
        own, theirs = (state.job.layout.neighbours[it] for it in (state.site, link.site))
        crowd = max(len(own), len(theirs), state.job.addresses.count(""))
        state.actions.append(
            Establish(link.id, link.site, crowd if link.site in own else state.n - 1)
        )
        state.seen.pop(link.site, None)
        if not state.job.elastic:
            state.endings.pop(link.site, None)
        self._failures[link.site], state.changed = 0, True
        way = "" if link.relay is None else f", through {state.job.kind} {link.relay}"
        state.log(f"has a link to {state.job.kind} {link.site}{way}")
        state.beat([link])
        state.send(link, Records(tuple(state.directory.records.values())))
        for data, lanes in state.positions.items():
            state.send(link, Drawn(data, dict(lanes)))

    def refusal(self, link: Link, refusal: Refusal) -> None:
        """Hear why the other end will not have this site."""
        state = self._state
        if refusal.facts is not None:
            here, there = (f"on site {site}" for site in (state.site, link.site))
            found = state.job.facts.difference(refusal.facts, here, there) or "the tensors differ"
            if (core := state.job.core) and link.hello and link.hello.core:
                theirs = {key: it for key, it in refusal.facts.items() if key not in OF_THE_GOSSIP}
                found = core.without(OF_THE_GOSSIP).difference(theirs, here, there) or found
            self.disagree(f"The sites disagree: {found}; make it the same on all.")
        if refusal.reason.startswith(_TAKEN) and not (state.neighbours or state.own.running):
            self._first_refused = self._first_refused if self.contested else state.now
            self._refused = state.now
            if state.now > self._first_refused + state.job.timeout + GRACE:  # That one is not dead.
                self.oust()
        self._saw(link, refusal.reason)
        state.close(link)

    def oust(self) -> None:
        """Have the training thread stop, as another process is this site."""
        state = self._state
        state.ousted = (
            f"Another process is site {state.site} of this job already, and goes on. To join "
            f"beside it, take the next free number, {state.n} or more, with the job's list of "
            "sites and this one's address after it, and a topology for that many."
        )

    def stranger(self, link: Link, theirs: Standing) -> None:
        """Refuse a site whose model descends from another run."""
        state = self._state
        self.disagree(
            f"The sites disagree: site {link.site} has a model of another job, {theirs.lineage}, "
            f"and site {state.site} one of {state.heartbeat.standing.lineage}; check the folders "
            "of their checkpoints, and their lists of sites."
        )
        self._saw(link, "runs another job")
        state.close(link)

    def disagree(self, found: str) -> None:
        """Keep a difference between two jobs for the training thread, once."""
        if found not in self._told:
            self._told.add(found)
            self._state.disagreements.append(found)

    def intruded(self) -> None:
        """Tell of a call with a wrong key, but not of each."""
        state = self._state
        if state.now - state.intruded > 60:
            state.log("has refused a call with a wrong key", logging.WARNING)
            state.intruded = state.now

    def maintain(self) -> None:
        """Call the sites that are needed, and hang up on those that have not been for a while."""
        state = self._state
        wanted = self._wanted()
        missing = wanted - state.neighbours.keys()
        self._missed = {site: self._missed.get(site, state.now) for site in missing}
        relays = self._relays()
        calling = {(it.site, it.relay is not None) for it in state.links.values() if it.called}
        for site in sorted(wanted | relays):
            link = state.neighbours.get(site)
            if link is None or (link.relay is not None and state.job.elastic):
                self._call(site, calling)
        for link in list(state.links.values()):
            if link.phase is Phase.OPEN:
                self._prune(link, link.site in wanted or link.site in relays)
            elif state.now - link.heard > _GREETING_SECONDS:
                self._saw(link, NO_ANSWER)
                state.close(link)

    def describe(self, site: int) -> str:
        """Return a site with its address, and what has been seen of it."""
        state, who = self._state, f"{self._state.job.kind} {site}"
        places = " or ".join(self._addresses(site))
        who += f" at {places}" if places else ""
        if site in state.directory.view.reachable:
            return f"{who}, which is connected"
        usual = "has not answered yet" if places else "only dials out, and has not called"
        if site not in state.seen and state.now - state.intruded < 120:
            usual += ", unless it was the one with a wrong key"
        return f"{who}, which {state.seen.get(site, usual)}"

    def _joins(self, hello: Hello) -> bool:
        """Return whether two sites' topologies may differ, as one of them has a later roster."""
        job, own, theirs = self._state.job, self._state.job.roster.outline, hello.outline
        if not (job.core and theirs and hello.core == job.core.digest):
            return False
        return own.sites != theirs.sites or own.grown or theirs.grown

    def _roster_for(self, hello: Hello) -> Roster | None:
        return self._state.job.roster if self._joins(hello) else None

    def _objection(self, hello: Hello) -> str | None:
        """Return why a site of the same job cannot be taken in just now."""
        state = self._state
        old, records = state.neighbours.get(hello.site), state.directory.records
        over = not state.job.elastic and state.own.running and hello.site in state.endings
        if state.leaving or over:
            return "is still in the job before this one"
        if old:
            taken = old.process != hello.process and not state.suspect(old)
        else:
            elsewhere = state.job.elastic and hello.site in state.directory.view.reachable
            taken = elsewhere and records[hello.site].process != hello.process
        if taken:
            return f"{_TAKEN} {hello.site}"
        known = state.job.elastic and state.own.running and records.get(hello.site)
        settings = {it.settings for it in records.values()}
        if known and known.settings and hello.settings not in {"", *settings}:
            found = f"site {hello.site} started with {known.settings}, not {hello.settings}"
            if found not in self._told:
                self._told.add(found)
                state.log(f"has refused a site of another job: in this one, {found}", warns=True)
            return f"runs another job, in which {found}"
        return None

    def _refuse(self, link: Link, seen: str | None, reason: str) -> None:
        self._state.send(link, Refusal(reason))
        if seen:
            self._saw(link, seen)
        self._state.close(link)

    def _saw(self, link: Link, seen: str) -> None:
        if 0 <= link.site < self._state.n:
            self._state.seen[link.site] = seen

    def _wanted(self) -> set[int]:
        """Return the neighbours, and if sites may be missing, those beyond the gaps."""
        state, layout, view = self._state, self._state.job.layout, self._state.directory.view
        if state.leaving:
            return set()
        wanted = set(layout.neighbours[state.site])
        if not state.job.elastic:
            return wanted - state.endings.keys() if state.own.running else wanted
        if state.own.running:
            records = (view.records[site] for site in view.reachable - view.present)
            rejoining = (it.site for it in records if it.running and not it.stalled)
            return layout.around(state.site, view.present.union(rejoining))
        # At a start, a neighbour that is missing is probably just late.
        late = state.now - state.began > GRACE / 2
        return layout.around(state.site, view.reachable) if late else wanted

    def _relays(self) -> set[int]:
        """Return the first few sites that listen and are up, if this one may need a relay."""
        state = self._state
        needed = {it.relay for it in state.neighbours.values() if it.relay is not None}
        blocked = any(
            state.now - since > _RELAY_WAIT and state.seen.get(site) != REFUSED
            for site, since in self._missed.items()
        )
        if state.leaving or not (blocked or not state.own.address):
            return needed
        count = 0
        for site in range(state.n):
            if count < RELAYS and site != state.site and self._addresses(site):
                needed.add(site)
                count += site in state.neighbours or site not in state.seen
        return needed

    def _addresses(self, site: int) -> list[str]:
        """Return where a site was said to be, and where it says that it is."""
        record = self._state.directory.records.get(site)
        found = self._state.job.addresses[site], record.address if record else ""
        return [it for it in dict.fromkeys(found) if it]

    def _call(self, site: int, calling: set[tuple[int, bool]]) -> None:
        state, addresses = self._state, self._addresses(site)

        def due(relayed: bool) -> bool:
            return (site, relayed) not in calling and state.now >= self._retry.get(
                (site, relayed), 0
            )

        if addresses and due(relayed=False):
            failures = self._failures[site] = self._failures[site] + 1
            pause = min(_FIRST_RETRY * failures, _LAST_RETRY)
            self._retry[site, False] = state.now + (
                _UPGRADE_RETRY if site in state.neighbours else pause
            )
            link = self._new(state.new_name(), site, called=True)
            state.actions.append(Dial(link.id, addresses[-(failures % len(addresses))]))
        if site not in self._missed or not due(relayed=True):
            return
        if not (first := self._first_hop(site)):
            self._retry.pop((site, True), None)
        elif (site, True) not in self._retry:  # A direct link, or a nearer relay, may yet come.
            direct = addresses or state.own.address
            self._retry[site, True] = state.now + (_DIRECT_WAIT if direct else _RELAY_WAIT)
        else:
            del self._retry[site, True]
            link = self._new(state.new_name(), site, called=True)
            link.relay = first.site
            state.actions.append(DialThrough(link.id, site, first.id))

    def _first_hop(self, site: int) -> Link | None:
        """Return the link to the relay on the quickest way to a site."""
        state, records = self._state, self._state.directory.records
        theirs = records[site].links if site in records else {}
        hops = [
            link
            for relay, link in state.neighbours.items()
            if relay in theirs and link.relay is None and link.record and site in link.record.links
            if not state.suspect(link)
        ]
        return min(hops, key=lambda it: (it.round_trip + theirs[it.site], it.site), default=None)

    def _prune(self, link: Link, wanted: bool) -> None:
        state, view = self._state, self._state.directory.view
        spare = link.called and state.job.elastic and link.site in view.present and not wanted
        busy = state.own.purpose or link.pairing.exchanges or link.requested
        relaying = link.record and state.site in link.record.relayed.values()
        if not spare or busy or relaying or pair(state.site, link.site) in view.bridges:
            link.needed = state.now
        elif state.now - link.needed > GRACE:
            state.send(link, Leave())
            state.close(link, LEFT)

    def _new(self, number: int, site: int, *, called: bool = False) -> Link:
        state, unknown = self._state, Heartbeat(Standing(0, 0, 0, frozenset()))
        link = state.links[number] = Link(number, site, Phase.DIALLING, state.now, unknown, called)
        return link
