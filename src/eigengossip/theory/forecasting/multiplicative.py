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
from eigengossip.problems.linear import optimum
from eigengossip.problems.linear.problem import LinearProblem
from eigengossip.problems.metrics import Metrics
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.forecasting.additive import geometric
from eigengossip.theory.forecasting.propagation import Propagator
from eigengossip.theory.response import Response

#: Edges for ``1 - lambda^2``, between which the gains of modes are within 1% of each other.
_FINE_EDGES = 1 / (1 + np.geomspace(1e18, 1e-8, 6000))
_STRIDES = 256  # A stride of rounds over which N is held is at most this share of those done.
_DENSE_AXES = 100
_SAMPLED_CURVATURES = 10
_RATE_EDGES = np.append(np.geomspace(1e-4, 0.3, 10), np.linspace(0.45, 1.95, 11))


class PrincipalAxes(NamedTuple):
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
def principal_axes(problem: LinearProblem) -> PrincipalAxes:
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
    return PrincipalAxes(variances + problem.l2, start, noise, coupling, loss)


class Dynamics:
    """D-SGD on least squares, given the spectrum of ``I - W``. Mode 0 is the mean."""

    def __init__(
        self, axes: PrincipalAxes, n: int, spectrum: Iterable[Spectrum], batch_size: int
    ) -> None:
        self._axes, self._batch_size = axes, batch_size
        removed = (Spectrum((rates * (2 - rates)).clip(0, 1), it) for rates, it in spectrum)
        mixed, counts = _binned(removed, _FINE_EDGES)
        self._mixed = np.append(0.0, mixed)[:, None]  # 1 - lambda^2
        self._shares = np.append(1.0, counts)[:, None] * (1 - self._mixed) / n

    def max_step_size(self) -> float:
        """Return the step size at which the mean squared error starts to grow without limit."""
        from scipy.optimize import brentq

        high = 2 / self._axes.curvatures.max() * (1 - 1e-12)
        if self._feedback(high) < 1:
            return float(high)
        low = high / 4
        while self._feedback(low) >= 1:
            low, high = low / 4, low
        return float(brentq(lambda eta: math.log(self._feedback(eta)), low, high, xtol=1e-9 * low))

    def steady(self, step_size: float) -> Metrics:
        """Return the steady state of a stable step size."""
        axes, responses = self._axes, self._responses(step_size)
        system = self._batch_size * np.eye(len(axes.noise)) - axes.coupling * responses.sum(0)
        return self._metrics(responses * np.linalg.solve(system, axes.noise))

    def follow(self, step_size: float, rounds: Sequence[int]) -> list[Metrics]:
        """Return the metrics after each number of rounds.

        The first 512 rounds are stepped through. Later, N changes so slowly that it is held over
        growing strides, which makes the time logarithmic in the rounds.
        """
        axes, removed = self._axes, self._removed(step_size)
        errors, found, done = np.zeros(removed.shape), [], 0
        errors[0] = axes.start
        stride, kept, added = 0, removed, removed
        for stop in rounds:
            while done < stop:
                wanted = min(1 << max(0, (done // _STRIDES).bit_length() - 1), stop - done)
                if wanted != stride:
                    stride, piled = wanted, geometric(removed, wanted)
                    kept, added = 1 - removed * piled, step_size**2 * self._shares * piled
                noise = (axes.noise + axes.coupling @ errors.sum(axis=0)) / self._batch_size
                errors *= kept
                errors += added * noise
                done += stride
            found.append(self._metrics(errors))
        return found

    def _removed(self, step_size: float) -> Array:
        descent = step_size * self._axes.curvatures
        return self._mixed + (1 - self._mixed) * (descent * (2 - descent))

    def _responses(self, step_size: float) -> Array:
        """Return the steady u under unit noise."""
        return step_size**2 * self._shares / self._removed(step_size)

    def _feedback(self, step_size: float) -> float:
        responses = self._responses(step_size).sum(axis=0)
        return _feedback(self._axes.coupling, responses / self._batch_size)

    def _metrics(self, errors: Array) -> Metrics:
        axes, apart = self._axes, errors[1:].sum(axis=0)
        loss = axes.least_loss + float(axes.curvatures @ errors[0]) / 2
        node_loss = loss + float(axes.curvatures @ apart) / 2
        return Metrics(loss, node_loss, float(apart.sum()), math.nan)


@optimum.once
def at_start(problem: LinearProblem) -> PrincipalAxes:
    """Return the curvatures and the coupling at zero, where cross-entropy is like least squares."""
    if problem.model == "ridge":
        return principal_axes(problem)
    axes, classes = principal_axes(replace(problem, model="ridge")), problem.shape[0]
    curvatures = (axes.curvatures - problem.l2) / classes + problem.l2
    return axes._replace(curvatures=curvatures, coupling=axes.coupling / classes**2)


def max_step_size(
    response: Response, spectrum: Iterable[Spectrum], curvatures: Array, coupling: Array | None
) -> float:
    """Return the limit for any algorithm, given its response at a step size of 1.

    The coupling is that of a node's minibatch, or None if the noise is additive.
    """
    bins = _binned(spectrum := list(spectrum), _RATE_EDGES)
    highest = max((rates.max() for rates, _ in spectrum), default=0.0)
    rates, counts = np.r_[0, highest, bins.rates], np.r_[1, 0, bins.counts]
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


def _binned(spectrum: Iterable[Spectrum], edges: Array) -> Spectrum:
    """Merge the rates between each two edges into their mean."""
    totals, sizes = np.zeros((2, len(edges) + 1))
    for rates, counts in spectrum:
        bins = np.searchsorted(edges, rates)
        totals += np.bincount(bins, rates * counts, len(totals))
        sizes += np.bincount(bins, counts, len(sizes))
    return Spectrum(totals[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0])


def _feedback(coupling: Array, responses: Array) -> float:
    """Return the most noise that unit noise can cause in turn, through the errors it leaves."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    if len(root := np.sqrt(responses)) <= _DENSE_AXES:
        return float(np.linalg.eigvalsh(root[:, None] * coupling * root)[-1])
    loop = LinearOperator(coupling.shape, lambda v: root * (coupling @ (root * v)), dtype=float)
    return float(eigsh(loop, 1, which="LA", v0=1 / root, ncv=8, tol=1e-8)[0][0])
