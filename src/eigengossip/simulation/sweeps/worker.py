"""What runs on an executor's workers. Each loads the problems once, for all its jobs."""

import hashlib
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from pathlib import Path

from eigengossip.problems.task import Problem
from eigengossip.simulation.results import Run
from eigengossip.simulation.sweeps.job import Job


@dataclass
class Loaded:
    """A sweep's problems, whether it is still running, and the algorithms that are warmed up.

    ``running`` is None on a worker that has no way to learn that.
    """

    problems: Sequence[Problem]
    running: Callable[[], bool] | None
    warm: set[str] = field(default_factory=set)


#: By sweep. A worker can keep something from one job to the next only in its module.
loaded: dict[str, Loaded] = {}
_lock = threading.Lock()
_MOST_UNKNOWN = 4  # sweeps that a worker keeps without knowing whether they are running


@dataclass(frozen=True)
class Payload:
    """A sweep's pickled problems: the path of their file, or the bytes themselves."""

    sweep: str
    digest: bytes
    origin: int  # the process that runs the sweep
    path: Path | None = None
    content: bytes | None = None

    def load(self, running: Callable[[], bool] | None = None) -> Loaded | None:
        """Return the problems, or None if they have to be sent."""
        from threadpoolctl import threadpool_limits

        if (mine := loaded.get(self.sweep)) is None:
            content = self.content
            if content is None and self.path and self.path.exists():
                content, running = self.path.read_bytes(), self.path.exists
            # Only the very bytes that the sweep wrote are unpickled, whoever else can write there.
            if content is None or hashlib.sha256(content).digest() != self.digest:
                return None
            _evict()
            mine = loaded[self.sweep] = Loaded(pickle.loads(content), running)
        if os.getpid() != self.origin:
            threadpool_limits(1, "blas")
        return mine


def _evict() -> None:
    """Drop the problems of sweeps that have ended, and the oldest of those that may have."""
    sweeps = list(loaded.items())
    ended = [sweep for sweep, it in sweeps if it.running and not it.running()]
    unknown = [sweep for sweep, it in sweeps if it.running is None]
    for sweep in (*ended, *unknown[: 1 - _MOST_UNKNOWN]):
        loaded.pop(sweep, None)


def work(payload: Payload, pickled_job: bytes, threads: int) -> Run | None:
    """Run a job, or return None if this worker lacks the problems."""
    job: Job = pickle.loads(pickled_job)
    with _lock:
        if (mine := payload.load()) is None:
            return None
        if job.recipe.algorithm.name not in mine.warm:
            job.warm_up(mine.problems, threads)
            mine.warm.add(job.recipe.algorithm.name)

    def report(_: int) -> None:
        if mine.running and not mine.running():
            raise CancelledError

    return job.run(mine.problems, threads, report)
