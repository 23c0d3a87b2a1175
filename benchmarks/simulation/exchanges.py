"""What a codec or fragments add to a simulated round.

``python -m benchmarks.simulation.exchanges``.

Every round has an exchange. Times are of one core, and a ratio is to the first row of its job.
"""

import time
from statistics import median

import torch

import eigengossip as eg
from benchmarks.support.harness import fashion_mnist, print_table, use_one_core
from eigengossip.simulation.engines.choice import StepwiseEngine, start_engine
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch import gpt, mlp

KEYS = (
    *("", ",compress=int4", ",compress=int2", ",every=4,fragments=4"),
    ",every=4,fragments=4,delay=2,compress=int2",
)


def column(problem, nodes, batch_size, algorithm, plain=None):
    """Return the cells of a job. A ``plain`` engine takes the place of the quickest."""
    ring, laps = eg.topology(f"ring:{nodes}"), {}
    for keys in KEYS:
        recipe = Recipe(ring, 1e-3, 10**6, eg.algorithm(algorithm + keys), batch_size=batch_size)
        task, engine = start_engine(problem, recipe, threads=1)
        laps[plain(task, recipe) if plain else engine] = []
    for _ in range(6):
        for engine, own in laps.items():
            start = time.thread_time()
            engine.advance(8)
            own.append((time.thread_time() - start) / 8)
    times = [median(own[1:]) for own in laps.values()]
    return [f"{1000 * it:.2f} ms, {it / times[0]:.1f}x" for it in times]


if __name__ == "__main__":
    use_one_core()
    torch.set_num_threads(1)
    jobs = {
        "Logistic regression, 200 nodes": (eg.logistic(fashion_mnist()), 200, 1, "dsgd"),
        "The same, all stepwise": (eg.logistic(fashion_mnist()), 200, 1, "dsgd", StepwiseEngine),
        "MLP, 25 nodes": (mlp(fashion_mnist()), 25, 8, "dsgd"),
        "`gpt`, Muon and an outer step, 8 nodes": (
            gpt(width=48, context=32),
            8,
            4,
            "dsgd,optimizer=muon,outer=local",
        ),
    }
    names = (f"`{it[1:]}`" if it else "Plain" for it in KEYS)
    print_table(["", *jobs], zip(names, *(column(*it) for it in jobs.values()), strict=True))
