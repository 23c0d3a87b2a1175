"""Which of a row's columns belong to which of the model's tensors."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from eigengossip.algorithms.rows import Rows


class Parameter(NamedTuple):
    """One of a model's tensors, or the piece of it that is being exchanged.

    Attributes
    ----------
    offset
        Its first column.
    hidden
        Whether it is a layer's matrix, and neither an embedding nor that of the output.
    """

    name: str
    shape: tuple[int, ...]
    offset: int = 0
    hidden: bool = False

    @property
    def size(self) -> int:
        """How many entries it has."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """The tensors in a row, in their order. Rows of which nothing is known are one vector.

    Attributes
    ----------
    itemsize
        The bytes of a parameter, which a plan prices.

    Examples
    --------
    >>> layout = Layout.of({"weight": (4, 3), "bias": (4,)})
    >>> [(it.name, it.shape) for it in layout.cut(slice(2, 14)).parameters]
    [('weight', (1,)), ('weight', (3, 3)), ('bias', (2,))]
    """

    _model: tuple[Parameter, ...] = ()
    _start: int = 0
    _stop: int | None = None
    itemsize: int = field(default=4, repr=False, compare=False)

    @classmethod
    def of(cls, shapes: Mapping[str, Sequence[int]], hidden: Collection[str] = ()) -> "Layout":
        """Return that of some tensors by name."""
        return cls.joined([Parameter(k, tuple(it), 0, k in hidden) for k, it in shapes.items()])

    @classmethod
    def joined(cls, parameters: Sequence[Parameter]) -> "Layout":
        """Return that of some tensors, one after another."""
        offsets = accumulate((it.size for it in parameters), initial=0)
        return cls(tuple(it._replace(offset=k) for it, k in zip(parameters, offsets, strict=False)))

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The tensors. One that is cut comes as a block of whole rows, with vectors beside it."""
        return tuple(piece for it in self._model for piece in self._pieces(it) if piece.size)

    @property
    def width(self) -> int:
        """How many columns it has, or 0 if nothing is known."""
        return sum(it.size for it in self.parameters)

    def split(self, x: Rows) -> list[tuple[Parameter, Rows]]:
        """Return each tensor, with its values in some rows, of shape ``(rows, *shape)``."""
        rows, width = x.shape
        known = width and self.width == width
        return [
            (it, x[:, it.offset : it.offset + it.size].reshape(rows, *it.shape))
            for it in (self.parameters if known else [Parameter("x", (width,))])
        ]

    def cut(self, columns: slice) -> "Layout":
        """Return the layout of some of its columns."""
        start = self._start
        return replace(self, _start=start + columns.start, _stop=start + (columns.stop or 0))

    def _pieces(self, tensor: Parameter) -> Iterator[Parameter]:
        origin = tensor.offset - self._start
        stop = tensor.size if self._stop is None else min(tensor.size, self._stop - tensor.offset)
        if (start := max(0, -origin)) >= stop:
            return
        if stop - start == tensor.size:
            yield tensor._replace(offset=origin)
            return
        row = math.prod(tensor.shape[1:])
        first = min(stop, start + -start % row)
        last = max(first, stop - stop % row)
        shapes = (first - start,), ((last - first) // row, *tensor.shape[1:]), (stop - last,)
        for at, shape in zip((start, first, last), shapes, strict=True):
            yield tensor._replace(shape=shape, offset=origin + at)
