"""Test loss against steps, bytes and seconds for ``gpt``: DDP, DiLoCo and ``muloco``.

``python -m benchmarks.loss.language FOLDER [PROCESSES]`` resumes in the folder, and draws
``language.png`` there. Seed 0 tunes each contestant, and seeds 1 to 3 measure it, in 45 minutes of
one core. The seconds are those of real sites in emulated regions, for which it needs root.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

import eigengossip as eg
from benchmarks.support.harness import print_table
from eigengossip.report import canvas

SHAPE, BATCH, STEPS = {"width": 48, "context": 32}, 4, 1600
DILOCO = "all-reduce,optimizer=adamw,every=25,outer=mixed"
STREAMED = "muloco,compress=int2,fragments=4,delay=5"
OF_MUON, OF_DILOCO = [0.006, 0.012, 0.024], [0.0015, 0.003, 0.006]
COMPLETE, RING = ("complete:8", "muloco"), ("ring:8", STREAMED)
OUTER = {"outer_momentum": [0.3, 0.5, 0.7]}
#: The topology, the algorithm, the steps, the step sizes, and what else is tuned.
CONTESTANTS = {
    "DDP, AdamW": ("complete:8", "ddp,optimizer=adamw", STEPS, [0.004, 0.008, 0.016], None),
    "DDP, Muon": ("complete:8", "ddp,optimizer=muon", STEPS, OF_MUON, None),
    "DiLoCo, published outer step": ("complete:8", DILOCO, STEPS, OF_DILOCO, None),
    "DiLoCo, tuned": ("complete:8", f"{DILOCO},outer-lr=1", STEPS, OF_DILOCO, OUTER),
    "muloco, complete graph": (*COMPLETE, STEPS, OF_MUON, {"outer_momentum": [0.5, 0.7, 0.8]}),
    "muloco, streamed on a ring": (*RING, STEPS, [0.003, 0.006, 0.012], OUTER),
    "muloco, complete graph, half the steps": (*COMPLETE, STEPS // 2, OF_MUON, OUTER),
    "muloco, streamed on a ring, half the steps": (*RING, STEPS // 2, OF_MUON, OUTER),
}


@cache
def problem():
    from eigengossip.torch import gpt

    return gpt(**SHAPE)


def measure(folder, name):
    """Return the best row of the tuning, and the sweep of fresh seeds with its settings."""
    gossip, algorithm, rounds, step_sizes, tune = CONTESTANTS[name]
    settings = {"rounds": rounds, "step_schedule": f"cosine,warmup={rounds // 20}"}
    run = partial(eg.simulate, gossip, problem(), batch_size=BATCH, threads=1, **settings)
    options = {"algorithm": algorithm, "step_size": step_sizes, "tune": tune}
    (best,) = run(**options, evaluations=1, out=folder / name / "tuning").summary()
    chosen = eg.algorithm(algorithm, **{key: best.options[key] for key in tune or ()})
    options = {"algorithm": chosen, "step_size": best.step_size, "seeds": [1, 2, 3]}
    return best, run(**options, evaluations=8, out=folder / name / "seeds")


def seconds_a_step(folder, name):
    """Time the contestant on real sites, over its third to sixth exchange or ten steps of DDP."""
    from sites_trained import latencies, ours, timed_steps

    gossip, algorithm, *_ = CONTESTANTS[name]
    if not (path := folder / f"{gossip[:4]}-{algorithm}.json").exists():
        first, last = (4, 14) if algorithm.startswith("ddp") else (50, 150)
        way = partial(ours, gossip=gossip.partition(":")[0], algorithm=algorithm)
        optimizer = "muon" if "muon" in algorithm or "muloco" in algorithm else "adamw"
        found = timed_steps(way, optimizer, SHAPE, latencies(8), first, last)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


def draw(sweeps, paces, path):
    with canvas.drawing(3.8, path) as figure:
        panels, entries = figure.subplots(1, 3, sharey=True), []
        for number, (name, sweep) in enumerate(sweeps.items()):
            half, run = "half" in name, sweep.runs[0]
            style = canvas.look(number - 2 * half) | {"linestyle": "--" if half else "-"}
            losses = np.mean([it.curve.test_loss[1:] for it in sweep.runs], axis=0)
            places = run.curve.rounds, run.bytes_sent, run.curve.rounds * paces[name]
            for panel, own in zip(panels, places, strict=True):
                panel.plot(own[1:], losses, **style)
            entries.append((name, style))
        panels[0].set(xlabel="Steps", ylabel="Test loss (nats a byte)", xlim=0)
        panels[1].set(xlabel="Bytes sent by each node", xscale="log")
        panels[2].set(xlabel="Seconds on real sites", xscale="log")
        canvas.counting_ticks(panels[1].xaxis, "B")
        canvas.counting_ticks(panels[2].xaxis, None)
        canvas.add_legend(figure, entries)


def row(name, best, sweep, pace):
    (final,), run = sweep.summary(), sweep.runs[0]
    tuned = [best.step_size, *(it for key, it in best.options.items() if key != "step_size")]
    steps, loss = run.curve.rounds[-1], f"{final.test_loss:.3f} ± {final.test_loss_stderr:.3f}"
    settings = ", ".join(map(str, tuned)) + " (an end of the grid)" * bool(best.grid_edge)
    return name, settings, steps, loss, f"{run.bytes_sent[-1] / 1e6:.3g}", f"{steps * pace:.0f}"


if __name__ == "__main__":
    folder, processes = Path(sys.argv[1]), int(*sys.argv[2:] or [2])
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        found = dict(zip(CONTESTANTS, pool.map(partial(measure, folder), CONTESTANTS), strict=True))
    paces = {name: seconds_a_step(folder, name) for name in found}
    rows = (row(name, *it, paces[name]) for name, it in found.items())
    print_table(["", "Tuned to", "Steps", "Test loss", "MB a node", "Seconds"], rows)
    draw({name: sweep for name, (_, sweep) in found.items()}, paces, folder / "language.png")
