"""What the simulation loop needs from a problem."""

from functools import lru_cache
from typing import Any, Protocol, runtime_checkable

import numpy as np

from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.partitions import sampled

#: A loss this many times its natural scale counts as diverged.
DIVERGED = 1e4


class Task(Protocol):
    """A problem partitioned among ``n`` nodes for one seed. Parameters have shape ``(n, d)``.

    It is an `ArrayTask`, or brings its own engine.
    """

    def start(self) -> Any:
        """Return the parameters before the first round, the same on every node."""

    def gradients(self, x: Any, t: int) -> Any:
        """Return each node's stochastic gradient. Its noise depends on the seed, t and the node."""

    def loss_ceiling(self) -> float:
        """Return the node loss beyond which a run has diverged."""


@runtime_checkable
class ArrayTask(Task, Protocol):
    """A task whose parameters are NumPy arrays."""

    def evaluate(self, x: Array) -> Metrics:
        """Measure the parameters."""


@runtime_checkable
class QuickEvaluation(Protocol):
    """A task that has a quicker measure than a whole evaluation."""

    def evaluate_quickly(self, state: dict[str, Array], metric: str) -> float:
        """Quickly estimate the ``node_loss`` or the nodes' ``test_accuracy`` from a state.

        Each node's own model takes its part of a fixed sample, from `split_sample`.
        """


@runtime_checkable
class Problem(Protocol):
    """A loss to minimise, for any number of nodes. It must pickle, without any caches."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed, in sentences for the user."""

    @property
    def side_by_side(self) -> bool:
        """Whether several runs should go at once in threads, rather than one after another."""

    def settings(self) -> dict[str, Any]:
        """Return what describes the problem in a stored result."""

    def identity(self) -> Any:
        """Return all that decides a run's numbers, in a form that `fingerprint` takes."""

    def step_sizes(self) -> list[float]:
        """Return a grid of step sizes that suits the problem's scale."""

    def evaluation_cost(self) -> int:
        """Return the cost of six evaluations, as a number of examples trained on in that time."""

    def footprint(self, n: int, batch_size: int) -> tuple[int, int]:
        """Return how many numbers the parameters of all nodes take, and their minibatches."""

    def task(self, n: int, seed: int, batch_size: int, dtype: np.dtype[Any]) -> Task:
        """Partition the problem among ``n`` nodes."""


def require_problem(problem: object) -> Problem:
    """Return the argument if it is a problem, and say how to make one if not."""
    if not isinstance(problem, Problem):
        raise ValueError(
            "The problem must come from logistic(data), ridge(data), quadratic() or "
            f"eigengossip.torch, not be a {type(problem).__name__}."
        )
    return problem


def split_sample(examples: int, n: int, most: int, weights: Array | None = None) -> Indices:
    """Return a fixed row of examples for each node, and about ``most`` in all.

    They come in proportion to their ``weights``, or without those each at most twice.
    """
    each = -(-min(most, 2 * examples) // n)
    if weights is not None:
        return sampled(weights, *np.ogrid[:n, :each])
    return _shuffled_rows(examples, n, each)


@lru_cache(4)
def _shuffled_rows(examples: int, n: int, each: int) -> Indices:
    return np.resize(draws.permutation(examples, 0, Purpose.EVALUATION), (n, each))
