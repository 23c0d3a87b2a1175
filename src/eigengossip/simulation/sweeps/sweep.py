"""The one way to train."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any

from eigengossip.algorithms.presets import Algorithms, algorithms
from eigengossip.algorithms.step_schedules import Schedules
from eigengossip.core.limits import number, whole
from eigengossip.gossip.build import Topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.several import several
from eigengossip.io.files import PathLike
from eigengossip.problems.linear import logistic
from eigengossip.problems.task import Problem, require_problem
from eigengossip.simulation.faults.settings import faults_of
from eigengossip.simulation.results import Sweep
from eigengossip.simulation.storage.folder import holding
from eigengossip.simulation.sweeps.grid import Grid
from eigengossip.simulation.sweeps.index import RunIndex
from eigengossip.simulation.sweeps.pool import available_cores, run_here
from eigengossip.simulation.sweeps.remote import require_executor, run_remotely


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
    problem: Problem | None = None,
    *,
    algorithm: Algorithms = "dsgd",
    rounds: int = 2000,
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
) -> Sweep:
    """Train on every topology with every algorithm, step size and seed.

    A seed decides the partition, the minibatches and the draws of random gossip. Topologies of the
    same size meet the same minibatches.

    Parameters
    ----------
    topologies
        Anything that `topology` accepts, or a list of such things, or a dictionary of them by name.
    problem
        From `logistic`, `ridge`, `quadratic` or `eigengossip.torch`. The default is logistic
        regression on the digits.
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
        The default is every core. On an executor it is the threads of each run, by default 1.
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
    problem = logistic() if problem is None else require_problem(problem)
    if executor is not None:
        require_executor(executor)
    grid = Grid.of(
        gossips,
        methods,
        problem,
        rounds=rounds,
        batch_size=batch_size,
        step_size=step_size,
        schedule=step_schedule,
        weight_decay=weight_decay,
        seeds=seeds,
        dtype=dtype,
        evaluations=evaluations,
        faults=faults_of(faults),
        stored=out is not None,
        local=executor is None,
    )
    notes = assumptions(gossips, problem)
    if step_size is None:
        notes.append(f"No step size was given, so the grid is {grid.describe_grids()}.")

    with nullcontext() if out is None else holding(out, checkpoint_seconds) as folder:
        index = RunIndex(grid, folder, notes)
        jobs = index.open()

        def tick(done: int) -> None:
            index.refresh()
            if progress:
                progress(done, len(jobs) * rounds)

        try:
            if jobs and executor is None:
                run_here(jobs, problem, index, threads or available_cores(), tick)
            elif jobs:
                run_remotely(jobs, problem, index, threads or 1, tick, executor)
        except KeyboardInterrupt:
            raise Interrupted(index.save()) from None
        except Exception:
            with suppress(OSError):  # The first fault is the one to report.
                index.save()
            raise
        return index.save()
