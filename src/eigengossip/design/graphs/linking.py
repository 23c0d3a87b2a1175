"""The best links, and their weights."""

import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import MAX_SEED, choice, number, whole
from eigengossip.design.graphs import permutations
from eigengossip.design.graphs.labels import label_bias, shares_of
from eigengossip.design.networks import (
    adopted,
    link_name,
    metropolis_weights,
    network_or_count,
    numbers_of,
    plain,
    positions,
    weighted,
)
from eigengossip.design.result import Design
from eigengossip.design.time_limit import Progress, TimeLimit
from eigengossip.design.weighting.for_algorithm import AlgorithmGoal
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.theory.loss.formula import PARAMETERS, ROUNDS

MAX_NODES = 2000
_NAME = "designed graph"


def graph(
    network: Topology | None = None,
    *,
    nodes: int | None = None,
    degree: int | None = None,
    edges: int | None = None,
    algorithm: Algorithm | str | None = None,
    objective: str | None = None,
    rounds: int = ROUNDS,
    parameters: int = PARAMETERS,
    directed: bool = False,
    required: Any = None,
    labels: Any = None,
    noise: float = 1.0,
    effort: float = 1.0,
    time_limit: float | None = None,
    seed: int = 0,
    progress: Progress = None,
) -> Design:
    """Choose links and non-negative weights for a low noise gain.

    The problem is not convex, so this is a search: simulated annealing over the links, in turns
    with optimal weights. The same seed gives the same graph on one machine.

    Parameters
    ----------
    network, nodes
        The links that are allowed, or else the number of nodes of which any pair may be linked.
    degree, edges
        The most links at a node, and the most in all. At least one is needed.
    algorithm
        Weigh the links for this algorithm's noise gain, and judge each graph by that.
    objective, rounds, parameters
        As for `weights`. With ``loss``, `loss_gap` takes the place of the algorithm's noise gain.
    directed
        Let messages go one way, which mixes better for the same number of them. A node then sends
        at most ``degree`` and receives as many. All pairs must be allowed, with no other limit.
    required
        Links that must be there: pairs of nodes, by name or number, or a topology.
    labels
        Each node's counts or shares of the classes: an array with a row for each node, such as
        `label_shares` returns, or a CSV file. The objective is then ``noise^2 Q + label_bias``.
    noise
        With labels, the standard deviation of a minibatch's gradient, in units of the pull of one
        class. It falls as one over the square root of the batch size.
    effort
        Multiplies the length of the search.
    time_limit
        Seconds after which the search ends with its best result, as it does on Ctrl-C.
    progress
        Called now and then with the objective's lowest value so far.

    Examples
    --------
    >>> best = graph(nodes=10, degree=3)  # It finds the Petersen graph.
    >>> best.analysis.edges, round(best.noise_gain, 3)
    (15, 0.189)
    """
    from eigengossip.design.graphs import search, spanning
    from eigengossip.design.graphs.rewiring import Constraints

    allowed = network_or_count(network, nodes, "A design of links", MAX_NODES)
    n, links = allowed.n, allowed.links
    if degree is None and edges is None:
        raise ValueError(
            "Without a limit, using every link is best; give degree or edges (--degree, --edges), "
            "or design weights."
        )
    cap = allowed.max_degree if degree is None else min(whole("degree", degree), allowed.max_degree)
    most = len(links) if edges is None else min(whole("edges", edges), len(links))
    generator = np.random.default_rng(whole("seed", seed, 0, MAX_SEED))
    effort, noise = number("effort", effort, most=1e6), number("noise", noise, positive=True)
    shares = None if labels is None else shares_of(labels, allowed)
    if shares is None and noise != 1:
        raise ValueError(
            "noise (--noise) weighs Q against the labels; give labels, or leave it out."
        )
    drift = None if shares is None else (shares - shares.mean(axis=0)) / noise
    needed = links[:0] if required is None else _required(allowed, required)
    if directed:
        _require_one_way(allowed, limited=edges is not None or len(needed) > 0)
    kind = choice("objective", objective or "noise", ("noise", "loss"))
    if (own := algorithm is not None or kind == "loss") and (directed or shares is not None):
        raise ValueError("A design for an algorithm has two-way links and no labels; drop one.")
    goal = AlgorithmGoal.of(kind, algorithm, allowed, rounds, parameters) if own else None
    timer = TimeLimit(time_limit, progress)
    notes: list[str] = []

    if directed and cap < n - 1:
        starts = [permutations.Mixture.random(n, cap, generator)]
        starts += [] if shares is None else [permutations.stl_fw(shares, cap)]
        steps = permutations.improve(starts, drift, effort, generator)
        gossip = timer.best(steps, starts[0], n).solution.gossip(_NAME, allowed)
        baselines = partial(_one_way_baselines, allowed, starts)
    else:
        rules = Constraints.of(n, links, np.full(len(links), cap), needed, most)
        first = spanning.connected(allowed, rules, generator, timer)
        steps = search.improve(
            rules, [first, *spanning.shallow_trees(rules)], drift, effort, generator, goal
        )
        chosen, weights = timer.best(steps, (first, metropolis_weights(n, first)), n).solution
        weights, notes = _with_required(allowed, chosen, weights, needed)
        gossip = weighted(_NAME, allowed, chosen, weights)
        baselines = partial(_baselines, allowed, rules, first, shares, seed)
    if shares is not None and not np.ptp(shares, axis=0).any():
        notes.append("All nodes have the same labels, so only the noise counts.")
    if goal:
        return Design.of(gossip, timer, baselines, notes=notes + goal.notes, measures=goal.measures)
    measures = {} if shares is None else {"label_bias": partial(label_bias, labels=shares)}
    return Design.of(gossip, timer, baselines, notes=notes, measures=measures)


