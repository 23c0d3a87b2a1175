"""Edge lists: two nodes on each row, then any numbers that describe the link."""

import ast
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from eigengossip.core.arrays import Indices
from eigengossip.core.limits import require_memory
from eigengossip.gossip.building.raw import Pairs, in_order
from eigengossip.gossip.building.spec import MAX_NODES
from eigengossip.gossip.formats import site_table
from eigengossip.gossip.formats.records import end_columns
from eigengossip.gossip.listings.columns import Column, caption_of, empty, role_of
from eigengossip.gossip.listings.listing import METRIC, UNITS, columns_of
from eigengossip.gossip.network import Network
from eigengossip.io.quantities import unit_of
from eigengossip.io.tables import MISSING, NO_ROUTE, Row, Table, folded, is_amount, is_number

_MOST_UNNAMED_COLUMNS = 4
_NOT_A_NAME = re.compile(r"[-<>=:]+|[(\[][^)\]]*|[^(\[]*\d[)\]].*|#N/A|#NAME\?|#[A-Z/0]+!")


class _Layout(NamedTuple):
    """The header, the rows to skip, and what the columns hold."""

    header: list[str]
    skipped: int
    ends: tuple[int, int]
    width: int
    costs: dict[int, str]
    units: dict[int, str]
    sites: dict[int, dict[int, str]]


def read(table: Table, certain: bool) -> Pairs:
    """Read the links. ``certain`` says that the user has called the file an edge list."""
    header, skipped = _header(table)
    ends = end_columns(header) or ((1, 2) if header[:1] == [""] and len(header) > 2 else (0, 1))
    units = sum(bool(unit_of(cell)) for cell in table.sample[-1].cells[2:])
    if not (end_columns(header) or certain) and table.width - units > _MOST_UNNAMED_COLUMNS:
        raise ValueError(
            f"{table.path} has {table.width} columns but is not a square matrix; complete the "
            "matrix, or use read_as='edges' (--read-as edges) if each row is a link."
        )
    if 0 < len(header) < table.width and table.numbered:
        raise ValueError(
            f"The header of {table.path} is shorter than its rows, so the first column could be "
            "row numbers or nodes; name every column."
        )
    width = max(table.width, len(header) or 3)
    sites = site_table.beside_links(table, header, ends)
    taken = {*ends, *(column for fields in sites.values() for column in fields)}
    costs = _cost_columns(table, header, taken, width)
    layout = _Layout(
        header, skipped, ends, width, costs, _unit_columns(table, header, costs), sites
    )
    taken |= {*costs, *layout.units}
    listed = _from_grid(table, layout) or _from_rows(table, layout)
    spelt, links = list(listed.names), listed.pairs
    declared = _declared_count(table)
    notes = []
    if not header and not certain and declared is None:
        first = table.sample[0]
        if _is_count_line(table, first, spelt, links):
            declared = int(first.cells[0])
        if declared is not None or _is_unknown_header(spelt, links):
            notes.append(
                f"Line {first.line} was taken as a header; "
                "use read_as='edges' (--read-as edges) if it is a link."
            )
            used, links = np.unique(links[1:], return_inverse=True)
            spelt = [spelt[node] for node in used]
            listed = listed.rows(np.arange(len(listed.pairs)) > 0)
    names, renumbered = _nodes(table, spelt, declared)
    if len(names) > len(spelt):
        notes.append(f"The file starts with a count of {declared:,} nodes, and some have no link.")
    if not header and len(taken) < width:
        notes.append("Text after the first two columns was left out.")
    columns = dict(listed.columns)
    for column, name in enumerate(header):
        cell = "".join(table.sample[-1].cells[column : column + 1])
        if name and column not in taken and cell[:1].isdigit():
            notes.append(f"{name} was left out, as {cell!r} is no number with a known unit.")
            if role_of(name) in ("latency", "bandwidth"):
                columns[name] = empty(name, len(listed.pairs))
    caption = caption_of(table.titles)
    return replace(
        listed,
        names=names,
        pairs=renumbered[links].reshape(-1, 2),
        columns={name: replace(column, caption=caption) for name, column in columns.items()},
        sites={int(renumbered[node]): site for node, site in listed.sites.items()},
        notes=(*notes, *_doubts(table, names)),
    )


