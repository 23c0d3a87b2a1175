"""One run, from its settings to its curve."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.dsgd import DSGD
from eigengossip.problems.linear import LinearProblem, LinearTask
from eigengossip.problems.metrics import Curve
from eigengossip.problems.task import ArrayTask, Problem, Task
from eigengossip.simulation.engines.base import BringsEngine, Engine, Recipe
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.checkpoint import Checkpoint, Progress

_STRETCH_SECONDS = 0.05  # of training between two chances to stop
_THREADED_NUMBERS = 2**18  # In a smaller round, threads spend their time waiting for each other.
_COPIES = 12  # of the parameters, in an algorithm's state and temporaries


@dataclass(frozen=True)
class Job:
    """All that decides a run's numbers, but for the problem, which is large and is shared.

    Attributes
    ----------
    key
        The fingerprint of the job and its problem.
    evaluated_at
        The rounds after which the nodes are measured, from 0 to the last.
    """

    key: str
    recipe: Recipe
    batch_size: int
    dtype: np.dtype[Any]
    evaluated_at: list[int]

    def memory(self, problem: Problem) -> int:
        """Return the run's `peak_memory`."""
        recipe = self.recipe
        return peak_memory(problem, recipe.algorithm, recipe.gossip.n, self.batch_size, self.dtype)

    def warm_up(self, problem: Problem, threads: int) -> None:
        """Compile the kernels and lay out the data, so that no run is timed doing that."""
        task, engine = start_engine(problem, self.recipe, self.batch_size, self.dtype, threads)
        with np.errstate(all="ignore"):
            engine.advance(1)
            if isinstance(task, LinearTask):
                engine.evaluate()

    def run(
        self,
        problem: Problem,
        threads: int,
        report: Callable[[int], None],
        checkpoint: Checkpoint | None = None,
    ) -> Run:
        """Train, from the checkpoint if there is one.

        ``report`` hears of the rounds that are done, and may raise CancelledError to stop the run.
        """
        task, engine = start_engine(problem, self.recipe, self.batch_size, self.dtype, threads)
        progress = checkpoint.resume(engine) if checkpoint else Progress()
        ceiling, status = task.loss_ceiling(), "ok"
        try:
            report(progress.rounds)
            for stop in self.evaluated_at[len(progress.points) :]:
                while progress.rounds < stop:
                    report(_train(engine, progress, stop))
                    if checkpoint and checkpoint.due(progress):
                        checkpoint.save(engine, progress)
                if not _evaluate(engine, progress, ceiling):
                    status = "diverged"
                    break
        except CancelledError:
            if checkpoint and progress.rounds:
                checkpoint.save(engine, progress)
            raise
        recipe = self.recipe
        return Run(
            topology=recipe.gossip.name,
            algorithm=recipe.algorithm.name,
            trained_on=recipe.gossip.name,
            nodes=recipe.gossip.n,
            step_size=recipe.step_size,
            seed=recipe.seed,
            status=status,
            engine=engine.name,
            bytes_per_round=progress.sent * recipe.algorithm.messages_per_round(recipe.gossip),
            training_seconds=progress.training_seconds,
            evaluation_seconds=progress.evaluation_seconds,
            curve=Curve.of(progress.points),
        )


def start_engine(
    problem: Problem, recipe: Recipe, batch_size: int, dtype: np.dtype[Any], threads: int
) -> tuple[Task, Engine]:
    """Deal a problem to the nodes, and return it with the quickest engine that trains it."""
    n = recipe.gossip.n
    task = problem.task(n, recipe.seed, batch_size, dtype)
    if isinstance(task, BringsEngine):
        return task, task.engine(recipe, threads)
    if not (_fuses(problem, recipe.algorithm) and isinstance(task, LinearTask)):
        assert isinstance(task, ArrayTask)
        return task, StepwiseEngine(task, recipe)

    from eigengossip.simulation.engines.fused import FusedEngine

    work = problem.footprint(n, batch_size)[0] * batch_size
    return task, FusedEngine(task, recipe, threads if work > _THREADED_NUMBERS else 1)


def peak_memory(
    problem: Problem, algorithm: Algorithm, n: int, batch_size: int, dtype: np.dtype[Any]
) -> int:
    """Return about how many bytes a run holds at its peak, beside the shared data."""
    parameters, minibatches = problem.footprint(n, batch_size)
    copies = 3 if _fuses(problem, algorithm) else _COPIES
    return dtype.itemsize * (copies * parameters + 2 * minibatches)


def _fuses(problem: Problem, algorithm: Algorithm) -> bool:
    return isinstance(problem, LinearProblem) and type(algorithm).step is DSGD.step


def _train(engine: Engine, progress: Progress, stop: int) -> int:
    """Advance by about one stretch, as judged by the pace so far, and return its rounds."""
    pace = progress.rounds / (progress.training_seconds or 1)
    rounds = max(1, min(stop - progress.rounds, 8 * progress.rounds, int(_STRETCH_SECONDS * pace)))
    start = perf_counter()
    with np.errstate(all="ignore"):  # Overflow is divergence, which is a result.
        engine.advance(rounds)
    progress.training_seconds += perf_counter() - start
    progress.rounds, progress.sent = progress.rounds + rounds, engine.sent
    return rounds


def _evaluate(engine: Engine, progress: Progress, ceiling: float) -> bool:
    """Add a point to the curve, and return whether the run is still sound."""
    start = perf_counter()
    with np.errstate(all="ignore"):
        progress.points[progress.rounds] = metrics = engine.evaluate()
    progress.evaluation_seconds += perf_counter() - start
    return metrics.sound(ceiling)
