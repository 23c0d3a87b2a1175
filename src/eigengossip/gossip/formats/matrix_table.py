"""Square matrices in text, with or without labels, and how to tell one from an edge list."""

import math
import re
from collections.abc import Container
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import require_memory
from eigengossip.gossip.building import matrices
from eigengossip.gossip.building.raw import Matrices, in_order
from eigengossip.gossip.listings.columns import SOURCE, Column, caption_of, end_columns, role_of
from eigengossip.io.files import unguarded
from eigengossip.io.quantities import Amount, Unit
from eigengossip.io.tables import (
    MISSING,
    NO_ROUTE,
    TRUTHS,
    Row,
    Table,
    decimal_mark_of,
    folded,
    is_amount,
    is_number,
)

_WIDEST_EDGE_LIST = 3  # Unlabelled squares up to this size might be lists of links.
_LARGE, _BYTES_AS_NUMBER, _BYTES_AS_TEXT = 50, 40, 90  # rows, and the memory for each entry
_SUMMARY = re.compile(r"|(grand )?total|sum|mean|average|avg|median|min|max", re.IGNORECASE)
_REMARKS = re.compile(r"(note|remark|comment|description)s?", re.IGNORECASE)
_NAMED_FOR_RATES = re.compile(r"(?<![a-z])(bandwidths?|throughputs?|bw)(?![a-z])", re.IGNORECASE)


class _Square(NamedTuple):
    """A corner and the labels of the columns, above rows that each start with a label."""

    header: list[str]
    rows: list[Row]
    notes: tuple[str, ...] = ()

    @property
    def labels(self) -> list[str]:
        return [row.cells[0] for row in self.rows]


def read(table: Table, certain: bool) -> Matrices | None:
    """Return the matrix that a table holds, or None if it holds none.

    ``certain`` says that the user has called it a matrix, which settles the smallest squares.
    """
    width = max(len(row.cells) for row in [*table.head, *table.sample])
    if min(width, len(table.sample)) > _LARGE:
        _require_memory(width, _BYTES_AS_NUMBER)
        if not table.head and (grid := table.grid()) is not None and len(grid) == width:
            column = _column(table, grid.astype(float, copy=False), {}, "")
            return Matrices([column.costs()], None, None, column)
        _require_memory(width, _BYTES_AS_NUMBER + _BYTES_AS_TEXT)
    rows = list(islice(table.body(), 2 * width + 1))
    if len(rows) > 2 * width or any(row.braces for row in table.sample):
        return None

    # The header is in the head or, if the labels are numbers, the first row of the body.
    squares = [_square(header.cells, rows) for header in reversed(table.head)]
    if not is_number(rows[0].cells[0]):
        squares.append(_square(rows[0].cells, rows[1:]))
    squares = [square for square in squares if _have_entries(square.rows)]
    if square := next(filter(_has_same_labels, squares), None):
        return _matrix(table, square)
    if any(end_columns(row.cells) for row in table.possible_headers):
        return None
    if square := next(filter(_has_other_labels, squares), None):
        return _matrix(table, square)
    return _without_header(table, rows, certain) if _have_entries(rows[1:]) else None


def _require_memory(n: int, bytes_each: int) -> None:
    require_memory(bytes_each * n * n, f"Reading a full matrix on {n:,} nodes", "use an edge list")


def _square(header: list[str], rows: list[Row]) -> _Square:
    """Give the header a corner if it lacks one, and leave out any columns of remarks."""
    labels = {folded(row.cells[0]) for row in rows} - {""}
    width, (first, *others) = max((len(row.cells) for row in rows), default=0), map(folded, header)
    if first in labels - {*others} and (width > len(header) or labels == {first, *others}):
        header = ["", *header]
    nodes = {column for column, cell in enumerate(header) if column and folded(cell) in labels}
    if len(nodes) < 2 or 2 * len(nodes) < len(rows) or end_columns(header):
        return _Square(header, rows)
    remarks, names = {}, Row(0, header)
    for column in sorted({*range(1, max(width, len(header)))} - nodes):
        name = names.cell(column)
        filled = [cell for row in rows if (cell := row.cell(column)).lower() not in MISSING]
        # An entry with a typing error, such as "12?", is no remark.
        prose = filled and not any(_is_entry(cell) or cell[0].isdigit() for cell in filled)
        if prose or _REMARKS.fullmatch(name):
            remarks[column] = repr(name) if name else f"column {column + 1}"
    if not remarks:
        return _Square(header, rows)
    note = f"Left out, as remarks and not a node: {', '.join(remarks.values())}."
    rows = [row._replace(cells=_without(row.cells, remarks)) for row in rows]
    return _Square(_without(header, remarks), rows, (note,))


