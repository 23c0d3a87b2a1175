"""Exact moments of training on a quadratic whose noise does not depend on x.

In the eigenbases of W and of the Hessian, every coordinate is a small recurrence. For D-SGD it is
``z <- lambda ((1 - eta h) z - eta (pull + noise))``, which has a closed form.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.quadratic import Quadratic
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.forecasting.propagation import Propagator
from eigengossip.theory.response import Response

_BLOCK_NUMBERS = 2**16


def geometric(removed: Array, count: float) -> Array:
    """Return ``sum_{t < count} (1 - removed)^t``, to full precision when little is removed."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if count == math.inf:
            return np.where(removed > 0, 1 / removed, np.inf)
        gentle = -np.expm1(count * np.log1p(-removed))
        gone = np.where(removed < 0.5, gentle, 1 - (1 - removed) ** count)
        return np.where(removed == 0, count, gone / removed)


def moments(
    problem: Quadratic,
    n: int,
    spectrum: Iterable[Spectrum] | None,
    step_size: float,
    batch_size: int,
    rounds: Sequence[float],
) -> list[Metrics]:
    """Return the expected metrics after each number of rounds, of which the last may be infinite.

    The expectation is over seeds, which draw the noise and the nodes' pulls. Without the spectrum
    of ``I - W``, only the train loss is known: the mean model does not feel the gossip.
    """
    h, dimension = problem.curvatures(), problem.dimension
    descent, curved = step_size * h, h > 0
    variance = step_size**2 * problem.noise**2 / (dimension * batch_size)
    # The pulls are uniform on a sphere, so every mode expects the same share of them.
    pull = step_size**2 * problem.heterogeneity**2 * n / (max(n - 1, 1) * dimension)

    spread = np.full((len(rounds), dimension), math.nan if spectrum is None else 0.0)
    for rates, counts in _blocks(spectrum or (), dimension):
        removed = rates[:, None] + (1 - rates[:, None]) * descent
        weights = counts * (1 - rates) ** 2 / n
        for row, count in zip(spread, rounds, strict=True):
            if variance:
                row += variance * weights @ geometric(removed * (2 - removed), count)
            if pull:
                row += pull * weights @ geometric(removed, count) ** 2

    found = []
    for row, count in zip(spread, rounds, strict=True):
        removed = (descent * (2 - descent))[curved]
        error = (1 - removed) ** count * problem.minimiser()[curved] ** 2
        loss = float(h[curved] @ (error + variance / n * geometric(removed, count))) / 2
        node_loss = loss + float(h[curved] @ row[curved]) / 2
        found.append(Metrics(loss, node_loss, float(row.sum()), math.nan))
    return found


def moments_of_response(
    problem: Quadratic,
    n: int,
    spectrum: Iterable[Spectrum],
    response: Response,
    batch_size: int,
    rounds: Sequence[float],
) -> list[Metrics]:
    """Return what `moments` does for any algorithm, given its response at the step size."""
    h, dimension, best = problem.curvatures(), problem.dimension, problem.minimiser()
    variance = problem.noise**2 / (dimension * batch_size)
    pull = problem.heterogeneity**2 * n / (max(n - 1, 1) * dimension)
    spread = np.zeros((len(rounds), dimension))
    for rates, counts in _blocks(spectrum, 32 * dimension):
        variances, means = Propagator(response, rates, h).follow(rounds)
        spread += counts @ (variance * variances + pull * means**2) / n
    variances, means = (it[:, 0] for it in Propagator(response, np.zeros(1), h).follow(rounds))
    losses = (np.square(h * best * means + best) + variance / n * variances) @ h / 2
    found = zip(losses.tolist(), (spread @ h / 2).tolist(), spread.sum(1).tolist(), strict=True)
    return [Metrics(loss, loss + excess, apart, math.nan) for loss, excess, apart in found]


def _blocks(spectrum: Iterable[Spectrum], dimension: int) -> Iterable[Spectrum]:
    size = max(1, _BLOCK_NUMBERS // dimension)
    for rates, counts in spectrum:
        for start in range(0, len(rates), size):
            yield Spectrum(rates[start : start + size].clip(0, 2), counts[start : start + size])
