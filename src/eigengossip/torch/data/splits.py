"""Examples for a network, from `load_data` or from a PyTorch ``Dataset``."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from eigengossip.core.arrays import Array
from eigengossip.problems.data.dataset import NO_TEST, Examples, split_off_test
from eigengossip.problems.data.load import load_for
from eigengossip.problems.partitions import Partition
from eigengossip.torch.data.reading import Split, read_dataset
from eigengossip.torch.data.records import is_indexed

_CHANNELS = 1, 3, 4
#: An evaluation reads as many tokens as give so many logits, within two limits.
_LOGITS, _FEWEST_TOKENS, _MOST_TOKENS = 2**26, 2**12, 2**16


@dataclass(frozen=True, eq=False, repr=False)
class Splits:
    """A data set.

    Attributes
    ----------
    classes
        How many there are, or None if the targets are real values.
    text
        Whether the examples are the windows of one text, in its order.
    evaluated
        The most examples of each split that an evaluation reads, or None for all.
    """

    name: str
    train: Split
    test: Split
    classes: int | None
    notes: tuple[str, ...]
    text: bool = False
    evaluated: int | None = None

    @property
    def outputs(self) -> int:
        """How many outputs a model needs."""
        return self.classes or self.train.targets[0].size

    def strata(self) -> Array:
        """Return the training targets as a partition takes them."""
        targets = self.train.targets
        if self.text:
            return np.arange(len(targets))[:, None]
        if self.classes and targets.ndim == 1:
            return np.unique(targets, return_inverse=True)[1]
        return targets.reshape(len(targets), -1)

    def identity(self) -> Any:
        """Return the examples, or their digests, and any limit on those that are evaluated."""
        limit = [self.evaluated] if self.evaluated and not self.text else []
        return limit + [
            (it.digest or (it.held, it.targets), len(it), it.scale, bool(it.reader))
            for it in (self.train, self.test)
        ]


def evaluated_examples(labels: int, classes: int) -> int:
    """Return how many examples an evaluation reads, if each has so many labels."""
    return -(-min(max(_LOGITS // classes, _FEWEST_TOKENS), _MOST_TOKENS) // labels)


def hold_out(split: Split, noun: str) -> tuple[Split, Split, str]:
    """Return the examples to train on, a fixed fifth to test on, and a note that says so."""
    train, test = map(split.subset, split_off_test(len(split)))
    return (
        train,
        test,
        f"A fixed {len(test):,} of the {len(split):,} {noun} are held out for testing.",
    )


def splits(data: Any, test_data: Any, partition: Partition) -> Splits:
    """Load what `problem` was given. If there is no test split, that is the training one."""
    if isinstance(data, Splits) and test_data is None:
        return data
    if isinstance(data, IterableDataset) or isinstance(test_data, IterableDataset):
        raise ValueError(
            "Nodes draw examples by number, which an IterableDataset cannot give; "
            "use a Dataset with __getitem__ and __len__."
        )
    if _is_map_style(data) and (test_data is None or _is_map_style(test_data)):
        return _from_torch(data, test_data, partition)
    if test_data is not None:
        if not all(isinstance(part, tuple | list) and len(part) == 2 for part in (data, test_data)):
            raise ValueError(
                "With test_data, it and data must both be a PyTorch Dataset or both be arrays "
                "(x, y); leave it out for a name or a path, which bring their own."
            )
        data = (*data, *test_data)
    if hasattr(data, "dataset") and hasattr(data, "batch_size"):
        raise ValueError("simulate draws the minibatches, so give loader.dataset, not the loader.")
    loaded = load_for(partition, data)
    classes = len(loaded.classes) if loaded.classes else None
    train = _from_arrays(loaded.train)
    test = _from_arrays(loaded.test) if loaded.has_test else train
    return Splits(loaded.name, train, test, classes, loaded.notes)


def _is_map_style(data: Any) -> bool:
    return isinstance(data, Dataset) or (is_indexed(data) and not isinstance(data, list))


def _from_arrays(examples: Examples) -> Split:
    """Give images the shape ``(channels, H, W)``."""
    inputs = examples.stored
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[3] in _CHANNELS and inputs.shape[1] not in _CHANNELS:
        inputs = np.ascontiguousarray(np.moveaxis(inputs, 3, 1))
    return Split(inputs.shape[1:], inputs, examples.targets, examples.scale)


def _from_torch(data: Any, test_data: Any, partition: Partition) -> Splits:
    train, notes = read_dataset(data)
    if test_data is not None:
        test, _ = read_dataset(test_data)
    elif partition.given:  # It numbers all of the examples.
        test, notes = train, (*notes, NO_TEST)
    else:
        train, test, note = hold_out(train, "examples")
        notes += (note,)
    forms = {(s.shape, s.scale, s.targets.shape[1:], s.targets.dtype.kind) for s in (train, test)}
    if len(forms) > 1:
        raise ValueError(
            "The training and test examples differ in shape or type; give both the same transform."
        )
    if test.held is not None and test is not train:
        test = replace(test, reader=None)
    labels = train.targets.dtype.kind != "f"
    classes = max(int(train.targets.max()), int(test.targets.max()), 1) + 1 if labels else None
    evaluated = None
    if classes and train.targets.ndim == 2:
        most = evaluated_examples(train.targets.shape[1], classes)
        if evaluated := most if len(train) > most else None:
            notes += (f"Losses are estimates, from fixed samples of up to {most:,} examples.",)
    return Splits(type(data).__name__, train, test, classes, notes, evaluated=evaluated)
