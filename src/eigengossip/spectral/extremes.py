"""The two ends of a Laplacian's spectrum, and their eigenvectors."""

import math
from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from eigengossip.core.arrays import Array, Sparse
from eigengossip.spectral import factorisation, fill, lanczos, spectrum
from eigengossip.spectral.moments import ROUNDING
from eigengossip.spectral.spectrum import Spectrum

#: Up to this size, a dense decomposition is quicker than loading the sparse machinery.
SMALL = 1000
_INVERSE_ITERATIONS = 6


def range_of(pieces: Iterable[Spectrum]) -> tuple[float, float]:
    """Return the lowest and highest rate."""
    low, high = math.inf, -math.inf
    for rates, _ in pieces:
        low, high = min(low, float(rates.min())), max(high, float(rates.max()))
    return low, high


def oscillates(laplacian: Sparse) -> bool:
    """Return whether -1 is an eigenvalue because nodes keep nothing and the graph is bipartite."""
    if np.any(np.abs(laplacian.diagonal() - 1) > ROUNDING):
        return False
    matrix = sparse.triu(-laplacian, k=1)
    if matrix.data.min() < 0:
        return False
    cover = sparse.block_array([[None, matrix], [matrix, None]])
    return connected_components(cover, directed=False, return_labels=False) > 1


def extreme_rates(laplacian: Sparse) -> tuple[float, float]:
    """Return the lowest and highest rate of a connected graph's weighted Laplacian.

    They are exact unless the matrix can be neither decomposed nor factorised. Then the highest errs
    upward, as a polynomial fitted too short would amplify the modes that it left out.
    """
    n = laplacian.shape[0]
    if n <= SMALL:
        return range_of([spectrum.dense(laplacian.toarray())])
    if fill.front(laplacian) > fill.MAX_FRONT:
        found = lanczos.ends(
            laplacian.__matmul__, n, lambda at: max(at.low_error, at.high_error) < 0.01 * at.low
        )
        return found.low, found.high + found.high_error
    # The highest rate is found by inverting about a shift that lies just above it.
    rough = lanczos.ends(laplacian.__matmul__, n, lambda _: True, least=200)
    margin = 1e-9 * rough.high + rough.high_error
    while True:
        shift = rough.high + margin
        try:
            above = factorisation.Inverse(shift * sparse.eye_array(n, format="csr") - laplacian)
        except factorisation.NotPositiveDefiniteError:
            margin *= 8
        else:
            high = shift - 1 / factorisation.largest_eigenvalue(above, n)
            return factorisation.lowest_rate(laplacian), high


def mode_of(laplacian: Sparse, rate: float) -> Array:
    """Return a unit eigenvector for a known rate, by inverse iteration.

    It is the projection of a fixed vector. So where the rate is repeated, as on a ring, the choice
    does not depend on the linear algebra library.
    """
    from scipy.sparse.linalg import splu

    n = laplacian.shape[0]
    shift = rate - max(1e-7 * rate, 1e-13)
    factors = splu(sparse.csc_array(laplacian - shift * sparse.eye_array(n)), "MMD_AT_PLUS_A")
    mode = np.sin(np.arange(1.0, n + 1) ** 2)
    for _ in range(_INVERSE_ITERATIONS):
        mode = factors.solve(mode)
        mode -= mode.mean()
        mode /= np.sqrt(np.square(mode).sum())
    return mode
