"""A set of links that obeys limits on degrees and on their number, and random changes to it."""

from typing import NamedTuple

import numba
import numpy as np
from numpy.random import Generator

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.graphs import updates
from eigengossip.design.graphs.updates import Inverses

#: What a proposal costs, in the units in which accepting one costs n^2 for each link.
PROPOSAL_WORK = 800
_MOST_CHANGES = 6


class Constraints(NamedTuple):
    """Which sets of links are allowed.

    Attributes
    ----------
    caps
        For each pair of nodes, the largest degree that either may have if they are linked.
    required
        For each pair, whether it must be linked.
    starts, partners
        The pairs whose cap is above 0, as the rows of a sparse matrix.
    """

    caps: Indices
    required: Array
    most_links: int
    starts: Indices
    partners: Indices

    @classmethod
    def of(
        cls, n: int, links: Indices, caps: Indices, required: Indices, most: int
    ) -> "Constraints":
        """Spread the caps of the allowed links over all pairs."""
        table, needed = np.zeros((n, n), np.int64), np.zeros((n, n), bool)
        table[links, links[:, ::-1]] = caps[:, None]
        needed[required, required[:, ::-1]] = True
        nodes, partners = np.nonzero(table)
        return cls(table, needed, most, np.searchsorted(nodes, np.arange(n + 1)), partners.copy())


class Graph(NamedTuple):
    """Links that can be changed quickly. Node i has ``neighbours[i, : degrees[i]]``.

    ``size`` holds the number of links, in an array so that it can change.
    """

    linked: Array
    neighbours: Indices
    degrees: Indices
    size: Indices

    @classmethod
    def of(cls, n: int, links: Indices) -> "Graph":
        """Hold these links."""
        blank = np.zeros((n, n), np.int64)
        graph = cls(blank.astype(bool), blank, blank[0].copy(), np.zeros(1, np.int64))
        for a, b in links.tolist():
            _toggle(graph, a, b)
        return graph

    def links(self) -> Indices:
        """Return the pairs ``i < j``, sorted."""
        return np.argwhere(np.triu(self.linked))


@numba.njit(cache=True, nogil=True)
def fill(graph: Graph, rules: Constraints, parts: Indices, generator: Generator) -> None:
    """Add random links while the rules allow, to the nodes of the lowest degree first.

    If ``parts`` labels the components, only links that join two of them are added.
    """
    limit, grown = 0, True
    while grown or limit <= graph.degrees.max():
        limit, grown = limit + 1, False
        for a in np.argsort(generator.random(len(graph.degrees))):
            options = rules.partners[rules.starts[a] : rules.starts[a + 1]]
            first = _below(len(options), generator)
            for index in range(len(options)):
                if graph.degrees[a] >= limit or graph.size[0] >= rules.most_links:
                    break
                b = options[(first + index) % len(options)]
                joins = len(parts) == 0 or parts[a] != parts[b]
                if joins and graph.degrees[b] < limit and _fits(graph, rules, a, b):
                    _toggle(graph, a, b)
                    grown = True
                    if len(parts):
                        parts[parts == parts[b]] = parts[a]


@numba.njit(cache=True, nogil=True)
def anneal(
    graph: Graph,
    rules: Constraints,
    state: Inverses,
    node_weights: Array,
    temperature: float,
    work: float,
    generator: Generator,
) -> float:
    """Try changes by Metropolis's rule until the work is spent, and return the share accepted.

    A link weighs the lower of the ``node_weights`` of its ends.
    """
    changed, deltas = np.empty((_MOST_CHANGES, 2), np.int64), np.empty(_MOST_CHANGES)
    tried = accepted = 0
    while work > 0:
        count, allowed = _propose(graph, rules, changed, generator)
        work -= PROPOSAL_WORK
        if allowed:
            for e in range(count):
                a, b = changed[e, 0], changed[e, 1]
                deltas[e] = min(node_weights[a], node_weights[b]) * (
                    1 if graph.linked[a, b] else -1
                )
            tried += 1
            slack = temperature * generator.exponential()
            if updates.change(state, changed[:count], deltas[:count]) < slack - 1e-12:
                updates.commit(state, changed[:count], deltas[:count])
                work -= (count + state.drifts.shape[2] / 4) * graph.linked.size
                accepted += 1
                continue
        for e in range(count):
            _toggle(graph, changed[e, 0], changed[e, 1])
    return accepted / max(tried, 1)


