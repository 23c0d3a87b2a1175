"""The step from one exchange to the next."""

from dataclasses import dataclass

from eigengossip.algorithms.parts.optimizers import require_decay
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.core.limits import number

RULES = ("none", "local", "mixed", "auto")


@dataclass(frozen=True)
class Outer:
    """Nesterov's method on the progress since the last exchange, as in DiLoCo.

    Under the rule ``local`` a node takes the step and then mixes. Under ``mixed`` it mixes first.
    Before a job starts, the theory replaces ``auto`` by one of them.
    """

    rule: str
    lr: float = 0.7
    momentum: float = 0.9

    def __post_init__(self) -> None:
        number("outer-lr", self.lr, positive=True)
        require_decay("outer-momentum", self.momentum)

    def step(self, y: Rows, state: State, now: Round) -> Rows:
        """Return the step from the state's anchor, given the model now, and update the momentum."""
        anchor, beta = state["anchor"], self.momentum
        d = now.plus(anchor, y, -1, into=None)
        last = state["momentum"] if "momentum" in state else 0 * d
        state["momentum"] = momentum = now.plus(d, last, beta, into=last)
        return now.plus(anchor, now.plus(d, momentum, beta, into=d), -self.lr, into=y)

    @property
    def gain(self) -> float:
        """The factor by which it lengthens steady progress."""
        return self.lr / (1 - self.momentum)
