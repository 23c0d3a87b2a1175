"""Delimited text as people save it: any separator, titles, comments, empty rows, decimal commas."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from eigengossip.files import lines_of

_SAMPLE_ROWS = 200
_SEPARATORS = ("\t", ";", "|", ",")
_COMMENTS = ("#", "%", "//")
_NUMBER = re.compile(r"[-+\u2212]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.IGNORECASE)
_COMMA_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_POINT_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")


class Row(NamedTuple):
    """The cells of one line, without the empty ones at its end, and any closing ``{...}``."""

    line: int
    cells: list[str]
    braces: str = ""


def is_number(cell: str) -> bool:
    """Return whether a cell is a number in any spelling that `Table.number` may accept."""
    return _NUMBER.fullmatch(cell) is not None


@dataclass(frozen=True)
class Table:
    """A text file whose layout is known. Its body is streamed, so it may be large.

    Attributes
    ----------
    head
        The rows above the body: titles, and perhaps a header.
    comment
        The cells of the last comment above the body, where ``numpy.savetxt`` puts a header.
    sample
        The first rows of the body.
    width
        The usual number of cells in a row of the body.
    """

    path: Path
    separator: str | None
    margin: int
    head: list[Row]
    comment: list[str]
    sample: list[Row]
    width: int
    decimal_mark: str | None

    @classmethod
    def open(cls, path: Path) -> "Table":
        """Work out the layout of a file from its first lines."""
        separator = _separator([text for _, text, _ in islice(_content(path), _SAMPLE_ROWS)])
        rows = list(islice(_rows(path, separator, 0), _SAMPLE_ROWS))
        if not rows:
            raise ValueError(f"{path} has no rows of data; check that it is the right file.")
        later = rows[len(rows) // 2 :]
        margin = min(next(i for i, cell in enumerate(row.cells) if cell) for row in later)
        if margin:
            rows = list(islice(_rows(path, separator, margin), _SAMPLE_ROWS))
            later = rows[len(rows) // 2 :]
        widths = Counter(len(row.cells) for row in later)
        width = max(widths, key=lambda width: (widths[width], width))
        numeric = [
            column
            for column in range(width)
            if 2 * sum(is_number("".join(row.cells[column : column + 1])) for row in later)
            > len(later)
        ]
        top = next((i for i, row in enumerate(rows) if not _is_heading(row, width, numeric)), 0)
        above = [line.strip() for line in islice(lines_of(path), rows[top].line - 1)]
        comments = [line.lstrip("#%/ ") for line in above if line.startswith(_COMMENTS)]
        comment = _cells(comments[-1], separator) if comments else []
        body = rows[top:]
        return cls(path, separator, margin, rows[:top], comment, body, width, _decimal_mark(body))

    def body(self) -> Iterator[Row]:
        """Yield the rows below the head."""
        return islice(_rows(self.path, self.separator, self.margin), len(self.head), None)

    def number(self, cell: str, row: Row) -> float:
        """Read a cell as a number, or raise ValueError naming its line."""
        text = cell.replace("\u2212", "-")
        if self.decimal_mark == ",":
            text = (text.replace(".", "") if _POINT_GROUPS.fullmatch(text) else text).replace(
                ",", "."
            )
        elif _COMMA_GROUPS.fullmatch(text):
            if self.decimal_mark is None:
                raise self.error(
                    row, f"{cell!r} could be thousands or a decimal; write it without a comma"
                )
            text = text.replace(",", "")
        try:
            return float(text)
        except ValueError:
            found = f"{cell!r} is not a number" if cell else "a value is missing"
            raise self.error(row, f"{found}; correct or remove it") from None

    def error(self, row: Row, message: str) -> ValueError:
        """Return an error about a row."""
        return ValueError(f"{self.path}, line {row.line}: {message}.")


def _content(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the text and any closing braces of each line that is not a comment."""
    for number, line in enumerate(lines_of(path), start=1):
        bare = line.strip()
        if "\0" in bare:
            raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8.")
        if bare and not bare.startswith(_COMMENTS):
            cut = line.find("{") if bare.endswith("}") else -1
            yield (number, line, "") if cut <= 0 else (number, line[:cut], line[cut:].strip())


def _rows(path: Path, separator: str | None, margin: int) -> Iterator[Row]:
    for number, text, braces in _content(path):
        if cells := _cells(text, separator):
            yield Row(number, cells if any(cells[:margin]) else cells[margin:], braces)


def _cells(text: str, separator: str | None) -> list[str]:
    if "#" in text and '"' not in text:
        text = re.split(r"\s#(?:\s|$)" if separator else r"\s#", text, maxsplit=1)[0]
    if '"' not in text:
        cells = text.split(separator)
    else:
        text = text.rstrip("\r\n") if separator else " ".join(text.split())
        cells = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _separator(lines: list[str]) -> str | None:
    """Return the mark that splits most lines, or None for runs of white space."""
    lines = lines[len(lines) // 2 :]
    for mark in _SEPARATORS:
        split = [line for line in lines if len(_cells(line, mark)) > 1]
        if not split or 2 * len(split) < sum(bool(_cells(line, mark)) for line in lines):
            continue
        words = [_cells(line, None) for line in split]
        only_spacing = words == [_cells(line, mark) for line in split]
        only_decimals = all(
            len(row) > 1 and all(is_number(word) and word[-1] != "," for word in row)
            for row in words
        )
        if not only_spacing and not (mark == "," and only_decimals):
            return mark
    return None


def _is_heading(row: Row, width: int, numeric: list[int]) -> bool:
    """Return whether a row has words where the body has numbers, or is a lone cell."""
    filled = [row.cells[column] for column in numeric if column < len(row.cells)]
    words = sum(bool(re.search(r"[^\W\d]", cell)) and not is_number(cell) for cell in filled)
    if len(row.cells) == 1 < width:
        return True
    if len(row.cells) != width and not any(map(is_number, row.cells)):
        return True
    return 2 * words > sum(map(bool, filled))


def _decimal_mark(rows: list[Row]) -> str | None:
    """Return the decimal mark, if any number shows which it is."""
    numbers = [cell for row in rows for cell in row.cells if "," in cell or "." in cell]
    numbers = list(filter(is_number, numbers))
    if any("," in cell and not _COMMA_GROUPS.fullmatch(cell) for cell in numbers):
        return ","
    return "." if any("." in cell for cell in numbers) else None
