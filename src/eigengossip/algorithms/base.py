"""What an algorithm is, and what it may ask of a round."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from eigengossip.gossip.core import Gossip

#: A NumPy array or a PyTorch tensor of shape ``(rows, ...)``, with one row for each node held.
Rows: TypeAlias = Any
#: What an algorithm keeps between rounds. It is saved in checkpoints, so it holds arrays alone.
State: TypeAlias = dict[str, Rows]


class Packing(NamedTuple):
    """How one node's parts of a message shrink to their stated size, when they are really sent.

    ``pack(*parts)`` returns tensors. ``unpack(uniform, *tensors)`` returns the parts, given the
    sender's `Round.uniform`. If ``narrowed``, the one part is the message in a smaller number type.
    """

    pack: Callable[..., tuple[Rows, ...]] = lambda *parts: parts
    unpack: Callable[..., tuple[Rows, ...]] = lambda uniform, *parts: parts
    narrowed: bool = False


class Encoded(NamedTuple):
    """A compressed message: its arrays, its size for one node, and how a receiver expands it."""

    parts: tuple[Rows, ...]
    bytes_each: float
    decode: Callable[..., Rows]
    packing: Packing = Packing()

    def decoded(self) -> Rows:
        """Return the message as its receivers see it."""
        return self.decode(*self.parts)


@dataclass
class Round:
    """An algorithm's view of one round.

    Attributes
    ----------
    step_size
        This round's, after any schedule. It may be a tensor without dimensions.
    uniform
        Returns numbers in (0, 1) of the shape of ``x``, fixed by the seed, the round and the node.
    sent
        The bytes that `mix` and `pull` have sent so far from one node to one neighbour.
    """

    step_size: Any
    weight_decay: float
    multiply: Callable[[Rows], Rows]
    uniform: Callable[[], Rows]
    sent: float = 0.0

    def descend(self, x: Rows, direction: Rows) -> Rows:
        """Return the local update: ``x - step_size (direction + weight_decay x)``."""
        if self.weight_decay:
            x = (1 - self.step_size * self.weight_decay) * x
        return -self.step_size * direction + x  # In this order, NumPy reuses the temporary.

    def mix(self, *messages: Rows | Encoded) -> Any:
        """Return ``W @ message``, or a tuple of these for several messages."""
        mixed = tuple(self.multiply(self._send(message)) for message in messages)
        return mixed[0] if len(mixed) == 1 else mixed

    def pull(self, message: Rows | Encoded) -> Rows:
        """Return ``W @ message - message``, for a W whose rows sum to 1. It sends what `mix` does.

        Use it for a state that adds these up. Its rounding errors scale with the rows' differences
        where all nodes are held, not with the rows, so they do not build up in the nodes' sum.
        """
        rows = self._send(message)
        if len(rows) > 1:
            rows = rows - rows[:1]
        return self.multiply(rows) - rows

    def nudge(self, x: Rows, message: Rows | Encoded) -> Rows:
        """Return ``x + pull(message)``, which a real rank adds in one pass."""
        return x + self.pull(message)

    def _send(self, message: Rows | Encoded) -> Rows:
        if isinstance(message, Encoded):
            self.sent += message.bytes_each
            return message.decoded()
        self.sent += message.nbytes / len(message)
        return message


class Algorithm(ABC):
    """Arithmetic around `Round.mix`. Subclass it, define `step`, and pass it to `simulate`.

    It must treat rows alike and reach other rows through ``mix`` or ``pull`` alone, since it may
    hold all nodes or one. It must not change its arguments. Operators that NumPy and PyTorch share
    let one definition serve every model.
    """

    #: What tables call it. The default is the name of the class.
    label: ClassVar[str | None] = None
    #: Whether its state balances across all nodes, so that the loss of one would bias the rest.
    needs_every_node: ClassVar[bool] = False

    @abstractmethod
    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Return the parameters and the state after one round, given the gradients at ``x``."""

    def start(self, x: Rows) -> State:
        """Return the state before the first round."""
        return {}

    def ahead(self, x: Rows) -> Rows | Encoded | None:
        """Return what `step` will first pass to `Round.nudge`, if the parameters alone decide it.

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
        return gossip.schedule.traffic().messages * gossip.steps.count / gossip.local_steps

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Return the default grid of step sizes, given the one that suits plain SGD."""
        return for_sgd

    @property
    def name(self) -> str:
        """The label, followed by the options that differ from their defaults."""
        own: tuple[Any, ...] = fields(self) if is_dataclass(self) else ()
        options = [
            f",{field.name.replace('_', '-')}={getattr(self, field.name)}"
            for field in own
            if field.default is MISSING or getattr(self, field.name) != field.default
        ]
        return (vars(type(self)).get("label") or type(self).__name__) + "".join(options)


def require_static(algorithm: Algorithm, gossip: Gossip, reason: str) -> None:
    """Refuse gossip whose matrix changes."""
    if gossip.period != 1:
        raise ValueError(
            f"{algorithm.name} needs one fixed matrix, as {reason}, and {gossip.name} changes from "
            "round to round; use static gossip, or the algorithm dsgd or tracking."
        )


def require_one_step(algorithm: Algorithm, gossip: Gossip, feat: str) -> Gossip:
    """Return the gossip, unless it takes several steps in a round."""
    if not gossip.steps.single:
        raise ValueError(
            f"{algorithm.name} cannot {feat}, as the several steps of {gossip.name} would need; "
            "leave steps out."
        )
    return gossip
