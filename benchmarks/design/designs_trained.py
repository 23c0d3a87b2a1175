"""What each kind of design does for logistic regression on Fashion-MNIST, against a baseline."""

from functools import cache, partial

import numpy as np
from scipy.stats import t as student

import eigengossip as eg
from benchmarks.support.harness import fashion_mnist, print_table, real_networks

METRICS = ("consensus_error", "node_loss", "train_loss")
ROUNDS, SEEDS, STEPS = 2000, range(1, 21), [0.01, 0.02, 0.05, 0.1, 0.2]
GEOMETRIC = "geometric:64,radius=0.25,seed=1"


def weights(problem):
    design = partial(eg.design.weights, GEOMETRIC)
    return {
        "Metropolis": eg.topology(GEOMETRIC),
        "noise": design().gossip,
        "noise, damping 0.5": design(damping=0.5).gossip,
        "gap": design(objective="gap").gossip,
        "blend": design(problem=problem).gossip,
    }


def graphs():
    design = partial(eg.design.graph, nodes=64, degree=4)
    return {
        "torus": eg.topology("torus:8x8"),
        "random": eg.topology("regular:64,degree=4"),
        "designed": design().gossip,
        "designed, one-way": design(directed=True).gossip,
    }


def labels(problem, seed):
    """Design anew for each seed, as it deals the classes anew."""
    shares = eg.design.label_shares(problem, 64, seed=seed)
    design = partial(eg.design.graph, nodes=64, degree=3, effort=0.3)
    one_way = design(labels=shares, directed=True)
    return {
        "designed without labels": design().gossip,
        "with labels": design(labels=shares).gossip,
        "STL-FW": one_way.baselines()[1],
        "with labels, one-way": one_way.gossip,
    }


def front(path):
    found = eg.design.front(path, transfer=10)
    tree = found.baselines[0]
    point = found.within(eg.design.round_time(tree, transfer=10))
    return {"spanning tree": tree, "front, as quick": point.gossip}


def links(path):
    ranking = eg.design.links(path, count=1)
    return {"as it is": ranking.before.gossip, "best link added": ranking.additions[0].gossip}


def schedules(path):
    design = partial(eg.design.schedule, path, budget=0.5)
    return {
        "MATCHA": design(objective="gap").gossip,
        "noise, signed": design(signed=True).gossip,
        "noise": design().gossip,
    }


def periods():
    design = partial(eg.design.periodic, nodes=25)
    return {
        "one-peer exponential": eg.topology("one-peer-exp:25"),
        "Base-2": eg.topology("base:25,degree=1"),
        "designed": design().gossip,
        "designed, two-way": design(directed=False).gossip,
    }


def study(title, problem, contenders, batch_size=1):
    """Tune the step on the baseline with seed 0, and pair the contenders on fresh seeds.

    Each seed runs one round longer than the last, so that no phase of a period is favoured.
    """
    train = partial(eg.simulate, problem=problem, batch_size=batch_size, evaluations=1)
    baseline, *_ = contenders(0).values()
    step = train(baseline, rounds=ROUNDS, step_size=STEPS).summary()[0].step_size

    def finals(gossip, seed):
        (row,) = train(gossip, rounds=ROUNDS + seed, step_size=step, seeds=[seed]).summary()
        return [row.noise_gain, *(getattr(row, metric) for metric in METRICS)]

    found = np.array([[finals(it, seed) for it in contenders(seed).values()] for seed in SEEDS])
    means, changes = found.mean(axis=0), 100 * (found - found[:, :1]) / found[:, 0].mean(axis=0)
    widths = student.ppf(0.975, len(SEEDS) - 1) * changes.std(axis=0, ddof=1) / len(SEEDS) ** 0.5
    first, *others = contenders(0)
    yield f"{title}, step {step:g}", first, *(f"{mean:.3g}" for mean in means[0])
    for k, name in enumerate(others, start=1):
        cells = zip(changes.mean(axis=0)[k, 1:], widths[k, 1:], strict=True)
        yield "", name, f"{means[k, 0]:.3g}", *(f"{a:+.2f}% ± {b:.2f}" for a, b in cells)


def studies():
    data = fashion_mnist()
    alike, skewed = (eg.logistic(data, partition=it) for it in ("iid", "dirichlet:0.1"))
    fixed = [
        ("Weights", alike, weights(alike)),
        ("Weights, skewed", skewed, weights(skewed)),
        ("Graphs", alike, graphs()),
        ("Periods", alike, periods()),
    ]
    for path in real_networks("aws_latency_long.csv"):
        fixed += [("Front", alike, front(path))]
    for path in real_networks("geantdistance.gml"):
        fixed += [("One link", alike, links(path)), ("Schedules", alike, schedules(path))]
    for title, problem, contenders in fixed:
        yield from study(title, problem, lambda seed, contenders=contenders: contenders)
    by_seed = cache(partial(labels, skewed))
    for batch_size in (1, 16):
        yield from study(f"Labels, skewed, batch {batch_size}", skewed, by_seed, batch_size)


if __name__ == "__main__":
    print_table(["Study", "Gossip", "Q", "Consensus error", "Node loss", "Train loss"], studies())
