"""Second moments of D-SGD on least squares, where a gradient's noise grows with the error.

``u[i, k]`` is the mean square of the error along eigenvector i of W and principal axis k of the
features. Each round::

    N = (s^2 + K sum_i u[i]) / batch
    u[i, k] <- lambda_i^2 ((1 - eta h_k)^2 u[i, k] + eta^2 N_k / n)

This is exact for Gaussian features if all nodes look alike. On real data it leaves out the
covariances between axes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.problems import optimum
from eigengossip.problems.linear import LinearProblem
from eigengossip.problems.metrics import Metrics
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.forecasting.additive import geometric
from eigengossip.theory.forecasting.propagation import Propagator
from eigengossip.theory.response import Response

_BINS_PER_E = 100  # Modes whose gains are within 1% of each other are merged.
_LOWEST_GAIN, _HIGHEST_GAIN = 1e-8, 1e18
_STRIDES = 256  # A stride of rounds over which N is held is at most this share of those done.
_DENSE_AXES = 100
_SAMPLED_CURVATURES = 10
_EDGES = np.append(np.geomspace(1e-4, 0.3, 10), np.linspace(0.45, 1.95, 11))


class Landscape(NamedTuple):
    """A least-squares problem along its principal axes.

    Attributes
    ----------
    curvatures, start, noise
        For each axis: h, the squared distance to go, and ``s^2``, the variance of one example's
        gradient at the minimiser.
    coupling
        K, the fourth moments: the noise along one axis that a squared error along another causes.
    least_loss
        The loss at the minimiser.
    """

    curvatures: Array
    start: Array
    noise: Array
    coupling: Array
    least_loss: float


@optimum.once
def landscape(problem: LinearProblem) -> Landscape:
    """Measure ridge regression on its data."""
    (variances, basis), (model, loss, _) = optimum.axes(problem), optimum.least_squares(problem)
    fourth, noise = np.zeros((len(variances),) * 2), np.zeros(len(variances))
    for rows, targets in optimum.blocks(problem):
        squares, residuals = np.square(rows @ basis), rows @ model.T - targets
        fourth += squares.T @ squares
        noise += np.vecdot(residuals, residuals) @ squares
    count, start = len(problem.dataset.train), np.square(model @ basis).sum(axis=0)
    noise = np.maximum(noise / count - problem.l2**2 * start, 0)
    coupling = np.maximum(fourth / count - np.diag(variances**2), 0)
    return Landscape(variances + problem.l2, start, noise, coupling, loss)


class Dynamics:
    """A landscape on a topology, given the spectrum of ``I - W``. Mode 0 is the mean."""

    def __init__(
        self, scene: Landscape, n: int, spectrum: Iterable[Spectrum], batch_size: int
    ) -> None:
        self._scene, self._batch_size = scene, batch_size
        mixed, counts = _merged(spectrum)
        self._mixed = np.append(0.0, mixed)[:, None]  # 1 - lambda^2
        self._shares = np.append(1.0, counts)[:, None] * (1 - self._mixed) / n

    def max_step_size(self) -> float:
        """Return the step size at which the mean squared error starts to grow without limit."""
        from scipy.optimize import brentq

        high = 2 / self._scene.curvatures.max() * (1 - 1e-12)
        if self._feedback(high) < 1:
            return float(high)
        low = high / 4
        while self._feedback(low) >= 1:
            low, high = low / 4, low
        return float(brentq(lambda eta: math.log(self._feedback(eta)), low, high, xtol=1e-9 * low))

    def steady(self, step_size: float) -> Metrics:
        """Return the steady state of a stable step size."""
        scene, responses = self._scene, self._responses(step_size)
        system = self._batch_size * np.eye(len(scene.noise)) - scene.coupling * responses.sum(0)
        return self._metrics(responses * np.linalg.solve(system, scene.noise))

    def follow(self, step_size: float, rounds: Sequence[int]) -> list[Metrics]:
        """Return the metrics after each number of rounds.

        The first 512 rounds are stepped through. Later, N changes so slowly that it is held over
        growing strides, which makes the time logarithmic in the rounds.
        """
        scene, removed = self._scene, self._removed(step_size)
        errors, found, done = np.zeros(removed.shape), [], 0
        errors[0] = scene.start
        stride, kept, added = 0, removed, removed
        for stop in rounds:
            while done < stop:
                wanted = min(1 << max(0, (done // _STRIDES).bit_length() - 1), stop - done)
                if wanted != stride:
                    stride, piled = wanted, geometric(removed, wanted)
                    kept, added = 1 - removed * piled, step_size**2 * self._shares * piled
                noise = (scene.noise + scene.coupling @ errors.sum(axis=0)) / self._batch_size
                errors *= kept
                errors += added * noise
                done += stride
            found.append(self._metrics(errors))
        return found

    def _removed(self, step_size: float) -> Array:
        descent = step_size * self._scene.curvatures
        return self._mixed + (1 - self._mixed) * (descent * (2 - descent))

    def _responses(self, step_size: float) -> Array:
        """Return the steady u under unit noise."""
        return step_size**2 * self._shares / self._removed(step_size)

    def _feedback(self, step_size: float) -> float:
        responses = self._responses(step_size).sum(axis=0)
        return _feedback(self._scene.coupling, responses / self._batch_size)

    def _metrics(self, errors: Array) -> Metrics:
        scene, apart = self._scene, errors[1:].sum(axis=0)
        loss = scene.least_loss + float(scene.curvatures @ errors[0]) / 2
        node_loss = loss + float(scene.curvatures @ apart) / 2
        return Metrics(loss, node_loss, float(apart.sum()), math.nan)


@optimum.once
def at_start(problem: LinearProblem) -> Landscape:
    """Return the curvatures and the coupling at zero, where cross-entropy is like least squares."""
    if problem.model == "ridge":
        return landscape(problem)
    scene, classes = landscape(replace(problem, model="ridge")), problem.shape[0]
    curvatures = (scene.curvatures - problem.l2) / classes + problem.l2
    return scene._replace(curvatures=curvatures, coupling=scene.coupling / classes**2)


def max_step_size(
    response: Response, spectrum: Iterable[Spectrum], curvatures: Array, coupling: Array | None
) -> float:
    """Return the limit for any algorithm, given its response at a step size of 1.

    The coupling is that of a node's minibatch, or None if the noise is additive.
    """
    rates, counts = _summarised(spectrum)
    top = curvatures.max()
    sampled = np.geomspace(max(curvatures.min(), 1e-6 * top), top, _SAMPLED_CURVATURES)

    def stable(step_size: float) -> bool:
        variances = Propagator(response, rates, step_size * sampled).mean_variance()
        if coupling is None or not np.isfinite(variances).all():
            return bool(np.isfinite(variances).all())
        logs = np.log(step_size**2 * counts @ variances / counts.sum())
        return _feedback(coupling, np.exp(np.interp(np.log(curvatures), np.log(sampled), logs))) < 1

    low, high = 1e-5 / top, 100 / top
    if not stable(low):
        return 0.0
    while high > low * (1 + (1e-8 if coupling is None else 0.005)):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if stable(middle) else (low, middle)
    return float(high)


def _summarised(spectrum: Iterable[Spectrum]) -> Spectrum:
    """Return the mean rate in each of some bins, after the mean's own and the highest."""
    totals, sizes, highest = np.zeros(len(_EDGES) + 1), np.zeros(len(_EDGES) + 1), 0.0
    for rates, counts in spectrum:
        bins, highest = np.searchsorted(_EDGES, rates), max(highest, rates.max())
        totals += np.bincount(bins, rates * counts, len(totals))
        sizes += np.bincount(bins, counts, len(sizes))
    used = sizes > 0
    return Spectrum(np.r_[0, highest, totals[used] / sizes[used]], np.r_[1, 0, sizes[used]])


