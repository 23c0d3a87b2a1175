"""CIFAR-10 in its binary or Python batches, loose or still in the official archive."""

import io
import os
import pickle
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.io.files import reading, require_unpackable
from eigengossip.problems.data.dataset import Raw

_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
_ARCHIVE = re.compile(r"cifar-10-.*\.(tar|tar\.gz|tgz)", re.I)
_CONSTRUCTORS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")  # of NumPy, in a pickle
_SHAPE = (3, 32, 32)
_PIXELS = 3072
_FULL_SIZE = 50_000


def is_part(path: Path) -> bool:
    """Return whether a file is named as a batch or an archive of CIFAR-10."""
    return bool(_BATCH.fullmatch(path.name)) or is_archive(path)


def is_archive(path: Path) -> bool:
    """Return whether a file is named as an archive of CIFAR-10."""
    return _ARCHIVE.fullmatch(path.name) is not None


def read(paths: Iterable[Path]) -> Raw:
    """Read the batches among these files or, if there are none, those of the first archive."""
    paths = sorted(paths)
    loose = [(path, path.read_bytes()) for path in paths if _BATCH.fullmatch(path.name)]
    batches = {path.stem: _batch(path, content) for path, content in loose or _members(paths[0])}
    test = batches.pop("test_batch", ())
    if not batches:
        raise FileNotFoundError(
            f"{paths[0].parent} lacks the training batches of CIFAR-10; add data_batch_1."
        )
    images, labels = (
        np.concatenate([batches[key][part] for key in sorted(batches)]) for part in (0, 1)
    )
    if len(images) == _FULL_SIZE:
        return Raw("cifar10", (images, labels, *test), scale=255)
    note = f"This is a subset of CIFAR-10: {len(images):,} of its {_FULL_SIZE:,} training images."
    return Raw(f"cifar10 ({len(images):,}-image subset)", (images, labels, *test), (note,), 255)


def _members(archive: Path) -> Iterator[tuple[Path, bytes]]:
    try:
        with reading(archive) as file, tarfile.open(fileobj=file, mode="r|") as tar:
            size = 0
            for member in tar:
                require_unpackable(archive, size := size + member.size)
                name = PurePosixPath(member.name).name
                wanted = member.isfile() and _BATCH.fullmatch(name)
                if wanted and (content := tar.extractfile(member)):
                    yield archive / name, content.read()
    except tarfile.TarError as error:
        raise ValueError(f"{archive} is truncated or damaged ({error}); get it again.") from None


def _batch(path: Path, content: bytes) -> tuple[Array, Array]:
    try:
        if path.suffix == ".bin":
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _PIXELS)
            images, labels = records[:, 1:], records[:, 0]
        else:
            loaded = _InertUnpickler(io.BytesIO(content), encoding="bytes").load()
            fields = {os.fsdecode(key): value for key, value in loaded.items()}
            labels = np.array(fields["labels"], np.uint8)
            images = fields["data"].pixels().reshape(len(labels), _PIXELS)
        if labels.max() > 9:
            raise ValueError("a label is above 9")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(
            f"{path} is truncated or is not a CIFAR-10 batch ({error}); get it again."
        ) from None
    return images.reshape(-1, *_SHAPE), labels


class _Recorder:
    """Stands in for NumPy's constructors. It keeps what it is given and runs nothing."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def pixels(self) -> Array:
        if self.state is None:  # protocol 5
            content, _, shape, order = self.arguments[:4]
        else:
            _, shape, _, fortran, content = self.state
            order = "F" if fortran else "C"
        return np.frombuffer(content, np.uint8).reshape(shape, order=order)


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle without importing or calling anything that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _CONSTRUCTORS:
            return _Recorder
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")
