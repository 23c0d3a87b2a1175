"""One numbering for the nodes of several listings, in which a machine may have several names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address, ip_network
from itertools import product
from typing import Any, TypeAlias, TypeVar

import numpy as np

from eigengossip.gossip.building.raw import in_order
from eigengossip.gossip.listings.listing import Hosts, Listing
from eigengossip.io.tables import folded

#: What a table says of each site, by its name.
Sites: TypeAlias = Mapping[str, Mapping[str, Any]]
L = TypeVar("L", bound=Listing)

_PRIVATE = [
    ip_network(block)
    for block in ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
]
_LONGEST_TRIP_TO_ITSELF = 2e-3  # seconds, through a NAT and back


def united(listings: Sequence[L], sites: Sites) -> list[L]:
    """Return the listings with one node for each machine, or raise ValueError if that is unsure."""
    aliases, known, spellings = _aliases(listings, sites), dict[str, str](), []
    for listing, hostnames in zip(listings, _hostnames(listings, sites, aliases), strict=True):
        renamed = aliases | hostnames if listing.hosts else {}
        own = [renamed.get(node, node) for node in listing.names]
        spellings.append(
            [node if node in known.values() else known.get(folded(node), node) for node in own]
        )
        known = {folded(node): node for node in spellings[-1]} | known
    names = in_order(dict.fromkeys(node for own in spellings for node in own))
    found = [_renumbered(it, own, names) for it, own in zip(listings, spellings, strict=True)]
    _refuse_ambiguous_hosts(found, sites)
    return found


def _renumbered(listing: L, own: list[str], names: list[str]) -> L:
    number = {name: node for node, name in enumerate(names)}
    numbers, new = [number[name] for name in own], dict(zip(listing.names, own, strict=True))
    sites = {numbers[node]: site for node, site in listing.sites.items()}
    if hosts := listing.hosts:
        local = {new[name]: it for name, it in hosts.local.items() if name in new}
        hosts = Hosts(local, frozenset(new[name] for name in hosts.remote & new.keys()))
    pairs = np.array(numbers)[listing.pairs]
    listing = replace(listing, names=names, pairs=pairs, sites=sites, hosts=hosts)
    return listing.rows(pairs[:, 0] != pairs[:, 1])


def _aliases(listings: Sequence[Listing], sites: Sites) -> dict[str, str]:
    """Return the node that a tool means by an address, or by a name with its domain."""
    names = {name for listing in listings for name in listing.names} | {*sites}
    hosts = [(name, name.partition(".")[0]) for name in names]
    short = _unique({(host, name) for name, host in hosts if host != name and not host.isdecimal()})
    aliases = {name: host for host, name in short.items() if host in names}
    measured = [(it.names[node], site) for it in listings for node, site in it.sites.items()]
    for described in (measured, sites.items()):
        owners = _unique(
            {
                (host, aliases.get(name, name))
                for name, site in described
                if (host := _without_port(str(site.get("address") or name))) != name
            }
        )
        # Whoever owns an address also owns the name that a tool resolved to it.
        resolved = {(aliases[host], it) for host, it in owners.items() if host in aliases}
        owners = {name: it for name, it in _unique(resolved).items() if name not in sites} | owners
        aliases = {
            alias: owners.get(name, owners.get(alias, name)) for alias, name in aliases.items()
        } | owners
    return aliases


def _hostnames(
    listings: Sequence[Listing], sites: Sites, aliases: Mapping[str, str]
) -> list[dict[str, str]]:
    """Return, for each listing, the local addresses that should be replaced by a host name.

    That is done if other listings use the host name, or if two machines have the same address.
    A host name with several addresses is not used: it may be an image's default, as ``ubuntu`` is.
    """
    claims = [{it for it in (x.hosts.local.items() if x.hosts else ()) if it[1]} for x in listings]
    every = {claim for own in claims for claim in own}
    sole, unshared = _unique({(host, at) for at, host in every}), _unique(every)
    names = {name for listing in listings for name in listing.names} | {*sites}

    def node(address: str, host: str) -> str | None:
        called = {aliases.get(name, name) for name in names if _same_host(name, host)}
        if address not in unshared:
            return called.pop() if len(called) == 1 else host
        free = host in sole and address not in aliases and address not in sites
        return called.pop() if free and len(called) == 1 else None

    return [{at: name for at, host in own if (name := node(at, host))} for own in claims]


def _same_host(one: str, other: str) -> bool:
    shorter, longer = sorted(map(folded, (one, other)), key=len)
    return shorter in (longer, longer.partition(".")[0])


def _refuse_ambiguous_hosts(listings: Sequence[Listing], sites: Sites) -> None:
    """Raise ValueError if a host seen only as a source may be one seen only as a target."""
    local = {name for it in listings if it.hosts for name in it.hosts.local}
    remote = {name for it in listings if it.hosts for name in it.hosts.remote}
    if min(len(local), len(remote)) < 2:
        return
    names, apart = listings[0].names, {pair for it in listings for pair in _distinct_pairs(it)}
    ambiguous = [
        (one, other)
        for one, other in product(sorted(local - remote), sorted(remote - local))
        if frozenset((one, other)) not in apart
        and not {one, other} <= sites.keys()
        # A host on both sides shows that the machines call each other as they call themselves.
        and not (local & remote and _kind(one) == _kind(other))
    ]
    if ambiguous:
        own, dialled = (sorted({*side}, key=names.index) for side in zip(*ambiguous, strict=True))
        raise ValueError(
            f"The machines that measured ({_some(own)}) may be those that were measured "
            f"({_some(dialled)}) under other names, as a private and a public address are behind "
            "NAT. Call each machine the same throughout, or give plan a table of sites "
            f"(--site-table, or sites= of read_links) with a row for each: a name such as {own[0]} "
            "under 'name', and where the others reach it under 'address'."
        )


def _distinct_pairs(listing: Listing) -> set[frozenset[str]]:
    """Return the pairs that are two machines: those in a table, or not very near each other."""
    near = np.zeros(len(listing.pairs), bool)
    for column in listing.columns.values() if listing.hosts else ():
        if column.role == "latency" and (unit := column.unit("time")):
            near |= column.scaled(unit.size) < _LONGEST_TRIP_TO_ITSELF
    return {frozenset(listing.names[node] for node in pair) for pair in listing.pairs[~near]}


def _kind(name: str) -> tuple[int, bool] | None:
    """Return the version of an address and whether it is private, or None for a name."""
    try:
        address = ip_address(name)
    except ValueError:
        return None
    return address.version, any(address in block for block in _PRIVATE)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + ", ..." * (len(names) > 4)


def _unique(pairs: set[tuple[str, str]]) -> dict[str, str]:
    counts = Counter(key for key, _ in pairs)
    return {key: value for key, value in pairs if counts[key] == 1}


def _without_port(address: str) -> str:
    ported = address.count(":") == 1 or "]:" in address
    return (address.rpartition(":")[0] if ported else address).strip("[]")
