"""The columns of a list of links, and what their names and units say that they hold."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.io.quantities import Unit, unit_in, unit_of, words
from eigengossip.io.tables import folded

#: The kinds of unit that go with each role.
KINDS = {"latency": ("time",), "bandwidth": ("rate", "size"), "distance": ("distance",)}
#: The names that settle which of several numbers is a link's cost.
USUAL = ("latency", "delay", "rtt", "cost", "mean", "distance", "dist", "length", "weight")
_USUAL_SIZES = {"latency": 1e-3, "bandwidth": 1e6}

_FILLER = r"(?:node|vertex|id|name|region|host|site|rank|city|location|zone|[ _.-])*"
#: These match what the two ends of a link are called.
SOURCE = re.compile(f"(?i){_FILLER}(source|src|from|origin|start|sender|client|tail){_FILLER}")
TARGET = re.compile(
    f"(?i){_FILLER}(target|tgt|dst|dest|destination|to|end|receiver|server|head){_FILLER}"
)

# These search a name's words, in lower case and with a space between them.
_ROUND_TRIP = re.compile(r"\b(avg|mean|min|max|s)?(rtt|ping|round ?trip)")
_ONE_WAY = re.compile(r"\b(one ?way|owd)\b")
_LATENCY = re.compile(
    rf"latenc|delay|\b(lat|lag)\b|{_ROUND_TRIP.pattern}|{_ONE_WAY.pattern}"
    r"|(response|transport|transit|travel|propagation) ?time"
)
_BANDWIDTH = re.compile(r"bandwidth|capacit|speed|throughput|goodput|bitrate|bps|\b(bw|tput)\b")
_RATE = re.compile(r"((bit|data|link|line|transfer|send|tx|rx) ?)?rate")
_DISTANCE = re.compile(r"\b(distances?|dist|length)\b")
_PRICE = re.compile(
    r"(?=.*(\b(price|prices|cost|fee|usd|dollars)\b|\$|egress per)).*\bgb\b.*"
    r"|egress( (price|cost|fee|usd|\$))*"
)
_SPREAD = re.compile(r"\b(jitter|std|stdd?ev|sd|mdev|dev|var|variance|err|errors?|count|samples)\b")
_UNRELATED = re.compile(
    r"\b(loss|lost|hops?|prices?|usd|cents?|duration|interval|elapsed|timeout|timestamp)\b|\$"
)
_EXTREME = re.compile(r"\b(min|max)(imum|rtt)?\b|\b(best|worst|last|peak|p(?!50)\d+)\b")
_CENTRAL = re.compile(r"\b(mean|avg|average)\b")
_PLAIN = re.compile(
    rf"cost|weight|value|median|p50|column|\d+|{_CENTRAL.pattern}|{_EXTREME.pattern}"
)
_TOPIC = r"latenc\w+|delays?|rtts?|ping|round[ -]?trip|one[ -]?way|bandwidth|throughput|distance"
_OTHER_TOPIC = r"prices?|egress|per gb|hops?|loss|jitter"


@dataclass(frozen=True, eq=False)
class Column:
    """One number for each row of a list of links, or NaN where the row has none.

    Attributes
    ----------
    amounts
        As they were written.
    kind, sizes
        The kind of the units in the cells, and each one's size, or NaN for a cell without one.
    caption
        What a corner or a title says of the whole table.
    """

    name: str
    amounts: Array
    kind: str | None = None
    sizes: Array | None = None
    caption: str = ""

    @cached_property
    def role(self) -> str | None:
        """One of latency, bandwidth, distance, price and other, or None if nothing tells."""
        named = role_of(self.name)
        if self.kind == "time":
            return "other" if _is_unrelated(_lowered(self.name)) else "latency"
        if self.kind == "money":
            return "price" if named == "price" or role_of(self.caption) == "price" else "other"
        if self.kind:
            return "bandwidth" if self.kind in KINDS["bandwidth"] else self.kind
        captioned = role_of(self.caption)
        unknown = captioned == "other" and not re.search(_OTHER_TOPIC, _lowered(self.caption))
        return named or (None if unknown and not _names_both(_lowered(self.caption)) else captioned)

    @property
    def rank(self) -> tuple[int, bool, bool]:
        """Lower for the better of two measures of one thing, as a mean is better than a maximum."""
        name = _lowered(self.name)
        tier = {None: 2, "distance": 1}.get(self.role, 0)
        unnamed = self.role == "latency" and not _LATENCY.search(f"{name} {_lowered(self.caption)}")
        return tier, unnamed, bool(_EXTREME.search(name))

    @property
    def round_trip(self) -> bool:
        """Whether the name, or else the caption, speaks of round trips."""
        for text in map(_lowered, (self.name, self.caption)):
            if _ONE_WAY.search(text) or _ROUND_TRIP.search(text):
                return not _ONE_WAY.search(text)
        return False

    def unit(self, *kinds: str) -> Unit | None:
        """Return the unit of these kinds in the name, or else in the caption."""
        return unit_in(self.name, *kinds) or unit_in(self.caption, *kinds)

    def scaled(self, size: float) -> Array:
        """Return seconds, bit/s or km, given the size of the unit of the numbers without one."""
        return self.amounts * (size if self.sizes is None else np.nan_to_num(self.sizes, nan=size))

    def costs(self) -> Array:
        """Return the amounts in one unit: that of the name, or else ms, Mbit/s or km."""
        if self.sizes is None:
            return self.amounts
        unit = unit_in(self.name, *KINDS.get(self.role or "", ()))
        size = unit.size if unit else _USUAL_SIZES.get(self.role or "", 1.0)
        return self.amounts * np.nan_to_num(self.sizes / size, nan=1)

    def at(self, rows: Array | tuple[Array, ...]) -> "Column":
        """Return some of the rows."""
        sizes = None if self.sizes is None else self.sizes[rows]
        return replace(self, amounts=self.amounts[rows], sizes=sizes)


def end_columns(cells: list[str]) -> tuple[int, int] | None:
    """Return the columns of a link's two ends, if these cells are a header that names them."""
    sources = [column for column, cell in enumerate(cells) if SOURCE.fullmatch(cell)]
    targets = [column for column, cell in enumerate(cells) if TARGET.fullmatch(cell)]
    return (sources[0], targets[0]) if sources and targets else None


