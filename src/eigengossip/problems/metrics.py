"""What is measured on the nodes, and when."""

import math
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from eigengossip.core.arrays import Array, Indices


class _Metrics(NamedTuple):
    train_loss: float
    node_loss: float
    consensus_error: float
    test_accuracy: float


class _Curve(NamedTuple):
    rounds: Indices
    train_loss: Array
    node_loss: Array
    consensus_error: Array
    test_accuracy: Array


#: Every metric. Programs unpack the first four, so the later ones are attributes alone.
NAMES = (*_Metrics._fields, "test_loss")


class Metrics(_Metrics):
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
    test_accuracy, test_loss
        On the test set, the share that the mean model classifies correctly, and its loss without
        ``l2``. The loss is not among the tuple's items.
    """

    test_loss: float = math.nan

    def __new__(
        cls,
        train_loss: float,
        node_loss: float,
        consensus_error: float,
        test_accuracy: float,
        test_loss: float = math.nan,
    ) -> Self:
        """Hold the measurements."""
        metrics = super().__new__(cls, train_loss, node_loss, consensus_error, test_accuracy)
        metrics.test_loss = test_loss
        return metrics

    def named(self) -> dict[str, float]:
        """Return every metric by its name."""
        return {name: getattr(self, name) for name in NAMES}

    def sound(self, ceiling: float) -> bool:
        """Return whether the run has not diverged, given the highest node loss that it may have."""
        return bool(self.node_loss <= ceiling and np.isfinite(self.consensus_error))

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, test_loss={self.test_loss!r})"


class Curve(_Curve):
    """Each of the `Metrics` after each of some numbers of ``rounds``, as arrays of equal length."""

    @cached_property
    def test_loss(self) -> Array:
        """NaN, unless it was measured."""
        return np.full(len(self.rounds), math.nan)

    @classmethod
    def of(cls, points: dict[int, Metrics]) -> "Curve":
        """Collect measurements by round."""
        *columns, test_loss = np.array(
            [[*each.named().values()] for each in points.values()], float
        ).T
        curve = cls(np.array(list(points)), *columns)
        curve.test_loss = test_loss
        return curve

    def points(self) -> dict[int, Metrics]:
        """Undo `of`."""
        rows = zip(*(getattr(self, name).tolist() for name in ("rounds", *NAMES)), strict=True)
        return {rounds: Metrics(*values) for rounds, *values in rows}

    @property
    def final(self) -> Metrics:
        """The last measurements."""
        return Metrics(*(float(getattr(self, name)[-1]) for name in NAMES))


def evaluation_rounds(rounds: int, count: int, every: int = 1) -> list[int]:
    """Return 0 and up to ``count`` later rounds, closer together early on, where curves bend.

    All but the last are multiples of ``every``, so that they fall alike between two exchanges.

    >>> evaluation_rounds(100, 5), evaluation_rounds(110, 3, every=25)
    ([0, 4, 16, 36, 64, 100], [0, 25, 50, 110])
    """
    turns = -(-rounds // every)
    count = min(count, turns)
    return [min(rounds, every * max(k, turns * k * k // count**2)) for k in range(count + 1)]
