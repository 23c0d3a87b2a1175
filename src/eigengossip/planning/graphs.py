"""The gossip that a plan tries: the usual families, and graphs that are cut to fit the links."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from eigengossip import design
from eigengossip.core.arrays import Array, Indices
from eigengossip.design.networks import adopted, plain, spanning_tree
from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network, laplacian
from eigengossip.gossip.topologies.graphs import complete
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.timing.rounds import Machines
from eigengossip.timing.tcp import Messages

ALL_REDUCE, METROPOLIS, RING, TREE = "all-reduce", "Metropolis", "ring", "spanning tree"
_DESIGNS, _APART = 5, 1.2  # the most, and the least ratio of their prices
_EXPENSIVE = 0.9  # of the highest price of a link, from which another may be dropped in its place
_BATCH = 0.02  # the share of the links that are dropped before their prices are found anew
_RING_SECONDS, _RING_CHOICES = 5.0, 8  # to search for, and the links of a site that are tried first


class Graph(NamedTuple):
    """Gossip, the kind of its weights, and the analysis of one exchange on it.

    The weights are ``metropolis``, ``equal``, ``optimal``, or a family's ``standard`` ones.
    """

    gossip: Gossip
    weights: str
    analysis: Analysis

    @classmethod
    def of(cls, gossip: Gossip, weights: str) -> "Graph":
        """Analyse some gossip."""
        return cls(gossip, weights, analyze(gossip))


@dataclass(frozen=True)
class Graphs:
    """Gossip for messages of so many bytes, priced in dollars or else in seconds."""

    machines: Machines
    size: float
    dollars: bool
    routed: bool

    @cached_property
    def all_reduce(self) -> Graph:
        """The complete graph of an all-reduce."""
        links = self.machines.links
        network = replace(complete(links.n), names=links.network.names)
        return Graph.of(plain(ALL_REDUCE, network), "equal")

    @cached_property
    def gossip(self) -> list[Graph]:
        """All the other graphs to try."""
        return list(self._gossip())

    @cached_property
    def reachable(self) -> Network:
        """All pairs that have a route."""
        links = self.machines.links
        pairs = np.argwhere(np.triu(links.reachable, 1))
        return Network.from_links(links.n, pairs, links.network.names)

    @cached_property
    def allowed(self) -> Network:
        """The pairs that may gossip."""
        return self.reachable if self.routed else self.machines.links.network

    @cached_property
    def ring_order(self) -> Indices:
        """The sites along the cheapest ring, for DDP. If none is found, they are as listed."""
        ring = self._ring_of_routes
        return np.arange(self.reachable.n) if ring is None else _along(ring)

    @cached_property
    def _ring_of_routes(self) -> Indices | None:
        return self._ring(self.reachable)

    def _gossip(self) -> Iterator[Graph]:
        allowed, physical, n = self.allowed, self.machines.links.network, self.allowed.n
        yield Graph.of(plain(METROPOLIS, physical), "metropolis")
        if allowed.link_count > physical.link_count:
            yield Graph.of(plain("all pairs", allowed), "metropolis")
        tree = spanning_tree(allowed, self._alone(allowed))
        yield Graph.of(plain(TREE, allowed, tree), "metropolis")
        all_routes = allowed.link_count == self.reachable.link_count
        if (ring := self._ring_of_routes if all_routes else self._ring(allowed)) is not None:
            yield Graph.of(both_ways := plain(RING, allowed, ring), "metropolis")
            yield Graph.of(_one_way(both_ways), "equal")
        for name, spec in {"one-peer exponential": "one-peer-exp", "Base-2": "base"}.items():
            if n > 2 and (gossip := adopted(topology(f"{spec}:{n}"), allowed)):
                yield Graph.of(replace(gossip, name=name), "standard")
        for links in self._designs():
            found = design.weights(plain("", allowed, links), tolerance=1e-3)
            if found.status == "interrupted":
                raise KeyboardInterrupt
            yield Graph.of(replace(found.gossip, name=f"design of {len(links)} links"), "optimal")

    def _ring(self, network: Network) -> Indices | None:
        """Return the cheapest ring of each site's few cheapest links, or else of all links."""
        from eigengossip.design.graphs.spanning import cheapest

        n, links, prices = network.n, network.links, self._alone(network)
        if n > 2 and network.complete and np.ptp(prices) == 0:  # Any ring will do.
            return topology(f"ring:{n}").network.links
        if network.degrees().min() < 2:
            return None
        table = np.full((n, n), np.inf)
        table[tuple(_both_ways(links).T)] = np.tile(prices, 2)
        cheap = prices <= np.sort(table)[:, :_RING_CHOICES].max(axis=1)[links].max(axis=1)
        ring, certain = cheapest(n, links[cheap], prices[cheap], (2, 2), _RING_SECONDS)
        if ring is None and certain and not cheap.all():
            ring = cheapest(n, links, prices, (2, 2), _RING_SECONDS)[0]
        return ring

    def _alone(self, network: Network) -> Array:
        """Return the price of each link if it were the only one, relative to the highest."""
        links, ways = self.machines.links, _both_ways(network.links)
        paths = links.paths[ways @ [links.n, 1]]
        narrowest = np.minimum.reduceat(links.capacities[paths.indices], paths.indptr[:-1])
        rates = np.minimum(narrowest, links.rates[ways].min(axis=1))
        prices = self._priced(ways, links.latencies[tuple(ways.T)] + 8 * self.size / rates)[0]
        return prices / (prices.max() or 1)

    def _together(self, pairs: Indices) -> tuple[Array, float]:
        """Return the price of each link while all are in use, and that of the whole exchange."""
        ways, machines = _both_ways(pairs), self.machines
        messages = Messages.of(machines.links, ways[:, 1], ways[:, 0], machines.transport)
        return self._priced(ways, messages.latencies + messages.durations(self.size))

    def _priced(self, ways: Indices, seconds: Array) -> tuple[Array, float]:
        links, waits = self.machines.links, seconds.reshape(2, -1).max(axis=0)
        if not self.dollars:
            return waits, waits.max()
        egress = links.prices[tuple(ways.T)].reshape(2, -1).sum(axis=0) * self.size / 1e9
        waits = waits * links.hourly / 3600
        return egress + waits, egress.sum() + waits.max()

    def _designs(self) -> list[Indices]:
        """Return the densest graph that was met at each of a few prices, from the lowest up."""
        front: list[tuple[float, Indices]] = []
        for price, links in self._thinned():
            if not front or price < 0.98 * front[-1][0]:
                front.append((price, links))
        low, high, chosen = front[-1][0], front[0][0], list[tuple[float, Indices]]()
        apart = max(_APART, (high / (low or high or 1)) ** (1 / _DESIGNS))
        for price, links in reversed(front):
            wanted = not chosen or price >= apart * chosen[-1][0] or links is front[0][1]
            if wanted and 2 * len(links) < self.allowed.n * (self.allowed.n - 1):
                chosen.append((price, links))
        return [links for _, links in chosen]

    def _thinned(self) -> Iterator[tuple[float, Indices]]:
        """Drop links down to a tree: of the most expensive, the one that mixing misses least.

        That is the one whose loss adds least to the trace of the Laplacian's inverse.
        """
        n, links = self.allowed.n, self.allowed.links
        inverse = np.linalg.inv(laplacian(n, links, np.ones(len(links))).toarray() + 1 / n)
        while True:
            prices, total = self._together(links)
            yield total, links
            if len(links) < n:
                return
            links = _dropped(inverse, links, prices, max(1, int(_BATCH * (len(links) - n))))


