"""The physical links between nodes, before any weights are chosen."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.core.limits import require_memory
from eigengossip.gossip.listings.listing import Listing
from eigengossip.spectral.spectrum import ClosedForm, listed

_BYTES_PER_LINK = 200  # the peak, while a mixing matrix is assembled


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A simple undirected graph on the nodes ``0 .. n - 1``.

    Its links are listed only when asked for, so a ring of 10^8 nodes costs nothing to describe.

    Attributes
    ----------
    n, link_count, max_degree
        The numbers of nodes, of links, and of links at the busiest node.
    connected
        Whether links join every node to every other.
    list_links
        Computes `links`.
    spectrum
        The Laplacian's spectrum, if it has a closed form.
    level
        Whether every link touches a node of the largest degree. Metropolis weights are then equal.
    names
        What the user calls each node, or None if that is its number.
    costs
        Numbers that came with the links, such as latencies, by name and in the order of `links`.
        NaN marks a missing one. They are never used as mixing weights.
    blank
        A pair that a table of costs left empty, if it left any. Such pairs are not linked.
    listing
        The rows of the file that it came from, if any, with their directions and units.
    """

    n: int
    link_count: int
    max_degree: int
    connected: bool
    list_links: Callable[[], Indices]
    spectrum: ClosedForm | None = None
    level: bool = False
    names: tuple[str, ...] | None = None
    costs: Mapping[str, Array] = field(default_factory=dict)
    blank: tuple[int, int] | None = None
    listing: Listing | None = None

    @classmethod
    def from_links(
        cls,
        n: int,
        pairs: ArrayLike,
        names: Sequence[str] | None = None,
        costs: Mapping[str, Array] | None = None,
    ) -> "Network":
        """Build a network, ignoring direction, repeats and self-loops.

        A link that is listed more than once gets the mean of its costs, unless one is negative.
        """
        ends = np.asarray(pairs, np.int64).reshape(-1, 2)
        real = ends[:, 0] != ends[:, 1]
        keys, link_of = np.unique(_keys(n, ends[real]), return_inverse=True)
        links = np.column_stack(np.divmod(keys, n))
        complete = 2 * len(links) == n * (n - 1)
        return cls(
            n=n,
            link_count=len(links),
            max_degree=int(np.bincount(links.ravel(), minlength=1).max()),
            connected=not components(n, links).any(),
            list_links=partial(np.asarray, links),
            spectrum=partial(listed, {n: n - 1}) if complete else None,
            level=complete,
            names=None if names is None or _are_numbers(names) else tuple(names),
            costs={
                name: _means(link_of, np.asarray(values, float)[real], len(links))
                for name, values in (costs or {}).items()
            },
        )

    @cached_property
    def links(self) -> Indices:
        """The pairs ``i < j``, sorted, as an array of shape ``(link_count, 2)``."""
        require_memory(
            _BYTES_PER_LINK * (self.link_count + self.n),
            f"Listing {self.link_count:,} links between {self.n:,} nodes",
            "use a smaller topology",
        )
        keys = np.sort(_keys(self.n, self.list_links().astype(np.int64)))
        return np.column_stack(np.divmod(keys, self.n))

    @property
    def complete(self) -> bool:
        """Whether every pair of nodes is linked."""
        return 2 * self.link_count == self.n * (self.n - 1)

    def name_of(self, node: int) -> str:
        """Return what the user calls a node."""
        return str(node) if self.names is None else self.names[node]

    def degrees(self) -> Indices:
        """Return the number of links at each node."""
        return np.bincount(self.links.ravel(), minlength=self.n)

    def restricted(self, keep: Array) -> "Network":
        """Return the network between the nodes of a mask. They keep their names."""
        inside = keep[self.links].all(axis=1)
        network = Network.from_links(
            int(keep.sum()),
            (np.cumsum(keep) - 1)[self.links[inside]],
            [self.name_of(node) for node in np.flatnonzero(keep).tolist()],
            {name: values[inside] for name, values in self.costs.items()},
        )
        return replace(network, listing=self.listing and self.listing.restricted(keep))

    def __repr__(self) -> str:
        return f"Network({self.n} nodes, {self.link_count} links)"


def symmetric_matrix(links: Indices, weights: Array, diagonal: Array) -> Sparse:
    """Return the matrix with a weight on both sides of each link, without its zeros."""
    n = len(diagonal)
    nodes = np.arange(n)
    values = np.concatenate([weights, weights, diagonal])
    rows = np.concatenate([links[:, 0], links[:, 1], nodes])
    columns = np.concatenate([links[:, 1], links[:, 0], nodes])
    # Random gossip comes here every round, and SciPy's own conversion takes several times longer.
    order = np.argsort(rows * n + columns, kind="stable")
    order = order[values[order] != 0]
    starts = np.searchsorted(rows[order], np.arange(n + 1))
    return sparse.csr_array((values[order], columns[order], starts), shape=(n, n))


def strengths(n: int, links: Indices, weights: Array) -> Array:
    """Return the sum of the weights of each node's links."""
    return np.bincount(links.ravel(), np.repeat(weights, 2), n).astype(float)


def laplacian(n: int, links: Indices, weights: Array) -> Sparse:
    """Return ``sum_e w_e (e_i - e_j)(e_i - e_j)'``."""
    return symmetric_matrix(links, -weights, strengths(n, links, weights))


def components(n: int, links: Indices) -> Indices:
    """Return a label for each node, from 0, that is equal within a connected component."""
    graph = sparse.csr_array((np.ones(len(links), bool), tuple(links.T)), shape=(n, n))
    return connected_components(graph, directed=False)[1]


def _keys(n: int, pairs: Indices) -> Indices:
    return np.minimum(*pairs.T) * n + np.maximum(*pairs.T)


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name == str(node) for node, name in enumerate(names))


def _means(group: Indices, values: Array, groups: int) -> Array:
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        means = np.bincount(group[known], values[known], groups) / np.bincount(
            group[known], minlength=groups
        )
    means[group[values < 0]] = values[values < 0]  # A mean could hide the mistake.
    return means
