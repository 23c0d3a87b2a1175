"""Logistic and ridge regression."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from eigengossip.algorithms.layout import Layout
from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.grids import grid_around
from eigengossip.core.limits import number
from eigengossip.problems import partitions
from eigengossip.problems.data.load import Data, load_for
from eigengossip.problems.linear.model import LinearModel
from eigengossip.problems.linear.optimum import NoMinimiser, loss_and_gradient, optimum
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.partitions import Partitions, Shares
from eigengossip.problems.task import DIVERGED, split_sample

if TYPE_CHECKING:
    from eigengossip.problems.linear.tiles import Design

_QUICK_SAMPLE = 4096  # examples
_DRAWN_AHEAD = 2**14  # examples, as a draw of few costs as much as a small round
_NODE_LOSS_PAIRS = 4096  # pairs of a node and an example


@dataclass(frozen=True, eq=False, repr=False)
class LinearProblem(LinearModel):
    """See `logistic` and `ridge`."""

    _designs: dict[np.dtype[Any], tuple["Design", "Design"]] = field(default_factory=dict)

    side_by_side = True  # The arithmetic releases the GIL.

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed about the data."""
        return self.dataset.notes

    @property
    def layout(self) -> Layout:
        """The parameters of a model, which are one matrix."""
        return Layout.of({"weight": self.shape})

    def identity(self) -> Any:
        """Return the model, the examples and the partition."""
        splits = [(x.stored, x.targets, x.scale) for x in (self.dataset.train, self.dataset.test)]
        return self.model, splits, self.l2, str(self.partition)

    def settings(self) -> dict[str, Any]:
        """Return the model, the data and the partition."""
        return {
            "model": self.model,
            "data": self.dataset.name,
            "training_examples": len(self.dataset.train),
            "classes": self.dataset.classes and len(self.dataset.classes),
            "l2": self.l2,
            "partition": str(self.partition),
        }

    def step_sizes(self) -> list[float]:
        """Return a grid scaled to the mean squared norm of an example."""
        train = self.dataset.train
        sample = train.stored[:: max(1, len(train) // 1000)]
        curvature = np.square(sample / train.scale, dtype=float).sum() / len(sample) + 1
        factors = (3, 10, 30, 100) if self.model == "logistic" else (0.03, 0.1, 0.3, 1)
        return grid_around(1 / (curvature + factors[-1] * self.l2), factors)

    def evaluation_cost(self) -> int:
        """Count the training and test examples."""
        return len(self.dataset.train) + len(self.dataset.test)

    def footprint(self, n: int, batch_size: int) -> tuple[int, int]:
        """Count the padded parameters, and a minibatch's features and outputs."""
        outputs, features = self.shape
        return n * outputs * (features + 64), n * batch_size * (features + 64 + 8 * outputs)

    def task(self, n: int, seed: int, batch_size: int, dtype: np.dtype[Any]) -> "LinearTask":
        """Partition the training examples among the nodes. All runs share the laid-out data."""
        from eigengossip.problems.linear.tiles import Design

        data = self.dataset
        shares = self.partition.split(data.train.targets, n, seed)
        if dtype not in self._designs:
            self._designs[dtype] = Design(data.train, dtype), Design(data.test, dtype)
        return LinearTask(self, *self._designs[dtype], shares, seed, batch_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearProblem, (self.model, self.dataset, self.l2, self.partition)

    def __repr__(self) -> str:
        return f"{self.model}({self.dataset.name!r}, l2={self.l2:g}, partition='{self.partition}')"


@dataclass(frozen=True, eq=False)
class LinearTask:
    """A `LinearProblem` on given nodes."""

    problem: LinearProblem
    train: "Design"
    test: "Design"
    shares: Shares
    seed: int
    batch_size: int
    _drawn: dict[int, Indices] = field(default_factory=dict, init=False, repr=False)

    @property
    def n(self) -> int:
        """The number of nodes."""
        return len(self.shares.sizes)

    @cached_property
    def layout(self) -> Layout:
        """The parameters of one node."""
        return self.problem.layout

    def start(self) -> Array:
        """Start at zero."""
        return np.zeros((self.n, math.prod(self.problem.shape)), self.train.dtype)

    def minibatches(self, start: int, stop: int) -> Indices:
        """Return the examples of these rounds, in the shape ``(rounds, nodes, batch_size)``."""
        return self.shares.minibatches(self.seed, np.arange(start, stop), self.batch_size)

    def gradients(self, x: Array, t: int) -> Array:
        """Return each node's gradient on its minibatch."""
        if t not in self._drawn:
            stop = t + max(1, _DRAWN_AHEAD // (self.n * self.batch_size))
            self._drawn.clear()
            self._drawn.update(enumerate(self.minibatches(t, stop), t))
        problem, examples = self.problem, self._drawn[t]
        features = self.train.rows(examples)
        outputs = features @ x.reshape(self.n, *problem.shape).mT
        residuals = problem.predictions(outputs) - problem.targets(examples, x.dtype)
        shares = residuals.mT / self.batch_size
        if self.shares.scales is not None:
            shares *= self.shares.scales[:, None, None]
        # A stack of matrix products of inner size 1 is four times slower than broadcasting.
        products = shares * features if self.batch_size == 1 else shares @ features
        gradients = products.reshape(x.shape)
        return gradients + problem.l2 * x if problem.l2 else gradients

    def evaluate(self, x: Array) -> Metrics:
        """Measure the parameters."""
        return self.evaluate_tiles(self.train.tiled(x))

    def evaluate_tiles(self, tiles: Array) -> Metrics:
        """Measure parameters in the layout of `Design.tiled`.

        Everything is exact but the node loss. Its excess over the train loss is the mean over nodes
        of the Bregman divergence from the mean model, since the linear terms cancel. A small sample
        estimates that without bias, far more closely than the losses themselves, and never below 0.
        """
        problem = self.problem
        model, consensus_error, shifts = self._spread(tiles)
        outputs = self.train.outputs(model)
        centre = outputs.take(self._sample, axis=1).astype(float)
        moved = centre + np.moveaxis(shifts, -1, 0)
        excess = problem.potential(moved, 0) - problem.potential(centre, 0)
        excess -= (problem.predictions(centre, 0) * (moved - centre)).sum(axis=0)

        train_loss = self.loss(model, outputs)
        node_loss = train_loss + max(float(excess.mean()), 0.0) + problem.l2 / 2 * consensus_error
        if not problem.dataset.has_test:
            return Metrics(train_loss, node_loss, consensus_error, math.nan)
        outputs, targets = self.test.outputs(model), problem.dataset.test.targets
        accuracy = math.nan
        if problem.dataset.classes:
            accuracy = float(np.mean(outputs.argmax(axis=0) == targets))
        test_loss = float(problem.losses(outputs, targets).mean(dtype=float))
        return Metrics(train_loss, node_loss, consensus_error, accuracy, test_loss)

    def loss(self, model: Array, outputs: Array | None = None) -> float:
        """Return the train loss of one model, whose outputs may be known."""
        problem = self.problem
        outputs = self.train.outputs(model) if outputs is None else outputs
        losses = problem.losses(outputs, problem.dataset.train.targets).astype(float)
        penalty = problem.l2 / 2 * np.square(model, dtype=float).sum()
        return float(np.average(losses, weights=problem.weights) + penalty)

    def evaluate_quickly(self, state: dict[str, Array], metric: str) -> float:
        """Score each node on its part of the sample."""
        problem, data, x = self.problem, self.problem.dataset, state["x"]
        design, weights = (
            (self.train, problem.weights) if metric == "node_loss" else (self.test, None)
        )
        examples = split_sample(len(design.table), self.n, _QUICK_SAMPLE, weights)
        outputs = x.reshape(self.n, *problem.shape) @ design.rows(examples).mT
        if metric == "test_accuracy":
            return float(np.mean(outputs.argmax(1) == data.test.targets[examples]))
        losses = problem.losses(outputs.swapaxes(0, 1), data.train.targets[examples])
        return float(losses.mean()) + problem.l2 / 2 * float(np.vdot(x, x)) / self.n

    def gradient_norm(self, state: dict[str, Array]) -> float:
        """Return the norm of the train loss's gradient at the mean model."""
        model = state["x"].mean(axis=0, dtype=float).reshape(self.problem.shape)
        return float(np.linalg.norm(loss_and_gradient(self.problem, model)[1]))

    def node_accuracy(self, state: dict[str, Array]) -> float:
        """Return the mean over nodes of their own model's accuracy on the test set."""
        data, models = self.problem.dataset, state["x"].reshape(-1, self.test.features)
        if not (data.classes and data.has_test):
            raise ValueError("it needs classes and a test set")
        hits = 0
        for block in self.test.blocks():
            outputs = self.test.rows(block) @ models.T
            guesses = outputs.reshape(len(outputs), -1, len(data.classes)).argmax(axis=2)
            hits += int((guesses == data.test.targets[block, None]).sum())
        return hits / len(data.test) / len(state["x"])

    def distance_to_optimum(self, state: dict[str, Array]) -> float:
        """Return the distance of the mean model from the minimiser of least norm."""
        if isinstance(best := optimum(self.problem), NoMinimiser):
            raise ValueError(f"the loss has no minimiser without l2, as {best.reason}")
        return float(np.linalg.norm(state["x"].mean(axis=0, dtype=float) - best.model.ravel()))

    def loss_ceiling(self) -> float:
        """Scale the ceiling to the loss at the start."""
        data = self.problem.dataset
        scale = 1.0 if data.classes else np.square(data.train.targets).sum(axis=1).mean()
        return DIVERGED * float(scale)

    @cached_property
    def _sample(self) -> Indices:
        """The examples on which each node is measured, the same for every seed and round."""
        count, each = len(self.train.table), max(2, _NODE_LOSS_PAIRS // self.n)
        if self.problem.weights is not None:
            return partitions.sampled(self.problem.weights, *np.ogrid[: self.n, :each])
        if each >= count:
            return np.tile(np.arange(count), (self.n, 1))
        return draws.integers(count, 0, Purpose.EVALUATION, *np.ogrid[: self.n, :each])

    def _spread(self, tiles: Array) -> tuple[Array, float, Array]:
        """Return the mean model, the consensus error, and each node's outputs less the mean's."""
        from eigengossip.problems.linear.tiles import spread

        train, means = self.train, np.empty_like(tiles[:, :1])
        shifts = np.zeros((*self._sample.shape, self.problem.shape[0]), train.dtype)
        squares = spread(tiles, train.table, self._sample, means, shifts)
        model = train.untiled(means).reshape(self.problem.shape)
        return model, squares / self.n, shifts * train.unit


def logistic(
    data: Data = "digits", *, l2: float = 0.0, partition: Partitions = "shared"
) -> LinearProblem:
    """Return softmax regression with an intercept: cross-entropy plus ``l2/2 ||x||^2``.

    Parameters
    ----------
    data
        A `Dataset`, or anything that `load_data` accepts.
    partition
        ``shared`` (every node sees all the data, as in the paper), ``iid``, ``sorted`` (by label,
        in the order of the nodes), ``shards:2`` (so many runs of examples sorted by label for each
        node) or ``dirichlet:0.1`` (each node's mix of labels is drawn with this concentration).
        Each seed splits the data afresh. Or an array of indices for each node, or a `partition`.

    Examples
    --------
    >>> logistic("digits", partition="dirichlet:0.5")
    logistic('digits', l2=0, partition='dirichlet:0.5')
    """
    split, l2 = partitions.partition(partition), number("l2", l2)
    dataset = load_for(split, data, "classes")
    if dataset.classes is None:
        raise ValueError(f"The targets of {dataset.name} are real values; use ridge regression.")
    return LinearProblem("logistic", dataset, l2, split)


def ridge(
    data: Data = "digits", *, l2: float = 0.0, partition: Partitions = "shared"
) -> LinearProblem:
    """Return least squares with an intercept: half the squared error plus ``l2/2 ||x||^2``.

    Class labels become one-hot targets. The arguments are those of `logistic`.
    """
    split, l2 = partitions.partition(partition), number("l2", l2)
    return LinearProblem("ridge", load_for(split, data), l2, split)
