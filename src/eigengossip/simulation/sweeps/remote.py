"""Running jobs on an executor."""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    wait,
)
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from eigengossip.problems.task import Problem
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.formats import writing
from eigengossip.simulation.sweeps import worker
from eigengossip.simulation.sweeps.index import RunIndex
from eigengossip.simulation.sweeps.job import Job
from eigengossip.simulation.sweeps.pool import POLL_SECONDS

MAX_IN_FLIGHT = 1024
_IN_FLIGHT_BYTES = 2**28


def require_executor(executor: Any) -> None:
    """Refuse what is neither an executor, nor a Dask client, nor its scheduler's address."""
    if not isinstance(executor, str) and not hasattr(executor, "submit"):
        raise ValueError(
            "executor must be a concurrent.futures.Executor, a Dask client or a scheduler's "
            f"address, not a {type(executor).__name__}."
        )


def run_remotely(
    jobs: Sequence[Job],
    problems: Sequence[Problem],
    index: RunIndex,
    threads: int,
    tick: Callable[[int], None],
    executor: Any,
) -> None:
    """Run the jobs, calling ``tick`` with the rounds of those that are done."""
    import cloudpickle
    from threadpoolctl import threadpool_limits

    content = cloudpickle.dumps(problems)
    digest = hashlib.sha256(content).digest()
    enclosed = worker.Parcel(uuid.uuid4().hex, digest, os.getpid(), content=content)
    running: dict[Future[Run | None], Job] = {}
    queue, done, largest = iter(jobs), 0, 1

    def submit(job: Job, parcel: worker.Parcel) -> None:
        nonlocal largest
        order = cloudpickle.dumps((job, index.checkpoint(job)))
        running[pool.submit(worker.work, parcel, order, threads)] = job
        largest = max(largest, len(order))

    with threadpool_limits(1, "blas"), _delivering(executor, enclosed, problems, index) as way:
        pool, usual = way
        try:
            while True:
                room = min(MAX_IN_FLIGHT, max(16, _IN_FLIGHT_BYTES // largest)) - len(running)
                for job in islice(queue, min(max(room, 0), 64)):
                    submit(job, usual)
                if not running:
                    return
                for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                    job = running.pop(future)
                    if run := future.result():
                        index.record(job, run)
                        done += job.recipe.rounds
                    else:
                        submit(job, enclosed)
                tick(done)
        except (BrokenExecutor, CancelledError) as error:
            raise OSError(
                "The executor lost a worker or its scheduler; start it anew and run again, which "
                "keeps the runs that were saved."
            ) from error
        finally:
            for future, job in running.items():
                if future.cancel() or not future.done() or future.exception():
                    continue
                if run := future.result():
                    index.record(job, run)


@contextmanager
def _delivering(
    executor: Any, enclosed: worker.Parcel, problems: Sequence[Problem], index: RunIndex
) -> Iterator[tuple[Executor, worker.Parcel]]:
    """Put the problem where workers find it, and yield the executor with a parcel that says where.

    Taking it away again tells the jobs that are still running to stop.
    """
    label = replace(enclosed, content=None)
    with ExitStack() as stack:
        if isinstance(executor, str) or hasattr(executor, "register_plugin"):
            from eigengossip.simulation.sweeps.cluster import serving

            yield stack.enter_context(serving(executor, enclosed)), label
            return
        if index.folder:
            home = index.folder.scratch.absolute()
        else:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = home / f".{label.sweep}.problem"
        stack.callback(path.unlink, missing_ok=True)
        with writing(home):
            path.write_bytes(enclosed.content or b"")
        # Threads and forks of this process need no copy.
        worker.held[label.sweep] = worker.Held(problems, path.exists)
        stack.callback(worker.held.pop, label.sweep, None)
        yield executor, replace(label, path=path)
