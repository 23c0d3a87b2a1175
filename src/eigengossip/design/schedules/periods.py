"""Periodic schedules with few peers in each round."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import whole
from eigengossip.design.networks import (
    adopted,
    metropolis_weights,
    network_or_count,
    part_of,
)
from eigengossip.design.result import Design
from eigengossip.design.schedules import shifts
from eigengossip.design.schedules.colouring import matchings_of
from eigengossip.design.schedules.rounds import Rounds
from eigengossip.design.time_limit import Iterate, Progress, TimeLimit
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Circulants, Cycle, Shifts
from eigengossip.gossip.topologies import graphs
from eigengossip.theory.analysis import analyze

MAX_NODES = 100_000
MAX_PEERS = 64
_FEW_NODES = 32  # up to which two-way rounds can beat one-way ones
_DENSE_NODES = 300
_DENSE_ENTRIES = 10**7  # of the matrices of one period
_WORTHWHILE = 1e-3  # the share of Q that a longer period must save


def periodic(
    network: Topology | None = None,
    *,
    nodes: int | None = None,
    peers: int = 1,
    directed: bool = True,
    time_limit: float | None = None,
    progress: Progress = None,
) -> Design:
    """Design rounds that repeat, in each of which a node talks to few others.

    The result is never worse than the one-peer exponential and Base-(k+1) graphs, where the network
    has their links and the directions are allowed.

    Parameters
    ----------
    network, nodes
        The links that are allowed, or else the number of nodes of which any pair may talk.
    peers
        The most messages that a node sends in a round, and the most that it receives.
    directed
        Whether a node may hear from others than those it sends to, if all pairs may talk.
    time_limit, progress
        As for `graph`.

    Examples
    --------
    >>> [(row["name"], round(row["noise_gain"], 2)) for row in periodic(nodes=25).compare()]
    [('designed rounds', 0.79), ('one-peer-exp:25', 0.8), ('base:25,degree=1', 1.12)]
    """
    allowed = network_or_count(network, nodes, "A periodic schedule", MAX_NODES)
    n, peers = allowed.n, min(whole("peers", peers, 1, MAX_PEERS), allowed.max_degree)
    if not allowed.complete and n > _DENSE_NODES:
        raise ValueError(
            f"Unless all pairs may talk, a periodic schedule takes up to {_DENSE_NODES} nodes, "
            f"not {n:,}; use a smaller network, or design schedule."
        )
    timer, notes = TimeLimit(time_limit, progress), []
    usual = list(_usual(allowed, peers, directed))
    found = []
    if allowed.complete and directed:
        offsets = shifts.radix(n, peers)
        found += [_circulants(allowed, timer.best(shifts.improve(n, offsets), offsets, n).solution)]
    if n <= (_FEW_NODES if found else _DENSE_NODES):
        starts = [_rows(gossip, allowed) for gossip in usual if gossip.symmetric]
        if len(starts[0]) * n * n > _DENSE_ENTRIES:
            raise ValueError(
                f"A node with {allowed.max_degree} links needs too long a period on {n} nodes; "
                "allow more peers, or design a sparser graph first."
            )
        steps = _longer(Rounds(n, allowed.links, peers), starts)
        found += [_cycle(allowed, timer.best(steps, starts[0], n).solution)]
    elif not found:
        notes.append(f"Above {_DENSE_NODES} nodes, two-way rounds are those of the Base graph.")

    best = min([*found, *usual], key=lambda it: round(analyze(it).noise_gain or 0.0, 12))
    gossip = Gossip("designed rounds", best.schedule)
    notes.append(
        f"With so few peers, no schedule has a noise gain below {lower_bound(n, peers):.4g}."
    )
    return Design.of(gossip, timer, partial(iter, usual), notes=notes)


def lower_bound(n: int, peers: int) -> float:
    """Bound Q from below: after m rounds, a node has heard from at most ``(peers + 1)^m``.

    >>> lower_bound(16, 1)
    0.6875
    """
    return sum(max(0.0, (peers + 1.0) ** -m - 1 / n) for m in range(1, n.bit_length() + 1))


def _usual(network: Network, peers: int, directed: bool) -> Iterator[Gossip]:
    """Yield the known schedules that the network allows."""
    n = network.n
    specs = [f"one-peer-exp:{n}"] if directed else []
    if n & (n - 1) == 0 and not (directed and network.complete):
        specs.append(f"one-peer-exp:{n},directed=false")
    # Fewer peers are allowed too, and suit some sizes better.
    specs += [
        f"base:{n},degree={k}" for k in range(peers, 0, -1) if k == peers or n <= _DENSE_NODES
    ]
    known = [gossip for spec in specs if (gossip := adopted(topology(spec), network))]
    bases = [gossip for gossip in known if gossip.name.startswith("base")]
    best = min(bases, key=lambda it: analyze(it).noise_gain or 0.0) if len(bases) > 1 else None
    yield from (it for it in known if it not in bases[1:] or it is best)
    if not network.complete:
        turns = matchings_of(n, network.links) // peers
        rows = np.zeros((turns.max() + 1, network.link_count))
        for t, own in enumerate(turns == np.arange(len(rows))[:, None]):
            rows[t, own] = metropolis_weights(n, network.links[own])
        yield _cycle(network, rows, "matchings in turn")


def _longer(space: Rounds, starts: list[Array]) -> Iterator[Iterate]:
    """Improve each start, and then the best at longer periods, while that is worthwhile."""
    best = Iterate(math.inf, None)
    for repeats in (*[1] * len(starts), 2, 2):
        start = starts.pop() if repeats == 1 else np.tile(best.solution, (repeats, 1))
        if len(start) * space.n**2 > _DENSE_ENTRIES:
            continue
        margin = 1 + _WORTHWHILE * (repeats > 1)
        beaten = best.value
        for step in space.improve(start):
            if step.value * margin < beaten:
                best = best.merged(step)
            yield best


def _rows(gossip: Gossip, network: Network) -> Array:
    assert gossip.period
    return np.array([gossip.matrix(t)[tuple(network.links.T)] for t in range(gossip.period)])


def _cycle(network: Network, rows: Array, name: str = "") -> Gossip:
    mixings = tuple(Mixing.from_links(network.n, network.links, row) for row in rows)
    return Gossip(name, Cycle(part_of(network, network.links[rows.any(axis=0)]), mixings))


def _circulants(network: Network, offsets: Indices) -> Gossip:
    rounds = []
    for row in offsets:
        hops, times = np.unique(row[row > 0], return_counts=True)
        rounds.append(Shifts(hops, times / (len(row) + 1)))
    used = graphs.circulant(network.n, offsets.ravel().tolist())
    gossip = adopted(Gossip("", Circulants(used, tuple(rounds))), network)
    assert gossip is not None
    return gossip
