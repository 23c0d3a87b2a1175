"""Links given one by one, each with the names of its ends."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from eigengossip.gossip.building.raw import Pairs, in_order
from eigengossip.gossip.listings.listing import Hosts, columns_of

_PADDING = r"(?:node|vertex|id|name|region|host|site|rank|city|location|zone|[ _.-])*"
_SOURCE = re.compile(
    f"{_PADDING}(?:source|src|from|origin|start|sender|client|tail){_PADDING}", re.I
)
_TARGET = re.compile(
    f"{_PADDING}(?:target|tgt|dst|dest|destination|to|end|receiver|server|head){_PADDING}", re.I
)
#: Find what the two ends of a link are called.
ENDS = _SOURCE, _TARGET


class Record(NamedTuple):
    """What is said of the way from one node to another."""

    source: str
    target: str
    attributes: Mapping[str, Any]


def end_columns(cells: list[str]) -> tuple[int, int] | None:
    """Return the columns of a link's two ends, if these cells are a header that names them."""
    sources = [column for column, cell in enumerate(cells) if _SOURCE.fullmatch(cell)]
    targets = [column for column, cell in enumerate(cells) if _TARGET.fullmatch(cell)]
    return (sources[0], targets[0]) if sources and targets else None


def listed(
    records: Sequence[Record],
    caption: str = "",
    hosts: Hosts | None = None,
    addresses: Mapping[str, str] | None = None,
) -> Pairs:
    """List records, with the addresses to which a tool has resolved the names of hosts."""
    names = in_order(dict.fromkeys(name for record in records for name in record[:2]))
    number = {name: node for node, name in enumerate(names)}
    pairs = np.array([(number[record.source], number[record.target]) for record in records])
    sites = {
        number[name]: {"address": it} for name, it in (addresses or {}).items() if name in number
    }
    columns, closed = columns_of((record.attributes for record in records), caption)
    return Pairs(names, pairs, columns, closed, sites, hosts)
