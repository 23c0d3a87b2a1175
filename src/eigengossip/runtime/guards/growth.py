"""A model that has blown up, and would ruin its neighbours although it is finite."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

_FACTOR, _LEAST_SIZE, _SHIFT_FACTOR = 30.0, 0.1, 1000.0


class Growth:
    """Tells a model that is far larger than it last was. A size is a root mean square."""

    def __init__(self) -> None:
        self._first = math.inf
        self._sizes: dict[Hashable, float] = {}

    def start(self, tensors: Sequence[Tensor]) -> None:
        """Begin with a model. It may grow more at first, as it may be far from its scale."""
        self._first, self._sizes = _FACTOR * max(1, _size(tensors)), {}

    def allows(self, tensors: Sequence[Tensor], message: Hashable = None) -> bool:
        """Return whether a model is finite and of a likely size, or else some kind of message."""
        sizes = self._sizes.values() if message is None else [self._sizes.get(message, 0)]
        most = _FACTOR * max(max(sizes, default=0) or self._first, _LEAST_SIZE)
        if not math.isfinite(size := _size(tensors)):
            return False
        # A step that goes wrong scatters the entries. To shift them all alike may well be meant.
        scatter = _size([it - it.mean() for it in tensors]) if size > most else 0
        if scatter > most or size > _SHIFT_FACTOR * most:
            self.start(tensors)  # If no neighbour has a smaller model, this one stays.
            return False
        if message is not None:
            self._sizes[message] = size
        return True


def _size(tensors: Sequence[Tensor]) -> float:
    wide = (torch.promote_types(it.dtype, torch.float32) for it in tensors)
    norms = (
        torch.linalg.vector_norm(it, dtype=kind) for it, kind in zip(tensors, wide, strict=True)
    )
    return math.hypot(*map(float, norms)) / math.sqrt(max(1, sum(it.numel() for it in tensors)))
