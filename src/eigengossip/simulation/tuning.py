"""Picking the best setting of each row of a sweep."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eigengossip.problems.metrics import NAMES
from eigengossip.simulation.results import Run, Summary, option_text
from eigengossip.simulation.targets import COSTS, Target, criterion, name_among
from eigengossip.spectral.estimate import Estimate, half_width, mean_of
from eigengossip.theory.analysis import Analysis


class Difference(NamedTuple):
    """A row's value less another's, over the seeds that both have, with its 95% interval."""

    label: str
    versus: str
    mean: float
    stderr: float
    low: float
    high: float
    seeds: int


class RunGroup:
    """The runs of one row of the summary, among which the best setting is chosen.

    Attributes
    ----------
    best
        The runs of that setting, one for each seed.
    """

    def __init__(
        self,
        runs: list[Run],
        tuned: list[str],
        by: str,
        target: Target | None,
        analyses: dict[str, Analysis | None],
    ) -> None:
        self._keys, self._target, self._analyses = ["step_size", *tuned], target, analyses
        self._tried: dict[tuple[Any, ...], list[Run]] = defaultdict(list)
        for run in runs:
            self._tried[run.step_size, *map(run.options.get, tuned)].append(run)
        self._by, sign = criterion(by, final_values(runs[0], target))

        def rank(own: list[Run]) -> tuple[float, ...]:
            """In a sweep that was stopped, only settings with equally many seeds are comparable."""
            values = [final_values(run, target) for run in own]
            score = sign * sum(it[self._by] for it in values)
            loss = sum(it["train_loss"] for it in values)
            return -len(own), math.inf if math.isnan(score) else score, loss

        stable = [own for own in self._tried.values() if not _diverged(own)]
        fallback = min(self._tried.values(), key=lambda own: own[0].step_size)
        self.best = min(stable, key=rank, default=fallback)

    @property
    def fixed(self) -> dict[str, Any]:
        """Its topology, its algorithm and the options that are not tuned."""
        run = self.best[0]
        topology, algorithm = run.given or (run.topology, run.algorithm)
        options = {key: value for key, value in run.options.items() if key not in self._keys[1:]}
        return {"topology": topology, "algorithm": algorithm} | options

    def by_seed(self, metric: str) -> dict[int, float]:
        """Return a final value of the best setting for each seed, unless that has diverged."""
        finals = {run.seed: final_values(run, self._target) for run in self.best}
        name = name_among(metric, next(iter(finals.values())))
        return {seed: math.nan if _diverged(self.best) else it[name] for seed, it in finals.items()}

    @cached_property
    def summary(self) -> Summary:
        """The best setting's final values."""
        runs, first = self.best, self.best[0]
        failed, analysis = _diverged(runs), self._analyses[first.trained_on]
        finals = [final_values(run, self._target) for run in runs]
        usual, extra = dict[str, Any](), dict[str, float]()
        for name in finals[0]:
            values = np.array([each[name] for each in finals])
            missing = failed or np.isnan(values).any()
            estimate = Estimate(math.nan, math.nan) if missing else mean_of(values)
            (usual if name in NAMES else extra).update(
                zip((name, f"{name}_stderr"), estimate, strict=True)
            )
        rounds = sum(int(run.curve.rounds[-1]) for run in runs)
        alike = (own for own in self._tried.values() if own[0].options == first.options)
        return Summary(
            topology=first.topology,
            algorithm=first.algorithm,
            trained_on=first.trained_on,
            nodes=first.nodes,
            noise_gain=analysis.noise_gain if analysis else None,
            noise_gain_error=analysis.noise_gain_error if analysis else None,
            gap_bound=analysis.gap_bound if analysis else None,
            algorithm_noise_gain=first.algorithm_noise_gain,
            algorithm_noise_gain_error=first.algorithm_noise_gain_error,
            step_size=first.step_size,
            status="diverged" if failed else "ok",
            seeds=len(runs),
            **usual,
            bytes_per_round=statistics.mean(map(_mean_bytes, runs)),
            seconds_per_round=sum(run.training_seconds for run in runs) / max(1, rounds),
            engine=first.engine,
            diverged_step_sizes=tuple(sorted(own[0].step_size for own in alike if _diverged(own))),
            grid_edge=None if failed else self._edges().get("step_size"),
            outer=first.outer,
            options=first.options,
            given=first.given,
            extra=extra,
        )

    def remarks(self) -> Iterator[str]:
        """Yield what to watch out for."""
        row = self.summary
        if row.status == "diverged":
            yield "Every learning rate diverged, so try smaller ones"
            return
        if row.diverged_step_sizes:
            sizes = ", ".join(f"{size:g}" for size in row.diverged_step_sizes)
            yield f"Diverged at learning rate {sizes}"
        if row.train_loss > np.mean([run.curve.train_loss[0] for run in self.best]):
            yield "The train loss ended above its start, so try a smaller learning rate"
        else:
            for key, edge in self._edges().items():
                name = "learning rate" if key == "step_size" else key.replace("_", "-")
                yield f"The best {name} is the {edge} tried, so try a {edge[:-3]}er one"
        if math.isinf(row.extra.get("rounds_to_target", 0)):
            yield "A seed has missed the target, so try more rounds"
        if (analysis := self._analyses[row.trained_on]) and analysis.period not in (1, None):
            yield "Node loss and consensus error depend on where in the period the last round falls"

    def _edges(self) -> dict[str, str]:
        """Return ``smallest`` or ``largest`` for the numbers that are best at an end of theirs."""
        chosen = next(setting for setting, own in self._tried.items() if own is self.best)
        edges = {}
        for key, value, *tried in zip(self._keys, chosen, *self._tried, strict=True):
            numbers = {it for it in tried if isinstance(it, int | float)}
            if len(numbers) > 1 and value in (min(numbers), max(numbers)):
                edges[key] = "smallest" if value == min(numbers) else "largest"
        return edges


