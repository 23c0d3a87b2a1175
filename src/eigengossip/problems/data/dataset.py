"""A checked data set with its train and test split."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import require_memory

TARGET_KINDS = ("classes", "values")
MAX_CLASSES = 1000
NO_TEST = "All examples are for training, so there are no test metrics."
_TEST_SHARE = 0.2
_FEWEST_PIXELS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """Inputs with their targets.

    Attributes
    ----------
    stored
        The inputs, one on each row. Pixels stay bytes, a quarter of the size of floats.
    targets
        Class numbers of shape ``(count,)``, or real values of shape ``(count, outputs)``.
    scale
        The stored number that stands for 1.
    """

    stored: Array
    targets: Array
    scale: int = 1

    def __len__(self) -> int:
        return len(self.stored)

    def features(self, dtype: DTypeLike = np.float32) -> Array:
        """Return the inputs as a new matrix of shape ``(count, features)``, pixels in [0, 1]."""
        return np.divide(self.stored.reshape(len(self), -1), self.scale, dtype=dtype)

    def __repr__(self) -> str:
        return f"Examples({len(self)} of shape {self.stored.shape[1:]})"


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test examples. Build one with `eigengossip.load_data`.

    Attributes
    ----------
    classes
        The label of each class number, or None if the targets are real values.
    notes
        What was assumed in reading it, in sentences for the user.
    """

    name: str
    train: Examples
    test: Examples
    classes: tuple[str, ...] | None
    notes: tuple[str, ...] = ()

    @property
    def has_test(self) -> bool:
        """Whether there is a test split. If not, ``test`` is ``train``."""
        return self.test is not self.train


class Raw(NamedTuple):
    """Data as read: inputs and targets for training, then perhaps for testing, still unchecked."""

    name: str
    arrays: tuple[Any, ...]
    notes: tuple[str, ...] = ()
    scale: int | None = None
    has_columns: bool = False


def checked(raw: Raw, kind: str | None, *, hold_out: bool = True) -> Dataset:
    """Check the arrays, number the classes, and hold out a test split if there is none."""
    inputs = [_inputs(array) for array in raw.arrays[::2]]
    targets = [_targets(array, len(x)) for array, x in zip(raw.arrays[1::2], inputs, strict=True)]
    if len({x.shape[1:] for x in inputs}) > 1 or len({y.shape[1:] for y in targets}) > 1:
        raise ValueError(
            "The training and test examples differ in shape; give both the same features."
        )
    notes, scale = raw.notes, raw.scale or 1
    if raw.scale is None and _are_pixels(inputs):
        inputs, scale = [x.astype(np.uint8, copy=False) for x in inputs], 255
        notes += ("The features are bytes, so they were taken as pixels and divided by 255.",)
    inputs = [
        x if x.dtype in (np.uint8, np.float32) else x.astype(float, copy=False) for x in inputs
    ]

    joined, classes = _encode(np.concatenate(targets), kind)
    targets = np.split(joined, [len(inputs[0])])
    if len(inputs) == 1 and not hold_out:
        notes += (NO_TEST,)
        return Dataset(raw.name, every := Examples(inputs[0], joined, scale), every, classes, notes)
    if len(inputs) == 1:
        train, test = split_off_test(len(joined))
        inputs, targets = [inputs[0][train], inputs[0][test]], [joined[train], joined[test]]
        notes += (
            f"A fixed {len(test):,} of the {len(joined):,} examples are held out for testing.",
        )
    train_set, test_set = (Examples(x, y, scale) for x, y in zip(inputs, targets, strict=True))
    return Dataset(raw.name, train_set, test_set, classes, notes)


def _are_pixels(inputs: list[Array]) -> bool:
    """Return whether these are images of bytes, or long rows of whole numbers up to 255."""
    train = inputs[0]
    if not all(x.min() >= 0 and x.max() <= 255 for x in inputs):
        return False
    if train.dtype == np.uint8 and train.ndim > 2:
        likely = train.max() > 1
    else:
        likely = train.max() == 255 and (train.dtype == np.uint8 or train[0].size >= _FEWEST_PIXELS)
    return bool(likely) and all(np.array_equal(x, x.astype(np.uint8, copy=False)) for x in inputs)


