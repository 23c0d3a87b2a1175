"""The parts of an algorithm, and what follows from their choice."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.options import written
from eigengossip.algorithms.parts import feedback
from eigengossip.algorithms.parts.codecs import Codec
from eigengossip.algorithms.parts.optimizers import SGD, Optimizer
from eigengossip.algorithms.parts.outer import OuterStep
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.rules.dsgd import DSGD, Overlap, Reducing
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class Composition(Algorithm):
    """The parts. `Composed` runs them.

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
