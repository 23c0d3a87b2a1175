"""Simulated runs that stop at a target, and the search for their step sizes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.planning.options import Option
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import Problem, QuickEvaluation
from eigengossip.simulation import loop
from eigengossip.simulation.engines.base import Engine
from eigengossip.simulation.engines.choice import start_engine
from eigengossip.simulation.recipe import Recipe, weight_decay_of
from eigengossip.simulation.sweeps.pool import default_threads

_MANTISSAS = 1, 2, 5
_GROWTH = 1.12  # of the rounds between two evaluations of a run
_EARLY = 0.3  # of all-reduce's rounds, up to which the rounds between two evaluations double
_MOST_TRIES = 12
_DIVERGED = 100  # times the loss at the start, from which a run cannot be the best


class Target(NamedTuple):
    """The ``node_loss`` or ``test_accuracy`` of the nodes' models, or theory's ``excess_loss``.

    Where nothing is trained, it is ``rounds_of_ddp``: the loss that DDP has after so many.
    """

    metric: str
    value: float

    def __str__(self) -> str:
        if self.metric == "rounds_of_ddp":
            return f"the loss that DDP has after {self.value:,.0f} steps"
        if self.metric == "test_accuracy":
            return f"{100 * self.value:g}% accuracy"
        return f"{'a' if self.metric == 'node_loss' else 'an excess'} loss of {self.value:g}"


class Trial(NamedTuple):
    """One run: its metric after some rounds, and when it reached the target, which may be never."""

    rounds: Array
    values: Array
    reached: float


def step_size(index: int) -> float:
    """Return the step size on a grid of 1, 2, 5, 10, and so on, in which index 0 is 1."""
    exponent, place = divmod(index, len(_MANTISSAS))
    return float(f"{_MANTISSAS[place]}e{exponent}")


def grid_index(size: float) -> int:
    """Return the index nearest to a step size."""
    return round(len(_MANTISSAS) * math.log10(size))


def local_search(start: int, score: Callable[[int], tuple[float, ...]]) -> int:
    """Return an index whose score is below its neighbours'. From infinite scores, it goes down."""
    best, scores = start, {start: score(start)}
    for direction in (-1, 1):
        for _ in range(_MOST_TRIES):
            if (index := best + direction) not in scores:
                scores[index] = score(index)
            if not (
                scores[index] < scores[best] or (direction < 0 and min(scores[best]) == math.inf)
            ):
                break
            best = index
    return best


@dataclass
class TrialRunner:
    """Tries options on a problem, up to a target once that is known.

    Attributes
    ----------
    rounds
        About how many all-reduce needs, which sets how often a run is evaluated.
    """

    problem: Problem
    batch_size: int
    rounds: int
    target: Target
    threads: int = field(default_factory=default_threads)

    def run(self, option: Option, index: int, seed: int, most: float) -> Trial:
        """Train until the target is reached, the run diverges, or so many rounds are done.

        The nodes are evaluated just after they have gossiped. The target must hold at two
        consecutive evaluations, so that a lucky dip does not count. The rounds to it are
        interpolated, and then rounded up to such a moment.
        """
        every, progress = option.local_steps, loop.Progress()
        recipe = Recipe(
            gossip=option.algorithm.gossip(option.gossip),
            step_size=step_size(index),
            rounds=math.ceil(1.5 * most) + 3 * every + 4,  # which no evaluation goes past
            algorithm=option.algorithm,
            weight_decay=weight_decay_of(option.algorithm),
            seed=seed,
            batch_size=self.batch_size,
        )
        task, engine = start_engine(self.problem, recipe, self.threads)
        values: list[float] = []
        held = 0

        def stops() -> Iterator[int]:
            yield 0
            while held < 2 and (held or progress.rounds < most):
                done = progress.rounds
                wanted = max(_GROWTH * done, min(_EARLY * self.rounds, 2 * done + 4))
                wanted = wanted if held else min(wanted, most)
                yield max(done + every, every * round(wanted / every))

        def sound(metrics: Metrics) -> bool:
            nonlocal held
            value = getattr(metrics, self.target.metric)
            fine = abs(value) < _DIVERGED * (1 + abs(values[0] if values else value))
            values.append(value if fine else self.sign * math.inf)
            there = progress.rounds and self.sign * (values[-1] - self.target.value) <= 0
            held = held + 1 if there else 0
            return fine

        loop.train(engine, progress, stops(), sound, measure=partial(self._evaluate, task, engine))
        rounds = list(progress.points)
        reached = math.inf
        if held == 2:
            share = (values[-3] - self.target.value) / ((values[-3] - values[-2]) or 1)
            crossing = np.interp(share, [0, 1], rounds[-3:-1])
            reached = every * max(1, math.ceil(crossing / every))
        return Trial(np.array(rounds), np.array(values), reached)

    def _evaluate(self, task: Any, engine: Engine) -> Metrics:
        if not isinstance(task, QuickEvaluation):
            return engine.evaluate()
        metric = self.target.metric
        return Metrics.of({metric: task.evaluate_quickly(engine.state(), metric)})

    @property
    def sign(self) -> int:
        """The factor that makes lower values of the metric the better ones."""
        return 1 if self.target.metric == "node_loss" else -1

    def level(self, trial: Trial) -> float:
        """Return the worst of a run's last few values, times `sign`."""
        return float((self.sign * trial.values[1:][-3:]).max())

    def settle_target(self, starts: dict[Option, int], seed: int) -> tuple[Option, int]:
        """Make the target the lowest loss of some options in `rounds`, and return whose it is."""
        levels: dict[tuple[Option, int], float] = {}

        def level(option: Option, index: int) -> tuple[float]:
            levels[option, index] = self.level(self.run(option, index, seed, self.rounds))
            return (levels[option, index],)

        tuned = [(it, local_search(start, partial(level, it))) for it, start in starts.items()]
        if not math.isfinite(loss := levels[best := min(tuned, key=levels.__getitem__)]):
            raise ValueError("Training diverges at every step size; check the model and the data.")
        self.target = Target("node_loss", float(f"{loss + 0.01 * abs(loss):.3g}"))
        return best

    def tune(self, option: Option, start: int, seed: int, most: float) -> dict[int, Trial]:
        """Return the trials of a search for the quickest step size. None outlasts a quicker."""
        trials: dict[int, Trial] = {}

        def score(index: int) -> tuple[float, float]:
            quickest = min((trial.reached for trial in trials.values()), default=math.inf)
            trial = trials[index] = self.run(option, index, seed, min(most, 1.2 * quickest))
            return trial.reached, self.level(trial)

        local_search(start, score)
        return trials
