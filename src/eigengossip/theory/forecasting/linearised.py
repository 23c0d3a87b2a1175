"""Forecasts by linearising about a centralised run.

In the eigenvectors of W and of the mean Hessian, each mode of the nodes' disagreement is driven by
gradient noise and by pulls. A node's pull is the gradient of its own data, less the mean gradient.
The response is tabulated over rates and curvatures, so a topology needs only its eigenvalues.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Sparse
from eigengossip.gossip.core import Gossip
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import Problem
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.forecasting.job import Job
from eigengossip.theory.forecasting.propagation import Propagator
from eigengossip.theory.gains import exact
from eigengossip.theory.response import Response

#: The standard deviations of the outputs that a linear model is measured at. See `central`.
LEVELS = np.array([0.05, 0.5, 1.0, 2.0])
_RATES = np.concatenate([[0], np.geomspace(1e-6, 0.24, 80), np.linspace(0.25, 2, 71)])
_CURVATURES = np.append(0, np.geomspace(1e-4, 1, 55))  # as shares of the highest
_VARIANCES = np.linspace(0, 4 * LEVELS[-1] ** 2, 3201)
_HUGE = 1e100


class Local(NamedTuple):
    """A problem near one point, along some eigenvectors of its Hessian there.

    Attributes
    ----------
    driving
        Three rows, by eigenvector. The first is the variance of the gradient noise. The others are
        mean squares of the nodes' pulls: the part that changes with the seed, and the fixed part.
    effects
        What a unit of the nodes' variance adds to the node loss, to the consensus error, and to the
        variance of an output.
    pulls
        The mean gradient of each group of examples, if those have a fixed place.
    """

    loss: float
    curvatures: Array
    driving: Array
    effects: Array
    pulls: Array | None = None


class Survey(NamedTuple):
    """For each stop, a problem at each of the `LEVELS` or at one; and each node's mix of groups."""

    locals: list[list[Local]]
    mixes: Array | None = None


@runtime_checkable
class Surveyable(Problem, Protocol):
    """A problem that can measure its own curvature and gradient noise."""

    def survey(self, job: Job, stops: list[float]) -> Survey:
        """Train on all nodes' examples together, and measure at each stop."""


class Prediction(NamedTuple):
    """The metrics at some round, and how far all causes and the pulls alone shift an output."""

    metrics: Metrics
    shift: float
    shift_by_pulls: float


class Linearisation:
    """The effect of a mode of any rate on each metric, tabulated from a survey."""

    def __init__(self, survey: Survey, response: Response, stops: list[float]) -> None:
        self._locals, self._mixes = survey
        self._grid = _CURVATURES * max(
            1e-12, *(it.curvatures.max() for row in self._locals for it in row)
        )
        # The gradients' history is taken to have the shape of their present, and its own size.
        totals = np.array([row[0].driving.sum(axis=1) for row in self._locals]) + 1e-300
        sizes = np.column_stack([totals[:, 0], totals[:, 1:].sum(axis=1)])
        times = sorted([*stops, *((a + b) // 2 for a, b in pairwise(stops))])
        noise, pull = np.repeat(sizes, 2, axis=0)[:-1].T
        variances, means = Propagator(response, _RATES, self._grid).follow(times, noise, pull**0.5)
        with np.errstate(over="ignore", invalid="ignore"):
            found = np.stack([variances, means**2], 1)[::2] / sizes[..., None, None]
        self._responses = np.nan_to_num(found, nan=_HUGE).clip(0, _HUGE)
        self._table = self._each(lambda it, own: self._binned(it, it.driving[:2]) @ own.mT)

    def on(self, gossip: Gossip, spectrum: Iterable[Spectrum]) -> list[Prediction]:
        """Return what to expect at each stop."""
        counts = sum((it @ _shares(rates, _RATES) for rates, it in spectrum), np.zeros(len(_RATES)))
        found = self._table @ counts  # by stop, level, cause and effect
        if self._mixes is not None:
            found[:, :, 1] += self._along_modes(gossip)
        losses = np.array([[it.loss for it in row] for row in self._locals])
        return list(map(_self_consistent, losses, found / gossip.n))

    def _each(self, measure: Callable[[Local, Array], Array]) -> Array:
        """Apply a function of the measurements and the responses, for each stop and level."""
        pairs = zip(self._locals, self._responses, strict=True)
        return np.array([[measure(it, responses) for it in row] for row, responses in pairs])

    def _binned(self, local: Local, driving: Array) -> Array:
        """Return each effect of each row of ``driving``, summed by curvature."""
        weighted = (driving[:, None] * local.effects).reshape(-1, driving.shape[-1])
        return (weighted @ _shares(local.curvatures, self._grid)).reshape(len(driving), 3, -1)

    def _along_modes(self, gossip: Gossip) -> Array:
        """Return the effects of pulls whose place on the network is known."""
        rates, modes = exact.modes(gossip)
        mixes, shares = modes.T @ self._mixes, _shares(rates, _RATES)

        def effects(local: Local, responses: Array) -> Array:
            binned = self._binned(local, (mixes @ local.pulls) ** 2)
            return np.einsum("meh,mh->e", binned, shares @ responses[1])

        return self._each(effects)


def _shares(values: Array, grid: Array) -> Sparse:
    """Return the weights that interpolate linearly from a grid to some values."""
    place = np.interp(values, grid, np.arange(len(grid)))
    below = place.astype(int).clip(max=len(grid) - 2)
    weights, columns = np.c_[1 + below - place, place - below], np.c_[below, below + 1]
    starts = 2 * np.arange(len(values) + 1)
    return sparse.csr_array((weights.ravel(), columns.ravel(), starts), (len(values), len(grid)))


def _self_consistent(losses: Array, effects: Array) -> Prediction:
    """Find the least output variance that causes no more than itself. Effects are linear in it."""
    values = np.column_stack([losses, effects.sum(axis=1), effects[:, 1, 2]])
    found = values if len(values) == 1 else _between_levels() @ values
    settled = np.append(found[:-1, 3] <= _VARIANCES[: len(found) - 1], True).argmax()
    _, excess, consensus, variance, by_pulls = found[settled].clip(0).tolist()
    loss = float(found[settled, 0])
    return Prediction(
        Metrics(loss, loss + excess, consensus, math.nan), variance**0.5, by_pulls**0.5
    )


@cache
def _between_levels() -> Array:
    from scipy.interpolate import make_interp_spline

    return make_interp_spline(LEVELS**2, np.eye(len(LEVELS)), 1)(_VARIANCES)
