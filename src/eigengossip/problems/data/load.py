"""The one way in for data."""

import os
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from eigengossip.core.limits import choice
from eigengossip.problems.data import cifar, idx, named, tabular
from eigengossip.problems.data.dataset import TARGET_KINDS, Dataset, Raw, checked
from eigengossip.problems.partitions import Partition

#: Whatever `load_data` accepts: a name, a path, a tuple of arrays or a `Dataset`.
Data: TypeAlias = Any

_DEEPEST = 2  # torchvision keeps MNIST in ROOT/MNIST/raw
_MOST_ENTRIES = 10_000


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
    name = (
        source.lower().replace("_", "-").replace("cifar-", "cifar")
        if isinstance(source, str)
        else None
    )
    if name in named.NAMES and not (path.is_dir() and _sets_within(path)):
        return named.digits() if name == "digits" else _images(named.fetch(name), name)
    if path.is_dir():
        return _folder(path)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {source}; "
            f"check the path, or name one of {', '.join(named.NAMES)}."
        )
    if cifar.is_archive(path):
        return cifar.read([path])
    return (
        _folder(path.parent)
        if idx.is_part(path) or cifar.is_part(path)
        else tabular.read(path, label)
    )


def _sets_within(root: Path) -> dict[Path, list[Path]]:
    """Return the files of image data sets, by the folder that they are in."""
    sets: dict[Path, list[Path]] = {}
    for depth in range(_DEEPEST + 1):
        for path in islice(root.glob("*/" * depth + "*"), _MOST_ENTRIES):
            if (idx.is_part(path) or cifar.is_part(path)) and path.is_file():
                # Some archives unpack each IDX file into a folder of its own name.
                home = path.parent.parent if idx.is_part(path.parent) else path.parent
                sets.setdefault(home, []).append(path)
        if root in sets and all(map(idx.is_part, sets[root])) and len(sets[root]) >= 4:
            return {root: sets[root]}
    unpacked = any(
        cifar.is_part(path) and not cifar.is_archive(path)
        for paths in sets.values()
        for path in paths
    )
    return {
        home: paths
        for home, paths in sets.items()
        if not (unpacked and all(map(cifar.is_archive, paths)))
    }


def _folder(root: Path) -> Raw:
    sets = _sets_within(root)
    if not sets:
        raise FileNotFoundError(
            f"{root} holds no IDX files (train-images-idx3-ubyte) or CIFAR-10 batches "
            "(data_batch_1); give the folder that does, or a CSV, LIBSVM or .npz file."
        )
    if len(sets) > 1 and (root not in sets or all(map(cifar.is_archive, sets[root]))):
        homes = [paths[0] if cifar.is_archive(paths[0]) else home for home, paths in sets.items()]
        raise ValueError(
            f"{root} holds several data sets; choose one of {', '.join(map(str, sorted(homes)))}."
        )
    home = root if root in sets else next(iter(sets))
    folder = home.resolve()
    return _images(sets[home], (folder.parent if folder.name == "raw" else folder).name)


def _images(paths: list[Path], name: str) -> Raw:
    return idx.read(paths, name) if any(map(idx.is_part, paths)) else cifar.read(paths)
