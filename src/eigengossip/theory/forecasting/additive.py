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

_BLOCK_NUMBERS = 2**12


def geometric(removed: Array, count: float) -> Array:
    """Return ``sum_{t < count} (1 - removed)^t``, to full precision when little is removed."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if count == math.inf:
            return np.where(removed > 0, 1 / removed, np.inf)
        gentle = -np.expm1(count * np.log1p(-removed))
        gone = np.where(removed < 0.5, gentle, 1 - (1 - removed) ** count)
        return np.where(removed == 0, count, gone / removed)


def dsgd_modes(
    step_size: float,
    rates: Array,
    curvatures: Array,
    stops: Sequence[float],
    noise: float,
    pull: float,
) -> tuple[Array, Array]:
    """Return what `Propagator.follow` does for D-SGD, by its closed form."""
    size = step_size * (1 - rates[:, None])
    removed = rates[:, None] + size * curvatures
    variances, means = np.zeros((2, len(stops), *removed.shape))
    for k, stop in enumerate(stops):
        if noise:
            variances[k] = noise * size**2 * geometric(removed * (2 - removed), stop)
        if pull:
            means[k] = -pull * size * geometric(removed, stop)
    return variances, means


def moments(
    problem: Quadratic,
    n: int,
    spectrum: Iterable[Spectrum] | None,
    algorithm: Response | float,
    batch_size: int,
    stops: Sequence[float],
) -> list[Metrics]:
    """Return the expected metrics after each number of rounds, of which the last may be infinite.

    The expectation is over seeds, which draw the noise and the nodes' pulls.

    Parameters
    ----------
    spectrum
        That of ``I - W``. Without it only the train loss is known, which gossip does not affect.
    algorithm
        Its response at the step size, or for D-SGD the step size alone.
    """

    def follow(rates: Array, h: Array, noise: float, pull: float) -> tuple[Array, Array]:
        if isinstance(algorithm, Response):
            return Propagator(algorithm, rates, h).follow(stops, noise, pull)
        return dsgd_modes(algorithm, rates, h, stops, noise, pull)

    h, dimension = problem.curvatures(), problem.dimension
    variance = problem.noise**2 / (dimension * batch_size)
    # The pulls are uniform on a sphere, so every mode expects the same share of them.
    pull = problem.heterogeneity * math.sqrt(n / (max(n - 1, 1) * dimension))
    spread = np.full((len(stops), dimension), math.nan if spectrum is None else 0.0)
    size = max(1, _BLOCK_NUMBERS // dimension)
    for rates, counts in spectrum or ():
        for block in (slice(start, start + size) for start in range(0, len(rates), size)):
            variances, means = follow(rates[block].clip(0, 2), h, variance, pull)
            spread += counts[block] @ (variances + means**2) / n

    curved = h > 0  # Along a flat direction the variance may be infinite, and costs no loss.
    h, best = h[curved], problem.minimiser()[curved]
    variances, means = (it[:, 0] for it in follow(np.zeros(1), h, variance / n, 1.0))
    left = 1 + h * means  # of the distance to the minimiser
    if not isinstance(algorithm, Response):  # That difference would stop at the rounding error.
        left = np.abs(1 - algorithm * h) ** np.array(stops)[:, None]
    losses = (np.square(best * left) + variances) @ h / 2
    found = zip(losses.tolist(), spread[:, curved] @ h / 2, spread.sum(axis=1), strict=True)
    return [Metrics(it, it + float(excess), float(apart), math.nan) for it, excess, apart in found]
