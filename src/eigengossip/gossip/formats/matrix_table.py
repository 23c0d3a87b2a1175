"""Square matrices in text, with or without labels, and how to tell one from an edge list."""

import math
import re
from dataclasses import replace
from itertools import islice

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import require_memory
from eigengossip.gossip.building import matrices
from eigengossip.gossip.building.raw import Matrices, in_order
from eigengossip.gossip.formats.records import ENDS, end_columns
from eigengossip.gossip.listings.columns import Column, caption_of, role_of
from eigengossip.io.files import unguarded
from eigengossip.io.quantities import Amount, Unit
from eigengossip.io.tables import (
    MISSING,
    NO_ROUTE,
    TRUTHS,
    Row,
    Table,
    folded,
    is_amount,
    is_number,
)

_WIDEST_EDGE_LIST = 3  # Unlabelled squares up to this size might be lists of links.
_SUMMARY = re.compile(r"|(grand )?total|sum|mean|average|avg|median|min|max", re.IGNORECASE)
_REMARKS = re.compile(r"(note|remark|comment|description)s?", re.IGNORECASE)
_NAMED_FOR_RATES = re.compile(r"(?<![a-z])(bandwidths?|throughputs?|bw)(?![a-z])", re.IGNORECASE)


def read(table: Table, certain: bool) -> Matrices | None:
    """Return the matrix that a table holds, or None if it holds none.

    ``certain`` says that the user has called it a matrix, which settles the smallest squares.
    """
    if (found := _without_remarks(table)) and (matrix := _read(found[0], certain)):
        return replace(matrix, notes=(*matrix.notes, found[1]))
    return _read(table, certain)


def _without_remarks(table: Table) -> tuple[Table, str] | None:
    """Leave out, with a note, the columns of text beside those that repeat the rows' labels."""
    if not table.head:
        if len(table.sample) < 2 or is_number(table.sample[0].cells[0]):
            return None
        table = replace(table, head=table.sample[:1], sample=table.sample[1:])
    width = max(len(row.cells) for row in [*table.head, *table.sample])
    rows = list(islice(table.body(), 2 * width + 1))
    labels = {folded(row.cells[0]) for row in rows} - {""}
    header = max(table.head, key=lambda row: len(labels.intersection(map(folded, row.cells))))
    if folded(header.cells[0]) in labels:  # It has no corner.
        header, width = header._replace(cells=["", *header.cells]), width + 1
        table = replace(table, head=[header if it.line == header.line else it for it in table.head])
    nodes = {column for column, cell in enumerate(header.cells) if folded(cell) in labels}
    if len(nodes) < 2 or 2 * len(nodes) < len(rows) or end_columns(header.cells):
        return None
    remarks = {}
    for column in sorted({*range(1, width)} - nodes):
        name = "".join(header.cells[column : column + 1])
        cells = [cell for row in rows for cell in row.cells[column : column + 1]]
        filled = [cell for cell in cells if cell.lower() not in MISSING]
        # An entry with a slip, such as "12?", is no remark.
        prose = filled and not any(_is_entry(cell) or cell[0].isdigit() for cell in filled)
        if prose or _REMARKS.fullmatch(name):
            remarks[column] = repr(name) if name else f"column {column + 1}"
    note = f"Left out, as remarks and not a node: {', '.join(remarks.values())}."
    return (table.without(frozenset(remarks)), note) if remarks else None


def _read(table: Table, certain: bool) -> Matrices | None:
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
        if columns := _column_labels(header, firsts[skip:]):
            corner = header[0] if len(header) > len(columns) else ""
            return _matrix(table, skip, 1, firsts[skip:], columns, corner)
    if any(end_columns(row.cells) for row in [*table.head, *table.sample[:5]]):
        return None
    for header, skip in headers:
        if _has_other_labels(header, firsts[skip:]):
            return _matrix(table, skip, 1, firsts[skip:], header[1:], header[0])
    return _without_header(table, firsts, certain)


def _column_labels(header: list[str], labels: list[str]) -> list[str] | None:
    """Return the cells of a header that repeat the labels of the rows, if it is such a header."""
    columns = header[-len(labels) :]
    fits = len(header) - len(labels) in (0, 1) and len(set(labels) - {""}) == len(labels) > 0
    if fits and sorted(map(folded, columns)) == sorted(map(folded, labels)):
        return columns if len(labels) > 1 or header[0] in ("", "node") else None
    return None


def _has_other_labels(header: list[str], labels: list[str]) -> bool:
    """Return whether a header names nodes, although not just those that the rows name."""
    shared = set(header[1:]) & set(labels)
    if 2 * len(shared) >= len(header) > 3:
        return True
    if len(header) < 3 or any(map(is_number, labels)) or len(set(labels)) < len(labels):
        return False
    cornered = (
        not header[0] or ENDS[0].match(header[0]) or role_of(header[0]) not in (None, "other")
    )
    return bool(shared or cornered) and all(role_of(cell) == "other" for cell in header[1:])


def _without_header(table: Table, firsts: list[str], certain: bool) -> Matrices | None:
    """Read a square with labels on one side or on none, given the first cell of each row."""
    width = max(len(row.cells) for row in table.sample)
    if 2 * sum(map(_is_entry, firsts)) <= len(firsts):
        if len(firsts) != width - 1 or not all(map(_is_entry, table.sample[0].cells[1:2])):
            return None
        if len(firsts) == 1:
            return None
        return _matrix(table, 0, 1, firsts, firsts)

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
    labels = names or list(map(str, range(width)))
    matrix = _matrix(table, skip, 0, labels, labels)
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


def _matrix(
    table: Table, skip: int, margin: int, rows: list[str], columns: list[str], corner: str = ""
) -> Matrices:
    """Read the entries below ``skip`` rows and beside ``margin`` columns, in order of the nodes."""
    names, down, across = _places(list(map(unguarded, rows)), list(map(unguarded, columns)))
    n, width = len(names), len(columns)
    require_memory(40 * n * n, f"Reading a full matrix on {n:,} nodes", "use an edge list")
    values, closed, units = np.full((n, n), math.nan), np.zeros((n, n), bool), {}
    for i, row in zip(down, islice(table.body(), skip, None), strict=False):
        cells = row.cells[margin:]
        # Without labels or separators, nothing shows which entry a short row lacks.
        if len(cells) > width or (len(cells) < width and not (margin and table.separator)):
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
    notes: tuple[str, ...] = ()
    if n > min(len(rows), width) or len(rows) != width or not all(names):
        notes = (_one_sided(table, names, down, across, column),)
    blank = None if notes else matrices.blank_pair(values)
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
        kinds = {"rate" if unit.kind == "size" else unit.kind for unit in units.values()}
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
    """Return a note on the nodes that lack a row or a column, unless that looks like a slip."""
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