def final_values(run: Run, target: Target | None) -> dict[str, float]:
    """Return a run's final metrics, and its costs to the first evaluation that meets a target."""
    named = run.curve.named()
    values = {name: float(curve[-1]) for name, curve in named.items()}
    if target:
        met = np.flatnonzero(target.met(named[target.metric]))
        for name, costs in zip(COSTS, (run.curve.rounds, run.bytes_sent, run.seconds), strict=True):
            if not np.isnan(costs).any():
                values[name] = float(costs[met[0]]) if len(met) else math.inf
    return values


def differences(rows: list[RunGroup], versus: str, metric: str) -> list[Difference]:
    """See `Sweep.differences`."""

    def names(row: RunGroup) -> dict[str, str]:
        own = row.fixed
        return {str(v): k for k, v in own.items() if k in ("topology", "algorithm", "faults")} | {
            option_text(key, value): key for key, value in own.items()
        }

    references = [row for row in rows if versus in names(row)]
    if not references:
        known = dict.fromkeys(
            it
            for row in rows
            for it in names(row)
            if it.partition("=")[0] not in ("topology", "algorithm")
        )
        raise ValueError(f"No row has {versus} to compare with; choose from {'; '.join(known)}.")
    free, found = {names(references[0])[versus], "topology", "algorithm"}, []
    for row in (row for row in rows if row not in references):
        own = row.fixed
        alike = [
            it
            for it in references
            if all(own.get(k, v) == v for k, v in it.fixed.items() if k not in free)
        ]
        if not alike:
            continue
        other = max(alike, key=lambda it: len(own.items() & it.fixed.items()))
        ours, theirs = row.by_seed(metric), other.by_seed(metric)
        gaps = np.array([ours[seed] - theirs[seed] for seed in ours if seed in theirs])
        mean, error = (
            mean_of(gaps) if len(gaps) and np.isfinite(gaps).all() else (math.nan, math.nan)
        )
        half, labels = half_width(error, len(gaps)), (row.summary.label, other.summary.label)
        found.append(Difference(*labels, mean, error, mean - half, mean + half, len(gaps)))
    return found


def _mean_bytes(run: Run) -> float:
    uneven = run.rounds_of_bytes and run.curve.rounds[-1]
    return float(run.bytes_sent[-1] / run.curve.rounds[-1]) if uneven else run.bytes_per_round


def _diverged(runs: list[Run]) -> bool:
    return any(run.status == "diverged" for run in runs)
