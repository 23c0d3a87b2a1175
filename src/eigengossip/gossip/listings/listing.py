"""Links as they were listed: with their directions and units, and what is said of their nodes."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.gossip.listings.columns import KINDS, Column, role_of
from eigengossip.io.quantities import Amount, Unit, split_unit, unit_of
from eigengossip.io.tables import NO_ROUTE, folded

#: Finds a column of units, and the name of the column that they belong to.
UNITS = re.compile(r"(.*?)[\W_]*units?", re.IGNORECASE)
#: Finds a column that says what the number in its row is.
METRIC = re.compile(r"metric|measure(ment)?|quantity", re.IGNORECASE)
_NOT_COSTS = ("id", "key", "label", "name")
_PROSE = re.compile(r"label|note|type|name|comment|description", re.IGNORECASE)
_DECIMAL = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)


class Hosts(NamedTuple):
    """The nodes on which a tool ran, each with its host name or "", and those at the far end."""

    local: Mapping[str, str]
    remote: frozenset[str]


@dataclass(frozen=True, eq=False)
class Listing:
    """Pairs of nodes as listed, repeats and self-loops included, with the numbers beside them.

    Attributes
    ----------
    closed
        Whether each row says that there is no route. None if no row does.
    sites
        What is said of some of the nodes, by their number, such as their coordinates.
    hosts
        Given if a tool measured the links. It may have called one machine by several names.
    """

    names: Sequence[str]
    pairs: Indices
    columns: Mapping[str, Column] = field(default_factory=dict)
    closed: Array | None = None
    sites: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    hosts: Hosts | None = None

    @property
    def blocked(self) -> Array:
        """Whether each row's pair cannot talk, as every row for one direction says ``no route``."""
        if self.closed is None:
            return np.zeros(len(self.pairs), bool)
        ways, back = (ends @ [len(self.names), 1] for ends in (self.pairs, self.pairs[:, ::-1]))
        shut = np.setdiff1d(ways[self.closed], ways[~self.closed])
        return np.isin(ways, shut) | np.isin(back, shut)

    def rows(self, chosen: Array) -> Self:
        """Return the rows of a mask."""
        columns = {name: column.at(chosen) for name, column in self.columns.items()}
        closed = None if self.closed is None else self.closed[chosen]
        return replace(self, pairs=self.pairs[chosen], columns=columns, closed=closed)

    def restricted(self, keep: Array) -> Self:
        """Return the rows between the nodes of a mask."""
        inside = self.rows(keep[self.pairs[:, 0]] & keep[self.pairs[:, 1]])
        number = np.cumsum(keep) - 1
        sites = {int(number[node]): site for node, site in self.sites.items() if keep[node]}
        names = list(compress(self.names, keep))
        return replace(inside, names=names, pairs=number[inside.pairs], sites=sites)


def columns_of(
    links: Iterable[Mapping[str, Any]], caption: str = ""
) -> tuple[dict[str, Column], Array | None]:
    """Collect each attribute that is a number on some link, and which links say ``no route``."""
    # For each name and kind of unit: the row, the amount and the size of its unit, in turn.
    found: dict[str, dict[str | None, array[float]]] = defaultdict(
        lambda: defaultdict(lambda: array("d"))
    )
    closed: list[bool] = []
    for row, attributes in enumerate(links):
        texts = [value for value in attributes.values() if isinstance(value, str)]
        closed.append(any(map(NO_ROUTE.fullmatch, texts)))
        for key, value in _with_units(attributes) if texts else attributes.items():
            if isinstance(value, Amount):
                if _describes_link(value.unit, key):
                    found[key][value.unit.measures].extend((row, value.value, value.unit.size))
            elif _is_number(value) and key not in _NOT_COSTS:
                found[str(key)][None].extend((row, float(value), math.nan))
    columns = {}
    for key, kinds in found.items():
        without_unit = kinds.pop(None, array("d"))
        for kind, entries in kinds.items() or [(None, array("d"))]:
            table = np.frombuffer(entries + without_unit).reshape(-1, 3)
            amounts, sizes = values = np.full((2, len(closed)), math.nan)
            values[:, table[:, 0].astype(np.int64)] = table[:, 1:].T
            name = key if len(kinds) < 2 else f"{key} ({kind})"
            columns[name] = Column(name, amounts, kind, sizes if kind else None, caption)
    return columns, np.array(closed) if any(closed) else None


def _with_units(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield a link's numbers, each with the unit that follows it or has a column of its own."""
    numbers: dict[str, Any] = {}
    units, metric = {}, ""
    for key, value in attributes.items():
        if isinstance(value, Amount) or _is_number(value):
            numbers[str(key)] = value
        elif not isinstance(value, str):
            continue
        elif _DECIMAL.fullmatch(value):
            numbers[str(key)] = float(value)
        elif owner := UNITS.fullmatch(str(key)):
            if unit := unit_of(value):
                units[owner[1]] = unit
        elif METRIC.fullmatch(str(key)):
            metric = value
        elif (
            (split := split_unit(value))
            and _DECIMAL.fullmatch(split[0])
            and not _PROSE.search(str(key))
        ):
            numbers[str(key)] = Amount(float(split[0]), split[1])
    for stem, unit in units.items():
        for key in _owners(stem, unit.kind, tuple(numbers)):
            if not isinstance(numbers[key], Amount):
                numbers[key] = Amount(float(numbers[key]), unit)
    for key, value in numbers.items():
        yield metric if metric and folded(key) == "value" else key, value


@lru_cache(256)
def _owners(stem: str, kind: str, keys: tuple[str, ...]) -> list[str]:
    """Return the columns that a column of units belongs to."""
    return (
        [key for key in keys if folded(key) == folded(stem)]
        or [key for key in keys if kind in KINDS.get(role_of(key) or "", ())]
        or [key for key in keys if role_of(key) is None]
        or list(keys[:1] if len(keys) == 1 else ())
    )


def _describes_link(unit: Unit, key: str) -> bool:
    """Return whether an amount can describe a link, as a share or a volume of data cannot."""
    return unit.kind != "share" and (unit.kind != "size" or role_of(key) == "bandwidth")


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Real) and not isinstance(value, bool))