def _require_one_way(network: Network, limited: bool) -> None:
    if limited or not network.complete or network.n > permutations.MAX_NODES:
        raise ValueError(
            f"A directed graph takes up to {permutations.MAX_NODES:,} nodes of which all pairs may "
            "talk, and no limit but the degree; give just those, or leave directed out."
        )


def _required(network: Network, required: Any) -> Indices:
    if isinstance(required, str | os.PathLike | Gossip) or hasattr(required, "edges"):
        listed = topology(required).network
        required = [map(listed.name_of, link) for link in listed.links.tolist()]
    pairs = [
        tuple(pair) if np.iterable(pair) and not isinstance(pair, str) else () for pair in required
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("Give the required links as pairs of nodes, such as [(0, 1), (4, 7)].")
    ends = [node for pair in pairs for node in pair]
    if ((numbers := numbers_of(network, ends)) < 0).any():
        raise ValueError(f"A required link ends at {ends[numbers.argmin()]}, which is not a node.")
    if (loops := numbers[::2] == numbers[1::2]).any():
        raise ValueError(f"A required link joins {pairs[loops.argmax()][0]} to itself; remove it.")
    if ((at := positions(network, numbers.reshape(-1, 2))) < 0).any():
        link = link_name(network, numbers.reshape(-1, 2)[at.argmin()])
        raise ValueError(f"The network does not allow {link}, which is required; add it there.")
    return network.links[np.unique(at)]


def _with_required(
    network: Network, links: Indices, weights: Array, required: Indices
) -> tuple[Array, list[str]]:
    """Keep a required link in use even if its best weight is 0."""
    idle = (weights == 0) & np.isin(links @ [network.n, 1], required @ [network.n, 1])
    if not idle.any():
        return weights, []
    note = f"Required, {link_name(network, links[idle][0])} would be best unused; it weighs little."
    return 0.99 * weights + 0.01 * idle * metropolis_weights(network.n, links), [note]


def _baselines(
    network: Network, rules: Any, first: Indices, shares: Array | None, seed: int
) -> Iterator[Gossip]:
    """Yield a random graph within the same limits, and the usual ones that fit them."""
    from eigengossip.design.graphs import rewiring

    n, random = network.n, rewiring.Graph.of(network.n, first)
    rewiring.fill(random, rules, first[:0, 0].copy(), np.random.default_rng(seed))
    yield plain("random graph", network, random.links())

    side = max(a for a in range(1, math.isqrt(n) + 1) if n % a == 0)
    specs = [f"ring:{n}"] + [f"torus:{side}x{n // side}"] * (side > 2)
    for spec in specs + [f"hypercube:{n}"] * (n > 16 and n & (n - 1) == 0):
        if usual := adopted(topology(spec), network):
            own = usual.network
            covers = 2 * rules.required[tuple(own.links.T)].sum() == rules.required.sum()
            if covers and own.max_degree <= rules.caps.max() and own.link_count <= rules.most_links:
                yield usual
    if not network.complete:
        yield plain("all allowed links", network)
    elif shares is not None:
        degree = min(rules.caps.max(), round(2 * rules.most_links / n))
        yield permutations.stl_fw(shares, degree).gossip("STL-FW", network)


def _one_way_baselines(network: Network, starts: list[permutations.Mixture]) -> Iterator[Gossip]:
    for name, start in zip(("random graph", "STL-FW"), starts, strict=False):
        yield start.gossip(name, network)
    if (network.n - 1).bit_length() < len(starts[0].weights):
        yield topology(f"exponential:{network.n}")
