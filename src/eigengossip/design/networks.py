"""The network that a design starts from, and gossip on a part of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import Network, components
from eigengossip.gossip.schedules.periodic import Cycle
from eigengossip.gossip.topologies import graphs
from eigengossip.gossip.topologies.weights import metropolis


def network_of(source: Topology, job: str, most: int) -> Network:
    """Return the physical links of a topology, as two-way links, if a design can use them."""
    gossip = topology(source)
    network = gossip.network
    if not 2 <= network.n <= most:
        raise ValueError(
            f"{job} takes 2 to {most:,} nodes, and {gossip.name} has {network.n:,}; "
            "use another network."
        )
    if not network.connected:
        parts = components(network.n, network.links)
        raise ValueError(
            f"{gossip.name} is disconnected, so no gossip on it can mix: no path leads from "
            f"{network.name_of(0)} to {network.name_of(int(np.argmax(parts != parts[0])))}; "
            "add a link, or keep its largest part (--largest-component)."
        )
    return network


def network_or_count(source: Topology | None, nodes: int | None, job: str, most: int) -> Network:
    """Return the links of a topology, or else all pairs of so many nodes."""
    if (source is None) == (nodes is None):
        raise ValueError(
            "Give a network of allowed links or a number of nodes (--nodes): one of the two."
        )
    if isinstance(source, int):
        raise ValueError(f"A number is not a network; write nodes={source}.")
    if source is None:
        return graphs.complete(whole("nodes", nodes, 2, most))
    return network_of(source, job, most)


def part_of(network: Network, links: Indices) -> Network:
    """Return the network of some of the links, with their names and costs."""
    if not network.costs:
        return Network.from_links(network.n, links, network.names)
    at = positions(network, links)
    costs = {name: values[at] for name, values in network.costs.items()}
    return Network.from_links(network.n, links, network.names, costs)


def positions(network: Network, pairs: Indices) -> Indices:
    """Return where each pair stands in the network's links, or -1."""
    keys, wanted = (np.sort(ends, axis=1) @ [network.n, 1] for ends in (network.links, pairs))
    at = np.searchsorted(keys, wanted)
    return np.where(np.append(keys, -1)[at] == wanted, at, -1)


def weighted(name: str, network: Network, links: Indices, weights: Array) -> Gossip:
    """Return static gossip on those of the links that have a weight."""
    if 2 * len(links) == network.n * (network.n - 1) and np.allclose(
        weights * network.n, 1, 1e-12, 0
    ):
        return plain(name, network, links)
    mixing = Mixing.from_links(network.n, links, weights)
    return Gossip(name, Cycle(part_of(network, links[weights != 0]), (mixing,)))


def plain(name: str, network: Network, links: Indices | None = None) -> Gossip:
    """Return Metropolis gossip on some of the links, or on all."""
    return Gossip(name, metropolis(network if links is None else part_of(network, links)))


def adopted(gossip: Gossip, network: Network) -> Gossip | None:
    """Return a family's gossip with the network's names and costs, if it has all the links."""
    if network.complete and not network.costs:
        own = replace(gossip.network, names=network.names)
    elif (positions(network, gossip.network.links) >= 0).all():
        own = part_of(network, gossip.network.links)
    else:
        return None
    return replace(gossip, schedule=replace(gossip.schedule, network=own))


def metropolis_weights(n: int, links: Indices) -> Array:
    """Return ``1 / (1 + max(d_i, d_j))`` for each link."""
    return 1 / (1 + np.bincount(links.ravel(), minlength=n)[links].max(axis=1))


def numbers_of(network: Network, nodes: Iterable[Any], strict: bool = True) -> Indices:
    """Return the number of each node, given its name or else its number, or -1 if it is unknown.

    Where all names are numbers, only names count. A shared name is an error if ``strict``.
    """
    names = Counter(network.names or ())
    numeric = bool(names) and all(name.isdigit() for name in names)
    known = {} if numeric else {str(node): node for node in range(network.n)}
    known |= {it: node if names[it] == 1 else -1 for node, it in enumerate(network.names or ())}
    listed = [str(node).strip() for node in nodes]
    if strict and (repeated := [name for name in listed if names[name] > 1]):
        raise ValueError(f"Several nodes are called {repeated[0]}; give each a name of its own.")
    return np.array([known.get(name, -1) for name in listed], np.int64)


def link_name(network: Network, link: Iterable[int]) -> str:
    """Return ``the link between A and B``."""
    return "the link between " + " and ".join(network.name_of(int(node)) for node in link)


def spanning_tree(network: Network, costs: Array) -> Indices:
    """Return the links of a minimum spanning tree."""
    ranks = np.argsort(np.argsort(costs, kind="stable")) + 1  # To SciPy, a cost of 0 is no link.
    ends = network.links.T.astype(np.int32)  # Before version 1.17, it takes no wider indices.
    tree = minimum_spanning_tree(sparse.csr_array((ranks, tuple(ends)), (network.n, network.n)))
    return np.column_stack(tree.nonzero()).astype(np.int64)
