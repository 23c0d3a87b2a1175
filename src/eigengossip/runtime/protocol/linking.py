"""Calling other sites, and agreeing on one link to each.

Both ends call if they can, and the lower site chooses among the links that come about. Two sites
that cannot reach each other go through a third, which both have a connection to.
"""

import logging
import math
from collections import Counter
from itertools import islice

from eigengossip.core.striping import RELAYS
from eigengossip.gossip.repair import pair
from eigengossip.runtime.protocol import events as e
from eigengossip.runtime.protocol import messages as m
from eigengossip.runtime.protocol.facts import OF_THE_GOSSIP, Facts
from eigengossip.runtime.protocol.link import Link, Phase
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import GRACE, State
from eigengossip.runtime.protocol.version import ModelVersion

_FIRST_RETRY, _LAST_RETRY, _UPGRADE_RETRY = 0.1, 1.5, 30.0
_RELAY_WAIT, _DIRECT_WAIT = 1.0, 5.0  # the seconds for relays, and for a direct call, to connect
_GREETING_SECONDS = 30.0
_MOST_FACTS = 8000
_TAKEN = "is connected to another process that says it is site"


class Linking:
    """Keeps a link open to each site that this one needs."""

    def __init__(self, state: State) -> None:
        self._state, self._failures = state, Counter[int]()
        self._retry: dict[tuple[int, bool], float] = {}  # by site, and whether it is by a relay
        self._missed: dict[int, float] = {}  # since when each site that is wanted has had no link
        self._first_refused = self._refused = -math.inf  # for another process with its number

    @property
    def contested(self) -> bool:
        """Whether this site has just been refused because another process has its number."""
        return not self._state.neighbours and self._state.now < self._refused + GRACE

    def opened(self, event: e.Opened) -> None:
        """Greet the other end of a new link."""
        state, job = self._state, self._state.job
        link = state.links.get(event.link) or self._new(event.link, -1)
        link.phase, link.heard = Phase.GREETING, state.now
        link.round_trip, link.relay = event.round_trip, event.relay
        own = job.site, state.own.process, job.digest, job.settings, state.heartbeat.version
        to_join = (job.join_facts.digest, job.roster) if job.join_facts else ("", None)
        state.send(link, m.Hello(*own, *to_join))

    def ended(self, link: Link, event: e.Ended) -> None:
        """Note the end of a link or of a call."""
        state, reason = self._state, event.reason
        if link.phase is Phase.DIALLING and link.relay is None:
            state.call_outcomes[link.site] = reason
        if event.fatal:
            state.disagree(f"site {link.site} {reason}.")
        if link.phase is Phase.OPEN and state.now - link.heard > 0.75 * state.job.timeout:
            reason = f"was silent for {state.job.timeout:g} s"
        if link.paired and state.just_woke and len(state.paired) == 1:
            state.cut_off = True
        state.forget(link, reason)

    def hello(self, link: Link, hello: m.Hello) -> None:
        """Check the other end, and accept or refuse it."""
        state, job = self._state, self._state.job
        link.hello, link.site = hello, link.site if link.called else hello.site
        other_roster = self._other_roster(link)
        listed = len((other_roster or job.roster).addresses)
        if hello.job in job.earlier and hello.job != job.digest:
            self._refuse(link, "is still in the job before this one", "has gone on to another job")
        elif hello.job != job.digest and not other_roster:
            # The link ends when the other's facts have come.
            state.send(link, m.Refusal("runs another job", self._first_facts()))
        elif hello.site != link.site or hello.site == job.site or hello.site >= listed:
            self._refuse(link, f"answers as site {hello.site}", "has another list of sites")
        elif not hello.version.related(state.heartbeat.version):
            state.refuse_lineage(link, hello.version)
        elif objection := self._objection(hello):
            self._refuse(link, None, objection)
        else:
            link.phase = Phase.ACCEPTING
            if job.site > link.site:
                state.send(link, m.Accept())

    def accept(self, link: Link) -> None:
        """Open a link, unless this is the lower site and has a better one."""
        state, old = self._state, self._state.neighbours.get(link.site)
        if state.site < link.site:
            direct = old and old.relay is not None and link.relay is None
            repairable = state.job.elastic and not state.own.purpose  # unlike a collective call
            # A job that needs every site would not send again what is on the old link.
            dispensable = old and (state.job.elastic or old.process != link.process)
            if old and not ((direct and repairable) or (dispensable and state.suspect(old))):
                state.close(link)
                return
            state.send(link, m.Accept())
        if old:
            state.close(old)
        if roster := self._other_roster(link):
            state.grow(roster)
            state.send(link, m.RosterUpdate(state.job.roster))  # It may have changed since `Hello`.
        link.phase, link.needed, state.neighbours[link.site] = Phase.OPEN, state.now, link
        own, theirs = (state.job.overlay.neighbours[it] for it in (state.site, link.site))
        degree = max(len(own), len(theirs), state.job.addresses.count(""))
        degree = degree if link.site in own else state.n - 1
        state.actions.append(e.Establish(link.id, link.site, degree))
        state.call_outcomes.pop(link.site, None)
        if not state.job.elastic:
            state.end_reasons.pop(link.site, None)
        self._failures[link.site], state.changed = 0, True
        way = "" if link.relay is None else f", through {state.job.kind} {link.relay}"
        state.log(f"has a link to {state.job.kind} {link.site}{way}")
        state.send_heartbeat([link])
        state.send(link, m.Records(tuple(state.directory.records.values())))
        for data, lanes in state.positions.items():
            state.send(link, m.DataPositions(data, dict(lanes)))

    def refusal(self, link: Link, refusal: m.Refusal) -> None:
        """Note why the other end has refused this site."""
        state = self._state
        if refusal.facts is not None:
            here, there = (f"on site {site}" for site in (state.site, link.site))
            own, theirs = self._first_facts(), Facts(refusal.facts)
            found = own.difference(theirs, here, there) or "the tensors differ"
            if state.job.join_facts and link.hello and link.hello.roster:  # The gossip may differ.
                own, theirs = own.without(OF_THE_GOSSIP), theirs.without(OF_THE_GOSSIP)
                found = own.difference(theirs, here, there) or found
            state.disagree(f"{found}; make it the same on all.")
        if refusal.reason.startswith(_TAKEN) and not (state.neighbours or state.own.running):
            self._first_refused = self._first_refused if self.contested else state.now
            self._refused = state.now
            if state.now > self._first_refused + state.job.timeout + GRACE:  # That one is not dead.
                self.stop_as_duplicate()
        state.hang_up(link, refusal.reason)

    def stop_as_duplicate(self) -> None:
        """Have the training thread stop, as another process is this site."""
        state = self._state
        state.duplicate_error = (
            f"Another process is site {state.site} of this job already, and goes on. To join "
            f"beside it, take the next free number, {state.n} or more, with the job's list of "
            "sites and this one's address after it, and a topology for that many."
        )

    def wrong_key(self) -> None:
        """Log a call with a wrong key, at most once a minute."""
        state = self._state
        if state.now - state.wrong_key_at > 60:
            state.log("has refused a call with a wrong key", logging.WARNING)
            state.wrong_key_at = state.now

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
                state.hang_up(link, e.NO_ANSWER)

    def _first_facts(self) -> Facts:
        """Return as many of the job's facts as fit a message."""
        return Facts(islice(self._state.job.facts.items(), _MOST_FACTS))

    def _other_roster(self, link: Link) -> Roster | None:
        """Return the other end's roster, if the jobs may differ in that because one has grown."""
        job, hello = self._state.job, link.hello
        if not (hello and hello.roster and job.join_facts):
            return None
        if hello.join_digest != job.join_facts.digest:
            return None
        grown = job.roster.earlier or hello.roster.earlier
        return hello.roster if grown or len(job.addresses) != len(hello.roster.addresses) else None

    def _objection(self, hello: m.Hello) -> str | None:
        """Return why a site of the same job cannot be accepted just now, if it cannot."""
        state = self._state
        old, records = state.neighbours.get(hello.site), state.directory.records
        over = not state.job.elastic and state.own.running and hello.site in state.end_reasons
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
            if found not in state.reported:
                state.reported.add(found)
                state.log(f"has refused a site of another job: in this one, {found}", warns=True)
            return f"runs another job, in which {found}"
        return None

    def _refuse(self, link: Link, outcome: str | None, reason: str) -> None:
        self._state.send(link, m.Refusal(reason))
        self._state.hang_up(link, outcome)

    def _wanted(self) -> set[int]:
        """Return the neighbours, and if sites may be missing, those beyond the gaps."""
        state, overlay, view = self._state, self._state.job.overlay, self._state.directory.view
        if state.leaving:
            return set()
        wanted = set(overlay.neighbours[state.site])
        if not state.job.elastic:
            return wanted - state.end_reasons.keys() if state.own.running else wanted
        if state.own.running:
            records = (view.records[site] for site in view.reachable - view.present)
            rejoining = (it.site for it in records if it.running and not it.stalled)
            return overlay.around(state.site, view.present.union(rejoining))
        # At a start, a neighbour that is missing is probably just late.
        late = state.now - state.began > GRACE / 2
        return overlay.around(state.site, view.reachable) if late else wanted

    def _relays(self) -> set[int]:
        """Return the relays in use, and if one may be needed, the first few sites that listen."""
        state = self._state
        needed = {it.relay for it in state.neighbours.values() if it.relay is not None}
        blocked = any(
            state.now - since > _RELAY_WAIT and state.call_outcomes.get(site) != e.REFUSED
            for site, since in self._missed.items()
        )
        if state.leaving or not (blocked or not state.own.address):
            return needed
        count = 0
        for site in range(state.n):
            if count < RELAYS and site != state.site and state.addresses_of(site):
                needed.add(site)
                count += site in state.neighbours or site not in state.call_outcomes
        return needed

    def _call(self, site: int, calling: set[tuple[int, bool]]) -> None:
        """Dial a site if it is time to, and after a while try through a relay as well."""
        state, addresses = self._state, self._state.addresses_of(site)

        def due(relayed: bool) -> bool:
            way = site, relayed
            return way not in calling and state.now >= self._retry.get(way, 0)

        if addresses and due(relayed=False):
            failures = self._failures[site] = self._failures[site] + 1
            pause = min(_FIRST_RETRY * failures, _LAST_RETRY)
            relayed = site in state.neighbours
            self._retry[site, False] = state.now + (_UPGRADE_RETRY if relayed else pause)
            link = self._new(state.new_name(), site, called=True)
            state.actions.append(e.Dial(link.id, addresses[-(failures % len(addresses))]))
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
            state.actions.append(e.DialThrough(link.id, site, first.id))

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
        """Close a link that this site has dialled, once nothing has needed it for a while."""
        state, view = self._state, self._state.directory.view
        spare = link.called and state.job.elastic and link.site in view.present and not wanted
        busy = state.own.purpose or link.pairing.exchanges or link.requested
        relaying = link.record and state.site in link.record.relayed.values()
        if not spare or busy or relaying or pair(state.site, link.site) in view.bridges:
            link.needed = state.now
        elif state.now - link.needed > GRACE:
            state.send(link, m.Leave())
            state.close(link, e.LEFT)

    def _new(self, number: int, site: int, *, called: bool = False) -> Link:
        state, unknown = self._state, m.Heartbeat(ModelVersion(0, 0, 0, frozenset()))
        link = state.links[number] = Link(number, site, Phase.DIALLING, state.now, unknown, called)
        return link
