"""The folder that lets a sweep survive.

Every finished run and every checkpoint is a file named by the run's fingerprint. So a run is reused
only under the very settings, data and code that made it, and is never overwritten.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eigengossip.io.files import PathLike, replacing
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.checkpoint import Checkpoint
from eigengossip.simulation.storage.formats import (
    RUN,
    decode_run,
    encode_run,
    parameters_file,
    writing,
)

_SCRATCH = "." + 32 * "[0-9a-f]" + ".*"  # what `replacing` leaves if its process is killed


@dataclass(frozen=True)
class Folder:
    """A folder that this process holds."""

    path: Path
    checkpoint_seconds: float

    def finished(self, key: str, *, parameters: bool) -> tuple[Run, dict[str, str]] | None:
        """Return a stored run, with the versions of the libraries that made it."""
        path, models = self._run_file(key), parameters_file(self.path, key)
        if not path.exists() or (parameters and not models.exists()):
            return None
        with RUN.document(path) as document:
            found = (
                decode_run(document["run"], models if parameters else None),
                document["versions"],
            )
        self.checkpoint(key).path.unlink(missing_ok=True)  # A kill during `keep` may have left it.
        return found

    def keep(
        self, key: str, run: Run, settings: dict[str, object], versions: dict[str, str]
    ) -> None:
        """Store a finished run, which needs its checkpoint no more."""
        document = {"settings": settings, "versions": versions, "run": encode_run(run)}
        with writing(self.path):
            if run.parameters is not None:
                with replacing(parameters_file(self.path, key)) as scratch:
                    np.save(scratch, run.parameters)
            RUN.write(self._run_file(key), document)
        self.checkpoint(key).path.unlink(missing_ok=True)

    def checkpoint(self, key: str) -> Checkpoint:
        """Return a run's checkpoint, which may not exist yet."""
        return Checkpoint(self.scratch.absolute() / f"{key}.npz", self.checkpoint_seconds)

    @property
    def scratch(self) -> Path:
        """The subfolder for what is needed only until the sweep ends."""
        return self.path / "checkpoints"

    def _run_file(self, key: str) -> Path:
        return self.path / "runs" / f"{key}.json"


@contextmanager
def holding(out: PathLike, checkpoint_seconds: float) -> Iterator[Folder]:
    """Create the folder and lock it, which shows before any training that it can be written to."""
    from filelock import FileLock, Timeout

    folder = Folder(Path(out).expanduser(), checkpoint_seconds)
    parts = folder.path, folder.path / "runs", folder.scratch
    lock = FileLock(folder.path / "runs" / ".lock", timeout=0)
    with writing(folder.path):
        for part in parts:
            part.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise ValueError(
                f"Another simulation is writing into {folder.path}; wait for it to end, or choose "
                "another folder."
            ) from None
    try:
        for leftover in [path for part in parts for path in part.glob(_SCRATCH)]:
            leftover.unlink(missing_ok=True)
        yield folder
    finally:
        lock.release()
