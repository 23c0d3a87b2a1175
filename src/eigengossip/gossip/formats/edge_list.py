"""Edge lists: two nodes on each row, then any numbers that describe the link."""

import ast
import math
import re
from array import array
from collections import defaultdict
from itertools import islice
from typing import Any

import numpy as np

from eigengossip.arrays import Indices
from eigengossip.gossip.network import Network
from eigengossip.gossip.raw import Links, in_order, numeric_attributes
from eigengossip.gossip.spec import MAX_NODES
from eigengossip.limits import require_memory
from eigengossip.tables import Row, Table, is_number

_MOST_UNNAMED_COLUMNS = 4
_PADDING = r"(?:node|vertex|id|name|region|host|site|rank|[ _.-])*"
_SOURCE = re.compile(f"{_PADDING}(?:source|src|from|origin|start|sender|tail){_PADDING}", re.I)
_TARGET = re.compile(
    f"{_PADDING}(?:target|tgt|dst|dest|destination|to|end|receiver|head){_PADDING}", re.I
)
MISSING = ("", "-", "--", "na", "n/a", "nan", "none", "null")


def end_columns(cells: list[str]) -> tuple[int, int] | None:
    """Return the columns of a link's two ends, if these cells are a header that names them."""
    sources = [column for column, cell in enumerate(cells) if _SOURCE.fullmatch(cell)]
    targets = [column for column, cell in enumerate(cells) if _TARGET.fullmatch(cell)]
    return (sources[0], targets[0]) if sources and targets else None


def read(table: Table, certain: bool) -> Links:
    """Read the links. ``certain`` says that the user has called the file an edge list."""
    header, skipped = _header(table)
    ends = end_columns(header) or ((1, 2) if header[:1] == [""] and len(header) > 2 else (0, 1))
    if not header and not certain and table.width > _MOST_UNNAMED_COLUMNS:
        raise ValueError(
            f"{table.path} has {table.width} columns but is not a square matrix; complete the "
            "matrix, or use read_as='edges' (--read-as edges) if each row is a link."
        )
    body = table.sample[skipped:]
    width = max(table.width, len(header))
    columns = {
        column: (header[column : column + 1] or [f"column_{column + 1}" if width > 3 else "cost"])[
            0
        ]
        for column in range(width)
        if column not in ends and header[column : column + 1] != [""]
        if any(is_number("".join(row.cells[column : column + 1])) for row in body)
    }

    number: dict[str, int] = defaultdict(lambda: len(number))
    pairs, attributes = array("q"), []
    for row in islice(table.body(), skipped, None):
        cells = row.cells
        if cells == header:
            continue
        if not max(ends) < len(cells) <= max(width, 3) or not (cells[ends[0]] and cells[ends[1]]):
            found = f"expected a link of {width} cells like the other rows, not {' '.join(cells)!r}"
            raise table.error(row, f"{found}; put each link on a row of its own")
        pairs.extend((number[cells[ends[0]]], number[cells[ends[1]]]))
        attributes.append(_attributes(table, row, columns) if columns or row.braces else _NONE)
    if not pairs:
        raise ValueError(f"{table.path} lists no links; put two nodes on each row.")

    spelt, links = list(number), np.array(pairs).reshape(-1, 2)
    declared = _declared_count(table)
    notes: tuple[str, ...] = ()
    if not header and not certain and declared is None:
        first = body[0]
        if _is_count_line(table, first, spelt, links):
            declared = int(first.cells[0])
        elif _is_unknown_header(spelt, links):
            notes = (f"Line {first.line} was taken as a header.",)
        if declared or notes:
            used, links = np.unique(links[1:], return_inverse=True)
            spelt, attributes = [spelt[node] for node in used], attributes[1:]
    names, renumbered = _nodes(table, spelt, declared)
    values = numeric_attributes(attributes, len(links))
    return Links(names, renumbered[links].reshape(-1, 2), values, notes=notes)