@lru_cache(1024)
def role_of(name: str) -> str | None:
    """Return what a name says that its numbers are, or None if it is one such as ``mean``.

    >>> [role_of(name) for name in ("avg_rtt", "bw", "egress ($/GB)", "loss_rate", "weight")]
    ['latency', 'bandwidth', 'price', 'other', None]
    """
    text, unit = _lowered(name), unit_in(name, "time", "rate", "distance")
    kind = unit and unit.kind
    informative = " ".join(
        folded(word)
        for word in words(name)
        if not (unit_of(word) or _PLAIN.fullmatch(folded(word)))
    )
    if _PRICE.fullmatch(text) and "cent" not in text:
        return "price"
    if _is_unrelated(text) or (_names_both(text) and not unit):
        return "other"
    if kind != "rate" and _LATENCY.search(text):
        return "latency"
    if kind == "rate" or _BANDWIDTH.search(text) or _RATE.fullmatch(informative):
        return "bandwidth"
    if unit and kind == "time":  # Seconds alone are more often a clock's, or a test's length.
        plain = not informative and len(text.split()) > 1
        return "latency" if unit.size < 1 or plain or _DISTANCE.search(text) else "other"
    if kind == "distance" or _DISTANCE.search(text):
        return "distance"
    return "other" if informative or unit_in(name, "size") else None


def best(columns: Iterable[Column], *roles: str | None) -> list[Column]:
    """Return the column that best has one of these roles, or several if nothing decides."""
    found = [column for column in columns if column.role in roles]
    top = min((column.rank for column in found), default=None)
    found = [column for column in found if column.rank == top]
    # Topology Zoo has a speed in a unit of each link's own, and the same as LinkSpeedRaw.
    for hint in (r"raw$", rf"^({'|'.join(USUAL)})$", _CENTRAL):
        if len(hinted := [it for it in found if re.search(hint, _lowered(it.name))]) == 1:
            return hinted
    fullest = sorted(found, key=lambda column: np.isnan(column.amounts).sum())[:1]
    return fullest if all(_restates(column, fullest[0]) for column in found) else found


def _restates(column: Column, other: Column) -> bool:
    """Return whether a column with units in its cells only says what another says in bit/s."""
    if column is other or (column.sizes is None) == (other.sizes is None):
        return column is other
    known = ~np.isnan(column.amounts)
    return np.allclose(column.scaled(1)[known], other.scaled(1)[known])


def caption_of(titles: Iterable[str]) -> str:
    """Return the words of the lines above a table that tell what its numbers are.

    >>> caption_of(["Bob's round-trip times between US regions, in us"])
    'round-trip us'
    """
    text = " ".join(titles)
    found = re.findall(rf"(?i)\b({_TOPIC})", text) or re.findall(rf"(?i)\b({_OTHER_TOPIC})\b", text)
    for before, word in re.findall(r"(?:(\bin\b|[(\[]|\d)\s*)?([^\W\d_]+(?:/s\w*)?)", text):
        unit = unit_of(word)
        doubtful = len(word) < 3 and word.lower() not in ("ms", "km")
        introduced = before and word.islower()
        if unit and unit.kind != "size" and not before.isdigit() and (introduced or not doubtful):
            found.append(word)
    return " ".join(found)


def _lowered(name: str) -> str:
    return " ".join(map(folded, words(name)))


def _is_unrelated(text: str) -> bool:
    return bool(_SPREAD.search(text) or _UNRELATED.search(text))


def _names_both(text: str) -> bool:
    """Return whether a name speaks of both latency and bandwidth."""
    return bool(_LATENCY.search(text) and _BANDWIDTH.search(text))
