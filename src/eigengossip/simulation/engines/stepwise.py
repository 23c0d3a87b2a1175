"""The plain engine: any algorithm on NumPy arrays, one round at a time."""

from functools import partial

import numpy as np

from eigengossip.algorithms.base import Round
from eigengossip.core import draws
from eigengossip.core.arrays import Array
from eigengossip.core.draws import Purpose
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import ArrayTask
from eigengossip.simulation.engines.base import Recipe

_DRAWN_AT_ONCE = 2**15  # numbers whose temporaries fit the cache
_COMPILED_NUMBERS = 2**16  # in a message, from which a compiled product is worth loading
_LARGEST_HEAP_BLOCK = 31 * 2**20


class StepwiseEngine:
    """Runs an algorithm's own definition on the stacked parameters of all nodes."""

    name = "stepwise"

    def __init__(self, task: ArrayTask, recipe: Recipe) -> None:
        self._task, self._recipe, self._round, self.sent = task, recipe, 0, 0.0
        self._x = task.start()
        self._state, self._dtype = recipe.algorithm.start(self._x), self._x.dtype
        self._converted: dict[Mixing, Mixing] = {}
        # glibc keeps free memory up to twice the largest block that it has unmapped. With less, it
        # returns a round's temporaries to the system, and faults them in again in the next.
        np.empty(min(8 * self._x.nbytes, _LARGEST_HEAP_BLOCK), np.uint8)

    def advance(self, rounds: int) -> None:
        """Run some more rounds."""
        recipe = self._recipe
        for step_size in recipe.step_sizes(self._round, self._round + rounds).tolist():
            t = self._round
            multiply, uniform = partial(self._multiply, self._mixing(t)), partial(self._uniform, t)
            now = Round(step_size, recipe.weight_decay, multiply, uniform)
            gradient = self._task.gradients(self._x, t)
            result = recipe.algorithm.step(self._x, gradient, self._state, now)
            if not isinstance(result, tuple):
                raise ValueError(
                    f"The step of {recipe.algorithm.name} must return both x and the state."
                )
            self._x, self._state = result
            self._round, self.sent = t + 1, now.sent

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._x.copy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        return self._task.evaluate(self._x)

    def state(self) -> dict[str, Array]:
        """Return the parameters and the algorithm's state."""
        return {"x": self._x} | {f"algorithm.{key}": value for key, value in self._state.items()}

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up a saved state."""
        self._x, self._round = state["x"], rounds
        self._state = {key.removeprefix("algorithm."): state[key] for key in state.keys() - {"x"}}

    def _mixing(self, t: int) -> Mixing:
        mixing = self._recipe.gossip.mixing(t)
        if mixing not in self._converted:
            if self._recipe.gossip.period is None:
                self._converted.clear()
            self._converted[mixing] = mixing.astype(self._dtype)
        return self._converted[mixing]

    def _multiply(self, mixing: Mixing, message: Array) -> Array:
        if message.size < _COMPILED_NUMBERS or (message.ndim, message.dtype) != (2, self._dtype):
            return mixing @ message

        from eigengossip.simulation.engines.product import multiply

        return multiply(mixing, message)

    def _uniform(self, t: int) -> Array:
        nodes, entries = np.ix_(*map(np.arange, self._x.shape))
        numbers, size = np.empty_like(self._x), max(1, _DRAWN_AT_ONCE // entries.size)
        for first in range(0, len(nodes), size):
            rows = slice(first, first + size)
            numbers[rows] = draws.uniform(
                self._recipe.seed, Purpose.ALGORITHM, t, nodes[rows], entries
            )
        # In float32, the largest draws round up to 1.
        return np.minimum(numbers, 1 - np.finfo(self._dtype).epsneg, out=numbers)
