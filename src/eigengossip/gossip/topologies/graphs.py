"""The standard undirected networks."""

import math
import random
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from eigengossip.core.arrays import Indices
from eigengossip.core.limits import number, require_memory, whole
from eigengossip.gossip.network import Network
from eigengossip.spectral import spectrum

_DRAWING_BYTES = 600  # for each node and each link, while a random graph is drawn


def circulant(n: int, offsets: Sequence[int]) -> Network:
    """Link ``i`` to ``i + u``, modulo ``n``, for each offset ``u``."""
    hops = np.array(sorted({min(u % n, -u % n) for u in offsets} - {0}), np.int64)
    degree = 2 * len(hops) - int(np.sum(2 * hops == n))
    return Network(
        n=n,
        link_count=n * degree // 2,
        max_degree=degree,
        connected=math.gcd(n, *hops.tolist()) == 1,
        list_links=partial(_circulant_links, n, hops),
        spectrum=partial(spectrum.symmetric_circulant, n, hops),
        level=True,
    )


def _circulant_links(n: int, hops: Indices) -> Indices:
    links = [np.empty((0, 2), np.int64)]
    for hop in hops.tolist():
        tails = np.arange(hop if 2 * hop == n else n)
        links.append(np.column_stack([tails, (tails + hop) % n]))
    return np.concatenate(links)


def ring(n: int) -> Network:
    """Link each node to the next, and the last to the first."""
    return circulant(n, [1])


def isolated(n: int) -> Network:
    """Link nothing."""
    return circulant(n, [])


def line(n: int) -> Network:
    """Link each node to the next."""
    links = partial(_tree_links, n, 1)
    return Network(n, n - 1, min(2, n - 1), True, links, partial(spectrum.path, n), level=True)


def tree(n: int) -> Network:
    """Fill a binary tree, level by level."""
    return Network(n, n - 1, 3 if n > 4 else min(2, n - 1), True, partial(_tree_links, n, 2))


def star(n: int) -> Network:
    """Link node 0 to every other."""
    rates = partial(spectrum.listed, {1: n - 2, n: min(1, n - 1)})
    return Network(n, n - 1, n - 1, True, partial(_tree_links, n, n), rates, level=True)


def _tree_links(n: int, children: int) -> Indices:
    return np.column_stack([np.arange(n - 1) // children, np.arange(1, n)])


def complete(n: int) -> Network:
    """Link every pair."""
    rates = partial(spectrum.listed, {n: n - 1})
    return Network(n, n * (n - 1) // 2, n - 1, True, partial(_all_pairs, n), rates, level=True)


def _all_pairs(n: int) -> Indices:
    return np.column_stack(np.triu_indices(n, 1))


def torus(*sides: int) -> Network:
    """Take the product of rings. Nodes are numbered row by row."""
    return reduce(_product, map(ring, sides))


def grid(*sides: int) -> Network:
    """Take the product of lines. Nodes are numbered row by row."""
    return reduce(_product, map(line, sides))


def _product(a: Network, b: Network) -> Network:
    assert a.spectrum is not None
    assert b.spectrum is not None
    regular = all(2 * part.link_count == part.n * part.max_degree for part in (a, b))
    return Network(
        n=a.n * b.n,
        link_count=a.link_count * b.n + a.n * b.link_count,
        max_degree=a.max_degree + b.max_degree,
        connected=True,
        list_links=partial(_product_links, a, b),
        spectrum=partial(spectrum.product, a.spectrum, b.spectrum),
        level=regular,
    )


def _product_links(a: Network, b: Network) -> Indices:
    down = a.links * b.n + np.arange(b.n)[:, None, None]
    across = b.links + b.n * np.arange(a.n)[:, None, None]
    return np.concatenate([down.reshape(-1, 2), across.reshape(-1, 2)])


def hypercube(n: int) -> Network:
    """Link the nodes whose numbers differ in one bit."""
    dimension = n.bit_length() - 1
    if n != 1 << dimension:
        raise ValueError(
            f"A hypercube has a power of two of nodes, not {n}; "
            f"use hypercube:{1 << dimension} or hypercube:{2 << dimension}."
        )
    links = torus(1, *[2] * dimension).list_links
    rates = partial(spectrum.hypercube, dimension)
    return Network(n, n * dimension // 2, dimension, True, links, rates, level=True)


def regular(n: int, degree: int = 4, seed: int = 0) -> Network:
    """Draw a graph in which every node has the same degree, as NetworkX does for this seed."""
    import networkx as nx

    if whole("degree", degree, 0) >= n or n * degree % 2:
        raise ValueError(
            f"No graph on {n} nodes has degree {degree} everywhere; "
            "choose a degree below the node count, and make one of the two even."
        )
    _require_memory_to_draw(n, n * degree / 2)
    if 2 * degree > n:  # NetworkX retries for ever when few pairs are left unlinked.
        graph = nx.complement(nx.random_regular_graph(n - 1 - degree, n, seed=seed))
    else:
        graph = nx.random_regular_graph(degree, n, seed=seed)
    return Network.from_links(n, np.fromiter(graph.edges, (np.int64, 2)))


def geometric(n: int, radius: float | None = None, seed: int = 0) -> Network:
    """Link random points of the unit square that lie within a radius, as NetworkX does.

    The default radius, ``sqrt(2 ln(n) / (pi n))``, usually gives a connected graph.
    """
    from scipy.spatial import KDTree

    if radius is None:
        radius = math.sqrt(2 * math.log(n) / (math.pi * n))
    _require_memory_to_draw(n, n * n / 2 * min(1, math.pi * number("radius", radius) ** 2))
    draw = random.Random(seed).random
    points = KDTree([(draw(), draw()) for _ in range(n)])
    return Network.from_links(n, points.query_pairs(radius, output_type="ndarray"))


def _require_memory_to_draw(n: int, links: float) -> None:
    job = f"Drawing about {links:,.0f} links between {n:,} nodes"
    require_memory(_DRAWING_BYTES * (n + links), job, "use a smaller topology")
