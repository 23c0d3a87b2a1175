"""Quasi-global momentum."""

from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.parts.optimizers import Momentum, require_decay
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State

_PAUSED = 1e-20  # Below this step size a schedule stands at 0, and a move tells of no gradient.


@dataclass(frozen=True)
class QuasiGlobal(Algorithm):
    """Momentum that follows the model's move after gossip (Lin et al., 2021).

    That move points where the neighbours agree to go, so non-IID data do not build up in it.
    """

    label = "quasi-global"
    elementwise = True
    refuses = dict.fromkeys(("optimizer", "outer"), "its own momentum would gather theirs again")
    beta: float = 0.9

    def __post_init__(self) -> None:
        require_decay("beta", self.beta)

    def start(self, x: Rows) -> State:
        """Start at rest."""
        return {"momentum": 0 * x}

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        kept = self.beta * state["momentum"]
        moved = now.mix(now.descend(x, gradient + kept))
        weight = (now.step_size > _PAUSED) / now.step_size * (1 - self.beta)
        return moved, {"momentum": kept + weight * (x - moved)}

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Return those of plain momentum."""
        return Momentum(self.beta).step_sizes(for_sgd)
