"""Corpora as they are stored: text, JSON Lines, Parquet, and files of tokens."""

import codecs
import hashlib
import io
import json
import os
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.io.files import DAMAGE, OPENERS, PathLike

#: The name of the sources of Python's standard library, which every installation has.
STDLIB = "stdlib"
#: Turns documents into tokens, with any that ends each.
Tokenize: TypeAlias = Callable[[list[str]], Array]

_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_TABLES, _TOKENS = {".jsonl", ".ndjson", ".json", ".parquet"}, {".bin", ".npy"}
_COLUMNS = "text", "content"
_BLOCK, _MOST_TOKEN = 2**20, 2**20
#: The first words of llm.c's files, with the type of the tokens after their header.
_HEADERS, _HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024


@dataclass(frozen=True, eq=False)
class Corpus:
    """Runs of tokens, which may be mapped from files.

    Attributes
    ----------
    of_bytes
        Whether the tokens are the bytes of a text.
    """

    name: str
    runs: list[Array]
    of_bytes: bool = False
    notes: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """What tells it from another."""
        digest = hashlib.sha256()
        for block in self._blocks():
            digest.update(block.tobytes())
        return digest.hexdigest()

    @cached_property
    def vocabulary(self) -> int:
        """How many tokens a model must know."""
        return 256 if self.of_bytes else 1 + max(map(int, map(np.max, self._blocks())), default=0)

    def _blocks(self) -> Iterator[Array]:
        return (run[k : k + _BLOCK] for run in self.runs for k in range(0, len(run), _BLOCK))


def read_corpus(source: PathLike, tokenize: Tokenize | None = None) -> Corpus:
    """Read a file, the files below a folder, or ``stdlib``. Without ``tokenize``, text is bytes.

    A folder's files are joined in the order of their paths, without hidden ones. If some are tables
    or tokens, the others are left out, as they describe those.
    """
    path = Path(source).expanduser()
    if str(source).lower() == STDLIB and not path.exists():
        found = _files(Path(sysconfig.get_path("stdlib")), _NOT_STDLIB)
        name, files = STDLIB, [file for file in found if file.suffix == ".py"]
    elif path.exists():
        name, files = path.resolve().name, list(_files(path, set())) if path.is_dir() else [path]
    else:
        raise FileNotFoundError(
            f"There is no file or folder {source}; give a corpus, a folder of them, or {STDLIB}."
        )
    tokens = [it for it in files if it.suffix.lower() in _TOKENS]
    tables = [it for it in files if _is_table(it)]
    if tokens and tables:
        raise ValueError(
            f"{name} has text in {tables[0].name} and tokens in {tokens[0].name}; give one."
        )
    used = tokens or tables or files
    notes = [f"Only {len(used):,} of the {len(files):,} files of {name} hold its data."]
    notes *= len(used) < len(files)
    if tokens:
        runs = list(map(_tokens, tokens))
        kinds = " and ".join(sorted({it.dtype.name for it in runs}))
        return Corpus(name, runs, notes=(*notes, f"{name} was read as tokens, of type {kinds}."))
    if tables:
        return joined(name, (it for file in tables for it in _documents(file)), tokenize, notes)
    if tokenize is None:
        return Corpus(name, [mapped(it for file in files for it in _text(file))], True)
    return joined(name, (it for file in files for it in _paragraphs(file)), tokenize)


def joined(
    name: str, batches: Iterable[list[str]], tokenize: Tokenize | None, notes: Iterable[str] = ()
) -> Corpus:
    """Return a corpus of documents. As bytes, each is followed by an empty line."""
    if tokenize:
        run = mapped(tokenize(it).astype("<u4").tobytes() for it in batches if it).view("<u4")
    else:
        run = mapped(
            "".join(f"{it}\n\n" for it in own).encode("utf-8", "replace") for own in batches
        )
    return Corpus(name, [run], tokenize is None, tuple(notes))


def text_column(names: Iterable[str], where: object) -> str:
    """Return which of some columns holds the text."""
    known = {name.strip().lower(): name for name in names}
    if (found := next((known[it] for it in _COLUMNS if it in known), None)) is None:
        raise ValueError(
            f"{where} has no column called text, but {', '.join(known.values()) or 'none'}; "
            "rename the one to train on."
        )
    return found


