"""Linear models and their data, laid out for SIMD.

Features are cut into tiles of one strip each. The parameters of all nodes have the shape
``(tiles, nodes, outputs * strip)``, so everything that concerns one tile is contiguous.
"""

from functools import cached_property
from typing import Any

import numba
import numpy as np

from eigengossip import lanes
from eigengossip.arrays import Array, Indices
from eigengossip.lanes import add_scaled, dot, load, load_like, load_line, prefetch, store
from eigengossip.limits import require_memory
from eigengossip.problems.data.dataset import Examples

_BLOCK_BYTES = 2**19
_SPARSE_DENSITY = 0.6
_AHEAD = 8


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
        self.dtype, self.strip, self.features = dtype, lanes.strip_width(dtype), stored.shape[1] + 1
        self.unit, self.tiles = 1 / examples.scale, -(-self.features // self.strip)
        kind = stored.dtype if stored.dtype == np.uint8 else dtype
        shape = len(stored), self.tiles * self.strip
        require_memory(
            2 * kind.itemsize * shape[0] * shape[1], "Laying out the data", "use fewer examples"
        )
        self.table = lanes.aligned_zeros(shape, kind)
        self.table[:, : self.features - 1] = stored
        self.table[:, self.features - 1] = examples.scale

    def rows(self, examples: Indices | slice) -> Array:
        """Return the features of some examples."""
        return np.multiply(self.table[examples, : self.features], self.unit, dtype=self.dtype)

    def blocks(self, least: int = 1) -> list[slice]:
        """Cut the examples into runs that fit the cache, or have ``least`` rows if that is more."""
        size = max(least, _BLOCK_BYTES // (self.features * self.dtype.itemsize))
        return [slice(start, start + size) for start in range(0, len(self.table), size)]

    def outputs(self, model: Array) -> Array:
        """Apply a model ``(outputs, features)``, giving the shape ``(outputs, examples)``."""
        if self._nonzeros is None:
            return np.hstack([model @ self.rows(block).T for block in self.blocks()])
        line = lanes.LINE_BYTES // self.dtype.itemsize
        by_feature = lanes.aligned_zeros((self.features, -(-len(model) // line) * line), self.dtype)
        by_feature[:, : len(model)] = model.T * self.unit
        outputs = np.empty((len(model), len(self.table)), self.dtype)
        _sparse_outputs(*self._nonzeros, by_feature, outputs)
        return outputs

    @cached_property
    def _nonzeros(self) -> tuple[Array, Array, Array] | None:
        """The table in compressed rows, if enough of it is zero for that to be quicker."""
        count = np.count_nonzero(self.table)
        if count > _SPARSE_DENSITY * len(self.table) * self.features:
            return None
        starts = np.zeros(len(self.table) + 1, np.uint64)
        # One spare entry lets the scan write before it knows whether to keep.
        columns = np.empty(count + 1, np.uint16 if self.features <= 2**16 else np.uint32)
        values = np.empty(count + 1, self.table.dtype)
        _compress(self.table, starts, columns, values)
        return starts, columns, values

    def tiled(self, x: Array) -> Array:
        """Lay out parameters of shape ``(nodes, outputs * features)``."""
        models = x.reshape(len(x), -1, self.features)
        padded = np.pad(models, [(0, 0), (0, 0), (0, -self.features % self.strip)])
        tiles = lanes.aligned_zeros((self.tiles, *models.shape[:2], self.strip), self.dtype)
        tiles[:] = np.moveaxis(padded.reshape(*models.shape[:2], self.tiles, -1), 2, 0)
        return tiles.reshape(self.tiles, len(x), -1)

    def untiled(self, tiles: Array) -> Array:
        """Undo `tiled`."""
        n = tiles.shape[1]
        padded = np.moveaxis(tiles.reshape(self.tiles, n, -1, self.strip), 0, 2)
        return padded.reshape(n, -1, self.tiles * self.strip)[..., : self.features].reshape(n, -1)


@numba.njit(cache=True, nogil=True)
def _compress(table: Array, starts: Indices, columns: Indices, values: Array) -> None:
    kept = np.uint64(0)
    for row in range(len(table)):
        for column in range(table.shape[1]):
            columns[kept], values[kept] = column, table[row, column]
            kept += np.uint64(table[row, column] != 0)
        starts[row + 1] = kept


@numba.njit(cache=True, nogil=True)
def _sparse_outputs(
    starts: Indices, columns: Indices, values: Array, by_feature: Array, outputs: Array
) -> None:
    """Sum the rows of ``by_feature`` that an example's non-zeros select, all outputs at once."""
    line = lanes.LINE_BYTES // by_feature.itemsize
    zeros, sums = np.zeros(line, outputs.dtype), np.empty(line, outputs.dtype)
    floats = np.empty(len(by_feature), outputs.dtype)
    for row in range(outputs.shape[1]):
        which, stored = (
            columns[starts[row] : starts[row + 1]],
            values[starts[row] : starts[row + 1]],
        )
        count = len(which)
        for e in range(count):
            floats[e] = stored[e]
        for first in range(0, len(outputs), line):
            # Four sums at a time hide the latency of each addition.
            a = b = c = d = load_line(zeros, (0,))
            for quad in range(count // 4):
                e = 4 * quad
                a = add_scaled(a, floats[e], load_line(by_feature, (which[e], first)))
                b = add_scaled(b, floats[e + 1], load_line(by_feature, (which[e + 1], first)))
                c = add_scaled(c, floats[e + 2], load_line(by_feature, (which[e + 2], first)))
                d = add_scaled(d, floats[e + 3], load_line(by_feature, (which[e + 3], first)))
            for e in range(count - count % 4, count):
                a = add_scaled(a, floats[e], load_line(by_feature, (which[e], first)))
            store(sums, (0,), add_scaled(add_scaled(a, 1, b), 1, add_scaled(c, 1, d)))
            for k in range(min(line, len(outputs) - first)):
                outputs[first + k, row] = sums[k]


@numba.njit(cache=True, nogil=True)
def score(tile: Array, table: Array, column: int, examples: Indices, parts: Array) -> None:
    """Set ``parts[i, s, k]`` to one tile's part of node i's output k on its example s."""
    strip, flat = tile.shape[1] // parts.shape[2], examples.ravel()
    for node in range(len(tile)):
        for s in range(examples.shape[1]):
            ahead = min(node * examples.shape[1] + s + _AHEAD, len(flat) - 1)
            prefetch(table, (flat[ahead], column), tile)
            features = load_like(table, (examples[node, s], column), tile)
            for k in range(parts.shape[2]):
                parts[node, s, k] = dot(load(tile, (node, k * strip)), features)
