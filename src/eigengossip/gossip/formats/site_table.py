"""What tables say of sites: in a row for each site, or beside the links that start there."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from eigengossip.core.limits import require_memory
from eigengossip.core.striping import DIALS_OUT
from eigengossip.gossip.building.raw import Pairs
from eigengossip.gossip.listings.columns import SOURCE, TARGET, end_columns
from eigengossip.gossip.listings.site_fields import COORDINATES, FIELDS, TEXTS, field_of
from eigengossip.io.files import unguarded
from eigengossip.io.quantities import Amount, unit_in, words
from eigengossip.io.tables import MISSING, Row, Table, folded, is_amount

_SIZED = ("uplink", "goodput", "window", "memory_rate")


def site_in(table: Table, row: Row, header: list[str], fields: Mapping[int, str]) -> dict[str, Any]:
    """Return what some of the cells of a row say of a site."""
    site: dict[str, Any] = {}
    for column, field in fields.items():
        cell = row.cell(column)
        if cell.lower() in MISSING and field != "name" and (field, cell) != ("address", DIALS_OUT):
            continue
        if field in TEXTS:
            site[field] = unguarded(cell)
            continue
        value = table.amount(_without_marks(cell), row)
        unit = unit_in(header[column], "rate", "size") if field in _SIZED else None
        site[field] = Amount(value, unit) if unit and not isinstance(value, Amount) else value
    return site


def _without_marks(cell: str) -> str:
    """Spell ``2x``, ``$3/h`` and ``33.9° S`` as plain amounts."""
    if not (marked := re.fullmatch(r"(?i)(.*\d) ?(?:°? ?([nsew])|x|°|/ ?h(?:r|our)?)", cell)):
        return cell
    return "-" * (marked[2] in tuple("sSwW")) + re.sub(r",(?!\d{3}$)", ".", marked[1])


def _header(table: Table) -> tuple[Row, dict[int, str]] | None:
    """Return the row that names the sites' columns, and the field of each."""
    for row in table.possible_headers:
        named = [field_of(cell) for cell in row.cells]
        if "name" not in named and not is_amount(row.cells[0]) and named[0] is None:
            named[0] = "name"
        fields = {named.index(field): field for field in named if field}
        if "name" in fields.values() and len(fields) > 1:
            return row, fields
    return None


def sites(table: Table) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Read a table with a row for each site. Also return the names of the columns left out."""
    if not (found := _header(table)):
        raise ValueError(
            f"{table.path} is no table of sites; head it with name and any of "
            f"{', '.join(list(FIELDS)[1:])}."
        )
    (header, fields), listed = found, {}
    for row in [*table.head, *table.body()]:
        if row.line > header.line and row.cells != header.cells:
            site = site_in(table, row, header.cells, fields)
            if not (name := site.pop("name")) or name in listed:
                raise table.error(
                    row, f"the name {name!r} is empty or taken; give each site its own"
                )
            listed[name] = site
    listed = {name: site for name, site in listed.items() if folded(name) != "total"}
    if not listed:
        raise ValueError(f"{table.path} has a header but no sites; give each site a row.")
    return listed, [cell for i, cell in enumerate(header.cells) if cell and i not in fields]


def read(table: Table) -> Pairs | None:
    """Return all pairs of the sites in a table, if it lists sites and not links."""
    if not (found := _header(table)):
        return None
    header, fields = found
    if end_columns(header.cells):
        return None
    all_known = all(map(field_of, header.cells)) and len(fields) == len(header.cells) > 2
    if not (all_known or set(fields.values()) >= COORDINATES):
        return None
    listed = sites(table)[0]
    return all_pairs(list(listed), listed.values())


def all_pairs(names: list[str], described: Iterable[Mapping[str, Any]]) -> Pairs:
    """Return the network in which each of these sites is linked to every other."""
    n = len(names)
    require_memory(100 * n * n, f"Linking all pairs of {n:,} sites", "list fewer sites")
    return Pairs(names, np.column_stack(np.triu_indices(n, 1)), sites=dict(enumerate(described)))


def beside_links(
    table: Table, header: list[str], ends: tuple[int, int]
) -> dict[int, dict[int, str]]:
    """Return, for the column of each end of a link, the columns that describe the site there.

    Those are the source's goodput, TCP settings, memory and address, as `probe` writes
    them, and coordinates that are named as in ``src_lat``.
    """
    found: dict[int, dict[int, str]] = {end: {} for end in ends}
    # In another table than a probe's, an uplink is the bandwidth of its row.
    of_site = ("line", "uplink") if "congestion" in map(field_of, header) else ("line",)
    for column, name in enumerate(header):
        first, *rest = words(name) or [""]
        field, own = field_of(name), field_of(" ".join(rest))
        cells = [row.cell(column) for row in table.sample]
        if own in COORDINATES and (SOURCE.fullmatch(first) or TARGET.fullmatch(first)):
            found[ends[0] if SOURCE.fullmatch(first) else ends[1]][column] = str(own)
        elif column not in ends and (
            (folded(first) in of_site and field == "uplink" and unit_in(name, "rate"))
            or (field == "window" and unit_in(name, "size"))
            or (field == "congestion" and not any(map(is_amount, cells)))
            or folded(name) in ("address", "listen", "mtu")
            or field == "memory_rate"
            or (field == "gpu_memory" and folded(first) == "gpu")
        ):
            found[ends[0]][column] = "goodput" if field == "uplink" else str(field)
    return {end: fields for end, fields in found.items() if fields}