def _from_grid(table: Table, layout: _Layout) -> Pairs | None:
    """Read a file of numbers alone, many times faster than `_from_rows`."""
    grid = None if layout.sites else table.grid(layout.skipped)
    if grid is None or not max(layout.ends) < grid.shape[1] <= layout.width:
        return None
    ends = grid[:, list(layout.ends)].astype(float)
    if np.abs(ends).max() >= 2**53 or np.any(ends != np.round(ends)):
        return None
    nodes, links = np.unique(ends.astype(np.int64), return_inverse=True)
    values = {
        name: Column(name, grid[:, i].astype(float))
        for i, name in layout.costs.items()
        if i < grid.shape[1]
    }
    return Pairs(list(map(str, nodes.tolist())), links.reshape(-1, 2), values)


def _from_rows(table: Table, layout: _Layout) -> Pairs:
    header, skipped, (source, target), width, *_ = layout
    sites: dict[int, dict[str, Any]] = defaultdict(dict)
    number: dict[str, int] = defaultdict(lambda: len(number))
    pairs = array("q")

    def attributes() -> Iterator[dict[str, Any]]:
        """List the links in ``pairs``, and yield what is said of each."""
        for row in islice(table.body(), skipped, None):
            cells = row.cells
            if cells == header:
                continue
            if table.separator is None and NO_ROUTE.fullmatch(rest := " ".join(cells[2:])):
                row = row._replace(cells=(cells := [*cells[:2], rest]))
            if not (max(source, target) < len(cells) <= width and cells[source] and cells[target]):
                found = f"{' '.join(cells)!r} is not a link like the other rows"
                raise table.error(row, f"{found}; give two nodes, in quotes if they have spaces")
            pairs.extend((number[cells[source]], number[cells[target]]))
            link = cells[source], cells[target]
            for end, fields in layout.sites.items():
                sites[number[cells[end]]] |= site_table.site_in(table, row, header, fields)
            yield _attributes(table, row, layout, link) if len(cells) > 2 or row.braces else {}

    columns, closed = columns_of(attributes())
    if not pairs:
        raise ValueError(f"{table.path} lists no links; put two nodes on each row.")
    return Pairs(
        list(number), np.frombuffer(pairs, np.int64).reshape(-1, 2), columns, closed, sites
    )


def _cost_columns(table: Table, header: list[str], taken: set[int], width: int) -> dict[int, str]:
    """Return the name of each column that holds numbers, or has held nothing so far."""
    unnamed = [f"column_{column + 1}" if width > 3 else "cost" for column in range(width)]
    columns = {}
    for column, name in enumerate([*header, *unnamed[len(header) :]]):
        cells = _filled(table, column)
        numeric = not cells or column >= max(table.width, len(header)) or any(map(is_amount, cells))
        if name and column not in taken and numeric:
            columns[column] = name
    return columns


def _unit_columns(table: Table, header: list[str], costs: dict[int, str]) -> dict[int, str]:
    """Return a name for each column that gives the unit or the meaning of the numbers in a row."""
    columns = {}
    for column in range(max(table.width, len(header))):
        name = "".join(header[column : column + 1])
        if METRIC.fullmatch(name) and column not in costs:
            columns[column] = name
        elif not any(map(unit_of, _filled(table, column))):
            continue
        elif column - 1 in costs and (not name or header.count(name) > 1):
            columns[column] = f"{costs[column - 1]} unit"
        elif UNITS.fullmatch(name):
            columns[column] = name
    return columns


def _filled(table: Table, column: int) -> list[str]:
    cells = (cell for row in table.sample for cell in row.cells[column : column + 1])
    return [cell for cell in cells if cell.lower() not in MISSING and not NO_ROUTE.fullmatch(cell)]


