"""How non-IID a partition makes the nodes' data, in terms of a sample of the examples."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.problems.linear.problem import LinearProblem

_ROWS = 6000  # with repeats, if there are fewer examples
_QUANTILES = 32  # which stand in for classes
_SPLITS = 64


class Groups(NamedTuple):
    """A sample of the examples, in groups that the partition treats alike: classes, or nodes.

    Attributes
    ----------
    mixes
        Each node's share of each group, less the mean share, for each of some seeds. There is one
        if the seed does not matter.
    chance
        The share of the variance within groups that shows in a node's mean gradient.
    """

    examples: Indices
    means: Sparse
    weights: Array
    mixes: Array
    chance: float

    @classmethod
    def of(cls, problem: LinearProblem, n: int) -> "Groups":
        """Group the examples, and see how seeds partition the groups."""
        partition, targets = problem.partition, problem.dataset.train.targets
        count, first = len(targets), partition.split(targets, n, 0)
        chance, mixes = 0.0, (np.eye(n) - 1 / n)[None] if partition.given else np.zeros((1, n, 1))
        examples = np.resize(np.random.default_rng(0).permutation(count), _ROWS)
        examples = examples[: _ROWS // count * count or _ROWS]
        labels = np.zeros(len(examples), int)
        if partition.given:
            times = max(1, _ROWS // len(first.order))
            examples, labels = (
                np.repeat(first.order, times),
                np.repeat(range(n), times * first.sizes),
            )
        elif partition.kind != "shared":
            chance = (n - 1) / count
        if partition.kind in ("sorted", "shards", "dirichlet"):
            ranks = targets.reshape(count, -1)[:, 0].argsort().argsort()
            every = targets if targets.ndim == 1 else ranks * _QUANTILES // count
            seeds = range(1 if partition.kind == "sorted" else 1 + _SPLITS * 16 // max(n, 16))
            splits = (partition.split(targets, n, seed) for seed in seeds)
            held = np.array([_counts(every[it.order], it.sizes, every.max() + 1) for it in splits])
            labels, mixes = every[examples], held - held.mean(axis=1, keepdims=True)
        sizes = np.bincount(labels, minlength=mixes.shape[2])
        weighed = partition.given and first.scales is not None
        scales = (first.scales if weighed else 1) / sizes.clip(1)
        means = sparse.csr_array(
            (scales[labels], (labels, np.arange(len(labels)))), (len(sizes), len(labels))
        )
        weights = np.full(len(sizes), 1 / n) if partition.given else sizes / len(labels)
        return cls(examples, means, weights, mixes, chance)

    @property
    def placed(self) -> Array | None:
        """The mixes, if the same node holds the same groups in every seed."""
        return self.mixes[0] if len(self.mixes) == 1 and self.mixes.any() else None

    def driving(self, second: Array, pulls: Array) -> tuple[Array, Array, Array]:
        """Split a gradient's variance: within nodes, between them by chance, and by their mixes.

        ``pulls`` are the groups' mean gradients, less the mean of all.
        """
        seeds, n, _ = self.mixes.shape
        spread = np.tensordot(self.mixes, self.mixes, ((0, 1), (0, 1))) / (seeds * n)
        non_iid = np.vecdot(pulls.T, pulls.T @ spread)
        chance = self.chance * (second - self.weights @ pulls**2).clip(0)
        return (second - non_iid - chance).clip(0), chance, non_iid


def _counts(labels: Indices, sizes: Indices, groups: int) -> Array:
    cells = np.repeat(np.arange(len(sizes)), sizes) * groups + labels
    return np.bincount(cells, minlength=len(sizes) * groups).reshape(-1, groups) / sizes[:, None]
