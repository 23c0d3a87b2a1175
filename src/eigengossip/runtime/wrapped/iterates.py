"""The row that an algorithm steps: the parameters, or what the optimiser keeps in their place."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from eigengossip.algorithms.rows import shifted
from eigengossip.core.tensors import kept
from eigengossip.runtime.row import TensorRow, local
from eigengossip.runtime.wrapped.optimizers import each_of


class Iterate(NamedTuple):
    """The tensor that an optimiser steps in place of a parameter.

    The parameter gets a ``share`` of each change to it. Master weights have no share, as the
    parameter is their rounded copy.
    """

    tensor: Tensor
    share: float | None = None


class Iterates(TensorRow):
    """A `TensorRow` in float32 at least, which reads and writes what the optimiser really steps.

    An optimiser would overwrite a change to the parameters from its master weights, and a
    schedule-free one would pull them back to its own ``z``.

    Attributes
    ----------
    narrow
        The type of the parameters, if all have 16 bits.
    remainder
        What 16-bit parameters could not hold of the values that were assigned. Without it, a
        neighbour's progress of under half their last bit would be lost at each exchange.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], optimizer: Optimizer, *, offload: bool
    ) -> None:
        super().__init__(parameters)
        self._optimizer, self._offload = optimizer, offload
        self.narrow = self.dtype if self.dtype.itemsize < 4 else None
        self.dtype = torch.promote_types(self.dtype, torch.float32)
        self._lossy = any(p.itemsize < 4 for p in self.parameters)
        self.remainder: Tensor | None = None
        self._iterates: dict[Tensor, Iterate] = {}

    def find_iterates(self) -> None:
        """Look at the optimiser's state again, which a step or a load may have replaced."""
        self._iterates = {
            p: found
            for each in each_of(self._optimizer)
            if not type(each).__module__.startswith("torch.")
            for group in each.param_groups
            for p in group["params"]
            if (found := _iterate(p, each.state.get(p) or {}, group))
        }

    def restart(self) -> None:
        """Start again from the parameters' values, which have been replaced."""
        self.find_iterates()
        self.remainder = None
        for parameter, iterate in self._iterates.items():
            local(iterate.tensor).copy_(local(parameter))

    def take_remainder(self, remainder: Tensor | None) -> None:
        """Keep the remainder of an earlier row, or add it to parameters that are now wider."""
        self.remainder = None
        if remainder is None or remainder.shape != self.shape:
            return
        if self._lossy:
            self.remainder = remainder if self._offload else remainder.to(self.device)
        else:
            self.find_iterates()
            self.add(slice(0, self.shape[1]), remainder)

    def fill(self, values: Tensor, columns: slice) -> None:
        """Copy some columns into a row."""
        if self.remainder is None:
            return super().fill(values, columns)
        for chunk in self.chunks(columns):
            super().fill(part := values[:, shifted(chunk, columns.start)], chunk)
            part.add_(self.remainder[:, chunk].to(self.device, non_blocking=True))
        return None

    def _source(self, k: int) -> Tensor:
        found = self._iterates.get(parameter := self.parameters[k])
        return found.tensor if found else parameter

    def _assign(self, k: int, entries: slice, values: Tensor) -> None:
        source, values = self._source(k), values.to(self.device)
        if found := self._iterates.get(parameter := self.parameters[k]):
            row, new = TensorRow([parameter], self.dtype), values[None]
            if found.share is not None:
                new = row[entries].add_(new - TensorRow([source])[entries], alpha=found.share)
            row[entries] = new
        super()._assign(k, entries, values)
        if not self._lossy:
            return
        if self.remainder is None:
            self.remainder = kept(self.shape, torch.bfloat16, self.device, self._offload).zero_()
        rounded = values.to(source.dtype).to(values.dtype)
        lost = torch.sub(values, rounded, out=None if rounded is values else rounded)
        self.remainder[0, shifted(entries, -self._starts[k])] = lost.nan_to_num_(0, 0, 0)

    def _view(self, k: int) -> Tensor | None:
        plain = self.remainder is None and self.parameters[k] not in self._iterates
        return super()._view(k) if plain else None


def _iterate(parameter: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Iterate | None:
    if "z" in state and "train_mode" in group:
        # In training the parameter is beta x + (1 - beta) z, and in evaluation it is x.
        beta = group["betas"][0] if "betas" in group else group["momentum"]
        return Iterate(state["z"], (1 - beta) * group["train_mode"])
    for key, value in state.items():
        alike = torch.is_tensor(value) and value.shape == parameter.shape
        if alike and "master" in str(key) and value.is_floating_point():
            return Iterate(value)
    return None
