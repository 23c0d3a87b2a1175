"""Which format a file or a folder of data is in, and the formats that a library reads."""

import io
import re
from itertools import islice
from pathlib import Path

from eigengossip.io.files import arrays_of, lines_of, suffix_of, text_of
from eigengossip.io.tables import Table
from eigengossip.problems.data import cifar, idx, table
from eigengossip.problems.data.dataset import Raw

_DEEPEST = 2  # torchvision keeps MNIST in ROOT/MNIST/raw
_MOST_ENTRIES = 10_000
_LIBSVM_ROW = re.compile(r"[-+\d.eE]+(\s+qid:\d+)?\s+\d+:[-+\d.eE]+(\s|$)")
_NOT_READ = (".pkl", ".pickle", ".pt", ".xls", ".xlsx", ".parquet", ".json", ".zip", ".tar", ".tgz")
_INPUT_WORDS = {"x", "features", "data", "images", "inputs"}
_TARGET_WORDS = {"y", "targets", "target", "labels", "label"}


def read(path: Path, label: str | int | None) -> Raw:
    """Read a folder of images, a file by its name, or LIBSVM, which has no suffix, by its rows."""
    if path.is_dir():
        return _folder(path)
    if cifar.is_archive(path):
        return cifar.read([path])
    if _is_part(path):
        return _folder(path.parent)
    suffix = suffix_of(path)
    if suffix in (".npz", ".npy"):
        return _npz(path)
    if suffix in _NOT_READ:
        raise ValueError(
            f"{path} is in a format that is not read; save the data as CSV, LIBSVM or .npz."
        )
    if any(_LIBSVM_ROW.match(line.lstrip()) for line in islice(lines_of(path), 20)):
        return _libsvm(path)
    return table.read(Table.open(path), label)


def image_sets(root: Path) -> dict[Path, list[Path]]:
    """Return the files of image data sets, by the folder that they are in."""
    sets: dict[Path, list[Path]] = {}
    for depth in range(_DEEPEST + 1):
        for path in islice(root.glob("*/" * depth + "*"), _MOST_ENTRIES):
            if _is_part(path) and path.is_file():
                # Some archives unpack each IDX file into a folder of its own name.
                home = path.parent.parent if idx.is_part(path.parent) else path.parent
                sets.setdefault(home, []).append(path)
        if root in sets and all(map(idx.is_part, sets[root])) and len(sets[root]) >= 4:
            return {root: sets[root]}
    unpacked = {
        home: paths for home, paths in sets.items() if not all(map(cifar.is_archive, paths))
    }
    # An archive beside its contents is no second data set.
    return unpacked if any(cifar.is_part(paths[0]) for paths in unpacked.values()) else sets


def _folder(root: Path) -> Raw:
    sets = image_sets(root)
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
    return images(sets[home], (folder.parent if folder.name == "raw" else folder).name)


def images(paths: list[Path], name: str) -> Raw:
    """Read the files of one set of images."""
    return idx.read(paths, name) if any(map(idx.is_part, paths)) else cifar.read(paths)


def _is_part(path: Path) -> bool:
    return idx.is_part(path) or cifar.is_part(path)


def _npz(path: Path) -> Raw:
    arrays = arrays_of(path)
    if list(arrays) in (["arr_0", "arr_1"], ["arr_0", "arr_1", "arr_2", "arr_3"]):
        return Raw(path.name, tuple(arrays.values()))
    found = {}
    for key, values in arrays.items():
        words = set(re.split(r"[_\W]+", key.lower()))
        for role, names in enumerate((_INPUT_WORDS, _TARGET_WORDS)):
            if words & names and words <= names | {"train", "test"}:
                found[2 * ("test" in words) + role] = values
    if sorted(found) not in ([0, 1], [0, 1, 2, 3]):
        raise ValueError(
            f"{path} holds {', '.join(filter(None, arrays)) or 'one array'}; "
            "save x and y, or x_train, y_train, x_test and y_test, with numpy.savez."
        )
    return Raw(path.name, tuple(found[role] for role in sorted(found)))


def _libsvm(path: Path) -> Raw:
    from sklearn.datasets import load_svmlight_file

    content = io.BytesIO(text_of(path).encode())
    try:
        return Raw(path.name, load_svmlight_file(content))
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"{path} is not valid LIBSVM ({str(error).rstrip('.')}); "
            "write each row as 'label index:value ...'."
        ) from None
