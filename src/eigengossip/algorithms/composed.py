"""A rule with its other parts, which act on what the rule asks of its round."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm, require_one_step
from eigengossip.algorithms.exchanges import PREFIX, RATES, Exchanges, settled
from eigengossip.algorithms.on_tensors import OnEither
from eigengossip.algorithms.options import written
from eigengossip.algorithms.parts import feedback
from eigengossip.algorithms.parts.codecs import Codec
from eigengossip.algorithms.parts.optimizers import SGD, Optimizer
from eigengossip.algorithms.parts.outer import OuterStep
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.round import Handle, Message, Round, one_or_all
from eigengossip.algorithms.rows import Rows, State, prefixed, within
from eigengossip.algorithms.rules.dsgd import DSGD, Baseline, Overlap, Reducing
from eigengossip.algorithms.traffic import Edges, Traffic
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import require_symmetric

#: What the keys of the optimiser's state start with.
OPTIMIZER = "optimizer."


@dataclass(frozen=True)
class Composed(Algorithm):
    """An algorithm made of parts. `eigengossip.algorithm` builds one.

    The optimiser takes the place of the rule's `Round.descend`. The timing, the codec and the outer
    step take that of its `Round.mix`.

    Attributes
    ----------
    gamma
        The share of a compressed exchange's correction that is applied, or None for the default.
    preset, options
        The name that it was built from, or None for a user's rule, and the options that changed it.
    """

    rule: Algorithm
    optimizer: Optimizer = field(default_factory=SGD)
    timing: Timing = field(default_factory=Timing)
    codec: Codec | None = None
    outer: OuterStep | None = None
    gamma: float | None = None
    preset: str | None = None
    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, algorithm: Algorithm) -> "Composed":
        """Return the parts of any algorithm. A user's own is a rule alone."""
        return algorithm if isinstance(algorithm, cls) else cls(algorithm)

    @property
    def name(self) -> str:
        """The text from which it can be built again."""
        return (self.preset or self.rule.name) + written(dict(self.options))

    @property
    def needs_every_node(self) -> bool:  # type: ignore[override]
        """Whether the rule or the codec keeps a state that balances across all nodes."""
        return self.rule.needs_every_node or self.feeds_back

    @property
    def brings_optimizer(self) -> bool:
        """Whether even a real rank applies its optimiser, to plain SGD."""
        return self.preset in ("momentum", "adam") or not self.optimizer.built_in

    @cached_property
    def built_in(self) -> bool:
        """Whether it has no code of the user's."""
        parts = filter(None, (self.optimizer, self.codec, self.outer))
        return bool(self.preset) and all(it.built_in for it in parts)

    @cached_property
    def reduces(self) -> bool:
        """Whether its exchanges are all-reduces."""
        return isinstance(self.rule, Reducing)

    @cached_property
    def feeds_back(self) -> bool:
        """Whether its codec sends differences, and so keeps a state."""
        return bool(self.codec and self.reduces) or self.codes_changes

    @cached_property
    def codes_changes(self) -> bool:
        """Whether a model that is encoded as it is would hide the progress between two exchanges.

        A message that is sent ahead has to be the model all the same.
        """
        rare = self.timing.every > 1 or self.timing.seconds or self.outer
        ahead = type(self.rule).early_message is not Algorithm.early_message
        return bool(self.codec and (not self.codec.precise or (rare and not ahead)))

    @cached_property
    def outlasts_round(self) -> bool:
        """Whether it has an outer step, a delay or fragments, which tie one round to later ones."""
        return bool(self.outer or self.timing.delay or self.timing.fragments > 1)

    @cached_property
    def depends_on_chunks(self) -> bool:
        """Whether an exchange may give another result chunk by chunk than on a whole fragment."""
        coded = self.codec and (self.reduces or not self.codec.by_entry)
        return bool(coded or (self.outer and not self.outer.built_in))

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        """Whether the rule is, and the optimiser keeps nothing for the model as a whole."""
        return self.rule.elementwise and isinstance(self.optimizer, SGD)

    @cached_property
    def staged(self) -> bool:
        """Whether an exchange is more than a product with W."""
        return bool(self.codec or self.outlasts_round)

    @property
    def in_place(self) -> bool:
        """Whether its rule hands the gradient to `Round.descend`, and needs no earlier value."""
        return isinstance(self.rule, DSGD | Overlap)

    @property
    def is_dsgd(self) -> bool:
        """Whether a round is ``W (x - eta g)``, which an engine may fuse."""
        return isinstance(self.rule, DSGD) and type(self.optimizer) is SGD and not self.staged

    def gossip(self, given: Gossip) -> Gossip:
        """Return the rule's gossip, if the other parts can work on it."""
        if isinstance(self.rule, Baseline) and self.timing.every > 1:
            given = replace(given, local_steps=1)
        gossip = self.rule.gossip(given)
        if self.codec:
            require_one_step(self, gossip, "pass a compressed message on")
        if self.timing.seconds and gossip.local_steps > 1:
            raise ValueError(
                f"The clock sets the local steps of {self.name}; leave local-steps out."
            )
        if self.timing.delay:
            require_one_step(self, gossip, "send a later step's message ahead")
        if self.codec and not self.codec.precise and not feedback.possible(gossip):
            raise ValueError(
                f"On random gossip {self.codec} needs two-way links, whose ends share a model to "
                f"code against, and {gossip.name} is directed; use its undirected form or bfloat16."
            )
        return gossip

    def require_elastic(self, gossip: Gossip) -> None:
        """Refuse a job that needs every node in every exchange."""
        require_symmetric(gossip)
        if self.rule.needs_every_node:
            raise ValueError(
                f"The state of {self.name} balances across all nodes, so one that left or lagged "
                "would bias the rest for good; use dsgd or diloco."
            )

    def split_codec(self) -> tuple["Composed", Codec | None]:
        """Return the other parts, and a codec of changes, which acts by link if nodes may go."""
        return (replace(self, codec=None), self.codec) if self.codes_changes else (self, None)

    def traffic(self, gossip: Gossip) -> Traffic:
        """Return what it sends on gossip that it has accepted."""
        return Traffic(gossip, self.timing, self.reduces)

    def messages_per_round(self, gossip: Gossip) -> float:
        """Return to how many neighbours a node sends a whole message in a round, on average."""
        return self.rule.messages_per_round(gossip) / self.timing.every

    def codec_copies(self, gossip: Gossip) -> int:
        """Return about how many models a node keeps for its codec."""
        if self.reduces or not (self.codec and self.feeds_back):
            return 2 * self.feeds_back
        return feedback.copies(self.codec, gossip, self.outer)

    def consensus_step(self, gossip: Gossip) -> float:
        """Return the share of an exchange's correction that its codec lets through."""
        if self.codec and self.feeds_back and not self.reduces:
            return self.gamma or feedback.scheme(self.codec, gossip, self.outer)[1]
        return 1.0

    def copies_under_way(self, gossip: Gossip) -> float:
        """Return about how many copies of a chunk a real rank holds while that is exchanged."""
        if self.reduces:
            return 4
        senders = gossip.schedule.degrees().max_degree
        if not self.codec or self.codec.precise:
            return 1 + senders
        in_place = self.timing.delay and not (self.outer and self.outer.rule == "local")
        return (not in_place) + (1 + senders) / 4

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Return the optimiser's grid."""
        return self.optimizer.step_sizes(self.rule.step_sizes(for_sgd))

    def start(self, x: Rows) -> State:
        """Return the rule's state, beside those of the other parts under their prefixes."""
        return self._called(self._start, x)

    def migrated(self, state: State) -> State:
        """Update a state of version 1, in which the optimiser's keys had no prefix."""
        return prefixed(state, OPTIMIZER) if self.brings_optimizer else state

    def early_message(self, x: Rows) -> Message | None:
        """Return the rule's message, as it will travel."""
        message = None if self.feeds_back else self._called(self.rule.early_message, x)
        is_model = getattr(message, "shape", None) == x.shape
        return self.codec(message) if self.codec and is_model else message

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round. On a real rank, the state may hold exchanges that are under way."""
        return self._called(self._step, x, gradient, state, now)

    def _start(self, x: Rows) -> State:
        own = self.rule.start(x)
        if self._bare:
            return own
        return own | prefixed(self.optimizer.start(x), OPTIMIZER) | Exchanges.start(self, x)

    def _step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        if self._bare:
            return _checked(self.rule, now.run(self.rule.step, x, gradient, state, now))
        parts = {key: v for key, v in state.items() if key.startswith((OPTIMIZER, PREFIX, RATES))}
        own = {key: v for key, v in state.items() if key not in parts}
        seen = _Parts(self, x, parts, now)
        x, own = _checked(self.rule, now.run(self.rule.step, x, gradient, own, seen))
        return x, own | (parts if now.overlaps else settled(parts))

    def _called(self, function: Callable[..., Any], x: Rows, *arguments: Any) -> Any:
        plain = self.built_in or not isinstance(x, np.ndarray)
        return function(x, *arguments) if plain else self._on_either(function, x, *arguments)

    @cached_property
    def _on_either(self) -> OnEither:
        return OnEither()

    @cached_property
    def _bare(self) -> bool:
        return type(self.optimizer) is SGD and not self.staged


def _checked(rule: Algorithm, result: Any) -> tuple[Rows, State]:
    if not isinstance(result, tuple):
        raise ValueError(f"The step of {rule.name} must return both x and the state.")
    return result


class _Parts(Round):
    """The round that a rule sees. It updates the parts' state that it is given."""

    def __init__(self, algorithm: Composed, x: Rows, state: State, now: Round) -> None:
        vars(self).update(vars(now))
        self._optimizer, self._state, self._now = algorithm.optimizer, state, now
        self._exchanges = Exchanges(algorithm, x, state, now) if algorithm.staged else None

    @property
    def exchanges(self) -> bool:
        return self._now.exchanges

    @property
    def edges(self) -> Edges:
        return self._now.edges

    def descend(self, x: Rows, direction: Rows) -> Rows:
        x, own = self._optimizer.descend(x, direction, within(self._state, OPTIMIZER), self._now)
        self._state |= prefixed(own, OPTIMIZER)
        return x

    def mix(self, *messages: Message) -> Any:
        if self._exchanges:
            return one_or_all(list(map(self._exchanges.mix, messages)))
        return self._now.mix(*messages)

    def add_correction(self, x: Rows, message: Message) -> Rows:
        return (self._exchanges or self._now).add_correction(x, message)

    def start_correction(self, message: Message) -> Handle:
        return (self._exchanges or self._now).start_correction(message)

    def start_swap(self, message: Message) -> Handle:
        if self._exchanges:
            self._exchanges.refuse("uses swap")
        return self._now.start_swap(message)
