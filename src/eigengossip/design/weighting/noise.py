"""The noise gain as a function of the link weights, by dense algebra.

With ``A = W - 11'/n`` and ``M = (I - gamma A^2)^-1``, it is ``tr(A^2 M) / n``. A link's weight
enters W as ``-w a a'``, where ``a = e_i - e_j``, so the derivative is ``-2 (M a)' (A M a) / n``.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.descent import Point
from eigengossip.design.link_algebra import (
    across,
    add_products,
    blocks,
    dense_matrix,
    forms,
    inverse,
)
from eigengossip.design.time_limit import Iterate
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.network import strengths, symmetric_matrix


@dataclass(frozen=True, eq=False)
class Noise:
    """``(1/n) sum_{i>=2} lambda_i^2 / (1 - damping lambda_i^2)``.

    Attributes
    ----------
    drift
        The part of each node's gradient that is the same in every round, in columns that sum to 0.
        It adds the bias ``|A (I - A)^-1 drift|^2 / n``, which is not convex. Damping must be 1.
    """

    n: int
    links: Indices
    damping: float = 1.0
    drift: Array | None = None

    def __call__(self, weights: Array) -> Point | None:
        """Return the value and its derivatives, or None if it is infinite."""
        if (solved := self._solve(weights)) is None:
            return None
        (value, m, am), n, links = solved, self.n, self.links
        squares, products = self._link_products(m, am)
        first, second = forms(m, links), forms(am, links)
        gradient = -2 * products / n
        curvature = 2 * (first * (2 * squares - first) + 2 * self.damping * second * products) / n
        if self.drift is not None:
            bias = (am + m) @ self.drift - self.drift
            offsets, adjoints = across(bias + self.drift, links), across((am + m) @ bias, links)
            value += float(np.vdot(bias, bias)) / n
            gradient -= 2 * np.vecdot(offsets, adjoints) / n
            curvature += 2 * (2 * squares - first + 2 * products) * np.vecdot(offsets, offsets) / n
        return Point(value, gradient, np.maximum(curvature, 1 / n))

    def minimise(self, signed: bool, start: Array, tolerance: float) -> Iterator[Iterate]:
        """Yield ever better weights. Without a drift, Q less ``|A|^2 / n`` is still convex."""
        convexity = 1 / self.n if self.drift is None else None
        return Polytope(self.n, self.links, signed).minimise(self, start, tolerance, convexity)

    def hessian(self, weights: Array) -> Array:
        """Return the Hessian, without the drift, where the value is finite."""
        solved = self._solve(weights)
        assert solved is not None
        (_, m, am), total = solved, np.zeros((len(weights), len(weights)))
        for sign in (-1, 1):
            half = m + sign * math.sqrt(self.damping) * am
            add_products(total, half / self.n, half @ half, self.links)
        return total

    @property
    def _is_sparse(self) -> bool:
        return self.n > 200 and 40 * len(self.links) < self.n**2

    def _solve(self, weights: Array) -> tuple[float, Array, Array] | None:
        n, assemble = self.n, symmetric_matrix if self._is_sparse else dense_matrix
        mixing: Any = assemble(self.links, weights, 1 - strengths(n, self.links, weights))
        m = inverse(np.eye(n) + self.damping / n - self.damping * (mixing @ mixing))
        if m is None:
            return None
        am = mixing @ m - 1 / n
        return float((mixing * am).sum()) / n, m, am

    def _link_products(self, m: Array, am: Array) -> Array:
        """Return ``|M a|^2`` and ``(M a)' (A M a)`` for each link."""
        if not self._is_sparse:
            return np.array([forms(m @ m, self.links), forms(m @ am, self.links)])
        found = np.empty((2, len(self.links)))
        for block in blocks(len(self.links), self.n):
            rows = across(m, self.links[block])
            found[:, block] = np.vecdot(rows, rows), np.vecdot(rows, across(am, self.links[block]))
        return found
