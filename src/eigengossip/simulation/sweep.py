"""What a simulation returns."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from eigengossip.gossip.core import Gossip
from eigengossip.io.display import html_table, picked
from eigengossip.io.fingerprints import fingerprint
from eigengossip.problems.metrics import NAMES
from eigengossip.problems.task import Problem
from eigengossip.simulation.results import Run, Summary
from eigengossip.simulation.targets import Target
from eigengossip.simulation.tuning import Difference, RunGroup, differences
from eigengossip.theory.analysis import Analysis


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
    command
        The command line of the process that ran it.
    """

    settings: dict[str, Any]
    versions: dict[str, str]
    fingerprint: str
    analyses: dict[str, Analysis | None]
    runs: tuple[Run, ...]
    complete: bool
    notes: tuple[str, ...]
    command: str = ""

    @property
    def target(self) -> Target | None:
        """The target whose costs the summary has."""
        text = self.settings.get("target")
        return Target.parse(text, self.metrics) if text else None

    @property
    def metrics(self) -> list[str]:
        """The names of all that its runs have measured."""
        return [*NAMES, *self.settings.get("metrics", ())]

    def summary(self) -> list[Summary]:
        """Return one row for each topology, algorithm and point of the grid, at its best."""
        return [row.summary for row in self._rows]

    def best_runs(self) -> list[list[Run]]:
        """Return the runs behind each row of `summary`, one for each seed."""
        return [row.best for row in self._rows]

    def advice(self) -> list[str]:
        """Return what to watch out for in the summary, each remark with the rows it is true of."""
        subjects: dict[str, dict[str, None]] = {}
        for row in self._rows:
            for remark in row.remarks():
                subjects.setdefault(remark, {})[row.summary.label] = None
        return [f"{remark} ({'; '.join(labels)})." for remark, labels in subjects.items()]

    def curves(self) -> Iterator[dict[str, Any]]:
        """Yield one row for each evaluation of each run, ready for ``pandas.DataFrame``."""
        keys = dict.fromkeys(key for run in self.runs for key in run.options)
        for run in self.runs:
            row = picked(run, "topology algorithm step_size seed status") | keys | run.options
            places = {"round": run.curve.rounds, "bytes_sent": run.bytes_sent}
            more = {"epoch": run.curve.rounds / run.rounds_per_epoch, "seconds": run.seconds}
            places |= {key: it for key, it in more.items() if not math.isnan(it[0])}
            columns = places | run.curve.named()
            for values in zip(*(it.tolist() for it in columns.values()), strict=True):
                yield row | dict(zip(columns, values, strict=True))

    def differences(self, versus: str, metric: str = "train_loss") -> list[Difference]:
        """Return each row's final metric, or cost of the target, less that of its counterpart.

        ``versus`` is an algorithm, a topology, or an option such as ``every=10``. The counterpart
        is the row that has it, and is otherwise the same. The two are paired seed by seed.
        """
        return differences(self._rows, versus, metric)

    def retuned(self, *, tune_by: str | None = None, target: str | None = None) -> "Sweep":
        """Return the same runs, judged by another metric or another target."""
        settings = self.settings | ({"target": target} if target else {})
        sweep = replace(self, settings=settings | ({"tune_by": tune_by} if tune_by else {}))
        sweep.summary()
        return sweep

    def __add__(self, other: "Sweep") -> "Sweep":
        """Join two sweeps of one problem, as for algorithms that need different graphs."""
        if not isinstance(other, Sweep):
            return NotImplemented
        for key in "metrics", "target", "tune_by":
            if self.settings.get(key) != other.settings.get(key):
                raise ValueError(f"The two sweeps differ in {key}; run both with the same.")
        if {row.label for row in self.summary()} & {row.label for row in other.summary()}:
            raise ValueError("The two sweeps have a row in common; give that to one of them.")
        tuned = self.settings.get("tune", {}) | other.settings.get("tune", {})
        return replace(
            self,
            settings=other.settings | self.settings | {"tune": tuned},
            fingerprint=fingerprint(self.fingerprint, other.fingerprint),
            analyses=self.analyses | other.analyses,
            runs=self.runs + other.runs,
            complete=self.complete and other.complete,
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
        )

    @cached_property
    def _rows(self) -> list[RunGroup]:
        """Group the runs that differ in nothing but their seed and what is tuned."""
        tuned, target, rows = list(self.settings.get("tune", ())), self.target, defaultdict(list)
        for run in self.runs:
            fixed = [(key, value) for key, value in run.options.items() if key not in tuned]
            rows[run.given or (run.topology, run.algorithm), *fixed].append(run)
        by = self.settings.get("tune_by", "train_loss")
        return [RunGroup(runs, tuned, by, target, self.analyses) for runs in rows.values()]

    def _repr_html_(self) -> str:
        rows = [row.as_dict() for row in self.summary()]
        options = [key for row in self.summary() for key in row.options]
        keys = ["topology", "algorithm", *options, "noise_gain", "noise_gain_error"]
        if any(row["algorithm"] != "dsgd" for row in rows):
            keys += ["algorithm_noise_gain", "algorithm_noise_gain_error"]
        keys += ["outer"] * any(row["outer"] for row in rows)
        keys += ["step_size", "status", *(name + end for name in NAMES for end in ("", "_stderr"))]
        keys += [key for row in self.summary() for key in row.extra]
        said = "Final values at the best learning rate, with standard errors over seeds."
        return html_table(({k: row.get(k) for k in keys} for row in rows), said, *self.advice())

    def __repr__(self) -> str:
        stopped = "" if self.complete else ", stopped early"
        return f"Sweep({len(self.runs)} runs of {', '.join(self.analyses)}{stopped})"


def assumptions(gossips: list[Gossip], problem: Problem | None) -> list[str]:
    """Return what was assumed in reading the inputs, which the notes of a sweep start with."""
    notes = [f"{gossip.name}: {note}" for gossip in gossips for note in gossip.notes]
    return [*(problem.notes if problem else ()), *notes]
