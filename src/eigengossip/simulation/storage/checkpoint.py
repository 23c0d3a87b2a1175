"""A run that is under way, and its file: versioned ``.npz`` of plain arrays."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from eigengossip.io.files import arrays_of, replacing
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.engines.base import Engine
from eigengossip.simulation.storage.formats import CHECKPOINT, writing

_STATE = "state."


@dataclass
class Progress:
    """What a run has done, beside changing its engine's state."""

    rounds: int = 0
    sent: float = 0.0
    training_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    points: dict[int, Metrics] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """The time that would be lost with it."""
        return self.training_seconds + self.evaluation_seconds


@dataclass
class Checkpoint:
    """Where a run is saved, and after how many seconds of work."""

    path: Path
    interval: float
    _saved_at: float = 0.0

    def resume(self, engine: Engine) -> Progress:
        """Restore the engine if the file exists, and return how far it had come."""
        if not self.path.exists():
            return Progress()
        with CHECKPOINT.reading(self.path):
            arrays = arrays_of(self.path)
            CHECKPOINT.check(self.path, arrays["format"].item(), arrays["version"].item())
            points = {int(row[0]): Metrics(*row[1:]) for row in arrays["points"].tolist()}
            training, evaluation = arrays["seconds"].tolist()
            rounds, sent = int(arrays["rounds"]), float(arrays["sent"])
            state = {k.removeprefix(_STATE): v for k, v in arrays.items() if k.startswith(_STATE)}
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
                points=[[rounds, *metrics] for rounds, metrics in progress.points.items()],
                **{_STATE + key: value for key, value in engine.state().items()},  # type: ignore[arg-type]
            )
        self._saved_at = progress.seconds
