"""Forecasts for a linear model on any partition, by linearising about a centralised run.

In the eigenvectors of W and of the mean Hessian, each mode of the nodes' disagreement is driven by
gradient noise and by the pull of the nodes' own data. Its response is tabulated once over rates and
curvatures, so a topology costs little more than its eigenvalues.
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.interpolate import make_interp_spline

from eigengossip.algorithms.composed import Composed
from eigengossip.core.arrays import Array, Sparse
from eigengossip.core.limits import require_memory
from eigengossip.gossip.core import Gossip
from eigengossip.problems import optimum
from eigengossip.problems.linear import LinearProblem
from eigengossip.problems.metrics import Metrics
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory import central, exact
from eigengossip.theory.central import CURVATURES, LEVELS, SNAPSHOTS, Local
from eigengossip.theory.propagation import Propagator
from eigengossip.theory.response import Response

_RATES = np.concatenate([[0], np.geomspace(1e-6, 0.24, 80), np.linspace(0.25, 2, 71)])
_WINDOW = 0.06  # of a stop's round, on either side of which the run is measured
_SETTLING = 1000  # rounds from the optimum, which stand for the steady state
_HUGE = 1e100
_FINE = np.linspace(0, 4 * LEVELS[-1] ** 2, 3201)  # variances of the outputs


class Outlook(NamedTuple):
    """The metrics at some round, and how far all causes and the pulls alone shift an output."""

    metrics: Metrics
    shift: float
    shift_by_pulls: float


class Path:
    """A centralised run up to some stops, or in the steady state if the one stop is infinite."""

    def __init__(
        self,
        problem: LinearProblem,
        parts: Composed,
        response: Response,
        gossip: Gossip,
        step_size: float,
        batch_size: int,
        stops: list[float],
    ) -> None:
        n, traffic = gossip.n, parts.traffic(gossip)
        task = problem.task(n, 0, batch_size, np.dtype(np.float32))
        surveyor = central.Surveyor(task)
        self._n, self._groups, self._batch_size = n, surveyor.groups, batch_size
        self._grid = surveyor.bound * CURVATURES
        size = (
            8
            * len(stops)
            * len(LEVELS)
            * math.prod(problem.shape)
            * (len(self._groups.weights) + 16)
        )
        require_memory(size, f"A forecast on {n:,} nodes", "use fewer, or simulate")
        start, times = _course(problem, stops, traffic.gap)
        models = central.run(task, parts, traffic, step_size, start, times)
        self._locals = list(map(surveyor.levels, models))

        # The gradients' history is taken to have the shape of their present, and its own size.
        sizes = (
            np.array([[it.sum() for it in self._driving(row[0])] for row in self._locals]) + 1e-300
        )
        halves = [(a + b) // 2 for a, b in pairwise(stops)]
        times, each = np.sort(np.array([*stops, *halves], object)), np.repeat(sizes, 2, axis=0)[:-1]
        follow = Propagator(response, _RATES, self._grid).follow
        variances, means = (it[::2] for it in follow(times, each[:, 0], np.sqrt(each[:, 1])))
        with np.errstate(over="ignore", invalid="ignore"):
            found = np.stack([variances, means**2], 1) / sizes[..., None, None]
        self._responses = np.nan_to_num(found, nan=_HUGE).clip(0, _HUGE)
        self._table = self._each(self._by_rate)

    def on(self, gossip: Gossip, spectrum: Iterable[Spectrum]) -> list[Outlook]:
        """Return what to expect at each stop."""
        counts = sum((it @ _shares(rates, _RATES) for rates, it in spectrum), np.zeros(len(_RATES)))
        found = self._table @ counts / self._n
        if self._aligned:
            found[:, :, 1] += self._along_modes(gossip) / self._n
        losses = np.array([[it.loss for it in row] for row in self._locals])
        return list(map(_balanced, losses, found))

    @property
    def _aligned(self) -> bool:
        """Whether the same node holds the same groups in every seed."""
        return len(self._groups.mixes) == 1 and bool(self._groups.mixes.any())

    def _each(self, measure: Callable[[Local, Array], Array]) -> Array:
        """Apply a function of the measurements and the responses, for each stop and level."""
        pairs = zip(self._locals, self._responses, strict=True)
        return np.array([[measure(it, responses) for it in row] for row, responses in pairs])

    def _by_rate(self, local: Local, responses: Array) -> Array:
        """Return each effect of the noise and of unaligned pulls, on a mode of each rate."""
        driving = np.array(self._driving(local, aligned=self._aligned))
        return self._binned(local, driving) @ responses.mT

    def _driving(self, local: Local, *, aligned: bool = False) -> tuple[Array, Array]:
        """Return a mode's expected noise and squared pull along each axis."""
        groups, n = self._groups, self._n
        spread = np.einsum("sng,snh->gh", groups.mixes, groups.mixes) / (len(groups.mixes) * n)
        skew = np.vecdot(local.pulls, spread @ local.pulls, axis=0)
        chance = groups.chance * (local.second - groups.weights @ local.pulls**2).clip(0)
        noise = (local.second - skew - chance).clip(0) / self._batch_size
        return noise, (chance + (0 if aligned else skew)) * n / max(1, n - 1)

    def _binned(self, local: Local, driving: Array) -> Array:
        """Return each effect of each row of ``driving``, summed by curvature."""
        weighted = (driving[:, None] * local.effects).reshape(-1, driving.shape[-1])
        return (weighted @ _shares(local.curvatures, self._grid)).reshape(len(driving), 3, -1)

    def _along_modes(self, gossip: Gossip) -> Array:
        """Return the effects of pulls whose place on the network is known."""
        rates, modes = exact.modes(gossip)
        mixes, shares = modes.T @ self._groups.mixes[0], _shares(rates, _RATES)

        def effects(local: Local, responses: Array) -> Array:
            binned = self._binned(local, (mixes @ local.pulls) ** 2)
            return np.einsum("meh,mh->e", binned, shares @ responses[1])

        return self._each(effects)


