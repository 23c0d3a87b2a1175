"""The link weights that are allowed, and minimising a function over them.

The only coupling is that a node's weights may sum to at most 1. Given a Lagrange multiplier for
each node's sum, every link can be solved for alone. So a quadratic model is minimised by Newton's
method on n multipliers, and any multipliers at all give a lower bound on it.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.descent import Point, descend
from eigengossip.design.link_algebra import dense_matrix
from eigengossip.design.time_limit import Iterate
from eigengossip.gossip.network import strengths, symmetric_matrix
from eigengossip.spectral import lanczos

_DENSE_NODES = 200
_STALLED, _STALLED_WITHOUT_PROOF = 1e-14, 1e-7
_NEWTON_STEPS = 50
_HALVINGS = 30
_FEASIBLE = 1e-11


class _Minimum(NamedTuple):
    value: float
    weights: Array
    sums: Array


class Polytope:
    """Weights from 0 to 1 that leave no self weight negative, or, if signed, any from -1 to 1.

    Attributes
    ----------
    multipliers
        Those of the last `step`, from which the next one starts.
    """

    def __init__(self, n: int, links: Indices, signed: bool = False) -> None:
        self.n, self.links, self.signed = n, links, signed
        self._least, self._most_sum = (-1.0, np.inf) if signed else (0.0, 1.0)
        self.multipliers = np.zeros(n)

    def sums(self, weights: Array) -> Array:
        """Return the sum of each node's weights."""
        return strengths(self.n, self.links, weights)

    def repaired(self, weights: Array) -> Array:
        """Clip the weights, and shrink those of any node whose sum is too large."""
        weights = np.clip(weights, self._least, 1)
        return weights / np.maximum(1, self.sums(weights)[self.links].max(axis=1) / self._most_sum)

    def minimise(
        self,
        objective: Callable[[Array], Point | None],
        start: Array,
        tolerance: float,
        convexity: float | None,
    ) -> Iterator[Iterate]:
        """Descend until the weights are proved to be within ``tolerance`` of the optimum.

        The objective must lie above each tangent by ``convexity |change of W|^2`` at least. If that
        is None, there is no proof, and the descent ends when it stalls.
        """
        best, stalled = Iterate(math.inf, start), _STALLED if convexity else _STALLED_WITHOUT_PROOF
        for weights, point in descend(objective, self.step, start, stalled):
            bound = -math.inf
            if convexity:
                fall = self.most_decrease(weights, point.gradient, convexity, self.multipliers)
                bound = max(0.0, point.value - fall)
            best = best.merged(Iterate(point.value, weights, bound))
            yield best
            if best.gap <= tolerance:
                return

    def step(self, weights: Array, gradient: Array, curvature: Array) -> Array:
        """Return the minimiser of a model with this gradient and about this Hessian diagonal.

        Half of a link's curvature is its own, and the rest is shared through the self weights of
        its ends. That is exact for the Frobenius norm of W, and keeps hubs from slowing descent.
        """
        own, shared = curvature / 2, np.full(self.n, curvature.max() / 4)
        np.minimum.at(shared, self.links, curvature[:, None] / 4)
        sums = self.sums(weights)

        def minimum(multipliers: Array) -> _Minimum:
            limits = -np.inf, self._most_sum
            return self._lagrangian(weights, sums, gradient, (own, shared), multipliers, limits)

        now = minimum(self.multipliers)
        for _ in range(_NEWTON_STEPS):
            excess = self.sums(now.weights) - now.sums
            if (worst := np.abs(excess).max()) < _FEASIBLE:
                break
            free = ((self._least < now.weights) & (now.weights < 1)) / own
            room = np.maximum(now.sums < self._most_sum, min(worst, 1) / 10) / shared
            move = self._solve(free, self.sums(free) + room, excess)
            for _ in range(_HALVINGS):
                trial = minimum(self.multipliers + move)
                if trial.value >= now.value - 1e-13 * abs(now.value):
                    break
                move /= 2
            self.multipliers, now = self.multipliers + move, trial
        return self.repaired(now.weights)

    def most_decrease(
        self, weights: Array, gradient: Array, convexity: float, multipliers: Array
    ) -> float:
        """Bound from above how far ``gradient @ change + convexity |change of W|^2`` can fall.

        This covers every allowed W that does not diverge, as its entries lie between -1 and 1.
        """
        convexity, limits = max(convexity, 1e-100), (0.0, min(self._most_sum, 2.0))
        curvatures = 4 * convexity, 2 * convexity
        return -self._lagrangian(
            weights, self.sums(weights), gradient, curvatures, multipliers, limits
        ).value

    def _lagrangian(
        self,
        weights: Array,
        sums: Array,
        gradient: Array,
        curvatures: tuple[Array | float, Array | float],
        multipliers: Array,
        limits: tuple[float, float],
    ) -> _Minimum:
        """Minimise the Lagrangian, in which weights and sums are independent."""
        (own, shared), slopes = curvatures, gradient + multipliers[self.links].sum(axis=1)
        new_weights = np.clip(weights - slopes / own, self._least, 1)
        new_sums = np.clip(sums + multipliers / shared, *limits)
        moved, grown = new_weights - weights, new_sums - sums
        value = moved @ (slopes + own * moved / 2) + grown @ (shared * grown / 2 - multipliers)
        return _Minimum(float(value), new_weights, new_sums)

    def _solve(self, on_links: Array, diagonal: Array, right: Array) -> Array:
        if self.n <= _DENSE_NODES:
            return np.linalg.solve(dense_matrix(self.links, on_links, diagonal), right)
        matrix = symmetric_matrix(self.links, on_links, diagonal)
        return lanczos.solve(matrix.__matmul__, right, 1e-4, 200, lambda it: it / diagonal)[0]
