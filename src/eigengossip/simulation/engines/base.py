"""What trains the nodes, and what it is told."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.dsgd import DSGD
from eigengossip.algorithms.step_schedules import LEAST_STEP, Constant, StepSchedule
from eigengossip.core.arrays import Array
from eigengossip.gossip.core import Gossip
from eigengossip.problems.metrics import Metrics


@dataclass(frozen=True)
class Recipe:
    """How to train, whatever the problem. The gossip already has this run's draws."""

    gossip: Gossip
    step_size: float
    rounds: int
    algorithm: Algorithm = field(default_factory=DSGD)
    schedule: StepSchedule = field(default_factory=Constant)
    weight_decay: float = 0.0
    seed: int = 0

    def step_sizes(self, start: int, stop: int) -> Array:
        """Return the step size of each of these rounds."""
        factors = self.schedule.factors(np.arange(start, stop), self.rounds)
        return np.maximum(self.step_size * factors, LEAST_STEP)


class Engine(Protocol):
    """The parameters of all nodes, and the means to train them.

    How the rounds are cut into calls of `advance`, evaluations between them, and a `restore` into a
    new engine must not change a bit of the result.
    """

    #: What results call it.
    name: str
    #: The bytes that a node sent to one neighbour in the last round.
    sent: float

    def advance(self, rounds: int) -> None:
        """Run some more rounds, and return when they are done."""

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""

    def evaluate(self) -> Metrics:
        """Measure the parameters."""

    def state(self) -> dict[str, Array]:
        """Return all that has changed since the start. The arrays may be views."""

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up the state that an engine had after so many rounds."""


@runtime_checkable
class BringsEngine(Protocol):
    """A task that does not train on NumPy arrays."""

    def engine(self, recipe: Recipe, threads: int) -> Engine:
        """Return an engine at round 0."""
