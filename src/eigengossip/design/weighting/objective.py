"""The noise gain as a function of the link weights, by dense algebra.

With ``A = W - 11'/n`` and ``M = (I - gamma A^2)^-1``, it is ``tr(A^2 M) / n``. A link's weight
enters W as ``-w a a'``, where ``a = e_i - e_j``, so the derivative is ``-2 (M a)' (A M a) / n``.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.descent import Point, descend
from eigengossip.design.time_limit import Step
from eigengossip.design.weighting.polytope import Polytope, dense_matrix
from eigengossip.gossip.network import strengths, symmetric_matrix

_BLOCK_NUMBERS = 2**16
_STALLED = 1e-14


@dataclass(frozen=True, eq=False)
class Noise:
    """``(1/n) sum_{i>=2} lambda_i^2 / (1 - damping lambda_i^2)``.

    Attributes
    ----------
    push
        What pushes each node the same way in every round, in rows that sum to 0. It adds the
        steady disagreement ``|A (I - A)^-1 push|^2 / n``, which is not convex. For no damping only.
    """

    n: int
    links: Indices
    damping: float = 1.0
    push: Array | None = None

    def __call__(self, weights: Array) -> Point | None:
        """Return the value and its derivatives, or None if it is infinite."""
        if (solved := self._solve(weights)) is None:
            return None
        (value, m, am), n, links = solved, self.n, self.links
        squares, products = self._link_products(m, am)
        first, second = forms(m, links), forms(am, links)
        gradient = -2 * products / n
        curvature = 2 * (first * (2 * squares - first) + 2 * self.damping * second * products) / n
        if self.push is not None:
            bias = (am + m) @ self.push - self.push
            held, felt = across(bias + self.push, links), across((am + m) @ bias, links)
            value += float(np.vdot(bias, bias)) / n
            gradient -= 2 * np.vecdot(held, felt) / n
            curvature += 2 * (2 * squares - first + 2 * products) * np.vecdot(held, held) / n
        return Point(value, gradient, np.maximum(curvature, 1 / n))

    def hessian(self, weights: Array) -> Array:
        """Return the Hessian, without the push, where the value is finite."""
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


def minimise(noise: Noise, signed: bool, start: Array, tolerance: float) -> Iterator[Step]:
    """Descend until the weights are proved to be within ``tolerance`` of the optimum.

    The objective less ``|A|^2 / n`` is still convex. So it lies above its tangent plus that bend,
    and the least of this model bounds the optimum. With a push there is no proof, and the descent
    ends once it stalls.
    """
    allowed, convex = Polytope(noise.n, noise.links, signed), noise.push is None
    best = Step(math.inf, start)
    for weights, point in descend(noise, allowed.step, start, _STALLED if convex else tolerance):
        fall = allowed.most_decrease(weights, point.gradient, 1 / noise.n, allowed.prices)
        best = best.merged(Step(point.value, weights, point.value - fall if convex else 0.0))
        yield best
        if best.gap <= tolerance:
            return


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
