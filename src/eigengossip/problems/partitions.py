"""Which training examples each node holds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import choice, number, whole

_DEFAULTS = {"shared": None, "iid": None, "sorted": None, "shards": 2, "dirichlet": 0.1}
_BINS = 10  # quantiles that stand in for classes when targets are real values


class Shares(NamedTuple):
    """Node ``i`` holds the examples ``order[starts[i] : starts[i] + sizes[i]]``."""

    order: Indices
    starts: Indices
    sizes: Indices

    def of(self, node: int) -> Indices:
        """Return the examples of one node."""
        return self.order[self.starts[node] : self.starts[node] + self.sizes[node]]

    def minibatches(self, seed: int, rounds: Indices, size: int) -> Indices:
        """Draw examples with replacement, in an array of shape ``(rounds, nodes, size)``."""
        counters = np.ix_(rounds, np.arange(len(self.sizes)), np.arange(size))
        picks = draws.integers(self.sizes[:, None], seed, Purpose.MINIBATCH, *counters)
        return self.order[self.starts[:, None] + picks]


@dataclass(frozen=True)
class Partition:
    """A way to deal examples to nodes.

    Every node gets the same number, give or take one for each shard, so the mean of the nodes'
    losses is the loss on the whole training set.
    """

    kind: str
    parameter: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Partition":
        """Read ``shared``, ``iid``, ``sorted``, ``shards:2`` or ``dirichlet:0.1``."""
        word, _, given = text.partition(":")
        kind = choice("partition", word, _DEFAULTS)
        if not given:
            return cls(kind, _DEFAULTS[kind])
        if _DEFAULTS[kind] is None:
            raise ValueError(f"The partition {kind} takes no number; write just {kind}.")
        try:
            value: object = int(given) if kind == "shards" else float(given)
        except ValueError:
            value = given
        if kind == "shards":
            return cls(kind, whole("The number of shards", value))
        return cls(kind, number("Dirichlet's alpha", value, positive=True))

    def __str__(self) -> str:
        return self.kind if self.parameter is None else f"{self.kind}:{self.parameter:g}"

    def deal(self, targets: Array, n: int, seed: int) -> Shares:
        """Deal the examples with these targets to ``n`` nodes."""
        count = len(targets)
        if self.kind == "shared":
            return Shares(np.arange(count), np.zeros(n, np.int64), np.full(n, count))
        each = int(self.parameter or 1) if self.kind == "shards" else 1
        if n * each > count:
            raise ValueError(
                f"The partition {self} needs at least {n * each:,} training examples for {n:,} "
                f"nodes, and there are {count:,}; use fewer nodes, more data or the shared "
                "partition."
            )
        order = draws.permutation(count, seed, Purpose.PARTITION, 0)
        if self.kind != "iid":
            key = targets if targets.ndim == 1 else targets[:, 0]
            order = order[np.argsort(key[order], kind="stable")]
        bounds = np.arange(n * each + 1) * count // (n * each)
        owners: Indices = np.repeat(np.arange(n * each), np.diff(bounds))
        if self.kind == "shards":
            owners = draws.permutation(n * each, seed, Purpose.PARTITION, 1)[owners] // each
        elif self.kind == "dirichlet":
            stock = np.bincount(targets if targets.ndim == 1 else np.arange(count) * _BINS // count)
            counts = _dirichlet_counts(stock, np.diff(bounds), self.parameter or 0, seed)
            owners = np.repeat(np.tile(np.arange(n), len(stock)), counts.T.ravel())
        sizes = np.bincount(owners, minlength=n)
        return Shares(order[np.argsort(owners, kind="stable")], np.cumsum(sizes) - sizes, sizes)


def _dirichlet_counts(stock: Indices, quotas: Indices, alpha: float, seed: int) -> Indices:
    """Fill each node's quota from a class mix of its own, drawn from Dirichlet(alpha).

    When a class runs out, the node turns to the others in its mix. So nothing is redrawn, no node
    is empty and no example is lost.
    """
    generator = np.random.default_rng([seed, Purpose.PARTITION])
    concentration = np.maximum(
        min(alpha, 1e12) * np.count_nonzero(stock) * stock / stock.sum(), 1e-12
    )
    # Gamma(a) = Gamma(a + 1) U^(1/a), kept in logarithms, since it underflows for small a.
    shape = len(quotas), len(stock)
    tastes = np.log(generator.gamma(concentration + 1, size=shape))
    tastes -= generator.exponential(size=shape) / concentration
    counts, left = np.zeros(shape, np.int64), stock.copy()
    for node in generator.permutation(len(quotas)):
        while wanted := quotas[node] - counts[node].sum():
            taste = np.where(left > 0, tastes[node], -np.inf)
            mix = np.exp(taste - taste.max())
            taken = np.minimum(generator.multinomial(wanted, mix / mix.sum()), left)
            counts[node] += taken
            left -= taken
    return counts
