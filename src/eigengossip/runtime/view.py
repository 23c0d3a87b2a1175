"""What is gossiped of a model, which a framework may cast, shard or tie after it is wrapped."""

from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer

from eigengossip.runtime.membership.admission import trained_parameters
from eigengossip.runtime.row import Row, memory_of, plain_name
from eigengossip.runtime.wrapped.combined import parameters_of
from eigengossip.runtime.wrapped.iterates import Iterates


class View:
    """A model's trained parameters, as they now are. `lay_out` makes the rows.

    Attributes
    ----------
    trained, distinct
        The parameters by name, and the same with only one of those that share their memory.
    weights, row
        The rows of those two. The first is for copying a model, and the second for the algorithm.
    """

    weights: Row
    row: Iterates

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, local: Collection[str], *, offload: bool
    ) -> None:
        self._model, self._optimizer, self.local, self._offload = model, optimizer, local, offload
        self._sharding = _sharding_modules(model)
        self.reshard()
        self.trained = trained_parameters(model, optimizer, local)
        self.distinct = _distinct(self.trained)
        self._held: list[Any] = []

    def lay_out(self, *, shards: bool) -> None:
        """Make the rows, of this rank's ``shards`` or of the whole parameters."""
        options = {"shards": shards, "offload": self._offload}
        self.weights = Row(list(self.trained.values()), **options)
        self.row = Iterates(list(self.distinct.values()), self._optimizer, **options)
        self._types = [p.dtype for p in self.trained.values()]

    def plain_row(self) -> Row:
        """Return the row of the distinct parameters themselves."""
        return Row(self.row.parameters, shards=self.row.shards, offload=self._offload)

    def reshard(self) -> None:
        """Drop what FSDP2 has gathered, which would hide the parameters and outlast a change."""
        for module in self._sharding:
            module.reshard()

    def follow(self, *, started: bool) -> bool:
        """Look at the model again, and return whether it can be gossiped as before.

        Its type may change at any time. Until it has ``started``, it may be sharded or tied too.
        """
        self._sharding = self._sharding if started else _sharding_modules(self._model)
        self.reshard()
        held = [p for p in parameters_of(self._optimizer) if p.requires_grad]
        marks = [*map(id, held), *(p.dtype for p in held)]
        if started and marks == self._held:
            return True
        old, row = list(map(id, self.distinct.values())), self.row
        local = (p for name, p in self._model.named_parameters() if plain_name(name) in self.local)
        if set(held) - {*self.trained.values(), *local}:
            found = trained_parameters(self._model, self._optimizer, self.local)
            shapes = ([p.shape for p in it.values()] for it in (found, self.trained))
            if started or row.shards or next(shapes) != next(shapes):
                return False
            self.trained = found
        if started and _distinct(self.trained).keys() - self.distinct.keys():
            return False  # A cast has undone a tie.
        self.distinct = self.distinct if started else _distinct(self.trained)
        retyped = self._types != [p.dtype for p in self.trained.values()]
        if retyped or old != list(map(id, self.distinct.values())):
            self.lay_out(shards=row.shards)
        self.row.take_remainder(row.remainder)
        self._held = marks
        return True


def _sharding_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "reshard")]


def _distinct(named: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    first: dict[object, str] = {}
    return {name: p for name, p in named.items() if first.setdefault(memory_of(p), name) == name}
