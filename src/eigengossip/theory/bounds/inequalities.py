"""Explicit bounds, with every constant. ``docs/explanation/proofs.md`` derives them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.problems.constants import Constants
from eigengossip.theory.bounds.rates import MixingConstants

_DECADES = 60  # of step sizes searched below the limit
_ZOOMS = 8


@dataclass(frozen=True)
class Inequality:
    """``error <= start / (eta T) + floor(eta)`` after ``T - 1`` rounds, for ``eta <= limit``.

    With ``strong_convexity``, the first term is ``start (mu/2) / ((1 - mu eta/2)^-T - 1)``.
    """

    start: float
    floor: Callable[[Array], Array]
    limit: float
    strong_convexity: float = 0.0

    def at(self, rounds: int, step_size: float | None) -> tuple[float, float]:
        """Return the bound and its step size, which is the best one unless it is given."""
        half = self.strong_convexity / 2

        def error(eta: Array) -> Array:
            count = rounds + 1.0
            travelled = np.expm1(-count * np.log1p(-half * eta)) / half if half else eta * count
            return self.start / travelled + self.floor(eta)

        return self._least(error, step_size)

    def rounds_to(self, target: float, step_size: float | None) -> tuple[float, float]:
        """Return the fewest rounds that bring the bound down to a target, and their step size."""
        half = self.strong_convexity / 2

        def count(eta: Array) -> Array:
            room = target - self.floor(eta)
            way = self.start / room
            needed = np.log1p(half * way) / -np.log1p(-half * eta) if half else way / eta
            return np.where(room > 0, needed, np.inf)

        least, step = self._least(count, step_size)
        return (max(0, math.ceil(least) - 1) if least < math.inf else least), step

    def _least(self, cost: Callable[[Array], Array], given: float | None) -> tuple[float, float]:
        """Search a grid of step sizes, and zoom in on its best. Every cost has one minimum."""
        if given is not None and given > self.limit:
            return math.inf, given
        low, high = (given, given) if given else (self.limit * 10.0**-_DECADES, self.limit)
        for _ in range(_ZOOMS):
            steps = np.geomspace(high, low, 64).clip(low, high)
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                costs = np.nan_to_num(cost(steps), nan=np.inf, posinf=np.inf)
            best = int(np.argmin(costs))
            high, low = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        return float(costs[best]), float(steps[best])


def consensus(mixing: MixingConstants, given: Constants) -> Inequality:
    """Bound the consensus error in every round: the paper's Lemma 4, with 4 for its 3."""
    sigma, zeta = given.peak_noise, given.peak_heterogeneity
    apart = 4 * sigma**2 * mixing.gain + 24 * zeta**2 * mixing.drift_gain
    return Inequality(0.0, lambda eta: apart * eta**2, mixing.gap / (5 * given.node_smoothness))


def repaired(case: str, mixing: MixingConstants, given: Constants) -> Inequality:
    """Return the last inequality in the proof of Theorem 1, with its constants corrected."""
    if case == "non-convex":
        smoothness, apart = given.node_smoothness, consensus(mixing, given)
        noise = 4 * smoothness * given.peak_noise**2 / mixing.nodes
        return Inequality(
            4 * given.initial_excess,
            lambda eta: noise * eta + 4 * smoothness**2 * apart.floor(eta),
            apart.limit,
        )
    smoothness, variance = given.smoothness, given.noise**2
    spread = 120 * variance * mixing.gain + 216 * given.heterogeneity**2 * mixing.drift_gain
    return Inequality(
        2 * given.squared_distance,
        lambda eta: 4 * variance / mixing.nodes * eta + smoothness * spread * eta**2,
        mixing.gap / ((48 if case == "convex" else 60) * smoothness),
        0.0 if case == "convex" else given.strong_convexity,
    )


def repaired_alone(given: Constants) -> Inequality:
    """Bound the node loss under any gossip, if all nodes have the same convex loss."""
    limit = 1 / (24 * given.smoothness)
    return Inequality(2 * given.squared_distance, lambda eta: 6 * given.noise**2 * eta, limit)


def _bias_gain(mixing: MixingConstants) -> float:
    """Return ``s + s^2 + ...`` for ``s = sqrt(1 - p)``: the gain of a constant disturbance."""
    kept = math.sqrt(1 - mixing.gap)
    return kept * (1 + kept) / mixing.gap


def sharper_consensus(mixing: MixingConstants, given: Constants) -> Inequality:
    """Bound the consensus error by the triangle inequality in mean square."""
    bias_gain = _bias_gain(mixing)
    size = given.peak_noise * math.sqrt(mixing.gain) + bias_gain * given.peak_heterogeneity
    feedback = given.node_smoothness * bias_gain
    return Inequality(
        0.0,
        lambda eta: (eta * size / (1 - eta * feedback)) ** 2,
        1 / max(feedback, given.node_smoothness / 2),  # Above 2/L, descent itself is unstable.
    )


def sharper(case: str, mixing: MixingConstants, given: Constants) -> Inequality:
    """Return the non-convex or the convex bound that `sharper_consensus`'s argument gives."""
    if case == "non-convex":
        smoothness, apart = given.node_smoothness, sharper_consensus(mixing, given)
        noise = smoothness * given.peak_noise**2 / mixing.nodes
        return Inequality(
            2 * given.initial_excess,
            lambda eta: noise * eta + smoothness**2 * apart.floor(eta),
            min(apart.limit, 1 / smoothness),
        )
    smoothness, bias_gain = given.smoothness, _bias_gain(mixing)
    size = given.noise * math.sqrt(mixing.gain) + bias_gain * given.heterogeneity
    varying = bias_gain + math.sqrt((1 - mixing.gap) / mixing.gap)
    return Inequality(
        1.6 * given.squared_distance,
        lambda eta: (
            3.2 * given.noise**2 / mixing.nodes * eta + 7.5 * smoothness * (size * eta) ** 2
        ),
        1 / (max(12, 5 * varying) * smoothness),
    )


def sharper_alone(given: Constants) -> Inequality:
    """Bound the node loss under any gossip, by co-coercivity of each sampled loss."""
    smoothness = given.smoothness
    return Inequality(
        given.squared_distance / 2,
        lambda eta: eta * given.noise**2 / (2 * (1 - eta * smoothness)),
        1 / smoothness,
    )
