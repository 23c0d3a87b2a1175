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
_PARTS = {
    "train-images": "idx3",
    "train-labels": "idx1",
    "t10k-images": "idx3",
    "t10k-labels": "idx1",
}
_UNSIGNED_BYTES = b"\0\0\x08"


def is_part(path: Path) -> bool:
    """Return whether a file is named as part of an IDX data set."""
    return _NAME.fullmatch(path.name) is not None


def read(paths: Iterable[Path], name: str) -> Raw:
    """Read the images and labels among these files."""
    # A plain file sorts before its gzipped twin.
    found = [(path, match) for path in sorted(paths) if (match := _NAME.fullmatch(path.name))]
    folder = found[0][0].parent
    if len({match[1] for _, match in found}) > 1:
        raise ValueError(f"{folder} holds several IDX data sets; put each in a folder of its own.")
    parts: dict[str, Path] = {}
    for path, match in found:
        parts.setdefault(f"{match[2]}-{match[3]}".lower().replace("test", "t10k"), path)
    wanted = list(_PARTS)[: 4 if any(part.startswith("t10k") for part in parts) else 2]
    if missing := [f"{part}-{_PARTS[part]}-ubyte" for part in wanted if part not in parts]:
        raise FileNotFoundError(f"{folder} lacks {missing[0]}; add that file, plain or gzipped.")
    return Raw(name, tuple(_array(parts[part]) for part in wanted), scale=255)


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
