"""One run, from its settings to its curve."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from eigengossip.problems.linear.problem import LinearTask
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import Problem
from eigengossip.simulation.engines.choice import start_engine
from eigengossip.simulation.faults.faulty import Faulty
from eigengossip.simulation.loop import Progress, train
from eigengossip.simulation.measures import Measures, measured
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.checkpoint import Checkpoint
from eigengossip.simulation.targets import Target


@dataclass(frozen=True)
class Job:
    """All that decides a run's numbers, but for the problem, which is large and is shared.

    Attributes
    ----------
    key
        The fingerprint of the job and its problem.
    evaluated_at
        The rounds after which the nodes are measured, from 0 to the last.
    problem
        Its place among the sweep's problems.
    stop_at
        The target at which it ends early, if there is one.
    """

    key: str
    recipe: Recipe
    evaluated_at: list[int]
    problem: int
    measures: Measures
    stop_at: Target | None
    keep_parameters: bool
    checkpoint: Checkpoint | None = None

    def warm_up(self, problems: Sequence[Problem], threads: int) -> None:
        """Compile the kernels and lay out the data, so that no run is timed doing that."""
        task, engine = start_engine(problems[self.problem], self.recipe, threads)
        with np.errstate(all="ignore"):
            engine.advance(1)
            if isinstance(task, LinearTask):
                engine.evaluate()

    def run(self, problems: Sequence[Problem], threads: int, report: Callable[[int], None]) -> Run:
        """Train, from the checkpoint if there is one.

        ``report`` is called with each count of new rounds, and may raise CancelledError to stop.
        """
        task, engine = start_engine(problems[self.problem], self.recipe, threads)
        # A worker that does not see the sweep's folder has nowhere to save a checkpoint.
        checkpoint = self.checkpoint if self.checkpoint and self.checkpoint.reachable() else None
        progress = checkpoint.resume(engine, self.recipe) if checkpoint else Progress()
        sound, parts = partial(Metrics.sound, ceiling=task.loss_ceiling()), self.recipe.parts

        def between(rounds: int) -> None:
            report(rounds)
            if checkpoint and checkpoint.due(progress):
                checkpoint.save(engine, progress)

        def measure() -> Metrics:
            present = np.ones(self.recipe.gossip.n, bool)
            if isinstance(parts, Faulty):
                present = parts.churn.present(progress.rounds)
            metrics = engine.evaluate().among(float(present.mean()))
            extra = dict.fromkeys(self.measures, math.nan)
            if extra and sound(metrics):
                state = engine.state().items()
                own = {k: rows[present] for k, rows in state if k == "x" or k.startswith("buffer.")}
                extra = measured(self.measures, task, own, progress.rounds)
            return Metrics.of(metrics.named() | extra) if extra else metrics

        def stops() -> Iterator[int]:
            for stop in self.evaluated_at:
                yield stop
                last = progress.points.get(stop)
                if self.stop_at and last and self.stop_at.met(last.named()[self.stop_at.metric]):
                    return

        try:
            report(progress.rounds)
            train(engine, progress, stops(), sound, measure=measure, between=between)
        except CancelledError:
            if checkpoint and progress.rounds:
                checkpoint.save(engine, progress)
            raise
        run = progress.run(self.recipe, engine.name)
        return replace(run, parameters=engine.parameters()) if self.keep_parameters else run
