"""One centralised run of a linear model, and its curvature and gradients along the curve.

Nodes take their gradients away from the mean model, which smooths the loss and raises the noise.
How far away depends on the topology. So the run is made at a few levels at once, each of which adds
Gaussian noise to every output. A forecast picks the level that its own spread causes.
"""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from scipy import linalg

from eigengossip.algorithms.round import Round
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import require_memory
from eigengossip.problems.linear import optimum
from eigengossip.problems.linear.problem import LinearProblem, LinearTask
from eigengossip.theory.forecasting.groups import Groups
from eigengossip.theory.forecasting.job import Job
from eigengossip.theory.forecasting.linearised import LEVELS, Local, Survey
from eigengossip.theory.response import as_analysed

_SNAPSHOTS = 8
_WINDOW = 0.06  # of a stop's round, on either side of which the run is measured
_SETTLING = 1000  # rounds from the optimum, which stand for the steady state
_COUPLED = 160  # parameters of the leading axes, whose Hessian is decomposed
_DRAWN_AHEAD = 2**12


def survey(problem: LinearProblem, job: Job, stops: list[float]) -> Survey:
    """Measure a run round each stop, or near the optimum if the one stop is infinite."""
    n, gap = job.gossip.n, job.gap
    if problem.partition.given:
        size = 8 * len(stops) * len(LEVELS) * math.prod(problem.shape) * n
        require_memory(size, f"A forecast on {n:,} given shares", "use fewer, or simulate")
    start, ends, window = np.zeros(problem.shape), np.array(stops, float), _WINDOW
    if stops == [math.inf]:
        best = optimum.optimum(problem)
        assert isinstance(best, optimum.Optimum)
        start, ends, window = best.model, np.array([gap * max(8, _SETTLING // gap)]), 0.5
    # The snapshots fall between two exchanges as their stop does.
    offsets = gap * np.round(np.outer(ends, np.linspace(-window, window, _SNAPSHOTS)) / gap)
    task = problem.task(n, 0, job.batch_size, np.dtype(np.float32))
    models = _run(task, job, start, (ends[:, None] + offsets).astype(int).clip(1))
    surveyor = _Surveyor(task)
    return Survey(list(map(surveyor.levels, models)), surveyor.groups.placed)


def _output_unit(problem: LinearProblem) -> float:
    """Return a shift of the outputs that matters: one logit, or the spread of the targets."""
    if problem.model == "logistic":
        return 1.0
    return float(np.sqrt(problem.targets(slice(None), np.dtype(float)).var(axis=0).mean())) or 1.0


def _run(task: LinearTask, job: Job, start: Array, times: Indices) -> Array:
    """Follow the mean of all nodes' gradients, and return each level's model at some rounds."""
    parts, step_size = as_analysed(job.parts), job.step_size
    traffic = parts.traffic(job.gossip)
    problem, generator, found = task.problem, np.random.default_rng(0), {}
    x, shifts = np.tile(start.ravel(), (len(LEVELS), 1)).astype(np.float32), _shifts(problem)
    state, wanted, scales = parts.start(x), set(times.ravel().tolist()), task.shares.scales
    shares = np.ones(1) if scales is None else np.repeat(scales, task.batch_size)
    shares = (shares / (task.n * task.batch_size)).astype(np.float32)
    for t, (features, targets) in enumerate(_minibatches(task, max(wanted))):
        jitter = generator.standard_normal(targets.shape, np.float32)
        outputs = (x.reshape(-1, features.shape[1]) @ features.T).reshape(len(x), *targets.shape)
        residuals = shares * (problem.predictions(outputs + shifts * jitter, 1) - targets)
        gradient = (residuals.reshape(-1, len(features)) @ features).reshape(x.shape)
        now = Round(step_size, 0.0, np.copy, x.copy, 0.0, t, traffic)
        x, state = parts.step(x, gradient + problem.l2 * x, state, now)
        if t + 1 in wanted:
            found[t + 1] = x
    models = np.array([found[t] for t in times.ravel().tolist()])
    return models.reshape(*times.shape, len(LEVELS), *problem.shape)


def _shifts(problem: LinearProblem) -> Array:
    return (_output_unit(problem) * LEVELS[:, None, None]).astype(np.float32)


def _minibatches(task: LinearTask, rounds: int) -> Iterator[tuple[Array, Array]]:
    ahead = max(1, _DRAWN_AHEAD // (task.n * task.batch_size))
    for start in range(0, rounds, ahead):
        examples = task.minibatches(start, min(rounds, start + ahead)).reshape(
            -1, task.n * task.batch_size
        )
        targets = task.problem.targets(examples, np.dtype(np.float32))
        yield from zip(task.train.rows(examples), targets.mT.copy(), strict=True)


class _Surveyor:
    """Measures a problem on a sample, in the principal axes of its features."""

    def __init__(self, task: LinearTask) -> None:
        self._task, problem = task, task.problem
        self.groups = groups = Groups.of(problem, task.n)
        variances, basis = optimum.axes(problem)
        self._variances, self._basis = variances[::-1], basis[:, ::-1].astype(np.float32)
        self._features = task.train.rows(groups.examples) @ self._basis
        self._targets = problem.targets(groups.examples, np.dtype(np.float32)).T.copy()
        self._weights = (groups.weights @ groups.means).astype(np.float32)
        generator = np.random.default_rng(1)
        self._jitter = generator.standard_normal(self._targets.shape, np.float32)
        turns = np.empty(len(groups.examples), int)  # The repeats of an example take turns.
        turns[groups.examples.argsort(kind="stable")] = np.arange(len(turns)) % _SNAPSHOTS
        self._turns = [np.flatnonzero(turns == k) for k in range(_SNAPSHOTS)]
        self._lead = min(len(variances), max(1, _COUPLED // problem.shape[0]))
        self._squares = np.square(self._features[:, self._lead :])
        self._unit = _output_unit(problem)
        # A shift that least squares feels alike on all examples is no noise, and is left out.
        self._output_variances = self._variances * (
            1 - (problem.model == "ridge") * self._variances / variances.sum()
        )

    def levels(self, models: Array) -> list[Local]:
        """Measure each level, given its snapshots in the shape ``(snapshots, levels, ...)``."""
        problem, models = self._task.problem, models.swapaxes(0, 1)
        outputs = np.empty((len(LEVELS), *self._targets.shape), np.float32)
        for k, rows in enumerate(self._turns):
            outputs[..., rows] = models[:, k] @ self._basis @ self._features[rows].T
        losses = [fmean(map(self._task.loss, level[::3])) for level in models]
        return list(map(self._local, outputs, _shifts(problem) * self._jitter, losses))

    def _local(self, outputs: Array, shifts: Array, loss: float) -> Local:
        problem, weights, lead = self._task.problem, self._weights, self._lead
        predicted = problem.predictions(outputs + shifts, 0)
        residuals, head, count = predicted - self._targets, self._features[:, :lead], len(outputs)

        def moment(rows: Array) -> Array:
            products = ((np.sqrt(weights) * rows)[:, None] * head.T).reshape(count * lead, -1)
            return products @ products.T

        if problem.model == "ridge":
            slopes, bregman, freedom = np.ones_like(outputs), 1.0, count
            hessian = np.kron(np.eye(count), (weights * head.T) @ head)
        else:
            slopes, freedom = predicted * (1 - predicted), count - 1
            blocks = ((weights * row * head.T) @ head for row in predicted)
            hessian = linalg.block_diag(*blocks) - moment(predicted)
            # The loss grows as the curvature half curve would have it, and not as that at the end.
            between = problem.predictions(outputs + shifts / np.sqrt(2, dtype=np.float32), 0)
            bregman = float((between * (1 - between) @ weights).sum() / (slopes @ weights).sum())
        values, vectors = np.linalg.eigh(hessian)

        def joined(leading: Array, rest: Array) -> Array:
            return np.concatenate([leading, rest.reshape(*leading.shape[:-1], -1)], axis=-1)

        means = np.stack([self.groups.means.multiply(row) @ self._features for row in residuals], 1)
        pulls = joined(means[..., :lead].reshape(len(means), -1) @ vectors, means[..., lead:])
        second = np.vecdot(vectors.T, vectors.T @ moment(residuals))
        second = joined(second, weights * residuals**2 @ self._squares)
        curvatures = joined(values.clip(0), weights * slopes @ self._squares)
        spreads = np.tile(self._output_variances, (count, 1))
        spreads = joined(spreads[:, :lead].ravel() @ vectors**2, spreads[:, lead:])
        excess, unit = (bregman * curvatures + problem.l2) / 2, self._unit
        effects = np.array([excess, np.ones_like(excess), spreads / (freedom * unit**2)])
        mean = self.groups.weights @ pulls
        noise, chance, non_iid = self.groups.driving(second - mean**2, pulls - mean)
        n, placed = self._task.n, self.groups.placed is not None
        driving = np.array(
            [noise / self._task.batch_size, chance + (0 if placed else non_iid), non_iid * placed]
        )
        driving[1:] *= n / max(1, n - 1)
        return Local(
            loss, curvatures + problem.l2, driving, effects, pulls - mean if placed else None
        )
