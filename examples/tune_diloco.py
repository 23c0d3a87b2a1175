"""Tune `every` and `outer-lr` for DiLoCo on two graphs: tune_diloco.py FOLDER."""

import sys
from pathlib import Path

import eigengossip as eg

out = Path(sys.argv[1])
sweep = eg.simulate(
    ["ring:16", "hypercube:16"],
    eg.logistic("digits", l2=0.001, partition="iid"),
    algorithm="diloco",
    rounds=800,
    batch_size=4,
    step_size=[0.003, 0.01, 0.03],
    grid={"every": [5, 20, 80]},  # Each has a row, with its best outer rate and step size.
    tune={"outer-lr": [0.1, 0.3, 0.7, 1]},
    tune_by="node_loss",
    target="node_loss<0.4",
    evaluations=20,
    seeds=3,
    out=out,
)
columns = ["step_size", "outer-lr", "node_loss", "bytes_to_target"]
print(eg.tabulate(sweep, columns, versus="ring:16"), *sweep.advice(), sep="\n")

labels = {"diloco": "DiLoCo", "every": "Steps between exchanges"}
drawn = {"metrics": "node_loss", "panels": "topology", "labels": labels, "title": ""}
eg.plot_curves(sweep, out / "bytes.png", against="bytes", **drawn)
eg.plot_final(sweep, out / "every.png", against="every", metric="node_loss", labels=labels)
