"""Several sources of links, joined by the names of their nodes."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from eigengossip.core.limits import whole
from eigengossip.design.networks import network_of
from eigengossip.gossip.building.build import unjoined
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.site_table import all_pairs
from eigengossip.gossip.listings.columns import Column
from eigengossip.gossip.listings.hosts import Sites, united
from eigengossip.gossip.listings.listing import Listing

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
    gossip = unjoined(given)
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


def joined(sources: list[Source], sites: Sites) -> list[Source]:
    """Return the sources with one numbering of the nodes.

    Nodes that have only numbers take the names of the sites, in order, if there are as many.
    """
    first = sources[0].listing
    numbered = list(first.names) == list(map(str, range(len(sites))))
    if len(sources) == 1 and numbered and not {*sites} & {*first.names}:
        return [sources[0]._replace(listing=replace(first, names=list(sites)))]
    if len(sources) == 1 and not first.hosts:
        return sources
    for name, listing, _ in sources:
        if repeated := [node for node, count in Counter(listing.names).items() if count > 1]:
            raise ValueError(f"{name} has several nodes called {repeated[0]}; rename them.")
    listings = united([source.listing for source in sources], sites)
    whole("The number of nodes", len(listings[0].names), 2, MAX_NODES)
    return [source._replace(listing=it) for source, it in zip(sources, listings, strict=True)]
