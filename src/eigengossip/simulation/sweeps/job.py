"""One run, from its settings to its curve."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial

import numpy as np

from eigengossip.problems.linear import LinearTask
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import Problem
from eigengossip.simulation.engines.choice import start_engine
from eigengossip.simulation.faults.faulty import Faulty
from eigengossip.simulation.loop import Progress, train
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.checkpoint import Checkpoint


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
    evaluated_at: list[int]

    def warm_up(self, problem: Problem, threads: int) -> None:
        """Compile the kernels and lay out the data, so that no run is timed doing that."""
        task, engine = start_engine(problem, self.recipe, threads)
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
        task, engine = start_engine(problem, self.recipe, threads)
        progress = checkpoint.resume(engine, self.recipe) if checkpoint else Progress()
        sound = partial(Metrics.sound, ceiling=task.loss_ceiling())

        def between(rounds: int) -> None:
            report(rounds)
            if checkpoint and checkpoint.due(progress):
                checkpoint.save(engine, progress)

        def measure() -> Metrics:
            metrics, parts = engine.evaluate(), self.recipe.parts
            return (
                parts.of_present(metrics, progress.rounds) if isinstance(parts, Faulty) else metrics
            )

        try:
            report(progress.rounds)
            train(engine, progress, self.evaluated_at, sound, measure=measure, between=between)
        except CancelledError:
            if checkpoint and progress.rounds:
                checkpoint.save(engine, progress)
            raise
        return progress.run(self.recipe, engine.name)
