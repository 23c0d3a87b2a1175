"""A rank as a node of the gossip, or as a part of one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.exchanges import settled
from eigengossip.algorithms.rows import State, prefixed, within
from eigengossip.core.mapped import spooled
from eigengossip.core.tensors import Tensors, all_finite
from eigengossip.gossip.core import Gossip
from eigengossip.runtime.frozen import Frozen, digest
from eigengossip.runtime.guards.growth import Growth
from eigengossip.runtime.membership import admission
from eigengossip.runtime.network import payloads
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.row import TensorRow, copy, is_sharded, local, refill
from eigengossip.runtime.shards.placement import Holding, Placement, SpreadState
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.shards.spread import Holder, Spread
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.tensors import tensors_of
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.view import View
from eigengossip.runtime.wrapped.iterates import Iterates
from eigengossip.runtime.wrapped.optimizers import stepping

_SAMPLE = 4096


@dataclass(eq=False)
class Node:
    """A rank's model and its peers, who have agreed on the job and start from the same model.

    Attributes
    ----------
    asked, algorithm
        The algorithm as it was given, and with the outer rule that suits the gossip.
    positions, step_hooks
        For each data set: the next position in each lane, and what its sampler does after a step.
    nodes
        The node of each rank of the process group, by its global rank.
    state
        The algorithm's state.
    resumed
        Whether it goes on from a model that was saved, or that another node has trained.
    saved_with
        The algorithm of the state that it has loaded, if that is not its own.
    term
        The term of the state that it has loaded. A job without ``survive`` saves it again, or
        earlier checkpoints would prevail over its own.
    """

    model: nn.Module
    optimizer: Optimizer
    asked: Algorithm
    algorithm: Algorithm
    gossip: Gossip
    facts: Facts
    peers: Peers
    view: View
    frozen: Frozen
    nodes: dict[int, int]
    state: State = field(default_factory=dict)
    growth: Growth = field(default_factory=Growth)
    positions: dict[str, list[int]] = field(default_factory=dict)
    step_hooks: dict[str, Callable[[], None]] = field(default_factory=dict)
    resumed: bool = False
    saved_with: str | None = None
    term: int = 0

    def __post_init__(self) -> None:
        # Masks and the like hold infinities by design.
        self._watched = {name for name, it in self.buffers.items() if all_finite([local(it)])}

    @property
    def row(self) -> Iterates:
        """What the algorithm steps."""
        return self.view.row

    @property
    def elastic(self) -> ElasticPeers | None:
        """Its peers, if they may come, go and lag."""
        return self.peers if isinstance(self.peers, ElasticPeers) else None

    @property
    def buffers(self) -> Tensors:
        """The buffers that are in the model's ``state_dict``."""
        return admission.saved_buffers(self.model)

    @property
    def shard(self) -> int | None:
        """Which shard of the model this rank keeps the state of, or None if it keeps all of it."""
        view = self.view
        own = view.by_shard or view.columns.round_robin
        return dist.get_rank() if own and any(map(is_sharded, view.row.parameters)) else None

    def require_equal_ranks(self) -> None:
        """Compare a sample within a site, since each of its ranks mixes its own copy."""
        if (view := self.view).by_shard or view.ranks.size == 1:
            return
        row = view.spread(view.trained)
        ends = slice(0, min(_SAMPLE, row.width)), slice(max(0, row.width - _SAMPLE), row.width)
        own = digest(row[columns] for columns in ends)
        if len(set(collectives.share(view.ranks, "a comparison", own).values())) > 1:
            raise ValueError(
                f"The ranks of site {self.peers.rank} hold different models; join them by DDP or "
                "FSDP2, or make each a site of its own."
            )

    def note_size(self) -> None:
        """Measure the model's growth from here on, if a neighbour's model could replace it."""
        if self.peers.elastic:
            self.growth.start(list(map(local, self.row.parameters)))

    def health(self) -> tuple[bool, bool]:
        """Return whether the node's model is finite, and whether it has not blown up either."""
        parameters, view = list(map(local, self.row.parameters)), self.view
        buffers = (local(it) for name, it in self.buffers.items() if name in self._watched)
        finite = all_finite([*parameters, *buffers])
        sends = self.peers.elastic and (self.peers.first or view.columns.own_messages)
        own = finite, finite and (not sends or self.growth.allows(parameters))
        said = collectives.share(view.ranks, "a check", own).values()
        return all(it[0] for it in said), all(it[1] for it in said)

    def finite(self) -> bool:
        """Return whether the model is finite. An elastic node first replaces one that is not."""
        finite, sound = self.health()
        if not sound and self.elastic:
            self.elastic.replace_invalid_model(finite=finite)
            return True
        return finite

    @torch.no_grad()
    def export(self) -> Tensors:
        """Return the model and the state for a site that joins, as one rank would hold them.

        The site's first rank gets copies on the host, or in temporary files. The others get none.
        """
        self.state, view = settled(self.state), self.view
        weights, first = view.spread(view.trained), view.ranks.rank == 0

        def allocate(key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if first and 16 * weights.width > payloads.SPOOLED_BYTES:
                return tensors_of(spooled([math.prod(shape) * dtype.itemsize]), [(dtype, shape)])[0]
            return torch.empty(shape, dtype=dtype)

        state, others = view.spread_state(self.state), [Share((), 0)] * (view.ranks.size - 1)
        model = allocate("", (1, weights.width * first), weights.dtype)
        weights.copy_to(TensorRow([model]), [Share.full(weights.width), *others])
        shares = Share.full(state.width), *others
        moved = state.moved([Placement(it, it) for it in shares], allocate)
        if not first:
            return {}
        buffers = {k: copy(allocate(k, it.shape, it.dtype), it) for k, it in self.buffers.items()}
        return {"model": model} | prefixed(buffers, "buffer.") | prefixed(moved, "state.")

    @torch.no_grad()
    def adopt(self, tensors: Tensors, *, spoiled: bool) -> None:
        """Load the `export` that the first rank has. The optimiser keeps a finite state."""
        for each in stepping(self.optimizer):
            held = (value for own in each.state.values() for value in own.values())
            if spoiled or not all_finite(map(local, filter(torch.is_tensor, held))):
                each.state.clear()
        view, width = self.view, tensors["model"].shape[1]
        view.reshard()
        self.state.clear()
        holder = Holder(0, Share.full(width), TensorRow([tensors["model"]]))
        model = Spread(view.ranks, [holder], width, "the taking of a model")
        model.copy_to(TensorRow(view.trained.values()), view.shares(view.trained))
        view.row.restart()
        for name, buffer in self.buffers.items():
            if (saved := tensors.get("buffer." + name)) is not None:
                refill(buffer, self._on_first({name: saved}).copied(name, view.allocate))
        self.state = self._on_first(within(tensors, "state.")).moved(view.placements, view.allocate)
        self.note_size()
        self.resumed = True

    def _on_first(self, state: State) -> SpreadState:
        view = self.view
        full = Share.full(view.width(view.distinct))
        holding = Holding(0, Placement(full, full), state)
        return SpreadState(view.ranks, [holding], full.width, len(view.columns.fragments))
