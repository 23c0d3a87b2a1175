"""Which site this is, where it listens, and where the others are."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from eigengossip.core.limits import whole
from eigengossip.core.striping import DIALS_OUT

SITE, SITES, LISTEN, JOB = (f"EIGENGOSSIP_{name}" for name in ("SITE", "SITES", "LISTEN", "JOB"))
_EVERYWHERE = "", "0.0.0.0", "::"


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, *, listening: bool = False) -> "Address":
        """Read ``host:port``, with an IPv6 host in brackets. To listen, a port alone will do.

        >>> Address.parse(" [fd00::1]:29400"), Address.parse("29400", listening=True)
        (Address(host='fd00::1', port=29400), Address(host='', port=29400))
        """
        found = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?(\d+)", str(text).strip())
        host = found and (found[1] or found[2] or "").lower()
        if not (found and 0 < int(found[3]) < 2**16 and (host or listening)):
            other = "" if listening else f", or {DIALS_OUT} if it only dials out"
            raise ValueError(
                f"A site's address is HOST:PORT, as in 10.0.0.1:29400{other}, not {text!r}."
            )
        if host in _EVERYWHERE and not listening:
            raise ValueError(f"No site can be reached at {text}; give the one that the others use.")
        return cls(host or "", int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Sites(NamedTuple):
    """The number of this site, where each is reached if anywhere, and what else it was told."""

    own: int
    addresses: tuple[Address | None, ...]
    listen: Address | None = None
    job: str | None = None

    def listener(self) -> socket.socket | None:
        """Return the one socket on which this site listens, unless it only dials out."""
        if (own := self.addresses[self.own]) is None:
            return None
        address = self.listen or (own if self._usable(own) else Address("", own.port))
        try:
            return listening_at(address)
        except OSError as error:
            place = address if address.host else f"port {address.port}"
            raise OSError(
                f"This site cannot listen at {place} ({error.strerror}). Give it a free port, or "
                f"say where to listen by listen, --listen or {LISTEN}; if it has several ranks, "
                "start their process group first."
            ) from None

    def _usable(self, own: Address) -> bool:
        """Return whether its address is on an interface, and means the same to the others."""
        with suppress(OSError):
            family, *_, place = socket.getaddrinfo(*own, type=socket.SOCK_STREAM)[0]
            with socket.socket(family) as trial:
                trial.bind((place[0], 0))
            hosts = [it.host for it in self.addresses if it]
            return not _is_loopback(str(place[0])) or all(map(_is_loopback, hosts))
        return False


def listening_at(address: Address) -> socket.socket:
    """Return a socket that listens. With no host, that is on all interfaces, IPv4 and IPv6."""
    if address.host in ("", "::") and socket.has_dualstack_ipv6():
        place, family = ("::", address.port), socket.AF_INET6
        return socket.create_server(place, family=family, dualstack_ipv6=True)
    family, *_, found = socket.getaddrinfo(address.host or "0.0.0.0", address.port)[0]
    return socket.create_server(found, family=family)


def sites_of(
    site: int | None,
    sites: str | Sequence[str] | None,
    listen: str | None = None,
    job: str | None = None,
) -> Sites | None:
    """Return the sites that the arguments, or else the environment, name. There may be none."""
    if (sites := _variable(SITES) if sites is None else sites) is None:
        if (site, listen, job) != (None, None, None):
            raise ValueError(f"A site needs the addresses of all; give sites, --sites or {SITES}.")
        return None
    texts = sites.replace(",", " ").split() if isinstance(sites, str) else sites
    addresses = tuple(None if str(it).strip() == DIALS_OUT else Address.parse(it) for it in texts)
    listed = [it for it in addresses if it]
    if not addresses or len(set(listed)) < len(listed):
        raise ValueError("Each site needs an address of its own; list one for each node.")
    if len(addresses) > 1 and not listed:
        raise ValueError("No site could reach another, as all only dial out; let one listen.")
    own: object = _variable(SITE) if site is None else site
    if own is None:
        raise ValueError(f"Say which of the sites this is, from 0, by site, --site or {SITE}.")
    own = int(own) if isinstance(own, str) and own.isdecimal() else own
    own = whole("site", own, 0, len(addresses) - 1)
    if (listen := _variable(LISTEN) if listen is None else listen) and not addresses[own]:
        raise ValueError(
            f"Site {own} is to listen at {listen}, but the sites say that it only dials out; list "
            "the address at which the others reach it."
        )
    place = Address.parse(listen, listening=True) if listen else None
    return Sites(own, addresses, place, _variable(JOB) if job is None else str(job).strip())


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