def _files(folder: Path, skipped: set[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        yield from filter(Path.is_file, paths)


def _kind(path: Path) -> str:
    """Return a file's suffix, behind that of any compression."""
    return (path.with_suffix("") if _is_packed(path) else path).suffix.lower()


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() in {*OPENERS, ".zst", ".zstd"}


def _is_table(path: Path) -> bool:
    """Return whether a file holds records. C4's are called .json.gz, and settings plain .json."""
    if _kind(path) != ".json":
        return _kind(path) in _TABLES
    with _opened(path) as stream:
        line = io.BufferedReader(stream).readline(64 * _BLOCK)  # type: ignore[type-var]
    try:
        return bool(text_column(json.loads(line).keys(), path))
    except (ValueError, AttributeError):
        return False


def _arrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet and zstd need pyarrow; install eigengossip[text].") from None
    return pyarrow


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    opener = OPENERS.get(path.suffix.lower(), open)
    zstd = _is_packed(path) and opener is open
    try:
        with _arrow().input_stream(path, "zstd") if zstd else opener(path, "rb") as stream:
            yield stream
    except PermissionError:
        raise
    except DAMAGE as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); get it again.") from None


def _text(path: Path) -> Iterator[bytes]:
    """Yield the bytes of a text. UTF-16, as Windows saves it, becomes UTF-8."""
    with _opened(path) as stream:
        first = stream.read(_BLOCK)
        blocks = chain([first], iter(lambda: stream.read(_BLOCK), b""))
        if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            yield from map(str.encode, codecs.iterdecode(blocks, "utf-16", "replace"))
        elif b"\0" in first:
            raise ValueError(
                f"{path} is a binary file; give text, JSON Lines, Parquet, or tokens (.bin, .npy)."
            )
        else:
            yield from blocks


def _lines(path: Path) -> Iterator[list[str]]:
    """Yield a text's whole lines, a block at a time."""
    rest = ""
    for block in codecs.iterdecode(_text(path), "utf-8-sig", "replace"):
        *lines, rest = (rest + block).split("\n")
        yield lines
    yield [rest]


def _paragraphs(path: Path) -> Iterator[list[str]]:
    """Yield a text as one document, or a long one as several that end with a line."""
    blocks = ("\n".join(lines) for lines in _lines(path) if lines)
    text = ""
    for block in blocks:
        if len(text) >= _BLOCK:
            yield [text + "\n"]
            text = block
        else:
            text = f"{text}\n{block}" if text else block
    yield [text] if text else []


def _documents(path: Path) -> Iterator[list[str]]:
    """Yield the texts of a table, a batch at a time."""
    if _kind(path) == ".parquet":
        yield from _parquet(path)
        return
    number = 0
    for lines in _lines(path):
        found = []
        for number, line in enumerate(lines, number + 1):  # noqa: B020
            if line.strip():
                found.append(_record(line, f"Line {number:,} of {path}"))
        yield list(filter(None, found))


def _record(line: str, where: str) -> str | None:
    try:
        record = dict(json.loads(line))
    except (ValueError, TypeError):
        raise ValueError(f"{where} is no JSON object; give one on each line.") from None
    if not isinstance(text := record[text_column(record, where)], str | None):
        raise ValueError(f"{where} has a {type(text).__name__} for its text; give a string.")
    return text


def _parquet(path: Path) -> Iterator[list[str]]:
    arrow = _arrow()
    with _opened(path) as stream:
        try:
            table = arrow.parquet.ParquetFile(
                io.BytesIO(stream.read()) if _is_packed(path) else path
            )
            column = text_column(table.schema_arrow.names, path)
            if (
                "string" not in str(kind := table.schema_arrow.field(column).type)
                or kind.num_fields
            ):
                raise ValueError(f"{path} has {kind} for its text; give strings.")
            for batch in table.iter_batches(1024, columns=[column]):
                yield list(filter(None, batch.column(0).to_pylist()))
        except arrow.ArrowInvalid as error:
            raise OSError(error) from None


def _tokens(path: Path) -> Array:
    """Map a NumPy file of whole numbers, one of llm.c's, or bare ones of 16 or 32 bits."""
    refusal = ValueError(f"{path} holds no tokens; give whole numbers from 0, of 16 or 32 bits.")
    try:
        run = (
            np.load(path, "r")
            if path.suffix.lower() == ".npy"
            else _bare(np.memmap(path, mode="r"))
        )
    except (ValueError, EOFError):
        raise refusal from None
    if not isinstance(run, np.ndarray) or run.dtype.kind not in "iu" or not run.size:
        raise refusal
    run = run.reshape(-1)
    if not 0 <= run[:_BLOCK].min() <= run[:_BLOCK].max() < _MOST_TOKEN:
        raise refusal
    return run


def _bare(raw: Array) -> Array:
    if kind := _HEADERS.get(int.from_bytes(raw[:4].tobytes(), "little")):
        return raw[_HEADER_BYTES:].view(kind)
    if len(raw) % 4 == 0 and raw[:_BLOCK].view("<u4").max() < _MOST_TOKEN:
        return raw.view("<u4")
    sample = raw[:_BLOCK].view("<u2")
    # Weights and archives use all numbers about equally, where a language repeats its common words.
    if raw[:4].tobytes() == b"PK\x03\x04" or np.bincount(sample).max() < min(
        len(sample) / 1000, 100
    ):
        raise ValueError
    return raw.view("<u2")


def mapped(blocks: Iterable[bytes]) -> Array:
    """Join some bytes in a temporary file."""
    with tempfile.TemporaryFile() as file:
        file.writelines(blocks)
        file.flush()
        return np.memmap(file, mode="r") if file.tell() else np.empty(0, np.uint8)
