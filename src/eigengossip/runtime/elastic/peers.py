"""An elastic job, as each rank of a node sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from eigengossip.core.tensors import CPU, all_finite
from eigengossip.runtime.elastic.meeting import Attendees, convened
from eigengossip.runtime.elastic.membership import READY, Membership
from eigengossip.runtime.elastic.standing import Standing
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import LinkStats, PeerError, Peers
from eigengossip.runtime.transport.tree import Tree

T = TypeVar("T")
_ERRORS = {kind.__name__: kind for kind in (PeerError, ValueError, FloatingPointError)}
_LEAVING_PATIENCE = 2.0  # seconds, once SIGTERM has come


class Replica(Protocol):
    """What a node that joins takes from a neighbour."""

    def export(self) -> dict[str, Tensor]:
        """Return copies on the host. The first is the model."""

    def buffers_finite(self) -> bool:
        """Return whether the model's buffers are."""

    def adopt(self, tensors: dict[str, Tensor]) -> None:
        """Take up another node's."""


class ElasticPeers(Peers):
    """The nodes that are present. All ranks of a node make the same calls, and its first decides.

    Attributes
    ----------
    standing
        Where the node's model stands.
    moved
        Called with the round, and whether the model is another, when either has been replaced.
    by_clock
        Whether the nodes exchange by the clock, so that each has its own count of rounds.
    leaving
        Whether the first rank has had SIGTERM.
    """

    all_connected, elastic = False, True

    def __init__(
        self, kind: str, node: int, size: int, ranks: Peers, membership: Membership | None
    ) -> None:
        self.kind, self.rank, self.size, self.lost = kind, node, size, set()
        self.backend, self.device, self.timeout, self.salt = "gloo", CPU, ranks.timeout, ""
        self.local = self.replicas = ranks if kind == "site" else None
        self.group, self._ranks, self._membership = ranks.group, ranks, membership
        self.standing, self.running, self._stage = Standing(0, 0, node, ()), False, 0
        self.moved: Callable[[int, bool], None] = lambda rounds, replaced: None
        self.replica: Replica
        self.by_clock = self.leaving = self._closed = self._taken = False

    @property
    def membership(self) -> Membership:
        """That of the first rank."""
        assert self._membership
        return self._membership

    @property
    def first(self) -> bool:
        """Whether this is the first rank of its node."""
        return self._membership is not None

    @property
    def leads(self) -> bool:
        """Whether this rank writes results: the first of each site, or the lowest that is left."""
        return self.first if self.local else super().leads

    @property
    def several(self) -> bool:
        """Whether the node has more ranks than one."""
        return bool(self.local and self.local.size > 1)

    def decided(self, decide: Callable[[], T]) -> T:
        """Return on every rank what a function gives on the first, which must be plain data."""
        if self._closed:
            raise ValueError(f"{self.kind.title()} {self.rank} has been closed; do this before.")
        found, fault = None, None
        try:
            if self._membership:
                with self._membership.overlay.changed:
                    found = decide()
        except tuple(_ERRORS.values()) as error:
            fault = error
        if self.several:
            name = next((name for name, kind in _ERRORS.items() if isinstance(fault, kind)), None)
            found, name, text = collectives.share(self._ranks, "a step", [found, name, str(fault)])[
                0
            ]
            fault = fault or (name and _ERRORS[name](text))
        if fault:
            raise fault
        return found  # type: ignore[return-value]

    def spread(self, tensors: Sequence[Tensor]) -> None:
        """Give the node's other ranks the first one's values."""
        if self.several:
            collectives.broadcast(self._ranks, "the sharing of a message", tensors)

    def attend(self, done: Callable[[], bool] = lambda: True) -> None:
        """Between two steps, hand models over and take them as need be, until ``done``."""

        def decide() -> list[Any]:
            own = self.membership
            return [own.next_task(done), own.standing, sorted(own.lost), self.termination.requested]

        while True:
            task, standing, lost, self.leaving = self.decided(decide)
            self._stand(Standing(*standing), replaced=False)
            self.lost = set(lost)
            if task is None:
                return
            (self._give if task == "give" else self._take)()

    def rendezvous(self, least: int = 1, timeout: float = 0.0, *, ready: bool = False) -> None:
        """Agree with the others on the model to start from, after one more stage of the start."""
        self._stage, over = READY if ready else self._stage % READY + 1, []
        self.decided(lambda: over.append(self.membership.begin_stage(self._stage, least, timeout)))
        self.attend(lambda: over[0]() or self.termination.requested)
        self.running = ready
        self.decided(lambda: self.membership.overlay.publish(running=ready))

    def outdates(self, saved: Standing) -> bool:
        """Return whether a model that this node has taken at its start is ahead of a saved one."""
        return self._taken and not self.running and self.standing.work > saved.work

    def resume(self, loaded: Standing | None) -> None:
        """Go on after all have had the chance to load a state, as this node may have done.

        In a running job they first stop together, or each would take back what the others hold.
        """
        if self.running:
            self.decided(lambda: self.membership.overlay.publish(stage=0))
            with self.meeting("the loading of a state") as present:
                self.decided(lambda: self.membership.overlay.publish(running=False))
                collectives.share(present, "the loading of a state")
            self.running, self._stage = False, 1
        if loaded:
            self.decided(lambda: self.membership.renew(loaded))
            self.standing, self._taken = loaded, False
        self.rendezvous()

    def stepped(self, rounds: int) -> None:
        """Count a step's work, and attend to the neighbours."""
        self.standing = self.standing._replace(rounds=rounds)
        if own := self._membership:
            with own.overlay.changed:
                standing = own.standing
                own.move(rounds, standing.work + len(standing.company))
        self.attend()

    def skip_to(self, rounds: int) -> None:
        """Go on at a later round, with the same model."""
        self.decided(lambda: self.membership.move(rounds, self.membership.standing.work))
        self._stand(self.standing._replace(rounds=rounds), replaced=False)

    def keep_count(self, rounds: int) -> None:
        """Go back to no round before one that this node has reached, unless all are in step."""
        if self.by_clock and rounds > self.standing.rounds:
            self.skip_to(rounds)

    def awaited(self) -> bool:
        """Return whether another node is waiting for this one to come to a meeting."""

        def waits() -> bool:
            view, own = (roster := self.membership.overlay.roster).view, roster.own
            records = (view.records[node] for node in view.present)
            return any(it.waits and it.meeting > own.meeting for it in records)

        return self.decided(waits)

    def heal(self) -> None:
        """Take a neighbour's model in place of one that is not finite."""
        self.decided(lambda: self.membership.spoil())
        self.attend()

    def hurry(self) -> None:
        """Wait no longer for a neighbour that is away."""
        if self._membership:
            self._membership.overlay.patience = _LEAVING_PATIENCE

    @contextmanager
    def meeting(self, purpose: str) -> Iterator[Peers]:
        """Yield the nodes that are present, once all of them have made this call."""

        def tree() -> list[list[int]]:
            own, found = self.membership, self.membership.overlay.roster.own.tree or []
            for node in set(range(self.size)) - own.overlay.roster.view.present:
                if own.overlay.roster.own.running:
                    own.miss(node, purpose)
            return [found, sorted(own.lost)]  # type: ignore[list-item]

        try:
            self.attend(
                lambda: convened(self.membership.overlay, purpose, alone=self.termination.requested)
            )
            links, lost = self.decided(tree)
            self.lost = set(lost)
            yield Attendees(self, Tree(dict(links)))  # type: ignore[arg-type]
        finally:
            if self._membership:
                with self._membership.overlay.changed:
                    self._membership.overlay.publish(purpose="")

    def links(self) -> dict[int, LinkStats]:
        """Return what the first rank has measured of its channels."""
        neighbours = self._membership.overlay.neighbours.copy() if self._membership else {}
        return {node: neighbours[node].channel.gauge.stats for node in sorted(neighbours)}

    def close(self) -> None:
        """Leave the job."""
        if self._closed:
            return
        self._closed = True
        if self._membership:
            self._membership.overlay.close()
        if self.local:
            self.local.group = self.group = None
        super().close()

    def _stand(self, standing: Standing, *, replaced: bool) -> None:
        moved, self.standing = standing.rounds != self.standing.rounds, standing
        if moved or replaced:
            self.moved(standing.rounds, replaced)

    def _give(self) -> None:
        named = self.replica.export()
        tensors, sound = list(named.values()), self.replica.buffers_finite()

        def give() -> None:
            if not (sound and all_finite(tensors[:1])):
                self.membership.spoil()
            finite = self.membership.overlay.pulse.finite
            self.membership.give({"keys": list(named), "checked": 1}, tensors if finite else [])

        self.decided(give)

    def _take(self) -> None:
        tensors: list[Tensor] = []

        def take() -> list[Any]:
            note, arrived = self.membership.take()
            tensors.extend(arrived)
            forms = [(it.shape, str(it.dtype).removeprefix("torch.")) for it in tensors]
            return [note["keys"], note["standing"], forms]

        keys, standing, forms = self.decided(take)
        tensors = tensors or [torch.empty(s, dtype=getattr(torch, dtype)) for s, dtype in forms]
        self.spread(tensors)
        self.replica.adopt(dict(zip(keys, tensors, strict=True)))
        self._taken, rounds = True, self.standing.rounds
        self._stand(Standing(*standing), replaced=True)
        self.keep_count(rounds)