def _without(cells: list[str], columns: Container[int]) -> list[str]:
    kept = [cell for column, cell in enumerate(cells) if column not in columns]
    while len(kept) > 1 and not kept[-1]:
        kept.pop()
    return kept


def _have_entries(rows: list[Row]) -> bool:
    """Return whether the second column mostly holds entries, where an edge list has names."""
    seconds = [row.cells[1] for row in rows if len(row.cells) > 1]
    return 2 * sum(map(_is_entry, seconds)) >= len(seconds)


def _has_same_labels(square: _Square) -> bool:
    """Return whether the header repeats the labels of the rows, in any order."""
    (corner, *columns), labels = square.header, square.labels
    distinct = len(set(labels) - {""}) == len(labels) > 0
    same = sorted(map(folded, columns)) == sorted(map(folded, labels))
    return distinct and same and (len(labels) > 1 or corner in ("", "node"))


def _has_other_labels(square: _Square) -> bool:
    """Return whether the header names nodes, although not just those that the rows name."""
    (corner, *columns), labels = square.header, square.labels
    shared = set(columns) & set(labels)
    if 2 * len(shared) > len(columns) > 2:
        return True
    if len(columns) < 2 or any(map(is_number, labels)) or len(set(labels)) < len(labels):
        return False
    is_corner = not corner or SOURCE.match(corner) or role_of(corner) not in (None, "other")
    return bool(shared or is_corner) and all(role_of(cell) == "other" for cell in columns)


def _without_header(table: Table, rows: list[Row], certain: bool) -> Matrices | None:
    """Read a square with labels on one side or on none."""
    width, firsts = max(len(row.cells) for row in rows), [row.cells[0] for row in rows]
    if 2 * sum(map(_is_entry, firsts)) <= len(rows):  # The rows have labels.
        is_square = len(rows) == width - 1 > 1 and _is_entry(rows[0].cell(1))
        return _matrix(table, _Square(["", *firsts], rows)) if is_square else None

    numbers = list(map(str, range(width)))
    if rows[0].cells == numbers and len(rows) == width + 1:
        rows = rows[1:]
    if len(rows) != width:
        return None
    small = width <= _WIDEST_EDGE_LIST and not certain
    if small and not all(len(it.cells) == width and all(map(_is_entry, it.cells)) for it in rows):
        return None
    names = table.head[-1].cells if table.head and len(table.head[-1].cells) == width else None
    labels = names or numbers
    rows = [it._replace(cells=[label, *it.cells]) for label, it in zip(labels, rows, strict=True)]
    matrix = _matrix(table, _Square(["", *labels], rows), full_rows=True)
    if small and not _unlike_links(matrix.arrays[0]):
        return None
    return matrix if names else replace(matrix, names=None)


def _is_entry(cell: str) -> bool:
    plain = is_amount(cell) or cell.lower() in MISSING or cell.lower() in TRUTHS
    return plain or _is_fraction(cell) or NO_ROUTE.fullmatch(cell) is not None


def _is_fraction(cell: str) -> bool:
    top, _, bottom = cell.partition("/")
    return top.isdecimal() and bottom.isdecimal() and int(bottom) > 0


def _entry(table: Table, cell: str, row: Row, link: tuple[str, str]) -> float | Amount:
    if cell.lower() in MISSING:
        return math.nan
    if "/" in cell and _is_fraction(cell):
        top, bottom = map(int, cell.split("/"))
        return top / bottom
    return table.amount(cell, row, link)


