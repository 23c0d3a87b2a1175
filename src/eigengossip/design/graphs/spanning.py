"""A first connected set of links within the limits, or the reason why there is none."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.graphs import rewiring
from eigengossip.design.graphs.rewiring import Constraints, Graph
from eigengossip.design.link_algebra import incidence
from eigengossip.design.networks import positions
from eigengossip.design.time_limit import TimeLimit
from eigengossip.gossip.network import Network, components

_TRIES = 20
_FEW_LINKS = 1.25  # for each node
_TREE_DEGREES = (3, 2), (4, 2), (3, 3), (4, 3), (5, 3), (4, 4)  # of the root, and of other nodes
_EXACT_LINKS = 20_000
_EXACT_SECONDS = 60.0


def greedy(rules: Constraints, generator: Generator) -> Indices | None:
    """Join the components of the required links at random, or return None if that gets stuck."""
    n, required = len(rules.caps), np.argwhere(np.triu(rules.required))
    for _ in range(_TRIES):
        graph, parts = Graph.of(n, required), components(n, required).astype(np.int64)
        rewiring.fill(graph, rules, parts, generator)
        if (parts == parts[0]).all():
            return graph.links()
    return None


def shallow_trees(rules: Constraints) -> Iterator[Indices]:
    """Yield shallow trees, for rules with one limit on all degrees and few links to spare.

    `greedy` tends to give a path, which mixes far worse, and annealing does not repair that.
    """
    n, required = len(rules.caps), np.argwhere(np.triu(rules.required))
    if rules.most_links > _FEW_LINKS * n:
        return
    cap, root = int(rules.caps.max()), int(np.diff(rules.starts).argmax())
    for first, later in sorted({(min(a, cap), min(b, cap)) for a, b in _TREE_DEGREES}):
        parts, degrees = components(n, required), np.bincount(required.ravel(), minlength=n)
        links, queue = required.tolist(), np.flatnonzero(parts == parts[root]).tolist()
        for a in queue:
            while degrees[a] < (first if a == root else later):
                fitting = (rules.caps[a] > degrees) & (parts != parts[root])
                if not fitting[b := int(fitting.argmax())]:
                    break
                links.append([a, b])
                degrees[[a, b]] += 1
                queue += np.flatnonzero(parts == parts[b]).tolist()
                parts[parts == parts[b]] = parts[root]
        if len(queue) == n:
            yield np.array(links)


def connected(
    network: Network, rules: Constraints, generator: Generator, timer: TimeLimit
) -> Indices:
    """Return links that connect the nodes, for rules with one limit on all degrees."""
    n, required = network.n, np.argwhere(np.triu(rules.required))
    degree, parts = int(rules.caps.max()), components(n, required)
    if rules.most_links < (fewest := len(required) + parts.max()):
        given = f" beside the {len(required)} required" if len(required) else ""
        raise ValueError(
            f"Connecting {n} nodes takes {parts.max()} links{given}, and the budget is "
            f"{rules.most_links}; raise edges (--edges) to {fewest} or more."
        )
    used = np.bincount(required.ravel(), minlength=n)
    if used.max() > degree:
        raise ValueError(
            f"{network.name_of(int(used.argmax()))} has {used.max()} required links, and the "
            f"degree is limited to {degree}; raise the limit, or require fewer."
        )
    if (links := greedy(rules, generator)) is not None:
        return links

    reason = _obstacle(network, degree, parts, np.bincount(parts, degree - used))
    if reason is None and network.link_count <= _EXACT_LINKS:
        needed = np.isin(np.arange(network.link_count), positions(network, required))
        costs, seconds = np.ones(network.link_count), min(timer.remaining, _EXACT_SECONDS)
        links, certain = cheapest(n, network.links, costs, (1, degree), seconds, needed)
        if links is not None:
            return links
        reason = "an integer program rules out every choice" if certain else None
    found = f"exists: {reason}" if reason else "was found, though there may be one"
    raise ValueError(
        f"No connected graph of degree at most {degree} {found}; raise the degree, allow more "
        "links or require fewer."
    )


def _obstacle(network: Network, degree: int, parts: Indices, openings: Array) -> str | None:
    import networkx as nx

    if degree == 1:
        return "one link for each node only makes pairs, which design periodic can change in turn"
    if not openings.all():
        inside = network.name_of(int(np.argmax(parts == openings.argmin())))
        return f"the required links around {inside} leave no room for one that leads out"
    if network.link_count > _EXACT_LINKS:
        return None
    blocks = nx.biconnected_components(nx.Graph(network.links.tolist()))
    sides = np.bincount([node for block in blocks for node in block])
    if sides.max() > degree:
        hub = network.name_of(int(sides.argmax()))
        return f"{sides.max()} parts of the network meet only at {hub}"
    return None


def cheapest(
    n: int,
    links: Indices,
    costs: Array,
    degrees: tuple[int, int],
    seconds: float,
    required: Array | bool = False,
) -> tuple[Indices | None, bool]:
    """Return the cheapest connected links with degrees in a range, and whether that is certain.

    It solves without connectivity, forbids the components that turn up, and solves again.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp

    constraints = [
        LinearConstraint(incidence(n, links), *degrees),
        LinearConstraint(np.ones(len(links)), n - 1),
    ]
    timer, exits = TimeLimit(seconds), 2 if degrees == (2, 2) else 1
    while timer.remaining:
        found = milp(
            costs,
            integrality=1,
            bounds=Bounds(required, 1),
            constraints=constraints,
            options={"time_limit": timer.remaining},
        )
        if found.x is None:
            return None, found.status == 2
        parts = components(n, chosen := links[found.x > 0.5])
        if not parts.any():
            return chosen, found.success
        inside = parts[links] == np.arange(parts.max() + 1)[:, None, None]
        constraints.append(LinearConstraint(sparse.csr_array(inside.sum(axis=2) == 1), exits))
    return None, False
