"""Delimited text as people save it: any separator, titles, comments, empty rows, decimal commas."""

import csv
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.io.files import lines_of
from eigengossip.io.quantities import Amount, split_unit

#: How people write that there is no value, in lower case.
MISSING = frozenset(("", "-", "--", "na", "n/a", "#n/a", "nan", "none", "null", *"\u2013\u2014"))
#: How people write that two nodes cannot talk.
NO_ROUTE = re.compile(
    r"no[\s_-]?route( to host)?|(destination )?(host |net |network )?unreachable", re.IGNORECASE
)
TRUTHS = {"false": 0.0, "true": 1.0}

_SAMPLE_ROWS = 200
_SEPARATORS = ("\t", ";", "|", ",")
# A spreadsheet's failed formula, such as #DIV/0!, is a bad value and not a comment.
_COMMENT = re.compile(r"#(?!N/A|NAME\?|[A-Z/0]+!)|%|//|```")
# The line under the header of a Markdown table, or around a drawn one.
_RULE = re.compile(r"(?=.*[|+])(?=\||.*(---|:-|-:))[-=:|+ \t]*[-=][-=:|+ \t]*")
_EMPHASIS = re.compile(r"(\*{1,2}|__|`)(.+?)\1")
_NUMBER = re.compile(
    r"[-+]?((\d+([.,]\d{3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.IGNORECASE
)
# A true minus sign, and the unbreakable spaces that group thousands.
_TYPESET = str.maketrans("\u2212", "-", "\u00a0\u202f")
_COMMA_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_POINT_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")


class Row(NamedTuple):
    """The cells of one line, without the empty ones at its end, and any closing ``{...}``."""

    line: int
    cells: list[str]
    braces: str = ""

    def cell(self, column: int) -> str:
        """Return a cell, which is empty past the end of the row."""
        return self.cells[column] if column < len(self.cells) else ""


def is_number(cell: str) -> bool:
    """Return whether a cell is a number in any spelling that `Table.number` may accept."""
    return _NUMBER.fullmatch(cell if cell.isascii() else cell.translate(_TYPESET)) is not None


def is_amount(cell: str) -> bool:
    """Return whether a cell is a number, with or without a unit."""
    return is_number(cell) or bool((split := split_unit(cell)) and is_number(split[0]))


def _is_value(cell: str) -> bool:
    return is_amount(cell) or NO_ROUTE.fullmatch(cell) is not None


