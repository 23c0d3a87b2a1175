"""The runs on a CPU that `loss_gap` is fitted to: ``python -m benchmarks.loss.train [PROCESSES]``.

It adds to ``cpu.csv`` those that are missing, which for all takes 100 minutes of one core. Each job
has DDP and some algorithms drawn at random, each with its own search for a learning rate.
"""

import csv
import math
import multiprocessing
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from itertools import count, islice
from pathlib import Path

import eigengossip as eg
from eigengossip.theory.stability import instability

RUNS = Path(__file__).with_name("cpu.csv")
COLUMNS = "parameters", "topology", "algorithm", "rounds", "lr", "test_loss"
#: The layers, the width, the context and a node's batch.
SMALL, MIDDLE, LARGE = (1, 24, 16, 8), (2, 32, 32, 4), (2, 64, 32, 4)
#: For each model: how many algorithms a job tries with each optimiser, and its nodes and rounds.
JOBS = {
    SMALL: (
        9,
        {2: [400], 3: [600], 4: [200, 800, 2400], 6: [600], 8: [300, 1200], 16: [600], 32: [400]},
    ),
    MIDDLE: (6, {2: [800], 4: [400, 1200], 8: [600], 16: [400], 32: [300]}),
    LARGE: (4, {4: [600], 8: [400]}),
}
#: The rounds of one node alone.
ALONE = {SMALL: [200, 400, 800, 2400], MIDDLE: [400, 800, 1200, 2400], LARGE: [600, 1200]}
_LEVEL = 0.007  # Two learning rates whose losses differ by less lie either side of the best.


@cache
def problem(layers, width, context):
    from eigengossip.torch import gpt

    return gpt(layers=layers, width=width, context=context)


def tuned(train, start):
    """Return the losses by learning rate, from a walk in factors of 2."""
    losses = {rate: train(rate) for rate in (start, start / 2)}
    while len(losses) < 6:
        best, second = sorted(losses, key=lambda rate: (losses[rate], rate))[:2]
        if min(losses) < best < max(losses) or losses[second] < (1 + _LEVEL) * losses[best]:
            break
        rate = best / 2 if best == min(losses) else best * 2
        losses[rate] = train(rate)
    return losses


def final_loss(model, topology, algorithm, rounds, rate, seed=0):
    """Return the mean model's test loss, after a cosine schedule with 5% of warm-up."""
    warnings.simplefilter("ignore")
    (row,) = eg.simulate(
        topology,
        problem(*model[:3]),
        algorithm=algorithm,
        step_size=rate,
        step_schedule=f"cosine,warmup={rounds // 20}",
        **{"rounds": rounds, "batch_size": model[3], "seeds": [seed]},
        **{"evaluations": 1, "threads": 1},
    ).summary()
    return row.test_loss if row.status == "ok" else math.inf


def rows_of(case):
    model, _, algorithm, _ = case
    start = 0.016 if "adamw" in algorithm and not algorithm.startswith("ddp") else 0.032
    losses = tuned(lambda rate: final_loss(*case, rate), start)
    size = problem(*model[:3]).settings()["parameters"]
    return [(size, *case[1:], rate, f"{loss:.4f}") for rate, loss in sorted(losses.items())]


def drawn(n, rounds, optimizer, choose):
    """Return a topology and an algorithm, or None if they do not go together."""
    graphs = ["ring", "ring", "star", "line", "tree", "one-peer-exp", "exponential"] * (n > 2)
    topology = f"{choose(['complete'] * 3 + graphs)}:{n}"
    every = choose([it for it in (1, 4, 10, 10, 25, 25, 50, 100) if it <= rounds / 6])
    keys = {"optimizer": optimizer, "every": every}
    if outer := every > 1 and choose([None, "local", "local", "local", "mixed", "mixed"]):
        keys |= {"outer": outer, "outer_lr": choose([1, 1, 1, 0.7])}
        keys |= {"outer_momentum": choose([0.3, 0.5, 0.5, 0.7, 0.7, 0.9])}
        keys |= {"outer_anneal": choose([True, True, False])}
    keys["compress"] = choose(["none"] * 5 + ["int4", "int2", "int2", "sign", "top-k:0.1"])
    keys["delay"] = choose([0, 0, 0, every // 4, every // 2, every])
    keys["fragments"] = choose([1, 1, min(4, every)])
    rule = choose(["dsgd", "all-reduce"]) if topology.startswith("complete") else "dsgd"
    try:
        algorithm = eg.algorithm(rule, **keys)
        unstable = instability(algorithm, algorithm.gossip(eg.topology(topology)))
    except ValueError:
        return None
    return None if unstable else (topology, algorithm.name)


def cases():
    """Yield all jobs' baselines, and then their first algorithms, their second, and so on."""
    jobs = []
    for model, (tries, lengths) in JOBS.items():
        for n, all_rounds in (lengths | {1: ALONE[model]}).items():
            for rounds, optimizer in ((a, b) for a in all_rounds for b in ("adamw", "muon")):
                choose = random.Random(f"{model} {n} {rounds} {optimizer}").choice
                draws = filter(None, (drawn(n, rounds, optimizer, choose) for _ in count()))
                ways = [(f"complete:{n}", f"ddp,optimizer={optimizer}")]
                ways += islice(draws, tries * (n > 1))
                jobs += [(k, (model, *way, rounds)) for k, way in enumerate(dict.fromkeys(ways))]
    return [case for _, case in sorted(jobs, key=lambda it: it[0])]


if __name__ == "__main__":
    if not RUNS.exists():
        RUNS.write_text(",".join(COLUMNS) + "\n")
    done = {tuple(row[:4]) for row in csv.reader(RUNS.read_text().splitlines())}
    sizes = {model: problem(*model[:3]).settings()["parameters"] for model in JOBS}
    missing = [it for it in cases() if tuple(map(str, (sizes[it[0]], *it[1:]))) not in done]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(int(*sys.argv[1:] or [2]), context) as pool:
        for future in as_completed([pool.submit(rows_of, case) for case in missing]):
            with RUNS.open("a") as file:
                csv.writer(file, lineterminator="\n").writerows(future.result())
