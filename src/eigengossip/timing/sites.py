"""What is known of each site: its machines, its uplink and its prices."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice, number, whole
from eigengossip.core.striping import DIALS_OUT
from eigengossip.gossip.formats import site_table
from eigengossip.gossip.listings.site_fields import FIELDS
from eigengossip.io.files import PathLike
from eigengossip.io.quantities import Amount, split_unit
from eigengossip.io.tables import Table

#: What is said of a site, by field, before it is checked.
Fields: TypeAlias = Mapping[str, Any]

_SPELT = [field.replace("_", "-") for field in FIELDS]
_EARTH_KM = 6371.0
_DEGREES = {"latitude": 90, "longitude": 180}
_BYTES = dict.fromkeys(("window", "memory_rate", "gpu_memory"), 8)  # which are read as bits
_NUMBERS = {"speed": 1, "hourly": 1, "mtu": 1} | _BYTES
# The kinds of unit that a field may have, and the size of the unit of a number alone.
_UNITS: dict[str, tuple[tuple[str, ...], float]] = {
    "uplink": (("rate", "size"), 1e6),
    "goodput": (("rate", "size"), 1e6),
    "window": (("size",), 8.0),
    "memory_rate": (("rate",), 8.0),
    "gpu_memory": (("size",), 8e9),
    "egress": (("price", "money"), 1.0),
    "hourly": (("money",), 1.0),
}


@dataclass(frozen=True)
class Site:
    """One node of a network, as a place that trains. None means unknown.

    Attributes
    ----------
    speed
        Relative, so that a step takes ``compute / speed``.
    ranks
        How many processes train there.
    hourly
        Dollars an hour.
    address, listen
        Where the others reach it, or ``-`` if it only dials out, and where it listens.
    window
        TCP's largest window, in bytes.
    congestion
        TCP's congestion control: ``"bbr"`` or ``"cubic"``.
    mtu
        The bytes of its largest packet.
    memory_rate
        The bytes a second of one array that its device adds to another.
    gpu_memory
        The bytes of each of its GPUs.
    """

    name: str
    speed: float = 1.0
    ranks: int = 1
    hourly: float = 0.0
    address: str | None = None
    window: float | None = None
    congestion: str | None = None
    mtu: float | None = None
    memory_rate: float | None = None
    listen: str | None = None
    gpu_memory: float | None = None

    @property
    def dials_out(self) -> bool:
        """Whether no other site can call it."""
        return self.address == DIALS_OUT


def described(sites: PathLike | Mapping[str, Fields] | None) -> tuple[dict[str, Fields], list[str]]:
    """Return what a table or a mapping says of each site, and notes."""
    if sites is None:
        return {}, []
    if isinstance(sites, str | os.PathLike):
        if not (path := Path(sites).expanduser()).is_file():
            raise FileNotFoundError(f"There is no file {sites}; check the path of the site table.")
        found, unknown = site_table.sites(Table.open(path))
        said = f"{path.name}: {', '.join(unknown)} says nothing known of a site, and was left out."
        return dict(found), [said] * bool(unknown)
    if not (isinstance(sites, Mapping) and all(isinstance(it, Mapping) for it in sites.values())):
        raise ValueError("Give the sites as a file, or as in {'oslo': {'speed': 2, 'ranks': 8}}.")
    return {
        str(name): {
            choice("fact of a site", key, _SPELT).replace("-", "_"): value
            for key, value in fields.items()
            if value is not None
        }
        for name, fields in sites.items()
    }, []


def site_of(name: str, fields: Fields) -> Site:
    """Check what is said of a site."""
    known = {
        key: amount(name, fields, key) / size for key, size in _NUMBERS.items() if key in fields
    }
    ranks = amount(name, fields, "ranks", 1)
    congestion = str(fields.get("congestion")).lower()
    return Site(
        name,
        ranks=whole(f"The ranks of {name}", int(ranks) if ranks % 1 == 0 else ranks),
        address=str(fields["address"]) if "address" in fields else None,
        listen=str(fields["listen"]) if "listen" in fields else None,
        congestion=next((it for it in ("bbr", "cubic") if congestion.startswith(it)), None),
        **known,
    )


def amount(name: str, fields: Fields, field: str, default: float = math.nan) -> float:
    """Return a field of a site that is a number: an uplink in bit/s, and a window in bits."""
    if field not in fields:
        return default
    value, (kinds, size) = fields[field], _UNITS.get(field, ((), 1.0))
    if isinstance(value, str):
        digits, unit = split_unit(value.strip()) or (value, None)
        with suppress(ValueError):
            value = Amount(float(digits), unit) if unit else float(digits)
    if isinstance(value, Amount):
        if value.unit.kind not in kinds:
            raise ValueError(f"The {field} of {name} cannot be in {value.unit.text}; correct it.")
        size, value = value.unit.size, value.value
    elif field == "uplink" and isinstance(value, Real) and float(value) >= 1e6:
        size = 1.0
    if field not in _DEGREES:
        positive = field not in ("egress", "hourly")
        return size * number(f"The {field} of {name}", value, positive=positive)
    most = _DEGREES[field]
    if not (isinstance(value, Real) and abs(float(value)) <= most):
        raise ValueError(
            f"The {field} of {name} is {value!r}; give degrees from -{most} to {most}."
        )
    return float(value)


def amounts(names: Sequence[str], fields: Sequence[Fields], field: str) -> Array:
    """Return one field of every site, with NaN where it is unknown."""
    return np.array([amount(name, own, field) for name, own in zip(names, fields, strict=True)])


def kilometres(names: Sequence[str], fields: Sequence[Fields]) -> Array:
    """Return the great-circle distances between sites, with NaN where coordinates are missing."""
    north, east = (np.radians(amounts(names, fields, field)) for field in _DEGREES)
    up, across = (np.sin((angles - angles[:, None]) / 2) ** 2 for angles in (north, east))
    haversine = up + np.outer(np.cos(north), np.cos(north)) * across
    return 2 * _EARTH_KM * np.arcsin(np.sqrt(haversine.clip(0, 1)))
