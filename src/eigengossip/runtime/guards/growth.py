"""A model that has blown up, and would ruin its neighbours although it is finite."""

import math
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from eigengossip.core.tensors import norm, pieces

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
        sizes = [*self._sizes.values()] if message is None else [self._sizes.get(message, 0)]
        most = _FACTOR * max(max(sizes, default=0) or self._first, _LEAST_SIZE)
        if not math.isfinite(size := _size(tensors)):
            return False
        # A step that goes wrong scatters the entries. To shift them all alike may well be meant.
        scatter = _size(tensors, centred=True) if size > most else 0
        if scatter > most or size > _SHIFT_FACTOR * most:
            self.start(tensors)  # If no neighbour has a smaller model, this one stays.
            return False
        if message is not None:
            self._sizes[message] = size
        return True


def _size(tensors: Sequence[Tensor], *, centred: bool = False) -> float:
    def parts(tensor: Tensor) -> Iterator[Tensor]:
        mean = tensor.mean() if centred else None
        return (it if mean is None else it - mean for it in pieces([tensor]))

    length = norm(it for tensor in tensors for it in parts(tensor))
    return length / math.sqrt(max(1, sum(it.numel() for it in tensors)))
