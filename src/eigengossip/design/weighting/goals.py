"""The convex objectives for weights: the noise gain, the spectral gap, and a blend of the two."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import number
from eigengossip.design.link_algebra import forms, incidence
from eigengossip.design.time_limit import Iterate
from eigengossip.design.weighting import probes
from eigengossip.design.weighting.interior import SemidefiniteProgram
from eigengossip.design.weighting.noise import Noise
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.problems.constants import Constants, measure_constants
from eigengossip.problems.task import Problem
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.theory.measures import effective_neighbours

DENSE_NODES = 4000
NAMES = {"noise": "noise-optimal", "gap": "fastest-mixing", "blend": "blend-optimal"}
_STANDARD_ERRORS = 3  # added to a noise gain that is an estimate


@dataclass(frozen=True)
class Goal:
    """``noise_share Q + gap_share (1 - p) / p^power``, with Q damped."""

    noise_share: float
    gap_share: float
    power: int
    damping: float

    @classmethod
    def of(
        cls,
        kind: str,
        damping: float,
        problem: Problem | Constants | None,
        n: int,
        batch_size: int,
        seed: int,
    ) -> tuple["Goal", list[str]]:
        """Return the goal that the arguments of `weights` describe, and notes on it."""
        if number("damping", damping, most=1) < 1 and kind == "gap":
            raise ValueError("Damping applies to the noise gain, not to the gap; leave it out.")
        if kind != "blend":
            if problem is not None:
                raise ValueError(f"The {kind} objective takes no sigma or zeta; use blend.")
            return cls(float(kind == "noise"), float(kind == "gap"), 1, damping), []
        if problem is None:
            raise ValueError(
                "The blend needs sigma and zeta; give a problem or Constants (--data, or --noise "
                "and --heterogeneity)."
            )
        if isinstance(problem, Constants):
            constants, notes = problem, []
        else:
            constants = measure_constants(problem, n, batch_size=batch_size, seed=seed)
            notes = [note for note in constants.notes if note not in problem.notes]
        sigma, zeta = constants.noise, constants.heterogeneity
        if not (sigma or zeta):
            raise ValueError("With sigma and zeta both 0, all weights are equally good; raise one.")
        notes.append(f"The blend has sigma = {sigma:.4g} and zeta = {zeta:.4g}.")
        return cls(sigma**2, zeta**2, 2, damping), notes

    def search(
        self, n: int, links: Indices, signed: bool, start: Array, tolerance: float, seed: int
    ) -> Iterator[Iterate]:
        """Yield ever better weights, by the method that suits the objective and the size."""
        noise, share = Noise(n, links, self.damping), self.noise_share
        if self.gap_share:
            return self._by_interior_point(noise, signed, start, tolerance)
        if n <= DENSE_NODES:
            steps = noise.minimise(signed, start, tolerance)
        else:
            steps = probes.minimise(n, links, self.damping, start, tolerance, seed)
        return (Iterate(share * value, found, share * bound) for value, found, bound in steps)

    def value(self, gossip: Gossip, found: Analysis | None = None) -> float:
        """Return the objective, or about the most that it can be if Q is an estimate."""
        found = found or analyze(gossip)
        if not (gap := found.spectral_gap):
            return math.inf
        gain, error = found.noise_gain or 0.0, found.noise_gain_error or 0.0
        if self.damping < 1 and (neighbours := effective_neighbours(gossip, self.damping)):
            kept = 1 - self.damping
            gain = (1 / neighbours.value - 1 / gossip.n) / kept
            error = neighbours.error / neighbours.value**2 / kept
        first = self.noise_share * (gain + _STANDARD_ERRORS * error)
        return first + self.gap_share * (1 - gap) / gap**self.power

    def lower_bound(self, network: Network) -> float:
        """Bound the objective from below by the degrees alone.

        A row with d links has a squared length of at least ``1 / (d + 1)``. That bounds the mean of
        the squared eigenvalues, and the objective is convex and increasing in each of them.
        """
        n = network.n
        mean = float((1 / (1 + network.degrees())).sum() - 1) / (n - 1)
        gain = (n - 1) / n * mean / (1 - self.damping * mean)
        return self.noise_share * gain + self.gap_share * mean / (1 - mean) ** self.power

    def _by_interior_point(
        self, noise: Noise, signed: bool, start: Array, tolerance: float
    ) -> Iterator[Iterate]:
        """Yield weights until they are proved to be within ``tolerance`` of the optimum.

        The proof takes the tangents of both terms, with s replaced by a mean of eigenvalues. For
        positive semidefinite X and Y whose traces sum to 1, ``<X - Y, A>`` is linear in the weights
        and never above s. The program's duals supply such a pair.
        """
        n, links, count = noise.n, noise.links, len(noise.links)
        rows, limits = sparse.eye_array(1, count + 1, k=count, format="csr"), np.ones(1)  # s <= 1
        if not signed:  # A node's weights sum to at most 1, and none is negative.
            on_weights = sparse.vstack([incidence(n, links), -sparse.eye_array(count)])
            rows = sparse.block_diag([on_weights, sparse.eye_array(1)], "csr")
            limits = np.r_[np.ones(n), np.zeros(count), 1]
        # Without Q, any increasing function of s has the same minimiser as s itself.
        derivatives = partial(self._derivatives, noise) if self.noise_share else None
        program = SemidefiniteProgram(n, links, (-1, 1), rows, limits, derivatives)
        best, allowed = Iterate(math.inf, start), Polytope(n, links, signed)
        for x, _, _, (upper, lower), row_duals in program.iterates(start):
            weights, s, trace = x[:-1], float(x[-1]), np.trace(upper) + np.trace(lower)
            a, witness = program.disagreement(weights), (upper - lower) / trace
            first, gradient = self._noise_term(noise, weights)
            second, slope, _ = self._gap_term(s)
            on_nodes = np.zeros(n) if signed else row_duals[:n]
            fall = allowed.most_decrease(
                weights,
                gradient - slope * forms(witness, links),
                self.noise_share / n,
                on_nodes if self.noise_share else on_nodes * slope / trace,
            )
            value = first + self._gap_term(np.abs(np.linalg.eigvalsh(a)).max())[0]
            bound = first + second + slope * (float(np.vdot(witness, a)) - s) - fall
            best = best.merged(Iterate(value, weights, bound))
            yield best
            if best.gap <= tolerance:
                return

    def _noise_term(self, noise: Noise, weights: Array) -> tuple[float, Array]:
        """Return the first term and its gradient."""
        if not self.noise_share:
            return 0.0, 0 * weights
        if (point := noise(weights)) is None:
            raise np.linalg.LinAlgError
        return self.noise_share * point.value, self.noise_share * point.gradient

    def _gap_term(self, s: float) -> tuple[float, float, float]:
        """Return the second term and two derivatives in s, the largest modulus: ``s^2 = 1 - p``."""
        k, u, share = self.power, s * s, self.gap_share
        value, slope = u / (1 - u) ** k, (1 + (k - 1) * u) / (1 - u) ** (k + 1)
        curvature = k * (2 + (k - 1) * u) / (1 - u) ** (k + 2)
        return share * value, share * 2 * s * slope, share * (2 * slope + 4 * u * curvature)

    def _derivatives(self, noise: Noise, x: Array) -> tuple[Array, Array]:
        """Return the gradient and the Hessian in the weights and s."""
        _, slope, curvature = self._gap_term(x[-1])
        hessian = np.pad(noise.hessian(x[:-1]), (0, 1))
        hessian *= self.noise_share
        hessian[-1, -1] = curvature
        return np.append(self._noise_term(noise, x[:-1])[1], slope), hessian
