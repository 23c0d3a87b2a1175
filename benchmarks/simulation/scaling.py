"""How `simulate` scales with cores, nodes, links and rounds: MNIST, logistic, batch 1."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from statistics import median

import numpy as np
import psutil

import eigengossip as eg
from benchmarks.support.harness import compare_times, mnist, print_table

SIZES = ["ring:200", "ring:2000", "ring:4000"]
DEGREES = ["circulant:200,offsets=1+2", "circulant:200,offsets=1+2+3+4", "torus:14x14"]
KINDS = ["complete:200", "ring:200,bulk=0.9", "one-peer-exp:200", "ring:200,drop=0.1"]


def rounds(problem):
    for spec in SIZES + DEGREES + KINDS:
        gossip = eg.topology(spec)
        settings = {"rounds": 200_000 // gossip.n, "evaluations": 1, "step_size": 0.05}
        runs = eg.simulate(gossip, problem, seeds=5, threads=1, **settings).runs
        each = median(run.training_seconds for run in runs) / settings["rounds"]
        state, spare = np.ones((2, gossip.n, np.prod(problem.shape)), np.float32)
        copy = compare_times({"copy": partial(np.copyto, spare, state)}, 50)["copy"]
        links = f"{gossip.network.link_count:,}"
        yield (
            f"`{spec}`",
            links,
            f"{1e3 * each:.2f}",
            f"{1e6 * each / gossip.n:.2f}",
            f"{each / copy:.1f}",
        )


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.0f} MB"


def command_megabytes(runs):
    """Watch from outside, as a child's own peak counts that of the process it was forked from."""
    with tempfile.TemporaryDirectory() as out:
        line = f"simulate ring:16 --rounds 50 --step-size 0.1 --seeds {runs} -o {out}"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process, peak = (
            psutil.Popen([sys.executable, "-m", "eigengossip", *line.split()], **quiet),
            0,
        )
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    assert process.returncode == 0
    return f"{peak / 1e6:.0f} MB"


def whole_runs(problem):
    ring = partial(eg.simulate, "ring:200", problem)
    for name, settings in [
        ("A sweep of 6 runs", {"step_size": [0.05, 0.1], "seeds": 3}),
        ("One run", {"step_size": 0.05}),
        ("One run of `tracking`", {"step_size": 0.05, "algorithm": "tracking", "rounds": 1000}),
    ]:
        one, two = compare_times(
            {k: partial(ring, threads=k, **settings) for k in (1, 2)}, 3
        ).values()
        yield (
            f"{name}, two cores against one",
            f"{one / two:.2f}x ({two:.2f} s against {one:.2f} s)",
        )
    runs = ring(step_size=0.05, seeds=7, threads=1).runs
    share = median(r.evaluation_seconds / (r.evaluation_seconds + r.training_seconds) for r in runs)
    yield "Evaluation's share of a default run", f"{share:.1%}"
    for spec, count in [("ring:200", 2000), ("ring:200", 20_000), ("ring:2000", 2000)]:
        call = partial(eg.simulate, spec, problem, rounds=count, step_size=0.05, threads=1)
        yield f"Peak memory beside the data, `{spec}`, {count:,} rounds", peak_megabytes(call)
    for count in (100, 1000):
        yield f"Peak memory of the command, {count:,} short runs", command_megabytes(count)
    command = [sys.executable, "-m", "eigengossip", "analyze", "ring:64"]
    call = partial(subprocess.run, command, check=True, capture_output=True)
    yield "`eigengossip analyze ring:64`, start to end", f"{compare_times({'': call})['']:.2f} s"


def main():
    problem = eg.logistic(mnist())
    header = ["Topology", "Links", "ms a round", "µs a node", "Relative to copying the state"]
    print_table(header, rounds(problem))
    print_table(["", "Measured"], whole_runs(problem))


if __name__ == "__main__":
    main()
