"""Whose model prevails when two nodes meet that have not trained together."""

from collections.abc import Sequence
from typing import NamedTuple

_NEAR = 0.01


class Standing(NamedTuple):
    """Where a model stands.

    Attributes
    ----------
    work
        The steps of all nodes that have gone into it: each step adds the nodes that are present.
    node, company
        Whose it is or was, and the nodes that were present with it.
    origin
        A digest of its weights, if it has never been trained.
    """

    rounds: int
    work: int
    node: int
    company: Sequence[int]
    origin: str = ""

    def fits(self, other: "Standing") -> bool:
        """Return whether the two are of one job at one moment, so that each keeps its own."""
        together = self.node in other.company or other.node in self.company  # One may have left.
        apart = abs(self.work - other.work) - len({*self.company, *other.company})
        together &= apart <= _NEAR * self.work  # By the clock, one round comes at different times.
        return together and (self.rounds, self.origin) == (other.rounds, other.origin)

    @property
    def merit(self) -> tuple[int, int, int]:
        """What decides between two that do not fit: the greater prevails."""
        return self.work, self.rounds, -self.node
