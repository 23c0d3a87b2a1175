"""The objectives for weights, and the method that suits each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from eigengossip.core.arrays import Array
from eigengossip.core.limits import number
from eigengossip.design.time_limit import Step
from eigengossip.design.weighting import blend, objective, probes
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
        self, network: Network, signed: bool, start: Array, tolerance: float, seed: int
    ) -> Iterator[Step]:
        """Yield ever better weights."""
        n, links = network.n, network.links
        noise, share = objective.Noise(n, links, self.damping), self.noise_share
        if self.gap_share:
            terms = blend.Blend(noise, share, self.gap_share, self.power)
            return blend.minimise(terms, signed, start, tolerance)
        if n <= DENSE_NODES:
            steps = objective.minimise(noise, signed, start, tolerance)
        else:
            steps = probes.minimise(n, links, self.damping, start, tolerance, seed)
        return (Step(share * value, found, share * bound) for value, found, bound in steps)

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

    def floor(self, network: Network) -> float:
        """Bound the objective from below by the degrees alone.

        A row with d links has a squared length of at least ``1 / (d + 1)``. That bounds the mean of
        the squared eigenvalues, and the objective is convex and increasing in each of them.
        """
        n = network.n
        mean = float((1 / (1 + network.degrees())).sum() - 1) / (n - 1)
        gain = (n - 1) / n * mean / (1 - self.damping * mean)
        return self.noise_share * gain + self.gap_share * mean / (1 - mean) ** self.power
