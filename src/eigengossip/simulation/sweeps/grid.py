"""Topologies times algorithms times step sizes times seeds, checked and fingerprinted."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from eigengossip.algorithms import presets
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.step_schedules import StepSchedule, step_schedule
from eigengossip.core.limits import number, require_memory, whole
from eigengossip.gossip.formats.gossip_file import identity
from eigengossip.io.fingerprints import fingerprint
from eigengossip.problems import variants
from eigengossip.problems.metrics import evaluation_rounds
from eigengossip.problems.task import Problem
from eigengossip.simulation.engines.choice import peak_memory
from eigengossip.simulation.faults.settings import faults_of
from eigengossip.simulation.recipe import Recipe, weight_decay_of
from eigengossip.simulation.sweep import assumptions
from eigengossip.simulation.sweeps.arguments import Arguments
from eigengossip.simulation.sweeps.costs import costs_of
from eigengossip.simulation.sweeps.job import Job
from eigengossip.simulation.sweeps.options import MAX_RUNS, OF_RUNS, Variant, expanded, listed
from eigengossip.theory.stability import resolved

_CHEAP_WORK = 4 * 10**10  # parameters times examples, in evaluations that take a few seconds in all


class Cell(NamedTuple):
    """The runs of a variant, which differ from ``job`` in their seeds and step sizes alone.

    ``labels`` are the fields of their `Run` that training has no part in.
    """

    job: Job
    step_sizes: list[float]
    labels: dict[str, Any]


class Grid:
    """Every run of a sweep.

    Attributes
    ----------
    settings, notes, fingerprint
        As in `Sweep`.
    runs
        The cell and the job of each. A baseline has the same key under all topologies of one size.
    """

    def __init__(self, given: Arguments) -> None:
        self._given, options = given, given.grid | given.tune
        found, self.problems = expanded(
            given.topologies, given.algorithm, given.problem, options, shuffle=bool(given.epochs)
        )
        # Both of these read all the data, and most cells share them.
        self._usual_step_sizes = cache(lambda place: self.problems[place].step_sizes())
        self._problem_key = cache(self._fingerprint_problem)
        self.cells = list(map(self._cell, found))
        self._require_room()
        self.runs, self.settings = list(self._runs()), self._settings()
        self.notes = assumptions(given.topologies, self.problems[0])
        if given.step_size is None and "step_size" not in given.grid:
            self.notes.append(f"No step size was given, so the grid is {self._step_size_text()}.")
        cells = [(it.labels["topology"], it.job.key, it.step_sizes) for it in self.cells]
        judged = map(self.settings.get, ("grid", "tune", "tune_by", "target"))
        self.fingerprint = fingerprint(cells, given.seeds, *filter(None, judged))

    def _cell(self, variant: Variant) -> Cell:
        varied = {key: value for key, value in variant.options.items() if key in OF_RUNS}
        own = Arguments(**vars(self._given) | {"faults": "none"} | varied)
        problem = self.problems[variant.problem]
        recipe, epoch = _recipe(variant, problem, own)
        if own.executor is None:
            what = f"Simulating {variant.gossip.name} with a batch size of {recipe.batch_size:,}"
            require_memory(peak_memory(problem, recipe), what, "use fewer nodes or a smaller batch")
        count = own.evaluations or _usual_evaluations(problem, recipe)
        points = evaluation_rounds(recipe.rounds, count, recipe.parts.timing.every)
        stop_at = own.target if own.stop_at_target else None
        job = Job("", recipe, points, variant.problem, own.metrics, stop_at, own.keep_parameters)
        if own.step_size is None:
            sizes = recipe.algorithm.step_sizes(self._usual_step_sizes(variant.problem))
        else:
            sizes = sorted({number("step_size", it, positive=True) for it in listed(own.step_size)})
        labels = {
            "topology": variant.gossip.name,
            "trained_on": recipe.gossip.name,
            "options": variant.options,
            "given": variant.given if variant.options else (),
            "outer": recipe.parts.outer and recipe.parts.outer.rule,
            "rounds_per_epoch": epoch,
        }
        return Cell(replace(job, key=self._key(job)), sizes, labels | costs_of(job, problem, own))

    def _key(self, job: Job) -> str:
        """Return a cell's fingerprint. If its runs are not stored, names tell it from the rest."""
        recipe, faults = job.recipe, str(job.recipe.faults or "")
        base = self._problem_key(
            job.problem, recipe.rounds, recipe.batch_size, recipe.weight_decay, recipe.schedule
        )
        if self._given.out is None:
            method = [recipe.gossip.name, recipe.algorithm.name]
        else:
            method = [identity(recipe.gossip), presets.identity(recipe.algorithm)]
        optional = filter(None, (faults, job.stop_at, job.measures))
        return fingerprint(base, job.evaluated_at, *method, *optional)

    def _fingerprint_problem(
        self, place: int, rounds: int, batch: int, decay: float, schedule: StepSchedule
    ) -> str:
        data = place if self._given.out is None else self.problems[place].identity()
        own = {"rounds": rounds, "batch_size": batch, "dtype": self._given.dtype.name}
        return fingerprint(data, own | {"weight_decay": decay}, schedule)

    def _require_room(self) -> None:
        counts = [len(cell.step_sizes) * len(self._given.seeds) for cell in self.cells]
        whole("The number of runs", sum(counts), 1, MAX_RUNS)
        if self._given.keep_parameters:
            numbers = sum(
                count * self.problems[job.problem].footprint(job.recipe.gossip.n, 1)[0]
                for count, (job, *_) in zip(counts, self.cells, strict=True)
            )
            size = numbers * self._given.dtype.itemsize
            require_memory(size, "Keeping all parameters", "keep fewer runs")

    def _runs(self) -> Iterator[tuple[Cell, Job]]:
        """Vary the seeds slowest, so that a sweep that stops early still compares every cell."""
        for seed, cell in product(self._given.seeds, self.cells):
            template = cell.job.recipe
            gossip = template.gossip.reseeded(template.gossip.seed + seed)
            for step_size in cell.step_sizes:
                recipe = replace(template, gossip=gossip, step_size=step_size, seed=seed)
                key = fingerprint(cell.job.key, step_size, seed)
                yield cell, replace(cell.job, key=key, recipe=recipe)

    def _settings(self) -> dict[str, Any]:
        """Return the settings as they are stored. Those that a grid varies are its first cell's."""
        given, first = self._given, self.cells[0].job.recipe
        decays = {job.recipe.algorithm.name: job.recipe.weight_decay for job, *_ in self.cells}
        step_sizes = {job.recipe.algorithm.name: sizes for job, sizes, _ in self.cells}
        settings = self.problems[0].settings() | {
            "rounds": first.rounds,
            "batch_size": first.batch_size,
            "dtype": first.dtype.name,
            "weight_decay": first.weight_decay if len(set(decays.values())) == 1 else decays,
            "step_schedule": getattr(given.step_schedule, "__name__", str(given.step_schedule)),
            "evaluations": given.evaluations,
            "algorithms": list(step_sizes),
            "step_sizes": step_sizes,
        }
        optional = {
            "epochs": given.epochs,
            "metrics": list(given.metrics),
            "stop_at_target": bool(given.stop_at_target),
            "seeds": given.seeds,
            "grid": given.grid,
            "tune": given.tune,
            "target": given.target and str(given.target),
            "tune_by": given.tune_by != "train_loss" and given.tune_by,
        }
        return settings | {key: value for key, value in optional.items() if value}

    def _step_size_text(self) -> str:
        """List the step sizes, with the algorithms that they are for if those differ in them."""
        users: dict[str, list[str]] = {}
        for name, sizes in self.settings["step_sizes"].items():
            users.setdefault(",".join(f"{size:g}" for size in sizes), []).append(name)
        if len(users) == 1:
            return next(iter(users))
        return "; ".join(f"{sizes} for {' and '.join(names)}" for sizes, names in users.items())


