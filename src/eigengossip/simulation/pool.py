"""Running jobs side by side. Kernels release the GIL, so threads can share one copy of the data."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait

import psutil

from eigengossip.limits import free_memory
from eigengossip.simulation.job import Job
from eigengossip.simulation.results import Run

_POLL_SECONDS = 0.1


def available_cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return psutil.cpu_count() or 1


def run_all(
    jobs: Sequence[Job],
    threads: int,
    finished: dict[int, Run],
    progress: Callable[[int, int], None] | None,
) -> None:
    """Run the jobs, filing each result in ``finished`` by position.

    An error in any job, or Ctrl-C, stops the others within one stretch of rounds.
    """
    from threadpoolctl import threadpool_limits

    largest = max(jobs, key=Job.memory)
    workers = max(1, min(threads, len(jobs), free_memory() // (2 * largest.memory())))
    workers = workers if largest.problem.side_by_side else 1
    largest.warm_up(threads // workers)
    total, done = sum(job.checkpoints[-1] for job in jobs), [0] * workers
    queue, lock, stop = enumerate(jobs), threading.Lock(), threading.Event()

    def work(worker: int) -> None:
        def report(rounds: int) -> None:
            done[worker] += rounds
            if stop.is_set():
                raise CancelledError

        while not stop.is_set():
            with lock:
                position, job = next(queue, (0, None))
            if job is None:
                return
            finished[position] = job.run(threads // workers, report)

    # With one BLAS thread, no sum depends on how many threads there are.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(workers) as pool:
        try:
            running = {pool.submit(work, worker) for worker in range(workers)}
            while running:
                ended, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                if progress:
                    progress(sum(done), total)
        finally:
            stop.set()
