"""What an algorithm is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from eigengossip.algorithms.options import changed, written
from eigengossip.algorithms.round import Message, Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.gossip.core import Gossip


class Algorithm(ABC):
    """Arithmetic around `Round.mix`. Subclass it, define `step`, and pass it to `simulate`.

    It must treat rows alike and reach other rows through its `Round` alone, since it may
    hold all nodes or one. It must not change its arguments. Operators that NumPy and PyTorch share
    let one definition serve every model.
    """

    #: What tables call it. The default is the name of the class.
    label: ClassVar[str | None] = None
    #: Whether its state balances across all nodes, so that the loss of one would bias the rest.
    needs_every_node: ClassVar[bool] = False
    #: Whether it removes the pull of non-IID data, so that a plan need not mix more against that.
    corrects_drift: ClassVar[bool] = False
    #: Whether it treats each parameter on its own, with messages and a state that have x's shape.
    elementwise: ClassVar[bool] = False
    #: The keys that it cannot be composed with, such as ``delay``, each with the reason.
    refuses: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Return the parameters and the state after one round, given the gradients at ``x``."""

    def start(self, x: Rows) -> State:
        """Return the state before the first round."""
        return {}

    def early_message(self, x: Rows) -> Message | None:
        """Return what `step` first passes to `Round.add_correction`, if ``x`` alone decides it.

        A real rank sends that while it computes its gradient.
        """
        return None

    def gossip(self, given: Gossip) -> Gossip:
        """Return the gossip to train on, or raise ValueError if the given one is not valid."""
        if not given.doubly_stochastic:
            raise ValueError(
                f"{self.name} needs rows that sum to 1, and in {given.name} only the columns do; "
                "use the algorithm push-sum, or make the links two-way (--undirected)."
            )
        return given

    def messages_per_round(self, gossip: Gossip) -> float:
        """Return to how many neighbours a node sends in a round, on average."""
        return gossip.schedule.degrees().messages * gossip.steps.count / gossip.local_steps

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Return the default grid of step sizes, given the one that suits plain SGD."""
        return for_sgd

    @property
    def name(self) -> str:
        """The label, followed by the options that differ from their defaults."""
        label = vars(type(self)).get("label") or type(self).__name__
        return label + written(changed(self))


def require_static(algorithm: Algorithm, gossip: Gossip, reason: str) -> None:
    """Refuse gossip whose matrix changes."""
    if gossip.period != 1:
        raise ValueError(
            f"{algorithm.name} needs one fixed matrix, as {reason}, and {gossip.name} changes from "
            "round to round; use static gossip, or the algorithm dsgd or tracking."
        )


def require_one_step(algorithm: Algorithm, gossip: Gossip, needed: str) -> Gossip:
    """Return the gossip, unless it takes several steps in a round."""
    if not gossip.steps.single:
        raise ValueError(
            f"{algorithm.name} cannot {needed}, as the several steps of {gossip.name} would need; "
            "leave steps out."
        )
    return gossip
