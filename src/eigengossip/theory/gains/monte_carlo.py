"""The steady consensus error under white noise, estimated by simulation."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count, islice

import numpy as np

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.round import Round
from eigengossip.core import draws
from eigengossip.core.arrays import Array
from eigengossip.core.limits import MAX_SEED, require_memory
from eigengossip.gossip.core import Gossip
from eigengossip.spectral import estimate, lanczos
from eigengossip.spectral.estimate import Estimate, mean_of
from eigengossip.theory.response import Response

_WIDTH = 400  # parameters, as a codec works on many at once
_GROUPS = 8
_ALGORITHM_TARGET = 0.01
_OVERHEAD = 20_000  # numbers that take as long to update as a step takes to start
_RANDOM_COST = 20  # Drawing a matrix takes so many times as long as plain gossip's round.
_BUDGET = 2 * 10**9  # updates of a number, after which a larger error is accepted
_MOST_WORK = 4 * 10**10  # for a linear run on fixed matrices, if it needs so much to settle
_DIVERGENCE = 30  # from one window to the next, which is more than any slow mode grows by


def redrawn(gossip: Gossip, seed: int, trial: int = 0) -> Gossip:
    """Return random gossip with the draws of one trial of an estimate."""
    return gossip.reseeded(int(draws.bits(seed, draws.Purpose.PROBE, 0, 0, trial)) % MAX_SEED)


def total_gain(gossip: Gossip, decay: float, gap: float, seed: int) -> Estimate:
    """Estimate the steady ``E||x||^2`` of ``x <- W (sqrt(decay) x + noise)``, given the gap."""
    n, gossip, (width, most_work) = gossip.n, redrawn(gossip, seed), _linear_run(gossip)

    def errors() -> Iterator[Array]:
        x = np.zeros((n, width))
        for t in count():
            x = gossip.mixing(t) @ (math.sqrt(decay) * x + lanczos.probes(n, width, seed, t))
            yield np.einsum("ij,ij->j", x, x)

    work, rate = n * width + _OVERHEAD, 1 - decay * (1 - gap)
    cost = work if gossip.period else _RANDOM_COST * work
    found = _steady(errors(), gossip, rate, estimate.TARGET, cost, most_work / work)
    if found is None:
        raise ValueError(f"{gossip.name} mixes too slowly to estimate; analyze it on fewer nodes.")
    return found


def algorithm_gain(
    parts: Composed,
    gossip: Gossip,
    response: Response | None,
    gap: float,
    seed: int,
    most_steps: float = math.inf,
) -> Estimate:
    """Estimate an algorithm's noise gain to 1%, given the gossip's gap.

    A ``response`` lets all the steps up to an exchange count as one.
    """
    gossip, generator = redrawn(gossip, seed), np.random.default_rng(seed)
    if response:
        steps, (width, most_work) = 1, _linear_run(gossip)
        errors = by_response(response, gossip, width, generator)
    else:
        steps, width, most_work = parts.traffic(gossip).gap, _WIDTH, _BUDGET
        errors = by_steps(parts, gossip, generator)
    work = steps * (gossip.n * width + _OVERHEAD)
    most = min(most_steps / steps, most_work / work)
    if (found := _steady(errors, gossip, gap, _ALGORITHM_TARGET, work, most)) is None:
        raise ValueError(
            f"{parts.name} on {gossip.name} settles too slowly for its noise gain to be estimated; "
            "use fewer nodes, or fewer steps between exchanges."
        )
    return found


def _linear_run(gossip: Gossip) -> tuple[int, int]:
    """Return how many parameters a linear run follows, and the most work that it may take."""
    width = _GROUPS * min(8, 1 + 1000 // (n := gossip.n))
    require_memory(100 * n * width, f"An estimate on {n:,} nodes", "use a smaller topology")
    return width, _MOST_WORK if gossip.schedule.period else _BUDGET


def _steady(
    errors: Iterator[Array], gossip: Gossip, rate: float, target: float, work: int, most: float
) -> Estimate | None:
    """Double the length of a run until its errors are steady and their mean is known well enough.

    Parameters
    ----------
    rate
        The share of a disturbance that an exchange removes, or 0 if that is not known.
    target
        The relative error to aim for.
    work, most
        The cost of an exchange, and how many may be run. If they are too few, the result is None.
    """
    # All parameters meet the same random matrices, so only long batches of time are independent.
    period, rate = gossip.schedule.period, rate or 1
    batches, enough = (_GROUPS, 0) if period else (2 * _GROUPS, 128 / rate)
    unit = 4 * batches * (period or 1)
    length = unit * math.ceil(max(64, 8 / rate) / unit)
    most = min(most, max(_BUDGET / work, 8 * length))
    seen, found = list[Array](), None
    while length <= most:
        with np.errstate(all="ignore"):
            seen += islice(errors, length - len(seen))
            _, *windows = np.split(np.array(seen), [length // 4, length // 2])
            early, late = (_mean(window, batches) for window in windows)
        if not late.value <= min(_DIVERGENCE * early.value + 1e-20, 1e40):
            return Estimate(math.inf)
        wanted = target * late.value + 1e-20
        steady = abs(late.value - early.value) <= wanted + 3 * math.hypot(early.error, late.error)
        found = late if steady else None
        # To go by the late window's error alone would favour runs that understate it.
        if steady and length >= enough and max(late.error, early.error / 2**0.5) <= wanted:
            break
        length *= 2
    return found


def _mean(window: Array, batches: int) -> Estimate:
    """Take the larger error: between batches of time, or between groups of parameters."""
    by_time = window.reshape(batches, -1).mean(axis=1)
    by_group = window.mean(axis=0).reshape(_GROUPS, -1).mean(axis=1)
    return max(mean_of(by_time), mean_of(by_group), key=lambda it: it.error)


def by_steps(
    parts: Composed, gossip: Gossip, generator: np.random.Generator, curvature: float = 0.0
) -> Iterator[Array]:
    """Yield each parameter's mean consensus error from one exchange to the next."""
    traffic, x = parts.traffic(gossip), np.zeros((gossip.n, _WIDTH))
    state, total, uniform = parts.start(x), np.zeros(_WIDTH), partial(generator.random, x.shape)
    for t in count():
        now = Round(1.0, 0.0, traffic.mixing(t).__matmul__, uniform, 0.0, t, traffic)
        x, state = parts.step(x, curvature * x + generator.standard_normal(x.shape), state, now)
        total += x.var(axis=0)
        if (t + 1) % traffic.gap == 0:
            yield total / traffic.gap
            total = np.zeros(_WIDTH)


def by_response(
    response: Response, gossip: Gossip, width: int, generator: np.random.Generator
) -> Iterator[Array]:
    """Yield the same. Over the steps before an exchange, it is an expectation."""
    n, k, spans = gossip.n, gossip.local_steps, response.local
    roots = [
        axes * np.sqrt(sizes.clip(0)) for sizes, axes in (np.linalg.eigh(s.noise) for s in spans)
    ]
    z = np.zeros((n, response.size, width))
    for turn in count():
        span, total = spans[index := turn % len(spans)], np.zeros(width)
        if span.steps:
            total += (z * (span.weights @ z)).sum(axis=1).mean(axis=0) + span.fresh * (1 - 1 / n)
            z = span.carry @ z + roots[index] @ generator.standard_normal(z.shape)
        given = np.concatenate([z, generator.standard_normal((n, 1, width))], axis=1)
        mixing, (highest, *lower) = gossip.mixing(k * turn + k - 1), response.maps[index, -1, ::-1]
        z = highest @ given
        for power in lower:
            z = z - (mixing @ z.reshape(n, -1)).reshape(z.shape) + power @ given
        z -= z.mean(axis=0)
        yield (total + np.square(z[:, 0]).mean(axis=0)) / (span.steps + 1)
