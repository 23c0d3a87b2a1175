"""What can be said of a site, and what tables and graphs call it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from eigengossip.io.quantities import unit_in, unit_of, words
from eigengossip.io.tables import folded

#: Each field, and the names of its column, without units.
FIELDS = {
    "name": r"(site|node|host|region)( ?(name|id))?|name|id|label|city|location",
    "speed": r"(relative )?speed",
    "ranks": r"ranks|gpus|processes",
    "uplink": r"(uplink|line)( rate| speed)?|bandwidth",
    "egress": r"egress( price| cost| fee)?( per)?|(price|cost) per",
    "hourly": r"hourly( price| cost| rate)?( hr?)?|((price|cost) )?(per )?(hour|hr)|(price|cost) h",
    "address": r"address|addr|ip( address)?",
    "listen": r"listen",
    "latitude": r"lat(itude)?( deg(rees)?)?",
    "longitude": r"(lon|lng|long(itude)?)( deg(rees)?)?",
    "window": r"window",
    "congestion": r"congestion( control)?",
    "mtu": r"mtu",
    "memory_rate": r"memory rate",
    "gpu_memory": r"(gpu |device )?(memory|mem)( (per|of|a|of a|of each) gpu)?|vram|gpu ram",
}
TEXTS = ("name", "address", "listen", "congestion")
COORDINATES = frozenset(("latitude", "longitude"))


@lru_cache(256)
def field_of(name: str) -> str | None:
    """Return what a column of this name says of a site."""
    bare = " ".join(folded(word) for word in words(name) if not unit_of(word))
    if bare == "speed" and unit_in(name, "rate"):
        return "uplink"
    return next((field for field, names in FIELDS.items() if re.fullmatch(names, bare)), None)


def coordinates_of(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the latitude and longitude among the attributes of a node, if it has both."""
    fields = {field_of(str(key)): value for key, value in attributes.items()}
    return {field: fields[field] for field in COORDINATES} if fields.keys() >= COORDINATES else {}
