"""Several sources of links, joined by the names of their nodes."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from eigengossip.core.limits import whole
from eigengossip.design.networks import network_of
from eigengossip.gossip.build import topology
from eigengossip.gossip.columns import Column
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.site_table import all_pairs
from eigengossip.gossip.listing import Listing
from eigengossip.gossip.raw import in_order
from eigengossip.io.tables import folded

MAX_NODES = 200


class Source(NamedTuple):
    """One file or other topology, with what was assumed in reading it."""

    name: str
    listing: Listing
    notes: tuple[str, ...] = ()


def sources_of(network: Any) -> list[Source]:
    """Read a topology, a number of nodes, a mapping of sites, or a list of files."""
    several = isinstance(network, list | tuple) and len(network) > 0
    several = several and all(isinstance(it, str | os.PathLike | Gossip) for it in network)
    return [_source(each) for each in (network if several else [network])]


def _source(given: Any) -> Source:
    if isinstance(given, int) or (isinstance(given, str) and given.strip().isdecimal()):
        n = whole("The number of nodes", int(given), 2, MAX_NODES)
        return Source(f"{n} nodes", all_pairs(list(map(str, range(n))), []))
    if isinstance(given, Mapping):
        n = whole("The number of sites", len(given), 2, MAX_NODES)
        return Source(f"{n} sites", all_pairs(list(map(str, given)), []))
    gossip = topology(given)
    network = gossip.network
    if not 2 <= network.n <= MAX_NODES:
        network_of(gossip, "A plan", MAX_NODES)  # which says so
    listing = network.listing or Listing(
        [network.name_of(node) for node in range(network.n)],
        network.links,
        {name: Column(name, values) for name, values in network.costs.items()},
    )
    notes = [
        note
        for note in gossip.notes
        if "as link costs" not in note and "one-way" not in note.lower()
    ]
    listing = listing.rows(listing.pairs[:, 0] != listing.pairs[:, 1])
    return Source(gossip.name, listing, tuple(f"{gossip.name}: {note}" for note in notes))


def joined(sources: list[Source], sites: Mapping[str, Mapping[str, Any]]) -> list[Source]:
    """Return the sources with one numbering of the nodes.

    Nodes that have only numbers take the names of the sites, in order, if there are as many.
    """
    first = sources[0].listing
    numbered = list(first.names) == list(map(str, range(len(sites))))
    if len(sources) == 1 and numbered and not {*sites} & {*first.names}:
        return [sources[0]._replace(listing=replace(first, names=list(sites)))]
    if len(sources) == 1 and not first.hosts:
        return sources
    aliases, known, spelt = _aliases(sources, sites), dict[str, str](), []
    for name, listing, _ in sources:
        if repeated := [node for node, count in Counter(listing.names).items() if count > 1]:
            raise ValueError(f"{name} has several nodes called {repeated[0]}; rename them.")
        own = [aliases.get(node, node) if listing.hosts else node for node in listing.names]
        spelt.append(
            [node if node in known.values() else known.get(folded(node), node) for node in own]
        )
        known = {folded(node): node for node in spelt[-1]} | known
    names = in_order(dict.fromkeys(node for own in spelt for node in own))
    whole("The number of nodes", len(names), 2, MAX_NODES)
    return [
        source._replace(listing=_renumbered(source.listing, names, list(map(names.index, own))))
        for source, own in zip(sources, spelt, strict=True)
    ]


def _renumbered(listing: Listing, names: list[str], numbers: list[int]) -> Listing:
    sites = {numbers[node]: site for node, site in listing.sites.items()}
    listing = replace(listing, names=names, pairs=np.array(numbers)[listing.pairs], sites=sites)
    return listing.rows(listing.pairs[:, 0] != listing.pairs[:, 1])


def _aliases(sources: list[Source], sites: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return the node that a tool means by an address, or by a name with its domain."""
    listings = [source.listing for source in sources]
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
        aliases = {
            alias: owners.get(name, owners.get(alias, name)) for alias, name in aliases.items()
        } | owners
    return aliases


def _unique(pairs: set[tuple[str, str]]) -> dict[str, str]:
    counts = Counter(key for key, _ in pairs)
    return {key: value for key, value in pairs if counts[key] == 1}


def _without_port(address: str) -> str:
    ported = address.count(":") == 1 or "]:" in address
    return (address.rpartition(":")[0] if ported else address).strip("[]")
