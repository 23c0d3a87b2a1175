"""What the simulation loop needs from a problem."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from eigengossip.arrays import Array
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.metrics import Metrics


class Task(Protocol):
    """A problem dealt to ``n`` nodes for one seed. Parameters have shape ``(n, d)``."""

    def start(self) -> Array:
        """Return the parameters before the first round."""

    def gradients(self, x: Array, t: int) -> Array:
        """Return each node's stochastic gradient. Its noise depends on the seed, t and the node."""

    def mixer(self, gossip: Gossip) -> Callable[[int], Callable[[Array], Array]]:
        """Return a function that gives each round's ``mix``."""

    def evaluate(self, x: Array) -> Metrics:
        """Measure the parameters."""

    def loss_ceiling(self) -> float:
        """Return the node loss beyond which a run has diverged."""


@runtime_checkable
class Problem(Protocol):
    """A loss to minimise, for any number of nodes."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed, in sentences for the user."""

    def settings(self) -> dict[str, Any]:
        """Return what identifies the problem in a stored result."""

    def step_sizes(self) -> list[float]:
        """Return a grid of step sizes that suits the problem's scale."""

    def evaluation_cost(self) -> int:
        """Return how many examples an evaluation goes through."""

    def footprint(self, n: int, batch_size: int) -> tuple[int, int]:
        """Return how many numbers the parameters of all nodes take, and their minibatches."""

    def task(self, n: int, seed: int, batch_size: int, dtype: np.dtype[Any]) -> Task:
        """Deal the problem to ``n`` nodes."""


def require_problem(problem: object) -> Problem:
    """Return the argument if it is a problem, and say how to make one if not."""
    if not isinstance(problem, Problem):
        raise ValueError(
            f"The problem must come from logistic(data), ridge(data) or quadratic(), "
            f"not be a {type(problem).__name__}."
        )
    return problem


#: A loss this many times its natural scale counts as diverged.
DIVERGED = 1e4


def scipy_mixer(gossip: Gossip, dtype: np.dtype[Any]) -> Callable[[int], Callable[[Array], Array]]:
    """Return the mixer for parameters that are NumPy arrays."""
    converted: dict[Mixing, Mixing] = {}

    def mix_at(t: int) -> Callable[[Array], Array]:
        mixing = gossip.mixing(t)
        if mixing not in converted:
            if gossip.period is None:
                converted.clear()
            converted[mixing] = mixing.astype(dtype)
        return converted[mixing].__matmul__

    return mix_at


def grid_around(scale: float, factors: tuple[float, ...]) -> list[float]:
    """Return the multiples of a scale, each rounded to one digit."""
    return sorted({float(f"{scale * factor:.0e}") for factor in factors})