def _course(problem: LinearProblem, stops: list[float], gap: int) -> tuple[Array, Array]:
    """Return where the run starts, and the rounds of its snapshots, which fall as the stops do."""
    start, ends, window = np.zeros(problem.shape), np.array(stops, float), _WINDOW
    if stops == [math.inf]:
        best = optimum.optimum(problem)
        assert isinstance(best, optimum.Optimum)
        start, ends, window = best.model, np.array([gap * max(8, _SETTLING // gap)]), 0.5
    offsets = np.outer(ends, np.linspace(-window, window, SNAPSHOTS))
    return start, (ends[:, None] + gap * np.round(offsets / gap)).astype(int).clip(1)


def _shares(values: Array, grid: Array) -> Sparse:
    """Return the weights that interpolate linearly from a grid to some values."""
    place = np.interp(values, grid, np.arange(len(grid)))
    below = place.astype(int).clip(max=len(grid) - 2)
    weights, columns = np.c_[1 + below - place, place - below], np.c_[below, below + 1]
    starts = 2 * np.arange(len(values) + 1)
    return sparse.csr_array((weights.ravel(), columns.ravel(), starts), (len(values), len(grid)))


def _balanced(losses: Array, effects: Array) -> Outlook:
    """Find the least blur that causes no more than itself. Effects are linear in its variance."""
    values = np.column_stack([losses, effects.sum(axis=1), effects[:, 1, 2]])
    found = _BETWEEN_LEVELS @ values
    settled = np.append(found[:-1, 3] <= _FINE[:-1], True).argmax()
    loss, excess, consensus, variance, by_pulls = found[settled].clip(0).tolist()
    return Outlook(Metrics(loss, loss + excess, consensus, math.nan), variance**0.5, by_pulls**0.5)


_BETWEEN_LEVELS = make_interp_spline(LEVELS**2, np.eye(len(LEVELS)), 1)(_FINE)
