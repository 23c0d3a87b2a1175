"""What runs on an executor's workers. Each holds the problem once, for all its jobs."""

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
class Held:
    """The problems, whether their sweep is still waiting, and the algorithms that are warmed up.

    ``wanted`` is None on a worker that has no way to learn that.
    """

    problems: Sequence[Problem]
    wanted: Callable[[], bool] | None
    warm: set[str] = field(default_factory=set)


#: By sweep. A worker can keep something from one job to the next only in its module.
held: dict[str, Held] = {}
_lock = threading.Lock()
_MOST_UNTOLD = 4  # sweeps held by a worker that does not learn when they end


@dataclass(frozen=True)
class Parcel:
    """How a worker comes by the pickled problem: from a file if it sees that, or enclosed."""

    sweep: str
    digest: bytes
    origin: int  # the process that runs the sweep
    path: Path | None = None
    content: bytes | None = None

    def open(self, wanted: Callable[[], bool] | None = None) -> Held | None:
        """Return the problem, or None if it has to be sent."""
        from threadpoolctl import threadpool_limits

        if (mine := held.get(self.sweep)) is None:
            content = self.content
            if content is None and self.path and self.path.exists():
                content, wanted = self.path.read_bytes(), self.path.exists
            # Only the very bytes that the sweep wrote are unpickled, whoever else can write there.
            if content is None or hashlib.sha256(content).digest() != self.digest:
                return None
            _make_room()
            mine = held[self.sweep] = Held(pickle.loads(content), wanted)
        if os.getpid() != self.origin:
            threadpool_limits(1, "blas")
        return mine


def _make_room() -> None:
    """Drop the problems of sweeps that have ended, and the oldest of those that may have."""
    sweeps = list(held.items())
    ended = [sweep for sweep, it in sweeps if it.wanted and not it.wanted()]
    untold = [sweep for sweep, it in sweeps if it.wanted is None]
    for sweep in (*ended, *untold[: 1 - _MOST_UNTOLD]):
        held.pop(sweep, None)


def work(parcel: Parcel, order: bytes, threads: int) -> Run | None:
    """Run a pickled job with its checkpoint, or return None if this worker lacks the problem."""
    job: Job
    job, checkpoint = pickle.loads(order)
    with _lock:
        if (mine := parcel.open()) is None:
            return None
        if job.recipe.algorithm.name not in mine.warm:
            job.warm_up(mine.problems, threads)
            mine.warm.add(job.recipe.algorithm.name)

    def report(_: int) -> None:
        if mine.wanted and not mine.wanted():
            raise CancelledError

    # A worker that does not see the sweep's folder has nowhere to save a checkpoint.
    seen = checkpoint and checkpoint.path.parent.is_dir()
    return job.run(mine.problems, threads, report, checkpoint if seen else None)
