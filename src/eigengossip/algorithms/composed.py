"""A rule with its other parts, which act on what the rule asks of its round."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm, require_one_step
from eigengossip.algorithms.composition import Composition
from eigengossip.algorithms.exchanges import PREFIX, RATES, Exchanges, settled
from eigengossip.algorithms.on_tensors import OnEither
from eigengossip.algorithms.parts import feedback
from eigengossip.algorithms.parts.codecs import Codec
from eigengossip.algorithms.parts.optimizers import SGD
from eigengossip.algorithms.round import Handle, Message, Round, WrappedRound, one_or_all
from eigengossip.algorithms.rows import Rows, State, prefixed, within
from eigengossip.algorithms.rules.dsgd import Baseline
from eigengossip.algorithms.traffic import Traffic
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import require_symmetric

#: What the keys of the optimiser's state start with.
OPTIMIZER = "optimizer."


@dataclass(frozen=True)
class Composed(Composition):
    """An algorithm made of parts. `eigengossip.algorithm` builds one.

    The optimiser takes the place of the rule's `Round.descend`. The timing, the codec and the outer
    step take that of its `Round.mix`.
    """

    @classmethod
    def of(cls, algorithm: Algorithm) -> "Composed":
        """Return the parts of any algorithm. A user's own is a rule alone."""
        return algorithm if isinstance(algorithm, cls) else cls(algorithm)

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
        seen = _ComposedRound(self, x, parts, now)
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


class _ComposedRound(WrappedRound):
    """The round that a rule sees. It updates the parts' state that it is given."""

    def __init__(self, algorithm: Composed, x: Rows, state: State, now: Round) -> None:
        super().__init__(now)
        self._optimizer, self._state = algorithm.optimizer, state
        self._exchanges = Exchanges(algorithm, x, state, now) if algorithm.staged else None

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
