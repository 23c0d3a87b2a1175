"""The noise gain and the gap of any doubly stochastic gossip, by the method that suits it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from eigengossip import draws
from eigengossip.arrays import Array, Sparse
from eigengossip.draws import Purpose
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.random import EquiDyn, RandomLinks, pair_counts
from eigengossip.limits import MAX_SEED, choice
from eigengossip.spectral import fill, gains, impulse, lanczos
from eigengossip.spectral.estimate import Estimate
from eigengossip.spectral.extremes import SMALL
from eigengossip.spectral.moments import ROUNDING, Modes, Moments, UnstableError, per_step
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory import exact

METHODS = ("auto", "closed-form", "dense", "factorisation", "stochastic")
MAX_SPARSE_LINKS = 5 * 10**7
# The most nodes for which dense algebra is chosen unasked: a few seconds' work for each kind.
_DENSE_IF_FACTORS_FILL = 4000
_DENSE_SCHEDULE = 2000
_DENSE_RANDOM_LINKS = 1500
_DENSE_EQUIDYN = 400
_DENSE_ENTRIES = 5 * 10**7  # over a whole period


class Cost(NamedTuple):
    """The gap of one round that gossips, and ``n Q``."""

    gap: Estimate
    total_gain: Estimate


_NO_MIXING = Cost(Estimate(0.0), Estimate(math.inf))


def choose_method(gossip: Gossip, wanted: str = "auto") -> str:
    """Return the quickest exact method if one is affordable, and ``stochastic`` if not."""
    wanted = choice("method", wanted, METHODS)
    if wanted == "closed-form" and not exact.has_closed_form(gossip):
        raise ValueError(f"{gossip.name} has no closed form; leave the method out.")
    if wanted == "factorisation" and not exact.is_plain(gossip):
        raise ValueError(
            f"Factorisation is for static symmetric gossip, not {gossip.name}; "
            "leave the method out."
        )
    if wanted != "auto" and gossip.n > 2:
        return wanted
    if exact.has_closed_form(gossip):
        return "closed-form"
    n, schedule = gossip.n, gossip.schedule
    if gossip.network.link_count > MAX_SPARSE_LINKS and not isinstance(schedule, EquiDyn):
        raise ValueError(
            f"Without a closed form, analysis is limited to {MAX_SPARSE_LINKS:,} links, and "
            f"{gossip.name} has {gossip.network.link_count:,}; use a smaller topology."
        )
    if exact.is_plain(gossip):
        if n > SMALL and _factors_stay_sparse(gossip):
            return "factorisation"
        most = _DENSE_IF_FACTORS_FILL
    elif schedule.period is None:
        most = _DENSE_EQUIDYN if isinstance(schedule, EquiDyn) else _DENSE_RANDOM_LINKS
    else:
        most = min(_DENSE_SCHEDULE, math.isqrt(_DENSE_ENTRIES // schedule.period))
    return "dense" if n <= most else "stochastic"


def _factors_stay_sparse(gossip: Gossip) -> bool:
    n, steps = gossip.n, gossip.steps.count
    widest = min(fill.MAX_FRONT, n // 8 if n <= _DENSE_IF_FACTORS_FILL else n)
    if fill.front(exact.step_laplacian(gossip)) * steps > widest:
        return False
    # The powers of a matrix with hubs are dense, however narrow its own factor is.
    return steps == 1 or gossip.network.max_degree * steps**2 <= widest


def cost(gossip: Gossip, method: str, seed: int) -> Cost:
    """Compute the gap and the gain of connected gossip, leaving its local steps aside."""
    if method in ("closed-form", "dense"):
        gap, total = 1.0, 0.0
        for piece in exact.moments(gossip, dense=method == "dense"):
            gap, total = min(gap, piece.gap()), total + finite_or_not(gains.dsgd, piece)
        return Cost(Estimate(gap), Estimate(total))
    if not exact.is_plain(gossip):
        return _schedule_by_probes(gossip, seed)
    laplacian = exact.step_laplacian(gossip)
    if gossip.steps.interval is None and _oscillates(laplacian):
        return _NO_MIXING
    if method == "stochastic":
        return _by_quadrature(gossip, laplacian, seed)

    from eigengossip.spectral.factorisation import NotPositiveDefiniteError, Resolvent

    if not gossip.steps.single:
        laplacian = sparse.eye_array(gossip.n, format="csr") - gossip.matrix(gossip.local_steps - 1)
    try:
        resolvent = Resolvent(laplacian)
    except NotPositiveDefiniteError:
        return _NO_MIXING
    return Cost(Estimate(resolvent.gap()), Estimate(gossip.n * resolvent.noise_gain()))


def finite_or_not(gain: Callable[[Moments], float], piece: Moments) -> float:
    """Return a gain, which is infinite if there is no steady state."""
    try:
        return gain(piece)
    except UnstableError:
        return math.inf


def over_rates(gossip: Gossip, gain: Callable[[Moments], float]) -> Callable[[Spectrum], float]:
    """Turn a gain of a round into a sum over the spectrum of one step."""
    return lambda step: finite_or_not(
        gain, Modes(gossip.steps.rates(step.rates)[None], step.counts)
    )


def trial_seed(seed: int, trial: int) -> int:
    """Return the seed of a random schedule in one trial of an estimate."""
    return int(draws.bits(seed, Purpose.PROBE, 0, 0, trial)) % MAX_SEED


def _oscillates(laplacian: Sparse) -> bool:
    """Return whether -1 is an eigenvalue because nodes keep nothing and the graph is bipartite."""
    if np.any(np.abs(laplacian.diagonal() - 1) > ROUNDING):
        return False
    matrix = sparse.triu(-laplacian, k=1)
    if matrix.data.min() < 0:
        return False
    cover = sparse.block_array([[None, matrix], [matrix, None]])
    return connected_components(cover, directed=False, return_labels=False) > 1


def _by_quadrature(gossip: Gossip, laplacian: Sparse, seed: int) -> Cost:
    def gap_between(low: float, high: float) -> float:
        return Modes(gossip.steps.rates(np.array([[low, high]])), np.ones(2)).gap()

    def gap_of(at: lanczos.Ends) -> Estimate:
        gap = gap_between(at.low, at.high)
        return Estimate(gap, abs(gap - gap_between(at.low - at.low_error, at.high + at.high_error)))

    ends = lanczos.ends(laplacian.__matmul__, gossip.n, lambda at: _close(gap_of(at)))
    if gap_of(ends).value == 0:
        return _NO_MIXING
    poles = ends if gossip.steps.interval is None else None
    return Cost(gap_of(ends), lanczos.trace(laplacian, over_rates(gossip, gains.dsgd), seed, poles))


def _close(gap: Estimate) -> bool:
    return gap.error <= 0.005 * gap.value


def _lowest_rate(apply: Callable[[Array], Array], n: int) -> Estimate:
    ends = lanczos.ends(
        apply, n, lambda at: at.low < ROUNDING or _close(Estimate(at.low, at.low_error))
    )
    return Estimate(ends.low, ends.low_error) if ends.low > ROUNDING else Estimate(0.0)


def _schedule_by_probes(gossip: Gossip, seed: int) -> Cost:
    schedule, n = gossip.schedule, gossip.n

    def rounds(t: int, trial: int) -> object:
        return schedule.mixing(t, trial_seed(seed, trial) if schedule.period is None else 0)

    if isinstance(schedule, RandomLinks):
        groups = exact.link_groups(schedule)
        square = groups.square()
        if 2 * fill.front(groups.mean) <= fill.MAX_FRONT and (
            known := _beyond_mean(groups.mean, square, rounds, seed)
        ):
            return known
        gap = _lowest_rate(square.__matmul__, n)
    elif isinstance(schedule, EquiDyn) and not schedule.directed:
        # In a matching W^2 = I - 2w(1 - w)L, and the mean of L is circulant.
        chances = np.append(0, pair_counts(n, np.arange(1, n))) / (n * (n - 1.0))
        rates = 2 * (chances.sum() - np.fft.rfft(chances).real[1:])
        gap = Estimate(2 * schedule.weight * (1 - schedule.weight) * float(rates.min()))
    elif exact.has_closed_form(gossip):
        gap = Estimate(min(piece.gap() for piece in exact.moments(gossip)))
    else:
        gap = _periodic_gap(gossip)
    phases = schedule.period or 1
    if gap.value > 0:
        impulse.require_work(n, phases, 3 / gap.value)
    return Cost(gap, impulse.energy(rounds, n, phases, schedule.period is None, impulse.dsgd, seed))


def _beyond_mean(mean: Sparse, square: Sparse, rounds: impulse.Rounds, seed: int) -> Cost | None:
    """Factorise the mean matrix, and estimate only what randomness adds. None without a gap."""
    from eigengossip.spectral.factorisation import (
        Inverse,
        NotPositiveDefiniteError,
        Resolvent,
        largest_eigenvalue,
    )

    n = mean.shape[0]
    try:
        resolvent = Resolvent(mean)
        gap = 1 / largest_eigenvalue(Inverse(square, singular=True), n)
    except NotPositiveDefiniteError:
        return None
    known = n * resolvent.noise_gain()
    matrix = sparse.eye_array(n, format="csr") - mean
    excess = impulse.excess_over_mean(rounds, matrix, resolvent, known, seed)
    return Cost(Estimate(gap), Estimate(known + excess.value, excess.error))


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
