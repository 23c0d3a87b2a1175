"""The columns of a model's row that one rank holds."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch import Tensor

#: A part of a tensor: the start and the stop of its indices in each dimension.
Box: TypeAlias = Sequence[Sequence[int]]


class Shard(NamedTuple):
    """A box of a tensor that begins at column ``start``. The rank holds it from ``offset`` on."""

    start: int
    offset: int
    shape: tuple[int, ...]
    box: tuple[range, ...]

    @classmethod
    def run(cls, start: int, offset: int, size: int) -> "Shard":
        """Return some adjacent columns."""
        return cls(start, offset, (size,), (range(size),))

    @property
    def size(self) -> int:
        """How many entries it has."""
        return math.prod(map(len, self.box))


@dataclass(frozen=True)
class Share:
    """Shards in the order of the row, which the rank holds as one row of ``width`` columns.

    However a tensor is cut, a run of the model's columns is then a run of the rank's.

    Examples
    --------
    >>> right_half = Share.of([(2, 4)], [[(0, 2), (2, 4)]])
    >>> right_half.width, right_half.span(slice(3, 7))
    (4, slice(1, 3, None))
    """

    shards: tuple[Shard, ...]
    width: int

    @classmethod
    def of(cls, shapes: Iterable[Sequence[int]], boxes: Iterable[Box | None]) -> "Share":
        """Return a box of each of the row's tensors. None stands for the full tensor."""
        shards, start, offset = [], 0, 0
        for shape, box in zip(shapes, boxes, strict=True):
            size = math.prod(shape)
            if box is None:
                shards.append(Shard.run(start, offset, size))
            else:
                shards.append(Shard(start, offset, tuple(shape), tuple(range(*it) for it in box)))
            start, offset = start + size, offset + shards[-1].size
        return cls(tuple(it for it in shards if it.size), offset)

    @classmethod
    def of_runs(cls, runs: Iterable[Sequence[int]]) -> "Share":
        """Return some runs of columns, each given by its start and its stop."""
        shards, offset = [], 0
        for start, stop in runs:
            shards.append(Shard.run(start, offset, stop - start))
            offset += stop - start
        return cls(tuple(shards), offset)

    @classmethod
    def full(cls, width: int) -> "Share":
        """Return all columns."""
        return cls.of_runs([(0, width)])

    def span(self, columns: slice) -> slice:
        """Return where some of the model's columns are among the rank's."""
        return slice(self._before(columns.start), self._before(columns.stop))

    def pieces(self, columns: slice, values: Tensor, own: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield matching views of the ``values`` of some columns, and of the rank's ``own``."""
        origin = self._before(columns.start)
        for shard in self.shards[max(0, self._begun_by(columns.start) - 1) :]:
            if shard.start >= columns.stop:
                break
            ends = columns.start - shard.start, columns.stop - shard.start
            at = shard.offset + _held(shard, ends[0]) - origin
            first = max(0, -ends[0])
            for block in blocks(shard.shape, *ends):
                sizes = list(map(len, block))
                part = values[0, first : (first := first + math.prod(sizes))].view(sizes)
                part = part[tuple(map(_within, block, shard.box))]
                yield part, own[0, at : (at := at + part.numel())].view(part.shape)

    def extract(self, columns: slice, values: Tensor) -> Tensor:
        """Return the rank's part of the values of some columns."""
        span = self.span(columns)
        if span.stop - span.start == values.shape[1]:
            return values
        own = values.new_empty(1, span.stop - span.start)
        for part, target in self.pieces(columns, values, own):
            target.copy_(part)
        return own

    def _begun_by(self, column: int) -> int:
        """Return how many shards are of tensors that begin at a column or before it."""
        return bisect_right(self.shards, column, key=lambda it: it.start)

    def _before(self, column: int) -> int:
        """Return how many of the rank's columns lie before one of the model's."""
        if not (k := self._begun_by(column)):
            return 0
        shard = self.shards[k - 1]
        return shard.offset + _held(shard, column - shard.start)


def blocks(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """Cut a run of a tensor's entries into boxes, in order.

    >>> list(blocks((3, 4), 3, 9))
    [(range(0, 1), range(3, 4)), (range(1, 2), range(0, 4)), (range(2, 3), range(0, 1))]
    """
    start, stop, inner = max(start, 0), min(stop, math.prod(shape)), math.prod(shape[1:])
    while start < stop:
        index, rest = divmod(start, inner)
        if count := 0 if rest else (stop - start) // inner:
            yield range(index, index + count), *map(range, shape[1:])
        else:
            for block in blocks(shape[1:], rest, stop - index * inner):
                yield range(index, index + 1), *block
        start = (index + max(count, 1)) * inner


def _held(shard: Shard, stop: int) -> int:
    """Return how many of a tensor's first entries are in a shard."""
    return sum(
        math.prod(len(it[_within(it, side)]) for it, side in zip(block, shard.box, strict=True))
        for block in blocks(shard.shape, 0, stop)
    )


def _within(outer: range, inner: range) -> slice:
    return slice(max(inner.start - outer.start, 0), max(inner.stop - outer.start, 0))
