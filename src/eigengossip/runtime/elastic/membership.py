"""With whom a node mixes, and whose model it takes instead. Its training thread decides that.

Two nodes mix if they were present together a moment ago, or start from the same point. Otherwise
the one whose model has had less work takes the other's. The lower node of a channel states where
it stands, and the higher decides, so the two cannot disagree.
"""

import warnings
from collections.abc import Callable
from time import monotonic
from typing import Literal
from uuid import uuid4

from torch import Tensor

from eigengossip.runtime.elastic.neighbour import Neighbour, Parcel
from eigengossip.runtime.elastic.overlay import GRACE_SECONDS, Overlay
from eigengossip.runtime.elastic.standing import Standing
from eigengossip.runtime.membership.greeting import Vigil
from eigengossip.runtime.transport.channel import Note
from eigengossip.runtime.transport.peers import PeerError, PeerWarning

#: The stage of a node that is about to step. Each load before that is a stage of its own.
READY = 2**30


class Membership:
    """The part of a node's first rank in an elastic job. Callers hold the overlay's lock.

    Attributes
    ----------
    lost
        The nodes that this one has missed, and that are not back.
    """

    def __init__(self, overlay: Overlay, standing: Standing, *, survive: bool) -> None:
        self.overlay, self._standing, self._survive = overlay, standing, survive
        self.lost: set[int] = set()
        self._name = f"{overlay.kind.title()} {overlay.sites.own}"
        self._donor: Neighbour | None = None  # whose model has been asked for
        self._taken_at: int | None = None  # its turns, if a running node's was taken at a start
        self._behind = False  # Whether the round is still that of a model that was taken.
        self._spoiled = 0.0  # when
        self._refused: set[str] = set()

    @property
    def standing(self) -> Standing:
        """Where this node's model stands."""
        own, present = self.overlay.roster.own, self.overlay.roster.view.present
        if not own.running:
            return self._standing
        return Standing(self._standing.rounds, self._standing.work, own.node, sorted(present))

    def move(self, rounds: int, work: int) -> None:
        """Note the model's progress."""
        self._standing = self._standing._replace(rounds=rounds, work=work)
        self.overlay.pulse = self.overlay.pulse._replace(rounds=rounds, work=work)

    def spoil(self) -> None:
        """Note that the model is not finite, so that it is replaced at the next chance."""
        if self.overlay.pulse.finite:
            self.overlay.pulse = self.overlay.pulse._replace(finite=False)
            self._spoiled = monotonic()
            self._excuse()
            self.overlay.beat()
            self._warn(f"has a model that is not finite in round {self._standing.rounds}")

    def renew(self, standing: Standing, parent: str = "") -> None:
        """Begin with another model, which no neighbour has accepted yet."""
        overlay = self.overlay
        self._standing, self._taken_at, overlay.recent = standing, None, {}
        overlay.pulse, overlay.stranded = overlay.pulse._replace(finite=True), None
        overlay.passed = overlay.passed and (standing.rounds, -1)
        self.move(standing.rounds, standing.work)
        for neighbour in overlay.neighbours.values():
            neighbour.reset()
        self._excuse()
        overlay.beat()
        overlay.publish(life=uuid4().hex, parent=parent)

    def miss(self, node: int, purpose: str) -> None:
        """Note that a node is not there for something, and tell the user unless it has left."""
        overlay = self.overlay
        if node in self.lost:
            return
        ending = overlay.endings.get(node)
        if ending and not self._survive:
            raise PeerError(
                f"{self._name} needs {overlay.kind} {node}, which {ending} in {purpose}; see that "
                f"{overlay.kind}'s log, or go on without it by survive=True.",
                [node],
            )
        self.lost.add(node)
        if ending:
            self._warn(f"goes on without {overlay.kind} {node}, which {ending} in {purpose}")

    def next_task(self, done: Callable[[], bool]) -> Literal["give", "take"] | None:
        """Wait until a model is to be handed over, or until nothing is and ``done`` holds."""
        overlay = self.overlay
        overlay.seen = monotonic()
        while True:
            self._negotiate()
            if any(it.asks for it in overlay.neighbours.values()):
                return "give"
            if self._donor and self._donor.gift and self._donor.gift[1]:
                return "take"
            if self._donor and (self._donor.gift or self._donor.channel.ending):
                self._donor.gift, self._donor = None, None
            if not self._donor and (donor := self._choose_donor()):
                self._donor, donor.ahead = donor, False
                donor.channel.post({"kind": "ask"})
            self._excuse()
            if not self._donor and self._rejoined() and done():
                return None
            awaited = [it for it in overlay.neighbours.values() if it.accepted or it.running]
            overlay.wait([self._donor] if self._donor else awaited)

    def give(self, note: Note, tensors: list[Tensor]) -> None:
        """Send this node's model to those who have asked. With no tensors, it is a refusal."""
        overlay, own = self.overlay, self.overlay.roster.own
        overlay.recent[own.life] = monotonic()
        note |= {"kind": "gift", "standing": self.standing, "life": own.life}
        note |= {"recent": list(overlay.recent), "meeting": own.meeting - own.waits}
        for neighbour in overlay.neighbours.values():
            if neighbour.asks:
                neighbour.asks = False
                overlay.beat([neighbour])
                neighbour.channel.post(note, tensors)

    def take(self) -> Parcel:
        """Return the model that has arrived, and go on from where it stands."""
        overlay, donor = self.overlay, self._donor
        assert donor
        assert donor.gift
        (note, tensors), donor.gift, self._donor = donor.gift, None, None
        if (standing := Standing(*note["standing"])).rounds and self._taken_at is None:
            why = "has had no more work" if overlay.pulse.finite else "is not finite"
            why = f"as its own, of round {self._standing.rounds}, {why}"
            self._warn(
                f"takes the model of {overlay.kind} {donor.node} at round {standing.rounds}, "
                + (why if self._standing.rounds or not overlay.pulse.finite else "to join the job")
            )
        self.renew(standing, note["life"])
        overlay.recent = dict.fromkeys(note["recent"], monotonic())
        overlay.pulse = overlay.pulse._replace(turns=donor.pulse.turns)
        overlay.publish(meeting=note["meeting"])
        if donor.running:
            self._behind = True
            self._taken_at = None if overlay.roster.own.running else donor.pulse.turns
        return note, tensors

    def begin_stage(self, stage: int, least: int, timeout: float) -> Callable[[], bool]:
        """Enter a stage of the start, and return what tells whether that is over.

        It is once ``least`` nodes have come, and all that have are agreed on their models. If the
        job is running already, it is once this node has what that has.
        """
        overlay, roster = self.overlay, self.overlay.roster
        turns = [it.pulse.turns for it in overlay.neighbours.values() if it.running]
        if self._taken_at is not None and max(turns, default=0) > self._taken_at + 1:
            overlay.recent = {}  # The model that it took is out of date already.
            overlay.publish(life=uuid4().hex, parent="")
        overlay.publish(stage=stage, running=False)
        vigil, enough_since = Vigil(overlay.sites, timeout), None

        def over() -> bool:
            nonlocal enough_since
            view, own = roster.view, roster.own.node
            records = [view.records[node] for node in view.reachable]
            running = {it.node for it in records if it.running}
            missing = sorted(set(range(roster.layout.n)) - view.reachable)
            if not running and len(records) < least and all(it.stage <= stage for it in records):
                awaited = sorted(roster.layout.around(own) & set(missing)) or missing
                vigil.check(awaited, quiet=overlay.kind == "rank")
                enough_since = None
                return False
            enough_since = enough_since or monotonic()
            waited = monotonic() - enough_since
            if waited > overlay.patience:
                return True
            if stage < READY and running:
                return any(it.running for it in overlay.neighbours.values())
            if any(it.stage > stage for it in records):
                return True
            due = roster.layout.around(own) & view.reachable if waited < GRACE_SECONDS else set()
            agreed = (due | overlay.neighbours.keys()) - running <= overlay.accepted.keys()
            if running:
                return bool(running & view.present) and (agreed or waited > GRACE_SECONDS / 5)
            early = missing and stage == 1 and waited < GRACE_SECONDS
            together = all(it.stage == stage and it.node in view.present for it in records)
            return agreed and together and not early

        return over

    def _negotiate(self) -> None:
        overlay, own = self.overlay, self.overlay.roster.own
        while overlay.dialer.disagreements:
            found = overlay.dialer.disagreements.popleft()
            if not (own.running or overlay.accepted):
                raise ValueError(found)
            if found not in self._refused:
                self._refused.add(found)
                self._warn(f"has refused a site. {found.rstrip('.')}")
        for node in sorted(self.lost & overlay.roster.view.present):
            if node in overlay.accepted or node not in overlay.roster.layout.around(own.node):
                self.lost.remove(node)
                if overlay.endings.pop(node, None):
                    self._warn(f"has {overlay.kind} {node} back")
        loading = own.purpose and not own.running
        for it in () if self._donor or loading else overlay.neighbours.values():
            undecided = not (it.accepted or it.ahead or it.channel.ending)
            finite = overlay.pulse.finite and it.pulse.finite
            if undecided and finite and it.record and it.record.stage == own.stage:
                (self._claim if own.node < it.node else self._decide)(it)

    def _knows(self, neighbour: Neighbour) -> bool:
        assert neighbour.record
        return bool(self.overlay.recent.keys() & {neighbour.record.life, neighbour.record.parent})

    def _claim(self, neighbour: Neighbour) -> None:
        claim = {"kind": "claim", "lives": self.overlay.lives(neighbour)}
        claim |= {"standing": self.standing, "knows": self._knows(neighbour)}  # type: ignore[dict-item]
        if claim != neighbour.claim:
            neighbour.claim = claim
            self.overlay.beat([neighbour])
            neighbour.channel.post(claim)

    def _decide(self, neighbour: Neighbour) -> None:
        if (claim := neighbour.claim) is None:
            return
        own, theirs, neighbour.claim = self.standing, Standing(*claim["standing"]), None
        neighbour.accepted = (claim["knows"] and self._knows(neighbour)) or own.fits(theirs)
        if not neighbour.accepted and theirs.merit >= own.merit:
            neighbour.ahead = True
            return
        verdict = {"kind": "verdict", "lives": self.overlay.lives(neighbour)}
        self.overlay.beat([neighbour])
        neighbour.channel.post(verdict | {"accepted": neighbour.accepted})
        self.overlay.publish()

    def _choose_donor(self) -> Neighbour | None:
        overlay, own = self.overlay, self.overlay.roster.own
        sound = [it for it in overlay.neighbours.values() if it.pulse.finite]
        sound = [it for it in sound if not it.channel.ending]
        if not overlay.pulse.finite:
            able = [it for it in sound if it.accepted] or [it for it in sound if it.running]
            if not (able or (overlay.accepted and monotonic() < self._spoiled + GRACE_SECONDS / 2)):
                raise FloatingPointError(
                    f"{self._name} has a model that is not finite, and no neighbour has a better "
                    "one; resume from the last checkpoint, with a smaller learning rate."
                )
        elif own.stage < READY and self._taken_at is None:
            work = self._standing.work
            able = [it for it in sound if it.ahead or (it.running and it.pulse.work > work)]
        else:
            able = [it for it in sound if it.ahead]
        return min(able, key=lambda it: (it.pulse.away > 1, it.channel.gauge.latency), default=None)

    def _rejoined(self) -> bool:
        """Return whether it may step. One that has taken a model first gets the present round."""
        overlay = self.overlay
        if not overlay.pulse.finite:
            return False
        if overlay.stranded and not overlay.accepted:
            if monotonic() - overlay.stranded > max(overlay.timeout, GRACE_SECONDS):
                raise PeerError(
                    f"{self._name} was frozen, and the others have given it up and cannot be "
                    "found. Its model is out of date; start it again to resume."
                )
            return False
        overlay.stranded = None
        if not self._behind or overlay.roster.own.stage < READY:
            return True
        running = [it for it in overlay.neighbours.values() if it.running and it.pulse.finite]
        if running and not any(it.accepted for it in running):
            return False
        rounds = [it.pulse.rounds for it in running if it.accepted]
        self.move(max([self._standing.rounds, *rounds]), self._standing.work)
        self._behind = False
        return True

    def _excuse(self) -> None:
        self.overlay.excused = bool(self._donor) or not self.overlay.pulse.finite
        self.overlay.match()

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self._name} {text}.", PeerWarning, stacklevel=3)
