"""Tensors that are made only if they are used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eigengossip.core.tensors import tree_map

_PROPERTIES = Tensor.shape, Tensor.dtype, Tensor.device, Tensor.ndim, Tensor.itemsize
_OF_THE_FORM = {it.__get__ for it in _PROPERTIES}  # type: ignore[union-attr]
_OF_THE_FORM |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__}


class Lazy(Tensor):
    """Has a shape, a type and a device. Any other use computes its `value`, once."""

    compute: Callable[[], Tensor] | None
    _value: Tensor

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        compute: Callable[[], Tensor],
    ) -> "Lazy":
        """Return one that stands for what a function gives."""
        lazy = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        lazy.compute = compute
        return lazy

    @property
    def value(self) -> Tensor:
        """The plain tensor."""
        if self.compute:
            self._value, self.compute = self.compute(), None
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OF_THE_FORM:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*computed(args), **computed(kwargs or {}))


def computed(given: Any) -> Any:
    """Return a value, or a container of such, with a plain tensor in place of each `Lazy`."""
    return tree_map(lambda it: it.value if isinstance(it, Lazy) else it, given)
