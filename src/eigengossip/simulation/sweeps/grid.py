"""Topologies times algorithms times step sizes times seeds, checked and fingerprinted."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from eigengossip.algorithms import presets
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.step_schedules import Schedules, StepSchedule, step_schedule
from eigengossip.core.limits import MAX_SEED, number, require_memory, whole
from eigengossip.gossip.formats.gossip_file import identity
from eigengossip.io.fingerprints import fingerprint
from eigengossip.problems import variants
from eigengossip.problems.metrics import evaluation_rounds
from eigengossip.problems.task import Problem
from eigengossip.simulation.costs import costs_of
from eigengossip.simulation.engines.choice import peak_memory
from eigengossip.simulation.faults.settings import faults_of
from eigengossip.simulation.measures import Measures
from eigengossip.simulation.recipe import Recipe, dtype_of, weight_decay_of
from eigengossip.simulation.sweeps.job import Job
from eigengossip.simulation.sweeps.options import MAX_RUNS, OF_RUNS, Variant
from eigengossip.simulation.targets import Target
from eigengossip.theory.stability import resolved
from eigengossip.timing.rounds import Machines

_CHEAP_WORK = 4 * 10**10  # parameters times examples, in evaluations that take a few seconds in all


@dataclass(frozen=True)
class Settings:
    """The arguments of `simulate` that hold for every run, but for the options of its grid."""

    rounds: int
    epochs: float | None
    batch_size: int
    step_size: float | Iterable[float] | None
    step_schedule: Schedules
    weight_decay: float | None
    dtype: Any
    evaluations: int | None
    measures: Measures
    stop_at: Target | None
    keep_parameters: bool
    machines: Callable[[Problem, int], Machines] | None
    faults: str = "none"


class Cell(NamedTuple):
    """A variant: a job but for its seed and its step size, and what its runs are labelled with."""

    job: Job
    step_sizes: list[float]
    labels: dict[str, Any]

    @property
    def recipe(self) -> Recipe:
        """That of its runs, but for their seeds and step sizes."""
        return self.job.recipe


@dataclass(frozen=True)
class Grid:
    """Every run of a sweep. ``settings`` are stored with its results."""

    cells: list[Cell]
    problems: list[Problem]
    settings: dict[str, Any]

    @classmethod
    def of(
        cls,
        listed: list[Variant],
        problems: list[Problem],
        common: Settings,
        *,
        seeds: int | Iterable[int],
        stored: bool,
        local: bool,
    ) -> "Grid":
        """Check the arguments of `simulate`.

        Fingerprints cover the data only if runs are ``stored``, and memory matters only if they are
        ``local``.
        """
        if common.evaluations is not None:
            whole("evaluations", common.evaluations, 1, 10**6)
        seed_list, cells, kept = _seeds(seeds), [], 0
        usual = cache(lambda place: problems[place].step_sizes())

        @cache
        def shared(place: int, rounds: int, batch: int, decay: float, shape: StepSchedule) -> str:
            own = {"rounds": rounds, "batch_size": batch, "dtype": dtype_of(common.dtype).name}
            data = problems[place].identity() if stored else place
            return fingerprint(data, own | {"weight_decay": decay}, shape)

        for variant in listed:
            own = replace(common, **{k: v for k, v in variant.options.items() if k in OF_RUNS})
            problem, place = problems[variant.problem], variant.problem
            recipe, epoch = _recipe(variant, problem, own)
            n, rounds, batch = recipe.gossip.n, recipe.rounds, recipe.batch_size
            if local:
                what = f"Simulating {variant.gossip.name} with a batch size of {batch:,}"
                remedy = "use fewer nodes or a smaller batch"
                require_memory(peak_memory(problem, recipe), what, remedy)
            count = own.evaluations or _usual_evaluations(problem, rounds * batch * n)
            points = evaluation_rounds(rounds, count, recipe.parts.timing.every)
            base = shared(place, rounds, batch, recipe.weight_decay, recipe.schedule)
            key = fingerprint(base, points, *_identities(recipe, own, stored))
            job = Job(key, recipe, points, place, own.measures, own.stop_at, own.keep_parameters)
            if own.step_size is None:
                sizes = recipe.algorithm.step_sizes(usual(place))
            else:
                sizes = _step_sizes(own.step_size)
            cells.append(Cell(job, sizes, _labels(variant, problem, own, job, epoch)))
            kept += len(sizes) * problem.footprint(n, 1)[0] * recipe.dtype.itemsize
        count = sum(len(cell.step_sizes) for cell in cells) * len(seed_list)
        whole("The number of runs", count, 1, MAX_RUNS)
        if common.keep_parameters:
            require_memory(kept * len(seed_list), "Keeping all parameters", "keep fewer runs")
        return cls(cells, problems, _described(cells, problems[0], common) | {"seeds": seed_list})

    @property
    def fingerprint(self) -> str:
        """What tells this sweep from any other."""
        cells = [(it.labels["topology"], it.job.key, it.step_sizes) for it in self.cells]
        more = [
            self.settings[key]
            for key in ("grid", "tune", "tune_by", "target")
            if key in self.settings
        ]
        return fingerprint(cells, self.settings["seeds"], *more)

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
            gossip = cell.recipe.gossip.reseeded(cell.recipe.gossip.seed + seed)
            for step_size in cell.step_sizes:
                recipe = replace(cell.recipe, gossip=gossip, step_size=step_size, seed=seed)
                key = fingerprint(cell.job.key, step_size, seed)
                yield cell, replace(cell.job, key=key, recipe=recipe)


def _recipe(variant: Variant, problem: Problem, own: Settings) -> tuple[Recipe, float]:
    """Return a variant's recipe, and the rounds of an epoch if those are counted."""
    algorithm, schedule, epoch = variant.algorithm, step_schedule(own.step_schedule), math.nan
    gossip, batch_size = algorithm.gossip(variant.gossip), whole("batch_size", own.batch_size)
    rounds = own.rounds
    if own.epochs is not None:
        epoch = variants.examples_in_epoch(problem) / (gossip.n * batch_size)
        rounds = math.ceil(number("epochs", own.epochs, positive=True, most=10**9) * epoch)
        schedule = schedule.stretched(epoch)
    if faults := faults_of(own.faults):
        Composed.of(algorithm).require_elastic(gossip)
        whole(f"The stragglers of {variant.gossip.name}", faults.stragglers, 0, gossip.n - 1)
    rounds, decay = whole("rounds", rounds, 1, 10**12), weight_decay_of(algorithm, own.weight_decay)
    algorithm, dtype = resolved(algorithm, gossip), dtype_of(own.dtype)
    return Recipe(
        gossip, 1, rounds, algorithm, schedule, decay, 0, batch_size, dtype, faults
    ), epoch


