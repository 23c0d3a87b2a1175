"""What designing for DiLoCo's noise gain does for ``gpt``: designs_language.py FOLDER."""

import sys
from pathlib import Path

from harness import print_table

import eigengossip as eg
from eigengossip.paper.language import ALGORITHM, MODEL, SETTINGS
from eigengossip.torch import gpt


def study(network, out):
    """Pair the weightings seed by seed, in the setting of ``reproduce language``."""
    contenders = {
        "Metropolis": eg.topology(network),
        "Optimal for Q": eg.design.weights(network).gossip,
        "Optimal for the algorithm": eg.design.weights(network, algorithm=ALGORITHM).gossip,
    }
    settings = SETTINGS | {"evaluations": 1, "algorithm": ALGORITHM}
    sweep = eg.simulate(contenders, gpt(**MODEL), out=out / network.partition(":")[0], **settings)
    for row in sweep.summary():
        cells = [f"{row.algorithm_noise_gain:.1f}", f"{row.test_loss:.3f}"]
        for versus in list(contenders)[:2]:
            found = [it for it in sweep.differences(versus, "test_loss") if it.label == row.label]
            cells += [f"{it.mean:+.4f} ± {it.high - it.mean:.4f}" for it in found] or [""]
        yield f"`{network}`", row.topology, *cells


if __name__ == "__main__":
    header = ["Network", "Weights", "Gain", "Test loss", "Less Metropolis", "Less optimal for Q"]
    networks = "ring:16", "geometric:16,radius=0.4,seed=1"
    print_table(header, (row for network in networks for row in study(network, Path(sys.argv[1]))))