def folded(name: str) -> str:
    """Return what is left of a name without its letter case, width and final full stop."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


@dataclass(frozen=True)
class Table:
    """A text file whose layout is known. Its body is streamed, so it may be large.

    Attributes
    ----------
    margin
        How many empty columns lie to the left of the table.
    head
        The rows above the body: titles, and perhaps a header.
    comment
        The cells of the last comment above the body, where ``numpy.savetxt`` puts a header.
    titles
        The lines above the body that are not in the table's columns, comments included.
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
    titles: list[str]
    sample: list[Row]
    width: int
    decimal_mark: str | None

    @classmethod
    def open(cls, path: Path) -> "Table":
        """Work out the layout of a file from its first lines."""
        separator = _separator([text for _, text, _ in islice(_content(path), _SAMPLE_ROWS)])
        rows = list(islice(_rows(path, separator), _SAMPLE_ROWS))
        if not rows:
            raise ValueError(f"{path} has no rows of data; check that it is the right file.")
        later = rows[len(rows) // 2 :]  # These are below any titles and header.
        margin = min(next(i for i, cell in enumerate(row.cells) if cell) for row in later)
        rows = [_without_margin(row, margin) for row in rows]
        later = rows[len(rows) // 2 :]
        widths = Counter(len(row.cells) for row in later)
        width = max(widths, key=lambda width: (widths[width], width))
        numeric = [
            column
            for column in range(width)
            if 2 * sum(_is_value(row.cell(column)) for row in later) > len(later)
        ]
        top = next(
            (i for i, row in enumerate(rows) if not _is_heading(row, rows, width, numeric)), 0
        )
        above = [line.strip() for line in islice(lines_of(path), rows[top].line - 1)]
        comments = [line.lstrip("#%/ ") for line in above if _COMMENT.match(line)]
        comment = _cells(comments[-1], separator) if comments else []
        body = rows[top:]
        header = rows[top - 1].line if top and len(rows[top - 1].cells) >= max(2, width - 1) else 0
        titles = [line for number, line in enumerate(above, start=1) if number != header]
        mark = decimal_mark_of(body)
        return cls(path, separator, margin, rows[:top], comment, titles, body, width, mark)

    @property
    def numbered(self) -> bool:
        """Whether the first column counts the rows, from 0 or from 1."""
        firsts = [row.cells[0] for row in self.sample]
        return any(firsts == [str(i + start) for i in range(len(firsts))] for start in (0, 1))

    @property
    def possible_headers(self) -> list[Row]:
        """The head and the next few rows, since a header of words can pass for a row of names."""
        return [*self.head, *self.sample[:5]]

    def below(self, header: Row) -> "Table":
        """Return the table with this row, and those above it, in its head."""
        count = sum(row.line <= header.line for row in self.sample)
        return replace(self, head=self.head + self.sample[:count], sample=self.sample[count:])

    def body(self) -> Iterator[Row]:
        """Yield the rows below the head."""
        rows = islice(_rows(self.path, self.separator), len(self.head), None)
        return (_without_margin(row, self.margin) for row in rows) if self.margin else rows

    def grid(self) -> Array | None:
        """Read the body fast, if it is only full rows of finite numbers."""
        if self.margin or self.decimal_mark == "," or not self.sample:
            return None
        for dtype in (np.int32, float):  # Integers are read several times faster.
            lines = islice(lines_of(self.path), self.sample[0].line - 1, None)
            with suppress(ValueError), warnings.catch_warnings():
                warnings.simplefilter("error", DeprecationWarning)  # or old NumPy cuts 1.5 to 1
                grid = np.loadtxt(lines, dtype, comments=None, delimiter=self.separator, ndmin=2)
                return grid if np.isfinite(grid).all() else None
        return None

    def plain_numbers(self, cells: list[str]) -> list[float] | None:
        """Read many cells fast, or return None if any of them needs `number`."""
        try:
            return None if self.decimal_mark == "," else list(map(float, cells))
        except ValueError:
            return None

    def number(self, cell: str, row: Row, link: tuple[str, str] | None = None) -> float:
        """Read a cell as a number, or raise ValueError naming its line, and its link if given."""
        text = cell if cell.isascii() else cell.translate(_TYPESET)
        if self.decimal_mark == ",":
            text = text.replace(".", "") if _POINT_GROUPS.fullmatch(text) else text
            text = text.replace(",", ".")
        elif "," in text and _COMMA_GROUPS.fullmatch(text):
            if self.decimal_mark is None:
                raise self.error(
                    row, f"{cell!r} could be thousands or a decimal; write it without a comma"
                )
            text = text.replace(",", "")
        try:
            return float(text)
        except ValueError:
            if cell.lower() in TRUTHS:
                return TRUTHS[cell.lower()]
            found = f"{cell!r} is not a number" if cell else "a value is missing"
            found += f", on the link between {link[0]} and {link[1]}" if link else ""
            raise self.error(row, f"{found}; correct or remove it") from None

    def amount(self, cell: str, row: Row, link: tuple[str, str] | None = None) -> float | Amount:
        """Read a cell as `number` does, with its unit if it has one."""
        if cell[-1:].isdigit() and cell[0] != "$":
            return self.number(cell, row, link)
        digits, unit = split_unit(cell) or (cell, None)
        value = self.number(digits, row, link)
        return Amount(value, unit) if unit else value

    def error(self, row: Row, message: str) -> ValueError:
        """Return an error about a row."""
        return ValueError(f"{self.path}, line {row.line}: {message}.")


def _content(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the text and any closing braces of each line that is not a comment."""
    start = [line.strip() for line in islice(lines_of(path), _SAMPLE_ROWS)]
    markdown = any(map(_RULE.fullmatch, start)) and any("|" in line for line in start)
    for number, line in _markdown(path) if markdown else enumerate(lines_of(path), start=1):
        bare = line.strip()
        if "\0" in bare:
            raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8.")
        if not bare or _COMMENT.match(bare):
            continue
        line = unicodedata.normalize("NFC", line)
        cut = line.find("{") if bare.endswith("}") else -1
        text, braces = (line, "") if cut <= 0 else (line[:cut], line[cut:].strip())
        if '"' in text and text.count('"') % 2:
            raise ValueError(
                f"{path}, line {number}: a quote is not closed; keep each row on one line."
            )
        yield number, text, braces


def _markdown(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the numbered rows of a Markdown table, without its rules or the text around it."""
    ruled = ended = False
    for number, line in enumerate(lines_of(path), start=1):
        if _RULE.fullmatch(line.strip()):
            if ended:
                raise ValueError(f"{path}, line {number}: a second table; give each its own file.")
            ruled = True
        elif "|" in line:
            yield number, _EMPHASIS.sub(r"\2", line)
        else:
            ended = ruled


def _rows(path: Path, separator: str | None) -> Iterator[Row]:
    for number, text, braces in _content(path):
        if cells := _cells(text, separator):
            yield Row(number, cells, braces)


def _without_margin(row: Row, margin: int) -> Row:
    return row if any(row.cells[:margin]) else row._replace(cells=row.cells[margin:])


def _cells(text: str, separator: str | None) -> list[str]:
    if "#" in text and '"' not in text:
        text = re.split(r"\s#(?:\s|$)" if separator else r"\s#", text, maxsplit=1)[0]
    if '"' not in text:
        cells = text.split(separator)
    else:
        text = text.rstrip("\r\n") if separator else " ".join(text.split())
        try:
            cells = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))
        except csv.Error:  # One huge cell, so this is not the separator.
            cells = [text]
    cells = list(map(str.strip, cells))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _separator(lines: list[str]) -> str | None:
    """Return the mark that splits most lines, or None for runs of white space."""
    for mark in _SEPARATORS:
        rows = [(_cells(line, mark), line) for line in lines]
        later = [(cells, line) for cells, line in rows[len(rows) // 2 :] if cells]
        split = [(cells, line) for cells, line in later if len(cells) > 1]
        if not split or 2 * len(split) < len(later):
            continue
        only_spacing = all(cells == _cells(line, None) for cells, line in rows if len(cells) > 1)
        if not only_spacing and not all(_are_spaced_numbers(*row) for row in split):
            return mark
    return None


def _are_spaced_numbers(cells: list[str], line: str) -> bool:
    """Return whether a line such as ``0,5 0,5`` is numbers, and these cells cut across them."""
    words = _cells(line, None)
    return any(len(cell.split()) > 1 for cell in cells) and all(
        is_number(word) and word[-1] != "," for word in words
    )


def _is_heading(row: Row, rows: list[Row], width: int, numeric: list[int]) -> bool:
    """Return whether a row has words where the body has numbers, or is a lone cell."""
    if len(row.cells) == 1 < width:
        return True
    # A row that shares a name with the others is one of them, with a bad or missing value.
    text = set(range(width)).difference(numeric)
    others = [other.cells for other in rows if other.cells != row.cells]
    names = {cell for cells in others for i, cell in enumerate(cells) if i in text} - MISSING
    shares = any(cell in names for i, cell in enumerate(row.cells) if i in text)
    if shares and (len(row.cells) == width or len(text) > 1):
        return False
    if len(row.cells) != width and not any(map(is_amount, row.cells)):
        return True
    filled = [cell for cell in map(row.cell, numeric) if cell.lower() not in MISSING]
    words = sum(bool(re.search(r"[^\W\d]", cell)) and not _is_value(cell) for cell in filled)
    return 2 * words > len(filled)


def decimal_mark_of(rows: list[Row]) -> str | None:
    """Return the decimal mark, if any number shows which it is."""
    if not all(map(_COMMA_GROUPS.fullmatch, _numbers_with(",", rows))):
        return ","
    return "." if any(_numbers_with(".", rows)) else None


def _numbers_with(mark: str, rows: list[Row]) -> Iterator[str]:
    cells = (cell for row in rows for cell in row.cells if mark in cell)
    return filter(is_number, (split[0] if (split := split_unit(cell)) else cell for cell in cells))
