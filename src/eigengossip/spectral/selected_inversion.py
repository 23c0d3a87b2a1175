"""The diagonal of a sparse inverse. It has a file of its own, since Numba is slow to load."""

import numba
import numpy as np

from eigengossip.core.arrays import Array, Indices


@numba.njit(cache=True, nogil=True)
def inverse_diagonal(starts: Indices, rows: Indices, lower: Array, pivots: Array) -> Array:
    """Return the diagonal of ``(L D L')^-1`` by Takahashi's recurrence.

    Column j of the inverse Z, on the rows S where column j of L has entries, is
    ``-Z[S, S] @ L[S, j]``, and every entry of ``Z[S, S]`` lies within the pattern of L.
    """
    n = len(pivots)
    inverse, diagonal = np.empty_like(lower), np.empty_like(pivots)
    column, product = np.zeros_like(pivots), np.zeros_like(pivots)
    for j in range(n - 1, -1, -1):
        entries = range(starts[j], starts[j + 1])
        for e in entries:
            column[rows[e]] = lower[e]
            product[rows[e]] = diagonal[rows[e]] * lower[e]
        for e in entries:
            k, weight, last = rows[e], lower[e], rows[starts[j + 1] - 1]
            gathered = 0.0
            for f in range(np.uint64(starts[k]), np.uint64(starts[k + 1])):
                i = rows[f]
                if i > last:
                    break
                gathered += inverse[f] * column[i]
                product[i] += inverse[f] * weight
            product[k] += gathered
        diagonal[j] = 1 / pivots[j]
        for e in entries:
            inverse[e] = -product[rows[e]]
            diagonal[j] -= lower[e] * inverse[e]
            column[rows[e]] = 0
    return diagonal
