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

from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.checkpoint import CHECKPOINTS
from eigengossip.simulation.storage.formats import writing
from eigengossip.simulation.sweeps import worker
from eigengossip.simulation.sweeps.index import RunIndex
from eigengossip.simulation.sweeps.job import Job
from eigengossip.simulation.sweeps.pool import POLL_SECONDS

MAX_IN_FLIGHT = 1024
_IN_FLIGHT_BYTES = 2**28


def run_remotely(
    jobs: Sequence[Job], index: RunIndex, tick: Callable[[int], None], threads: int, executor: Any
) -> None:
    """Run the jobs, calling ``tick`` with the rounds of those that are done."""
    import cloudpickle
    from threadpoolctl import threadpool_limits

    content = cloudpickle.dumps(index.grid.problems)
    digest = hashlib.sha256(content).digest()
    full = worker.Payload(uuid.uuid4().hex, digest, os.getpid(), content=content)
    running: dict[Future[Run | None], Job] = {}
    queue, done, largest = iter(jobs), 0, 1

    def submit(job: Job, payload: worker.Payload) -> None:
        nonlocal largest
        pickled = cloudpickle.dumps(job)
        running[pool.submit(worker.work, payload, pickled, threads)] = job
        largest = max(largest, len(pickled))

    with threadpool_limits(1, "blas"), _sharing(executor, full, index) as (pool, reference):
        try:
            while True:
                room = min(MAX_IN_FLIGHT, max(16, _IN_FLIGHT_BYTES // largest)) - len(running)
                for job in islice(queue, min(max(room, 0), 64)):
                    submit(job, reference)
                if not running:
                    return
                for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                    job = running.pop(future)
                    if run := future.result():
                        index.record(job, run)
                        done += job.recipe.rounds
                    else:
                        submit(job, full)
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
def _sharing(
    executor: Any, full: worker.Payload, index: RunIndex
) -> Iterator[tuple[Executor, worker.Payload]]:
    """Put the problems where workers find them, and yield the executor and a reference to them.

    Taking them away again tells the jobs that are still running to stop.
    """
    reference = replace(full, content=None)
    with ExitStack() as stack:
        if isinstance(executor, str) or hasattr(executor, "register_plugin"):
            from eigengossip.simulation.sweeps.cluster import serving

            yield stack.enter_context(serving(executor, full)), reference
            return
        if index.folder:
            home = index.folder.absolute() / CHECKPOINTS
        else:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = home / f".{reference.sweep}.problem"
        stack.callback(path.unlink, missing_ok=True)
        with writing(home):
            path.write_bytes(full.content or b"")
        # Threads and forks of this process need no copy.
        worker.loaded[reference.sweep] = worker.Loaded(index.grid.problems, path.exists)
        stack.callback(worker.loaded.pop, reference.sweep, None)
        yield executor, replace(reference, path=path)
