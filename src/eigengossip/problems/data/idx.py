"""MNIST and Fashion-MNIST in the IDX format, plain or gzipped."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.io.files import reading
from eigengossip.problems.data.dataset import Raw

_NAME = re.compile(
    r"(?!\.)(.*?)(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.I
)
_UNSIGNED_BYTES = b"\0\0\x08"


def is_part(path: Path) -> bool:
    """Return whether a file is named as part of an IDX data set."""
    return _NAME.fullmatch(path.name) is not None


def read(paths: Iterable[Path], name: str) -> Raw:
    """Read the images and labels among these files."""
    parts: dict[tuple[bool, str], Path] = {}
    prefixes = set()
    for path in sorted(paths):  # A plain file sorts before its gzipped twin.
        if found := _NAME.fullmatch(path.name):
            prefixes.add(found[1])
            parts.setdefault((found[2].lower() == "train", found[3].lower()), path)
    folder = next(iter(parts.values())).parent
    if len(prefixes) > 1:
        raise ValueError(f"{folder} holds several IDX data sets; put each in a folder of its own.")
    arrays = []
    for train in (True, False) if any(not train for train, _ in parts) else (True,):
        for kind in ("images", "labels"):
            if (train, kind) not in parts:
                wanted = (
                    f"{'train' if train else 't10k'}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
                )
                raise FileNotFoundError(
                    f"{folder} lacks {wanted}; add that file, plain or gzipped."
                )
            arrays.append(_array(parts[train, kind]))
    return Raw(name, tuple(arrays), scale=255)


def _array(path: Path) -> Array:
    with reading(path) as file:
        content = file.read()
    if not content.startswith(_UNSIGNED_BYTES) or len(content) < 4:
        raise ValueError(
            f"{path} is not an IDX file of bytes; "
            "get it again, and end its name in .gz only if it is gzipped."
        )
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != (size := start + math.prod(shape)):
        raise ValueError(
            f"{path} is truncated or damaged (its header promises {size:,} bytes and it has "
            f"{len(content):,}); get it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
