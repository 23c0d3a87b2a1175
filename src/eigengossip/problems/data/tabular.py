"""Data in one file: a table, LIBSVM or ``.npz``."""

import io
import re
from itertools import islice
from pathlib import Path

from eigengossip.io.files import arrays_of, lines_of, suffix_of, text_of
from eigengossip.io.tables import Table
from eigengossip.problems.data import columns
from eigengossip.problems.data.dataset import Raw

_LIBSVM_ROW = re.compile(r"[-+\d.eE]+(\s+qid:\d+)?\s+\d+:[-+\d.eE]+(\s|$)")
_NOT_READ = (".pkl", ".pickle", ".pt", ".xls", ".xlsx", ".parquet", ".json", ".zip", ".tar", ".tgz")
_INPUT_WORDS = {"x", "features", "data", "images", "inputs"}
_TARGET_WORDS = {"y", "targets", "target", "labels", "label"}


def read(path: Path, label: str | int | None) -> Raw:
    """Read a file by its suffix, and LIBSVM, which has none of its own, by its rows."""
    suffix = suffix_of(path)
    if suffix in (".npz", ".npy"):
        return _npz(path)
    if suffix in _NOT_READ:
        raise ValueError(
            f"{path} is in a format that is not read; save the data as CSV, LIBSVM or .npz."
        )
    if any(_LIBSVM_ROW.match(line.lstrip()) for line in islice(lines_of(path), 20)):
        return _libsvm(path)
    return columns.read(Table.open(path), label)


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
