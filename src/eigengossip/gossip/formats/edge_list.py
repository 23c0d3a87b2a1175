"""Edge lists: two nodes on each row, then any numbers that describe the link."""

import ast
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from eigengossip.core.arrays import Indices
from eigengossip.core.limits import require_memory
from eigengossip.gossip.building.raw import Pairs, in_order
from eigengossip.gossip.building.spec import MAX_NODES
from eigengossip.gossip.formats import site_table
from eigengossip.gossip.listings.columns import Column, caption_of, end_columns, role_of
from eigengossip.gossip.listings.listing import METRIC, UNITS, columns_of
from eigengossip.gossip.network import Network
from eigengossip.io.quantities import unit_of
from eigengossip.io.tables import MISSING, NO_ROUTE, Row, Table, folded, is_amount, is_number

_MOST_UNNAMED_COLUMNS = 4
_NOT_A_NAME = re.compile(r"[-<>=:]+|[(\[][^)\]]*|[^(\[]*\d[)\]].*|#N/A|#NAME\?|#[A-Z/0]+!")


class _Layout(NamedTuple):
    """What the columns hold, each by its number.

    Attributes
    ----------
    ends
        The two nodes.
    costs, units
        The names of the columns of numbers, and of those that give their unit or meaning.
    sites
        For the column of each end, the columns that describe the site there.
    unused
        All other columns.
    """

    header: list[str]
    width: int
    ends: tuple[int, int]
    costs: dict[int, str]
    units: dict[int, str]
    sites: dict[int, dict[int, str]]
    unused: list[int]


def read(table: Table, certain: bool) -> Pairs:
    """Read the links. ``certain`` says that the user has called the file an edge list."""
    table, header = _with_header(table)
    if all(row.cells == header for row in table.sample):
        raise ValueError(f"{table.path} lists no links; put two nodes on each row.")
    layout, declared, notes = _layout(table, header, certain), _declared_count(table), []
    links = _from_grid(table, layout) or _from_rows(table, layout)
    if not header and not certain and declared is None:
        first = table.sample[0]
        if _is_count_line(table, links):
            declared = int(first.cells[0])
        if declared is not None or _is_unknown_header(links):
            notes.append(
                f"Line {first.line} was taken as a header; "
                "use read_as='edges' (--read-as edges) if it is a link."
            )
            links = links.rows(np.arange(len(links.pairs)) > 0)
            links = links.restricted(np.isin(np.arange(len(links.names)), links.pairs))
    names, renumbered = _nodes(table, list(links.names), declared)
    if len(names) > len(links.names):
        notes.append(f"The file starts with a count of {declared:,} nodes, and some have no link.")
    if layout.unused and not header:
        notes.append("Text after the first two columns was left out.")
    columns, caption = dict(links.columns), caption_of(table.titles)
    for column, name in enumerate(header):
        if (
            name
            and column in layout.unused
            and (cell := table.sample[-1].cell(column))[:1].isdigit()
        ):
            notes.append(f"{name} was left out, as {cell!r} is no number with a known unit.")
            if role_of(name) in ("latency", "bandwidth"):  # A plan must not do without it.
                columns[name] = Column(name, np.full(len(links.pairs), math.nan))
    return replace(
        links,
        names=names,
        pairs=renumbered[links.pairs],
        columns={name: replace(column, caption=caption) for name, column in columns.items()},
        sites={int(renumbered[node]): site for node, site in links.sites.items()},
        notes=(*notes, *_suspect_names(table, names)),
    )


def _with_header(table: Table) -> tuple[Table, list[str]]:
    """Return the table with only links in its body, and the names of its columns if it has any."""
    for row in table.possible_headers:
        if end_columns(row.cells):
            header = _with_units(row.cells, [it for it in table.head if it.line > row.line])
            return table.below(row), header
    if table.head and len(table.head[-1].cells) == table.width > 1:
        return table, table.head[-1].cells
    named = len(table.comment) == table.width and end_columns(table.comment)
    return table, table.comment if named else []


def _with_units(header: list[str], below: list[Row]) -> list[str]:
    """Add to each name the unit that a row of its own gives it."""
    units = {i: cell.strip("()[]") for row in below for i, cell in enumerate(row.cells)}
    return [
        f"{name} ({units[i]})" if unit_of(units.get(i, "")) else name
        for i, name in enumerate(header)
    ]


