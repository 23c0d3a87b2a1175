"""The noise gain and the gap of any doubly stochastic gossip, by the method that suits it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eigengossip.core.limits import choice
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.schedules.random import EquiDyn
from eigengossip.gossip.schedules.scripted import Scripted
from eigengossip.spectral import fill, gains, lanczos
from eigengossip.spectral.estimate import Estimate
from eigengossip.spectral.extremes import SMALL, extreme_rates, oscillates
from eigengossip.spectral.factorisation import NotPositiveDefiniteError, Resolvent
from eigengossip.spectral.moments import Modes, Moments, UnstableError
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.gains import exact, large_schedules

METHODS = ("auto", "closed-form", "dense", "factorisation", "stochastic")
EXACT_MOMENTS = ("closed-form", "dense")
MAX_SPARSE_LINKS = 5 * 10**7
# The most nodes for which dense algebra is chosen unasked: a few seconds' work for each kind.
_DENSE_IF_FACTORS_FILL = 4000
_DENSE_SCHEDULE = 2000
_DENSE_RANDOM_LINKS = 1500
_DENSE_EQUIDYN = 400
_DENSE_ENTRIES = 5 * 10**7  # over a whole period


class GapAndGain(NamedTuple):
    """The gap of one round that gossips, and ``n Q``."""

    gap: Estimate
    total_gain: Estimate


_NO_MIXING = GapAndGain(Estimate(0.0), Estimate(math.inf))


def require_known(gossip: Gossip) -> None:
    """Refuse gossip whose later rounds may be anything."""
    if isinstance(gossip.schedule, Scripted):
        raise ValueError(f"{gossip.name} is not known to repeat; to analyse it, give its period.")


def choose_method(gossip: Gossip, wanted: str = "auto") -> str:
    """Return the quickest exact method if one is affordable, and ``stochastic`` if not."""
    wanted = choice("method", wanted, METHODS)
    require_known(gossip)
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


def gap_and_gain(gossip: Gossip, method: str, seed: int) -> GapAndGain:
    """Compute both for connected gossip, leaving its local steps aside."""
    gossip = replace(gossip, local_steps=1)
    if method in EXACT_MOMENTS:
        gap, total = 1.0, 0.0
        for piece in exact.moments(gossip, dense=method == "dense"):
            gap, total = min(gap, piece.gap()), total + or_infinite(gains.dsgd, piece)
        return GapAndGain(Estimate(gap), Estimate(total))
    if not exact.is_plain(gossip):
        found = large_schedules.gap(gossip)
        return GapAndGain(found, large_schedules.total_gain(gossip, found.value, seed))
    if method == "stochastic":
        found, ends = _gap_by_lanczos(gossip)
        if found.value == 0:
            return _NO_MIXING
        poles = ends if gossip.steps.interval is None else None
        return GapAndGain(found, by_quadrature(gossip, 1.0, seed, poles))
    if _oscillates(gossip):
        return _NO_MIXING
    try:
        resolvent = Resolvent(exact.round_laplacian(gossip))
    except NotPositiveDefiniteError:
        return _NO_MIXING
    gap = _chebyshev_gap(gossip) or resolvent.gap()
    return GapAndGain(Estimate(gap), Estimate(resolvent.total_gain()))


def _oscillates(gossip: Gossip) -> bool:
    return gossip.steps.interval is None and oscillates(exact.step_laplacian(gossip))


def _chebyshev_gap(gossip: Gossip) -> float | None:
    """Return the gap of Chebyshev steps, if they are fitted exactly to the spectrum.

    Their polynomial crowds eigenvalues against its two ends, which makes Lanczos slow there.
    """
    if (interval := gossip.steps.interval) is None or not _factors_stay_sparse(gossip):
        return None
    ends = extreme_rates(exact.step_laplacian(gossip))
    return _gap_between(gossip, *ends) if np.allclose(ends, interval, 1e-9, 0) else None


def _gap_between(gossip: Gossip, low: float, high: float) -> float:
    return Modes(gossip.steps.rates(np.array([[low, high]])), np.ones(2)).gap()


def gap_alone(gossip: Gossip, method: str) -> Estimate:
    """Return the gap that `gap_and_gain` finds, without waiting for an estimate of the gain."""
    if not gossip.connected:
        return Estimate(0.0)
    if method != "stochastic":
        return gap_and_gain(gossip, method, 0).gap
    return _gap_by_lanczos(gossip)[0] if exact.is_plain(gossip) else large_schedules.gap(gossip)


def or_infinite(gain: Callable[[Moments], float], piece: Moments) -> float:
    """Return a gain, which is infinite if there is no steady state."""
    try:
        return gain(piece)
    except UnstableError:
        return math.inf


def by_quadrature(
    gossip: Gossip, decay: float, seed: int, poles: lanczos.Ends | None = None
) -> Estimate:
    """Estimate the steady ``E||x||^2`` of ``x <- W (sqrt(decay) x + noise)``, for plain gossip."""

    def total(step: Spectrum) -> float:
        modes = Modes(gossip.steps.rates(step.rates)[None], step.counts)
        return or_infinite(partial(gains.dsgd, decay=decay), modes)

    of_the_mean = 1 / (1 - decay) if decay < 1 else 0.0
    return lanczos.trace(exact.step_laplacian(gossip), total, seed, poles, beside=of_the_mean)


def _gap_by_lanczos(gossip: Gossip) -> tuple[Estimate, lanczos.Ends | None]:
    if _oscillates(gossip):
        return Estimate(0.0), None
    laplacian = exact.step_laplacian(gossip)
    if (hops := fill.depth(laplacian)) > lanczos.MAX_ITERATIONS:  # An iteration reaches one hop.
        raise ValueError(
            f"{gossip.name} is at least {hops:,} hops across, so it mixes too slowly to estimate; "
            "use method='factorisation' (--method), or a smaller topology."
        )

    def gap_of(at: lanczos.Ends) -> Estimate:
        gap = _gap_between(gossip, at.low, at.high)
        widened = _gap_between(gossip, at.low - at.low_error, at.high + at.high_error)
        return Estimate(gap, abs(gap - widened))

    def close_enough(at: lanczos.Ends) -> bool:
        gap, error = gap_of(at)
        return error <= lanczos.GAP_PRECISION * gap

    ends = lanczos.ends(laplacian.__matmul__, gossip.n, close_enough)
    return gap_of(ends), ends
