"""With which neighbours a site exchanges, and whose model it takes instead.

Two sites pair if they were present together a moment ago, or start from the same point. Otherwise
one takes the other's model by a state transfer, as `ModelVersion` decides. The lower site of a link
asks to pair and the higher decides, so the two cannot disagree.
"""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.protocol import messages as m
from eigengossip.runtime.protocol.events import LEFT, Call, Task
from eigengossip.runtime.protocol.link import Link, Phase, Relation
from eigengossip.runtime.protocol.state import GRACE, State
from eigengossip.runtime.protocol.version import ModelVersion

#: By the clock, a site that catches up stops at the multiples of these, where its loop may save.
_STOPS, _FAR_BEHIND = (50, 64), 1000


class Membership:
    """A site's model, among those of the others.

    Attributes
    ----------
    lost
        The sites that this one has had to go on without, and that are not back.
    source
        The link on which a model has been asked for.
    taken_at
        If this site has taken a running site's model during its start, how many exchanges that
        site had begun by then.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.lost: set[int] = set()
        self.source: Link | None = None
        self.taken_at: int | None = None
        self._warned: set[int] = set()
        self._present: frozenset[int] = frozenset()  # incarnations, as are the keys below
        self._departed: dict[int, float] = {}
        self._behind = False  # Whether the round is still that of a model that was taken.
        self._blown_up = False
        self._furthest = 0  # the latest round of any neighbour that it has been paired with
        self._invalid_since = self._majority_until = -math.inf

    @property
    def version(self) -> ModelVersion:
        """The version of this site's model."""
        return self._state.heartbeat.version

    @property
    def _defect(self) -> str:
        return "has blown up" if self._blown_up else "is not finite"

    def advertise(self, **fields: Any) -> None:
        """Change what this site's heartbeats say."""
        self._state.heartbeat = replace(self._state.heartbeat, **fields)

    def set_version(self, **fields: Any) -> None:
        """Change the version of this site's model."""
        self.advertise(version=replace(self.version, **fields))

    def stepped(self, rounds: int) -> None:
        """Count a step's work. The term rises once a majority, and all present, have reached it."""
        state, present = self._state, self._state.directory.view.present
        work, acks = self.version.work + len(present), state.heartbeat.acks
        if state.job.by_clock and rounds < self._furthest:
            scale = 10 if self._furthest - rounds > _FAR_BEHIND else 1
            rounds = min(self._furthest, *(rounds + -rounds % (scale * it) for it in _STOPS))
        self.set_version(rounds=rounds, work=work, site=state.site, members=present, origin="")
        if acks >= present and 2 * len(acks) > state.n:
            self.set_version(term=self.version.term + 1)
            self.advertise(acks=frozenset([state.site]))

    def follow_heartbeat(self, link: Link, heartbeat: m.Heartbeat) -> None:
        """Take up a paired neighbour's term and lineage, if they are later."""
        own, theirs, state = self.version, heartbeat.version, self._state
        if link.paired:
            self._furthest = max(self._furthest, theirs.rounds)
        if not link.paired or (theirs.term, theirs.lineage) < (own.term, own.lineage):
            return
        if (theirs.term, theirs.lineage) == (own.term, own.lineage):
            self.advertise(acks=state.heartbeat.acks | heartbeat.acks)
            return
        self.set_version(term=theirs.term, lineage=theirs.lineage)
        self.advertise(acks=heartbeat.acks | {state.site})
        if theirs.lineage != own.lineage:
            state.send_heartbeat()

    def rates(self) -> m.Rates | None:
        """Return the learning rates of the neighbour whose schedule is nearest the job's."""
        heard = [link.heartbeat.rates for link in self._state.paired.values()]
        return min(filter(None, heard), key=lambda it: (it.lag, -it.round), default=None)

    def invalidate(self, *, finite: bool = False) -> None:
        """Have the model replaced. A ``finite`` one stays if no neighbour has a better one."""
        state, self._blown_up = self._state, finite
        if state.heartbeat.finite:
            self.advertise(finite=False)
            self._invalid_since, state.changed = state.now, True
            state.send_heartbeat()
            rounds = self.version.rounds
            state.log(f"has a model that {self._defect} in round {rounds}", warns=True)

    def replace_model(self, version: ModelVersion, parent: int = 0) -> None:
        """Begin with another model, which is paired with none."""
        state = self._state
        self.advertise(version=replace(version, majority=False), finite=True)
        self.advertise(acks=frozenset([state.site]))
        self._present, self._departed, self._majority_until = frozenset(), {}, -math.inf
        self.taken_at, state.cut_off, self._furthest = None, False, 0
        state.publish(incarnation=state.new_name(), parent=parent, paired=frozenset())
        for link in state.neighbours.values():
            link.reset()
        state.send_heartbeat()

    def outdates(self, saved: ModelVersion) -> bool:
        """Return whether a running job's model, taken at this start, prevails over a saved one."""
        if self.taken_at is None:
            return False
        if not saved.related(self.version):
            raise ValueError(
                f"The saved state is of another job, {saved.lineage}, than the one that is running "
                f"at these addresses, {self.version.lineage}; check the folder and the sites."
            )
        return self.version.prevails(saved) and not self.version.fits(saved)

    def enter(self, stage: int) -> None:
        """Enter a stage of the start. A model taken earlier may have gone out of date."""
        state = self._state
        turns = [it.heartbeat.turns for it in state.neighbours.values() if it.running]
        if self.taken_at is not None and max(turns, default=0) > self.taken_at + 1:
            taken_at = self.taken_at
            self.replace_model(self.version)
            self.taken_at = taken_at
        if stage == m.READY:
            fresh = f"{state.job.lineage_prefix}-{state.random.getrandbits(48):012x}"
            self.set_version(lineage=self.version.lineage or fresh)
            self._departed = {it: min(when, state.now) for it, when in self._departed.items()}
        state.publish(stage=stage, running=False)

    def mark_lost(self, site: int, purpose: str) -> None:
        """Note that a site is missing for some purpose, and warn or raise unless it has left."""
        state, kind = self._state, self._state.job.kind
        link, reason = state.neighbours.get(site), state.end_reasons.get(site, LEFT)
        if link and link.paired:
            reason = f"was silent for {state.job.suspect_timeout:g} s"
        elif not (reason == LEFT or state.job.survive or site in state.directory.view.reachable):
            raise PeerError(
                f"{state.name} needs {kind} {site}, which {reason} in {purpose}; see that "
                f"{kind}'s log, or go on without it by survive=True.",
                [site],
            )
        if site not in self.lost and reason != LEFT:
            self._warned.add(site)
            state.log(f"goes on without {kind} {site}, which {reason} in {purpose}", warns=True)
        self.lost.add(site)

    def review(self) -> None:
        """Bring the pairings up to date with the records."""
        state, own = self._state, self._state.own
        view = state.directory.view
        present = frozenset(view.records[site].incarnation for site in view.present)
        if present != self._present:
            gone = dict.fromkeys(() if state.just_woke else self._present - present, state.now)
            kept = {it: when for it, when in self._departed.items() if state.now - when < GRACE}
            self._present, self._departed = present, kept | gone
        if own.parent and state.now - self._departed.get(own.parent, -math.inf) > GRACE:
            state.publish(parent=0)  # By now the others know it by its own incarnation.
        majority = 2 * len(present) > state.n or state.now < self._majority_until
        if (majority := majority and own.running) != self.version.majority:
            self.set_version(majority=majority)
        for link in list(state.neighbours.values()):
            if link.pairing.relation is Relation.AHEAD and link.site in view.present:
                state.close(link, LEFT)  # The two parts have paired elsewhere, so these will too.
        loading = own.stage == 0 and not own.running  # as all stop to load a state
        if self.source or loading or own.stalled or state.leaving or not state.heartbeat.finite:
            return
        for link in list(state.neighbours.values()):
            record, undecided = link.record, link.pairing.relation is Relation.UNDECIDED
            able = record and record.stage == own.stage and not record.stalled
            if undecided and able and link.heartbeat.finite:
                (self._ask_to_pair if state.site < link.site else self._decide)(link)

    def reply(self, link: Link, reply: m.PairReply) -> None:
        """Take up the higher site's decision."""
        self._settle(link, Relation.PAIRED if reply.paired else Relation.AHEAD)

    def sync_models(self, done: Callable[[], bool] = lambda: True) -> Call[None]:
        """Between two steps, send and take models as need be, until ``done``."""
        state = self._state
        while True:
            self._report()
            if any(link.requested for link in state.neighbours.values()):
                yield Task.SEND_STATE
            elif self._arrived():
                yield Task.TAKE_STATE
            elif not self._request() and self._rejoined() and done():
                return
            else:
                others = [it for it in state.neighbours.values() if it.paired]
                state.drop_stalled([self.source] if self.source else others)
                yield None

    def send_state(self, tensors: Any, payload: Any) -> None:
        """Send this site's model to those who have asked, or refuse if it is not finite."""
        state, own = self._state, self._state.own
        recent = frozenset([own.incarnation, *self._recent()])
        tensors, payload = (tensors, payload) if state.heartbeat.finite else (None, None)
        collective = own.collective - own.waits
        message = m.StateTransfer(tensors, self.version, own.incarnation, recent, collective)
        for link in state.neighbours.values():
            if link.requested:
                link.requested = False
                state.log(f"hands its model to {state.job.kind} {link.site}")
                state.send_heartbeat([link])
                state.send(link, message, payload)

    def take_state(self) -> tuple[m.StateTransfer, Any]:
        """Return the model that has arrived, and take up its version."""
        state, link, own = self._state, self.source, self.version
        assert link
        assert link.transfer
        (message, payload), link.transfer, self.source = link.transfer, None, None
        if (theirs := message.version).rounds and self.taken_at is None:
            why = "is not a majority's" if theirs.outvotes(own) else "has had no more work"
            why = why if state.heartbeat.finite else self._defect
            why = f"because its own model, of round {own.rounds}, {why}"
            why = why if own.rounds or not state.heartbeat.finite else "to join the job"
            taken = f"the model of {state.job.kind} {link.site} at round {theirs.rounds}"
            state.log(f"takes {taken}, {why}", warns=True)
        self.replace_model(theirs, message.incarnation)
        self._departed = dict.fromkeys(
            message.recent, state.now if state.own.stage == m.READY else math.inf
        )
        self._majority_until = state.now + GRACE if theirs.majority else -math.inf
        self.advertise(turns=link.heartbeat.turns)
        state.publish(collective=message.collective)
        if link.running:
            self._behind = True
            self.taken_at = None if state.own.running else link.heartbeat.turns
        return message, payload

    def just_lost(self) -> set[int]:
        """Return the sites that were present a moment ago and have not left, so may yet be back."""
        now, view = self._state.now, self._state.directory.view
        gone = {it for it, when in self._departed.items() if when <= now < when + GRACE}
        lost = {it.site for it in view.records.values() if it.incarnation in gone and not it.left}
        return lost - view.present

    def _recent(self) -> set[int]:
        """Return the incarnations that are present, or were a moment ago."""
        now = self._state.now
        return {*self._present, *(it for it, when in self._departed.items() if now - when < GRACE)}

    def _knows(self, link: Link) -> bool:
        assert link.record
        return not self._recent().isdisjoint([link.record.incarnation, link.record.parent])

    def _ask_to_pair(self, link: Link) -> None:
        state, pairing = self._state, link.pairing
        if (request := m.PairRequest(pairing.incarnations, self._knows(link))) != pairing.request:
            pairing.request = request
            state.flood()
            state.send_heartbeat([link])
            state.send(link, request)

    def _decide(self, link: Link) -> None:
        state, pairing = self._state, link.pairing
        own, theirs = self.version, link.heartbeat.version
        if pairing.request is None:
            return
        known = pairing.request.knows and self._knows(link)
        if not (known or own.related(theirs)):
            state.refuse_lineage(link, theirs)
        elif not (paired := known or own.fits(theirs)) and theirs.prevails(own):
            pairing.relation = Relation.AHEAD
        else:
            self._settle(link, Relation.PAIRED if paired else Relation.BEHIND)
            state.send_heartbeat([link])
            state.send(link, m.PairReply(pairing.incarnations, paired))

    def _settle(self, link: Link, relation: Relation) -> None:
        link.pairing.relation = relation
        if link.paired:
            self._state.end_reasons.pop(link.site, None)
            self.follow_heartbeat(link, link.heartbeat)

    def _report(self) -> None:
        """Report the sites that were refused, and those that are back."""
        state = self._state
        if state.duplicate_error:
            raise ValueError(state.duplicate_error)
        while state.disagreements:
            found = state.disagreements.pop(0)
            if not (state.own.running or state.paired or self.taken_at is not None):
                raise ValueError(found)
            state.log(f"has refused a site. {found.rstrip('.')}", warns=True)
        for site in sorted(self.lost and self.lost & state.directory.view.present):
            link, near = (
                state.neighbours.get(site),
                site in state.job.overlay.neighbours[state.site],
            )
            if (link.paired and not state.suspect(link)) if link else not near:
                self.lost.remove(site)
                if site in self._warned:
                    self._warned.remove(site)
                    state.log(f"has {state.job.kind} {site} back", warns=True)

    def _arrived(self) -> bool:
        """Return whether a model is there to be taken. Much may have changed since the request."""
        state, link = self._state, self.source
        if not link or not (link.transfer or link.phase is Phase.ENDED):
            return False
        if link.transfer and link.transfer[0].tensors is not None:
            own, theirs = self.version, link.transfer[0].version
            if own.related(theirs) and not (state.heartbeat.finite and own.outvotes(theirs)):
                return True
            state.close(link, LEFT)
        link.transfer, self.source, state.changed = None, None, True
        return False

    def _request(self) -> bool:
        """Ask the nearest site whose model prevails, and return whether one is on its way."""
        state = self._state
        if self.source:
            return True
        sound = [it for it in state.neighbours.values() if it.heartbeat.finite and it.record]
        able = [it for it in sound if it.pairing.relation is Relation.AHEAD]
        if not state.heartbeat.finite:
            able = [it for it in sound if it.paired] or [it for it in sound if it.running]
            hopeless = not (able or (state.paired and state.now < self._invalid_since + GRACE / 2))
            if hopeless and self._blown_up:
                self.advertise(finite=True)
                state.changed = True
                state.send_heartbeat()
            elif hopeless:
                raise FloatingPointError(
                    f"{state.name} has a model that is not finite, and no neighbour has a better "
                    "one; resume from the last checkpoint, with a smaller learning rate."
                )
        elif state.own.stage < m.READY and self.taken_at is None:
            able += [it for it in sound if it.running and self._outdates(it)]
        if able and state.now < state.deadline:
            self.source = min(able, key=lambda it: (state.suspect(it), it.round_trip))
            state.changed = True
            state.send(self.source, m.StateRequest())
        return bool(self.source)

    def _outdates(self, link: Link) -> bool:
        assert link.record
        own, theirs = self.version, link.heartbeat.version
        later = theirs.related(own) and theirs.prevails(own) and not theirs.fits(own)
        return later and not link.record.stalled

    def _rejoined(self) -> bool:
        """Return whether this site may step. After a state transfer or a freeze, it catches up."""
        state = self._state
        if not state.heartbeat.finite:
            if state.now > state.deadline:
                raise FloatingPointError(f"{state.name} has a model that {self._defect}.")
            return False
        if state.now > state.deadline:
            return True
        if state.cut_off and not state.paired:
            if state.now - state.woke > max(state.job.timeout, GRACE):
                raise PeerError(
                    f"{state.name} was frozen, and the others have given it up and cannot be "
                    "found. Its model is out of date; start it again to resume."
                )
            return False
        state.cut_off = False
        overtaken = state.now - state.resumed < GRACE and not state.job.by_clock
        if not (self._behind or overtaken) or state.own.stage < m.READY:
            return True
        running = [it for it in state.neighbours.values() if it.running and it.heartbeat.finite]
        rounds = [it.heartbeat.version.rounds for it in running if it.paired]
        stepping = any(it.record and not it.record.stalled for it in running)
        if self._behind and stepping and not rounds:
            return False
        self.set_version(rounds=max([self.version.rounds, *rounds]))
        self._behind = False
        return True
