"""Which runs of a sweep are done, in memory and on disk."""

import platform
import shlex
import sys
import warnings
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from time import monotonic

from eigengossip.algorithms.composed import Composed
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage import store
from eigengossip.simulation.storage.checkpoint import Checkpoint, checkpoint_file
from eigengossip.simulation.storage.runs import load_run, save_run
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.sweeps.grid import Grid
from eigengossip.simulation.sweeps.job import Job
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.theory.stability import affordable_gain, instability
from eigengossip.version import __version__

_SECONDS_BETWEEN_TABLES = 60


class RunIndex:
    """Collects runs as they finish, starting with those that the folder has."""

    def __init__(self, grid: Grid, folder: Path | None, checkpoint_seconds: float) -> None:
        self.folder, self.grid, self._checkpoint_seconds = folder, grid, checkpoint_seconds
        self._notes, self._versions, self._written_at = list(grid.notes), _versions(), monotonic()
        self._runs: dict[str, Run] = {}
        self._analyses: dict[str, Analysis | None] = {}
        self._add_noise_gains()

    def remaining(self) -> list[Job]:
        """Load the runs that are stored, and return the other jobs, with their checkpoints."""
        jobs = {job.key: job for _, job in self.grid.runs}
        if not self.folder:
            return list(jobs.values())
        others = set()
        for key, job in jobs.items():
            if found := load_run(self.folder, key, parameters=job.keep_parameters):
                self._runs[key], made_by = found
                others |= {f"{k} {v}" for k, v in made_by.items() if self._versions.get(k, v) != v}
                checkpoint_file(self.folder, key).unlink(missing_ok=True)  # left by a kill
        if len(self._runs) < len(jobs):
            self._reuse_results(self.folder)
        if self._runs:
            made = f", some made with {', '.join(sorted(others))}" if others else ""
            self._notes.append(
                f"Reused {len(self._runs):,} of the {len(jobs):,} runs from {self.folder}, "
                f"where they were stored under the same settings{made}."
            )
        seconds = self._checkpoint_seconds
        return [
            replace(job, checkpoint=Checkpoint(checkpoint_file(self.folder, key), seconds))
            for key, job in jobs.items()
            if key not in self._runs
        ]

    def record(self, job: Job, run: Run) -> None:
        """Keep a finished run, and delete its checkpoint. Any thread may call this."""
        if self.folder:
            grids = ("algorithms", "step_sizes", "seeds", "grid", "tune", "tune_by")
            own = {key: value for key, value in self.grid.settings.items() if key not in grids}
            own |= self.grid.problems[job.problem].settings()
            own |= {"rounds": job.recipe.rounds, "batch_size": job.recipe.batch_size}
            save_run(self.folder, job.key, run, settings=own, versions=self._versions)
            checkpoint_file(self.folder, job.key).unlink(missing_ok=True)
        self._runs[job.key] = run

    def refresh(self) -> None:
        """Rewrite the tables now and then, so that a long sweep can be watched."""
        if self.folder and monotonic() - self._written_at > _SECONDS_BETWEEN_TABLES:
            self.save()

    def save(self) -> Sweep:
        """Return the sweep as it stands, and save it."""
        grid = self.grid
        done = [(cell, job.key) for cell, job in grid.runs if job.key in self._runs]
        folder = self.folder if done else None
        if folder and (earlier := store.move_other_results(folder, grid.fingerprint)):
            self._notes.append(f"The folder's earlier tables and figures were moved to {earlier}.")
        sweep = Sweep(
            settings=grid.settings,
            versions=self._versions,
            fingerprint=grid.fingerprint,
            analyses=self._analyses,
            runs=tuple(replace(self._runs[key], **cell.labels) for cell, key in done),
            complete=len(done) == len(grid.runs),
            notes=tuple(self._notes),
            command=shlex.join(sys.orig_argv),
        )
        if folder:
            store.save(sweep, folder, [key for _, key in done])
        self._written_at = monotonic()
        return sweep

    def _add_noise_gains(self) -> None:
        """Analyze each gossip, label each cell with its algorithm's gain, and warn if unstable."""
        gains: dict[tuple[str, str], Estimate | None] = {}
        unstable: dict[tuple[str, str, bool], str | None] = {}
        for job, step_sizes, labels in self.grid.cells:
            algorithm, gossip = job.recipe.algorithm, job.recipe.gossip
            if gossip.name not in self._analyses:
                try:
                    self._analyses[gossip.name] = analyze(gossip)
                except (ValueError, MemoryError) as error:
                    self._analyses[gossip.name] = None
                    self._notes.append(f"{gossip.name} has no noise gain in the results. {error}")
            if (pair := (algorithm.name, gossip.name)) not in gains:
                runs = len(step_sizes) * len(self.grid.settings["seeds"])
                gains[pair] = _algorithm_gain(job.recipe, self._analyses[gossip.name], runs)
            gain, elastic = gains[pair], bool(job.recipe.faults)
            if (case := (*pair, elastic)) not in unstable:
                value = gain and gain.value
                unstable[case] = instability(algorithm, gossip, value, elastic=elastic)
            if gain:
                labels["algorithm_noise_gain"], labels["algorithm_noise_gain_error"] = gain
        for warning in filter(None, dict.fromkeys(unstable.values())):
            warnings.warn(warning, stacklevel=4)

    def _reuse_results(self, folder: Path) -> None:
        """Take runs from this very sweep's results too, in case their own files were deleted."""
        stored = {
            (run.topology, str(run.options), run.algorithm, run.step_size, run.seed): run
            for run in store.stored_runs(folder, self.grid.fingerprint)
        }
        for cell, job in self.grid.runs:
            own = job.recipe.algorithm.name, job.recipe.step_size, job.recipe.seed
            run = stored.get((cell.labels["topology"], str(cell.labels["options"]), *own))
            if run and (run.parameters is not None or not job.keep_parameters):
                self._runs.setdefault(job.key, run)


def _algorithm_gain(recipe: Recipe, analysis: Analysis | None, runs: int) -> Estimate | None:
    """Return it, unless an estimate would take more steps than so many runs."""
    if analysis is None:
        return None
    parts = Composed.of(recipe.algorithm)
    if parts.is_dsgd and parts.timing.every == 1 and analysis.noise_gain is not None:
        return Estimate(analysis.noise_gain, analysis.noise_gain_error or 0.0)
    return affordable_gain(parts, recipe.gossip, runs * recipe.rounds)


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "scipy", "numba", "networkx")}
    if "eigengossip.torch" in sys.modules:
        libraries["torch"] = version("torch")
    return {"eigengossip": __version__, "python": platform.python_version(), **libraries}
