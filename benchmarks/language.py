"""Test loss against bytes for the ``gpt`` model: all-reduce, DiLoCo, and DiLoCo on gossip.

``python benchmarks/language.py FOLDER [DEVICE [PROCESSES]]`` resumes in the folder, and draws
``language.png`` there. A run takes about a minute on one core.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import print_table

import eigengossip as eg
from eigengossip.report import canvas

SETTINGS = {"rounds": 2000, "batch_size": 4, "step_schedule": "cosine,warmup=100", "evaluations": 5}
GOSSIP, CENTRAL = "diloco,every=25", "all-reduce,optimizer=adamw,every=25,outer=auto"
STREAMED, CALM = ",compress=int4,fragments=4,delay=5", ",outer-lr=1,outer-momentum=0.7"
GRAPHS = {"hypercube:8": "", "ring:8": "", "one-peer-exp:8": ",outer=local"}
#: The topology, the algorithm, the step size and the number of seeds.
ROWS = [
    ("complete:8", "all-reduce,optimizer=adamw", 0.01, 3),
    ("complete:8", CENTRAL, 0.003, 3),
    *(
        (graph, GOSSIP + GRAPHS[graph] + keys, 0.003, 3)
        for graph in GRAPHS
        for keys in ("", STREAMED)
    ),
    ("complete:8", CENTRAL + CALM, 0.006, 3),
    *(("hypercube:8", GOSSIP + CALM + keys, 0.006, 3) for keys in ("", STREAMED)),
    *(
        ("hypercube:8", f"{GOSSIP},{keys}", 0.003, 1)
        for keys in ("compress=int4", "fragments=4,delay=5", "outer=local", "compress=top-k:0.05")
    ),
]
DRAWN = 8


@cache
def problem(device):
    from eigengossip.torch import gpt

    return gpt(width=48, context=32, device=device)


def measure(folder, device, number):
    topology, algorithm, step_size, seeds = ROWS[number]
    own = {"algorithm": algorithm, "step_size": step_size, "seeds": seeds, "threads": 1}
    return eg.simulate(topology, problem(device), out=folder / str(number), **own, **SETTINGS)


def draw(sweeps, path):
    with canvas.drawing(3.6, path) as figure:
        panel, entries = figure.subplots(), []
        for number, sweep in enumerate(sweeps):
            (row,), style = sweep.summary(), canvas.look(number // 2 + (number > 0))
            streamed = "int4" in row.algorithm
            style |= {"linestyle": "--" if streamed else "-"}
            losses = np.mean([run.curve.test_loss[1:] for run in sweep.runs], axis=0)
            panel.plot(row.bytes_per_round * sweep.runs[0].curve.rounds[1:], losses, **style)
            name = ("all-reduce, AdamW", "DiLoCo")[number > 0] if number < 2 else row.topology
            entries.append((name + ", int4, 4 fragments, delay 5" * streamed, style))
        panel.set(xscale="log", xlabel="Bytes sent by each node", ylabel="Test loss (nats a byte)")
        canvas.counting_ticks(panel.xaxis, "B")
        canvas.add_legend(figure, entries)


if __name__ == "__main__":
    folder, device, processes = *sys.argv[1:], *["cpu", "2"][len(sys.argv) - 2 :]
    with ProcessPoolExecutor(int(processes), multiprocessing.get_context("spawn")) as pool:
        sweeps = list(pool.map(partial(measure, Path(folder), device), range(len(ROWS))))
    rows = [sweep.summary()[0] for sweep in sweeps]
    print_table(
        ["Gossip", "Algorithm", "Step size", "Test loss", "By seed", "Of all-reduce's bytes"],
        (
            [
                *(row.topology, row.algorithm, row.step_size),
                f"{row.test_loss:.3f} ± {row.test_loss_stderr:.3f}",
                ", ".join(f"{run.curve.final.test_loss:.3f}" for run in sweep.runs),
                f"1/{rows[0].bytes_per_round / row.bytes_per_round:.0f}",
            ]
            for row, sweep in zip(rows, sweeps, strict=True)
        ),
    )
    draw(sweeps[:DRAWN], Path(folder, "language.png"))
