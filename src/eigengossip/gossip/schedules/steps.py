"""Several gossip steps in one round, which act as a polynomial in W."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Sparse
from eigengossip.core.limits import require_memory
from eigengossip.spectral.moments import ROUNDING

MAX_STEPS = 1000


@dataclass(frozen=True)
class Steps:
    """``count`` steps of plain gossip, or of Chebyshev's recurrence.

    Attributes
    ----------
    interval
        For Chebyshev gossip, ``(1 - lambda_2, 1 - lambda_n)``. Among polynomials of this degree,
        Chebyshev's has the largest spectral gap, though not always the lowest noise gain.
    """

    count: int = 1
    interval: tuple[float, float] | None = None

    @property
    def single(self) -> bool:
        """Whether a round applies W once, as it is."""
        return self.count == 1 and self.interval is None

    def rates(self, rates: Array) -> Array:
        """Map eigenvalues of ``I - W`` to those of ``I - P(W)``."""
        if self.single:
            return rates
        # An eigenvalue of -1 must square to exactly 1, or it would pass for a slow mode.
        rates = np.where(np.abs(rates - 2) < ROUNDING, 2.0, rates)
        return self._recur(rates, lambda done: rates * (1 - done))

    def matrix(self, matrix: Sparse) -> Sparse:
        """Return ``P(W)``."""
        n = matrix.shape[0]
        identity = sparse.eye_array(n, format="csr")
        laplacian = identity - matrix

        def remove(done: Sparse) -> Sparse:
            entries = min(n * n, done.nnz * laplacian.nnz / n)
            job = f"The matrix of {self.count} gossip steps on {n:,} nodes"
            require_memory(80 * entries, job, "use fewer steps")
            return laplacian - laplacian @ done

        return identity - self._recur(laplacian, remove)

    def pull(self, x: Any, pull_once: Callable[[Any], Any]) -> Any:
        """Return ``P(W) x - x``, in ``count`` calls of a function that returns ``W x - x``."""
        return self._recur(pull_once(x), lambda done: pull_once(x + done))

    def _recur(self, first: Any, remove: Callable[[Any], Any]) -> Any:
        """Run the recurrence on ``1 - P``, where ``remove(done)`` is ``(1 - W)(1 - done)``."""
        low, high = self.interval or (1.0, 1.0)
        centre, spread = (low + high) / 2, (high - low) / (high + low)
        before, done, momentum = 0 * first, first / centre, 2.0
        for _ in range(self.count - 1):
            momentum = 1 / (1 - spread**2 * momentum / 4)
            moved = done + remove(done) / centre
            before, done = done, momentum * moved + (1 - momentum) * before
        return done
