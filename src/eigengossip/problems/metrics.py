"""What is measured on the nodes, and when."""

import math
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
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
#: Those that are measured on request, by a task's method of that name, from an engine's state.
OPTIONAL = ("gradient_norm", "node_accuracy", "distance_to_optimum")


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
    extra
        The further metrics that were asked for, by name.
    """

    test_loss: float = math.nan
    extra: Mapping[str, float] = MappingProxyType({})

    def __new__(
        cls,
        train_loss: float,
        node_loss: float,
        consensus_error: float,
        test_accuracy: float,
        test_loss: float = math.nan,
        extra: Mapping[str, float] | None = None,
    ) -> Self:
        """Hold the measurements."""
        metrics = super().__new__(cls, train_loss, node_loss, consensus_error, test_accuracy)
        metrics.test_loss, metrics.extra = test_loss, dict(extra or {})
        return metrics

    @classmethod
    def of(cls, named: Mapping[str, float]) -> "Metrics":
        """Undo `named`. Older files lack the test loss."""
        extra = {name: value for name, value in named.items() if name not in NAMES}
        return cls(**{name: named.get(name, math.nan) for name in NAMES}, extra=extra)

    def named(self) -> dict[str, float]:
        """Return every metric by its name."""
        return {name: getattr(self, name) for name in NAMES} | dict(self.extra)

    def among(self, share: float) -> "Metrics":
        """Return the metrics of a share of the nodes, if all other nodes hold the mean model."""
        excess, spread = (self.node_loss - self.train_loss) / share, self.consensus_error / share
        changed = {"node_loss": self.train_loss + excess, "consensus_error": spread}
        return self if share == 1 else Metrics.of(self.named() | changed)

    def sound(self, ceiling: float) -> bool:
        """Return whether the run has not diverged, given the highest node loss that it may have."""
        return bool(self.node_loss <= ceiling and np.isfinite(self.consensus_error))

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, test_loss={self.test_loss!r})"


class Curve(_Curve):
    """Each of the `Metrics` after each of some numbers of ``rounds``, as arrays of equal length."""

    #: The further metrics that were asked for, by name.
    extra: Mapping[str, Array] = MappingProxyType({})

    @cached_property
    def test_loss(self) -> Array:
        """NaN, unless it was measured."""
        return np.full(len(self.rounds), math.nan)

    @classmethod
    def of(cls, points: dict[int, Metrics]) -> "Curve":
        """Collect measurements by round."""
        rows = [each.named() for each in points.values()]
        named = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
        curve = cls(np.array(list(points)), *map(named.pop, _Metrics._fields))
        curve.test_loss, curve.extra = named.pop("test_loss"), named
        return curve

    def named(self) -> dict[str, Array]:
        """Return every metric by its name."""
        return {name: getattr(self, name) for name in NAMES} | dict(self.extra)

    def points(self) -> dict[int, Metrics]:
        """Undo `of`."""
        named = {name: values.tolist() for name, values in self.named().items()}
        return {
            rounds: Metrics.of({name: values[k] for name, values in named.items()})
            for k, rounds in enumerate(self.rounds.tolist())
        }

    @property
    def final(self) -> Metrics:
        """The last measurements."""
        return Metrics.of({name: float(values[-1]) for name, values in self.named().items()})


def evaluation_rounds(rounds: int, count: int, every: int = 1) -> list[int]:
    """Return 0 and up to ``count`` later rounds, closer together early on, where curves bend.

    All but the last are multiples of ``every``, so that they fall alike between two exchanges.

    >>> evaluation_rounds(100, 5), evaluation_rounds(110, 3, every=25)
    ([0, 4, 16, 36, 64, 100], [0, 25, 50, 110])
    """
    turns = -(-rounds // every)
    count = min(count, turns)
    return [min(rounds, every * max(k, turns * k * k // count**2)) for k in range(count + 1)]
