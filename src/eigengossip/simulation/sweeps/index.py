"""Which runs of a sweep are done, in memory and on disk."""

import platform
import shlex
import sys
import warnings
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from time import monotonic
from typing import Any

from eigengossip.algorithms.composed import Composed
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage import store
from eigengossip.simulation.storage.checkpoint import Checkpoint
from eigengossip.simulation.storage.folder import Folder
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.sweeps.grid import Cell, Grid
from eigengossip.simulation.sweeps.job import Job
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.theory.stability import affordable_gain, instability
from eigengossip.version import __version__

_SECONDS_BETWEEN_TABLES = 60


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "scipy", "numba", "networkx")}
    if "eigengossip.torch" in sys.modules:
        libraries["torch"] = version("torch")
    return {"eigengossip": __version__, "python": platform.python_version(), **libraries}


def _labels(run: Run) -> tuple[Any, ...]:
    return run.topology, str(run.options), run.algorithm, run.step_size, run.seed


@dataclass
class RunIndex:
    """Collects runs as they finish, starting with those that the folder has."""

    grid: Grid
    folder: Folder | None
    notes: list[str]
    _runs: dict[str, Run] = field(default_factory=dict)
    _analyses: dict[str, Analysis | None] = field(default_factory=dict)
    _versions: dict[str, str] = field(default_factory=_versions)
    _written_at: float = field(default_factory=monotonic)

    def open(self) -> list[Job]:
        """Analyze the gossip, recall what is stored, and return the jobs that are left."""
        for name, gossip in {
            cell.recipe.gossip.name: cell.recipe.gossip for cell in self.grid.cells
        }.items():
            try:
                self._analyses[name] = analyze(gossip)
            except (ValueError, MemoryError) as error:
                self._analyses[name] = None
                self.notes.append(f"{name} has no noise gain in the results. {error}")
        self._add_algorithm_gains()
        jobs, others = {job.key: job for _, job in self.grid.jobs()}, set()
        for key, job in jobs.items():
            if self.folder and (found := self.folder.finished(key, parameters=job.keep_parameters)):
                self._runs[key], made_by = found
                others |= {f"{k} {v}" for k, v in made_by.items() if self._versions.get(k, v) != v}
        self._recall_tables()
        if self.folder and self._runs:
            made = f", some made with {', '.join(sorted(others))}" if others else ""
            self.notes.append(
                f"Reused {len(self._runs):,} of the {len(jobs):,} runs from {self.folder.path}, "
                f"where they were stored under the same settings{made}."
            )
        return [job for key, job in jobs.items() if key not in self._runs]

    def _add_algorithm_gains(self) -> None:
        """Label each cell with its gain, and warn of those that are unstable."""
        found: dict[tuple[str, str], Estimate | None] = {}
        for cell in self.grid.cells:
            algorithm, gossip = cell.recipe.algorithm, cell.recipe.gossip
            if (pair := (algorithm.name, gossip.name)) not in found:
                gain = found[pair] = self._algorithm_gain(cell)
                if warning := instability(algorithm, gossip, gain and gain.value):
                    warnings.warn(warning, stacklevel=4)
            keys = "algorithm_noise_gain", "algorithm_noise_gain_error"
            cell.labels.update(zip(keys, found[pair] or (), strict=False))

    def _algorithm_gain(self, cell: Cell) -> Estimate | None:
        """Return it, unless an estimate would take more steps than the cell's runs."""
        recipe, parts = cell.recipe, Composed.of(cell.recipe.algorithm)
        if (analysis := self._analyses[recipe.gossip.name]) is None:
            return None
        if parts.is_dsgd and parts.timing.every == 1 and analysis.noise_gain is not None:
            return Estimate(analysis.noise_gain, analysis.noise_gain_error or 0.0)
        steps = recipe.rounds * len(cell.step_sizes) * len(self.grid.settings["seeds"])
        return affordable_gain(parts, recipe.gossip, steps)

    def _recall_tables(self) -> None:
        """Take runs from this very sweep's results too, in case their own files were deleted."""
        stored = store.same_sweep(self.folder.path, self.grid.fingerprint) if self.folder else None
        runs = {_labels(run): run for run in stored.runs} if stored else {}
        for cell, job in self.grid.jobs() if runs else ():
            own = job.recipe.algorithm.name, job.recipe.step_size, job.recipe.seed
            run = runs.get((cell.labels["topology"], str(cell.labels["options"]), *own))
            if run and (run.parameters is not None or not job.keep_parameters):
                self._runs.setdefault(job.key, run)

    def checkpoint(self, job: Job) -> Checkpoint | None:
        """Return where a job saves its state."""
        return self.folder.checkpoint(job.key) if self.folder else None

    def record(self, job: Job, run: Run) -> None:
        """Keep a finished run. Any thread may call this."""
        if self.folder:
            grids = ("algorithms", "step_sizes", "seeds", "grid", "tune", "tune_by")
            own = {key: value for key, value in self.grid.settings.items() if key not in grids}
            own |= self.grid.problems[job.problem].settings()
            own |= {"rounds": job.recipe.rounds, "batch_size": job.recipe.batch_size}
            self.folder.keep(job.key, run, own, self._versions)
        self._runs[job.key] = run

    def refresh(self) -> None:
        """Rewrite the tables now and then, so that a long sweep can be watched."""
        if self.folder and monotonic() - self._written_at > _SECONDS_BETWEEN_TABLES:
            self.save()

    def save(self) -> Sweep:
        """Return the sweep as it stands, and save it."""
        slots = [(cell, job.key) for cell, job in self.grid.jobs()]
        done = [(cell, key) for cell, key in slots if key in self._runs]
        runs = tuple(replace(self._runs[key], **cell.labels) for cell, key in done)
        grid, folder = self.grid, self.folder.path if self.folder and runs else None
        if folder and (earlier := store.make_room(folder, grid.fingerprint)):
            self.notes.append(f"Files that were not this sweep's were moved to {earlier}.")
        sweep = Sweep(
            settings=grid.settings,
            versions=self._versions,
            fingerprint=grid.fingerprint,
            analyses=self._analyses,
            runs=runs,
            complete=len(runs) == len(slots),
            notes=tuple(self.notes),
            command=shlex.join(sys.orig_argv),
        )
        if folder:
            store.save(sweep, folder, [key for _, key in done])
        self._written_at = monotonic()
        return sweep
