"""Gossip among the nodes that are present, by the same rules in the simulator and on real sites.

The weight of a missing link returns to the diagonal. If the links that are left would split the
nodes, those beside the gap are linked by bridges. So a symmetric W stays doubly stochastic.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import components, strengths

#: Two nodes, the lower one first.
Pair: TypeAlias = tuple[int, int]


def pair(a: int, b: int) -> Pair:
    """Return two nodes in order."""
    return (a, b) if a < b else (b, a)


def as_links(pairs: Iterable[Pair]) -> Indices:
    """Return pairs in order, in the shape ``(count, 2)``."""
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def weighted_pairs(gossip: Gossip) -> frozenset[Pair]:
    """Return the pairs of nodes that exchange, sooner or later."""
    if (period := gossip.schedule.period) is None:
        return frozenset(map(tuple, gossip.network.links.tolist()))
    links = [links_of(gossip.schedule.mixing(turn, gossip.seed))[0] for turn in range(period)]
    return frozenset(map(tuple, np.concatenate(links).tolist()))


def across_gaps(links: Indices, present: Array) -> set[Pair]:
    """Return pairs that link the lowest node beside each gap to all others that are beside it.

    >>> across_gaps(as_links([(0, 1), (1, 2), (2, 3)]), np.array([True, False, False, True]))
    {(0, 3)}
    """
    ends = present[links].sum(axis=1)
    gaps = components(len(present), links[ends == 0])
    beside: dict[int, set[int]] = {}
    for a, b in links[ends == 1].tolist():
        inside, outside = (a, b) if present[a] else (b, a)
        beside.setdefault(gaps[outside], set()).add(inside)
    return {(min(nodes), node) for nodes in beside.values() for node in nodes - {min(nodes)}}


def bridges(n: int, kept: Indices, candidates: Iterable[Pair]) -> list[Pair]:
    """Return those of some candidates, in order, that join two parts of the links that are kept.

    >>> bridges(4, as_links([(0, 1)]), [(0, 2), (1, 2), (2, 3)])
    [(0, 2), (2, 3)]
    """
    from scipy.cluster.hierarchy import DisjointSet

    parts = components(n, kept).tolist()
    joined = DisjointSet(set(parts))
    return [(a, b) for a, b in sorted(candidates) if joined.merge(parts[a], parts[b])]


def among(mixing: Mixing, present: Array) -> Mixing:
    """Return a symmetric W without the links of absent nodes. A low rank is kept."""
    mask, rows = sparse.diags_array(present.astype(float)), present[:, None]
    kept = Mixing(mask @ mixing.direct @ mask, rows * mixing.left, rows * mixing.right)
    rest = sparse.diags_array(1 - kept @ np.ones(mixing.n))
    return replace(kept, direct=(kept.direct + rest).tocsr())


def restricted(mixing: Mixing, kept: Collection[Pair]) -> Mixing:
    """Return a symmetric W on some of its links."""
    links, weights = links_of(mixing)
    used = np.array([link in kept for link in map(tuple, links.tolist())], bool)
    return Mixing.from_links(mixing.n, links[used], weights[used])


def bridged(mixing: Mixing, added: Collection[Pair]) -> Mixing:
    """Return a symmetric W with some bridges.

    A node shares its own weight evenly between itself and its bridges, and a bridge gets the
    smaller of the shares at its two ends.
    """
    if not added:
        return mixing
    (links, weights), more = links_of(mixing), as_links(added)
    own = np.maximum(1 - strengths(mixing.n, links, weights), 0)
    shares = own / (1 + np.bincount(more.ravel(), minlength=mixing.n))
    return Mixing.from_links(
        mixing.n, np.vstack([links, more]), np.append(weights, shares[more].min(axis=1))
    )


def require_symmetric(gossip: Gossip) -> None:
    """Refuse gossip that could not be repaired."""
    if not gossip.symmetric:
        twin = f"base:{gossip.n}" if gossip.period != 1 else f"equistatic:{gossip.n}"
        raise ValueError(
            f"Nodes that come, go or lag keep the mean only under symmetric gossip, and "
            f"{gossip.name} is directed; use two-way links, such as those of {twin}."
        )


def links_of(mixing: Mixing) -> tuple[Indices, Array]:
    """Return the links of a symmetric W, and their weights."""
    receivers, senders, weights = mixing.entries()
    upper = receivers < senders
    return np.column_stack([receivers[upper], senders[upper]]), weights[upper]
