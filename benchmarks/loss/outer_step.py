"""The outer step of ``muloco``: ``python -m benchmarks.loss.outer_step FOLDER [PROCESSES]``.

It resumes in the folder, and takes 20 minutes on one core. Each loss is of one seed.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

import eigengossip as eg
from benchmarks.support.harness import print_table

#: The outer rate, the momentum, and whether that shrinks with the learning rate.
STEPS = [
    (1, 0, False),
    (1, 0.3, True),
    (1, 0.5, True),
    (1, 0.5, False),
    (1, 0.7, True),
    (0.7, 0.9, True),
]
#: The gossip, and the rounds. Weights of max-degree give an even ring the eigenvalue -1.
JOBS = [
    *product(["complete:8", "ring:8", "one-peer-exp:8", "ring:8,weights=max-degree"], [400]),
    *product(["complete:8", "ring:8"], [1600]),
]
STEP_SIZES = {400: 0.02, 1600: 0.012}


@cache
def problem():
    from eigengossip.torch import gpt

    return gpt(width=32, context=32)


def loss(folder, case):
    (rate, momentum, anneal), (gossip, rounds) = case
    keys = {"outer_lr": rate, "outer_momentum": momentum, "outer_anneal": anneal}
    sweep = eg.simulate(
        gossip,
        problem(),
        algorithm=eg.algorithm("muloco", **keys),
        step_size=STEP_SIZES[rounds],
        step_schedule=f"cosine,warmup={rounds // 20}",
        out=folder / "-".join(map(str, case[0] + case[1])).replace(":", ""),
        **{"rounds": rounds, "batch_size": 4, "evaluations": 1, "threads": 1},
    )
    (row,) = sweep.summary()
    return f"{row.test_loss:.3f}" if row.status == "ok" else "diverges"


if __name__ == "__main__":
    folder, processes = Path(sys.argv[1]), int(*sys.argv[2:] or [2])
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        losses = pool.map(partial(loss, folder), product(STEPS, JOBS))
        rows = ([*step, *(next(losses) for _ in JOBS)] for step in STEPS)
        jobs = (f"`{gossip}`, {rounds:,}" for gossip, rounds in JOBS)
        print_table(["Rate", "Momentum", "Annealed", *jobs], rows)
