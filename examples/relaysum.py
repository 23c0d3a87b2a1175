"""RelaySum's experiment on heterogeneous quadratics (Vogels et al., 2021): relaysum.py FOLDER."""

import sys
from pathlib import Path

import numpy as np

import eigengossip as eg

N, D, out = 32, 10, Path(sys.argv[1])
rng = np.random.default_rng(0)
u, _, vt = np.linalg.svd(rng.normal(size=(N, D, D)))
a = u * np.linspace(0.5, 1, D) @ vt
h, directions, best = a.mT @ a, rng.normal(size=(N, D)), rng.normal(size=D)
best /= np.linalg.norm(best)


def curved(x):
    """Apply each node's A'A to its row."""
    return np.einsum("nij,nj->ni", h, x)


def quadratics(zeta2):
    """Node i has the loss |A_i x - b_i|^2, less its value at the optimum, and half its gradient."""
    pulls = curved(directions - np.linalg.solve(h.sum(0), curved(directions).sum(0)))
    pulls *= np.sqrt(zeta2 * N / np.square(pulls).sum())
    return eg.objective(
        loss=lambda x: np.vecdot(x - best, curved(x - best) + 2 * pulls),
        gradient=lambda x: curved(x - best) + pulls,
        start=np.zeros(D),
    )


setting = {
    "grid": {"zeta2": [0, 0.1, 10]},
    "target": "train_loss<1e-6",
    "tune_by": "rounds_to_target",
    "stop_at_target": True,
    "dtype": "float64",
}
steps = [float(f"{size:.2g}") for size in np.geomspace(1e-4, 2.5, 45)]
short = setting | {"rounds": 1000, "evaluations": 300, "step_size": steps[20:]}
long = setting | {"rounds": 100_000, "evaluations": 1000, "step_size": steps[:14:2] + steps[-5::2]}
sweep = (
    eg.simulate("ring:32", quadratics, **long, out=out / "dsgd")
    + eg.simulate("ring:32", quadratics, algorithm="exact-diffusion,tracking", **short)
    + eg.simulate("line:32", quadratics, algorithm="relaysum", **short)
)

labels = {"dsgd": "D-SGD", "exact-diffusion": "Exact diffusion", "tracking": "Gradient tracking"}
labels |= {"relaysum": "RelaySum", "zeta2": r"$\zeta^2$", "train_loss": "Excess loss"}
table = eg.tabulate(sweep, "rounds_to_target", across="zeta2", labels=labels)
table.save(out / "relaysum.tex")
eg.plot_curves(sweep, out / "relaysum.png", panels="zeta2", labels=labels, title="")
print(table, *sweep.advice(), sep="\n")
