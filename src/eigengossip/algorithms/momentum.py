"""D-SGD with a local optimiser, whose state stays on its node."""

from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm, Round, Rows, State
from eigengossip.core.grids import grid_around
from eigengossip.core.limits import number

_PAUSED = 1e-20  # Below this step size a schedule stands at 0, and a move tells of no gradient.


def _require_decay(name: str, value: float) -> None:
    if number(name, value, most=1) == 1:
        raise ValueError(f"{name} must be below 1, or nothing is ever forgotten; try 0.9.")


@dataclass(frozen=True)
class Momentum(Algorithm):
    """Heavy-ball momentum, as in ``torch.optim.SGD``: ``m <- beta m + g; x <- W (x - eta m)``."""

    label = "momentum"
    beta: float = 0.9

    def __post_init__(self) -> None:
        _require_decay("beta", self.beta)

    def start(self, x: Rows) -> State:
        """Start at rest."""
        return {"momentum": 0 * x}

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        momentum = self.beta * state["momentum"] + gradient
        return now.mix(now.descend(x, momentum)), {"momentum": momentum}

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Allow for the ``1 / (1 - beta)`` by which momentum lengthens a step."""
        return grid_around(1 - self.beta, tuple(for_sgd))


@dataclass(frozen=True)
class QuasiGlobal(Momentum):
    """Quasi-global momentum (Lin et al., 2021), which follows the model's move after gossip.

    That move points where the neighbours agree to go, so skewed data do not build up in it.
    """

    label = "quasi-global"

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        kept = self.beta * state["momentum"]
        moved = now.mix(now.descend(x, gradient + kept))
        weight = (now.step_size > _PAUSED) / now.step_size * (1 - self.beta)
        return moved, {"momentum": kept + weight * (x - moved)}


@dataclass(frozen=True)
class Adam(Algorithm):
    """Each node takes a step of its own Adam, then averages. With weight decay it is AdamW."""

    label = "adam"
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        _require_decay("beta1", self.beta1)
        _require_decay("beta2", self.beta2)
        number("epsilon", self.epsilon, positive=True)

    def start(self, x: Rows) -> State:
        """Start both averages at zero, each with the weight that it has gathered."""
        weights = {"mean_weight": 0 * x[:, :1], "square_weight": 0 * x[:, :1]}
        return {"mean": 0 * x, "square": 0 * x} | weights

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        news = {
            "mean": (self.beta1, gradient),
            "mean_weight": (self.beta1, 1),
            "square": (self.beta2, gradient**2),
            "square_weight": (self.beta2, 1),
        }
        state = {key: beta * state[key] + (1 - beta) * new for key, (beta, new) in news.items()}
        scale = (state["square"] / state["square_weight"]) ** 0.5 + self.epsilon
        return now.mix(now.descend(x, state["mean"] / state["mean_weight"] / scale)), state

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Ignore the scale of the gradients, as Adam does. Linear models need the large steps."""
        return [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]