def _layout(table: Table, header: list[str], certain: bool) -> _Layout:
    unit_cells = sum(bool(unit_of(cell)) for cell in table.sample[-1].cells[2:])
    if not (end_columns(header) or certain) and table.width - unit_cells > _MOST_UNNAMED_COLUMNS:
        raise ValueError(
            f"{table.path} has {table.width} columns but is not a square matrix; complete the "
            "matrix, or use read_as='edges' (--read-as edges) if each row is a link."
        )
    if 0 < len(header) < table.width and table.numbered:
        raise ValueError(
            f"The header of {table.path} is shorter than its rows, so the first column could be "
            "row numbers or nodes; name every column."
        )
    ends = end_columns(header) or ((1, 2) if header[:1] == [""] and len(header) > 2 else (0, 1))
    sites = site_table.beside_links(table, header, ends)
    width = max(table.width, len(header) or 3)
    taken = {*ends, *(column for fields in sites.values() for column in fields)}
    costs, units, unused = {}, {}, []
    for column in sorted({*range(width)} - taken):
        name = header[column] if column < len(header) else None
        cells = (row.cell(column) for row in table.sample)
        filled = [it for it in cells if it.lower() not in MISSING and not NO_ROUTE.fullmatch(it)]
        numeric = not filled or column >= max(table.width, len(header))
        has_units = any(map(unit_of, filled))
        if name != "" and (numeric or any(map(is_amount, filled))):
            costs[column] = name or (f"column_{column + 1}" if width > 3 else "cost")
        elif has_units and column - 1 in costs and (not name or header.count(name) > 1):
            units[column] = f"{costs[column - 1]} unit"
        elif name and (METRIC.fullmatch(name) or (has_units and UNITS.fullmatch(name))):
            units[column] = name
        else:
            unused.append(column)
    return _Layout(header, width, ends, costs, units, sites, unused)


def _from_grid(table: Table, layout: _Layout) -> Pairs | None:
    """Read a file of numbers alone, many times faster than `_from_rows`."""
    grid = None if layout.sites else table.grid()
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
    sites: dict[int, dict[str, Any]] = defaultdict(dict)
    number: dict[str, int] = defaultdict(lambda: len(number))
    pairs = array("q")

    def attributes() -> Iterator[dict[str, Any]]:
        """List the links in ``pairs``, and yield what is said of each."""
        for row in table.body():
            if row.cells == layout.header:
                continue
            if table.separator is None and NO_ROUTE.fullmatch(rest := " ".join(row.cells[2:])):
                row = row._replace(cells=[*row.cells[:2], rest])
            source, target = map(row.cell, layout.ends)
            if not (source and target) or len(row.cells) > layout.width:
                found = f"{' '.join(row.cells)!r} is not a link like the other rows"
                raise table.error(row, f"{found}; give two nodes, in quotes if they have spaces")
            pairs.extend((number[source], number[target]))
            for end, fields in layout.sites.items():
                site = site_table.site_in(table, row, layout.header, fields)
                sites[number[row.cells[end]]] |= site
            yield _attributes(table, row, layout, (source, target))

    columns, closed = columns_of(attributes())
    links = np.frombuffer(pairs, np.int64).reshape(-1, 2)
    return Pairs(list(number), links, columns, closed, sites)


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


def _is_count_line(table: Table, links: Pairs) -> bool:
    """Return whether the first row gives the numbers of nodes and links instead of a link."""
    first, rest = table.sample[0], links.pairs[1:]
    integers = all(map(str.isdecimal, [*first.cells, *links.names]))
    if len(first.cells) != 2 or not len(rest) or not integers:
        return False
    nodes, count = map(int, first.cells)
    largest = max(int(links.names[node]) for node in np.unique(rest))
    if count != len(rest) or largest > nodes:
        return False
    # As a link, it would be a self-loop, skip some ids, or lack the costs of the others.
    if count >= nodes or largest < nodes - 1 or table.width > 2:
        return True
    raise table.error(
        first,
        f"'{nodes} {count}' could be a link, or the numbers of nodes and links; "
        f"write just {nodes}, or use read_as='edges' (--read-as edges) if it is a link",
    )


def _is_unknown_header(links: Pairs) -> bool:
    """Return whether the first row's two words occur nowhere else in a connected network."""
    names, rest = links.names, links.pairs[1:]
    if len(names) < 5 or any(map(is_number, names[:2])) or rest.min() < 2:
        return False
    return Network.from_links(len(names) - 2, rest - 2).connected


def _nodes(table: Table, written: list[str], declared: int | None) -> tuple[list[str], Indices]:
    """Return the names of the nodes in order, and the node that each spelling stands for."""
    if all(text.isdecimal() or is_number(text) for text in written):
        written = [_integer(table, text) for text in written]
    elif stray := next(filter(_NOT_A_NAME.fullmatch, written), None):
        raise ValueError(
            f"{table.path} has {stray!r} where a node should be; put two nodes on each row, "
            "with a tab between them if their names have spaces or commas."
        )
    names = in_order(dict.fromkeys(written))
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
    return names, np.array([number[text] for text in written])


def _suspect_names(table: Table, names: list[str]) -> Iterator[str]:
    """Point out names that look like typing errors, as each one makes a node of its own."""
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
