"""D-SGD for slow links: with half the bytes, or with messages that travel during the gradient."""

from dataclasses import dataclass

from eigengossip.algorithms import compression
from eigengossip.algorithms.base import Algorithm, Encoded, Round, Rows, State, require_one_step
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class Bfloat16(Algorithm):
    """Send 16 bits of each number: ``h = x - eta g;  x <- h + (W - I) round(h)``.

    Only the pull between nodes is rounded, so the mean and the smallest updates are kept.
    """

    label = "bfloat16"

    def gossip(self, given: Gossip) -> Gossip:
        """Accept one gossip step a round."""
        return require_one_step(self, super().gossip(given), "pass a compressed message on")

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        x = now.descend(x, gradient)
        return now.nudge(x, compression.bfloat16(x)), state


@dataclass(frozen=True)
class Overlap(Algorithm):
    """Average the parameters at which the gradient is taken: ``x <- W x - eta g``.

    A node's message does not depend on its gradient, so the two can be under way together.
    """

    label = "overlap"

    def gossip(self, given: Gossip) -> Gossip:
        """Accept one gossip step a round."""
        return require_one_step(self, super().gossip(given), "send a later step's message ahead")

    def ahead(self, x: Rows) -> Rows | Encoded:
        """Return the parameters."""
        return x

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        message = self.ahead(x)
        return now.nudge(now.descend(x, gradient), message), state


@dataclass(frozen=True)
class OverlapBfloat16(Overlap):
    """Both: ``x <- x - eta g + (W - I) round(x)``."""

    label = "overlap-bfloat16"

    def ahead(self, x: Rows) -> Rows | Encoded:
        """Return the rounded parameters."""
        return compression.bfloat16(x)
