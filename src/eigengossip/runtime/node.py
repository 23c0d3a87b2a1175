"""A rank as a node of the gossip, or as a part of one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.exchanges import settled
from eigengossip.algorithms.rows import State
from eigengossip.core.tensors import Tensors, all_finite
from eigengossip.gossip.core import Gossip
from eigengossip.runtime import handover
from eigengossip.runtime.frozen import Frozen, digest
from eigengossip.runtime.guards.growth import Growth
from eigengossip.runtime.membership import admission
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.row import is_sharded, local
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.view import View
from eigengossip.runtime.wrapped.combined import stepping
from eigengossip.runtime.wrapped.iterates import Iterates

_SAMPLE = 4096


@dataclass(eq=False)
class Node:
    """A rank's model and its peers, who have agreed on the job and start from the same model.

    Attributes
    ----------
    asked, algorithm
        The algorithm as it was given, and with the outer rule that suits the gossip.
    positions, followers
        For each data set: the next position in each lane, and what its sampler does after a step.
    nodes
        The node of each rank of the process group, by its global rank.
    state
        That of the algorithm.
    resumed
        Whether it goes on from a model that was saved, or that another node has trained.
    saved_with
        The algorithm of the state that it has loaded, if that is not its own.
    term
        That of the state which it has loaded. A job that does not survive passes it on, or earlier
        checkpoints would prevail over its own.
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
    followers: dict[str, Callable[[], None]] = field(default_factory=dict)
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
    def buffers(self) -> Tensors:
        """Those that are saved with the model."""
        return admission.saved_buffers(self.model)

    @property
    def shard(self) -> int | None:
        """Which shard of the model this rank keeps the state of, or None if it keeps all of it."""
        view = self.view
        own = view.by_shard or view.columns.dealt
        return dist.get_rank() if own and any(map(is_sharded, view.row.parameters)) else None

    def require_equal_ranks(self) -> None:
        """Compare a sample within a site, since each of its ranks mixes its own copy."""
        if (view := self.view).by_shard or view.ranks.size == 1:
            return
        row = view.spread(view.trained, view.weights)
        ends = slice(0, min(_SAMPLE, row.width)), slice(max(0, row.width - _SAMPLE), row.width)
        own = digest(row[columns] for columns in ends)
        if len(set(collectives.share(view.ranks, "a comparison", own).values())) > 1:
            raise ValueError(
                f"The ranks of site {self.peers.rank} hold different models; join them by DDP or "
                "FSDP2, or make each a site of its own."
            )

    def note_size(self) -> None:
        """Judge the model's growth from here on, if it could be replaced by a neighbour's."""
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
        """Return whether the model is, after an elastic node has replaced a spoiled one."""
        finite, sound = self.health()
        if not sound and isinstance(self.peers, ElasticPeers):
            self.peers.heal(finite=finite)
            return True
        return finite

    @torch.no_grad()
    def export(self) -> Tensors:
        """Return copies of all that a node takes over when it joins."""
        self.state = settled(self.state)
        return handover.exported(self.view, self.buffers, self.state)

    @torch.no_grad()
    def adopt(self, tensors: Tensors, *, spoiled: bool) -> None:
        """Take up another node's `export`. The wrapped optimiser's state stays, if it is sound."""
        for each in stepping(self.optimizer):
            held = (value for own in each.state.values() for value in own.values())
            if spoiled or not all_finite(map(local, filter(torch.is_tensor, held))):
                each.state.clear()
        self.view.reshard()
        self.state.clear()
        self.state = handover.adopted(self.view, self.buffers, tensors)
        self.note_size()
        self.resumed = True
