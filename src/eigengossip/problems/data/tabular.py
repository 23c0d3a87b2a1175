"""Data in one file: a table, LIBSVM or ``.npz``."""

import io
import math
import re
from array import array
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from eigengossip.arrays import Array
from eigengossip.files import arrays_of, lines_of, suffix_of
from eigengossip.limits import require_memory
from eigengossip.problems.data.dataset import Raw, looks_like_classes
from eigengossip.tables import Row, Table, folded, is_number

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_ROW_NAMES = ("", "id", "index", "unnamed: 0")
_LIBSVM_ROW = re.compile(r"[-+\d.eE]+(\s+qid:\d+)?\s+\d+:[-+\d.eE]+(\s|$)")
_TRUTHS = {"false": 0.0, "true": 1.0}
_NOT_READ = (".pkl", ".pickle", ".pt", ".xls", ".xlsx", ".parquet", ".json", ".zip", ".tar", ".tgz")
_WHOLE = re.compile(r"[-+]?\d+([.,]0*(e\+00)?)?")
_INPUT_WORDS = {"x", "features", "data", "images", "inputs"}
_TARGET_WORDS = {"y", "targets", "target", "labels", "label"}


def read(path: Path, label: str | int | None) -> Raw:
    """Read a file by its suffix, and LIBSVM, which has none of its own, by its rows."""
    suffix = suffix_of(path)
    if suffix in (".npz", ".npy"):
        return _npz(path)
    if suffix in _NOT_READ:
        raise ValueError(
            f"{path} is in a format that is not read; save the data as CSV, LIBSVM or .npz."
        )
    if any(_LIBSVM_ROW.match(line.lstrip()) for line in islice(lines_of(path), 20)):
        return _libsvm(path)
    return _table(Table.open(path), label)


def _npz(path: Path) -> Raw:
    arrays = arrays_of(path)
    if list(arrays) in (["arr_0", "arr_1"], ["arr_0", "arr_1", "arr_2", "arr_3"]):
        return Raw(path.name, tuple(arrays.values()))
    found = {}
    for key, values in arrays.items():
        words = set(re.split(r"[_\W]+", key.lower()))
        for role, names in enumerate((_INPUT_WORDS, _TARGET_WORDS)):
            if words & names and words <= names | {"train", "test"}:
                found[2 * ("test" in words) + role] = values
    if sorted(found) not in ([0, 1], [0, 1, 2, 3]):
        raise ValueError(
            f"{path} holds {', '.join(filter(None, arrays)) or 'one array'}; "
            "save x and y, or x_train, y_train, x_test and y_test, with numpy.savez."
        )
    return Raw(path.name, tuple(found[role] for role in sorted(found)))


def _libsvm(path: Path) -> Raw:
    from sklearn.datasets import load_svmlight_file

    content = io.BytesIO("".join(lines_of(path)).encode())
    try:
        return Raw(path.name, load_svmlight_file(content))
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"{path} is not valid LIBSVM ({str(error).rstrip('.')}); "
            "write each row as 'label index:value ...'."
        ) from None


def _table(table: Table, label: str | int | None) -> Raw:
    header, skip = _header(table)
    width = len(header) or table.width
    if width < 2:
        raise ValueError(
            f"{table.path} has one column; separate the features and the label with commas."
        )
    sample = [row.cells for row in table.sample[skip:] if len(row.cells) == width]
    columns = list(zip(*sample, strict=True))
    lowered = [cell.lower() for cell in header]
    target, notes = _label_column(table, lowered, columns, label)
    if skip:
        notes += (f"Line {table.sample[0].line} was taken as a header.",)
    first = int(bool(header) and lowered[0] in _ROW_NAMES and target != 0)
    if first:
        notes += ("The first column names the rows, so it was left out.",)
    if text := [column for column in _text(columns) if column != target and column >= first]:
        names = ", ".join(repr(header[column]) if header else str(column) for column in text)
        raise ValueError(
            f"{table.path} has text in column {names}; encode it as numbers, remove it, "
            "or choose it as the label (--label)."
        )
    row_bytes = np.mean([len(",".join(row.cells)) + 1 for row in table.sample])
    size = float(16 * width * table.path.stat().st_size / row_bytes)
    require_memory(size, f"Reading {table.path}", "use fewer rows or columns")

    values, labels, lines = array("d"), [], []
    for row in islice(table.body(), skip, None):
        if row.cells == header:
            continue
        if len(row.cells) != width or not row.cells[target]:
            found = f"the row has {sum(map(bool, row.cells))} values, not {width}"
            raise table.error(row, f"{found}; complete or remove it")
        labels.append(row.cells[target])
        lines.append(row.line)
        cells = row.cells[first:target] + row.cells[target + 1 :]
        values.fromlist(table.plain_numbers(cells) or [_feature(table, c, row) for c in cells])
    if not labels:
        raise ValueError(f"{table.path} has no rows below its header; add the examples.")
    inputs = np.frombuffer(values).reshape(len(labels), width - 1 - first)
    if not (finite := np.isfinite(inputs).all(axis=1)).all():
        bad = Row(lines[np.argmin(finite)], [])
        raise table.error(bad, "a feature is NaN or infinite; fill it in or remove the row")
    targets, merged = _labels(table, labels, lines)
    return Raw(table.path.name, (inputs, targets), notes + merged, has_columns=True)


def _header(table: Table) -> tuple[list[str], int]:
    """Return the header's cells, and 1 if it is the body's first row, as it is when numbered."""
    first, *rest = (row.cells for row in table.sample)
    numbered = [cell for cell in first if is_number(cell)]
    counting = len(numbered) > 2 and numbered == [str(i) for i in range(len(numbered))]
    # A header longer than the rows shows that they lack a column. Without commas it is a title.
    longest = math.inf if table.separator else table.width
    full = [row.cells for row in table.head if table.width <= len(row.cells) <= longest]
    named = [table.comment] if len(table.comment) == table.width else []
    named = list(filter(_labelled, full + named))
    if headers := named or [cells for cells in reversed(full) if len(cells) == table.width]:
        return headers[0], 0
    unique = [cell for cell in first if not any(cell in cells for cells in rest if cells != first)]
    return (first, 1) if counting or not rest or _labelled(unique) else ([], 0)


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
        if any(cells) and not any(is_number(cell) or cell.lower() in _TRUTHS for cell in cells)
    ]


def _are_classes(cells: tuple[str, ...]) -> bool:
    distinct = set(cells)
    whole = all(not is_number(cell) or _WHOLE.fullmatch(cell) for cell in distinct)
    return (
        whole and 1 < len(distinct) < len(cells) and looks_like_classes(len(distinct), len(cells))
    )


def _feature(table: Table, cell: str, row: Row) -> float:
    return _TRUTHS[cell.lower()] if cell.lower() in _TRUTHS else table.number(cell, row)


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