def _dropped(inverse: Array, links: Indices, prices: Array, count: int) -> Indices:
    """Return the links without so many, and update the Laplacian's inverse (Sherman-Morrison)."""
    (a, b), square = links.T.copy(), inverse @ inverse
    kept = np.ones(len(links), bool)
    for _ in range(count):
        slack = 1 - _across(inverse, a, b)  # which is 0 for a bridge
        spare_prices = np.where(kept & (slack > 1e-7), prices, -1)
        expensive = np.flatnonzero(spare_prices >= _EXPENSIVE * spare_prices.max())
        k = expensive[np.argmin(_across(square, a[expensive], b[expensive]) / slack[expensive])]
        flow = (inverse[a[k]] - inverse[b[k]]) / np.sqrt(slack[k])
        half = np.outer(inverse @ flow + flow @ flow / 2 * flow, flow)
        square += half + half.T
        inverse += np.outer(flow, flow)
        kept[k] = False
    return links[kept]


def _across(matrix: Array, a: Indices, b: Indices) -> Array:
    diagonal = matrix.diagonal().copy()
    return diagonal[a] + diagonal[b] - 2 * matrix.take(len(matrix) * a + b)


def _both_ways(pairs: Indices) -> Indices:
    return np.vstack([pairs, pairs[:, ::-1]])


def _along(ring: Indices) -> Indices:
    import networkx as nx

    return np.array([tail for tail, _ in nx.find_cycle(nx.Graph(ring.tolist()), 0)])


def _one_way(ring: Gossip) -> Gossip:
    """Send round a ring in one direction, where latencies add up as a mean, not as a maximum."""
    order, matrix = _along(ring.network.links), np.eye(ring.n) / 2
    matrix[np.roll(order, -1), order] = 0.5
    return Gossip("one-way ring", replace(topology(matrix).schedule, network=ring.network))