def _matrix(table: Table, square: _Square, full_rows: bool = False) -> Matrices:
    """Read the entries, in order of the nodes. Without ``full_rows``, a row may end in blanks."""
    corner, *columns = square.header
    names, down, across = _places(*([*map(unguarded, it)] for it in (square.labels, columns)))
    n, width = len(names), len(columns)
    _require_memory(n, _BYTES_AS_NUMBER)
    if square.notes:  # A remark may have looked like a number.
        table = replace(table, decimal_mark=decimal_mark_of(square.rows))
    values, closed, units = np.full((n, n), math.nan), np.zeros((n, n), bool), {}
    for i, row in zip(down, square.rows, strict=True):
        cells = row.cells[1:]
        # Without labels or separators, nothing shows which entry a short row lacks.
        if len(cells) > width or (len(cells) < width and (full_rows or not table.separator)):
            raise table.error(
                row, f"the row has {len(cells)} entries, not {width}; make the matrix square"
            )
        if numbers := table.plain_numbers(cells):
            values[i, across[: len(cells)]] = numbers
            continue
        for j, cell in zip(across, cells, strict=False):
            if NO_ROUTE.fullmatch(cell):
                closed[i, j], values[i, j] = True, 0
            elif isinstance(entry := _entry(table, cell, row, (names[i], names[j])), Amount):
                values[i, j], units[i, j] = entry
            else:
                values[i, j] = entry
    column = _column(table, values, units, corner)
    if n == len(down) == len(across) and all(names):
        blank, notes = matrices.blank_pair(values), square.notes
    else:
        blank, notes = None, (_one_sided(table, names, down, across, column), *square.notes)
    values[np.isnan(values)] = 0
    return Matrices([column.costs()], names, blank, column, closed if closed.any() else None, notes)


def _places(rows: list[str], columns: list[str]) -> tuple[list[str], list[int], list[int]]:
    """Return the nodes in order, and the node of each row and of each column."""
    if rows == columns and len(set(rows)) < len(rows):
        return rows, list(range(len(rows))), list(range(len(rows)))
    own, alike = set(rows), {folded(label): label for label in rows}
    columns = [label if label in own else alike.get(folded(label), label) for label in columns]
    names = in_order(dict.fromkeys([*rows, *columns]))
    number = {name: node for node, name in enumerate(names)}
    return names, [number[label] for label in rows], [number[label] for label in columns]


def _column(table: Table, values: Array, units: dict[tuple[int, int], Unit], corner: str) -> Column:
    """Return the entries with their units, and with what the corner, title or file calls them."""
    caption = f"{caption_of(table.titles)} {corner}".strip()
    column = Column("cost", values, caption=caption)
    if units:
        kinds = {unit.measures for unit in units.values()}
        if len(kinds) > 1:
            raise ValueError(
                f"{table.path} mixes units of {' and '.join(sorted(kinds))}; give each a matrix."
            )
        sizes = np.full(values.shape, math.nan)
        sizes[tuple(np.array(list(units)).T)] = [unit.size for unit in units.values()]
        column = replace(column, kind=kinds.pop(), sizes=sizes)
    stem = table.path.stem
    if column.role is None and _NAMED_FOR_RATES.search(stem) and role_of(stem) == "bandwidth":
        column = replace(column, caption=f"{stem} {caption}".strip())
    # A design must not take a bandwidth for a cost.
    return replace(column, name="bandwidth") if column.role == "bandwidth" else column


def _one_sided(
    table: Table, names: list[str], down: list[int], across: list[int], column: Column
) -> str:
    """Return a note on the nodes that lack a row or a column, unless that looks like a mistake."""
    only_rows, only_columns = (sorted({*a} - {*b}) for a, b in ((down, across), (across, down)))
    stray = sorted(names[node] for node in [*only_rows, *only_columns])
    listed = ", ".join(label or "one is blank" for label in stray[:4]) or "one is repeated"
    if (
        len(set(across)) < len(across)
        or len(set(down)) < len(down)
        or any(map(_SUMMARY.fullmatch, stray))
        or (column.amounts[np.ix_(only_rows, only_columns)] == 0).any()  # one node, spelt twice
        or (column.role is None and not (column.amounts > 1).any())
    ):
        raise ValueError(
            f"The rows and columns of {table.path} have different labels ({listed}); give each "
            "node one row and one column, or use read_as='edges' (--read-as edges) if each row is "
            "a link."
        )
    return f"Some nodes have only a row or only a column: {listed}{', ...' * (len(stray) > 4)}."


def _unlike_links(values: Array) -> bool:
    """Return whether a small square cannot sensibly be a few links with their costs."""
    ends = values[:, :2]
    if len(values) == 1 or np.any(ends != np.round(ends)):
        return True
    binary = bool(np.isin(values, (0, 1)).all())
    if len(values) == 2:
        return binary and matrices.nearly_stochastic(values)
    return binary or not values.diagonal().any()
