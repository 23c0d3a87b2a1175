"""Dense algebra along links. For a link between i and j, ``a`` is the vector ``e_i - e_j``."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.gossip.network import strengths

_BLOCK_NUMBERS = 2**16


def dense_matrix(links: Indices, on_links: Array, diagonal: Array) -> Array:
    """Return the full symmetric matrix with these entries."""
    matrix, (i, j) = np.diag(diagonal), links.T
    matrix[i, j] = matrix[j, i] = on_links
    return matrix


def dense_mixing(n: int, links: Indices, weights: Array) -> Array:
    """Return W, in which each node keeps what its links do not take."""
    return dense_matrix(links, weights, 1 - strengths(n, links, weights))


def dense_laplacian(n: int, links: Indices, weights: Array) -> Array:
    """Return ``I - W``."""
    return dense_matrix(links, -weights, strengths(n, links, weights))


def incidence(n: int, links: Indices) -> Sparse:
    """Return the matrix that adds up the values on each node's links."""
    ends = links.ravel(), np.repeat(np.arange(len(links)), 2)
    return sparse.csr_array((np.ones(links.size), ends), shape=(n, len(links)))


def inverse(matrix: Array) -> Array | None:
    """Invert a symmetric matrix in place, or return None if it is not positive definite."""
    factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed or factor.diagonal().min() < 1e-6:
        return None
    lower = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    return np.ascontiguousarray(lower.T + lower - np.diag(lower.diagonal()))


def across(rows: Array, links: Indices) -> Array:
    """Return ``a' rows`` for each link."""
    return rows[links[:, 0]] - rows[links[:, 1]]


def forms(matrix: Array, links: Indices) -> Array:
    """Return ``a' matrix a`` for each link."""
    i, j = links.T
    return matrix[i, i] + matrix[j, j] - matrix[i, j] - matrix[j, i]


def add_products(total: Array, left: Array, right: Array, links: Indices) -> None:
    """Add ``(a_e' left a_f) (a_e' right a_f)`` to ``total[e, f]``, for symmetric matrices."""
    left, right = (np.ascontiguousarray(across(it, links).T) for it in (left, right))
    for block in blocks(len(links), len(links)):
        total[block] += across(left, links[block]) * across(right, links[block])


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Cut rows into blocks that stay in the cache."""
    each = max(1, _BLOCK_NUMBERS // width)
    return (slice(start, start + each) for start in range(0, rows, each))
