"""The plain engine: any algorithm on any problem, one round at a time."""

from eigengossip.algorithms.dsgd import DSGD
from eigengossip.arrays import Array
from eigengossip.gossip.core import Gossip
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import Task


class StepwiseEngine:
    """Runs an algorithm's own definition on the stacked parameters of all nodes."""

    name = "stepwise"

    def __init__(self, task: Task, gossip: Gossip, step_size: float, algorithm: DSGD) -> None:
        self._task, self._step_size, self._algorithm = task, step_size, algorithm
        self._mix_at = task.mixer(gossip)
        self._x = task.start()
        self._round = 0

    def advance(self, rounds: int) -> None:
        """Run some more rounds."""
        for t in range(self._round, self._round + rounds):
            gradient = self._task.gradients(self._x, t)
            self._x = self._algorithm.step(self._x, gradient, self._descend, self._mix_at(t))
        self._round += rounds

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._x.copy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        return self._task.evaluate(self._x)

    def _descend(self, x: Array, direction: Array) -> Array:
        return x - self._step_size * direction
