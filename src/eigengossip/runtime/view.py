"""What is gossiped of a model, which a framework may cast, shard or tie after it is wrapped."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import PREFIX
from eigengossip.algorithms.rows import State
from eigengossip.core.tensors import CPU, kept
from eigengossip.runtime.layout import layout_of
from eigengossip.runtime.membership.admission import trained_parameters
from eigengossip.runtime.row import TensorRow, box_of, is_sharded, local, memory_of, plain_name
from eigengossip.runtime.shards.columns import Columns, Gathered
from eigengossip.runtime.shards.placement import REMAINDER, Holding, Placement, SpreadState
from eigengossip.runtime.shards.share import Box, Share
from eigengossip.runtime.shards.spread import Holder, Spread
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Alone, Peers
from eigengossip.runtime.wrapped.iterates import Iterates
from eigengossip.runtime.wrapped.optimizers import parameters_of


class View:
    """A model's trained parameters, as they now are. `lay_out` completes it.

    Attributes
    ----------
    trained, distinct
        The parameters by name, and the same with only the first of any that share their memory.
    row, columns
        What this rank holds of the distinct ones, and what it steps and exchanges.
    ranks, boxes, placements
        The ranks of the site, what each holds of each sharded parameter, and of the row and state.
    by_shard
        Whether it gossips its own shard, with the ranks that hold the same at the other nodes.
    """

    row: Iterates
    columns: Columns
    boxes: list[dict[str, Box]]
    placements: list[Placement]

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, local: Collection[str], *, offload: bool
    ) -> None:
        self._model, self._optimizer, self.local, self._offload = model, optimizer, local, offload
        self._sharding = _sharding_modules(model)
        self.reshard()
        self.trained = trained_parameters(model, optimizer, local)
        self.distinct = _distinct(self.trained)
        self._seen: list[Any] = []  # the optimiser's parameters and their types, at the last look

    @property
    def named(self) -> dict[str, nn.Parameter]:
        """All parameters, whether or not they are trained."""
        return {plain_name(name): p for name, p in self._model.named_parameters()} | self.trained

    def lay_out(self, ranks: Peers | None, parts: Composed, *, by_shard: bool) -> None:
        """Make the rows. The ``ranks`` are those of a site, which do so together."""
        self._site, self._parts, self.by_shard = ranks, parts, by_shard
        self.ranks, self._types = ranks or Alone(), [p.dtype for p in self.trained.values()]
        self.row = row = Iterates(self.distinct.values(), self._optimizer, offload=self._offload)
        size, fragments, offload = self.ranks.size, parts.timing.fragments, self._offload
        own = {name: box_of(p) for name, p in self.named.items() if ranks and is_sharded(p)}
        said = collectives.share(self.ranks, "the shards", own).values() if own else [own] * size
        self.boxes = list(said)
        held, width = self.shares(self.distinct), self.width(self.distinct)
        if by_shard or all(share.width == width for share in held):
            self.placements = [Placement(it, None if by_shard else it) for it in held]
            apart = by_shard and size > 1
            self.columns = Columns(row, fragments, offload=offload, own_messages=apart)
            self.columns.layout = layout_of(self._model, self.distinct, lambda p: local(p).shape)
        else:
            self.columns = Gathered(
                row, fragments, width, held, self.ranks, parts.elementwise, offload=offload
            )
            self.placements = self.columns.placements
            self.columns.layout = layout_of(self._model, self.distinct)

    def shares(
        self, named: Mapping[str, Tensor], boxes: Sequence[Mapping[str, Box]] = ()
    ) -> list[Share]:
        """Return what each rank holds of the row of some parameters, or held with other boxes."""
        shapes = [(p if self._site else local(p)).shape for p in named.values()]
        return [Share.of(shapes, map(own.get, named)) for own in boxes or self.boxes]

    def width(self, named: Mapping[str, Tensor]) -> int:
        """Return how many entries of some parameters the node has."""
        return sum((p if self._site else local(p)).numel() for p in named.values())

    def spread(self, named: Mapping[str, Tensor], row: TensorRow | None = None) -> Spread:
        """Return the node's row of some parameters, or a row that is sharded as they are."""
        row = row or TensorRow(named.values())
        holders = (Holder(*it, row) for it in enumerate(self.shares(named)))
        return Spread(self.ranks, holders, self.width(named), "the gathering of a chunk")

    def spread_state(
        self, state: State, placements: Sequence[Placement] = (), fragments: int = 0
    ) -> SpreadState:
        """Return the site's state, given this rank's, which may have had other placements."""
        placements, ranks = placements or self.placements, self.ranks
        holdings = [Holding(k, it, state) for k, it in enumerate(placements)]
        if len(set(placements)) > 1:
            forms = {key: list(it.shape) for key, it in state.items()}
            for rank, theirs in collectives.share(ranks, "the shards", forms).items():
                like = {key: state[key].new_empty(()).expand(it) for key, it in theirs.items()}
                if rank != ranks.rank:
                    holdings[rank] = Holding(rank, placements[rank], like)
        count = fragments or len(self.columns.fragments)
        return SpreadState(ranks, holdings, self.width(self.distinct), count)

    def allocate(self, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return memory for an entry of the state."""
        return kept(shape, dtype, self.row.device, self.device_of(key) != self.row.device)

    def device_of(self, key: str) -> torch.device:
        """Return where an entry of the state is. A rule computes on all of its own at once."""
        offload = self._offload and (key.startswith(PREFIX) or key == REMAINDER)
        return CPU if offload else self.row.device

    def reshard(self) -> None:
        """Drop what FSDP2 has gathered, which would hide the parameters and outlast a change."""
        for module in self._sharding:
            module.reshard()

    def refresh(self, *, started: bool) -> bool:
        """Look at the model again, and return whether it can be gossiped as before.

        Its type may change at any time. Until it has ``started``, it may be sharded or tied too.
        """
        self._sharding = self._sharding if started else _sharding_modules(self._model)
        self.reshard()
        held = [p for p in parameters_of(self._optimizer) if p.requires_grad]
        seen = [*map(id, held), *(p.dtype for p in held)]
        if started and seen == self._seen:
            return True
        old, row = list(map(id, self.distinct.values())), self.row
        local = (p for name, p in self._model.named_parameters() if plain_name(name) in self.local)
        if set(held) - {*self.trained.values(), *local}:
            found = trained_parameters(self._model, self._optimizer, self.local)
            reshaped = [p.shape for p in found.values()] != [p.shape for p in self.trained.values()]
            if started or self.by_shard or reshaped:
                return False
            self.trained = found
        if started and _distinct(self.trained).keys() - self.distinct.keys():
            return False  # A cast has undone a tie.
        self.distinct = self.distinct if started else _distinct(self.trained)
        retyped = self._types != [p.dtype for p in self.trained.values()]
        if retyped or old != list(map(id, self.distinct.values())):
            self.lay_out(self._site, self._parts, by_shard=self.by_shard)
        self.row.take_remainder(row.remainder)
        self._seen = seen
        return True


def _sharding_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "reshard")]


def _distinct(named: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    first: dict[object, str] = {}
    return {name: p for name, p in named.items() if first.setdefault(memory_of(p), name) == name}
