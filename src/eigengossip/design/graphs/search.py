"""Choosing links: simulated annealing at fixed weights, in turns with optimal weights."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from numpy.random import Generator

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.graphs import rewiring
from eigengossip.design.graphs.rewiring import Constraints, Graph
from eigengossip.design.graphs.updates import Inverses
from eigengossip.design.networks import metropolis_weights
from eigengossip.design.time_limit import Iterate
from eigengossip.design.weighting.for_algorithm import AlgorithmGoal
from eigengossip.design.weighting.noise import Noise
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.network import strengths

_WORK_PER_PAIR = 5e5
_MOST_WORK = 7.5e9
_STRETCH_WORK = 4e8  # between two chances to stop
_LEAST_STRETCHES = 12
#: For each stage, its share of the work and the share of proposals that it accepts at first.
_STAGES = (0.5, 0.05), (0.3, 0.02), (0.2, 0.005)
_COOLING = 20
_TOLERANCE = 1e-4


def improve(
    rules: Constraints,
    starts: Iterable[Indices],
    drift: Array | None,
    effort: float,
    generator: Generator,
    goal: AlgorithmGoal | None = None,
) -> Iterator[Iterate]:
    """Yield connected sets of links with their weights, given such sets to start from.

    With a ``goal``, annealing still follows Q, and the goal picks the weights and the best graph.
    """
    n = len(rules.caps)
    work, best = effort * min(_WORK_PER_PAIR * n * n, _MOST_WORK), Iterate(math.inf, None)

    def finish(graph: Graph) -> Iterator[Iterate]:
        nonlocal best
        rewiring.fill(graph, rules, np.empty(0, np.int64), generator)
        for step in optimal_weights(n, graph.links(), drift, goal):
            best = best.merged(step)
            yield step

    for links in starts:
        yield from finish(Graph.of(n, links))
    for share, acceptance in _STAGES:
        if 2 * len(best.solution[0]) == len(rules.partners):  # No other set has more links.
            return
        graph, node_weights = Graph.of(n, best.solution[0]), _node_weights(n, *best.solution)
        for step in _cool(graph, rules, node_weights, drift, work * share, acceptance, generator):
            yield step._replace(value=math.inf) if goal else step
        yield from finish(graph)


def optimal_weights(
    n: int, links: Indices, drift: Array | None = None, goal: AlgorithmGoal | None = None
) -> Iterator[Iterate]:
    """Yield ever better weights for these links."""
    search = partial(goal.search, n, links) if goal else Noise(n, links, drift=drift).minimise
    for step in search(False, metropolis_weights(n, links), _TOLERANCE):
        yield Iterate(step.value, (links, step.solution))


def _node_weights(n: int, links: Indices, weights: Array) -> Array:
    """Return the mean weight at each node, which stands in for the weights of links to come."""
    degrees = np.bincount(links.ravel(), minlength=n)
    return np.clip(strengths(n, links, weights) / degrees, 0.5 / (degrees + 1), 0.95 / degrees)


def _cool(
    graph: Graph,
    rules: Constraints,
    node_weights: Array,
    drift: Array | None,
    work: float,
    acceptance: float,
    generator: Generator,
) -> Iterator[Iterate]:
    """Find the temperature that accepts this share of proposals, and then lower it steadily."""
    n, temperature = len(node_weights), 1e-2
    stretches = max(_LEAST_STRETCHES, round(work / _STRETCH_WORK))
    for stretch in range(stretches):
        links = graph.links()
        weights = node_weights[links].min(axis=1)
        if (state := Inverses.of(n, links, weights, drift)) is None:
            return
        if stretch == 0:
            for _ in range(16):
                rate = rewiring.anneal(
                    graph, rules, state, node_weights, temperature, work / 200, generator
                )
                temperature *= 1.6 if rate < acceptance else 1 / 1.6
        elif point := Noise(n, links, drift=drift)(valid := Polytope(n, links).repaired(weights)):
            yield Iterate(point.value, (links, valid))
        now = temperature / _COOLING ** (stretch / stretches) * (stretch < stretches - 1)
        rewiring.anneal(graph, rules, state, node_weights, now, work / stretches, generator)
