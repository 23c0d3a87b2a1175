"""Weights for the spectral gap, alone or beside the noise gain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array
from eigengossip.design.time_limit import Step
from eigengossip.design.weighting.interior import Programme, State
from eigengossip.design.weighting.objective import Noise, forms
from eigengossip.design.weighting.polytope import Polytope


@dataclass(frozen=True, eq=False)
class Blend:
    """``noise_share Q + gap_share (1 - p) / p^power``, where ``1 - p = s^2``.

    The second term is convex and increasing in s, the largest modulus of an eigenvalue.
    """

    noise: Noise
    noise_share: float
    gap_share: float
    power: int

    def penalty(self, s: float) -> tuple[float, float, float]:
        """Return the second term and its first two derivatives."""
        k, u = self.power, s * s
        value, slope = u / (1 - u) ** k, (1 + (k - 1) * u) / (1 - u) ** (k + 1)
        bend = k * (2 + (k - 1) * u) / (1 - u) ** (k + 2)
        share = self.gap_share
        return share * value, share * 2 * s * slope, share * (2 * slope + 4 * u * bend)

    def first_term(self, weights: Array) -> tuple[float, Array]:
        """Return the first term and its gradient."""
        if not self.noise_share:
            return 0.0, 0 * weights
        if (point := self.noise(weights)) is None:
            raise np.linalg.LinAlgError
        return self.noise_share * point.value, self.noise_share * point.gradient


@dataclass(frozen=True, eq=False, kw_only=True)
class _BlendProgramme(Programme):
    blend: Blend

    def derivatives(self, x: Array) -> tuple[Array, Array | None]:
        if not self.blend.noise_share:  # Any increasing function of s has the same minimiser.
            return super().derivatives(x)
        _, slope, bend = self.blend.penalty(x[-1])
        hessian = np.pad(self.blend.noise.hessian(x[:-1]), (0, 1))
        hessian *= self.blend.noise_share
        hessian[-1, -1] = bend
        return np.append(self.blend.first_term(x[:-1])[1], slope), hessian


def minimise(blend: Blend, signed: bool, start: Array, tolerance: float) -> Iterator[Step]:
    """Yield weights until they are proved to be within ``tolerance`` of the optimum."""
    n, links = blend.noise.n, blend.noise.links
    count = len(links)
    rows, limits = [sparse.eye_array(1, count + 1, k=count)], [np.ones(1)]  # s <= 1
    if not signed:
        ends = links.ravel(), np.repeat(np.arange(count), 2)
        rows += [sparse.coo_array((np.ones(2 * count), ends), shape=(n, count + 1))]
        rows += [-sparse.eye_array(count, count + 1)]
        limits += [np.ones(n), np.zeros(count)]
    programme = _BlendProgramme(
        n, links, (-1, 1), sparse.vstack(rows, "csr"), np.concatenate(limits), blend=blend
    )
    best, allowed = Step(math.inf, start), Polytope(n, links, signed)
    for state in programme.iterates(start):
        best = best.merged(_certified(programme, allowed, state))
        yield best
        if best.gap <= tolerance:
            return


def _certified(programme: _BlendProgramme, allowed: Polytope, state: State) -> Step:
    """Bound the optimum by the tangents of both terms, with s replaced by a mean of eigenvalues.

    For positive semidefinite X and Y whose traces sum to 1, ``<X - Y, A>`` is linear in the weights
    and never above s. The multipliers supply such a pair.
    """
    blend, weights, level = programme.blend, state.x[:-1], float(state.x[-1])
    a, (upper, lower) = programme.disagreement(weights), state.duals
    trace = np.trace(upper) + np.trace(lower)
    witness = (upper - lower) / trace
    (first, gradient), (second, slope, _) = blend.first_term(weights), blend.penalty(level)
    prices = np.zeros(allowed.n) if allowed.signed else state.prices[1 : 1 + allowed.n]
    fall = allowed.most_decrease(
        weights,
        gradient - slope * forms(witness, allowed.links),
        blend.noise_share / allowed.n,
        prices if blend.noise_share else prices * slope / trace,
    )
    bound = first + second + slope * (float(np.vdot(witness, a)) - level) - fall
    return Step(first + blend.penalty(np.abs(np.linalg.eigvalsh(a)).max())[0], weights, bound)
