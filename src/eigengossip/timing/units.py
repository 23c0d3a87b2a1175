"""Times and rates as people type them, and as columns are named."""

import re

from eigengossip.core.limits import number
from eigengossip.io.tables import folded

#: Seconds in each unit of time.
TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6}
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_AMOUNT = re.compile(r"\s*(-?[\d.]+(?:e[-+]?\d+)?)\s*(\S*)\s*", re.IGNORECASE)
_RATE = re.compile(r"(?i:([kmgt]?))(?:(?i:bits?)|b|(B|(?i:bytes?)))(?i:/s|/sec|ps)?")


def seconds(name: str, given: float | str) -> float:
    """Read a time. A number alone is in milliseconds.

    >>> seconds("latency", "0.5 s"), seconds("latency", 20)
    (0.5, 0.02)
    """
    amount, unit = _split(name, given, "25ms")
    if (unit := folded(unit) or "ms") not in TIMES:
        raise ValueError(f"The {name} has the unknown unit {unit!r}; use s, ms or us, as in 25ms.")
    return number(name, amount, most=1e12) * TIMES[unit]


def compute_seconds(given: float | str) -> float:
    """Read a node's time for a minibatch, which must have a unit unless it is 0."""
    amount, unit = _split("compute", given, "25ms")
    if amount and not unit:
        raise ValueError(f"The compute time {given!r} needs a unit, as in 25ms or 0.2s.")
    return seconds("compute", given)


def bits_a_second(name: str, given: float | str) -> float:
    """Read a rate, which must have a unit. A capital B stands for bytes.

    >>> bits_a_second("bandwidth", "100Mbit"), bits_a_second("bandwidth", "1 GB/s")
    (100000000.0, 8000000000.0)
    """
    amount, unit = _split(name, given, "100Mbit")
    if (size := rate_unit(unit)) is None:
        raise ValueError(f"The {name} {given!r} needs a unit, as in 100Mbit, 1Gbit/s or 12MB/s.")
    return number(name, amount, positive=True, most=1e18) * size


def rate_unit(unit: str) -> float | None:
    """Return the bits a second in a unit, or None if it is no unit of rate."""
    match = _RATE.fullmatch(unit.lower() if unit.endswith("BPS") else unit)
    return match and _PREFIXES[match[1].lower()] * (8 if match[2] else 1)


def rate(value: float) -> str:
    """Format bits a second.

    >>> rate(95e6)
    '95 Mbit/s'
    """
    return f"{value / 1e9:.3g} Gbit/s" if value >= 1e9 else f"{value / 1e6:.3g} Mbit/s"


def words(name: str) -> list[str]:
    """Split the name of a column, keeping units whole.

    >>> words("Speed (MB/s)"), words("rtt_ms")
    (['Speed', 'MB/s'], ['rtt', 'ms'])
    """
    return re.findall(r"[^\W_]+(?:/s)?", name)


def _split(name: str, given: float | str, example: str) -> tuple[float, str]:
    try:
        amount, unit = _AMOUNT.fullmatch(str(given)).groups()  # type: ignore[union-attr]
        return float(amount), unit
    except (AttributeError, ValueError):
        raise ValueError(f"Cannot read the {name} {given!r}; write it as in {example}.") from None
