"""Predicting, in about linear time, whether a sparse factorisation will stay sparse."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from eigengossip.core import draws
from eigengossip.core.arrays import Sparse
from eigengossip.core.draws import Purpose

#: The widest front that is factorised unasked. The work grows as its cube.
MAX_FRONT = 1500
_PEELED_DEGREE = 8


def front(matrix: Sparse) -> int:
    """Estimate the size of the largest dense block in the factor of a symmetric matrix.

    A level of a breadth-first search cuts the graph in two, and elimination turns such a cut into
    a dense block. Trees and graphs with hubs have wide levels but no fill, so after a wide
    level, nodes of low degree are eliminated first, as a good ordering would do.
    """
    pattern = sparse.csr_array((matrix != 0) + sparse.eye_array(matrix.shape[0], dtype=bool))
    width = _widest_level(pattern)
    while width > MAX_FRONT:
        core = _peeled(pattern)
        if core.shape[0] > 0.95 * pattern.shape[0]:
            return min(width, _widest_level(core))
        pattern = core
        width = min(width, core.shape[0])
    return width


def depth(matrix: Sparse) -> int:
    """Return the most hops from the first node to another: at least half the diameter."""
    return int(dijkstra(matrix != 0, indices=0, unweighted=True).max())


def _widest_level(pattern: Sparse) -> int:
    """Search each component from any node, and again from the node that was found last."""
    labels = connected_components(pattern, connection="strong")[1]
    sizes = np.bincount(labels)
    ends, depths = np.cumsum(sizes), np.zeros(len(labels))
    for _ in range(2):
        farthest = np.lexsort((depths, labels))[ends - 1]
        depths = dijkstra(pattern, indices=farthest, unweighted=True, min_only=True)
    return int(np.bincount((ends - sizes)[labels] + depths.astype(int)).max())


def _peeled(pattern: Sparse) -> Sparse:
    """Eliminate nodes of low degree, no two of them neighbours, linking each one's neighbours."""
    n = pattern.shape[0]
    degrees = np.diff(pattern.indptr) - 1  # The diagonal is stored.
    rank = degrees + draws.uniform(0, Purpose.PROBE, n, np.arange(n))
    lowest_nearby = np.minimum.reduceat(rank[pattern.indices], pattern.indptr[:-1])
    gone = (rank == lowest_nearby) & (degrees <= _PEELED_DEGREE)
    bridges = pattern[gone][:, ~gone]
    return sparse.csr_array(pattern[~gone][:, ~gone] + bridges.T @ bridges)
