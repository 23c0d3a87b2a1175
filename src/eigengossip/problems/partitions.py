"""Which training examples each node holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import choice, number, whole
from eigengossip.io.fingerprints import fingerprint

_DEFAULTS = {"shared": None, "iid": None, "sorted": None, "shards": 2, "dirichlet": 0.1}
_BINS = 10  # quantiles that stand in for classes when targets are real values


class Shares(NamedTuple):
    """Node ``i`` holds the examples ``order[starts[i] : starts[i] + sizes[i]]``.

    Attributes
    ----------
    scales
        The factor on each node's loss, or None if all are 1. Their mean is 1.
    """

    order: Indices
    starts: Indices
    sizes: Indices
    shuffle: bool = False
    scales: Array | None = None

    def of(self, node: int) -> Indices:
        """Return the examples of one node."""
        return self.order[self.starts[node] : self.starts[node] + self.sizes[node]]

    def minibatches(self, seed: int, rounds: Indices, size: int) -> Indices:
        """Draw examples in an array of shape ``(rounds, nodes, size)``."""
        n, sizes = len(self.sizes), self.sizes[:, None]
        t, node, slot = np.ix_(rounds, np.arange(n), np.arange(size))
        if not self.shuffle:
            picks = draws.integers(sizes, seed, Purpose.MINIBATCH, t, node, slot)
        elif self.starts.any():
            epoch, place = np.divmod(t * size + slot, sizes)
            picks = draws.shuffled(place, sizes, seed, Purpose.MINIBATCH, epoch, node)
        else:  # All hold the same examples, and share each pass over them.
            epoch, place = np.divmod((t * n + node) * size + slot, sizes)
            picks = draws.shuffled(place, sizes, seed, Purpose.MINIBATCH, epoch)
        return self.order[self.starts[:, None] + picks]


@dataclass(frozen=True)
class Partition:
    """A way to split examples among nodes. See `partition`.

    A named one gives every node the same number, give or take one for each shard, so the mean of
    the nodes' losses is the loss on the whole training set.
    """

    kind: str
    parameter: float | None = None
    shuffle: bool = False
    weigh: str = "nodes"
    given: tuple[Indices, ...] = field(default=(), compare=False, repr=False)
    digest: str = ""

    @classmethod
    def parse(cls, text: str) -> "Partition":
        """Read ``shared``, ``iid``, ``sorted``, ``shards:2`` or ``dirichlet:0.1``."""
        head, comma, option = text.rpartition(",")
        if comma and option.strip().isalpha():
            choice("option of a partition", option, ["shuffle"])
            return replace(cls.parse(head), shuffle=True)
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
        text = self.kind if self.parameter is None else f"{self.kind}:{self.parameter:g}"
        if self.given:
            text = f"{len(self.given)} given shares ({self.digest}), weighing {self.weigh}"
        return text + ",shuffle" * self.shuffle

    def weights(self, count: int) -> Array | None:
        """Return the weight of each of so many examples in the loss, or None if all are 1."""
        if not self.given:
            return None
        shares = self._as_given(count)
        each = (1 if shares.scales is None else shares.scales) * count / len(self.given)
        weights = np.bincount(shares.order, np.repeat(each / shares.sizes, shares.sizes), count)
        return None if np.allclose(weights, 1) else weights

    def split(self, targets: Array, n: int, seed: int) -> Shares:
        """Partition the examples with these targets among ``n`` nodes."""
        if self.given and len(self.given) != n:
            raise ValueError(
                f"The partition lists the examples of {len(self.given):,} nodes, and the topology "
                f"has {n:,}; give one array of indices for each node."
            )
        shares = self._as_given(len(targets)) if self.given else self._drawn(targets, n, seed)
        return shares._replace(shuffle=self.shuffle)

    def _as_given(self, count: int) -> Shares:
        order, sizes = np.concatenate(self.given), np.array(list(map(len, self.given)))
        if order.max() >= count:
            raise ValueError(
                f"The partition has the index {order.max():,}, and there are {count:,} training "
                "examples; number them as in load_data(data).train."
            )
        scales = sizes / sizes.mean() if self.weigh == "examples" else None
        return Shares(order, np.cumsum(sizes) - sizes, sizes, scales=scales)

    def _drawn(self, targets: Array, n: int, seed: int) -> Shares:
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
            supply = np.bincount(
                targets if targets.ndim == 1 else np.arange(count) * _BINS // count
            )
            counts = _dirichlet_counts(supply, np.diff(bounds), self.parameter or 0, seed)
            owners = np.repeat(np.tile(np.arange(n), len(supply)), counts.T.ravel())
        sizes = np.bincount(owners, minlength=n)
        return Shares(order[np.argsort(owners, kind="stable")], np.cumsum(sizes) - sizes, sizes)


#: A name, an array of indices for each node, or the result of `partition`.
Partitions: TypeAlias = str | Iterable[ArrayLike] | Partition


def partition(given: Partitions, *, weigh: str | None = None, shuffle: bool = False) -> Partition:
    """Return a way to split the training examples, for the ``partition`` of a problem.

    Parameters
    ----------
    given
        A name, as for `logistic`, or for each node the indices of its examples. The shares may
        differ in size, overlap, and leave examples out.
    weigh
        With ``nodes``, the default, the loss is the mean of the nodes' own losses, as in the paper.
        With ``examples``, it is the mean over all that they hold, so a node's gradient is scaled by
        its share's size.
    shuffle
        Pass over a node's examples in a new order each time, and not draw them with replacement.

    Examples
    --------
    >>> partition([[0], [1, 2, 3]]).weights(4).round(2)
    array([2.  , 0.67, 0.67, 0.67])
    """
    weigh = None if weigh is None else choice("value of weigh", weigh, ("nodes", "examples"))
    if isinstance(given, Partition):
        weigh = weigh if weigh and given.given else given.weigh  # Named shares are of one size.
        return replace(given, weigh=weigh, shuffle=given.shuffle or shuffle)
    if isinstance(given, str):
        return partition(Partition.parse(given), shuffle=shuffle)
    if isinstance(given, Mapping) and set(given) == set(range(len(given))):
        given = [given[node] for node in range(len(given))]
    shares = tuple(map(np.array, given)) if isinstance(given, Iterable) else ()
    for node, own in enumerate(shares or [np.empty(0)]):
        if own.ndim != 1 or not len(own) or own.dtype.kind not in "iu" or own.min() < 0:
            raise ValueError(
                f"A partition needs a list of indices from 0 up for each node, and that of node "
                f"{node} is {'empty' if not own.size else 'none'}; for a mask, use np.flatnonzero."
            )
    shares = tuple(own.astype(np.int64) for own in shares)
    return Partition(
        "given", None, bool(shuffle), weigh or "nodes", shares, fingerprint(shares)[:16]
    )


def sampled(weights: Array, *counters: ArrayLike) -> Indices:
    """Return fixed examples to evaluate on, which come in proportion to their weights."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals, totals[-1] * draws.uniform(0, Purpose.EVALUATION, *counters))


def _dirichlet_counts(supply: Indices, quotas: Indices, alpha: float, seed: int) -> Indices:
    """Fill each node's quota from a class mix of its own, drawn from Dirichlet(alpha).

    When a class runs out, the node turns to the others in its mix. So nothing is redrawn, no node
    is empty and no example is lost.
    """
    generator = np.random.default_rng([seed, Purpose.PARTITION])
    concentration = np.maximum(
        min(alpha, 1e12) * np.count_nonzero(supply) * supply / supply.sum(), 1e-12
    )
    # Gamma(a) = Gamma(a + 1) U^(1/a), kept in logarithms, since it underflows for small a.
    shape = len(quotas), len(supply)
    log_mixes = np.log(generator.gamma(concentration + 1, size=shape))
    log_mixes -= generator.exponential(size=shape) / concentration
    counts, left = np.zeros(shape, np.int64), supply.copy()
    for node in generator.permutation(len(quotas)):
        while wanted := quotas[node] - counts[node].sum():
            log_mix = np.where(left > 0, log_mixes[node], -np.inf)
            mix = np.exp(log_mix - log_mix.max())
            taken = np.minimum(generator.multinomial(wanted, mix / mix.sum()), left)
            counts[node] += taken
            left -= taken
    return counts
