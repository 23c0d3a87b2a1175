"""What is measured on the nodes, and when."""

from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array, Indices


class Metrics(NamedTuple):
    """How the nodes are doing. A number that does not apply is NaN.

    Attributes
    ----------
    train_loss
        f at the mean of the nodes' parameters, over the whole training set.
    node_loss
        The mean over nodes of f at each node's own parameters. On data, its excess over the train
        loss is estimated from a fixed sample.
    consensus_error
        ``(1/n) sum_i ||x_i - mean||^2``.
    test_accuracy
        The share of the test set that the mean model classifies correctly.
    """

    train_loss: float
    node_loss: float
    consensus_error: float
    test_accuracy: float

    def sound(self, ceiling: float) -> bool:
        """Return whether the run has not diverged, given the highest node loss that it may have."""
        return bool(self.node_loss <= ceiling and np.isfinite(self.consensus_error))


class Curve(NamedTuple):
    """Each of the `Metrics` after each of some numbers of ``rounds``, as arrays of equal length."""

    rounds: Indices
    train_loss: Array
    node_loss: Array
    consensus_error: Array
    test_accuracy: Array

    @classmethod
    def of(cls, points: dict[int, Metrics]) -> "Curve":
        """Collect measurements by round."""
        return cls(np.array(list(points)), *np.array(list(points.values()), float).T)

    @property
    def final(self) -> Metrics:
        """The last measurements."""
        return Metrics(*(float(values[-1]) for values in self[1:]))


def evaluation_rounds(rounds: int, count: int) -> list[int]:
    """Return 0 and up to ``count`` later rounds, closer together early on, where curves bend.

    >>> evaluation_rounds(100, 5)
    [0, 4, 16, 36, 64, 100]
    """
    count = min(count, rounds)
    return [max(k, rounds * k * k // count**2) for k in range(count + 1)]
