"""One run, from its settings to its curve."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.dsgd import DSGD
from eigengossip.gossip.core import Gossip
from eigengossip.problems.linear import LinearProblem, LinearTask
from eigengossip.problems.metrics import Curve, Metrics
from eigengossip.problems.task import ArrayTask, Problem, Task
from eigengossip.simulation.engine import BringsEngine, Engine, Recipe
from eigengossip.simulation.results import Run
from eigengossip.simulation.stepwise import StepwiseEngine

_STRETCH_SECONDS = 0.05  # of training between two chances to stop
_THREADED_NUMBERS = 2**18  # In a smaller round, threads spend their time waiting for each other.


@dataclass(frozen=True)
class Job:
    """Everything that decides a run's numbers."""

    gossip: Gossip
    problem: Problem
    algorithm: Algorithm
    step_size: float
    seed: int
    batch_size: int
    dtype: np.dtype[Any]
    checkpoints: list[int]

    def memory(self) -> int:
        """Return about how many bytes the run holds at its peak, beside the shared data."""
        parameters, minibatches = self.problem.footprint(self.gossip.n, self.batch_size)
        copies = 2 if isinstance(self.problem, LinearProblem) else 6
        return self.dtype.itemsize * (copies * parameters + 2 * minibatches)

    def warm_up(self, threads: int) -> None:
        """Compile the kernels and lay out the data, so that no run is timed doing that."""
        engine = self._engine(self._task(), threads)
        with np.errstate(all="ignore"):
            engine.advance(1)
            engine.evaluate()

    def run(self, threads: int, report: Callable[[int], None]) -> Run:
        """Train. ``report`` hears of the rounds that are done, and may raise to stop the run."""
        task = self._task()
        engine, ceiling = self._engine(task, threads), task.loss_ceiling()
        points: dict[int, Metrics] = {}
        status, done, stretch, training, evaluation = "ok", 0, 1, 0.0, 0.0
        with np.errstate(all="ignore"):  # Overflow is divergence, which is a result.
            for checkpoint in self.checkpoints:
                while rounds := min(stretch, checkpoint - done):
                    start = perf_counter()
                    engine.advance(rounds)
                    training += perf_counter() - start
                    done += rounds
                    stretch = max(1, min(8 * stretch, int(_STRETCH_SECONDS * done / training)))
                    report(rounds)
                start = perf_counter()
                points[done] = metrics = engine.evaluate()
                evaluation += perf_counter() - start
                if not (metrics.node_loss <= ceiling and np.isfinite(metrics.consensus_error)):
                    status = "diverged"
                    report(self.checkpoints[-1] - done)
                    break
        labels = self.gossip.name, self.algorithm.name, self.step_size, self.seed
        return Run(*labels, status, engine.name, training, evaluation, Curve.of(points))

    def _task(self) -> Task:
        return self.problem.task(self.gossip.n, self.seed, self.batch_size, self.dtype)

    def _engine(self, task: Task, threads: int) -> Engine:
        gossip = self.gossip.reseeded(self.gossip.seed + self.seed)
        recipe = Recipe(
            gossip, self.step_size, self.checkpoints[-1], self.algorithm, seed=self.seed
        )
        if isinstance(task, BringsEngine):
            return task.engine(recipe, threads)
        if not isinstance(task, LinearTask) or type(self.algorithm).step is not DSGD.step:
            assert isinstance(task, ArrayTask)
            return StepwiseEngine(task, recipe)

        from eigengossip.simulation.fused import FusedEngine

        work = self.problem.footprint(gossip.n, self.batch_size)[0] * self.batch_size
        return FusedEngine(task, recipe, threads if work > _THREADED_NUMBERS else 1)