def _inputs(array: Any) -> Array:
    if sparse.issparse(array):
        job = f"Holding {array.shape[0]:,} examples of {array.shape[1]:,} features densely"
        require_memory(24 * array.shape[0] * array.shape[1], job, "use fewer features or examples")
        array = array.toarray()
    try:
        inputs = np.asarray(array)
        if inputs.dtype.kind == "c":
            raise TypeError
        if inputs.dtype.kind not in "iu" and inputs.dtype != np.float32:
            inputs = inputs.astype(float, copy=False)
    except (TypeError, ValueError):
        raise ValueError(
            "The features must be real numbers, as many for each example; encode any text."
        ) from None
    if inputs.ndim == 0 or inputs.size == 0:
        raise ValueError("The data have no examples or no features; give one row for each example.")
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    _require_finite(inputs, "features")
    return inputs


def _targets(array: Any, count: int) -> Array:
    targets = np.asarray(array)
    if targets.ndim not in (1, 2) or len(targets) != count:
        raise ValueError(
            f"There are {count:,} examples but targets of shape {targets.shape}; give one for each."
        )
    if targets.shape[1:] == (1,):
        targets = targets[:, 0]
    if targets.dtype.kind == "O":
        absent = [label is None or str(label) in ("nan", "<NA>") for label in targets.ravel()]
        _require_finite(np.where(absent, np.nan, 0), "targets")
        targets = np.array(targets.tolist())
    if targets.dtype.kind not in "biuf":
        return targets.astype(str)
    _require_finite(targets, "targets")
    return targets


def _require_finite(array: Array, what: str) -> None:
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        example, *column = np.unravel_index(np.argmin(finite), array.shape)
        where = f"example {example}" + "".join(f", column {index}" for index in column[:1])
        raise ValueError(
            f"The {what} hold NaN or infinity ({np.sum(~finite):,} in all, the first at {where}); "
            "fill them in or drop those examples."
        )


def _encode(targets: Array, kind: str | None) -> tuple[Array, tuple[str, ...] | None]:
    """Return class numbers with their labels, or a matrix of real values."""
    text = targets.dtype.kind == "U"
    binary = targets.ndim == 2 and not text and np.isin(targets, (0, 1)).all()
    if kind != "values" and binary and np.all(targets.sum(axis=1) == 1):
        targets = targets.argmax(axis=1)
    discrete = targets.ndim == 1 and (text or bool(np.all(targets == np.round(targets))))
    if kind != "values" and discrete:
        labels, numbers = np.unique(targets, return_inverse=True)
        if kind or text or looks_like_classes(len(labels), len(targets)):
            if not 2 <= len(labels) <= MAX_CLASSES:
                raise ValueError(
                    f"The targets have {len(labels):,} distinct values, and classification needs 2 "
                    f"to {MAX_CLASSES:,}; check which column holds the labels."
                )
            return numbers, tuple(str(label if text else int(label)) for label in labels)
    if text:
        raise ValueError("The targets are text, so they must be one column of class labels.")
    if kind == "classes":
        raise ValueError("The targets are not class labels; use ridge regression for real values.")
    return targets.astype(float).reshape(len(targets), -1), None


def looks_like_classes(distinct: int, count: int) -> bool:
    """Return whether so many distinct whole numbers are labels rather than measurements."""
    return distinct <= max(10, min(100, count // 5))


def split_off_test(count: int) -> tuple[Indices, Indices]:
    """Return the training and the test examples among so many."""
    if count < 2:
        raise ValueError(
            "The data have one example; give at least two, so that one can be held out."
        )
    order = draws.permutation(count, 0, Purpose.TEST_SPLIT)
    held = max(1, int(_TEST_SHARE * count))
    return np.sort(order[held:]), np.sort(order[:held])
