"""The row that an algorithm steps, where that is more than the parameters hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from eigengossip.runtime.row import Row, assign, local, own_part
from eigengossip.runtime.wrapped.combined import each_of


class Iterate(NamedTuple):
    """What an optimiser steps in place of a parameter, and the share of its changes that this gets.

    Master weights have no share, as the parameter is their rounded copy.
    """

    tensor: Tensor
    share: float | None = None


class Iterates(Row):
    """A `Row` in float32 at least, which reads and writes what the optimiser really steps.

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
        self,
        parameters: Sequence[nn.Parameter],
        optimizer: Optimizer,
        *,
        shards: bool,
        offload: bool,
    ) -> None:
        super().__init__(parameters, shards=shards, offload=offload)
        self._optimizer = optimizer
        self.narrow = self.dtype if self.dtype.itemsize < 4 else None
        self.dtype = torch.promote_types(self.dtype, torch.float32)
        self._lossy = any(p.itemsize < 4 for p in parameters)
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
        """Take the parameters for all that there is, as they have been replaced."""
        self.find_iterates()
        self.remainder = None
        for parameter, iterate in self._iterates.items():
            local(iterate.tensor).copy_(local(parameter))

    def take_remainder(self, remainder: Tensor | None) -> None:
        """Take up that of an earlier row. Parameters that have been widened absorb it."""
        self.remainder = None
        if remainder is None or remainder.shape != self.shape:
            return
        if self._lossy:
            self.remainder = remainder.to(self.device)
        else:
            self.find_iterates()
            self[:, :] = self.clone().add_(remainder.to(self.device))

    def __setitem__(self, key: tuple[slice, slice], values: Tensor) -> None:
        super().__setitem__(key, values)
        if not self._lossy:
            return
        if self.remainder is None:
            self.remainder = torch.zeros(self.shape, dtype=torch.bfloat16, device=self.device)
        for k, _, part in self._overlaps(key[1]):
            new = values[:, part]
            self.remainder[key][:, part] = (new - new.to(self._source(k).dtype)).nan_to_num_(
                0, 0, 0
            )

    def to(self, dtype: torch.dtype, copy: bool = True) -> Tensor:
        """Return a copy in another number type."""
        return super().to(dtype) if self.remainder is None else self.clone().to(dtype)

    def __getitem__(self, key: tuple[slice, slice]) -> Tensor:
        values = super().__getitem__(key)
        return values if self.remainder is None else values.add_(self.remainder[key])

    def _source(self, k: int) -> Tensor:
        found = self._iterates.get(parameter := self.parameters[k])
        return found.tensor if found else parameter

    def _assign(self, k: int, values: Tensor) -> None:
        if found := self._iterates.get(parameter := self.parameters[k]):
            values = own_part(parameter, values)
            if found.share is None:
                local(parameter).copy_(values)
            else:
                local(parameter).add_(values - local(found.tensor), alpha=found.share)
        assign(self._source(k), values)

    def _view(self, k: int) -> Tensor | None:
        return None if self.parameters[k] in self._iterates else super()._view(k)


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
