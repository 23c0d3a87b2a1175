"""What links cost, and how long a round takes."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import number
from eigengossip.design.networks import link_name, network_of, plain
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.listings.columns import USUAL, Column, best
from eigengossip.gossip.network import Network
from eigengossip.io.tables import folded

MAX_ROUTED_NODES = 2000


def cost_name(network: Network, cost: str | None) -> str:
    """Return the name of the cost that is meant, once every link is known to have a sound one."""
    if not network.costs:
        raise ValueError(
            "The links have no costs; give a table of latencies, or a network whose links have a "
            "number such as latency."
        )
    if cost is None:
        columns = [Column(name, values) for name, values in network.costs.items()]
        matches = (
            [name for name in network.costs if folded(name) in USUAL]
            or [column.name for column in best(columns, "latency", "distance")]
            or [column.name for column in columns if column.role != "bandwidth"]
        )
    else:
        matches = [name for name in network.costs if folded(name) == folded(cost)]
    if len(matches) != 1:
        raise ValueError(
            f"The links' numbers are called {', '.join(map(repr, network.costs))}; give as cost "
            "(--cost) one that grows with the time of a message."
        )
    if network.blank:
        raise ValueError(
            f"The table has no cost for {link_name(network, network.blank)}; fill it in, or "
            "write inf if they cannot talk."
        )
    values = network.costs[name := matches[0]]
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        value, link = values[bad][0], link_name(network, network.links[bad][0])
        found = "is missing or not a number" if np.isnan(value) else f"is {value:g}"
        raise ValueError(
            f"The {name} of {link} {found}; give a number of at least 0, or remove it."
        )
    return name


def round_time(gossip: Topology, *, cost: str | None = None, transfer: float = 0.0) -> float:
    """Return how long a round of static gossip takes, in the unit of its links' costs.

    A round ends when its slowest link does. That takes the link's cost, plus ``transfer`` for each
    message that the busier of its ends sends. Computation is not counted.

    Parameters
    ----------
    cost
        The name of the links' cost, if they have several.
    transfer
        The time in which a node sends one message: the model's size over its bandwidth.
    """
    gossip = topology(gossip)
    if gossip.period != 1 or not gossip.symmetric:
        raise ValueError(f"The time of a round is for static symmetric gossip, not {gossip.name}.")
    network = gossip.network
    costs = network.costs[cost_name(network, cost)]
    return gossip.steps.count * slowest(network.links, costs, number("transfer", transfer))


def slowest(links: Indices, costs: Array, transfer: float) -> float:
    """Return the time of one gossip step on these links."""
    return float((costs + transfer * np.bincount(links.ravel())[links].max(axis=1)).max())


def routed(network: Topology, *, cost: str | None = None) -> Gossip:
    """Link every pair of nodes, at the cost of the cheapest path between them.

    This describes a network that forwards messages, so that any node can talk to any other.

    Examples
    --------
    >>> import networkx as nx
    >>> path = nx.Graph([("a", "b", {"latency": 3}), ("b", "c", {"latency": 4})])
    >>> routed(path).network.costs
    {'latency': array([3., 7., 4.])}
    """
    gossip = topology(network)
    given = network_of(gossip, "Routing", MAX_ROUTED_NODES)
    name, n = cost_name(given, cost), given.n
    lengths = dijkstra(sparse.csr_array((given.costs[name], tuple(given.links.T)), (n, n)), False)
    pairs = np.triu_indices(n, 1)
    overlay = Network.from_links(n, np.column_stack(pairs), given.names, {name: lengths[pairs]})
    return plain(f"{gossip.name}, routed", overlay)
