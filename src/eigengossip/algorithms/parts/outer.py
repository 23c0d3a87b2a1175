"""The step from one exchange to the next."""

from dataclasses import dataclass

from eigengossip.algorithms.parts.optimizers import require_decay
from eigengossip.algorithms.parts.part import Part
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State, prefixed, within
from eigengossip.core.limits import choice, number

RULES = ("none", "local", "mixed", "auto")
_OWN = "outer."


@dataclass(frozen=True)
class OuterStep(Part):
    """A step from the model of the last exchange. Subclass it, and define `direction`.

    It is called on one fragment or chunk at a time, whose tensors are those of ``now.layout``.

    Attributes
    ----------
    rule
        Under ``local`` a node takes the step and then mixes. Under ``mixed`` it mixes first. Before
        a job starts, the theory replaces ``auto`` by one of them.
    lr
        The outer learning rate.
    """

    rule: str = "local"
    lr: float = 1.0

    def __post_init__(self) -> None:
        choice("outer rule", self.rule, RULES[1:])
        number("outer-lr", self.lr, positive=True)

    def start(self, x: Rows) -> State:
        """Return the state before the first step. Each entry has the shape of ``x``."""
        return {}

    def direction(self, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Return what to descend along, and the next state.

        The ``gradient`` is the model of the last exchange less the model now.
        """
        return gradient, state

    def step(self, y: Rows, state: State, now: Round) -> Rows:
        """Return the step from the state's anchor, given the model now, and update the state."""
        d = state["anchor"] - y
        direction, own = self.direction(d, within(state, _OWN) or self.start(d), now)
        if any(getattr(it, "shape", None) != d.shape for it in own.values()):
            raise ValueError(
                f"The state of {self} is cut as the model is; give all of it x's shape."
            )
        state |= prefixed(own, _OWN)
        return state["anchor"] - self.lr * direction

    @property
    def gain(self) -> float:
        """The factor by which it lengthens steady progress."""
        return self.lr


@dataclass(frozen=True)
class Nesterov(OuterStep):
    """Nesterov's method, as in DiLoCo.

    Attributes
    ----------
    anneal, kept
        Whether the momentum shrinks as the inner learning rate falls, and the share of it that
        this leaves each node for one step.
    """

    momentum: float = 0.9
    anneal: bool = False
    kept: Rows = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_decay("outer-momentum", self.momentum)

    def start(self, x: Rows) -> State:
        """Start at rest."""
        return {"momentum": 0 * x}

    def step(self, y: Rows, state: State, now: Round) -> Rows:
        """Take the step, with no copy on a real rank."""
        anchor, beta = state["anchor"], self.momentum
        d = now.plus(anchor, y, -1, into=None)
        last = state["momentum"] if "momentum" in state else 0 * d
        last = last if self.kept is None else self.kept * last
        state["momentum"] = momentum = now.plus(d, last, beta, into=last)
        return now.plus(anchor, now.plus(d, momentum, beta, into=d), -self.lr, into=y)

    @property
    def gain(self) -> float:
        """The sum of its momentum's series."""
        return self.lr / (1 - self.momentum)
