"""Topologies times step sizes times seeds."""

import platform
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.metadata import version
from itertools import product

import numpy as np

from eigengossip.algorithms.names import algorithms
from eigengossip.files import PathLike
from eigengossip.gossip.build import Topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.several import several
from eigengossip.limits import MAX_SEED, choice, number, require_memory, whole
from eigengossip.problems.linear import logistic
from eigengossip.problems.metrics import checkpoints
from eigengossip.problems.task import Problem, require_problem
from eigengossip.simulation import store
from eigengossip.simulation.job import Job
from eigengossip.simulation.pool import available_cores, run_all
from eigengossip.simulation.results import Run, Sweep
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.version import __version__

DTYPES = ("float32", "float64")
MAX_RUNS = 10**5
_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 10, 50


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a simulation. ``sweep`` holds the runs that had finished."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(f"stopped after {len(sweep.runs)} runs")
        self.sweep = sweep


def simulate(
    topologies: Topology | list[Topology],
    problem: Problem | None = None,
    *,
    rounds: int = 2000,
    batch_size: int = 1,
    step_size: float | Iterable[float] | None = None,
    seeds: int | Iterable[int] = 1,
    algorithm: str = "dsgd",
    dtype: str = "float32",
    evaluations: int | None = None,
    threads: int | None = None,
    out: PathLike | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """Train on every topology with every step size and seed: ``x <- W (x - step_size g)``.

    A seed decides the partition, the minibatches and the draws of random gossip. Topologies of the
    same size meet the same minibatches, and the thread count changes no result.

    Parameters
    ----------
    topologies
        Anything that `topology` accepts, or a list of such things.
    problem
        From `logistic`, `ridge` or `quadratic`. The default is logistic regression on the digits.
    step_size
        One, or a grid. The default is a grid scaled to the problem.
    seeds
        How many, counted from 0, or the seeds themselves.
    evaluations
        The number of points on a curve after round 0. The default is one for each pass that the
        nodes together make over the data, from 10 to 50.
    threads
        The default is every core. Runs go side by side, and share out any threads that are left.
    out
        A folder for ``sweep.json``, ``curves.csv`` and ``summary.csv``. Results that are already
        there move to a subfolder.
    progress
        Called now and then with the rounds that are done and the rounds in all.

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
    rounds, batch_size = whole("rounds", rounds, 1, 10**12), whole("batch_size", batch_size)
    threads = available_cores() if threads is None else whole("threads", threads)
    method = algorithms(algorithm)[0]
    precision = np.dtype(choice("dtype", getattr(dtype, "__name__", dtype), DTYPES))
    seed_list, gossips = _seeds(seeds), several(topologies)
    problem = logistic() if problem is None else require_problem(problem)
    grid = problem.step_sizes() if step_size is None else _step_sizes(step_size)
    whole("The number of runs", len(gossips) * len(grid) * len(seed_list), 1, MAX_RUNS)
    if evaluations is None:
        passes = rounds * batch_size * min(g.n for g in gossips) // problem.evaluation_cost()
        evaluations = min(max(passes, _FEWEST_EVALUATIONS), _MOST_EVALUATIONS)
    points = checkpoints(rounds, whole("evaluations", evaluations, 1, 10**6))

    # Seeds vary slowest, so that a sweep that is stopped early still compares every topology.
    jobs = [
        Job(gossip, problem, method, step, seed, batch_size, precision, points)
        for seed, gossip, step in product(seed_list, gossips, grid)
    ]
    for job in jobs[: len(gossips) * len(grid) : len(grid)]:
        method.gossip(job.gossip)
        what = f"Simulating {job.gossip.name} with a batch size of {batch_size:,}"
        require_memory(job.memory(), what, "use fewer nodes or a smaller batch")
    folder = None if out is None else store.prepare(out)

    notes = [*problem.notes, *(f"{g.name}: {note}" for g in gossips for note in g.notes)]
    if step_size is None:
        notes.append(f"No step size was given, so the grid is {', '.join(map(str, grid))}.")
    analyses = {gossip.name: _analysis(gossip, notes) for gossip in gossips}
    settings = problem.settings() | {
        "rounds": rounds,
        "batch_size": batch_size,
        "step_sizes": grid,
        "seeds": seed_list,
        "dtype": precision.name,
        "evaluations": len(points) - 1,
    }
    finished: dict[int, Run] = {}

    def gather() -> Sweep:
        runs = tuple(finished[position] for position in sorted(finished))
        sweep = Sweep(settings, _versions(), analyses, runs, len(runs) == len(jobs), tuple(notes))
        if folder and runs and (earlier := store.save(sweep, folder)):
            return replace(sweep, notes=(*notes, f"Earlier results were moved to {earlier}."))
        return sweep

    try:
        run_all(jobs, threads, finished, progress)
    except KeyboardInterrupt:
        raise Interrupted(gather()) from None
    except Exception:
        gather()
        raise
    return gather()


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(whole("seeds", seeds, 1, MAX_RUNS)))
    return list(dict.fromkeys(whole("A seed", seed, 0, MAX_SEED) for seed in seeds))


def _step_sizes(given: float | Iterable[float]) -> list[float]:
    sizes = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return sorted({number("step_size", size, positive=True) for size in sizes})


def _analysis(gossip: Gossip, notes: list[str]) -> Analysis | None:
    try:
        return analyze(gossip)
    except (ValueError, MemoryError) as error:
        notes.append(f"{gossip.name} has no noise gain in the results. {error}")
        return None


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "scipy", "numba", "networkx")}
    return {"eigengossip": __version__, "python": platform.python_version(), **libraries}
