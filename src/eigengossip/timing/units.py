"""Times and rates as people type them."""

import re

from eigengossip.core.limits import number
from eigengossip.io.quantities import seconds_in, unit_of

_AMOUNT = re.compile(r"\s*(-?[\d.]+(?:e[-+]?\d+)?)\s*(\S*)\s*", re.IGNORECASE)


def seconds(name: str, given: float | str) -> float:
    """Read a time. A number alone is in milliseconds.

    >>> seconds("latency", "0.5 s"), seconds("latency", 20)
    (0.5, 0.02)
    """
    amount, unit = _split(name, given, "25ms")
    if (found := seconds_in(f"{amount}{unit or 'ms'}")) is None:
        raise ValueError(f"The {name} has the unknown unit {unit!r}; use s, ms or us, as in 25ms.")
    number(name, amount, most=1e12)
    return found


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
    known = unit_of(unit)
    if not known or known.kind not in ("rate", "size") or unit.lower() in tuple("kmgt"):
        raise ValueError(f"The {name} {given!r} needs a unit, as in 100Mbit, 1Gbit/s or 12MB/s.")
    return number(name, amount, positive=True, most=1e18) * known.size


def rate(value: float) -> str:
    """Format bits a second.

    >>> rate(95e6)
    '95 Mbit/s'
    """
    return f"{value / 1e9:.3g} Gbit/s" if value >= 1e9 else f"{value / 1e6:.3g} Mbit/s"


def _split(name: str, given: float | str, example: str) -> tuple[float, str]:
    try:
        amount, unit = _AMOUNT.fullmatch(str(given)).groups()  # type: ignore[union-attr]
        return float(amount), unit
    except (AttributeError, ValueError):
        raise ValueError(f"Cannot read the {name} {given!r}; write it as in {example}.") from None