def _recipe(variant: Variant, problem: Problem, own: Arguments) -> tuple[Recipe, float]:
    """Return a variant's recipe, and the rounds of an epoch if those are counted."""
    algorithm, schedule, epoch = variant.algorithm, step_schedule(own.step_schedule), math.nan
    gossip, batch = algorithm.gossip(variant.gossip), whole("batch_size", own.batch_size)
    rounds = 2000 if own.rounds is None else own.rounds
    if own.epochs is not None:
        epoch = variants.examples_in_epoch(problem) / (gossip.n * batch)
        rounds = math.ceil(number("epochs", own.epochs, positive=True, most=10**9) * epoch)
        schedule = schedule.stretched(epoch)
    if faults := faults_of(own.faults):
        Composed.of(algorithm).require_elastic(gossip)
        whole(f"The stragglers of {variant.gossip.name}", faults.stragglers, 0, gossip.n - 1)
    rounds, decay = whole("rounds", rounds, 1, 10**12), weight_decay_of(algorithm, own.weight_decay)
    algorithm = resolved(algorithm, gossip)
    recipe = Recipe(gossip, 1, rounds, algorithm, schedule, decay, 0, batch, own.dtype, faults)
    return recipe, epoch


def _usual_evaluations(problem: Problem, recipe: Recipe) -> int:
    """Return as many as the training outweighs, up to 50: at least 3, and 8 if they are cheap."""
    cost, examples = problem.evaluation_cost(), recipe.rounds * recipe.batch_size * recipe.gossip.n
    fewest = min(max(_CHEAP_WORK // (cost * problem.footprint(1, 1)[0]), 3), 8)
    return min(max(examples // cost, fewest), 50)