_NONE: dict[str, Any] = {}


def _header(table: Table) -> tuple[list[str], int]:
    """Return the header's cells, and how many rows at the top of the body are not links."""
    for position, row in enumerate([*table.head, *table.sample[:5]]):
        if end_columns(row.cells):
            return row.cells, max(0, position + 1 - len(table.head))
    if table.head and len(table.head[-1].cells) == table.width > 1:
        return table.head[-1].cells, 0
    named = len(table.comment) == table.width and end_columns(table.comment)
    return (table.comment if named else []), 0


def _attributes(table: Table, row: Row, columns: dict[int, str]) -> dict[str, Any]:
    attributes = {
        name: table.number(row.cells[column], row)
        for column, name in columns.items()
        if column < len(row.cells) and row.cells[column].lower() not in MISSING
    }
    if not row.braces:
        return attributes
    try:
        # NumPy scalars print as np.float64(1.5), which is not a literal.
        return attributes | dict(ast.literal_eval(re.sub(r"np\.\w+\(", "(", row.braces)))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise table.error(
            row, f"{row.braces} is not a dictionary of plain values; correct it"
        ) from None


def _declared_count(table: Table) -> int | None:
    """Return the node count above the links, alone or with the count of links."""
    for row in table.head:
        if len(row.cells) == 1 and row.cells[0].isdecimal():
            return int(row.cells[0])
    return None


def _is_count_line(table: Table, first: Row, spelt: list[str], links: Indices) -> bool:
    """Return whether the first row gives the numbers of nodes and links instead of a link."""
    if len(first.cells) != 2 or len(links) < 2 or not all(map(str.isdecimal, spelt)):
        return False
    nodes, count = map(int, first.cells)
    largest = max(int(spelt[node]) for node in np.unique(links[1:]))
    if count != len(links) - 1 or largest not in (nodes - 1, nodes):
        return False
    if count > nodes or table.width > 2:
        return True
    raise table.error(
        first,
        f"'{nodes} {count}' could be a link, or the numbers of nodes and links; "
        "delete it, or use read_as='edges' (--read-as edges) if it is a link",
    )


def _is_unknown_header(spelt: list[str], links: Indices) -> bool:
    """Return whether the first row's two words occur nowhere else in a connected network."""
    if len(spelt) < 5 or any(map(is_number, spelt[:2])) or links[1:].min() < 2:
        return False
    return Network.from_links(len(spelt) - 2, links[1:] - 2).connected


def _nodes(table: Table, spelt: list[str], declared: int | None) -> tuple[list[str], Indices]:
    """Return the names of the nodes in order, and the node that each spelling stands for."""
    if all(map(is_number, spelt)):
        spelt = [_integer(table, text) for text in spelt]
    names = in_order(dict.fromkeys(spelt))
    if declared is not None and declared != len(names):
        first = int(str(declared) in names)
        if declared > MAX_NODES or not all(
            name.isdecimal() and first <= int(name) < first + declared for name in names
        ):
            raise ValueError(
                f"{table.path} starts with a count of {declared} nodes, which its links, between "
                f"{len(names)} nodes, do not fit; correct or delete that line."
            )
        require_memory(200 * declared, f"A network of {declared:,} nodes", "check the first line")
        names = [str(node) for node in range(first, first + declared)]
    number = {name: node for node, name in enumerate(names)}
    return names, np.array([number[text] for text in spelt])


def _integer(table: Table, text: str) -> str:
    """Spell a numeric node id plainly. ``numpy.savetxt`` writes 1 as 1.000e+00."""
    if text.isdecimal():
        return str(int(text))
    if text.count(".") > 1:  # an IP address
        return text
    value = table.number(text, table.sample[0])
    if not math.isfinite(value) or value != int(value):
        raise ValueError(
            f"{table.path} is neither a square matrix nor a list of links, as {text} is no node; "
            "check that no row or column is missing."
        )
    return str(int(value))
