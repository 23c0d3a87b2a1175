"""Which site this is, and where the others are."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from eigengossip.core.limits import whole

SITE, SITES = "EIGENGOSSIP_SITE", "EIGENGOSSIP_SITES"


class Address(NamedTuple):
    """Where the first rank of a site listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read ``host:port``, with an IPv6 host in brackets.

        >>> Address.parse(" [fd00::1]:29400")
        Address(host='fd00::1', port=29400)
        """
        found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d+)", str(text).strip())
        if not found or not 0 < int(found[3]) < 2**16:
            raise ValueError(f"A site's address is HOST:PORT, as in 10.0.0.1:29400, not {text!r}.")
        if (host := (found[1] or found[2]).lower()) in ("0.0.0.0", "::"):
            raise ValueError(f"No site can be reached at {text}; give the one that the others use.")
        return cls(host, int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Sites(NamedTuple):
    """The number of this site, and the addresses of all."""

    own: int
    addresses: tuple[Address, ...]


def sites_of(site: int | None, sites: str | Sequence[str] | None) -> Sites | None:
    """Return the sites that the arguments, or else the environment, name. There may be none."""
    sites = os.environ.get(SITES, "").strip() or None if sites is None else sites
    if sites is None:
        if site is not None:
            raise ValueError(f"A site needs the addresses of all; give sites, --sites or {SITES}.")
        return None
    texts = sites.replace(",", " ").split() if isinstance(sites, str) else sites
    addresses = tuple(map(Address.parse, texts))
    if not addresses or len(set(addresses)) < len(addresses):
        raise ValueError("Each site needs an address of its own; list one for each node.")
    own: object = os.environ.get(SITE, "").strip() if site is None else site
    if own == "":
        raise ValueError(f"Say which of the sites this is, from 0, by site, --site or {SITE}.")
    own = int(own) if isinstance(own, str) and own.isdecimal() else own
    return Sites(whole("site", own, 0, len(addresses) - 1), addresses)
