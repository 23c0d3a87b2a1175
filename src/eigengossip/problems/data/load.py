"""The one way in for data."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from eigengossip.core.limits import choice
from eigengossip.problems.data import files, named
from eigengossip.problems.data.dataset import TARGET_KINDS, Dataset, Raw, checked
from eigengossip.problems.partitions import Partition

#: Whatever `load_data` accepts: a name, a path, a tuple of arrays or a `Dataset`.
Data: TypeAlias = Any


def load_data(
    source: Data = "digits", *, label: str | int | None = None, targets: str | None = None
) -> Dataset:
    """Load a data set, with pixels scaled to [0, 1] and a fixed test split if it has none.

    Parameters
    ----------
    source
        A name: ``digits`` (embedded), ``mnist``, ``fashion-mnist`` or ``cifar10`` (downloaded
        once). Or a folder with one of those three, as torchvision or the official archives leave
        it. Or a CSV, LIBSVM or ``.npz`` file. Or arrays: ``(x, y)`` or ``(x_train, y_train, x_test,
        y_test)``.
    label
        The name, or the number from 0, of a CSV file's target column. By default it is the one
        called label, target, class or y, or else the last.
    targets
        ``"classes"`` or ``"values"``. By default, text and a few distinct whole numbers are
        classes.

    Examples
    --------
    >>> digits = load_data("digits")
    >>> digits.train, len(digits.classes), float(digits.train.features().max())
    (Examples(1438 of shape (8, 8)), 10, 1.0)
    """
    if isinstance(source, Dataset):
        return source
    kind = None if targets is None else choice("kind of targets", targets, TARGET_KINDS)
    if isinstance(source, str | os.PathLike):
        raw = _by_name_or_path(source, label)
    elif isinstance(source, tuple | list) and len(source) in (2, 4):
        raw = Raw("arrays", tuple(source))
    else:
        raise ValueError(
            "Give the data as a name, a path, (x, y) or (x_train, y_train, x_test, y_test)."
        )
    if label is not None and not raw.has_columns:
        raise ValueError(f"label (--label) picks a column of a table; leave it out for {raw.name}.")
    return checked(raw, kind)


def load_for(partition: Partition, source: Data, targets: str | None = None) -> Dataset:
    """Load data. Arrays that a user's own indices refer to keep their rows, so none is held out."""
    if partition.given and isinstance(source, tuple | list) and len(source) == 2:
        return checked(Raw("arrays", tuple(source)), targets, hold_out=False)
    return load_data(source, targets=targets)


def _by_name_or_path(source: str | os.PathLike[str], label: str | int | None) -> Raw:
    path = Path(source).expanduser()
    name = str(source).lower().replace("_", "-").replace("cifar-", "cifar")
    if isinstance(source, str) and name in named.NAMES and not files.image_sets(path):
        return named.digits() if name == "digits" else files.images(named.fetch(name), name)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {source}; "
            f"check the path, or name one of {', '.join(named.NAMES)}."
        )
    return files.read(path, label)
