"""The default losses, and accuracy."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from eigengossip.algorithms.rows import widened

#: The label that PyTorch skips in a sequence.
PADDING = -100
#: Takes a model's outputs on a batch and the targets, and returns the mean over the batch.
Loss: TypeAlias = Callable[[Any, Tensor], Tensor]


def averaged(loss: Loss) -> Loss:
    """Return a loss that gives one number, though this one may give one for each example."""
    return lambda outputs, targets: loss(outputs, targets).mean()


def logits(outputs: Any) -> Any:
    """Return a model's scores, which one of Transformers puts among other things."""
    return getattr(outputs, "logits", outputs)


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return softmax cross-entropy, for one label to an example or for many.

    It is written out, as under `torch.vmap` PyTorch's own is slow and imports SymPy.
    """
    log_probabilities = widened(_by_label(logits(outputs), targets)).log_softmax(1)
    labels = targets.reshape(-1, 1).long()
    counted = labels != PADDING
    return -log_probabilities.gather(1, labels * counted).where(counted, 0).sum() / counted.sum()


def half_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return half the squared distance between an example's outputs and its targets."""
    return (logits(outputs).reshape(targets.shape) - targets).square().sum() / (2 * len(targets))


def accuracy(outputs: Any, targets: Tensor) -> Tensor:
    """Return the share of labels with the highest output, or NaN if outputs are not by class."""
    if not class_count(outputs := logits(outputs), targets):
        return targets.double().mean() * math.nan
    labels = targets.flatten()
    hits = _by_label(outputs, targets).argmax(1) == labels
    return hits.sum().double() / (labels >= 0).sum()


def class_count(outputs: Any, targets: Tensor) -> int:
    """Return how many classes the outputs score for each label, or 0 if they do not look so."""
    axis = _class_axis(outputs := logits(outputs), targets)
    return 0 if axis is None or outputs.shape[axis] < 2 else outputs.shape[axis]


def _class_axis(outputs: Any, targets: Tensor) -> int | None:
    """Find the classes last, as sequence models put them, or second, as image models do."""
    if isinstance(outputs, Tensor) and outputs.ndim == targets.ndim + 1:
        for axis in (-1, 1):
            if outputs.movedim(axis, -1).shape[:-1] == targets.shape:
                return axis
    return None


def _by_label(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.ndim == 2:
        return outputs
    return outputs.movedim(_class_axis(outputs, targets) or -1, -1).flatten(0, -2)
