"""What an engine is."""

from typing import Protocol, runtime_checkable

from eigengossip.core.arrays import Array
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.recipe import Recipe


class Trainer(Protocol):
    """What the training loop drives: all nodes of a simulation, or one rank of a job."""

    @property
    def name(self) -> str:
        """What results call it."""

    def advance(self, rounds: int) -> float:
        """Run some more rounds, and return the bytes that they have sent to one neighbour."""

    def evaluate(self) -> Metrics:
        """Measure the parameters."""


class Engine(Trainer, Protocol):
    """The parameters of all nodes, and the means to train them.

    How the rounds are cut into calls of `advance`, evaluations between them, and a `restore` into a
    new engine must not change a bit of the result.
    """

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""

    def state(self) -> dict[str, Array]:
        """Return all that has changed since the start. The arrays may be views."""

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up the state that an engine had after so many rounds."""


@runtime_checkable
class BringsEngine(Protocol):
    """A task that does not train on NumPy arrays."""

    def engine(self, recipe: Recipe, threads: int) -> Engine:
        """Return an engine at round 0."""
