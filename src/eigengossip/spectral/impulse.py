"""Gains of large schedules, estimated by following random impulses until they die out.

The steady variance under white noise equals the total energy of the response to one impulse, so
there is no burn-in to wait for and no correlation between samples to allow for.
"""

import math
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.spectral.estimate import Estimate, sample_mean
from eigengossip.spectral.lanczos import probes

#: Gives the matrix for a round and a trial. Random gossip must draw each trial afresh.
Rounds: TypeAlias = Callable[[int, int], Any]
#: Yields the disagreement after each of a sequence of matrices, given an impulse before the first.
Response: TypeAlias = Callable[[Array, Iterator[Any]], Iterator[Array]]

#: The most node updates that one probe may take, over all phases.
MAX_WORK = 10**9
_BUDGET = 10**9  # node updates, beyond the first 32 samples
_UNCOUNTED = 1e-5  # of the total, left when a response is cut off
_OVERHEAD = 2000  # node updates that take as long as starting a round
_RANDOM_COST = 50  # as each sample then builds matrices of its own


def dsgd(impulse: Array, matrices: Iterator[Any], decay: float = 1.0) -> Iterator[Array]:
    """Follow ``x <- W (sqrt(decay) x + noise)``."""
    for matrix in matrices:
        impulse = matrix @ impulse
        yield impulse
        if decay != 1:
            impulse = impulse * math.sqrt(decay)


def tracking(impulse: Array, matrices: Iterator[Any]) -> Iterator[Array]:
    """Follow gradient tracking."""
    x, correction, noise = 0 * impulse, 0 * impulse, impulse
    for matrix in matrices:
        tracker = correction + noise
        x, correction, noise = matrix @ (x - tracker), matrix @ tracker - noise, 0 * noise
        yield x


def _work(n: int, phases: int, rounds: float, random: bool) -> float:
    return (n + _OVERHEAD) * phases * rounds * (_RANDOM_COST if random else 1)


def require_work(n: int, phases: int, rounds: float, random: bool = False) -> None:
    """Refuse a response that would take too long to die out."""
    if _work(n, phases, rounds, random) > MAX_WORK:
        raise ValueError(
            f"This gossip mixes too slowly to estimate on {n:,} nodes, as disturbances last "
            f"{rounds:,.0f} rounds or more; analyze it on fewer nodes."
        )


def energy(
    rounds: Rounds, n: int, phases: int, random: bool, response: Response, seed: int = 0
) -> Estimate:
    """Estimate the steady ``E||x||^2``, averaged over the phases of the schedule."""
    # Probes that meet the same random matrices are not independent, so they make one sample.
    width, lasted = (2 if random else 16), 1

    def follow(trial: int, phase: int) -> Array:
        nonlocal lasted
        impulse = probes(n, width, seed, trial * phases + phase)
        total, earlier, left, busy = np.zeros(width), math.inf, 0.0, 0
        matrices = (rounds(t, trial) for t in count(phase))
        for t, x in enumerate(response(impulse, matrices), start=1):
            now = np.einsum("ij,ij->j", x, x)
            total, left = total + now, left + float(now.sum())
            if left > 1e30:
                return np.full(width, math.inf)
            if t % (4 * phases) == 0:
                # Extrapolate the decay between the last two windows as a geometric series.
                if not left**2 <= _UNCOUNTED * float(total.sum()) * (earlier - left) < math.inf:
                    busy = t
                # The lull must last, as tracking's response passes through zero and comes back.
                if left <= 1e-20 or t >= 1.2 * busy:
                    break
                require_work(n, phases, t)
                earlier, left = left, 0.0
        lasted = t
        return total

    def draw(trial: int) -> Array:
        totals = np.mean([follow(trial, phase) for phase in range(phases)], axis=0)
        return totals.mean(keepdims=True) if random else totals

    first = draw(0)
    affordable = int(_BUDGET / _work(n, phases, lasted, random))
    return sample_mean(lambda trial: draw(trial) if trial else first, min(affordable, 512))


def excess_over_mean(
    rounds: Rounds, mean: Any, resolvent: Callable[[Array], Array], beside: float, seed: int = 0
) -> Estimate:
    """Estimate how far random gossip's ``E||x||^2`` exceeds ``beside``, that of its mean matrix.

    The excess is ``E[u' (I - mean^2)^-1 u]``, where u sums the kicks ``(W_t - mean) x_t`` along an
    impulse response. Kicks come from differences between neighbours, which fade long before the
    slow modes do, so this works where `energy` would need millions of rounds.
    """
    n = mean.shape[0]
    tails = []

    def draw(trial: int) -> Array:
        x = probes(n, 2, seed, trial)
        start, kicks = np.vdot(x, x), np.zeros_like(x)
        for t in count(1):
            expected = mean @ x
            x = rounds(t, trial) @ x
            kicks += x - expected
            if t >= 16 and t & (t - 1) == 0:
                excess, left = np.vdot(kicks, resolvent(kicks)) / 2, np.vdot(x, x)
                # The energy that is left is taken to cause kicks at the rate seen so far.
                tail = excess * left / (start - left) if left < start else math.inf
                if tail <= 3e-4 * beside or t >= 1024:
                    break
        tails.append(tail)
        return np.array([excess + tail])

    value, error = sample_mean(draw, 128, beside)
    return (
        Estimate(value, math.hypot(error, float(np.mean(tails))))
        if value < math.inf
        else Estimate(value)
    )
