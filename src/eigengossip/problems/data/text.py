"""Text as bytes, cut into the windows that a language model trains on."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.io.files import PathLike, reading

#: The name of the sources of Python's standard library, which every installation has.
STDLIB = "stdlib"
MAX_BYTES = 2**30
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_CHUNK = 2**24


def read_text(source: PathLike) -> tuple[str, Array]:
    """Return the name and the bytes of a file, of the files below a folder, or of ``stdlib``.

    A folder's files are joined in the order of their paths, without hidden ones.
    """
    path = Path(source).expanduser()
    if str(source).lower() == STDLIB and not path.exists():
        found = _files(Path(sysconfig.get_path("stdlib")), _NOT_STDLIB)
        name, files = STDLIB, [file for file in found if file.suffix == ".py"]
    elif path.exists():
        name, files = path.resolve().name, list(_files(path, set())) if path.is_dir() else [path]
    else:
        raise FileNotFoundError(
            f"There is no file or folder {source}; give a text file, a folder of them, or {STDLIB}."
        )
    _require_room(name, sum(file.stat().st_size for file in files))
    text = bytearray()
    for file in files:
        with reading(file) as stream:
            while chunk := stream.read(_CHUNK):
                text += chunk
                _require_room(name, len(text))  # A compressed file shows its size only now.
    return name, np.frombuffer(text, np.uint8)


def windows(name: str, text: Array, context: int) -> tuple[Array, Array]:
    """Return consecutive windows of so many bytes, and the byte that follows each."""
    if (count := (len(text) - 1) // context) < 2:
        found = f"has {len(text):,} bytes" if len(text) else "is empty"
        raise ValueError(
            f"The text {name} {found}, and one window to train on and one to test on need "
            f"{2 * context + 1:,} at a context of {context:,}; give more text or less context."
        )
    inputs, targets = (text[k : k + count * context].reshape(count, context) for k in (0, 1))
    return inputs, targets


def _files(folder: Path, skipped: set[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        yield from filter(Path.is_file, paths)


def _require_room(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"The text {name} has more than {MAX_BYTES:,} bytes; give a part of it.")
