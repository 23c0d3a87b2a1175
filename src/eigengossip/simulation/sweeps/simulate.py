"""The one way to train."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.presets import Algorithms, algorithms
from eigengossip.algorithms.step_schedules import Schedules
from eigengossip.core.limits import number, whole
from eigengossip.gossip.building.build import Topology
from eigengossip.gossip.building.several import several
from eigengossip.gossip.core import Gossip
from eigengossip.io.files import PathLike
from eigengossip.problems.linear import logistic
from eigengossip.problems.metrics import NAMES
from eigengossip.problems.task import Problem
from eigengossip.simulation.faults.settings import faults_of
from eigengossip.simulation.measures import Wanted, measures_of
from eigengossip.simulation.storage.folder import holding
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.sweeps.grid import Grid, Settings
from eigengossip.simulation.sweeps.index import RunIndex
from eigengossip.simulation.sweeps.options import Problems, Values, expanded, values_of
from eigengossip.simulation.sweeps.pool import default_threads, run_here
from eigengossip.simulation.sweeps.remote import require_executor, run_remotely
from eigengossip.simulation.targets import COSTS, Target, criterion
from eigengossip.timing.links import Links
from eigengossip.timing.rounds import Machines, machines_of


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a simulation. ``sweep`` holds the runs that had finished."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(f"stopped after {len(sweep.runs)} runs")
        self.sweep = sweep


def assumptions(gossips: list[Gossip], problem: Problem | None) -> list[str]:
    """Return what was assumed in reading the inputs."""
    notes = [f"{gossip.name}: {note}" for gossip in gossips for note in gossip.notes]
    return [*(problem.notes if problem else ()), *notes]


def simulate(
    topologies: Topology | list[Topology],
    problem: Problems | None = None,
    *,
    algorithm: Algorithms = "dsgd",
    rounds: int | None = None,
    batch_size: int = 1,
    step_size: float | Iterable[float] | None = None,
    step_schedule: Schedules = "constant",
    weight_decay: float | None = None,
    seeds: int | Iterable[int] = 1,
    dtype: str = "float32",
    evaluations: int | None = None,
    threads: int | None = None,
    executor: Any = None,
    out: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    progress: Callable[[int, int], None] | None = None,
    faults: str | Iterable[str] | None = None,
    epochs: float | None = None,
    metrics: Wanted | None = None,
    keep_parameters: bool = False,
    grid: Values | None = None,
    tune: Values | None = None,
    tune_by: str = "train_loss",
    target: str | None = None,
    stop_at_target: bool = False,
    links: Links | None = None,
    compute: float | str | None = None,
    parameters: int | None = None,
) -> Sweep:
    """Train on every topology with every algorithm, step size and seed.

    A seed decides the partition, the minibatches and the draws of random gossip. Topologies of the
    same size meet the same minibatches.

    Parameters
    ----------
    topologies
        Anything that `topology` accepts, or a list of such things, or a dictionary of them by name.
    problem
        From `logistic`, `ridge`, `quadratic`, `objective` or `eigengossip.torch`, or a function
        that makes one from options of the grid. The default is logistic regression on the digits.
    rounds, epochs
        The length of a run: by default 2,000 rounds. An epoch is a pass of all nodes together over
        their examples, without replacement. With ``epochs``, a named schedule counts those too.
    algorithm
        A name with any options, as in ``"momentum,beta=0.95"``, or an `Algorithm`, or several.
    step_size
        One, or a grid. The default is a grid scaled to the problem and the algorithm.
    step_schedule
        ``constant``, ``linear``, ``cosine``, ``inverse`` or ``step``, with options such as
        ``warmup=100``; or a function from the round to a factor on the step size.
    weight_decay
        As in PyTorch's optimisers, whose defaults it has: 0.01 for ``adamw``, and otherwise 0.
        Unlike a problem's ``l2``, it is no part of the loss.
    seeds
        How many, counted from 0, or the seeds themselves.
    evaluations
        The number of points on a curve after round 0. The default is from 3 to 50, by how long
        the run is beside an evaluation.
    threads
        The default is every core, or ``OMP_NUM_THREADS``. On an executor it is the threads of each
        run, by default 1.
    executor
        Where to run instead: a `concurrent.futures.Executor`, a Dask client, or the address of a
        Dask scheduler.
    out
        A folder for the results. Runs that it holds for the same settings are not done again, and
        the tables of another sweep move to a subfolder.
    checkpoint_seconds
        How much work a run does between saves of its state into ``out``.
    progress
        Called now and then with the rounds that are done and the rounds in all.
    faults
        Nodes that leave, return and lag, as in ``"uptime=200,downtime=50,stragglers=1"``. Give
        several, of which ``"none"`` may be one, to compare them.
    metrics
        More to measure: ``gradient_norm``, ``node_accuracy``, ``distance_to_optimum``, and
        functions of the ``(n, d)`` parameters, as in ``["gradient_norm", {"norm": function}]``.
    keep_parameters
        Give each run its final `Run.parameters`.
    grid, tune
        Values for options of the algorithms, the topologies, the problem or the run, as in
        ``{"every": [10, 50], "n": [16, 64], "alpha": [0.1, 1]}``. Each point of ``grid`` is a row
        of the results, and each row takes its best values of ``tune`` and of the step size.
    tune_by
        The final metric, or the cost of the target, whose mean over seeds decides what is best. An
        accuracy is maximised, and so is any other that is written as ``max:NAME``.
    target, stop_at_target
        As in ``"train_loss<0.1"`` or ``"test_accuracy>0.9"``, for the columns ``rounds_to_target``,
        ``bytes_to_target`` and ``seconds_to_target``; and whether a run ends there.
    links, compute, parameters
        As for `seconds_per_round`, to model the time. The default size is the model's own.

    Raises
    ------
    Interrupted
        On Ctrl-C, after the finished runs have been saved.

    Examples
    --------
    >>> sweep = simulate(["ring:16", "complete:16"], rounds=200, step_size=[0.3, 1], seeds=2)
    >>> [(row.topology, row.step_size, row.consensus_error > 0) for row in sweep.summary()]
    [('ring:16', 1.0, True), ('complete:16', 1.0, False)]
    """
    threads = None if threads is None else whole("threads", threads)
    number("checkpoint_seconds", checkpoint_seconds)
    gossips, methods = several(topologies), algorithms(algorithm)
    problem = logistic() if problem is None else problem
    if executor is not None:
        require_executor(executor)
    if rounds is not None and epochs is not None:
        raise ValueError("A run is counted in rounds or in epochs; give one of them.")
    rows, tuned = values_of(grid, problem), values_of(tune, problem)
    if faults:
        listed = [faults] if isinstance(faults, str) or not isinstance(faults, Iterable) else faults
        rows["faults"] = list(dict.fromkeys(str(faults_of(it) or "none") for it in listed))
    twice = rows.keys() & tuned.keys() or (
        step_size is not None and {"step_size"} & {*rows, *tuned}
    )
    if twice:
        raise ValueError(f"{min(twice)} has two lists of values; keep one.")
    step_size = tuned.pop("step_size", step_size)

    measures = measures_of(metrics)
    if clash := measures.keys() & {*rows, *tuned}:
        raise ValueError(f"{min(clash)} is a metric and an option; call your metric otherwise.")
    goal = None if target is None else Target.parse(target, [*NAMES, *measures])
    if not goal and (stop_at_target or "target" in str(tune_by).lower()):
        raise ValueError("There is no target; give one, as in train_loss<0.1.")
    criterion(tune_by, [*NAMES, *measures, *COSTS[: 3 if links else 2]])
    common = Settings(
        rounds=2000 if rounds is None else rounds,
        epochs=epochs,
        batch_size=batch_size,
        step_size=step_size,
        step_schedule=step_schedule,
        weight_decay=weight_decay,
        dtype=dtype,
        evaluations=evaluations,
        measures=measures,
        stop_at=goal if stop_at_target else None,
        keep_parameters=bool(keep_parameters),
        machines=_machines(links, compute, parameters),
    )
    variants, problems = expanded(gossips, methods, problem, rows | tuned, shuffle=bool(epochs))
    options = {"seeds": seeds, "stored": out is not None, "local": executor is None}
    runs = Grid.of(variants, problems, common, **options)  # type: ignore[arg-type]
    judged = {"grid": rows, "tune": tuned, "target": goal and str(goal)}
    judged["tune_by"] = None if tune_by == "train_loss" else tune_by
    runs.settings.update({key: value for key, value in judged.items() if value})
    notes = assumptions(gossips, problems[0])
    if step_size is None and "step_size" not in rows:
        notes.append(f"No step size was given, so the grid is {runs.describe_grids()}.")

    with nullcontext() if out is None else holding(out, checkpoint_seconds) as folder:
        index = RunIndex(runs, folder, notes)
        jobs = index.open()
        total = sum(job.recipe.rounds for job in jobs)

        def tick(done: int) -> None:
            index.refresh()
            if progress:
                progress(done, total)

        try:
            if jobs and executor is None:
                run_here(jobs, problems, index, threads or default_threads(), tick)
            elif jobs:
                run_remotely(jobs, problems, index, threads or 1, tick, executor)
        except KeyboardInterrupt:
            raise Interrupted(index.save()) from None
        except Exception:
            with suppress(OSError):  # The first fault is the one to report.
                index.save()
            raise
        return index.save()


def _machines(
    links: Links | None, compute: float | str | None, parameters: int | None
) -> Callable[[Problem, int], Machines] | None:
    """Return what gives the machines for a problem on so many nodes, if there are links."""
    if (links is None) != (compute is None) or (parameters and links is None):
        raise ValueError("To model the time, give both links and compute, such as 25ms.")
    if links is None or compute is None:
        return None

    def machines(problem: Problem, n: int) -> Machines:
        size = parameters or problem.task(n, 0, 1, np.dtype(np.float32)).start().shape[1]
        layout = Layout() if parameters else getattr(problem, "layout", Layout())
        return replace(machines_of(links, size, compute), layout=layout)

    return machines
