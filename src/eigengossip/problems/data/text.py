"""Corpora as they are stored: text, JSON Lines, Parquet, and files of tokens."""

import hashlib
import io
import json
import os
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TypeAlias

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.io.files import PathLike, is_compressed, pyarrow, streaming, suffix_of

#: The name of the sources of Python's standard library, which every installation has.
STDLIB = "stdlib"
#: Turns documents into tokens, including any end-of-text token after each.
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
        """A hash of the tokens."""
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
        return Corpus(name, [mapped(it for file in files for it in _bytes(file))], True)
    # A text is one document, and a long one is several that end with a line.
    return joined(name, (["".join(lines)] for it in files for lines in _lines(it)), tokenize)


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


def _is_table(path: Path) -> bool:
    """Return whether a file holds records. C4's are called .json.gz, and settings plain .json."""
    if suffix_of(path) != ".json":
        return suffix_of(path) in _TABLES
    with streaming(path) as stream:
        line = stream.readline(64 * _BLOCK)
    try:
        return bool(text_column(json.loads(line).keys(), path))
    except (ValueError, AttributeError):
        return False


def _require_text(path: Path) -> None:
    with streaming(path) as stream:
        if b"\0" in stream.read(_BLOCK):
            raise ValueError(
                f"{path} is a binary file, or UTF-16; give UTF-8 text, JSON Lines, Parquet, or "
                "tokens (.bin, .npy)."
            )


def _bytes(path: Path) -> Iterator[bytes]:
    _require_text(path)
    with streaming(path) as stream:
        while block := stream.read(_BLOCK):
            yield block


def _lines(path: Path) -> Iterator[list[str]]:
    """Yield a text's lines, about a block at a time."""
    _require_text(path)
    with streaming(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="\n")
        while lines := text.readlines(_BLOCK):
            yield lines


def _documents(path: Path) -> Iterator[list[str]]:
    """Yield the texts of a table, a batch at a time."""
    if suffix_of(path) == ".parquet":
        yield from _parquet(path)
        return
    numbers = count(1)
    for lines in _lines(path):
        numbered = zip(lines, numbers, strict=False)
        texts = (_record(line, f"Line {k:,} of {path}") for line, k in numbered if line.strip())
        yield list(filter(None, texts))


def _record(line: str, where: str) -> str | None:
    try:
        record = dict(json.loads(line))
    except (ValueError, TypeError):
        raise ValueError(f"{where} is no JSON object; give one on each line.") from None
    if not isinstance(text := record[text_column(record, where)], str | None):
        raise ValueError(f"{where} has a {type(text).__name__} for its text; give a string.")
    return text


def _parquet(path: Path) -> Iterator[list[str]]:
    arrow = pyarrow()
    with streaming(path) as stream:
        source = io.BytesIO(stream.read()) if is_compressed(path) else path
        try:
            table = arrow.parquet.ParquetFile(source)
            column = text_column(table.schema_arrow.names, path)
            kind = table.schema_arrow.field(column).type
            if "string" not in str(kind) or kind.num_fields:
                raise ValueError(f"{path} has {kind} for its text; give strings.")
            for batch in table.iter_batches(1024, columns=[column]):
                yield list(filter(None, batch.column(0).to_pylist()))
        except arrow.ArrowInvalid as error:
            raise OSError(error) from None  # which is reported as damage


def _tokens(path: Path) -> Array:
    """Map a NumPy file of whole numbers, one of llm.c's, or bare ones of 16 or 32 bits."""
    refusal = ValueError(f"{path} holds no tokens; give whole numbers from 0, of 16 or 32 bits.")
    try:
        run = np.load(path, "r") if path.suffix.lower() == ".npy" else _bin(path)
    except (ValueError, EOFError):
        raise refusal from None
    if not isinstance(run, np.ndarray) or run.dtype.kind not in "iu" or not run.size:
        raise refusal
    run = run.reshape(-1)
    if not 0 <= run[:_BLOCK].min() <= run[:_BLOCK].max() < _MOST_TOKEN:
        raise refusal
    return run


def _bin(path: Path) -> Array:
    raw = np.memmap(path, mode="r")
    if kind := _HEADERS.get(int.from_bytes(raw[:4].tobytes(), "little")):
        return raw[_HEADER_BYTES:].view(kind)
    if len(raw) % 4 == 0 and raw[:_BLOCK].view("<u4").max() < _MOST_TOKEN:
        return raw.view("<u4")
    sample = raw[:_BLOCK].view("<u2")
    # Weights and archives use all numbers about equally, where a language repeats its common words.
    uniform = np.bincount(sample).max() < min(len(sample) / 1000, 100)
    if uniform or raw[:4].tobytes() == b"PK\x03\x04":
        raise ValueError
    return raw.view("<u2")


def mapped(blocks: Iterable[bytes]) -> Array:
    """Join some bytes in a temporary file."""
    with tempfile.TemporaryFile() as file:
        file.writelines(blocks)
        file.flush()
        return np.memmap(file, mode="r") if file.tell() else np.empty(0, np.uint8)
