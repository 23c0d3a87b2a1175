"""What the loss of one site or one link would cost a job that runs with ``survive=True``."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.core.arrays import Array
from eigengossip.gossip import repair
from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Cycle
from eigengossip.planning.options import lossless_gain
from eigengossip.timing.links import Links
from eigengossip.timing.rounds import Machines

#: The most links whose losses are priced, each on its own.
MOST_LINKS = 200


class Outage(NamedTuple):
    """Estimates for the job without a site, or without the link between two.

    Attributes
    ----------
    lost
        The names of those sites. With none, this is the whole job under ``survive=True``.
    seconds_per_round, algorithm_noise_gain
        After the repair. They are infinite if the sites that are left fall apart.
    throughput
        The examples a second, as a share of the plan's.
    """

    lost: tuple[str, ...]
    seconds_per_round: float
    algorithm_noise_gain: float | None
    throughput: float


def outages(machines: Machines, gossip: Gossip, algorithm: Algorithm) -> Iterator[Outage]:
    """Yield the whole job, each site and each used link. If it would stop, raise ValueError."""
    planned = gossip.n / machines.seconds_per_round(gossip, algorithm)
    parts, gossip = Composed.of(algorithm), algorithm.gossip(gossip)
    parts.require_elastic(gossip)
    links, n, pairs = machines.links, gossip.n, repair.weighted_pairs(gossip)
    used = repair.as_links(pairs)

    def priced(lost: tuple[int, ...], present: Array) -> Outage:
        names = tuple(links.names[node] for node in lost)
        if parts.reduces:  # whose sites reach each other through a relay, if they must
            left = topology(f"complete:{present.sum()}")
        else:
            kept = {(a, b) for a, b in pairs if present[a] and present[b]} - {lost}
            detours = (repair.across_gaps(used, np.arange(n) != end) for end in lost)
            possible = {it for own in detours for it in own if links.reachable[it]} - {lost}
            bridges = repair.bridges(n, repair.as_links(kept), possible)
            left = _repaired(gossip, kept, bridges, present)
        if left.n == 1:
            seconds = float(machines.computing(parts)[present][0])
            return Outage(names, seconds, 0.0, 1 / seconds / planned if seconds else math.inf)
        try:
            rest = _without(links, names)
        except ValueError:  # Others' messages passed through it.
            rest = None
        if not (rest and left.connected):
            return Outage(names, math.inf, math.inf, 0.0)
        others = replace(machines, links=rest, transport="sites")
        seconds = others.seconds_per_round(left, parts, detours=parts.reduces)
        gain = lossless_gain(parts, left)
        return Outage(names, seconds, gain and gain.value, left.n / seconds / planned)

    yield priced((), everyone := np.ones(n, bool))
    for node in range(n):
        yield priced((node,), np.arange(n) != node)
    for link in sorted(pairs) if len(pairs) <= MOST_LINKS else ():
        yield priced(link, everyone)


def _without(links: Links, names: tuple[str, ...]) -> Links:
    if len(names) == 1:
        return links.without(names[0])
    # Where each pair has a link of its own, no other's messages pass through this one.
    return links.without_link(*names) if names and not links.network.complete else links


def _repaired(
    gossip: Gossip, kept: set[repair.Pair], bridges: list[repair.Pair], present: Array
) -> Gossip:
    """Return the gossip on some of its links and some bridges, among the nodes that are present."""
    n, number, mixings = int(present.sum()), np.cumsum(present) - 1, []
    for turn in range(gossip.schedule.period or 1):
        mixing = repair.restricted(gossip.schedule.mixing(turn, gossip.seed), kept)
        links, weights = repair.links_of(repair.bridged(mixing, bridges))
        mixings.append(Mixing.from_links(n, number[links], weights))
    network = Network.from_links(n, number[repair.as_links([*kept, *bridges])])
    return replace(gossip, schedule=Cycle(network, tuple(mixings)))
