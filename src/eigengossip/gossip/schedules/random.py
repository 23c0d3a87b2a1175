"""Random schedules: each step draws its matrix from the seed and the step's number alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import components
from eigengossip.gossip.schedules.periodic import Degrees, Schedule, Shifts


@dataclass(frozen=True, eq=False)
class RandomLinks(Schedule):
    """Groups of links that are switched on independently of each other.

    The weight of a link that is off returns to the diagonal at both ends.

    Attributes
    ----------
    links, weights, groups
        For each link: its two nodes, its weight when on, and the number of its group.
    probabilities
        For each group, the chance that it is on.
    """

    links: Indices
    weights: Array
    groups: Indices
    probabilities: Array

    def mixing(self, t: int, seed: int) -> Mixing:
        """Draw the groups that are on."""
        chance = draws.uniform(seed, Purpose.GOSSIP, t, np.arange(len(self.probabilities)))
        on = (chance < self.probabilities)[self.groups]
        return Mixing.from_links(self.network.n, self.links[on], self.weights[on])

    def degrees(self) -> Degrees:
        """Count the messages that arrive on average, and the degree with every group on."""
        messages = 2 * self.probabilities[self.groups].sum() / self.network.n
        return Degrees(float(messages), int(np.bincount(self.links.ravel(), minlength=1).max()))

    @cached_property
    def connected(self) -> bool:
        """Whether the links that can be on join every node to every other."""
        return not self.components().any()

    def components(self) -> Indices:
        """Return the components of the links that can be on."""
        used = self.probabilities[self.groups] * self.weights != 0
        return components(self.network.n, self.links[used])


@dataclass(frozen=True, eq=False)
class RandomMatching(Schedule):
    """Nodes pair up uniformly at random and average. If ``n`` is odd, one sits out."""

    def mixing(self, t: int, seed: int) -> Mixing:
        """Draw the pairs."""
        n = self.network.n
        order = draws.permutation(n, seed, Purpose.GOSSIP, t)
        return Mixing.from_links(n, order[: n // 2 * 2].reshape(-1, 2), 0.5)

    def degrees(self) -> Degrees:
        """Count one message for each node that has a partner."""
        n = self.network.n
        return Degrees(n // 2 * 2 / n, min(1, n - 1))


@dataclass(frozen=True, eq=False)
class EquiDyn(Schedule):
    """One peer a step, at an offset drawn from ``1 .. n - 1`` (Song et al., 2022).

    If directed, node ``i`` hears from ``i + offset``. If not, a walk from a random node pairs
    ``i`` with ``i + offset`` whenever both are free.
    """

    weight: float
    directed: bool

    def mixing(self, t: int, seed: int) -> Mixing:
        """Draw the offset and the start of the walk."""
        n = self.network.n
        below, start = draws.integers([n - 1, n], seed, Purpose.GOSSIP, t, np.arange(2)).tolist()
        if self.directed:
            return Shifts(np.array([below + 1]), np.array([self.weight])).mixing(n)
        return Mixing.from_links(n, (walk_pairs(n, below + 1) + start) % n, self.weight)

    def degrees(self) -> Degrees:
        """Count one message for each node that has a partner."""
        n = self.network.n
        if self.directed:
            return Degrees(1.0, 1)
        pairs = 0
        for start in range(1, n, 2**16):
            pairs += int(pair_counts(n, np.arange(start, min(start + 2**16, n))).sum())
        return Degrees(2 * pairs / (n * (n - 1)), 1)

    @property
    def symmetric(self) -> bool:
        """Whether nodes talk in pairs."""
        return not self.directed or self.network.n == 2


def walk_pairs(n: int, offset: int) -> Indices:
    """Return the pairs made by a walk from node 0 that joins ``i`` to ``i + offset`` if it can."""
    if 2 * offset <= n:  # Blocks of `offset` nodes take turns to reach forward.
        tails = np.arange(n - offset)
        tails = tails[tails // offset % 2 == 0]
    else:  # The first block reaches forward. Then every other one wraps round to the one before.
        block = n - offset
        tails = np.arange(offset)
        tails = tails[tails // block % 2 == 0]
    return np.column_stack([tails, (tails + offset) % n])


def pair_counts(n: int, offsets: Indices) -> Indices:
    """Return how many pairs `walk_pairs` makes at each offset."""
    block = np.minimum(offsets, n - offsets)
    doubles, rest = np.divmod(n - block, 2 * block)
    return doubles * block + np.minimum(rest, block)
