"""A table of examples: which column is the label, and the numbers in the others."""

import math
import re
from array import array
from collections import Counter

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import require_memory
from eigengossip.io.tables import TRUTHS, Row, Table, folded, is_number
from eigengossip.problems.data.dataset import Raw, looks_like_classes

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_ROW_NAMES = ("", "id", "index", "unnamed: 0")
_INTEGER = re.compile(r"[-+]?\d+([.,]0*(e\+00)?)?")


def read(table: Table, label: str | int | None) -> Raw:
    """Read one example from each row, with its target in the column ``label`` if that is given."""
    top = table.sample[0].line
    table, header = _with_header(table)
    if all(row.cells == header for row in table.sample):
        raise ValueError(f"{table.path} has no rows below its header; add the examples.")
    width = len(header) or table.width
    if width < 2:
        raise ValueError(
            f"{table.path} has one column; separate the features and the label with commas."
        )
    sample = [row.cells for row in table.sample if len(row.cells) == width]
    columns = list(zip(*sample, strict=True))
    lowered = [cell.lower() for cell in header]
    target, notes = _label_column(table, lowered, columns, label)
    if table.sample[0].line != top:
        notes += (f"Line {top} was taken as a header.",)
    first = int(bool(header) and lowered[0] in _ROW_NAMES and target != 0)
    if first:
        notes += ("The first column names the rows, so it was left out.",)
    if text := [column for column in _text(columns) if column != target and column >= first]:
        names = ", ".join(repr(header[column]) if header else str(column) for column in text)
        raise ValueError(
            f"{table.path} has text in column {names}, besides its label; "
            "encode that as numbers, or remove it."
        )
    row_bytes = np.mean([len(",".join(row.cells)) + 1 for row in table.sample])
    size = float(16 * width * table.path.stat().st_size / row_bytes)
    require_memory(size, f"Reading {table.path}", "use fewer rows or columns")

    grid = table.grid()
    if grid is None or grid.shape[1] != width:
        inputs, targets, merged = _from_rows(table, header, first, target)
        return Raw(table.path.name, (inputs, targets), notes + merged, has_columns=True)
    inputs = np.delete(grid, [*range(first), target], axis=1)
    return Raw(table.path.name, (inputs, grid[:, target].copy()), notes, has_columns=True)


def _from_rows(
    table: Table, header: list[str], first: int, target: int
) -> tuple[Array, Array, tuple[str, ...]]:
    """Return the features from column ``first`` on, the targets, and notes, or name a bad line."""
    width = len(header) or table.width
    values, labels, lines = array("d"), [], []
    for row in table.body():
        if row.cells == header:
            continue
        if len(row.cells) != width or not row.cells[target]:
            found = f"the row has {sum(map(bool, row.cells))} values, not {width}"
            raise table.error(row, f"{found}; complete or remove it")
        labels.append(row.cells[target])
        lines.append(row.line)
        cells = row.cells[first:target] + row.cells[target + 1 :]
        values.fromlist(table.plain_numbers(cells) or [table.number(c, row) for c in cells])
    inputs = np.frombuffer(values).reshape(len(labels), width - 1 - first)
    if not (finite := np.isfinite(inputs).all(axis=1)).all():
        bad = Row(lines[np.argmin(finite)], [])
        raise table.error(bad, "a feature is NaN or infinite; fill it in or remove the row")
    return inputs, *_labels(table, labels, lines)


def _with_header(table: Table) -> tuple[Table, list[str]]:
    """Return the table with only examples in its body, and the names of its columns if any."""
    first, *rest = (row.cells for row in table.sample)
    numbered = [cell for cell in first if is_number(cell)]
    counting = len(numbered) > 2 and numbered == [str(i) for i in range(len(numbered))]
    # A header longer than the rows shows that they lack a column. Without commas it is a title.
    longest = math.inf if table.separator else table.width
    full = [row.cells for row in table.head if table.width <= len(row.cells) <= longest]
    named = [table.comment] if len(table.comment) == table.width else []
    named = list(filter(_labelled, full + named))
    if named or full:
        return table, named[0] if named else min(reversed(full), key=len)
    if table.head and table.numbered and len(table.head[-1].cells) == table.width - 1 > 1:
        return table, ["", *table.head[-1].cells]  # R does not head the row numbers.
    unique = [cell for cell in first if not any(cell in cells for cells in rest if cells != first)]
    if counting or not rest or _labelled(unique):
        return table.below(table.sample[0]), first
    return table, []


def _labelled(cells: list[str]) -> bool:
    return any(cell.lower() in _LABEL_NAMES for cell in cells)


def _label_column(
    table: Table, header: list[str], columns: list[tuple[str, ...]], label: str | int | None
) -> tuple[int, tuple[str, ...]]:
    """Return the column of the targets, given the top of each column."""
    width = len(header) or table.width
    if label is not None:
        if isinstance(label, str) and label.lower() in header:
            return header.index(label.lower()), ()
        if re.fullmatch(r"-?\d+", str(label)) and -width <= int(label) < width:
            return int(label) % width, ()
        named = f"{', '.join(header[:8])} or " if header else ""
        raise ValueError(
            f"{table.path} has no column {label!r}; choose from {named}0 to {width - 1}."
        )
    for name in _LABEL_NAMES[:-1]:
        if name in header:
            return header.index(name), ()

    text = [column for column in _text(columns) if len(set(columns[column])) < len(columns[0])]
    if text:
        column = text[-1]
    elif "y" in header:
        column = header.index("y")
    elif columns and _are_classes(columns[0]) and not _are_classes(columns[-1]):
        raise ValueError(
            f"Either the first or the last column of {table.path} could be the label; "
            "name it 'label', or choose with label=0 or -1 (--label)."
        )
    else:
        column = width - 1
    name = repr(header[column]) if header else str(column)
    return column, (f"Column {name} was taken as the label; label (--label) can say otherwise.",)


def _text(columns: list[tuple[str, ...]]) -> list[int]:
    """Return the columns that hold words and no numbers."""
    return [
        column
        for column, cells in enumerate(columns)
        if any(cells) and not any(is_number(cell) or cell.lower() in TRUTHS for cell in cells)
    ]


def _are_classes(cells: tuple[str, ...]) -> bool:
    distinct = set(cells)
    integers = all(not is_number(cell) or _INTEGER.fullmatch(cell) for cell in distinct)
    repeated = 1 < len(distinct) < len(cells)
    return integers and repeated and looks_like_classes(len(distinct), len(cells))


def _labels(table: Table, labels: list[str], lines: list[int]) -> tuple[Array, tuple[str, ...]]:
    """Return numbers, or text in which each label has one spelling, with a note if that changed."""
    if 2 * sum(map(is_number, labels)) > len(labels):
        rows = (Row(line, []) for line in lines)
        return np.array(list(map(table.number, labels, rows))), ()
    usual: dict[str, str] = {}
    spelling = {
        label: usual.setdefault(folded(label), label) for label, _ in Counter(labels).most_common()
    }
    merged = [f"{label!r} as {kept!r}" for label, kept in spelling.items() if label != kept]
    notes = (f"Labels that differ only in case were joined: {', '.join(merged[:3])}.",)
    return np.array([spelling[label] for label in labels]), notes if merged else ()
