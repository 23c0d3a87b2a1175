"""Units as people write them: after a number, in a cell of their own or in a column's name."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

_MU = "\N{GREEK SMALL LETTER MU}"
#: Seconds in each unit of time.
TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6, f"{_MU}s": 1e-6, "ns": 1e-9}
_SPELT_TIME = re.compile(rf"(|m|milli|u|{_MU}|micro|n|nano)(?:s|secs?|seconds?)")
_FRACTIONS = {"milli": "m", "micro": "u", "nano": "n"}
_DISTANCES = {"km": 1.0, "kilometres": 1.0, "kilometers": 1.0, "mi": 1.609344, "miles": 1.609344}
_RATE = re.compile(
    r"(?i:(?P<prefix>[kmgt]?)(?P<binary>(?<=[kmgt])i)?(?:ilo|ega|iga|era)?)"
    r"(?:(?P<bits>(?i:bits?))|b|(?P<bytes>B|(?i:bytes?)))(?P<per>(?i:/s(?:ec(?:ond)?)?|ps))?"
)
_MONEY = re.compile(r"(?:\$|usd)(?P<per> ?(?:/|per) ?gb)?|(?P<alone>/ ?gb|per gb)")
_AMOUNT = re.compile(r"(\$?) ?([-+\u2212]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?)\s*(\D*)")
_TIME = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(\D+)")
_WORD = re.compile(r"[^\W_]+(?i:/s(?:ec(?:ond)?)?\b)?|\$")


class Unit(NamedTuple):
    """What a unit measures, and its size in seconds, bit/s, km or dollars a GB.

    The kinds are time, rate, distance, price, money, share, and size: ``MB`` or ``G``, which are
    rates only where a rate is expected.
    """

    kind: str
    size: float
    text: str

    @property
    def measures(self) -> str:
        """Its kind on a link, where a size such as ``MB`` stands for a rate."""
        return "rate" if self.kind == "size" else self.kind


class Amount(NamedTuple):
    """A number with its unit."""

    value: float
    unit: Unit


@lru_cache(1024)
def unit_of(text: str) -> Unit | None:
    """Return the unit that a text spells, if any. A capital B stands for bytes.

    >>> unit_of("msec").size, unit_of("MB/s").size, unit_of("Gbits/sec").size
    (0.001, 8000000.0, 1000000000.0)
    """
    text = unicodedata.normalize("NFKC", text).strip()
    lower = text.lower()
    if time := _SPELT_TIME.fullmatch(lower):
        return Unit("time", TIMES[_FRACTIONS.get(time[1], time[1]) + "s"], text)
    if lower in _DISTANCES:
        return Unit("distance", _DISTANCES[lower], text)
    if money := _MONEY.fullmatch(lower):
        return Unit("price" if money["per"] or money["alone"] else "money", 1.0, text)
    if lower in ("k", "m", "g", "t"):
        return Unit("size", 1000.0 ** " kmgt".index(lower), text)
    if rate := _RATE.fullmatch(lower if text.endswith("BPS") else text):
        size = (1024.0 if rate["binary"] else 1000.0) ** ["", *"kmgt"].index(rate["prefix"].lower())
        kind = "rate" if rate["per"] or (rate["bits"] and rate["prefix"]) else "size"
        return Unit(kind, size * (8 if rate["bytes"] else 1), text)
    return Unit("share", 0.01, text) if text == "%" else None


def split_unit(cell: str) -> tuple[str, Unit] | None:
    """Return the digits and the unit of a cell such as ``14 ms`` or ``$0.02``, if it has both."""
    if not (match := _AMOUNT.fullmatch(cell)):
        return None
    unit = unit_of(match[1] + match[3])
    # A name such as 2b is no number of bits.
    return (match[2], unit) if unit and match[3].lower() != "b" else None


def seconds_in(text: object) -> float | None:
    """Return the seconds of a time with a unit, or None if the text is no such time.

    >>> seconds_in("2s"), seconds_in("500 MS"), seconds_in("1.5min"), seconds_in(2)
    (2.0, 0.5, 90.0, None)
    """
    if not (match := _TIME.fullmatch(str(text).strip().lower())):
        return None
    unit = Unit("time", 60.0, "min") if match[2] == "min" else unit_of(match[2])
    return float(match[1]) * unit.size if unit and unit.kind == "time" else None


def words(name: str) -> list[str]:
    """Split the name of a column, keeping units whole.

    >>> words("Speed (MB/s)"), words("rtt_ms"), words("avgRttMs"), words("bits_per_second")
    (['Speed', 'MB/s'], ['rtt', 'ms'], ['avg', 'Rtt', 'Ms'], ['bits/s'])
    """
    name = re.sub(r"(?i)(bits?|bytes?|[kmgt]i?b)[ _](per[ _])?s(ec(ond)?)?(?![a-z])", r"\1/s", name)
    return [
        part
        for word in _WORD.findall(name)
        for part in ([word] if unit_of(word) else re.split(r"(?<=[a-z]{2})(?=[A-Z])", word))
    ]


def unit_in(name: str, *kinds: str) -> Unit | None:
    """Return the last unit of these kinds in the name of a column."""
    # One letter alone is a label, as in bandwidth_b, unless it is seconds.
    units = (unit_of(word) for word in words(name)[::-1] if len(word) > 1 or word in "sS")
    return next((unit for unit in units if unit and unit.kind in kinds), None)
