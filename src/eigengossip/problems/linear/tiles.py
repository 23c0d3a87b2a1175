"""Linear models and their data, laid out for SIMD.

Features are cut into tiles of one strip each. The parameters of all nodes have the shape
``(tiles, nodes, outputs * strip)``, so everything that concerns one tile is contiguous.
"""

from functools import cached_property
from typing import Any

import numba
import numpy as np

from eigengossip.core import simd
from eigengossip.core.arrays import LINE_BYTES, Array, Indices, aligned_zeros
from eigengossip.core.limits import require_memory
from eigengossip.core.simd import add_scaled, dot, load, load_like, load_line, prefetch, store
from eigengossip.problems.data.dataset import Examples

_BLOCK_BYTES = 2**19
_SPARSE_DENSITY = 0.6
_AHEAD = 8  # examples between asking for one and reading it
_GROUP = 4  # Each example's non-zeros are padded to a multiple of this.
_RUN = 8  # examples whose non-zeros are widened together


class Design:
    """Examples with a constant feature for the intercept, padded with zeros to whole tiles.

    Attributes
    ----------
    table
        Bytes for pixels and ``dtype`` otherwise, of shape ``(examples, tiles * strip)``.
    unit
        The feature value that a 1 in the table stands for.
    features
        The number of features, the constant one included.
    """

    def __init__(self, examples: Examples, dtype: np.dtype[Any]) -> None:
        stored = examples.stored.reshape(len(examples), -1)
        self.dtype, self.strip, self.features = dtype, simd.strip_width(dtype), stored.shape[1] + 1
        self.unit, self.tiles = 1 / examples.scale, -(-self.features // self.strip)
        kind = stored.dtype if stored.dtype == np.uint8 else dtype
        shape = len(stored), self.tiles * self.strip
        require_memory(
            2 * kind.itemsize * shape[0] * shape[1], "Laying out the data", "use fewer examples"
        )
        self.table = aligned_zeros(shape, kind)
        self.table[:, : self.features - 1] = stored
        self.table[:, self.features - 1] = examples.scale

    def rows(self, examples: Indices | slice) -> Array:
        """Return the features of some examples."""
        return np.multiply(self.table[examples, : self.features], self.unit, dtype=self.dtype)

    def blocks(self) -> list[slice]:
        """Cut the examples into runs that fit the cache."""
        size = max(1, _BLOCK_BYTES // (self.features * self.dtype.itemsize))
        return [slice(start, start + size) for start in range(0, len(self.table), size)]

    def outputs(self, model: Array) -> Array:
        """Apply a model ``(outputs, features)``, giving the shape ``(outputs, examples)``."""
        if self._nonzeros is None:
            return np.hstack([model @ self.rows(block).T for block in self.blocks()])
        line = LINE_BYTES // self.dtype.itemsize
        lines = np.pad(model * self.unit, [(0, -len(model) % line), (0, 0)])
        by_feature = aligned_zeros((len(lines) // line, self.features, line), self.dtype)
        by_feature[:] = lines.reshape(-1, line, self.features).mT
        outputs = np.empty((len(model), len(self.table)), self.dtype)
        _sparse_outputs(*self._nonzeros, by_feature, outputs)
        return outputs

    @cached_property
    def _nonzeros(self) -> tuple[Array, Array, Array] | None:
        """The table in compressed rows, if enough of it is zero for that to be quicker."""
        counts = np.hstack([np.count_nonzero(self.table[rows], axis=1) for rows in self.blocks()])
        if counts.mean() > _SPARSE_DENSITY * self.features:
            return None
        starts = np.append(0, np.cumsum(counts + -counts % _GROUP)).astype(np.uint64)
        columns = np.zeros(starts[-1], np.uint16 if self.features <= 2**16 else np.uint32)
        values = np.zeros(starts[-1], self.table.dtype)
        _compress(self.table, starts, columns, values)
        return starts, columns, values

    def tiled(self, x: Array) -> Array:
        """Lay out parameters of shape ``(nodes, outputs * features)``."""
        models = x.reshape(len(x), -1, self.features)
        padded = np.pad(models, [(0, 0), (0, 0), (0, -self.features % self.strip)])
        tiles = aligned_zeros((self.tiles, *models.shape[:2], self.strip), self.dtype)
        tiles[:] = np.moveaxis(padded.reshape(*models.shape[:2], self.tiles, -1), 2, 0)
        return tiles.reshape(self.tiles, len(x), -1)

    def untiled(self, tiles: Array) -> Array:
        """Undo `tiled`."""
        n = tiles.shape[1]
        padded = np.moveaxis(tiles.reshape(self.tiles, n, -1, self.strip), 0, 2)
        return padded.reshape(n, -1, self.tiles * self.strip)[..., : self.features].reshape(n, -1)


@numba.njit(cache=True, nogil=True)
def _compress(table: Array, starts: Indices, columns: Indices, values: Array) -> None:
    for row in range(len(table)):
        kept = starts[row]
        for column in range(table.shape[1]):
            if table[row, column]:
                columns[kept], values[kept] = column, table[row, column]
                kept += np.uint64(1)


@numba.njit(cache=True, nogil=True)
def _sparse_outputs(
    starts: Indices, columns: Indices, values: Array, by_feature: Array, outputs: Array
) -> None:
    """Sum the rows of ``by_feature`` that an example's non-zeros select, all outputs at once."""
    line = LINE_BYTES // by_feature.itemsize
    zeros, sums = np.zeros(line, outputs.dtype), np.empty(line, outputs.dtype)
    floats = np.empty(_RUN * by_feature.shape[1] + _GROUP * _RUN, outputs.dtype)
    for top in range(0, outputs.shape[1], _RUN):
        bottom = min(top + _RUN, outputs.shape[1])
        which, stored = columns[starts[top] : starts[bottom]], values[starts[top] : starts[bottom]]
        for e in range(len(stored)):
            floats[e] = stored[e]
        for first in range(len(by_feature)):
            weights = by_feature[first]
            for row in range(top, bottom):
                # Four sums at a time hide the latency of each addition.
                a = b = c = d = load_line(zeros, (0,))
                start, stop = starts[row] - starts[top], starts[row + 1] - starts[top]
                for e in range(start, stop, np.uint64(_GROUP)):
                    f, g, h = e + np.uint64(1), e + np.uint64(2), e + np.uint64(3)
                    a = add_scaled(a, floats[e], load_line(weights, (which[e], 0)))
                    b = add_scaled(b, floats[f], load_line(weights, (which[f], 0)))
                    c = add_scaled(c, floats[g], load_line(weights, (which[g], 0)))
                    d = add_scaled(d, floats[h], load_line(weights, (which[h], 0)))
                store(sums, (0,), add_scaled(add_scaled(a, 1, b), 1, add_scaled(c, 1, d)))
                for k in range(min(line, len(outputs) - first * line)):
                    outputs[first * line + k, row] = sums[k]


@numba.njit(cache=True, nogil=True)
def spread(tiles: Array, table: Array, examples: Indices, means: Array, shifts: Array) -> float:
    """Return the summed squares of the nodes' deviations from their mean, which goes to ``means``.

    Node i's deviation is applied to its examples ``s``, and added to ``shifts[i, s]``.
    """
    (n, each, outputs), flat = shifts.shape, examples.ravel()
    strip, squares = tiles.shape[2] // outputs, 0.0
    deviation, offset = np.empty((2, tiles.shape[2]), tiles.dtype)
    for index, tile in enumerate(tiles):
        # Measuring from node 0 keeps the digits that matter, and gives 0 when all nodes agree.
        offset[:] = 0
        for node in range(n):
            for at in range(0, len(offset), strip):
                apart = add_scaled(load(tile, (node, at)), -1, load(tile, (0, at)))
                store(offset, (at,), add_scaled(load(offset, (at,)), 1 / n, apart))
        means[index, 0] = tile[0] + offset
        for node in range(n):
            for at in range(0, len(offset), strip):
                apart = add_scaled(load(tile, (node, at)), -1, load(tile, (0, at)))
                apart = add_scaled(apart, -1, load(offset, (at,)))
                store(deviation, (at,), apart)
                squares += dot(apart, apart)
            for s in range(each):
                ahead = flat[min(node * each + s + _AHEAD, len(flat) - 1)]
                prefetch(table, (ahead, index * strip), tile)
                features = load_like(table, (examples[node, s], index * strip), tile)
                for k in range(outputs):
                    shifts[node, s, k] += dot(load(deviation, (k * strip,)), features)
    return squares
