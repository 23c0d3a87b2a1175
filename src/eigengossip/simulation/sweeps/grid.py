"""Topologies times algorithms times step sizes times seeds, checked and fingerprinted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from eigengossip.algorithms import presets
from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.step_schedules import Schedules, step_schedule
from eigengossip.core.limits import MAX_SEED, number, require_memory, whole
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.gossip_file import identity
from eigengossip.io.fingerprints import fingerprint
from eigengossip.problems.metrics import evaluation_rounds
from eigengossip.problems.task import Problem
from eigengossip.simulation.engines.choice import peak_memory
from eigengossip.simulation.faults.settings import Faults
from eigengossip.simulation.recipe import Recipe, dtype_of, weight_decay_of
from eigengossip.simulation.sweeps.job import Job

MAX_RUNS = 10**5
_CHEAP_WORK = 4 * 10**10  # parameters times examples, in evaluations that take a few seconds in all


class Cell(NamedTuple):
    """A topology with an algorithm: the recipe of its runs, but for their seeds and step sizes."""

    topology: str
    recipe: Recipe
    step_sizes: list[float]
    evaluated_at: list[int]
    fingerprint: str


@dataclass(frozen=True)
class Grid:
    """Every run of a sweep. ``settings`` are stored with its results."""

    cells: list[Cell]
    settings: dict[str, Any]

    @classmethod
    def of(
        cls,
        gossips: list[Gossip],
        algorithms: list[Algorithm],
        problem: Problem,
        *,
        rounds: int,
        batch_size: int,
        step_size: float | Iterable[float] | None,
        schedule: Schedules,
        weight_decay: float | None,
        seeds: int | Iterable[int],
        dtype: Any,
        evaluations: int | None,
        faults: list[Faults | None],
        stored: bool,
        local: bool,
    ) -> "Grid":
        """Check the arguments of `simulate`.

        Fingerprints cover the data only if runs are ``stored``, and memory matters only if they are
        ``local``.
        """
        rounds, batch_size = whole("rounds", rounds, 1, 10**12), whole("batch_size", batch_size)
        given = None if step_size is None else _step_sizes(step_size)
        usual = problem.step_sizes() if given is None else given
        grids = {a.name: a.step_sizes(usual) if given is None else given for a in algorithms}
        if evaluations is not None:
            evaluations = whole("evaluations", evaluations, 1, 10**6)
        shape, seed_list = step_schedule(schedule), _seeds(seeds)
        count = len(gossips) * len(faults) * sum(map(len, grids.values())) * len(seed_list)
        whole("The number of runs", count, 1, MAX_RUNS)
        precision = dtype_of(dtype)
        common = {"rounds": rounds, "batch_size": batch_size, "dtype": precision.name}
        decays = {a.name: weight_decay_of(a, weight_decay) for a in algorithms}
        data = problem.identity() if stored else None
        shared = {
            decay: fingerprint(data, common | {"weight_decay": decay}, shape)
            for decay in set(decays.values())
        }
        cells = []
        for topology, algorithm, fault in product(gossips, algorithms, faults):
            gossip, decay = algorithm.gossip(topology), decays[algorithm.name]
            if fault:
                Composed.of(algorithm).require_elastic(gossip)
                whole(f"The stragglers of {topology.name}", fault.stragglers, 0, gossip.n - 1)
            recipe = Recipe(
                gossip, 1, rounds, algorithm, shape, decay, 0, batch_size, precision, fault
            )
            if local:
                job = f"Simulating {topology.name} with a batch size of {batch_size:,}"
                require_memory(
                    peak_memory(problem, recipe), job, "use fewer nodes or a smaller batch"
                )
            who: tuple[Any, Any] = gossip.name, algorithm.name
            if stored:
                who = identity(gossip), presets.identity(algorithm, gossip)
            usual_count = _usual_evaluations(problem, rounds * batch_size * gossip.n)
            points = evaluation_rounds(
                rounds, evaluations or usual_count, recipe.parts.timing.every
            )
            key = fingerprint(shared[decay], points, *who, *([str(fault)] if fault else []))
            cells.append(Cell(topology.name, recipe, grids[algorithm.name], points, key))
        settings = problem.settings() | common
        settings |= {
            "weight_decay": next(iter(shared)) if len(shared) == 1 else decays,
            "step_schedule": getattr(schedule, "__name__", str(schedule)),
            "evaluations": evaluations,
            "algorithms": list(grids),
            "step_sizes": grids,
            "seeds": seed_list,
        }
        if any(faults):
            settings["faults"] = [str(fault or "none") for fault in faults]
        return cls(cells, settings)

    @property
    def fingerprint(self) -> str:
        """What tells this sweep from any other."""
        cells = [(cell.topology, cell.fingerprint, cell.step_sizes) for cell in self.cells]
        return fingerprint(cells, self.settings["seeds"])

    def describe_grids(self) -> str:
        """List the step sizes, with the algorithms that they are for if those differ in them."""
        users: dict[str, list[str]] = {}
        for name, sizes in self.settings["step_sizes"].items():
            users.setdefault(",".join(f"{size:g}" for size in sizes), []).append(name)
        if len(users) == 1:
            return next(iter(users))
        return "; ".join(f"{sizes} for {' and '.join(names)}" for sizes, names in users.items())

    def jobs(self) -> Iterator[tuple[Cell, Job]]:
        """Yield every run. A baseline has the same key under all topologies of one size.

        Seeds vary slowest, so that a sweep that is stopped early still compares every cell.
        """
        for seed, cell in product(self.settings["seeds"], self.cells):
            for step_size in cell.step_sizes:
                yield cell, self.job(cell, step_size, seed)

    def job(self, cell: Cell, step_size: float, seed: int) -> Job:
        """Return one run."""
        gossip = cell.recipe.gossip.reseeded(cell.recipe.gossip.seed + seed)
        recipe = replace(cell.recipe, gossip=gossip, step_size=step_size, seed=seed)
        return Job(fingerprint(cell.fingerprint, step_size, seed), recipe, cell.evaluated_at)


def _usual_evaluations(problem: Problem, examples: int) -> int:
    """Return as many as the training outweighs, up to 50: at least 3, and 8 if they are cheap."""
    cost = problem.evaluation_cost()
    fewest = min(max(_CHEAP_WORK // (cost * problem.footprint(1, 1)[0]), 3), 8)
    return min(max(examples // cost, fewest), 50)


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        return list(range(whole("seeds", seeds, 1, MAX_RUNS)))
    return list(dict.fromkeys(whole("A seed", seed, 0, MAX_SEED) for seed in seeds))


def _step_sizes(given: float | Iterable[float]) -> list[float]:
    sizes = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return sorted({number("step_size", size, positive=True) for size in sizes})
