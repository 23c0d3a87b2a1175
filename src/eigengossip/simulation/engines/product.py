"""``W @ x`` for wide rows: SciPy's bits, in wider vectors and one pass over the result."""

import numba
import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.gossip.mixing import Mixing


def multiply(mixing: Mixing, x: Array) -> Array:
    """Return ``mixing @ x`` for a matrix ``x`` of the same number type."""
    if len(x) != mixing.n:
        raise ValueError(f"A message needs a row for each of {mixing.n} nodes, not {len(x)} rows.")
    direct, mixed = mixing.direct, np.empty(x.shape, x.dtype)
    _sum_rows(direct.indptr, direct.indices, direct.data, np.ascontiguousarray(x), mixed)
    if mixing.rank:
        mixed += mixing.left @ (mixing.right.T @ x)
    return mixed


@numba.njit(cache=True, nogil=True)
def _sum_rows(starts: Indices, senders: Indices, weights: Array, x: Array, mixed: Array) -> None:
    for node in range(len(mixed)):
        total = mixed[node]
        total[:] = 0
        for term in range(starts[node], starts[node + 1]):
            weight, row = weights[term], x[senders[term]]
            for k in range(len(total)):
                total[k] += weight * row[k]
