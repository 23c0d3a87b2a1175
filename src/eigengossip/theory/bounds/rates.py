"""The paper's rates, term by term. They hold up to constants, and logarithms if strongly convex."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from eigengossip.problems.constants import Constants

CASES = ("non-convex", "convex", "strongly-convex")


class MixingConstants(NamedTuple):
    """All that a bound knows of a topology: n, p, and the factor on the noise, such as Q."""

    nodes: int
    gap: float
    gain: float

    @property
    def drift_gain(self) -> float:
        """The factor on the heterogeneity, ``(1 - p) / p^2``."""
        return (1 - self.gap) / self.gap**2

    def disagreement(self, noise: float, heterogeneity: float) -> float:
        """Return ``sigma^2 Q + zeta^2 (1 - p) / p^2``."""
        return noise**2 * self.gain + heterogeneity**2 * self.drift_gain

    def by_gap_alone(self) -> "MixingConstants":
        """Put ``(1 - p) / p`` in place of Q, as Proposition 1 does."""
        return self._replace(gain=(1 - self.gap) / self.gap)


@dataclass(frozen=True)
class Rate:
    """An order of magnitude, not a bound: the terms inside the paper's ``O(...)``.

    Attributes
    ----------
    statement
        ``theorem-1``, ``proposition-1`` or ``proposition-2``.
    case
        ``non-convex``, ``convex`` or ``strongly-convex``.
    terms
        ``noise``, which a server would have too; ``topology``, from disagreement between nodes;
        and ``start``, from the distance to go.
    dominant
        The name of the largest term.
    """

    statement: str
    case: str
    terms: dict[str, float]
    dominant: str
    total: float

    @classmethod
    def of(cls, statement: str, case: str, noise: float, topology: float, start: float) -> "Rate":
        """Add the terms up."""
        terms = {"noise": noise, "topology": topology, "start": start}
        return cls(statement, case, terms, max(terms, key=terms.__getitem__), sum(terms.values()))


def terms(
    case: str, mixing: MixingConstants, given: Constants, rounds: int
) -> tuple[float, float, float]:
    """Return the three terms of Theorem 1."""
    n, p, _ = mixing
    if case == "non-convex":
        pace, sigma = given.node_smoothness * given.initial_excess / rounds, given.peak_noise
        apart = mixing.disagreement(sigma, given.peak_heterogeneity)
        return sigma * math.sqrt(pace / n), math.cbrt(apart * pace**2), pace / p
    smoothness, mu, sigma = given.smoothness, given.strong_convexity, given.noise
    apart, pace = mixing.disagreement(sigma, given.heterogeneity), given.squared_distance / rounds
    if case == "convex":
        topology = math.cbrt(apart * smoothness * pace**2)
        return sigma * math.sqrt(pace / n), topology, smoothness * pace / p
    # The proof gives this 120, which O() cannot hide in an exponent.
    decay = math.exp(-mu * p * (rounds + 1) / (120 * smoothness))
    start = smoothness * given.squared_distance / p * decay
    return sigma**2 / (n * mu * rounds), apart * smoothness / (mu * rounds) ** 2, start


def terms_alone(given: Constants, rounds: int) -> tuple[float, float, float]:
    """Return the second branch of Proposition 2: the rate of one node alone."""
    pace = given.squared_distance / rounds
    return given.noise * math.sqrt(pace), 0.0, given.smoothness * pace


def transient_iterations(mixing: MixingConstants, given: Constants) -> float:
    """Return the rounds after which the noise term of the non-convex rate is the largest."""
    if given.peak_noise == 0:
        return math.inf
    n, variance = mixing.nodes, given.peak_noise**2
    gain = mixing.disagreement(given.peak_noise, given.peak_heterogeneity) / variance
    scale = given.node_smoothness * given.initial_excess / variance
    return max(n**3 * gain**2, n / mixing.gap**2) * scale
