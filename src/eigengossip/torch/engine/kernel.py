"""Descending and mixing in one pass over the memory of a CPU.

At small batches a round is bound by how often it sweeps the parameters, and PyTorch takes four
sweeps for what this does in one.
"""

import numba
import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.simd import STRIP_BYTES, add_scaled, load, scale, store

_TILE_NUMBERS = 2**16  # of all nodes together, which stay in the cache


@numba.njit(cache=True, nogil=True)
def descend_and_mix(
    x: Array, gradient: Array, decay: float, step_size: float, entries: Indices, weights: Array
) -> None:
    """Set ``x`` to ``W (decay x - step_size gradient)``, and the gradient to zero.

    ``entries`` holds the receiver and the sender of each of W's weights, in order of receivers.
    Every node has one at least, as its row sums to 1.
    """
    (n, d), strip = x.shape, STRIP_BYTES // x.itemsize
    width = max(1, _TILE_NUMBERS // n // strip) * strip
    moved = np.empty((n, width), x.dtype)
    bounds, senders = np.searchsorted(entries[0], np.arange(n + 1)), entries[1]
    for start in range(0, d, width):
        size = min(width, d - start)
        whole = size - size % strip
        for node in range(n):
            own, slope, tile = x[node, start:], gradient[node, start:], moved[node]
            for k in range(size):
                tile[k], slope[k] = decay * own[k] - step_size * slope[k], 0
        for node in range(n):
            first, last = bounds[node], bounds[node + 1]
            for k in range(0, whole, strip):
                total = scale(weights[first], load(moved, (senders[first], k)))
                for term in range(first + 1, last):
                    total = add_scaled(total, weights[term], load(moved, (senders[term], k)))
                store(x, (node, start + k), total)
            for k in range(whole, size):
                x[node, start + k] = 0
                for term in range(first, last):
                    x[node, start + k] += weights[term] * moved[senders[term], k]
