"""One centralised run of a linear model, and its curvature and gradients along the way.

Nodes take their gradients away from the mean model, which blurs the loss and raises the noise. How
far depends on the topology. So the run is made at a few levels of blur at once, each of which
shifts every output by Gaussian noise, and a forecast finds the level that its own spread causes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.problems import optimum
from eigengossip.problems.linear import LinearProblem, LinearTask

#: The standard deviations of the shifts, in logits or in `output_unit`.
LEVELS = np.array([0.05, 0.5, 1.0, 2.0])
#: The curvatures that responses are tabulated for, as shares of a bound on all of them.
CURVATURES = np.append(0, np.geomspace(1e-5, 1, 63))
SNAPSHOTS = 8  # round each stop
_ROWS = 6000  # pairs of an example and a snapshot that are measured
_COUPLED = 160  # parameters of the leading axes, whose Hessian is decomposed
_QUANTILES = 32  # which stand in for classes
_DEALS = 64
_DRAWN_AHEAD = 2**12


class Groups(NamedTuple):
    """A sample of the examples, in groups that the partition treats alike: classes, or nodes.

    Attributes
    ----------
    mixes
        Each node's share of each group, less the mean share, for each of some seeds. There is one
        if the seed does not matter.
    chance
        The share of the variance within groups that shows in a node's mean gradient.
    """

    examples: Indices
    means: Sparse
    weights: Array
    mixes: Array
    chance: float

    @classmethod
    def of(cls, problem: LinearProblem, n: int) -> "Groups":
        """Group the examples, and see how seeds deal the groups."""
        partition, targets = problem.partition, problem.dataset.train.targets
        count, first = len(targets), partition.deal(targets, n, 0)
        chance, mixes = 0.0, (np.eye(n) - 1 / n)[None] if partition.given else np.zeros((1, n, 1))
        examples = np.resize(np.random.default_rng(0).permutation(count), _ROWS)
        examples = examples[: _ROWS // count * count or _ROWS]
        labels = np.zeros(len(examples), int)
        if partition.given:
            times = max(1, _ROWS // len(first.order))
            examples, labels = (
                np.repeat(first.order, times),
                np.repeat(range(n), times * first.sizes),
            )
        elif partition.kind != "shared":
            chance = (n - 1) / count
        if partition.kind in ("sorted", "shards", "dirichlet"):
            ranks = targets.reshape(count, -1)[:, 0].argsort().argsort()
            every = targets if targets.ndim == 1 else ranks * _QUANTILES // count
            seeds = range(1 if partition.kind == "sorted" else 1 + _DEALS * 16 // max(n, 16))
            deals = (partition.deal(targets, n, seed) for seed in seeds)
            held = np.array([_counts(every[it.order], it.sizes, every.max() + 1) for it in deals])
            labels, mixes = every[examples], held - held.mean(axis=1, keepdims=True)
        sizes = np.bincount(labels, minlength=mixes.shape[2])
        scales = (first.scales if partition.given and first.scales is not None else 1) / sizes.clip(
            1
        )
        means = sparse.csr_array(
            (scales[labels], (labels, np.arange(len(labels)))), (len(sizes), len(labels))
        )
        weights = np.full(len(sizes), 1 / n) if partition.given else sizes / len(labels)
        return cls(examples, means, weights, mixes, chance)


def _counts(labels: Indices, sizes: Indices, groups: int) -> Array:
    cells = np.repeat(np.arange(len(sizes)), sizes) * groups + labels
    return np.bincount(cells, minlength=len(sizes) * groups).reshape(-1, groups) / sizes[:, None]


class Local(NamedTuple):
    """A problem near one point, along the eigenvectors of its Hessian there.

    Attributes
    ----------
    second, pulls
        The mean square of an example's gradient, and the mean gradient of each group, both about
        the mean of all.
    effects
        What a unit of the nodes' variance adds to the node loss, to the consensus error, and to the
        variance of an output in `output_unit`.
    """

    loss: float
    curvatures: Array
    second: Array
    pulls: Array
    effects: Array


def output_unit(problem: LinearProblem) -> float:
    """Return a shift of the outputs that matters: one logit, or the spread of the targets."""
    if problem.model == "logistic":
        return 1.0
    return float(np.sqrt(problem.targets(slice(None), np.dtype(float)).var(axis=0).mean())) or 1.0


def run(
    task: LinearTask,
    parts: Composed,
    traffic: Traffic,
    step_size: float,
    start: Array,
    times: Indices,
) -> Array:
    """Follow the mean of all nodes' gradients, and return each level's model at some rounds."""
    problem, generator, found = task.problem, np.random.default_rng(0), {}
    x, shifts = np.tile(start.ravel(), (len(LEVELS), 1)).astype(np.float32), _shifts(problem)
    state, wanted, scales = parts.start(x), set(times.ravel().tolist()), task.shares.scales
    shares = np.ones(1) if scales is None else np.repeat(scales, task.batch_size)
    shares = (shares / (task.n * task.batch_size)).astype(np.float32)
    for t, (features, targets) in enumerate(_minibatches(task, max(wanted))):
        blur = generator.standard_normal(targets.shape, np.float32)
        outputs = (x.reshape(-1, features.shape[1]) @ features.T).reshape(len(x), *targets.shape)
        residuals = shares * (problem.predictions(outputs + shifts * blur, 1) - targets)
        gradient = (residuals.reshape(-1, len(features)) @ features).reshape(x.shape)
        now = Round(step_size, 0.0, np.copy, np.ones, 0.0, t, traffic)
        x, state = parts.step(x, gradient + problem.l2 * x, state, now)
        if t + 1 in wanted:
            found[t + 1] = x
    models = np.array([found[t] for t in times.ravel().tolist()])
    return models.reshape(*times.shape, len(LEVELS), *problem.shape)


def _shifts(problem: LinearProblem) -> Array:
    return (output_unit(problem) * LEVELS[:, None, None]).astype(np.float32)


def _minibatches(task: LinearTask, rounds: int) -> Iterator[tuple[Array, Array]]:
    ahead = max(1, _DRAWN_AHEAD // (task.n * task.batch_size))
    for start in range(0, rounds, ahead):
        examples = task.minibatches(start, min(rounds, start + ahead)).reshape(
            -1, task.n * task.batch_size
        )
        targets = task.problem.targets(examples, np.dtype(np.float32))
        yield from zip(task.train.rows(examples), targets.mT.copy(), strict=True)


class Surveyor:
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
        self._blur = generator.standard_normal(self._targets.shape, np.float32)
        turns = np.empty(len(groups.examples), int)  # The repeats of an example take turns.
        turns[groups.examples.argsort(kind="stable")] = np.arange(len(turns)) % SNAPSHOTS
        self._turns = [np.flatnonzero(turns == k) for k in range(SNAPSHOTS)]
        self._lead = min(len(variances), max(1, _COUPLED // problem.shape[0]))
        self._squares = np.square(self._features[:, self._lead :])
        self._unit = output_unit(problem)
        self.bound = variances[-1] * (1 if problem.model == "ridge" else 0.5) + problem.l2

    def levels(self, models: Array) -> list[Local]:
        """Measure each level, given its snapshots in the shape ``(snapshots, levels, ...)``."""
        problem, models = self._task.problem, models.swapaxes(0, 1)
        outputs = np.empty((len(LEVELS), *self._targets.shape), np.float32)
        for k, rows in enumerate(self._turns):
            outputs[..., rows] = models[:, k] @ self._basis @ self._features[rows].T
        losses = [np.mean([self._task.loss(model) for model in level[::3]]) for level in models]
        return list(map(self._local, outputs, _shifts(problem) * self._blur, losses))

    def _local(self, outputs: Array, shifts: Array, loss: float) -> Local:
        problem, weights, lead = self._task.problem, self._weights, self._lead
        predicted = problem.predictions(outputs + shifts, 0)
        residuals, head, count = predicted - self._targets, self._features[:, :lead], len(outputs)

        def moment(rows: Array) -> Array:
            products = ((np.sqrt(weights) * rows)[:, None] * head.T).reshape(count * lead, -1)
            return products @ products.T

        if problem.model == "ridge":
            bends, bregman, freedom = np.ones_like(outputs), 1.0, count
            hessian = np.kron(np.eye(count), (weights * head.T) @ head)
        else:
            bends, freedom = predicted * (1 - predicted), count - 1
            blocks = ((weights * row * head.T) @ head for row in predicted)
            hessian = linalg.block_diag(*blocks) - moment(predicted)
            # The loss grows as the curvature half way would have it, and not as that at the end.
            between = problem.predictions(outputs + shifts / np.sqrt(2, dtype=np.float32), 0)
            bregman = float((between * (1 - between) @ weights).sum() / (bends @ weights).sum())
        values, vectors = np.linalg.eigh(hessian)

        def joined(leading: Array, rest: Array) -> Array:
            return np.concatenate([leading, rest.reshape(*leading.shape[:-1], -1)], axis=-1)

        means = np.stack([self.groups.means.multiply(row) @ self._features for row in residuals], 1)
        pulls = joined(means[..., :lead].reshape(len(means), -1) @ vectors, means[..., lead:])
        second = np.vecdot(vectors, moment(residuals) @ vectors, axis=0)
        second = joined(second, weights * residuals**2 @ self._squares)
        curvatures = joined(values.clip(0), weights * bends @ self._squares)
        spreads = np.tile(self._variances, (count, 1))
        spreads = joined(spreads[:, :lead].ravel() @ vectors**2, spreads[:, lead:])
        excess, unit = (bregman * curvatures + problem.l2) / 2, self._unit
        effects = np.array([excess, np.ones_like(excess), spreads / (freedom * unit**2)])
        mean = self.groups.weights @ pulls
        return Local(loss, curvatures + problem.l2, second - mean**2, pulls - mean, effects)
