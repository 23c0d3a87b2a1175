"""The noise gain and the gap of any doubly stochastic gossip, by the method that suits it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from eigengossip.core.limits import choice
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.random import EquiDyn
from eigengossip.gossip.scripted import Scripted
from eigengossip.spectral import fill, gains, lanczos
from eigengossip.spectral.estimate import Estimate
from eigengossip.spectral.extremes import SMALL, extreme_rates, oscillates
from eigengossip.spectral.moments import Modes, Moments, UnstableError
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.gains import exact, probing

METHODS = ("auto", "closed-form", "dense", "factorisation", "stochastic")
EXACT_MOMENTS = ("closed-form", "dense")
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
    if isinstance(gossip.schedule, Scripted):
        raise ValueError(f"{gossip.name} is not known to repeat; to analyse it, give its period.")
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
    if method in EXACT_MOMENTS:
        gap, total = 1.0, 0.0
        for piece in exact.moments(gossip, dense=method == "dense"):
            gap, total = min(gap, piece.gap()), total + finite_or_not(gains.dsgd, piece)
        return Cost(Estimate(gap), Estimate(total))
    if not exact.is_plain(gossip):
        gap_found = probing.gap(gossip)
        return Cost(gap_found, probing.noise(gossip, gap_found.value, seed))
    if method == "stochastic":
        return by_quadrature(gossip, gains.dsgd, seed)
    if gossip.steps.interval is None and oscillates(exact.step_laplacian(gossip)):
        return _NO_MIXING

    from eigengossip.spectral.factorisation import NotPositiveDefiniteError, Resolvent

    identity = sparse.eye_array(gossip.n, format="csr")
    try:
        resolvent = Resolvent(identity - gossip.matrix(gossip.local_steps - 1))
    except NotPositiveDefiniteError:
        return _NO_MIXING
    gap = _chebyshev_gap(gossip) or resolvent.gap()
    return Cost(Estimate(gap), Estimate(gossip.n * resolvent.noise_gain()))


def _chebyshev_gap(gossip: Gossip) -> float | None:
    """Return the gap of Chebyshev steps, if they are fitted exactly to the spectrum.

    Their polynomial crowds eigenvalues against both of its ends, where Lanczos is slow to part
    them.
    """
    if (interval := gossip.steps.interval) is None or not _factors_stay_sparse(gossip):
        return None
    ends = extreme_rates(exact.step_laplacian(gossip))
    return _gap_between(gossip, *ends) if np.allclose(ends, interval, 1e-9, 0) else None


def _gap_between(gossip: Gossip, low: float, high: float) -> float:
    return Modes(gossip.steps.rates(np.array([[low, high]])), np.ones(2)).gap()


def gap_alone(gossip: Gossip, method: str) -> Estimate:
    """Return the gap that `cost` finds, without waiting for an estimate of the gain."""
    if not gossip.connected:
        return Estimate(0.0)
    if method != "stochastic":
        return cost(gossip, method, 0).gap
    return _gap_by_lanczos(gossip)[0] if exact.is_plain(gossip) else probing.gap(gossip)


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


def by_quadrature(gossip: Gossip, gain: Callable[[Moments], float], seed: int) -> Cost:
    """Estimate the gap of plain gossip, and a gain that is finite only if there is a gap."""
    gap, ends = _gap_by_lanczos(gossip)
    if gap.value == 0:
        return _NO_MIXING
    poles = ends if gossip.steps.interval is None else None
    total = lanczos.trace(exact.step_laplacian(gossip), over_rates(gossip, gain), seed, poles)
    return Cost(gap, total)


def _gap_by_lanczos(gossip: Gossip) -> tuple[Estimate, lanczos.Ends | None]:
    laplacian = exact.step_laplacian(gossip)
    if gossip.steps.interval is None and oscillates(laplacian):
        return Estimate(0.0), None
    if (hops := fill.depth(laplacian)) > lanczos.MAX_ITERATIONS:  # An iteration reaches one hop.
        raise ValueError(
            f"{gossip.name} is at least {hops:,} hops across, so it mixes too slowly to estimate; "
            "use method='factorisation' (--method), or a smaller topology."
        )

    def gap_of(at: lanczos.Ends) -> Estimate:
        gap = _gap_between(gossip, at.low, at.high)
        widened = _gap_between(gossip, at.low - at.low_error, at.high + at.high_error)
        return Estimate(gap, abs(gap - widened))

    ends = lanczos.ends(laplacian.__matmul__, gossip.n, lambda at: probing.is_close(gap_of(at)))
    return gap_of(ends), ends