def _identities(recipe: Recipe, own: Settings, stored: bool) -> list[Any]:
    """Return the rest of a run's key. Within one sweep, names are enough."""
    gossip, faults = recipe.gossip, str(recipe.faults or "")
    if not stored:
        return [gossip.name, recipe.algorithm.name, faults]
    more = filter(None, (faults, own.stop_at, own.measures))
    return [identity(gossip), presets.identity(recipe.algorithm), *more]


def _labels(
    variant: Variant, problem: Problem, own: Settings, job: Job, epoch: float
) -> dict[str, Any]:
    """Return the fields of a `Run` that training has no part in."""
    recipe, outer = job.recipe, job.recipe.parts.outer
    machines = own.machines and own.machines(problem, recipe.gossip.n)
    return {
        "topology": variant.gossip.name,
        "trained_on": recipe.gossip.name,
        "options": variant.options,
        "given": variant.given if variant.options else (),
        "outer": outer and outer.rule,
        "modelled_seconds": math.nan,
        "rounds_per_epoch": epoch,
    } | costs_of(recipe, job.evaluated_at, machines)


def _described(cells: list[Cell], problem: Problem, common: Settings) -> dict[str, Any]:
    """Return the settings as they are stored. Those that a grid varies are of its first cell."""
    first, decays = (
        cells[0].recipe,
        {it.recipe.algorithm.name: it.recipe.weight_decay for it in cells},
    )
    grids = {it.recipe.algorithm.name: it.step_sizes for it in cells}
    schedule = common.step_schedule
    settings = problem.settings() | {
        "rounds": first.rounds,
        "batch_size": first.batch_size,
        "dtype": first.dtype.name,
        "weight_decay": first.weight_decay if len(set(decays.values())) == 1 else decays,
        "step_schedule": getattr(schedule, "__name__", str(schedule)),
        "evaluations": common.evaluations,
        "algorithms": list(grids),
        "step_sizes": grids,
    }
    more = {
        "epochs": common.epochs,
        "metrics": list(common.measures),
        "stop_at_target": bool(common.stop_at),
    }
    return settings | {key: value for key, value in more.items() if value}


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
