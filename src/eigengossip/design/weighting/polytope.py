"""The link weights that are allowed, and quadratic models minimised over them.

The only coupling is that a node's weights may sum to at most 1. With a price on each node's sum,
every link can be solved for alone. So a model is minimised by Newton's method on n prices, and any
prices at all give a lower bound on it.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.gossip.network import strengths, symmetric_matrix

_DENSE_NODES = 200
_NEWTON_STEPS = 50
_HALVINGS = 30
_BALANCED = 1e-11


class _Answer(NamedTuple):
    value: float
    weights: Array
    sums: Array


class Polytope:
    """Weights from 0 to 1 that leave no self weight negative, or, if signed, any from -1 to 1.

    Attributes
    ----------
    prices
        Those of the last `step`, from which the next one starts.
    """

    def __init__(self, n: int, links: Indices, signed: bool = False) -> None:
        self.n, self.links, self.signed = n, links, signed
        self._least, self._most_sum = (-1.0, np.inf) if signed else (0.0, 1.0)
        self.prices = np.zeros(n)

    def sums(self, weights: Array) -> Array:
        """Return the sum of each node's weights."""
        return strengths(self.n, self.links, weights)

    def repaired(self, weights: Array) -> Array:
        """Clip the weights, and shrink those of any node whose sum is too large."""
        weights = np.clip(weights, self._least, 1)
        return weights / np.maximum(1, self.sums(weights)[self.links].max(axis=1) / self._most_sum)

    def step(self, weights: Array, gradient: Array, curvature: Array) -> Array:
        """Return the minimiser of a model with this gradient and about this Hessian diagonal.

        Half of a link's curvature is its own, and the rest is shared through the self weights of
        its ends. That is exact for the Frobenius norm of W, and keeps hubs from slowing descent.
        """
        own, shared = curvature / 2, np.full(self.n, curvature.max() / 4)
        np.minimum.at(shared, self.links, curvature[:, None] / 4)
        sums = self.sums(weights)

        def answer(prices: Array) -> _Answer:
            limits = -np.inf, self._most_sum
            return self._answer(weights, sums, gradient, (own, shared), prices, limits)

        now = answer(self.prices)
        for _ in range(_NEWTON_STEPS):
            excess = self.sums(now.weights) - now.sums
            if (worst := np.abs(excess).max()) < _BALANCED:
                break
            free = ((self._least < now.weights) & (now.weights < 1)) / own
            room = np.maximum(now.sums < self._most_sum, min(worst, 1) / 10) / shared
            move = self._solve(free, self.sums(free) + room, excess)
            for _ in range(_HALVINGS):
                trial = answer(self.prices + move)
                if trial.value >= now.value - 1e-13 * abs(now.value):
                    break
                move /= 2
            self.prices, now = self.prices + move, trial
        return self.repaired(now.weights)

    def most_decrease(self, weights: Array, gradient: Array, bend: float, prices: Array) -> float:
        """Bound from above how far ``gradient @ change + bend |change of W|^2`` can fall.

        This covers every allowed W that does not diverge, as its entries lie between -1 and 1.
        """
        bend, limits = max(bend, 1e-100), (0.0, min(self._most_sum, 2.0))
        curvatures = 4 * bend, 2 * bend
        return -self._answer(
            weights, self.sums(weights), gradient, curvatures, prices, limits
        ).value

    def _answer(
        self,
        weights: Array,
        sums: Array,
        gradient: Array,
        curvatures: tuple[Array | float, Array | float],
        prices: Array,
        limits: tuple[float, float],
    ) -> _Answer:
        """Minimise the Lagrangian, in which weights and sums are independent."""
        (own, shared), charged = curvatures, gradient + prices[self.links].sum(axis=1)
        new_weights = np.clip(weights - charged / own, self._least, 1)
        new_sums = np.clip(sums + prices / shared, *limits)
        moved, grown = new_weights - weights, new_sums - sums
        value = moved @ (charged + own * moved / 2) + grown @ (shared * grown / 2 - prices)
        return _Answer(float(value), new_weights, new_sums)

    def _solve(self, on_links: Array, diagonal: Array, right: Array) -> Array:
        if self.n <= _DENSE_NODES:
            return np.linalg.solve(dense_matrix(self.links, on_links, diagonal), right)
        from scipy.sparse.linalg import cg

        matrix = symmetric_matrix(self.links, on_links, diagonal)
        return cg(matrix, right, rtol=1e-4, maxiter=200, M=sparse.diags_array(1 / diagonal))[0]


def dense_matrix(links: Indices, on_links: Array, diagonal: Array) -> Array:
    """Return the full symmetric matrix with these entries."""
    matrix, (i, j) = np.diag(diagonal), links.T
    matrix[i, j] = matrix[j, i] = on_links
    return matrix
