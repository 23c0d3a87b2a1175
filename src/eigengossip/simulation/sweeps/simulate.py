"""`simulate`, which lists the runs of a sweep, does them, and saves the results."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any

from eigengossip.algorithms.presets import Algorithms
from eigengossip.algorithms.step_schedules import Schedules
from eigengossip.gossip.building.build import Topology
from eigengossip.io.files import PathLike
from eigengossip.simulation.measures import MetricsLike
from eigengossip.simulation.storage.store import locked
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.sweeps.arguments import parse_arguments
from eigengossip.simulation.sweeps.grid import Grid
from eigengossip.simulation.sweeps.index import RunIndex
from eigengossip.simulation.sweeps.options import Problems, Values
from eigengossip.simulation.sweeps.pool import default_threads, run_here
from eigengossip.simulation.sweeps.remote import run_remotely
from eigengossip.timing.links import Links


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a simulation. ``sweep`` holds the runs that had finished."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(f"stopped after {len(sweep.runs)} runs")
        self.sweep = sweep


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
    metrics: MetricsLike | None = None,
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
        As in PyTorch's optimisers, whose defaults it has: 0.01 for ``adamw``, 0.1 for ``muon``,
        and otherwise 0. Unlike a problem's ``l2``, it is no part of the loss.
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
    runs = Grid(parse_arguments(locals()))
    with nullcontext() if out is None else locked(out) as folder:
        index = RunIndex(runs, folder, checkpoint_seconds)
        jobs = index.remaining()
        total = sum(job.recipe.rounds for job in jobs)

        def tick(done: int) -> None:
            index.refresh()
            if progress:
                progress(done, total)

        try:
            if jobs and executor is None:
                run_here(jobs, index, tick, threads or default_threads())
            elif jobs:
                run_remotely(jobs, index, tick, threads or 1, executor)
        except KeyboardInterrupt:
            raise Interrupted(index.save()) from None
        except Exception:
            with suppress(OSError):  # The first fault is the one to report.
                index.save()
            raise
        return index.save()
