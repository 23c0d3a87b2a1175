"""A run that is under way, and its file: versioned ``.npz`` of plain arrays."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eigengossip.algorithms.rows import prefixed, within
from eigengossip.core.arrays import Array
from eigengossip.io.files import replacing
from eigengossip.problems.metrics import NAMES, Metrics
from eigengossip.simulation.engines.base import Engine
from eigengossip.simulation.loop import Progress
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.storage.formats import CHECKPOINT, writing

#: The subfolder for what is needed only until a sweep ends.
CHECKPOINTS = "checkpoints"
_STATE = "state."


def checkpoint_file(folder: Path, key: str) -> Path:
    """Return the path of a run's checkpoint, which holds in other processes too."""
    return folder.absolute() / CHECKPOINTS / f"{key}.npz"


@dataclass
class Checkpoint:
    """Where a run is saved, and after how many seconds of work."""

    path: Path
    interval: float
    _saved_at: float = 0.0

    def reachable(self) -> bool:
        """Return whether this machine sees its folder."""
        return self.path.parent.is_dir()

    def resume(self, engine: Engine, recipe: Recipe) -> Progress:
        """Restore the engine if the file exists, and return how far it had come."""
        if not self.path.exists():
            return Progress()
        with CHECKPOINT.reading(self.path) as arrays:
            names = arrays["metrics"].tolist() if "metrics" in arrays else NAMES
            points = {
                int(t): Metrics.of(dict(zip(names, values, strict=False)))
                for t, *values in arrays["points"].tolist()
            }
            training, evaluation = arrays["seconds"].tolist()
            rounds, sent = int(arrays["rounds"]), float(arrays["sent"])
            state = within(arrays, _STATE)
            if arrays["version"] == 1:
                state, sent = _from_version_1(state, sent, rounds, recipe)
            engine.restore(state, rounds)
        self._saved_at = training + evaluation
        return Progress(rounds, sent, training, evaluation, points)

    def due(self, progress: Progress) -> bool:
        """Return whether enough work has been done since the last save."""
        return progress.seconds - self._saved_at >= self.interval

    def save(self, engine: Engine, progress: Progress) -> None:
        """Replace the file."""
        with writing(self.path.parents[1]), replacing(self.path) as scratch:
            np.savez(
                scratch,
                format=CHECKPOINT.name,
                version=CHECKPOINT.version,
                rounds=progress.rounds,
                sent=progress.sent,
                seconds=[progress.training_seconds, progress.evaluation_seconds],
                metrics=[name for it in list(progress.points.values())[:1] for name in it.named()],
                points=[[t, *metrics.named().values()] for t, metrics in progress.points.items()],
                **prefixed(engine.state(), _STATE),
            )
        self._saved_at = progress.seconds


def _from_version_1(
    state: dict[str, Array], sent: float, rounds: int, recipe: Recipe
) -> tuple[dict[str, Array], float]:
    """Rename the algorithm's state, and take the size of the last message for that of all."""
    own = within(state, "algorithm.")
    others = {key: rows for key, rows in state.items() if not key.startswith("algorithm.")}
    total = sent * (rounds // recipe.traffic.gap or rounds * recipe.counts(0))
    return others | prefixed(recipe.parts.migrated(own), "algorithm."), total
