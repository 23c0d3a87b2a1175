"""A network in seconds and bits, and which way its messages go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.core.striping import RELAYS
from eigengossip.design.networks import link_name
from eigengossip.gossip.network import Network
from eigengossip.io.tables import folded
from eigengossip.timing.sites import Site


class Route(NamedTuple):
    """The way from one node to another: one-way seconds, and bits a second."""

    latency: float
    bandwidth: float


@dataclass(frozen=True, eq=False, repr=False)
class Links:
    """A network in physical units. Read one with `read_links`.

    Link k has two ways: ``2k`` from its lower to its higher node, and ``2k + 1`` back.

    Attributes
    ----------
    network
        The physical links. A message between other pairs takes the path of least latency.
    way_delays, capacities
        Of each way: one-way seconds, and bits a second, which are infinite if unknown.
    overhead
        The seconds that every path takes beside the delays of its links.
    rates
        The bits a second that each node can send, and also receive.
    notes
        The units that were assumed, in sentences for the user.
    sites
        A `Site` for each node.
    reachable
        Of shape ``(n, n)``, and False for the pairs with no route. Their `latencies` and `paths`
        are those of the best detour through other sites.
    prices
        Dollars a GB from row to column, or 0 if unknown.
    """

    name: str
    network: Network
    way_delays: Array
    capacities: Array
    overhead: float
    rates: Array
    notes: tuple[str, ...]
    sites: tuple[Site, ...]
    reachable: Array
    prices: Array

    @property
    def n(self) -> int:
        """The number of nodes."""
        return self.network.n

    @property
    def names(self) -> tuple[str, ...]:
        """What the user calls each node."""
        return tuple(map(self.network.name_of, range(self.n)))

    @property
    def hourly(self) -> float:
        """The dollars an hour of all sites together."""
        return sum(site.hourly for site in self.sites)

    @property
    def delays(self) -> Array:
        """The one-way seconds of each link: the mean of its two ways."""
        return self.way_delays.reshape(-1, 2).mean(axis=1)

    @property
    def bandwidths(self) -> Array:
        """The bits a second of each link: those of its narrower way."""
        return self.capacities.reshape(-1, 2).min(axis=1)

    @property
    def latencies(self) -> Array:
        """The one-way seconds from row to column, in the shape ``(n, n)``."""
        return self._routes[0]

    @property
    def paths(self) -> Sparse:
        """Row ``n i + j`` marks the links from i to j, with a column for each way of a link."""
        return self._routes[1]

    def hops(self, senders: Indices, receivers: Indices) -> tuple[Indices, Indices]:
        """Return the ends of some messages, where one that needs a relay counts as two.

        Sites that only dial out take the quickest of the first few that listen.
        """
        hidden = np.array([site.dials_out for site in self.sites])
        if not (relayed := hidden[senders] & hidden[receivers]).any():
            return senders, receivers
        able = np.flatnonzero(~hidden)[:RELAYS]
        ways = (
            self.latencies[senders[relayed]][:, able] + self.latencies[able].T[receivers[relayed]]
        )
        relays, first = able[ways.argmin(axis=1)], receivers.copy()
        first[relayed] = relays
        return np.append(senders, relays), np.append(first, receivers[relayed])

    def between(self, source: str | int, target: str | int) -> Route:
        """Return the latency and the bandwidth from one node to another, given their names.

        The bandwidth is that of the narrowest link on the way or, if no link there has one, of the
        narrower of the two uplinks.
        """
        i, j = node_called(source, self.names), node_called(target, self.names)
        if not self.reachable[i, j]:
            raise ValueError(
                f"There is no route between {source} and {target}; go through another site."
            )
        narrowest = self.capacities[self.paths[[self.n * i + j]].indices].min(initial=np.inf)
        bandwidth = narrowest if np.isfinite(narrowest) else self.rates[[i, j]].min()
        return Route(float(self.latencies[i, j]), float(bandwidth))

    def without(self, name: str | int) -> "Links":
        """Return the links that are left when a site is gone."""
        keep = np.arange(self.n) != node_called(name, self.names)
        rest = replace(
            self,
            rates=self.rates[keep],
            sites=tuple(compress(self.sites, keep)),
            reachable=self.reachable[np.ix_(keep, keep)],
            prices=self.prices[np.ix_(keep, keep)],
        )
        kept = keep[self.network.links].all(axis=1)
        return rest._on(self.network.restricted(keep), kept, str(name))

    def without_link(self, a: str | int, b: str | int) -> "Links":
        """Return the links with no route between two sites."""
        pair = sorted(node_called(name, self.names) for name in (a, b))
        if pair[0] == pair[1]:
            raise ValueError(f"{a} and {b} are the same site; name two.")
        reachable = self.reachable.copy()
        reachable[pair, pair[::-1]] = False
        kept = (self.network.links != pair).any(axis=1)
        network = Network.from_links(self.n, self.network.links[kept], self.network.names)
        return replace(self, reachable=reachable)._on(network, kept, link_name(network, pair))

    def _on(self, network: Network, kept: Array, lost: str) -> "Links":
        if network.n < 2 or not network.connected:
            raise ValueError(f"Without {lost}, {self.name} is disconnected; it needs another link.")
        ways = np.repeat(kept, 2)
        delays, capacities = self.way_delays[ways], self.capacities[ways]
        return replace(self, network=network, way_delays=delays, capacities=capacities)

    @cached_property
    def _routes(self) -> tuple[Array, Sparse]:
        n, (tails, heads) = self.n, ways_of(self.network)
        table = sparse.csr_array((self.way_delays + 1e-15, (tails, heads)), (n, n))
        before = dijkstra(table, return_predecessors=True)[1].astype(np.int64)
        # A pair with a link of its own uses it, even if a detour would be quicker.
        last, ways = before.copy(), np.zeros((n, n), np.int64)
        last[tails, heads], ways[tails, heads] = tails, np.arange(len(tails))
        source, at = np.nonzero(~np.eye(n, dtype=bool))
        pair, choices, rows, columns = n * source + at, last, [], []
        while len(pair):
            tail, choices = choices[source, at], before
            rows.append(pair)
            columns.append(ways[tail, at])
            source, at, pair = (values[tail != source] for values in (source, tail, pair))
        places = np.concatenate(rows), np.concatenate(columns)
        paths = sparse.csr_array((np.ones(len(places[0])), places), (n * n, len(tails)))
        lengths = (paths @ self.way_delays).reshape(n, n)
        return lengths + self.overhead * (1 - np.eye(n)), paths

    def __repr__(self) -> str:
        return f"Links({self.name!r}: {self.n} nodes, {self.network.link_count} links)"


def ways_of(network: Network) -> tuple[Indices, Indices]:
    """Return where each way of each link starts, and where it ends."""
    return network.links.ravel(), network.links[:, ::-1].ravel()


def node_called(name: object, names: Sequence[str]) -> int:
    """Return the number of the node of this name, in any letter case if that leaves no doubt."""
    text = str(name).strip()
    found = [node for node, each in enumerate(names) if each == text]
    found = found or [node for node, each in enumerate(names) if folded(each) == folded(text)]
    if len(found) > 1:
        raise ValueError(f"Several nodes are called {text}; give each a name of its own.")
    if not found:
        near = get_close_matches(text, names, n=3) or [*names[:8], *["..."][: len(names) > 8]]
        raise ValueError(f"No node is called {text!r}; use a name such as {', '.join(near)}.")
    return found[0]
