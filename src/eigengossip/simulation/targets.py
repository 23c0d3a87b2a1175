"""What a run is judged by: a final metric, or its cost to reach a target."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from eigengossip.algorithms.options import value_of
from eigengossip.core.arrays import Array

COSTS = ("rounds_to_target", "bytes_to_target", "seconds_to_target")


class Target(NamedTuple):
    """A value that a metric must fall to, or rise to."""

    metric: str
    value: float
    above: bool

    @classmethod
    def parse(cls, text: str, names: Collection[str]) -> "Target":
        """Read one, for some metrics.

        >>> Target.parse("Test-Accuracy > 90%", ["test_accuracy"])
        Target(metric='test_accuracy', value=0.9, above=True)
        """
        found = re.fullmatch(
            r"(.+?) *([<>])=? *(-?[\d.]+(?:e[-+]?\d+)?) *(%?)", str(text).strip(), re.I
        )
        if not found or isinstance(limit := value_of(found[3]), str):
            raise ValueError(
                f"Write a target as train_loss<0.1 or test_accuracy>0.9, not {text!r}."
            )
        metric, limit = name_among(found[1], names), limit / (100 if found[4] else 1)
        if metric in ("test_accuracy", "node_accuracy") and limit > 1:
            raise ValueError(f"An accuracy is from 0 to 1; write {limit / 100:g} or {limit:g}%.")
        return cls(metric, limit, found[2] == ">")

    def met(self, values: ArrayLike) -> Array:
        """Return whether each value is at the target, or beyond it."""
        return (np.greater_equal if self.above else np.less_equal)(values, self.value)

    def __str__(self) -> str:
        return f"{self.metric}{'>' if self.above else '<'}{self.value!r}"


def name_among(written: str, names: Collection[str]) -> str:
    """Return the metric that is meant, whatever the letter case or the separator."""
    known = {re.sub(r"[-_ ]", "", name.lower()): name for name in names}
    if written in names:
        return written
    if (found := known.get(re.sub(r"[-_ ]", "", str(written).lower()))) is None:
        raise ValueError(f"The sweep has no {written}; choose from {', '.join(known.values())}.")
    return found


def criterion(text: str, names: Collection[str]) -> tuple[str, int]:
    """Return what to tune by, and the sign that makes lower better. An accuracy is maximised.

    >>> criterion("test accuracy", ["test_accuracy"]), criterion("max:norm", ["norm"])
    (('test_accuracy', -1), ('norm', -1))
    """
    way, name = re.fullmatch(r"(?:(min|max):)?(.*)", str(text).strip(), re.I | re.S).groups()  # type: ignore[union-attr]
    name = name_among(name, names)
    return name, -1 if (way.lower() == "max" if way else "accuracy" in name) else 1
