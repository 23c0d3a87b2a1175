"""What the rounds of a run cost, where some cost more than others."""

from dataclasses import replace
from typing import Any

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.gossip.scripted import Scripted
from eigengossip.simulation.recipe import Recipe
from eigengossip.timing.rounds import Machines

_MOST_TURNS = 10**6


def costs_of(recipe: Recipe, points: list[int], machines: Machines | None) -> dict[str, Any]:
    """Return the fields of a `Run` that give its bytes and seconds at some rounds."""
    schedule, gap, found = recipe.gossip.schedule, recipe.traffic.gap, dict[str, Any]()
    period = _MOST_TURNS if isinstance(schedule, Scripted) else schedule.period or 1
    turns = range(min(period, recipe.rounds // gap + 1)) if period > 1 else ()

    def in_rounds(totals: Array) -> tuple[float, ...]:
        """Return for each point how many mean rounds cost as much, given the sums of the turns."""
        cycles, rest = np.divmod(np.divide(points, gap), period)
        within = np.interp(rest, np.arange(len(totals) + 1), np.append(0, totals))
        rounds = gap * (cycles * period + within)
        return () if np.allclose(rounds, points, 1e-3) else tuple(rounds.tolist())

    if turns and (mean := recipe.gossip.n * schedule.degrees().messages):
        counts = [recipe.traffic.hop(turn).degrees()[0] for turn in turns]
        found["rounds_of_bytes"] = in_rounds(np.cumsum(counts) / mean)
    if machines:
        machines = _without_stragglers(machines, recipe.faults.stragglers if recipe.faults else 0)
        found["modelled_seconds"] = pace = machines.seconds_per_round(
            recipe.gossip, recipe.algorithm
        )
        if turns:
            clocks = machines.seconds_of_turns(recipe.gossip, recipe.algorithm, len(turns))
            mean = clocks[-1] / period if len(turns) == period else pace * gap
            found["rounds_of_seconds"] = in_rounds(clocks / mean)
    return found


def _without_stragglers(machines: Machines, count: int) -> Machines:
    """Take the slowest sites for the stragglers, for which nobody waits."""
    if not count:
        return machines
    least = sorted(site.speed for site in machines.links.sites)[count]
    sites = tuple(replace(it, speed=max(it.speed, least)) for it in machines.links.sites)
    return replace(machines, links=replace(machines.links, sites=sites))
