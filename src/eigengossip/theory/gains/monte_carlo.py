"""An algorithm's steady consensus error under white noise, estimated by running it."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count, islice

import numpy as np

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.round import Round
from eigengossip.core.arrays import Array
from eigengossip.gossip.core import Gossip
from eigengossip.spectral.estimate import Estimate, mean_of
from eigengossip.theory.gains import probing
from eigengossip.theory.response import Response

_WIDTH = 400  # parameters, as a codec works on many at once
_GROUPS = 8
_TARGET = 0.01
_WORK, _OVERHEAD = 2 * 10**9, 20_000  # numbers in all, and as many as take the time of a call
_DIVERGENCE = 30  # from one window to the next, which is more than any slow mode grows by


def estimate(
    parts: Composed,
    gossip: Gossip,
    response: Response | None,
    gap: float,
    seed: int,
    most_steps: float = math.inf,
) -> Estimate:
    """Run twice as long until the error is steady and known to 1%, or the work is spent.

    ``gap`` is the gossip's, which tells how long that takes at least. A ``response`` lets all the
    steps up to an exchange count as one.
    """
    n, generator = gossip.n, np.random.default_rng(seed)
    gossip = gossip.reseeded(probing.trial_seed(seed, 0))
    if response:
        width, steps = _GROUPS * min(8, 1 + 1000 // n), 1
        errors = by_response(response, gossip, width, generator)
    else:
        width, steps = _WIDTH, parts.traffic(gossip).gap
        errors = by_steps(parts, gossip, generator)
    period = gossip.schedule.period or 1
    length = 4 * _GROUPS * period * math.ceil(max(64, 8 / max(gap, 1e-12)) / (4 * _GROUPS * period))
    most = min(most_steps, _WORK / (n * width + _OVERHEAD)) / steps
    seen, found = list[Array](), None
    while length <= most and not (found and found.error <= _TARGET * found.value):
        with np.errstate(all="ignore"):
            seen += islice(errors, length - len(seen))
            windows = np.reshape(seen, (length, _GROUPS, -1)).mean(axis=2)
            early, late = _mean(windows[length // 4 : length // 2]), _mean(windows[length // 2 :])
        if not late.value <= min(_DIVERGENCE * early.value + 1e-20, 1e40):
            return Estimate(math.inf)
        slack = _TARGET * late.value + 3 * math.hypot(early.error, late.error) + 1e-20
        found, length = late if abs(late.value - early.value) <= slack else None, 2 * length
    if found is None:
        raise ValueError(
            f"{parts.name} on {gossip.name} settles too slowly for its noise gain to be estimated; "
            "use fewer nodes, or fewer steps between exchanges."
        )
    return found


def _mean(window: Array) -> Estimate:
    """Take the larger error: between stretches of time, or between groups of parameters."""
    by_time, by_group = window.reshape(_GROUPS, -1).mean(axis=1), window.mean(axis=0)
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
