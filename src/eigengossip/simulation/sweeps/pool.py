"""Running jobs on this machine. Kernels release the GIL, so threads share one copy of the data."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait

from eigengossip.core.limits import free_memory
from eigengossip.simulation.engines.choice import peak_memory, releases_gil
from eigengossip.simulation.sweeps.index import RunIndex
from eigengossip.simulation.sweeps.job import Job

POLL_SECONDS = 0.1


def default_threads() -> int:
    """Return the cores that this process may use: within a container's quota, and OpenMP's."""
    import joblib

    cores, given = joblib.cpu_count(), os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return min(cores, int(given) or cores) if given.isdecimal() else cores


def run_here(
    jobs: Sequence[Job], index: RunIndex, tick: Callable[[int], None], threads: int
) -> None:
    """Run the jobs, calling ``tick`` from this thread with the rounds that are done.

    An error in any job, or Ctrl-C, stops the others at their next report.
    """
    from threadpoolctl import threadpool_limits

    problems = index.grid.problems
    largest = max(peak_memory(problems[job.problem], job.recipe) for job in jobs)
    parallel = sum(releases_gil(problems[job.problem], job.recipe) for job in jobs)
    workers = max(1, min(threads, parallel, free_memory() // (2 * largest)))
    done, queue, lock, stop = [0] * workers, iter(jobs), threading.Lock(), threading.Event()

    def work(worker: int) -> None:
        def report(rounds: int) -> None:
            done[worker] += rounds
            if stop.is_set():
                raise CancelledError

        while not stop.is_set():
            with lock:
                job = next(queue, None)
            if job is None:
                return
            after = done[worker] + job.recipe.rounds
            index.record(job, job.run(problems, threads // workers, report))
            done[worker] = after  # A run that diverged has skipped some.

    # With one BLAS thread, no sum depends on how many threads there are.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(workers) as pool:
        for job in {job.recipe.algorithm.name: job for job in jobs}.values():
            job.warm_up(problems, threads // workers)
        try:
            running = {pool.submit(work, worker) for worker in range(workers)}
            while running:
                ended, running = wait(running, POLL_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                tick(sum(done))
        finally:
            stop.set()
