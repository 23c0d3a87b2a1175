"""The loss of a linear model on some data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.problems.data.dataset import Dataset
from eigengossip.problems.partitions import Partition


@dataclass(frozen=True, eq=False, repr=False)
class LinearModel:
    """Logistic or ridge regression.

    A model is a matrix of shape ``(outputs, features)`` whose last column is the intercept.
    """

    model: str
    dataset: Dataset
    l2: float
    partition: Partition

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one model."""
        train, classes = self.dataset.train, self.dataset.classes
        return len(classes) if classes else train.targets.shape[1], train.stored[0].size + 1

    @cached_property
    def weights(self) -> Array | None:
        """Each training example's weight in the loss, or None if all are 1."""
        return self.partition.weights(len(self.dataset.train))

    def targets(self, examples: Indices | slice, dtype: np.dtype[Any]) -> Array:
        """Return the targets of some training examples, one-hot for classes."""
        chosen = self.dataset.train.targets[examples]
        if self.dataset.classes is None:
            return chosen.astype(dtype)
        return (chosen[..., None] == np.arange(self.shape[0])).astype(dtype)

    def predictions(self, outputs: Array, axis: int = -1) -> Array:
        """Apply softmax along an axis, or nothing for ridge.

        Less the targets, this is the gradient of the loss in the outputs.
        """
        if self.model == "ridge":
            return outputs
        exponentials = np.exp(outputs - outputs.max(axis, keepdims=True))
        return exponentials / exponentials.sum(axis, keepdims=True)

    def losses(self, outputs: Array, targets: Array) -> Array:
        """Return each example's loss without ``l2``, given its outputs along the first axis.

        The targets are as the data set holds them: class numbers, or values along the last axis.
        """
        if self.dataset.classes is None:
            return self.potential(outputs - np.moveaxis(targets, -1, 0), 0)
        losses = self.potential(outputs, 0) - np.take_along_axis(outputs, targets[None], 0)[0]
        return losses + 0.5 if self.model == "ridge" else losses

    def potential(self, outputs: Array, axis: int) -> Array:
        """Return the convex function whose gradient `predictions` is."""
        if self.model == "ridge":
            return np.square(outputs).sum(axis) / 2
        top = outputs.max(axis, keepdims=True)
        return np.log(np.exp(outputs - top).sum(axis)) + top.squeeze(axis)
