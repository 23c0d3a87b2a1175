"""What designed weights do for ``gpt``: ``python -m benchmarks.design.designs_language FOLDER``.

It resumes in the folder, and takes 15 minutes of one core. Seed 0 tunes the learning rate under
Metropolis weights, and five other seeds judge each weighting at that rate.
"""

import sys
from pathlib import Path

import eigengossip as eg
from benchmarks.support.harness import print_table
from eigengossip.torch import gpt

ALGORITHM, ROUNDS = "muloco,every=10", 400
NETWORKS = "ring:16", "geometric:16,radius=0.4,seed=1", "tree:16"


def study(network, out):
    """Pair the weightings seed by seed."""
    problem = gpt(layers=1, width=32, context=16)
    job = {"algorithm": ALGORITHM, "rounds": ROUNDS}
    size = {"parameters": problem.settings()["parameters"]}
    contenders = {
        "Metropolis": eg.topology(network),
        "For Q": eg.design.weights(network).gossip,
        "For the algorithm's gain": eg.design.weights(network, algorithm=ALGORITHM).gossip,
        "For the loss": eg.design.weights(network, objective="loss", **job, **size).gossip,
    }
    settings = job | {"step_schedule": f"cosine,warmup={ROUNDS // 20}", "batch_size": 4}
    settings |= {"evaluations": 1, "threads": 1}
    out /= network.partition(":")[0]
    rates = [0.008, 0.016, 0.032]
    (best,) = eg.simulate(
        network, problem, step_size=rates, out=out / "tuning", **settings
    ).summary()
    settings |= {"step_size": best.step_size, "seeds": range(1, 6)}
    sweep = eg.simulate(contenders, problem, out=out / "seeds", **settings)
    usual = sweep.summary()[0].test_loss
    gaps = {name: eg.loss_gap(it, **job, **size).value for name, it in contenders.items()}
    names = {row.label: row.topology for row in sweep.summary()}
    for it in sweep.differences("Metropolis", "test_loss"):
        promised = (1 + gaps[names[it.label]]) / (1 + gaps["Metropolis"]) - 1
        real = f"{100 * it.mean / usual:+.2f} ± {100 * (it.high - it.mean) / usual:.2f}"
        yield f"`{network}`", f"{usual:.3f}", names[it.label], f"{100 * promised:+.2f}", real


if __name__ == "__main__":
    header = ["Network", "Metropolis's loss", "Weights", "Estimated change (%)", "Real change (%)"]
    networks = sys.argv[2:] or NETWORKS
    print_table(header, (row for network in networks for row in study(network, Path(sys.argv[1]))))
