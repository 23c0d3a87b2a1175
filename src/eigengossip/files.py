"""Reading files, and writing them so that a reader sees the old contents or the new, whole."""

import csv
import gzip
import io
import json
import math
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

import numpy as np

from eigengossip.arrays import Array

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that takes the place of ``path`` on success."""
    path = Path(path)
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
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text."""
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table. Missing numbers are empty, and no text can act as a spreadsheet formula."""
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return None if isinstance(value, float) and math.isnan(value) else value


def suffix_of(path: Path) -> str:
    """Return the suffix that tells a file's format: in lower case, and before any ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, gzipped if its name says so, and name it in any complaint about its bytes."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            yield cast(IO[bytes], file)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); get it again.") from None


def lines_of(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 text file."""
    with reading(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        yield from text


def arrays_of(path: Path) -> dict[str, Array]:
    """Return the arrays of an ``.npy`` or ``.npz`` file by name, refusing pickled objects."""
    with reading(path) as file:
        try:
            stored = np.load(file, allow_pickle=False)
            return {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
        except ValueError:
            raise ValueError(
                f"{path} is damaged or holds Python objects, which are not safe to load; "
                "save plain arrays with numpy.save or numpy.savez."
            ) from None
