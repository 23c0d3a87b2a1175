"""The step from one exchange to the next."""

from dataclasses import dataclass

from eigengossip.algorithms.parts.optimizers import require_decay
from eigengossip.algorithms.rows import Rows, State
from eigengossip.core.limits import number
from eigengossip.gossip.core import Gossip

RULES = ("none", "local", "mixed", "auto")


@dataclass(frozen=True)
class Outer:
    """Nesterov's method on the progress since the last exchange, as in DiLoCo.

    Under the rule ``local`` a node takes the step and then mixes. Under ``mixed`` it mixes first.
    """

    rule: str
    lr: float = 0.7
    momentum: float = 0.9

    def __post_init__(self) -> None:
        number("outer-lr", self.lr, positive=True)
        require_decay("outer-momentum", self.momentum)

    def rule_on(self, gossip: Gossip) -> str:
        """Return ``local`` or ``mixed``. The latter is quieter, but can diverge if W changes."""
        if self.rule != "auto":
            return self.rule
        return "mixed" if gossip.period == 1 else "local"

    def step(self, y: Rows, state: State) -> Rows:
        """Return the step from the state's anchor, given the model now, and update the momentum."""
        d = state["anchor"] - y
        state["momentum"] = momentum = self.momentum * state.get("momentum", 0) + d
        return state["anchor"] - self.lr * (d + self.momentum * momentum)

    @property
    def gain(self) -> float:
        """The factor by which it lengthens steady progress."""
        return self.lr / (1 - self.momentum)
