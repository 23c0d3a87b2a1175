"""A node's own update, with PyTorch's arithmetic and defaults. Its state stays on the node."""

from copy import copy
from dataclasses import dataclass
from typing import ClassVar

from eigengossip.algorithms.parts.part import Part
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.core.grids import grid_around
from eigengossip.core.limits import number


def require_decay(name: str, value: float) -> None:
    """Refuse the factor of a running average unless it is from 0 to below 1."""
    if number(name, value, most=1) == 1:
        raise ValueError(f"{name} must be below 1, or nothing is ever forgotten; try 0.9.")


class Optimizer(Part):
    """A node's own update. Subclass it, and define `direction`.

    Its state holds arrays with a row for each node, and must not be changed in place.
    """

    #: Whether its direction is linear in the gradients. If not, noise gains are those of SGD.
    linear: ClassVar[bool] = False
    #: Whether weight decay shrinks the parameters directly, rather than joining the gradient.
    decoupled: ClassVar[bool] = True
    #: The weight decay where none is given.
    weight_decay: ClassVar[float] = 0.0

    def start(self, x: Rows) -> State:
        """Return the state before the first step."""
        return {}

    def direction(self, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Return what to descend along, and the next state. ``now.layout`` has the tensors."""
        return gradient, state

    def descend(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Return the parameters and the state after one step."""
        if now.weight_decay and not self.decoupled:
            gradient, now = gradient + now.weight_decay * x, copy(now)
            now.weight_decay = 0.0
        direction, state = self.direction(gradient, state, now)
        return now.descend(x, direction), state

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Return the default grid of step sizes, given the one that suits plain SGD."""
        return for_sgd


@dataclass(frozen=True)
class SGD(Optimizer):
    """Along the gradient."""

    linear = True


@dataclass(frozen=True)
class Momentum(SGD):
    """Heavy-ball momentum: ``m <- beta m + g``, along m."""

    decoupled = False
    beta: float = 0.9

    def __post_init__(self) -> None:
        require_decay("beta", self.beta)

    def start(self, x: Rows) -> State:
        """Start at rest."""
        return {"momentum": 0 * x}

    def direction(self, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Return the momentum."""
        momentum = self.beta * state["momentum"] + gradient
        return momentum, {"momentum": momentum}

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Allow for the ``1 / (1 - beta)`` by which momentum lengthens a step."""
        return grid_around(1 - self.beta, tuple(for_sgd))


class Nesterov(Momentum):
    """Nesterov's momentum: along ``g + beta m``."""

    def direction(self, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Look one step ahead."""
        momentum, state = super().direction(gradient, state, now)
        return self.beta * momentum + gradient, state


@dataclass(frozen=True)
class Adam(Optimizer):
    """Along the running mean of the gradients, over the root of that of their squares."""

    decoupled = False
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        require_decay("beta1", self.beta1)
        require_decay("beta2", self.beta2)
        number("epsilon", self.epsilon, positive=True)

    def start(self, x: Rows) -> State:
        """Start both averages at zero, each with the weight that it has gathered."""
        weights = {"mean_weight": 0 * x[:, :1], "square_weight": 0 * x[:, :1]}
        return {"mean": 0 * x, "square": 0 * x} | weights

    def direction(self, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Return the normalised mean."""
        news = {
            "mean": (self.beta1, gradient),
            "mean_weight": (self.beta1, 1),
            "square": (self.beta2, gradient**2),
            "square_weight": (self.beta2, 1),
        }
        state = {key: beta * state[key] + (1 - beta) * new for key, (beta, new) in news.items()}
        scale = (state["square"] / state["square_weight"]) ** 0.5 + self.epsilon
        return state["mean"] / state["mean_weight"] / scale, state

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Ignore the scale of the gradients, as Adam does. Linear models need the large steps."""
        return [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    decoupled = True
    weight_decay = 0.01


class DecoupledMomentum(Momentum):
    """That of the algorithm ``momentum``."""

    decoupled = True


class DecoupledAdam(Adam):
    """That of the algorithm ``adam``."""

    decoupled = True
