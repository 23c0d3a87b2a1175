"""Square matrices in text, with or without labels, and how to tell one from an edge list."""

import math
from itertools import islice

import numpy as np

from eigengossip.arrays import Array
from eigengossip.gossip import matrices
from eigengossip.gossip.formats.edge_list import MISSING, end_columns
from eigengossip.gossip.raw import Matrices, in_order
from eigengossip.tables import Row, Table, is_number

_WIDEST_EDGE_LIST = 3  # Unlabelled squares up to this size might be lists of links.


def read(table: Table, certain: bool) -> Matrices | None:
    """Return the matrix that a table holds, or None if it holds none.

    ``certain`` says that the user has called it a matrix, which settles the smallest squares.
    """
    top = [*table.head, *table.sample]
    if any(row.braces or end_columns(row.cells) for row in top[: len(table.head) + 5]):
        return None
    width = max(len(row.cells) for row in [*table.head[-1:], *table.sample])
    count = sum(1 for _ in islice(table.body(), width + 3))
    if count > width + 2:
        return None

    # The header is the last row of the head or, if the labels are numbers, the first of the body.
    first_cells = [row.cells[0] for row in table.body()]
    for header, skip in [*((row, 0) for row in table.head[-1:]), (table.sample[0], 1)]:
        labels = first_cells[skip:]
        columns = header.cells[-len(labels) :]
        fits = len(header.cells) - len(labels) in (0, 1) and len(set(labels)) == len(labels) > 1
        cornered = skip == 0 or not is_number(header.cells[0])
        if (
            fits
            and cornered
            and sorted(map(str.casefold, columns)) == sorted(map(str.casefold, labels))
        ):
            return _labelled(_values(table, skip, 1, len(labels)), labels, columns)

    body_width = max(len(row.cells) for row in table.sample)
    if not all(_is_entry(cell) for row in table.sample for cell in row.cells[1:2]):
        return None
    if not all(map(_is_entry, first_cells)):
        if count != body_width - 1 or count == 1:
            return None
        if table.head and len(table.head[-1].cells) >= count:
            stray = sorted(set(first_cells) ^ set(table.head[-1].cells[-count:]))
            raise ValueError(
                f"The rows and columns of {table.path} have different labels "
                f"({', '.join(stray[:4])}); "
                "give both the same names."
            )
        return _labelled(_values(table, 0, 1, count), first_cells, first_cells)

    numbered = table.sample[0].cells == [str(column) for column in range(body_width)]
    skip = int(numbered and count == body_width + 1)
    if count - skip != body_width or not all(
        _is_entry(cell) for row in table.sample for cell in row.cells
    ):
        return None
    values = _values(table, skip, 0, body_width)
    if body_width <= _WIDEST_EDGE_LIST and not certain and not _unlike_links(values, bool(skip)):
        return None
    if table.head and len(names := table.head[-1].cells) == body_width and table.separator:
        return _labelled(values, names, names)
    return Matrices([values])


def _is_entry(cell: str) -> bool:
    return is_number(cell) or cell.lower() in MISSING or _is_fraction(cell)


def _is_fraction(cell: str) -> bool:
    top, _, bottom = cell.partition("/")
    return top.isdecimal() and bottom.isdecimal() and int(bottom) > 0


def _entry(table: Table, cell: str, row: Row) -> float:
    if cell.lower() in MISSING:
        return math.nan
    if "/" in cell and _is_fraction(cell):
        top, bottom = map(int, cell.split("/"))
        return top / bottom
    return table.number(cell, row)


def _values(table: Table, skip_rows: int, skip_columns: int, n: int) -> Array:
    values = np.full((n, n), math.nan)
    for index, row in enumerate(islice(table.body(), skip_rows, None)):
        cells = row.cells[skip_columns:]
        # Without labels or separators, nothing shows which entry a short row lacks.
        if len(cells) > n or (len(cells) < n and not (skip_columns and table.separator)):
            raise table.error(
                row, f"the row has {len(cells)} entries, not {n}; make the matrix square"
            )
        values[index, : len(cells)] = [_entry(table, cell, row) for cell in cells]
    return np.nan_to_num(values, nan=0, posinf=math.inf, neginf=-math.inf)


def _labelled(values: Array, rows: list[str], columns: list[str]) -> Matrices:
    if len(set(rows)) < len(rows):
        return Matrices([values], rows)
    names = in_order(rows)
    row_of = {label: index for index, label in enumerate(rows)}
    column_of = {label: index for index, label in enumerate(columns)}
    folded = {label.casefold(): index for label, index in column_of.items()}
    down = [row_of[name] for name in names]
    across = [column_of.get(name, folded[name.casefold()]) for name in names]
    return Matrices([values[np.ix_(down, across)]], names)


def _unlike_links(values: Array, numbered: bool) -> bool:
    """Return whether a small square cannot sensibly be a few links with their costs."""
    ends = values[:, :2]
    if len(values) == 1 or np.any(ends != np.round(ends)):
        return True
    if numbered and len(values) == 2:
        return False
    return not values.diagonal().any() or bool(
        np.isin(values, (0, 1)).all() and (len(values) == 3 or matrices.nearly_stochastic(values))
    )
