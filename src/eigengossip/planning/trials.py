"""Simulated runs that stop at a target, and the search for their step sizes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eigengossip.arrays import Array
from eigengossip.planning.options import Option
from eigengossip.problems.task import Glances, Problem
from eigengossip.simulation.engine import Engine, Recipe
from eigengossip.simulation.job import start_engine
from eigengossip.simulation.pool import available_cores

_MANTISSAS = 1, 2, 5
_GROWTH = 1.12  # of the rounds between two looks at a run
_FIRST_LOOK = 0.2  # of the rounds that all-reduce is given
_MOST_RUNGS = 12
_DIVERGED = 10  # times the loss at the start


class Target(NamedTuple):
    """The ``loss`` or the ``accuracy`` that the nodes' own models must reach, on average."""

    metric: str
    value: float

    def __str__(self) -> str:
        return (
            f"a loss of {self.value:g}"
            if self.metric == "loss"
            else f"{100 * self.value:g}% accuracy"
        )


class Trial(NamedTuple):
    """One run: its metric after some rounds, and when it reached the target, which may be never."""

    rounds: Array
    values: Array
    reached: float


def step_size(rung: int) -> float:
    """Return the step size on a ladder of 1, 2, 5, 10, and so on, whose rung 0 is 1."""
    exponent, place = divmod(rung, len(_MANTISSAS))
    return float(f"{_MANTISSAS[place]}e{exponent}")


def rung_of(size: float) -> int:
    """Return the rung nearest to a step size."""
    return round(len(_MANTISSAS) * math.log10(size))


def climb(start: int, score: Callable[[int], tuple[float, ...]]) -> int:
    """Return a rung whose score is below its neighbours'. Where all is endless, it goes down."""
    best, scores = start, {start: score(start)}
    for direction in (-1, 1):
        for _ in range(_MOST_RUNGS):
            if (rung := best + direction) not in scores:
                scores[rung] = score(rung)
            if not (
                scores[rung] < scores[best] or (direction < 0 and min(scores[best]) == math.inf)
            ):
                break
            best = rung
    return best


@dataclass
class Track:
    """Where options are tried: a problem, and a target once that is known.

    Attributes
    ----------
    rounds
        About how many all-reduce needs, which sets when a run is first looked at.
    """

    problem: Problem
    batch_size: int
    rounds: int
    target: Target

    def run(self, option: Option, rung: int, seed: int, most: float) -> Trial:
        """Train until the target is reached, the run diverges, or so many rounds are done.

        The nodes are looked at just after they have gossiped. The rounds to the target are
        interpolated, and then rounded up to such a moment.
        """
        gossip = option.algorithm.gossip(option.gossip)
        every, sign = gossip.local_steps, self.sign
        recipe = Recipe(gossip, step_size(rung), 2**40, option.algorithm, seed=seed)
        task, engine = start_engine(
            self.problem, recipe, self.batch_size, np.dtype(np.float32), available_cores()
        )
        rounds, values, reached = [0], [self._look(task, engine)], math.inf
        while rounds[-1] < most and math.isinf(reached) and math.isfinite(values[-1]):
            wanted = min(max(_GROWTH * rounds[-1], _FIRST_LOOK * self.rounds), most)
            stop = max(rounds[-1] + every, every * round(wanted / every))
            with np.errstate(all="ignore"):
                engine.advance(stop - rounds[-1])
                value = self._look(task, engine)
            if sign * value <= sign * self.target.value:
                share = (values[-1] - self.target.value) / ((values[-1] - value) or 1)
                crossing = rounds[-1] + np.clip(share, 0, 1) * (stop - rounds[-1])
                reached = every * max(1, math.ceil(crossing / every))
            rounds.append(stop)
            values.append(
                value if abs(value) < _DIVERGED * (1 + abs(values[0])) else sign * math.inf
            )
        return Trial(np.array(rounds), np.array(values), reached)

    def _look(self, task: Any, engine: Engine) -> float:
        if isinstance(task, Glances):
            return task.glance(engine.state(), self.target.metric)
        metrics = engine.evaluate()
        return metrics.node_loss if self.target.metric == "loss" else metrics.test_accuracy

    @property
    def sign(self) -> int:
        """The factor that makes lower values of the metric the better ones."""
        return 1 if self.target.metric == "loss" else -1

    def level(self, trial: Trial) -> float:
        """Return the worst of a run's last few values, times `sign`."""
        return float((self.sign * trial.values[1:][-3:]).max())

    def tune(self, option: Option, start: int, seed: int, most: float) -> dict[int, Trial]:
        """Return the trials of a search for the quickest rung. None runs past a quicker one."""
        trials: dict[int, Trial] = {}

        def score(rung: int) -> tuple[float, float]:
            quickest = min((trial.reached for trial in trials.values()), default=math.inf)
            trial = trials[rung] = self.run(option, rung, seed, min(most, 1.2 * quickest))
            return trial.reached, self.level(trial)

        climb(start, score)
        return trials
