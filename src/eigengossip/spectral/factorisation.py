"""The exact noise gain of a sparse symmetric matrix, from two LDL factorisations.

With ``L = I - W``, on the vectors that sum to zero::

    (I - W^2)^-1 = (L^-1 + (2I - L)^-1) / 2

The trace of that operator gives Q, and its largest eigenvalue is ``1/p``.
"""

from collections.abc import Callable

import numpy as np
import qdldl
from scipy import sparse

from eigengossip.core.arrays import Array, Sparse
from eigengossip.spectral import lanczos


class NotPositiveDefiniteError(ArithmeticError):
    """A pivot was not positive."""


class Inverse:
    """The inverse of a sparse positive definite matrix, on the vectors that sum to zero.

    The constant vector must be an eigenvector. ``singular`` says that its eigenvalue is 0.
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
        total = _inverse_trace(self._lower, self._pivots).real
        return total - float(self._solver.solve(np.ones(self.n)).mean())


def _inverse_trace(lower: Sparse, pivots: Array) -> complex:
    """Return the trace of ``(L D L')^-1``, given L without its diagonal."""
    from eigengossip.spectral.selected_inversion import inverse_diagonal

    starts, rows = lower.indptr.astype(np.int64), lower.indices.astype(np.uint32)
    return complex(inverse_diagonal(starts, rows, lower.data, pivots).sum())


def shifted_trace(matrix: Sparse, shift: complex) -> complex:
    """Return the trace of ``(matrix - shift I)^-1``, for a shift off the spectrum's interval.

    Its real or its imaginary part is then definite, so it has an ``L D L'`` without pivoting.
    """
    from scipy.sparse.linalg import splu

    shifted = sparse.csc_array(matrix - complex(shift) * sparse.eye_array(matrix.shape[0]))
    factors = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    lower = sparse.tril(factors.L, -1, format="csc").sorted_indices()
    return _inverse_trace(lower, factors.U.diagonal())


class Resolvent:
    """``(I - decay W^2)^-1`` on the vectors that sum to zero, given ``I - W``.

    Raises `NotPositiveDefiniteError` if noise has no steady state. Without decay, that is when an
    eigenvalue of W other than the first is outside (-1, 1).
    """

    def __init__(self, laplacian: Sparse, decay: float = 1.0) -> None:
        self.n, self._decay = laplacian.shape[0], decay
        identity, root = sparse.eye_array(self.n, format="csr"), decay**0.5
        self._halves = (
            Inverse((1 - root) * identity + root * laplacian, singular=decay == 1),
            Inverse((1 + root) * identity - root * laplacian),
        )

    def __call__(self, columns: Array) -> Array:
        """Apply it to each column."""
        slow, fast = self._halves
        return (slow(columns) + fast(columns)) / 2

    def total_gain(self) -> float:
        """Return ``sum_{i>=2} lambda_i^2 / (1 - decay lambda_i^2)``, which is n Q without decay."""
        trace = sum(half.trace() for half in self._halves) / 2
        return max(0.0, (trace - (self.n - 1)) / self._decay)

    def gap(self) -> float:
        """Return p, if there is no decay."""
        return min(1.0, 1 / largest_eigenvalue(self, self.n))


def lowest_rate(laplacian: Sparse) -> float:
    """Return the lowest eigenvalue on the vectors that sum to zero, or 0 if it is not positive."""
    try:
        return 1 / largest_eigenvalue(Inverse(laplacian, singular=True), laplacian.shape[0])
    except NotPositiveDefiniteError:
        return 0.0


def largest_eigenvalue(inverse: Callable[[Array], Array], n: int) -> float:
    """Return it to full precision. Inversion spreads the top of a spectrum, so this is quick."""
    return lanczos.ends(inverse, n, lambda ends: ends.high_error < 1e-9 * ends.high, least=8).high
