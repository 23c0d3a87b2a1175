"""The gap and Q of directed, periodic and random gossip that is too large for dense algebra."""

import math
from collections.abc import Callable
from itertools import count

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Sparse
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.schedules.random import EquiDyn, RandomLinks, pair_counts
from eigengossip.spectral import fill, lanczos
from eigengossip.spectral.estimate import Estimate, sample_mean
from eigengossip.spectral.factorisation import Resolvent, lowest_rate
from eigengossip.spectral.moments import ROUNDING, per_step
from eigengossip.theory.gains import exact, monte_carlo

_MOST_TRIALS, _MOST_ROUNDS = 128, 1024


def gap(gossip: Gossip) -> Estimate:
    """Return the gap of one step of a connected schedule."""
    schedule, n = gossip.schedule, gossip.n
    if isinstance(schedule, RandomLinks):
        groups = exact.link_groups(schedule)
        if _square_factorises(groups.mean):
            return Estimate(lowest_rate(groups.square()))
        return _lowest_by_lanczos(groups.square().__matmul__, n)
    if isinstance(schedule, EquiDyn) and not schedule.directed:
        # In a matching W^2 = I - 2w(1 - w)L, and the mean of L is circulant.
        probabilities = np.append(0, pair_counts(n, np.arange(1, n))) / (n * (n - 1.0))
        rates = 2 * (probabilities.sum() - np.fft.rfft(probabilities).real[1:])
        return Estimate(2 * schedule.weight * (1 - schedule.weight) * float(rates.min()))
    if exact.has_closed_form(gossip):
        return Estimate(min(piece.gap() for piece in exact.moments(gossip)))
    return _periodic_gap(gossip)


def total_gain(gossip: Gossip, gap: float, seed: int) -> Estimate:
    """Estimate ``n Q`` of gossip without local steps, given its gap."""
    if isinstance(gossip.schedule, RandomLinks) and gap > 0:
        mean = exact.link_groups(gossip.schedule).mean
        if _square_factorises(mean):
            return _from_mean_matrix(gossip, mean, seed)
    return monte_carlo.total_gain(gossip, 1.0, gap, seed)


def _square_factorises(matrix: Sparse) -> bool:
    return 2 * fill.front(matrix) <= fill.MAX_FRONT


def _lowest_by_lanczos(apply: Callable[[Array], Array], n: int) -> Estimate:
    ends = lanczos.ends(
        apply, n, lambda at: at.low < ROUNDING or at.low_error <= lanczos.GAP_PRECISION * at.low
    )
    return Estimate(ends.low, ends.low_error) if ends.low > ROUNDING else Estimate(0.0)


def _periodic_gap(gossip: Gossip) -> Estimate:
    period = gossip.schedule.period
    assert period is not None
    forward = [gossip.schedule.mixing(t, 0) for t in range(period)]
    there_and_back = forward + [mixing.transposed() for mixing in reversed(forward)]

    def removed(x: Array) -> Array:
        kept = x
        for mixing in there_and_back:
            kept = mixing @ kept
        return x - kept

    value, error = _lowest_by_lanczos(removed, gossip.n)
    gap = per_step(value, period)
    return Estimate(gap, 0.0 if gap == 1 else gap - per_step(value - error, period))


def _from_mean_matrix(gossip: Gossip, laplacian: Sparse, seed: int) -> Estimate:
    """Take the exact gain of the mean matrix M, and estimate only what randomness adds.

    That excess is ``E[u' (I - M^2)^-1 u]``, where u sums the deviations ``(W_t - M) x_t`` along the
    response to an impulse. They come from differences between neighbours, which fade long before
    the slow modes do. So this works where a plain run would need millions of rounds.
    """
    resolvent, mean = Resolvent(laplacian), sparse.eye_array(gossip.n, format="csr") - laplacian
    known, tails = resolvent.total_gain(), []

    def draw(trial: int) -> Array:
        x = lanczos.probes(gossip.n, 2, seed, trial)
        drawn = monte_carlo.redrawn(gossip, seed, trial)
        start, deviations = float(np.vdot(x, x)), np.zeros_like(x)
        for t in count(1):
            expected = mean @ x
            x = drawn.mixing(t) @ x
            deviations += x - expected
            if t >= 16 and t.bit_count() == 1:
                excess, left = np.vdot(deviations, resolvent(deviations)) / 2, np.vdot(x, x)
                # The energy that is left is taken to cause deviations at the rate seen so far.
                tail = excess * left / (start - left) if left < start else math.inf
                if tail <= 3e-4 * known or t >= _MOST_ROUNDS:
                    break
        tails.append(tail)
        return np.array([excess + tail])

    excess, error = sample_mean(draw, _MOST_TRIALS, known)
    if excess == math.inf:
        return Estimate(excess)
    return Estimate(known + excess, math.hypot(error, float(np.mean(tails))))
