"""Test loss against bytes for the ``gpt`` model: all-reduce, DiLoCo, and DiLoCo on gossip.

``python benchmarks/language.py FOLDER [DEVICE [PROCESSES]]`` resumes in the folder, and draws
``language.png`` there. Each row tries three step sizes on one seed, and the best on three. A run
takes about 70 s on one core.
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

SETTINGS = {"rounds": 3000, "batch_size": 4, "step_schedule": "cosine,warmup=100", "evaluations": 8}
GOSSIP, CENTRAL = "diloco,every=25", "all-reduce,optimizer=adamw,every=25,outer=auto"
STREAMED, CALM = ",compress=int4,fragments=4,delay=5", ",outer-lr=1,outer-momentum=0.7"
GRAPHS = "hypercube:8", "ring:8", "one-peer-exp:8"
#: The topology, the algorithm, and the middle of its step sizes.
ROWS = [
    ("complete:8", "all-reduce,optimizer=adamw", 0.01),
    *(("complete:8", CENTRAL + keys, 0.002) for keys in ("", STREAMED)),
    *((graph, GOSSIP + keys, 0.002) for graph in GRAPHS for keys in ("", STREAMED)),
    *(("complete:8", CENTRAL + CALM + keys, 0.006) for keys in ("", STREAMED)),
    *((graph, GOSSIP + CALM + keys, 0.006) for graph in GRAPHS for keys in ("", STREAMED)),
    *(
        ("hypercube:8", f"{GOSSIP},{keys}", 0.002)
        for keys in ("compress=int4", "fragments=4,delay=5", "compress=top-k:0.05", "outer=local")
    ),
    ("hypercube:8", f"{GOSSIP},outer-lr=0.4", 0.003),
    ("complete:8", f"{CENTRAL},outer-lr=0.4", 0.003),
    ("hypercube:8", f"{GOSSIP},outer=none", 0.01),
]
DRAWN = 9


@cache
def problem(device):
    from eigengossip.torch import gpt

    return gpt(width=48, context=32, device=device)


def measure(folder, device, number):
    """Return a row's three runs, from its folder if they are there."""
    topology, algorithm, middle = ROWS[number]
    out = folder / str(number)
    if (out / "sweep.json").exists() and len((done := eg.load_sweep(out)).runs) == 3 == len(
        done.settings["seeds"]
    ):
        return done
    run = partial(eg.simulate, topology, problem(device), algorithm=algorithm, threads=1, out=out)
    (best,) = run(step_size=[middle / 2, middle, 2 * middle], **SETTINGS).summary()
    return run(step_size=best.step_size, seeds=3, **SETTINGS)


def draw(sweeps, path):
    with canvas.drawing(3.6, path) as figure:
        panel, entries = figure.subplots(), []
        for number, sweep in enumerate(sweeps):
            (row,), style = sweep.summary(), canvas.look((number + 1) // 2)
            streamed = "int4" in row.algorithm
            style |= {"linestyle": "--" if streamed else "-"}
            losses = np.mean([run.curve.test_loss[1:] for run in sweep.runs], axis=0)
            panel.plot(row.bytes_per_round * sweep.runs[0].curve.rounds[1:], losses, **style)
            name = ("all-reduce, AdamW", "DiLoCo")[number > 0] if number < 3 else row.topology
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
        ["Gossip", "Algorithm", "Step size", "Test loss", "Of all-reduce's bytes"],
        (
            [
                *(row.topology, row.algorithm, row.step_size),
                f"{row.test_loss:.3f} ± {row.test_loss_stderr:.3f}",
                f"1/{rows[0].bytes_per_round / row.bytes_per_round:.0f}",
            ]
            for row in rows
        ),
    )
    draw(sweeps[:DRAWN], Path(folder, "language.png"))
