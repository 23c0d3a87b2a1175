"""The settings of a run, for `simulate`, `plan` and `train` alike."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.algorithms.step_schedules import LEAST_STEP, Constant, StepSchedule
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice, number
from eigengossip.gossip.core import Gossip
from eigengossip.simulation.faults.churn import Churn
from eigengossip.simulation.faults.faulty import Faulty
from eigengossip.simulation.faults.settings import Faults
from eigengossip.theory.stability import resolved


@dataclass(frozen=True)
class Recipe:
    """How to train, whatever the problem. The algorithm has accepted the gossip, with its draws."""

    gossip: Gossip
    step_size: float
    rounds: int
    algorithm: Algorithm = field(default_factory=DSGD)
    schedule: StepSchedule = field(default_factory=Constant)
    weight_decay: float = 0.0
    seed: int = 0
    batch_size: int = 1
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))
    faults: Faults | None = None

    @cached_property
    def parts(self) -> Composed:
        """The algorithm, as engines run it."""
        parts, faults = Composed.of(resolved(self.algorithm, self.gossip)), self.faults
        return Faulty.under(parts, Churn(faults, self.gossip, self.seed)) if faults else parts

    @cached_property
    def traffic(self) -> Traffic:
        """Who sends to whom in each round."""
        return self.parts.traffic(self.gossip)

    def counts(self, t: int) -> bool:
        """Return whether round ``t`` sends. If the run ends before any does, every round counts."""
        return self.traffic.turn(t) is not None or self.rounds < self.gossip.local_steps

    def bytes_per_round(self, sent: float, rounds: int) -> float:
        """Return a node's mean, given its bytes to one neighbour in all the rounds that count."""
        neighbours = self.parts.rule.messages_per_round(self.gossip)
        return sent / (rounds // self.gossip.local_steps or rounds or 1) * neighbours

    def step_sizes(self, start: int, stop: int) -> Array:
        """Return the step size of each of these rounds."""
        factors = self.schedule.factors(np.arange(start, stop), self.rounds)
        return np.maximum(self.step_size * factors, LEAST_STEP)


def weight_decay_of(algorithm: Algorithm, given: float | None = None) -> float:
    """Return the weight decay that was given, or else that of the algorithm's optimiser."""
    usual = Composed.of(algorithm).optimizer.weight_decay
    return usual if given is None else number("weight_decay", given)


def dtype_of(given: Any) -> np.dtype[Any]:
    """Return the number type that a name or a type stands for."""
    return np.dtype(choice("dtype", getattr(given, "__name__", given), ("float32", "float64")))
