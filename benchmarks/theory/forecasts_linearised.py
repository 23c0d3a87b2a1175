"""Forecasts by linearising, beside simulation: [digits] [mnist] [networks] [time]."""

import sys
from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np

import eigengossip as eg
from benchmarks.support.harness import fashion_mnist, mnist, print_table, seconds, use_one_core

PARTITIONS = "shared", "iid", "dirichlet:1", "dirichlet:0.3", "shards:2", "sorted"
ALGORITHMS = "dsgd", "momentum", "tracking", "exact-diffusion", "dsgd,every=5,outer=auto"
CASES, SEEDS = 120, 40


def values(it):
    return it.consensus_error, it.node_loss - it.train_loss, it.train_loss


def finals(runs):
    seen = np.array([values(run.curve.final) for run in runs])
    return seen.mean(axis=0), seen.std(axis=0, ddof=1) / len(runs) ** 0.5


def compare(problem, spec, algorithm, share, batch_size, rounds, seeds):
    """Return whether it is in range, the errors of the forecast, and the simulation's own.

    They are relative, for the consensus error, the nodes' excess loss and the train loss.
    """
    settings = {"algorithm": algorithm, "batch_size": batch_size, "rounds": rounds}
    limit = eg.forecast(spec, problem, step_size=1e6, **settings).max_step_size
    found = eg.forecast(spec, problem, step_size=share * limit, **settings)
    sweep = eg.simulate(
        spec, problem, step_size=share * limit, seeds=seeds, evaluations=1, **settings
    )
    mean, error = finals(sweep.runs)
    case = problem, spec, algorithm, share, batch_size, found.in_range
    print(*case, (values(found) / mean).round(2), (error / mean).round(2), file=sys.stderr)
    return found.in_range, np.abs(values(found) / mean - 1), error / mean


def summary(results):
    for label, rows in sorted(results.items()):
        errors, own = np.transpose(rows, (1, 0, 2))
        cells = (f"{np.median(it):.0%} ({it.max():.0%})" for it in errors.T)
        close = (errors[:, :2] <= 0.15).all(axis=1).sum()
        yield *label, len(rows), close, *cells, f"{np.median(own[:, 1]):.0%}"


def errors(cases, seeds):
    results = defaultdict(list)
    for problem, *case in cases:
        in_range, *found = compare(problem, *case, seeds)
        alike = problem.partition.kind in ("shared", "iid")
        results["Yes" if in_range else "No", "Alike" if alike else "Skewed"].append(found)
    header = ["In range", "Data", "Cases", "Within 15%", "Consensus error", "Excess loss"]
    print_table([*header, "Train loss", "Simulation's error"], summary(results))


def digits():
    """Draw cases at random from all combinations."""
    models = eg.logistic, partial(eg.logistic, l2=0.01), partial(eg.ridge, l2=0.01)
    problems = [model(partition=it) for model, it in product(models, PARTITIONS)]
    specs = "ring:16", "hypercube:16", "tree:15", "torus:6x6"
    cases = list(product(problems, specs, ALGORITHMS, (0.05, 0.2, 0.5), (1, 8), [400]))
    errors((cases[k] for k in np.random.default_rng(1).choice(len(cases), CASES, False)), SEEDS)


def on_mnist():
    data = mnist()
    problems = [eg.logistic(data, partition=it) for it in ("iid", "dirichlet:1")]
    errors(product(problems, ["ring:16", "torus:6x6"], ["dsgd"], (0.1, 0.5), [1], [1000]), 24)


def networks():
    """Give the forecast over the simulated value, with the simulation's standard error."""
    from eigengossip.torch import lenet, mlp

    def rows(problem, specs, step_sizes, seeds, **settings):
        for step_size in step_sizes:
            own = settings | {"step_size": step_size}
            sweep = eg.simulate(specs, problem, seeds=seeds, evaluations=1, **own)
            for spec, runs in zip(specs, sweep.best_runs(), strict=True):
                found, (mean, error) = eg.forecast(spec, problem, **own), finals(runs)
                ratios = zip(values(found) / mean, error / mean, strict=True)
                cells = (f"{a:.3g} ± {abs(a * b):.1g}" for a, b in ratios)
                yield problem.factory.name, f"`{spec}`", step_size, found.in_range, *cells

    small = mlp("digits", partition="iid"), ["ring:16", "hypercube:16"], (0.03, 0.1, 0.3), 24
    large = lenet(fashion_mnist()), ["ring:8"], (0.03, 0.1), 16
    header = ["Model", "Topology", "Step size", "In range", "Consensus error", "Excess loss"]
    found = *rows(*small, rounds=400, batch_size=4), *rows(*large, rounds=400, batch_size=8)
    print_table([*header, "Train loss"], found)


def times():
    """Forecast 100 topologies, and simulate one seed of each, or of every tenth on MNIST."""

    def row(data, n, rounds, step_size, every):
        gossips = [eg.topology(f"regular:{n},degree={3 + k % 2},seed={k}") for k in range(100)]
        problem = partial(eg.logistic, data, partition="dirichlet:1")
        settings, own = {"rounds": rounds, "step_size": step_size}, problem()
        eg.simulate(gossips[0], problem(), rounds=rounds // 10, step_size=step_size)
        ours = seconds(lambda: [eg.forecast(it, own, **settings) for it in gossips])
        train = partial(eg.simulate, evaluations=1, threads=1, **settings)
        theirs = every * seconds(partial(train, gossips[::every], problem()))
        return data.name, n, rounds, f"{ours:.1f} s", f"{theirs:.0f} s", f"{theirs / ours:.0f}x"

    rows = row(eg.load_data("digits"), 16, 2000, 0.1, 1), row(mnist(), 200, 10_000, 0.02, 10)
    print_table(["Data", "Nodes", "Rounds", "Forecast", "Simulate", "Ratio"], rows)


if __name__ == "__main__":
    use_one_core()
    parts = {"digits": digits, "mnist": on_mnist, "networks": networks, "time": times}
    for part in sys.argv[1:] or parts:
        parts[part]()
