"""The gap and the gains of directed, periodic and random gossip too large for dense algebra."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy import sparse

from eigengossip.core import draws
from eigengossip.core.arrays import Array, Sparse
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import MAX_SEED
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.random import EquiDyn, RandomLinks, pair_counts
from eigengossip.spectral import fill, impulse, lanczos
from eigengossip.spectral.estimate import Estimate
from eigengossip.spectral.moments import ROUNDING, per_step
from eigengossip.theory.gains import exact


def trial_seed(seed: int, trial: int) -> int:
    """Return the seed of a random schedule in one trial of an estimate."""
    return int(draws.bits(seed, Purpose.PROBE, 0, 0, trial)) % MAX_SEED


def is_close(gap: Estimate) -> bool:
    """Return whether an estimate of a gap is good enough to stop at."""
    return gap.error <= 0.005 * gap.value


def _lowest_rate(apply: Callable[[Array], Array], n: int) -> Estimate:
    ends = lanczos.ends(
        apply, n, lambda at: at.low < ROUNDING or is_close(Estimate(at.low, at.low_error))
    )
    return Estimate(ends.low, ends.low_error) if ends.low > ROUNDING else Estimate(0.0)


def by_impulses(gossip: Gossip, response: impulse.Response, rate: float, seed: int) -> Estimate:
    """Estimate a gain by impulses, which are known to fade by ``rate`` a step, or 0 if unknown."""
    n, k, period = gossip.n, gossip.local_steps, gossip.schedule.period
    phases = k * (period or 1)
    impulse.require_work(n, phases, k * (3 / rate if rate else 1), period is None)
    return impulse.energy(_rounds(gossip, seed), n, phases, period is None, response, seed)


def _rounds(gossip: Gossip, seed: int) -> impulse.Rounds:
    trials = lru_cache(1)(lambda trial: gossip.reseeded(trial_seed(seed, trial)))
    return lambda t, trial: trials(trial).mixing(t)


def noise(gossip: Gossip, gap: float, seed: int) -> Estimate:
    """Estimate ``n Q``, leaving local steps aside."""
    gossip = replace(gossip, local_steps=1)
    if isinstance(gossip.schedule, RandomLinks) and gap > 0:
        mean = exact.link_groups(gossip.schedule).mean
        if _square_factorises(mean):
            return _beyond_mean(mean, _rounds(gossip, seed), seed)
    return by_impulses(gossip, impulse.dsgd, gap, seed)


def gap(gossip: Gossip) -> Estimate:
    """Return the gap of one step of a connected schedule."""
    schedule, n = gossip.schedule, gossip.n
    if isinstance(schedule, RandomLinks):
        return _random_links_gap(schedule)
    if isinstance(schedule, EquiDyn) and not schedule.directed:
        # In a matching W^2 = I - 2w(1 - w)L, and the mean of L is circulant.
        probabilities = np.append(0, pair_counts(n, np.arange(1, n))) / (n * (n - 1.0))
        rates = 2 * (probabilities.sum() - np.fft.rfft(probabilities).real[1:])
        return Estimate(2 * schedule.weight * (1 - schedule.weight) * float(rates.min()))
    if exact.has_closed_form(gossip):
        return Estimate(min(piece.gap() for piece in exact.moments(gossip)))
    return _periodic_gap(gossip)


def _square_factorises(matrix: Sparse) -> bool:
    return 2 * fill.front(matrix) <= fill.MAX_FRONT


def _random_links_gap(schedule: RandomLinks) -> Estimate:
    n, groups = schedule.network.n, exact.link_groups(schedule)
    if not _square_factorises(groups.mean):
        return _lowest_rate(groups.square().__matmul__, n)

    from eigengossip.spectral.factorisation import (
        Inverse,
        NotPositiveDefiniteError,
        largest_eigenvalue,
    )

    try:
        rate = 1 / largest_eigenvalue(Inverse(groups.square(), singular=True), n)
    except NotPositiveDefiniteError:
        rate = 0.0
    return Estimate(rate)


def _beyond_mean(mean: Sparse, rounds: impulse.Rounds, seed: int) -> Estimate:
    """Factorise the mean matrix, and estimate only what randomness adds."""
    from eigengossip.spectral.factorisation import Resolvent

    n, resolvent = mean.shape[0], Resolvent(mean)
    known = n * resolvent.noise_gain()
    matrix = sparse.eye_array(n, format="csr") - mean
    excess = impulse.excess_over_mean(rounds, matrix, resolvent, known, seed)
    return Estimate(known + excess.value, excess.error)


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

    value, error = _lowest_rate(removed, gossip.n)
    gap = per_step(value, period)
    return Estimate(gap, 0.0 if gap == 1 else gap - per_step(value - error, period))