@numba.njit(cache=True, nogil=True)
def _propose(
    graph: Graph, rules: Constraints, changed: Indices, generator: Generator
) -> tuple[int, bool]:
    """Add a link, drop others to make room, and link up the nodes that lost one.

    Return how many links were toggled, which ``changed`` lists, and whether the rules still hold.
    """
    n = len(graph.degrees)
    a = _below(n, generator)
    b = _partner(rules, a, generator)
    if graph.linked[a, b]:
        return 0, False
    count = _record(graph, changed, 0, a, b)
    for end in (a, b, _below(n, generator)):
        is_end, spent = end in (a, b), graph.size[0] > rules.most_links
        if is_end:
            drops = _overfull(graph, rules, end, 0) or (spent and generator.random() < 0.7)
            drops = drops or (count == 2 and generator.random() < 0.5)
        else:
            drops = spent
        choices = graph.degrees[end] - is_end  # The new link is the last of its ends.
        if drops and choices > 0:
            other = graph.neighbours[end, _below(choices, generator)]
            if rules.required[end, other] or _is_among(changed[:count], end, other):
                return count, False
            count = _record(graph, changed, count, end, other)

    dropped = count
    for e in range(1, dropped):
        c = changed[e, 1]
        d = changed[2, 1] if e == 1 and dropped > 2 else c
        d = d if _fits(graph, rules, c, d) else _partner(rules, c, generator)
        room = graph.size[0] < rules.most_links and count < _MOST_CHANGES
        if room and _fits(graph, rules, c, d) and not _is_among(changed[:count], c, d):
            count = _record(graph, changed, count, c, d)
    full = _overfull(graph, rules, a, 0) or _overfull(graph, rules, b, 0)
    return count, not full and graph.size[0] <= rules.most_links


@numba.njit(cache=True, nogil=True)
def _below(bound: int, generator: Generator) -> int:
    return int(generator.random() * bound)


@numba.njit(cache=True, nogil=True)
def _partner(rules: Constraints, node: int, generator: Generator) -> int:
    first = rules.starts[node]
    return rules.partners[first + _below(rules.starts[node + 1] - first, generator)]


@numba.njit(cache=True, nogil=True)
def _overfull(graph: Graph, rules: Constraints, node: int, more: int) -> bool:
    degree = graph.degrees[node]
    for k in range(degree):  # noqa: SIM110
        if rules.caps[node, graph.neighbours[node, k]] < degree + more:
            return True
    return False


@numba.njit(cache=True, nogil=True)
def _fits(graph: Graph, rules: Constraints, a: int, b: int) -> bool:
    if graph.linked[a, b] or rules.caps[a, b] <= max(graph.degrees[a], graph.degrees[b]):
        return False
    return not (_overfull(graph, rules, a, 1) or _overfull(graph, rules, b, 1))


@numba.njit(cache=True, nogil=True)
def _is_among(links: Indices, a: int, b: int) -> bool:
    for e in range(len(links)):  # noqa: SIM110
        if (links[e, 0], links[e, 1]) in ((a, b), (b, a)):
            return True
    return False


@numba.njit(cache=True, nogil=True)
def _record(graph: Graph, changed: Indices, count: int, a: int, b: int) -> int:
    _toggle(graph, a, b)
    changed[count, 0], changed[count, 1] = a, b
    return count + 1


@numba.njit(cache=True, nogil=True)
def _toggle(graph: Graph, a: int, b: int) -> None:
    adding = not graph.linked[a, b]
    graph.size[0] += 1 if adding else -1
    for node, other in ((a, b), (b, a)):
        graph.linked[node, other] = adding
        last = graph.degrees[node] - (not adding)
        graph.degrees[node] = last + adding
        if adding:
            graph.neighbours[node, last] = other
        for k in range(0 if adding else last):
            if graph.neighbours[node, k] == other:
                graph.neighbours[node, k] = graph.neighbours[node, last]
