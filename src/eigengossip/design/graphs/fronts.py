"""The lowest noise gain for each time that a round may take."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import MAX_SEED, number, whole
from eigengossip.design.graphs.costs import cost_name, round_time, slowest
from eigengossip.design.networks import (
    metropolis_weights,
    network_of,
    plain,
    positions,
    spanning_tree,
    weighted,
)
from eigengossip.design.result import Design, row
from eigengossip.design.time_limit import Iterate, Progress, TimeLimit
from eigengossip.gossip.building.build import Topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network, components
from eigengossip.io.display import html_table
from eigengossip.theory.analysis import analyze

MAX_NODES = 500
_RING_NODES = 200
_RING_SECONDS = 30.0
_NEAREST = 1, 2, 3, 4, 6, 8, 12
_EFFORT = 0.05  # at each time, of what one graph would get
_WORTHWHILE = 1e-4  # the share of Q that a slower point must save


@dataclass(frozen=True, eq=False)
class Front:
    """The designs that no other one found beats in both time and noise gain.

    Attributes
    ----------
    points
        From the quickest round to the lowest noise gain.
    round_times
        Of each point, in the unit of the costs.
    baselines
        The spanning tree, ring and nearest-neighbour graphs, with Metropolis weights.
    cost, transfer
        What `round_time` was given.
    seconds, status, notes
        As in a `Design`.
    """

    points: tuple[Design, ...]
    round_times: tuple[float, ...]
    baselines: tuple[Gossip, ...]
    cost: str
    transfer: float
    seconds: float
    status: str
    notes: tuple[str, ...]

    def within(self, time: float) -> Design:
        """Return the point of the lowest noise gain whose round takes no longer than this."""
        if (count := sum(own <= time for own in self.round_times)) == 0:
            raise ValueError(f"The quickest round takes {self.round_times[0]:g}; allow that much.")
        return self.points[count - 1]

    def compare(self) -> list[dict[str, Any]]:
        """Return a row of numbers for each point, and then for each baseline."""
        timed = {"round_time": partial(round_time, cost=self.cost, transfer=self.transfer)}
        own = [row(point.gossip, point.analysis, timed) for point in self.points]
        return own + [row(gossip, analyze(gossip), timed) for gossip in self.baselines]

    def _repr_html_(self) -> str:
        return html_table(self.compare(), *self.notes)

    def __repr__(self) -> str:
        return f"Front({len(self.points)} points, {self.status})"


def front(
    network: Topology,
    *,
    cost: str | None = None,
    transfer: float = 0.0,
    degree: int | None = None,
    points: int = 12,
    time_limit: float | None = None,
    seed: int = 0,
    progress: Progress = None,
) -> Front:
    """Trade the noise gain against the time of a round, over a network's links and their weights.

    Without a transfer time or a degree limit, each point is optimal for its time. Otherwise it is
    the result of a search. Either way, each baseline is matched or beaten.

    Parameters
    ----------
    network
        With a cost on every link. If nodes may talk through others, pass it through `routed`.
    cost, transfer
        As for `round_time`.
    degree
        The most links at a node.
    points
        How many times to design for, beside those of the baselines.
    time_limit, seed, progress
        As for `graph`.
    """
    from eigengossip.design.graphs import search, spanning
    from eigengossip.design.graphs.rewiring import Constraints

    given = network_of(network, "A front", MAX_NODES)
    n, links, name = given.n, given.links, cost_name(given, cost)
    costs, transfer = given.costs[name], number("transfer", transfer)
    most = given.max_degree if degree is None else min(whole("degree", degree), given.max_degree)
    generator = np.random.default_rng(whole("seed", seed, 0, MAX_SEED))
    points, timer = whole("points", points, 2, 1000), TimeLimit(time_limit, progress)

    def time_of(chosen: Indices) -> float:
        return slowest(chosen, costs[positions(given, chosen)], transfer)

    def rules_at(time: float) -> Constraints:
        spare = time * (1 + 1e-12) - costs
        caps = np.clip(spare / transfer, 0, most) if transfer else most * (spare >= 0)
        return Constraints.of(n, links, caps.astype(np.int64), links[:0], len(links))

    def best_of(steps: Iterator[Iterate], first: Indices) -> Iterate:
        return timer.best(steps, (first, metropolis_weights(n, first)), n)

    usual = dict(_usual(given, costs, timer))
    lowest = costs[positions(given, usual["spanning tree"])].max() + transfer
    usual = {key: it for key, it in usual.items() if np.bincount(it.ravel()).max() <= most}
    highest = costs.max() + transfer * most
    starts = [*usual.values()] or [spanning.connected(given, rules_at(highest), generator, timer)]
    found = [best_of(search.optimal_weights(n, it), it) for it in starts]
    spread = np.geomspace(lowest or highest / 100, highest, points) if highest else [0.0]
    for time in sorted({*spread, *map(time_of, starts)}):
        if timer.status != "finished":
            break
        rules = rules_at(time)
        fitting = [step for step in found if time_of(step.solution[0]) <= time]
        best = min(fitting, key=lambda step: step.value, default=None)
        first = best.solution[0] if best else spanning.greedy(rules, generator)
        if first is not None:
            found.append(best_of(search.improve(rules, [first], None, _EFFORT, generator), first))

    baselines = tuple(plain(key, given, chosen) for key, chosen in usual.items())
    timed = partial(round_time, cost=name, transfer=transfer)
    kept = _undominated([weighted("", given, *it.solution) for it in found], timed)
    design = partial(
        Design.of, timer=timer, baselines=partial(iter, baselines), measures={"round_time": timed}
    )
    designs = tuple(design(replace(it, name=f"front-{k}")) for k, it in enumerate(kept, start=1))
    notes = [f"A link's cost is {name!r} in the file's own unit, averaged over its directions."]
    if not transfer:
        notes.append("Messages are taken to cost nothing to send; transfer (--transfer) sets that.")
    return Front(
        points=designs,
        round_times=tuple(timed(it.gossip) for it in designs),
        baselines=baselines,
        cost=name,
        transfer=transfer,
        seconds=timer.seconds,
        status=timer.status,
        notes=(*notes, *timer.notes),
    )


def _undominated(gossips: list[Gossip], time_of: Callable[[Gossip], float]) -> Iterator[Gossip]:
    """Yield, from the quickest, each that has a lower noise gain than all before it."""
    lowest, gains = math.inf, {it: analyze(it).noise_gain or 0.0 for it in gossips}
    for gossip in sorted(gossips, key=lambda it: (time_of(it), gains[it])):
        if gains[gossip] < (1 - _WORTHWHILE) * lowest - 1e-12:
            lowest = gains[gossip]
            yield gossip


def _usual(network: Network, costs: Array, timer: TimeLimit) -> Iterator[tuple[str, Indices]]:
    """Yield the overlays that are built from costs alone, where the network has them."""
    from eigengossip.design.graphs.spanning import cheapest

    n, links = network.n, network.links
    yield "spanning tree", spanning_tree(network, costs)
    if n <= _RING_NODES and network.degrees().min() >= 2:
        ring = None
        with timer.stoppable():
            ring, _ = cheapest(n, links, costs, (2, 2), min(timer.remaining / 2, _RING_SECONDS))
        if ring is not None:
            yield "shortest ring", ring

    order, ranks = np.full((n, n), np.inf), np.argsort(np.argsort(costs, kind="stable"))
    order[tuple(links.T)] = order[tuple(links.T[::-1])] = ranks
    place, count = np.argsort(np.argsort(order, axis=1), axis=1), 0
    for k in _NEAREST:
        near = links[place[links, links[:, ::-1]].min(axis=1) < k]
        if count < len(near) < len(links) and not components(n, near).any():
            yield f"{k} nearest", near
            count = len(near)
    yield "all links", links
