"""The plain engine: any algorithm on NumPy arrays, one round at a time."""

from functools import partial

import numpy as np

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import prefixed, within
from eigengossip.core import draws
from eigengossip.core.arrays import Array, keep_free_memory
from eigengossip.core.draws import Purpose
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import ArrayTask
from eigengossip.simulation.engines.coded import CpuRound
from eigengossip.simulation.recipe import Recipe

_DRAWN_AT_ONCE = 2**15  # numbers whose temporaries fit the cache


class StepwiseEngine:
    """Runs an algorithm's own definition on the stacked parameters of all nodes."""

    name = "stepwise"

    def __init__(self, task: ArrayTask, recipe: Recipe) -> None:
        self._task, self._recipe, self._round = task, recipe, 0
        self._x, self._layout = task.start(), getattr(task, "layout", Layout())
        self._state, self._dtype = recipe.parts.start(self._x), self._x.dtype
        self._converted: dict[Mixing, Mixing] = {}
        keep_free_memory(8 * self._x.nbytes)

    def advance(self, rounds: int) -> float:
        """Run some more rounds."""
        recipe, sent = self._recipe, 0.0
        for step_size in recipe.step_sizes(self._round, self._round + rounds).tolist():
            t = self._round
            sent += self._step(step_size, recipe.traffic.mixing(t)) * recipe.counts(t)
            self._round += 1
        return sent

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._x.copy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        return self._task.evaluate(self._x)

    def state(self) -> dict[str, Array]:
        """Return the parameters and the algorithm's state."""
        return {"x": self._x} | prefixed(self._state, "algorithm.")

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up a saved state."""
        self._x, self._state, self._round = state["x"], within(state, "algorithm."), rounds

    def _step(self, step_size: float, mixing: Mixing) -> float:
        """Take the next round, and return the bytes that it sends to a neighbour."""
        gradient, now = self._task.gradients(self._x, self._round), self._now(step_size, mixing)
        self._x, self._state = self._recipe.parts.step(self._x, gradient, self._state, now)
        return now.sent

    def _now(self, step_size: float, mixing: Mixing) -> Round:
        recipe, t = self._recipe, self._round
        multiply, uniform = partial(self._multiply, mixing), partial(self._uniform, t)
        place = t, recipe.traffic, self._layout
        return CpuRound(step_size, recipe.weight_decay, multiply, uniform, 0.0, *place)

    def _multiply(self, mixing: Mixing, message: Array) -> Array:
        if mixing is self._recipe.gossip.identity:  # A user's rule may write to the result.
            return message if self._recipe.parts.preset else message.copy()
        if mixing not in self._converted:
            if len(self._converted) > (self._recipe.gossip.period or 0):
                self._converted.clear()
            self._converted[mixing] = mixing.astype(self._dtype)
        return self._converted[mixing] @ message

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
