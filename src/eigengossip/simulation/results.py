"""What a simulation returns."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigengossip.algorithms.rules.dsgd import AllReduce, LocalSGD, NoCommunication
from eigengossip.io.display import html_table, picked
from eigengossip.problems.metrics import NAMES, Curve
from eigengossip.spectral.estimate import Estimate, mean_of
from eigengossip.theory.analysis import Analysis

BASELINES = (AllReduce.label, LocalSGD.label, NoCommunication.label)


@dataclass(frozen=True, eq=False)
class Run:
    """One topology trained with one algorithm, one step size and one seed.

    Attributes
    ----------
    trained_on
        The name of the gossip that it used: the topology, unless the algorithm is a baseline.
    status
        ``ok`` or ``diverged``. A diverged run stops at the first evaluation that shows it.
    engine
        ``fused`` or ``stepwise``, or how PyTorch held the nodes.
    bytes_per_round
        What a node sends in a round: its messages of all rounds, times its mean of neighbours.
    training_seconds, evaluation_seconds
        Wall time, without compilation.
    faults
        Those that it was simulated with, if any.
    """

    topology: str
    algorithm: str
    trained_on: str
    nodes: int
    step_size: float
    seed: int
    status: str
    engine: str
    bytes_per_round: float
    training_seconds: float
    evaluation_seconds: float
    curve: Curve
    faults: str = ""


@dataclass(frozen=True)
class Summary:
    """One topology and algorithm at its best step size: the one with the lowest final train loss.

    A step size at which any seed diverged cannot be the best. If none is left, the status is
    ``diverged``, the step size is the smallest tried, and the metrics are NaN.

    Attributes
    ----------
    noise_gain, noise_gain_error, gap_bound
        The `Analysis` of the gossip that it trained on, without any faults.
    train_loss, node_loss, consensus_error, test_accuracy, test_loss
        The final `Metrics`, averaged over seeds. Each has a standard error, NaN for one seed.
    seconds_per_round
        Wall time of training alone, in one run.
    diverged_step_sizes
        The step sizes at which a seed diverged.
    grid_edge
        ``smallest`` or ``largest`` if the best step size is that of several tried, else None.
    """

    topology: str
    algorithm: str
    trained_on: str
    nodes: int
    noise_gain: float | None
    noise_gain_error: float | None
    gap_bound: float | None
    step_size: float
    status: str
    seeds: int
    train_loss: float
    train_loss_stderr: float
    node_loss: float
    node_loss_stderr: float
    consensus_error: float
    consensus_error_stderr: float
    test_accuracy: float
    test_accuracy_stderr: float
    bytes_per_round: float
    seconds_per_round: float
    engine: str
    diverged_step_sizes: tuple[float, ...]
    grid_edge: str | None
    test_loss: float = math.nan
    test_loss_stderr: float = math.nan
    faults: str = ""

    @property
    def label(self) -> str:
        """What figures and notices call it. A baseline's is the same under every topology."""
        name = self.algorithm.partition(",")[0]
        if name in BASELINES and (name == LocalSGD.label or "local-steps" not in self.trained_on):
            where = f"{self.nodes:,} nodes"
        else:
            where = self.trained_on
        where += f" with {self.faults}" if self.faults else ""
        return where if self.algorithm == "dsgd" else f"{self.algorithm} on {where}"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The finished runs of a simulation, with what is needed to repeat it.

    Attributes
    ----------
    settings, versions
        The problem and the arguments of `simulate`, and the releases of the libraries.
    fingerprint
        What tells this sweep from another in the same folder.
    analyses
        Each gossip's `Analysis` by name, or None if it was beyond the limits of `analyze`.
    complete
        False if the sweep was stopped early.
    notes
        What was assumed, in sentences for the user.
    """

    settings: dict[str, Any]
    versions: dict[str, str]
    fingerprint: str
    analyses: dict[str, Analysis | None]
    runs: tuple[Run, ...]
    complete: bool
    notes: tuple[str, ...]

    def summary(self) -> list[Summary]:
        """Return one row for each topology and algorithm, at its best step size."""
        return [_summarise(grid, self.analyses) for grid in self._grids()]

    def best_runs(self) -> list[list[Run]]:
        """Return the runs behind each row of `summary`, one for each seed."""
        return [grid[_best_step(grid)] for grid in self._grids()]

    def advice(self) -> list[str]:
        """Return what to watch out for in the summary, each remark with the rows it is true of."""
        subjects: dict[str, dict[str, None]] = {}
        for row, runs in zip(self.summary(), self.best_runs(), strict=True):
            for remark in _remarks(row, runs, self.analyses[row.trained_on]):
                subjects.setdefault(remark, {})[row.label] = None
        return [f"{remark} ({'; '.join(labels)})." for remark, labels in subjects.items()]

    def curves(self) -> Iterator[dict[str, Any]]:
        """Yield one row for each evaluation of each run, ready for ``pandas.DataFrame``."""
        labels = ["topology", "algorithm", *self._faults(), "step_size", "seed", "status"]
        for run in self.runs:
            row = {label: getattr(run, label) for label in labels}
            for rounds, metrics in run.curve.points().items():
                place = {"round": rounds, "bytes_sent": rounds * run.bytes_per_round}
                yield row | place | metrics.named()

    def _grids(self) -> list[dict[float, list[Run]]]:
        grids: dict[tuple[str, ...], dict[float, list[Run]]] = defaultdict(dict)
        for run in self.runs:
            grids[run.topology, run.algorithm, run.faults].setdefault(run.step_size, []).append(run)
        return list(grids.values())

    def _faults(self) -> list[str]:
        """Return the column of the faults, if there are any."""
        return ["faults"] if "faults" in self.settings else []

    def _repr_html_(self) -> str:
        metrics = " ".join(f"{name} {name}_stderr" for name in NAMES)
        labels = " ".join(["topology", "algorithm", *self._faults()])
        keys = f"{labels} noise_gain noise_gain_error step_size status {metrics}"
        said = "Final values at the best step size, with standard errors over seeds."
        return html_table((picked(row, keys) for row in self.summary()), said, *self.advice())

    def __repr__(self) -> str:
        stopped = "" if self.complete else ", stopped early"
        return f"Sweep({len(self.runs)} runs of {', '.join(self.analyses)}{stopped})"


def _diverged(runs: list[Run]) -> bool:
    return any(run.status == "diverged" for run in runs)


def _remarks(row: Summary, runs: list[Run], analysis: Analysis | None) -> Iterator[str]:
    if row.status == "diverged":
        yield "Every step size diverged, so try smaller ones"
        return
    if row.diverged_step_sizes:
        yield f"Diverged at step size {', '.join(f'{size:g}' for size in row.diverged_step_sizes)}"
    if row.train_loss > np.mean([run.curve.train_loss[0] for run in runs]):
        yield "The train loss ended above its start, so try a smaller step size"
    elif row.grid_edge:
        beyond = row.grid_edge.replace("est", "er")
        yield f"The best step size is the {row.grid_edge} tried, so try a {beyond} one"
    if analysis and analysis.period not in (1, None):
        yield "Node loss and consensus error depend on where in the period the last round falls"


def _best_step(grid: dict[float, list[Run]]) -> float:
    def rank(step: float) -> tuple[int, float]:
        # In a sweep that was stopped, only step sizes with equally many seeds are comparable.
        return -len(grid[step]), sum(run.curve.final.train_loss for run in grid[step])

    stable = [step for step, runs in grid.items() if not _diverged(runs)]
    return min(stable, key=rank, default=min(grid))


def _summarise(grid: dict[float, list[Run]], analyses: dict[str, Analysis | None]) -> Summary:
    step = _best_step(grid)
    runs = grid[step]
    failed, analysis = _diverged(runs), analyses[runs[0].trained_on]
    metrics: dict[str, Any] = {}
    for name in NAMES:
        values = np.array([getattr(run.curve, name)[-1] for run in runs])
        missing = failed or np.isnan(values).any()
        estimate = Estimate(math.nan, math.nan) if missing else mean_of(values)
        metrics[name], metrics[f"{name}_stderr"] = estimate
    edges = {} if failed or len(grid) == 1 else {min(grid): "smallest", max(grid): "largest"}
    rounds = sum(int(run.curve.rounds[-1]) for run in runs)
    return Summary(
        topology=runs[0].topology,
        algorithm=runs[0].algorithm,
        trained_on=runs[0].trained_on,
        nodes=runs[0].nodes,
        noise_gain=analysis.noise_gain if analysis else None,
        noise_gain_error=analysis.noise_gain_error if analysis else None,
        gap_bound=analysis.gap_bound if analysis else None,
        step_size=step,
        status="diverged" if failed else "ok",
        seeds=len(runs),
        **metrics,
        bytes_per_round=statistics.mean(run.bytes_per_round for run in runs),
        seconds_per_round=sum(run.training_seconds for run in runs) / max(1, rounds),
        engine=runs[0].engine,
        diverged_step_sizes=tuple(sorted(size for size in grid if _diverged(grid[size]))),
        grid_edge=edges.get(step),
        faults=runs[0].faults,
    )
