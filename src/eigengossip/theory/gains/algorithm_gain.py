"""The noise gain of a whole algorithm on any gossip, by the method that suits the two."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from eigengossip.algorithms.composed import Composed
from eigengossip.core.arrays import Array
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.schedules.periodic import Circulants
from eigengossip.spectral import gains, lanczos, spectrum
from eigengossip.spectral.estimate import Estimate
from eigengossip.spectral.extremes import extreme_rates, oscillates, range_of
from eigengossip.spectral.rational import PartialFractions
from eigengossip.spectral.recurrences import Span
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.gains import exact, gain, monte_carlo
from eigengossip.theory.response import Response, as_analysed

_DIRECT_NODES = 4096  # Beyond these, fitting the gain of a mode is quicker than solving for each.
_DENSE_WORK = 3 * 10**9
_SAMPLED_RATES = 65
#: What is made of the steps of one period.
Value = Callable[[Span], Array]


def algorithm_gain(
    parts: Composed,
    gossip: Gossip,
    method: str = "auto",
    seed: int = 0,
    most_steps: float = math.inf,
) -> Estimate:
    """Return the gain on gossip that the algorithm has accepted.

    ``most_steps`` limits an estimate that runs the algorithm. If they are too few, it is refused.
    """
    parts, n = as_analysed(parts), gossip.n
    if n == 1 or not gossip.connected:
        return Estimate(0.0 if n == 1 else math.inf)
    if parts.codec and not parts.codec.built_in:
        raise ValueError(f"What {parts.codec} leaves out depends on the model; simulate that.")
    if not gossip.doubly_stochastic:
        return monte_carlo.algorithm_gain(parts, gossip, None, 0.0, seed, most_steps)
    chosen = gain.choose_method(gossip, method)
    if parts.is_dsgd:
        total, k = gain.gap_and_gain(gossip, chosen, seed).total_gain, parts.traffic(gossip).gap
        return Estimate(gains.with_local_steps(total.value, n - 1, k) / n, k * total.error / n)
    if response := Response.of(parts, gossip):
        value = _variance(parts)
        if exact.is_plain(gossip):
            total = _over_spectrum(partial(mode_gains, response, value=value), gossip, chosen, seed)
            return Estimate(total.value / n, total.error / n)
        if method != "stochastic" and (found := over_period(response, gossip, value)) is not None:
            return Estimate(found / n)
    gap = gain.gap_alone(gossip, chosen).value
    return monte_carlo.algorithm_gain(parts, gossip, response, gap, seed, most_steps)


def mode_gains(response: Response, *phases: Array, value: Value = Span.steady) -> Array:
    """Return the variance of modes, given their rates under each matrix of a period."""
    local, span = response.local, Span.empty(response.size)
    for turn in range(math.lcm(len(local), len(phases))):
        exchange = Span.step(response.exchange(turn, phases[turn % len(phases)]))
        span = span.then(local[turn % len(local)].then(exchange))
    return value(span)


def stability_test(parts: Composed, gossip: Gossip) -> Callable[[Response], bool | None]:
    """Return a quick test of whether a gain is finite, or None where none is exact."""
    value = _variance(parts)

    def is_finite(response: Response) -> bool | None:
        total = over_period(response, gossip, value)
        return None if total is None else total < math.inf

    if not exact.is_plain(gossip):
        return is_finite
    if gossip.n <= _SAMPLED_RATES:
        rates = np.concatenate([piece.rates for piece in exact.round_spectrum(gossip)])
    else:
        rates = np.linspace(*_range(gossip, gain.choose_method(gossip)), _SAMPLED_RATES).clip(1e-6)
    return lambda it: bool(np.isfinite(mode_gains(it, rates, value=value)).all())


def _variance(parts: Composed) -> Value:
    """No noise reaches a mode whose eigenvalue is 0, but a mixed outer step amplifies rounding."""
    mixed = parts.outer and parts.outer.rule == "mixed"
    return Span.steady_under_rounding if mixed and not parts.reduces else Span.steady


def _over_spectrum(
    of: Callable[[Array], Array], gossip: Gossip, method: str, seed: int
) -> Estimate:
    """Sum a rational function over the rates of static symmetric gossip."""
    pieces = partial(exact.round_spectrum, gossip, dense=method == "dense")
    if method in gain.EXACT_MOMENTS and gossip.n <= _DIRECT_NODES:
        return Estimate(_total(of, pieces()))
    low, high = _range(gossip, method)
    if low <= 0 or not np.isfinite(of(np.array([max(low, 1e-6), high]))).all():
        return Estimate(math.inf)
    fractions = PartialFractions.fit(of, low, high)
    quick = fractions.at if fractions else of
    if method in gain.EXACT_MOMENTS:
        return Estimate(_total(quick, pieces()))
    if fractions and method == "factorisation":
        return Estimate(fractions.trace(exact.round_laplacian(gossip)))

    def total(step: Spectrum) -> float:
        return _total(quick, [Spectrum(gossip.steps.rates(step.rates), step.counts)])

    return lanczos.trace(exact.step_laplacian(gossip), total, seed)


def _total(of: Callable[[Array], Array], pieces: Iterable[Spectrum]) -> float:
    return math.fsum(counts @ of(rates) for rates, counts in pieces)


def _range(gossip: Gossip, method: str) -> tuple[float, float]:
    """Return the lowest and the highest rate of a round."""
    if method in gain.EXACT_MOMENTS:
        return range_of(exact.round_spectrum(gossip, dense=method == "dense"))
    low, high = extreme_rates(laplacian := exact.step_laplacian(gossip))
    rates = gossip.steps.rates(np.linspace(low, 2 if oscillates(laplacian) else high, 10**4))
    return float(rates.min()), float(rates.max())


def over_period(response: Response, gossip: Gossip, value: Value = Span.steady) -> float | None:
    """Return n times the gain of directed or periodic gossip, if it can be had exactly."""
    schedule, n = gossip.schedule, gossip.n
    if isinstance(schedule, Circulants) and gossip.steps.single:
        phases = (spectrum.circulant(n, *shifts) for shifts in schedule.shifts)
        return math.fsum(
            pieces[0].counts @ mode_gains(response, *(piece.rates for piece in pieces), value=value)
            for pieces in zip(*phases, strict=True)
        )
    turns = math.lcm(len(response.maps), schedule.period or 1)
    if schedule.period is None or (response.size * n) ** 3 * (turns + 3) > _DENSE_WORK:
        return None
    span = Span.empty(1)
    for part in _on_all_nodes(response, gossip, turns):
        span = span.then(part)
    return float(value(span))


def _on_all_nodes(response: Response, gossip: Gossip, turns: int) -> Iterator[Span]:
    """Yield a period's steps on the vectors that sum to zero."""
    basis, local = linalg.helmert(gossip.n), response.local
    gossip, identity = replace(gossip, local_steps=1), np.eye(len(basis))
    for turn in range(turns):
        if (span := local[turn % len(local)]).steps:
            yield span.copies(len(basis))
        laplacian = identity - basis @ (gossip.mixing(turn) @ basis.T)
        powers = enumerate(response.maps[turn % len(local), -1])
        terms = [np.kron(it, np.linalg.matrix_power(laplacian, k)) for k, it in powers]
        yield Span.step(np.sum(terms, axis=0), observed=len(basis))
