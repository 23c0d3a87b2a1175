"""What it costs to count the data of a slow site equally, where ``every`` is a time.

Three real nodes are on a ring, and the last takes a step in five times the others' time. Each job
runs with its data weighed by speed, always equally, and as the product decides. Arguments choose
the jobs whose names have them.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.support.harness import fashion_mnist, print_table

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from jobs import results

SEEDS, SLOWDOWN, PERIOD_STEPS = 3, 5, 25
WEIGHTINGS = {"by speed": 0, "equally": 1, "default": None}
#: The problem, its options, the algorithm, the learning rate, the rounds and a step's seconds
JOBS = {
    f"MLP, {partition}, rate {rate}": ("mlp", {"partition": partition}, "dsgd", rate, 3000, 0.003)
    for rate in (0.05, 0.2)
    for partition in ("dirichlet:0.1", "dirichlet:3", "iid")
} | {"gpt, iid": ("gpt", {"width": 48, "context": 32}, "dsgd,optimizer=adamw", 0.005, 1500, 0.012)}
JOBS["Logistic, dirichlet:0.1"] = (
    "logistic",
    {"partition": "dirichlet:0.1", "l2": 0.01},
    "dsgd",
    0.05,
    3000,
    0.003,
)


def node(job, unlike, seed, rank):
    """Return the final loss, in training for a convex job, and how far it has balanced."""
    import eigengossip as eg
    import eigengossip.torch as egt
    from eigengossip.runtime.sites.balance import Balance

    model, options, algorithm, rate, rounds, seconds = job
    convex = model == "logistic"
    stepped, share, used, last = Balance.stepped, Balance.share, [], [0.0]

    def paced(self, *arguments):
        time.sleep(max(0, last[0] + seconds * (SLOWDOWN if rank == 2 else 1) - time.monotonic()))
        last[0] = time.monotonic()
        stepped(self, *arguments)

    def forced(self, speed, decided):
        used.append(decided if unlike is None else unlike)
        return share(self, speed, used[-1])

    Balance.stepped, Balance.share = paced, forced
    run = egt.train(
        "ring:3",
        getattr(eg if convex else egt, model)(
            *[] if model == "gpt" else [fashion_mnist()], **options
        ),
        algorithm=f"{algorithm},every={1000 * PERIOD_STEPS * seconds:g}ms",
        step_size=rate,
        step_schedule="cosine,warmup=50",
        batch_size=4 if model == "gpt" else 32,
        rounds=rounds,
        evaluations=1,
        seed=seed,
    )
    return (run.curve.train_loss if convex else run.curve.test_loss)[-1], np.mean(used)


def row(name, weighting):
    work = partial(node, JOBS[name], WEIGHTINGS[weighting])
    losses, balanced = np.transpose([results(partial(work, k), 3)[2] for k in range(SEEDS)])
    error = losses.std(ddof=1) / SEEDS**0.5
    return name, weighting, f"{losses.mean():.3f} ± {error:.3f}", f"{balanced.mean():.0%}"


if __name__ == "__main__":
    names = [name for name in JOBS if all(word in name for word in sys.argv[1:])]
    rows = (row(name, weighting) for name in names for weighting in WEIGHTINGS)
    print_table(["Job", "Data count", "Loss", "Balanced"], rows)
