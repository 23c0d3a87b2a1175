"""Data in one file: a table, LIBSVM or ``.npz``."""

import io
import re
from array import array
from itertools import islice
from pathlib import Path

import numpy as np

from eigengossip.arrays import Array
from eigengossip.files import arrays_of, lines_of, suffix_of
from eigengossip.problems.data.dataset import Raw, looks_like_classes
from eigengossip.tables import Row, Table, is_number

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_ROW_NAMES = ("", "id", "index", "unnamed: 0")
_LIBSVM_ROW = re.compile(r"[-+\d.eE]+(\s+qid:\d+)?\s+\d+:[-+\d.eE]+(\s|$)")
_INPUT_WORDS = {"x", "features", "data", "images", "inputs"}
_TARGET_WORDS = {"y", "targets", "target", "labels", "label"}


def read(path: Path, label: str | int | None) -> Raw:
    """Read a file by its suffix, and LIBSVM, which has none of its own, by its rows."""
    suffix = suffix_of(path)
    if suffix in (".npz", ".npy"):
        return _npz(path)
    if suffix in (".pkl", ".pickle", ".pt", ".xls", ".xlsx", ".parquet", ".zip", ".bz2", ".xz"):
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
            "save x and y, or x_train, "
            "y_train, x_test and y_test, with numpy.savez."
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
    lowered = [cell.lower() for cell in header]
    target, notes = _label_column(table, lowered, skip, label)
    columns = [column for column in range(width) if column != target]
    if header and lowered[0] in _ROW_NAMES and target != 0:
        columns, notes = (
            columns[1:],
            (*notes, "The first column numbers the rows, so it was left out."),
        )

    values, labels, lines = array("d"), [], []
    for row in islice(table.body(), skip, None):
        if row.cells == header:
            continue
        if len(row.cells) != width or not row.cells[target]:
            filled = sum(map(bool, row.cells))
            raise table.error(
                row, f"the row has {filled} values, not {width}; complete or remove it"
            )
        values.extend(_numbers(table, row, columns))
        labels.append(row.cells[target])
        lines.append(row.line)
    inputs = np.frombuffer(values).reshape(len(labels), len(columns))
    if not (finite := np.isfinite(inputs).all(axis=1)).all():
        raise table.error(
            Row(lines[np.argmin(finite)], []),
            "a feature is NaN or infinite; fill it in or remove the row",
        )
    return Raw(table.path.name, (inputs, _labels(table, labels, lines)), notes)


def _header(table: Table) -> tuple[list[str], int]:
    """Return the header's cells, and 1 if it is the body's first row, as it is when numbered."""
    first = table.sample[0].cells
    numbered = [cell for cell in first if is_number(cell)]
    counting = len(numbered) > 2 and numbered == [str(i) for i in range(len(numbered))]
    if counting or any(cell.lower() in _LABEL_NAMES[:-1] for cell in first):
        return first, 1
    full = [row.cells for row in table.head if len(row.cells) == table.width]
    named = [
        cells
        for cells in [*full, table.comment]
        if len(cells) == table.width and set(map(str.lower, cells)) & set(_LABEL_NAMES)
    ]
    return (named[0] if named else full[-1] if full else []), 0


def _label_column(
    table: Table, header: list[str], skip: int, label: str | int | None
) -> tuple[int, tuple[str, ...]]:
    width = len(header) or table.width
    if label is not None:
        if str(label).lower() in header:
            return header.index(str(label).lower()), ()
        if re.fullmatch(r"-?\d+", str(label)) and -width <= int(label) < width:
            return int(label) % width, ()
        named = f"{', '.join(header[:8])} or " if header else ""
        raise ValueError(
            f"{table.path} has no column {label!r}; choose from {named}0 to {width - 1}."
        )
    for name in _LABEL_NAMES:
        if name in header:
            return header.index(name), ()

    rows = [row.cells for row in table.sample[skip:] if len(row.cells) == width]

    def is_classes(column: int) -> bool:
        cells = {row[column] for row in rows}
        discrete = all(
            not is_number(cell) or re.fullmatch(r"[-+]?\d+([.,]0*(e\+00)?)?", cell)
            for cell in cells
        )
        return discrete and 1 < len(cells) < len(rows) and looks_like_classes(len(cells), len(rows))

    text = [
        column
        for column in range(width)
        if rows and not any(is_number(row[column]) for row in rows)
    ]
    if len(text) == 1 and is_classes(text[0]):
        return text[0], (f"Column {text[0]}, which holds text, was taken as the label.",)
    if is_classes(0) and not is_classes(width - 1):
        raise ValueError(
            f"Either the first or the last column of {table.path} could be the label; "
            "name it 'label', or choose with label=0 or -1 (--label)."
        )
    return width - 1, (
        "The last column was taken as the label; label (--label) can say otherwise.",
    )


def _numbers(table: Table, row: Row, columns: list[int]) -> list[float]:
    cells = row.cells
    if table.decimal_mark != ",":
        try:
            return [float(cells[column]) for column in columns]
        except ValueError:
            pass  # The slow path reads other spellings, and names the cell that it cannot.
    return [table.number(cells[column], row) for column in columns]


def _labels(table: Table, labels: list[str], lines: list[int]) -> Array:
    if 2 * sum(map(is_number, labels)) <= len(labels):
        spelling: dict[str, str] = {}
        return np.array([spelling.setdefault(label.casefold(), label) for label in labels])
    return np.array(
        [table.number(label, Row(line, [])) for label, line in zip(labels, lines, strict=True)]
    )
