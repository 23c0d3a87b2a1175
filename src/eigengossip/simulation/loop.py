"""The training loop of `simulate`, `plan` and `train`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from eigengossip.problems.metrics import Curve, Metrics
from eigengossip.simulation.engines.base import Trainer
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.results import Run

_SLICE_SECONDS = 0.05  # of training between two chances to stop


@dataclass
class Progress:
    """What a run has done, beside changing its engine's state.

    Attributes
    ----------
    sent
        The sum of what `Trainer.advance` has returned.
    """

    rounds: int = 0
    sent: float = 0.0
    training_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    points: dict[int, Metrics] = field(default_factory=dict)
    diverged: bool = False

    @property
    def seconds(self) -> float:
        """The time that would be lost with it."""
        return self.training_seconds + self.evaluation_seconds

    def run(self, recipe: Recipe, engine: str) -> Run:
        """Return the result."""
        return Run(
            topology=recipe.gossip.name,
            algorithm=recipe.algorithm.name,
            trained_on=recipe.gossip.name,
            nodes=recipe.gossip.n,
            step_size=recipe.step_size,
            seed=recipe.seed,
            status="diverged" if self.diverged else "ok",
            engine=engine,
            bytes_per_round=recipe.bytes_per_round(self.sent, self.rounds),
            training_seconds=self.training_seconds,
            evaluation_seconds=self.evaluation_seconds,
            curve=Curve.of(self.points),
        )


def train(
    engine: Trainer,
    progress: Progress,
    stops: Iterable[int],
    sound: Callable[[Metrics], bool],
    *,
    measure: Callable[[], Metrics] | None = None,
    between: Callable[[int], None] = lambda rounds: None,
    pause_every: int | None = None,
) -> None:
    """Train up to each stop and measure there, until a measurement is not ``sound``.

    Training goes in slices of about 50 ms, and one ends at each multiple of ``pause_every``.
    ``between`` is called with the rounds of each slice, and may save the run, skip rounds, or raise
    to stop it. The stops may be a generator that looks at the progress.
    """
    with np.errstate(all="ignore"):  # Overflow is divergence, which is a result.
        for stop in stops:
            if progress.diverged:
                return
            while (left := stop - progress.rounds) > 0:
                if pause_every:
                    left = min(left, pause_every - progress.rounds % pause_every)
                between(_advance(engine, progress, left))
            if stop == progress.rounds and stop not in progress.points:
                start = perf_counter()
                progress.points[stop] = metrics = (measure or engine.evaluate)()
                progress.evaluation_seconds += perf_counter() - start
                progress.diverged = not sound(metrics)


def _advance(engine: Trainer, progress: Progress, most: int) -> int:
    """Advance by about one time slice, as judged by the pace so far, and return its rounds."""
    pace = progress.rounds / (progress.training_seconds or 1)
    rounds = max(1, min(most, 8 * progress.rounds, int(_SLICE_SECONDS * pace)))
    start = perf_counter()
    progress.sent += engine.advance(rounds)
    progress.training_seconds += perf_counter() - start
    progress.rounds += rounds
    return rounds
