"""Rules that turn a network into a symmetric, doubly stochastic matrix."""

import numpy as np

from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import Network, laplacian
from eigengossip.gossip.schedules.periodic import Cycle, Schedule, Uniform
from eigengossip.spectral.extremes import extreme_rates, range_of


def metropolis(network: Network, share: float = 1.0) -> Schedule:
    """Give a link ``1 / (1 + max(d_i, d_j))``, which each pair of nodes can work out alone."""
    if network.level:
        return Uniform(network, share / (1 + network.max_degree))
    weights = share / (1 + network.degrees()[network.links].max(axis=1))
    return Cycle(network, (Mixing.from_links(network.n, network.links, weights),))


def lazy(network: Network) -> Schedule:
    """Halve the Metropolis weights, so that no eigenvalue is negative."""
    return metropolis(network, share=0.5)


def max_degree(network: Network) -> Schedule:
    """Give every link ``1 / d_max``. On a regular bipartite graph this has the eigenvalue -1."""
    return Uniform(network, 1 / max(1, network.max_degree))


def best_constant(network: Network) -> Schedule:
    """Give every link the one weight with the largest gap. Self weights may be negative."""
    if not network.connected:
        raise ValueError(
            "Every constant weight leaves a disconnected network with a gap of 0, so none is best; "
            "use weights=metropolis, or keep the largest component."
        )
    if network.n == 1:
        return max_degree(network)
    if network.spectrum is not None:
        low, high = range_of(network.spectrum())
    else:
        low, high = extreme_rates(laplacian(network.n, network.links, np.ones(network.link_count)))
    return Uniform(network, 2 / (low + high))


RULES = {
    "metropolis": metropolis,
    "max-degree": max_degree,
    "best-constant": best_constant,
    "lazy": lazy,
}
