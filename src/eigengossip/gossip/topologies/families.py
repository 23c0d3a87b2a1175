"""The families that come with their own weights: directed, periodic and random gossip."""

import math
from collections.abc import Sequence

import numpy as np

from eigengossip.core import draws
from eigengossip.core.arrays import Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import number, require_memory, whole
from eigengossip.gossip.building.matrices import support
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Circulants, Cycle, Schedule, Shifts
from eigengossip.gossip.schedules.random import EquiDyn, RandomMatching
from eigengossip.gossip.topologies import graphs
from eigengossip.gossip.topologies.base_graph import base_rounds

_EQUISTATIC_DRAWS = 100


def ring(n: int, directed: bool = False) -> Network | Schedule:
    """Link each node to the next. If directed, a node averages with the next one only."""
    return circulant(n, [1], directed)


def circulant(n: int, offsets: Sequence[int] = (1,), directed: bool = False) -> Network | Schedule:
    """Link ``i`` to ``i + u`` for each offset. If directed, ``i`` averages with those only."""
    if not directed:
        return graphs.circulant(n, offsets)
    hops = np.array(sorted({u % n for u in offsets} - {0}), np.int64)
    return _circulants(n, [hops], 1 / (len(hops) + 1))


def exponential(n: int, directed: bool = True) -> Network | Schedule:
    """Link each node to those 1, 2, 4, ... places ahead."""
    return circulant(n, _powers_of_two(n), directed)


def one_peer_exp(n: int, directed: bool = True) -> Schedule:
    """Average with the node 1, 2, 4, ... places ahead in turn, or with ``i XOR 1, 2, 4, ...``."""
    if directed or n == 1:
        hops = [np.array([hop]) for hop in _powers_of_two(n)]
        return _circulants(n, hops or [np.empty(0, np.int64)], 0.5)
    if n & (n - 1):
        raise ValueError(
            f"Undirected one-peer-exp needs a power of two of nodes, not {n}; "
            f"use the directed form, or base:{n},degree=1."
        )
    network = graphs.hypercube(n)
    bit = network.links[:, 0] ^ network.links[:, 1]
    mixings = (Mixing.from_links(n, network.links[bit == hop], 0.5) for hop in _powers_of_two(n))
    return Cycle(network, tuple(mixings))


def base(n: int, degree: int = 1) -> Schedule:
    """Reach the exact average in a few rounds, with at most ``degree`` peers in each."""
    degree = whole("degree", degree)
    links = n * min(degree, n) * 2 * (1 + math.log(n, degree + 1))
    require_memory(100 * links, f"A Base graph on {n:,} nodes", "use a smaller topology")
    mixings = tuple(base_rounds(n, degree))
    return Cycle(support([mixing.direct for mixing in mixings]), mixings)


def equistatic(
    n: int, degree: int | None = None, directed: bool = False, seed: int = 0
) -> Schedule:
    """Link each node to those at random offsets (Song et al., 2022).

    The offsets are distinct, so the degree is exact. They are the first draw that is connected and
    not bipartite. The default degree is ``2 ceil(log2(n) / 2)``.
    """
    whole("The node count of equistatic", n, 2)
    if degree is None:
        degree = min(2 * math.ceil(math.log2(n) / 2), n - 1)
    whole("degree", degree, 1, n - 1)
    if not directed and degree % 2 and n % 2:
        raise ValueError(f"Undirected equistatic on {n} nodes needs an even degree, not {degree}.")

    def draw(attempt: int) -> Indices:
        if directed:
            return _distinct(degree, n - 1, seed, attempt)
        half = _distinct(degree // 2, (n - 1) // 2, seed, attempt)
        return np.concatenate([half, n - half, np.full(degree % 2, n // 2)])

    def faults(hops: Indices) -> tuple[bool, bool]:
        return math.gcd(n, *hops.tolist()) > 1, n % 2 == 0 and bool(np.all(hops % 2))

    hops = min(map(draw, range(_EQUISTATIC_DRAWS)), key=faults)
    return _circulants(n, [np.sort(hops)], (1 - 1 / n) / degree)


def equidyn(n: int, theta: float = 0.5, directed: bool = False) -> Schedule:
    """Talk to one peer a round, at a random offset, with weight ``theta (1 - 1/n)``."""
    whole("The node count of equidyn", n, 2)
    weight = number("theta", theta, positive=True, most=1) * (1 - 1 / n)
    return EquiDyn(graphs.complete(n), weight, directed)


def random_matching(n: int) -> Schedule:
    """Pair the nodes at random in every round."""
    return RandomMatching(graphs.complete(n))


def _powers_of_two(n: int) -> list[int]:
    return [1 << power for power in range((n - 1).bit_length())]


def _circulants(n: int, rounds: list[Indices], weight: float) -> Circulants:
    network = graphs.circulant(n, np.concatenate(rounds).tolist())
    return Circulants(network, tuple(Shifts(hops, np.full(len(hops), weight)) for hops in rounds))


def _distinct(count: int, most: int, seed: int, attempt: int) -> Indices:
    """Draw distinct numbers from ``1 .. most`` by Floyd's method, without listing the range."""
    tops = np.arange(most - count + 1, most + 1)
    chosen: set[int] = set()
    picks = 1 + draws.integers(tops, seed, Purpose.NETWORK, attempt, tops)
    for top, pick in zip(tops.tolist(), picks.tolist(), strict=True):
        chosen.add(top if pick in chosen else pick)
    return np.array(sorted(chosen), np.int64)