def _feedback(coupling: Array, responses: Array) -> float:
    """Return the most noise that unit noise can cause in turn, through the errors it leaves."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    if len(root := np.sqrt(responses)) <= _DENSE_AXES:
        return float(np.linalg.eigvalsh(root[:, None] * coupling * root)[-1])
    loop = LinearOperator(coupling.shape, lambda v: root * (coupling @ (root * v)), dtype=float)
    return float(eigsh(loop, 1, which="LA", v0=1 / root, ncv=8, tol=1e-8)[0][0])


def _merged(spectrum: Iterable[Spectrum]) -> tuple[Array, Array]:
    """Return ``1 - lambda^2`` for bins of nearly equal modes, and how many each holds."""
    size = int(_BINS_PER_E * math.log(_HIGHEST_GAIN / _LOWEST_GAIN)) + 1
    totals, sizes = np.zeros((2, size))
    for rates, counts in spectrum:
        mixed = np.clip(rates * (2 - rates), 0, 1)
        gains = np.clip((1 - mixed) / np.maximum(mixed, 1e-300), _LOWEST_GAIN, _HIGHEST_GAIN)
        bins = (_BINS_PER_E * np.log(gains / _LOWEST_GAIN)).astype(int)
        totals += np.bincount(bins, mixed * counts, size)
        sizes += np.bincount(bins, counts, size)
    return totals[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0]
