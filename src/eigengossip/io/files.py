"""Reading files, and writing them so that a reader sees the old contents or the new, whole."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import require_memory

PathLike: TypeAlias = str | os.PathLike[str]

#: The bytes to which a compressed file may unpack.
MAX_UNPACKED = 2**30
#: The characters that XML cannot hold, even as references.
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that takes the place of ``path`` on success."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def strict_json(value: Any, indent: int | None = 2) -> str:
    """Return JSON in which infinite and missing numbers are null.

    >>> strict_json({"gain": float("inf")}, indent=None)
    '{"gain": null}'
    """
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text."""
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def write_csv(
    path: PathLike, header: Sequence[str], rows: Iterable[Iterable[Any]], quoted: bool = False
) -> None:
    """Write a table. Missing numbers are empty, and no text can act as a spreadsheet formula.

    With ``quoted``, all text is in quotes, so none of it can pass for a comment.
    """
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC if quoted else csv.QUOTE_MINIMAL)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return "'" + value
    return None if isinstance(value, float) and math.isnan(value) else value


def unguarded(cell: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def pyarrow() -> Any:
    """Import PyArrow, or say how to get it."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet and zstd need pyarrow; install eigengossip[text].") from None
    return pyarrow


def _open_zstd(path: Path, mode: str) -> IO[bytes]:
    return io.BufferedReader(pyarrow().input_stream(path, "zstd"))


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def is_compressed(path: Path) -> bool:
    """Return whether a file's name says that it is compressed."""
    return path.suffix.lower() in _OPENERS


def suffix_of(path: Path) -> str:
    """Return the suffix that tells a file's format: in lower case, and before any compression."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


@contextmanager
def streaming(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, compressed if its name says so, and name it in any complaint about its bytes."""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            yield file
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8.") from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}); get it again.") from None


def reading(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a file as `streaming` does, if what it unpacks to may be held in memory."""
    if is_compressed(path):
        _check_unpacked_size(path, path.stat().st_mtime_ns, path.stat().st_size)
    return streaming(path)


@lru_cache(64)
def _check_unpacked_size(path: Path, *version: int) -> None:
    """Count its bytes without keeping them, before a parser makes more of each."""
    size = 0
    with streaming(path) as file:
        while block := file.read(2**22):
            require_unpackable(path, size := size + len(block))


def require_unpackable(path: Path, size: int) -> None:
    """Refuse a compressed file that unpacks to so many bytes, if that is past the limit."""
    if size > MAX_UNPACKED:
        raise ValueError(
            f"{path} unpacks to more than {MAX_UNPACKED:,} bytes; if it should, unpack it first."
        )
    require_memory(2 * size, f"Unpacking {path}", "give a smaller file")


def text_of(path: Path) -> str:
    """Return the whole of a UTF-8 text file."""
    with reading(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        return text.read()


def lines_of(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 text file."""
    with reading(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        yield from text


def arrays_of(path: Path) -> dict[str, Array]:
    """Return the arrays of an ``.npy`` or ``.npz`` file by name, refusing pickled objects."""
    with reading(path) as file:
        packed = []
        with suppress(Exception):  # NumPy will tell of any damage.
            packed = [it for it in zipfile.ZipFile(file).infolist() if it.compress_type]
        require_unpackable(path, sum(it.file_size for it in packed))
        try:
            if any(it.compress_type != zipfile.ZIP_DEFLATED for it in packed):
                raise ValueError  # Python unpacks the other kinds past the size that they state.
            file.seek(0)
            stored = np.load(file, allow_pickle=False)
            named = {"": stored} if isinstance(stored, np.ndarray) else stored
            return {name: np.asarray(array) for name, array in named.items()}
        except MemoryError:
            raise
        except Exception:  # A damaged header or archive can raise nearly anything.
            raise ValueError(
                f"{path} is damaged or holds Python objects, which are not safe to load; "
                "save plain arrays with numpy.save or numpy.savez."
            ) from None