def _header(table: Table) -> tuple[list[str], int]:
    """Return the header's cells, and how many rows at the top of the body are not links."""
    for position, row in enumerate([*table.head, *table.sample[:5]]):
        if end_columns(row.cells):
            header = _with_units(row.cells, table.head[position + 1 :])
            return header, max(0, position + 1 - len(table.head))
    if table.head and len(table.head[-1].cells) == table.width > 1:
        return table.head[-1].cells, 0
    named = len(table.comment) == table.width and end_columns(table.comment)
    return (table.comment if named else []), 0


def _with_units(header: list[str], below: list[Row]) -> list[str]:
    """Add to each name the unit that a row of its own gives it."""
    units = {i: cell.strip("()[]") for row in below for i, cell in enumerate(row.cells)}
    return [
        f"{name} ({units[i]})" if unit_of(units.get(i, "")) else name
        for i, name in enumerate(header)
    ]


def _attributes(table: Table, row: Row, layout: _Layout, link: tuple[str, str]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for column, cell in enumerate(row.cells):
        if column in layout.ends or cell.lower() in MISSING:
            continue
        if NO_ROUTE.fullmatch(cell):
            return {"route": cell}
        if column in layout.costs:
            attributes[layout.costs[column]] = table.amount(cell, row, link)
        elif column in layout.units:
            if not (unit_of(cell) or any(map(METRIC.fullmatch, layout.units.values()))):
                raise table.error(row, f"{cell!r} is no known unit; write one such as ms or Mbit/s")
            attributes[layout.units[column]] = cell
    if row.braces in ("", "{}"):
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
    if len(first.cells) != 2 or len(links) < 2 or not all(map(str.isdecimal, first.cells + spelt)):
        return False
    nodes, count = map(int, first.cells)
    largest = max(int(spelt[node]) for node in np.unique(links[1:]))
    if count != len(links) - 1 or largest > nodes:
        return False
    # As a link, it would be a self-loop, skip some ids, or lack the costs of the others.
    if count >= nodes or largest < nodes - 1 or table.width > 2:
        return True
    raise table.error(
        first,
        f"'{nodes} {count}' could be a link, or the numbers of nodes and links; "
        f"write just {nodes}, or use read_as='edges' (--read-as edges) if it is a link",
    )


def _is_unknown_header(spelt: list[str], links: Indices) -> bool:
    """Return whether the first row's two words occur nowhere else in a connected network."""
    if len(spelt) < 5 or any(map(is_number, spelt[:2])) or links[1:].min() < 2:
        return False
    return Network.from_links(len(spelt) - 2, links[1:] - 2).connected


def _nodes(table: Table, spelt: list[str], declared: int | None) -> tuple[list[str], Indices]:
    """Return the names of the nodes in order, and the node that each spelling stands for."""
    if all(text.isdecimal() or is_number(text) for text in spelt):
        spelt = [_integer(table, text) for text in spelt]
    elif stray := next(filter(_NOT_A_NAME.fullmatch, spelt), None):
        raise ValueError(
            f"{table.path} has {stray!r} where a node should be; put two nodes on each row, "
            "with a tab between them if their names have spaces or commas."
        )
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


def _doubts(table: Table, names: list[str]) -> Iterator[str]:
    """Point out names that look like slips, as each one makes a node of its own."""
    words = [name for name in names if not (name.isdecimal() or is_number(name))]
    if 0 < len(words) < len(names):
        if all(word.lower() in MISSING for word in words):
            raise ValueError(f"{table.path} has {words[0]!r} for a node; correct or remove it.")
        yield f"Some nodes are numbers and some are names, such as {words[0]!r}."
    seen: dict[str, str] = {}
    for word in words:
        if (other := seen.setdefault(folded(word), word)) != word:
            yield f"{other!r} and {word!r} are two nodes; spell them alike if they are one."
            return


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
