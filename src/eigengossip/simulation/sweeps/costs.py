"""What the rounds of a run cost, where some cost more than others."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from eigengossip.algorithms.layout import Layout
from eigengossip.core.arrays import Array
from eigengossip.gossip.schedules.scripted import Scripted
from eigengossip.problems.task import Problem
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.sweeps.arguments import Arguments
from eigengossip.simulation.sweeps.job import Job
from eigengossip.timing.rounds import Machines, machines_of

_MOST_TURNS = 10**6


def costs_of(job: Job, problem: Problem, given: Arguments) -> dict[str, Any]:
    """Return the fields of a `Run` that give its bytes and seconds at each evaluation."""
    recipe, points = job.recipe, job.evaluated_at
    found: dict[str, Any] = {"modelled_seconds": math.nan, "rounds_of_seconds": ()}
    schedule, gap = recipe.gossip.schedule, recipe.traffic.gap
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
    if given.links is not None:
        machines = _machines(recipe, problem, given)
        found["modelled_seconds"] = pace = machines.seconds_per_round(
            recipe.gossip, recipe.algorithm
        )
        if turns:
            clocks = machines.seconds_of_turns(recipe.gossip, recipe.algorithm, len(turns))
            mean = clocks[-1] / period if len(turns) == period else pace * gap
            found["rounds_of_seconds"] = in_rounds(clocks / mean)
    return found


def _machines(recipe: Recipe, problem: Problem, given: Arguments) -> Machines:
    """Return those on the sweep's links. The slowest are the stragglers, for which nobody waits."""
    size, layout = given.parameters, Layout()
    if not size:
        size = problem.task(recipe.gossip.n, 0, 1, np.dtype(np.float32)).start().shape[1]
        layout = getattr(problem, "layout", layout)
    machines = replace(machines_of(given.links, size, given.compute), layout=layout)
    if not (recipe.faults and recipe.faults.stragglers):
        return machines
    least = sorted(site.speed for site in machines.links.sites)[recipe.faults.stragglers]
    sites = tuple(replace(it, speed=max(it.speed, least)) for it in machines.links.sites)
    return replace(machines, links=replace(machines.links, sites=sites))
