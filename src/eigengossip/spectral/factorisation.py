"""The exact noise gain of a sparse symmetric matrix, from two LDL factorisations.

With ``L = I - W``, on the vectors that sum to zero::

    (I - W^2)^-1 = (L^-1 + (2I - L)^-1) / 2

The trace of that operator gives Q, and its largest eigenvalue is ``1/p``.
"""

from collections.abc import Callable

import numba
import numpy as np
import qdldl
from scipy import sparse

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.spectral import lanczos


class NotPositiveDefiniteError(ArithmeticError):
    """A pivot was not positive."""


class Inverse:
    """The inverse of a sparse positive definite matrix, on the vectors that sum to zero.

    The matrix must have the constant vector as an eigenvector. If ``singular``, its eigenvalue is
    0.
    """

    def __init__(self, matrix: Sparse, singular: bool = False) -> None:
        self.n = matrix.shape[0]
        upper = sparse.triu(matrix, format="csc")
        if singular:
            # Tying one node to ground adds a constant to every entry of the inverse, and no more.
            diagonal = upper.diagonal()
            diagonal[np.argmax(diagonal)] *= 2
            upper.setdiag(diagonal)
        try:
            self._solver = qdldl.Solver(upper, upper=True)
        except (RuntimeError, ValueError) as error:
            raise NotPositiveDefiniteError from error
        self._lower, self._pivots, _ = self._solver.factors()
        if not np.all(self._pivots > 0):
            raise NotPositiveDefiniteError

    def __call__(self, columns: Array) -> Array:
        """Solve for each column."""
        solved = np.array([self._solver.solve(column) for column in columns.T.copy()]).T
        return solved - solved.mean(axis=0)

    def trace(self) -> float:
        """Return the trace, by selected inversion."""
        lower = self._lower
        rows = lower.indices.astype(np.uint32)
        diagonal = _inverse_diagonal(lower.indptr.astype(np.int64), rows, lower.data, self._pivots)
        return float(diagonal.sum() - self._solver.solve(np.ones(self.n)).mean())


@numba.njit(cache=True, nogil=True)
def _inverse_diagonal(starts: Indices, rows: Indices, lower: Array, pivots: Array) -> Array:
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


def shifted_trace(matrix: Sparse, shift: complex) -> complex:
    """Return the trace of ``(matrix - shift I)^-1``, for a shift off the spectrum's interval.

    Its real or its imaginary part is then definite, so it has an ``L D L'`` without pivoting.
    """
    from scipy.sparse.linalg import splu

    shifted = sparse.csc_array(matrix - complex(shift) * sparse.eye_array(matrix.shape[0]))
    factors = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    lower = sparse.tril(factors.L, -1, format="csc").sorted_indices()
    starts, rows = lower.indptr.astype(np.int64), lower.indices.astype(np.uint32)
    return complex(_inverse_diagonal(starts, rows, lower.data, factors.U.diagonal()).sum())


class Resolvent:
    """``(I - W^2)^-1`` on the vectors that sum to zero, given ``I - W``.

    Raises `NotPositiveDefiniteError` if an eigenvalue of W other than the first is not in (-1, 1).
    """

    def __init__(self, laplacian: Sparse) -> None:
        self.n = laplacian.shape[0]
        self._halves = (
            Inverse(laplacian, singular=True),
            Inverse(2 * sparse.eye_array(self.n, format="csr") - laplacian),
        )

    def __call__(self, columns: Array) -> Array:
        """Apply it to each column."""
        slow, fast = self._halves
        return (slow(columns) + fast(columns)) / 2

    def noise_gain(self) -> float:
        """Return Q."""
        return max(0.0, (sum(half.trace() for half in self._halves) / 2 - (self.n - 1)) / self.n)

    def gap(self) -> float:
        """Return p."""
        return min(1.0, 1 / largest_eigenvalue(self, self.n))


def damped_gain(matrix: Sparse, decay: float) -> float:
    """Return ``sum_{i>=2} lambda_i^2 / (1 - decay lambda_i^2)``, for a decay in (0, 1)."""
    identity, root = sparse.eye_array(matrix.shape[0], format="csr"), decay**0.5
    try:
        halves = [Inverse(identity + sign * root * matrix).trace() for sign in (-1, 1)]
    except NotPositiveDefiniteError:
        return np.inf
    return (sum(halves) / 2 - (matrix.shape[0] - 1)) / decay


def largest_eigenvalue(inverse: Callable[[Array], Array], n: int) -> float:
    """Return it to full precision. Inversion spreads the top of a spectrum, so this is quick."""
    return lanczos.ends(inverse, n, lambda ends: ends.high_error < 1e-9 * ends.high, least=8).high
