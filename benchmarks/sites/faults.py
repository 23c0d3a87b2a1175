"""What faults cost, beside torchft: ``python -m benchmarks.sites.faults [slow] [churn] [frozen]``.

Sites are 20 ms apart on lines of 1 Gbit/s, so it needs root. A gradient is a sleep of 50 ms, so
that they do not compete for the cores. A process is forked with its libraries loaded.
"""

import multiprocessing
import os
import signal
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from benchmarks.support import wan
from benchmarks.support.harness import print_table
from benchmarks.support.systems import lighthouse, ours, torchft

PARAMETERS, STEP, PORT, WARM_STEPS, MOST_STEPS = 1_000_000, 0.05, 29400, 45, 10**4
CONTEXT = multiprocessing.get_context("forkserver")


def gossiping(every, **options):
    return partial(ours, gossip="ring", algorithm=f"diloco,every={every}", survive=True, **options)


THEIRS, QUORUM = partial(torchft, every=40, delay=20, timeout=3), {"heartbeat_timeout_ms": 1000}
#: Each system, with the settings of its coordinator if it has one.
SYSTEMS = {
    "eigengossip, `every=2s`": (gossiping("2s"), None),
    "eigengossip, `every=40,delay=20`": (gossiping("40,delay=20"), None),
    "torchft, a quorum of all live sites": (THEIRS, QUORUM | {"join_timeout_ms": 60_000}),
    "torchft, late sites left out": (THEIRS, QUORUM | {"join_timeout_ms": 100}),
}


@contextmanager
def alone(site, n, model, local, port):
    yield model, local


def train(system, names, site, seconds, moments):
    """Step for ever, and note when each step ends."""
    wan.enter(names[site])
    warnings.simplefilter("ignore")
    model, moments = torch.nn.ParameterList([torch.zeros(PARAMETERS)]), np.asarray(moments)
    local, gradient = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(PARAMETERS)
    with system(site, len(names), model, local, PORT) as (_, optimizer):
        for step in range(np.count_nonzero(moments), MOST_STEPS):
            model[0].grad = gradient
            time.sleep(seconds)
            optimizer.step()
            moments[step] = time.monotonic()


def coordinate(names, options):
    wan.enter(names[0])
    with lighthouse(PORT, 2, **options):
        signal.pause()


class Job:
    """Sites that train, and the moments at which each has ended a step."""

    def __init__(self, system, names, steps):
        self._work, self._steps = partial(train, system, names), steps
        self._moments, self.sites = [CONTEXT.RawArray("d", MOST_STEPS) for _ in names], {}

    def start(self, site):
        arguments = site, self._steps[site], self._moments[site]
        self.sites[site] = CONTEXT.Process(target=self._work, args=arguments)
        self.sites[site].start()

    def moments(self, site, since=0.0):
        return (found := np.array(self._moments[site]))[found > since]

    def longest_step(self, site, since):
        return np.diff([since, *self.moments(site, since), time.monotonic()]).max()


@contextmanager
def running(system, coordinator, steps):
    """Yield a job that is under way, whose sites take steps of these lengths."""
    with wan.network(np.full(2 * [len(steps)], 20), 1000) as names:
        job = Job(system, names, steps)
        try:
            if coordinator is not None:
                CONTEXT.Process(target=coordinate, args=(names, coordinator)).start()
            for site in range(len(steps)):
                job.start(site)
            while min(len(job.moments(site)) for site in job.sites) < WARM_STEPS:
                assert all(it.is_alive() for it in job.sites.values()), "a site has failed"
                time.sleep(0.1)
            yield job
        finally:
            for process in CONTEXT.active_children():
                process.kill()
                process.join()


def slow(job):
    """Return the steps a second of the quick sites."""
    began = time.monotonic()
    time.sleep(60)
    return np.mean([len(job.moments(site, began)) for site in range(3)]) / 60, None


def churn(job):
    """Return the steps of a live second, and the longest step of a site that was never killed."""
    began = time.monotonic()
    for site in 0, 3, 1, 4, 0, 2:
        time.sleep(5)
        job.sites[site].kill()
        time.sleep(10)
        job.start(site)
        time.sleep(5)
    live = 6 * (time.monotonic() - began) - 60
    return sum(len(job.moments(site, began)) for site in range(6)) / live, job.longest_step(
        5, began
    )


def frozen(job):
    """Return the steps a second of the others, and the longest of them."""
    began = time.monotonic()
    os.kill(job.sites[3].pid, signal.SIGSTOP)
    time.sleep(60)
    pace = np.mean([len(job.moments(site, began)) for site in range(3)]) / 60
    return pace, max(job.longest_step(site, began) for site in range(3))


TRIALS = {
    "slow": ("4 sites, one ten times slower", slow, [STEP] * 3 + [10 * STEP]),
    "churn": ("6 sites, one killed every 20 s", churn, [STEP] * 6),
    "frozen": ("4 sites, one frozen for a minute", frozen, [STEP] * 4),
}


def rows(trial, steps):
    with running(alone, None, len(steps) * [STEP]) as job:
        best = 1 / np.mean([np.diff(job.moments(site)).mean() for site in job.sites])
    for name, system in SYSTEMS.items():
        with running(*system, steps) as job:
            pace, longest = trial(job)
        yield name, f"{pace / best:.0%}", f"{longest:.2f}" if longest else "-"


if __name__ == "__main__":
    os.environ |= wan.ENVIRONMENT | {"RUST_LOG": "off"}
    CONTEXT.set_forkserver_preload(
        ["__main__", "benchmarks.support.systems", "torch._dynamo", "torchft"]
    )
    for part in sys.argv[1:] or TRIALS:
        title, *trial = TRIALS[part]
        print_table([title, "Of the steps of a site alone", "Longest step, s"], rows(*trial))
