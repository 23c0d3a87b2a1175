"""Square matrices in text, with or without labels, and how to tell one from an edge list."""

import math
from itertools import islice

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import require_memory
from eigengossip.gossip import matrices
from eigengossip.gossip.formats.edge_list import end_columns
from eigengossip.gossip.raw import Matrices, in_order
from eigengossip.io.files import unguarded
from eigengossip.io.tables import MISSING, TRUTHS, Row, Table, folded, is_number

_WIDEST_EDGE_LIST = 3  # Unlabelled squares up to this size might be lists of links.


def read(table: Table, certain: bool) -> Matrices | None:
    """Return the matrix that a table holds, or None if it holds none.

    ``certain`` says that the user has called it a matrix, which settles the smallest squares.
    """
    width = max(len(row.cells) for row in [*table.head[-1:], *table.sample])
    firsts = [row.cells[0] for row in islice(table.body(), 2 * width + 1)]
    seconds = [cell for row in table.sample[1:] for cell in row.cells[1:2]]
    if len(firsts) > 2 * width or 2 * sum(map(_is_entry, seconds)) < len(seconds):
        return None
    if any(row.braces for row in table.sample):
        return None

    # The header is in the head or, if the labels are numbers, the first row of the body.
    headers = [(row.cells, 0) for row in reversed(table.head)]
    if not is_number(firsts[0]):
        headers.append((table.sample[0].cells, 1))
    for header, skip in headers:
        if columns := _column_labels(table, header, firsts[skip:]):
            return _labelled(_values(table, skip, 1, columns), firsts[skip:], columns)
    if any(end_columns(row.cells) for row in [*table.head, *table.sample[:5]]):
        return None
    return _without_header(table, firsts, certain)


def _column_labels(table: Table, header: list[str], labels: list[str]) -> list[str] | None:
    """Return the cells of a header that repeat the labels of the rows, if it is such a header."""
    columns = header[-len(labels) :]
    fits = len(header) - len(labels) in (0, 1) and len(set(labels) - {""}) == len(labels) > 0
    if fits and sorted(map(folded, columns)) == sorted(map(folded, labels)):
        return columns if len(labels) > 1 or header[0] in ("", "node") else None
    shared = set(header[1:]) & set(labels)
    if 2 * len(shared) >= len(header) > 3:
        stray = sorted(set(header[1:]) ^ set(labels)) or ["one is repeated"]
        raise ValueError(
            f"The rows and columns of {table.path} have different labels "
            f"({', '.join(label or 'one is blank' for label in stray[:4])}); "
            "give each node one row and one column, or use read_as='edges' (--read-as edges) if "
            "each row is a link."
        )
    return None


def _without_header(table: Table, firsts: list[str], certain: bool) -> Matrices | None:
    """Read a square with labels on one side or on none, given the first cell of each row."""
    width = max(len(row.cells) for row in table.sample)
    if 2 * sum(map(_is_entry, firsts)) <= len(firsts):
        if len(firsts) != width - 1 or not all(map(_is_entry, table.sample[0].cells[1:2])):
            return None
        if len(firsts) == 1:
            return None
        return _labelled(_values(table, 0, 1, firsts), firsts, firsts)

    numbered = table.sample[0].cells == [str(column) for column in range(width)]
    skip = int(numbered and len(firsts) == width + 1)
    if len(firsts) - skip != width:
        return None
    small = width <= _WIDEST_EDGE_LIST and not certain
    if small and not all(
        len(row.cells) == width and all(map(_is_entry, row.cells)) for row in table.sample
    ):
        return None
    names = table.head[-1].cells if table.head and len(table.head[-1].cells) == width else None
    values = _values(table, skip, 0, names or list(map(str, range(width))))
    if small and not _unlike_links(np.nan_to_num(values)):
        return None
    return _labelled(values, names, names) if names else _filled(values, None)


def _is_entry(cell: str) -> bool:
    return (
        is_number(cell) or cell.lower() in MISSING or cell.lower() in TRUTHS or _is_fraction(cell)
    )


def _is_fraction(cell: str) -> bool:
    top, _, bottom = cell.partition("/")
    return top.isdecimal() and bottom.isdecimal() and int(bottom) > 0


def _entry(table: Table, cell: str, row: Row, link: tuple[str, str]) -> float:
    if cell.lower() in MISSING:
        return math.nan
    if "/" in cell and _is_fraction(cell):
        top, bottom = map(int, cell.split("/"))
        return top / bottom
    return table.number(cell, row, link)


def _values(table: Table, skip_rows: int, skip_columns: int, columns: list[str]) -> Array:
    """Return the entries, with NaN where there is none."""
    n = len(columns)
    require_memory(40 * n * n, f"Reading a full matrix on {n:,} nodes", "use an edge list")
    values = np.full((n, n), math.nan)
    for index, row in enumerate(islice(table.body(), skip_rows, None)):
        cells = row.cells[skip_columns:]
        # Without labels or separators, nothing shows which entry a short row lacks.
        if len(cells) > n or (len(cells) < n and not (skip_columns and table.separator)):
            raise table.error(
                row, f"the row has {len(cells)} entries, not {n}; make the matrix square"
            )
        own = row.cells[0] if skip_columns else columns[index]
        values[index, : len(cells)] = table.plain_numbers(cells) or [
            _entry(table, cell, row, (own, other))
            for cell, other in zip(cells, columns, strict=False)
        ]
    return values


def _filled(values: Array, names: list[str] | None) -> Matrices:
    blank = matrices.blank_pair(values)
    values[np.isnan(values)] = 0
    return Matrices([values], names, blank)


def _labelled(values: Array, rows: list[str], columns: list[str]) -> Matrices:
    rows, columns = list(map(unguarded, rows)), list(map(unguarded, columns))
    if len(set(rows)) < len(rows):
        return _filled(values, rows)
    names = in_order(rows)
    row_of = {label: index for index, label in enumerate(rows)}
    column_of = {label: index for index, label in enumerate(columns)}
    alike = {folded(label): index for label, index in column_of.items()}
    down = [row_of[name] for name in names]
    across = [column_of.get(name, alike[folded(name)]) for name in names]
    return _filled(values[np.ix_(down, across)], names)


def _unlike_links(values: Array) -> bool:
    """Return whether a small square cannot sensibly be a few links with their costs."""
    ends = values[:, :2]
    if len(values) == 1 or np.any(ends != np.round(ends)):
        return True
    binary = bool(np.isin(values, (0, 1)).all())
    if len(values) == 2:
        return binary and matrices.nearly_stochastic(values)
    return binary or not values.diagonal().any()
