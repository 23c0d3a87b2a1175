"""Figures 2 to 4, and their converse: training on topologies that differ in one number only.

The paper leaves several settings open. The manual gives the reason for each choice here.
"""

from typing import Any

import numpy as np

import eigengossip as eg
from eigengossip.paper import figures, trends
from eigengossip.paper.experiment import Reproduction, Row, Runner
from eigengossip.paper.sources import unit_length

BASES = {"ring": "ring:200", "line": "line:200", "torus": "torus:10x20"}
L2 = 0.03
LINEAR: dict[str, Any] = {
    "rounds": 2000,
    "step_size": [0.04, 0.05, 0.06, 0.07, 0.08, 0.09, 0.1, 0.2],
    "seeds": 3,
}
#: Added to the paper's grid, on all of which ridge regression on pixels diverges once Q is large.
RIDGE_STEPS = [0.005, 0.01, 0.02]
#: In place of the paper's grid, at which most runs on CIFAR-10 end above their initial loss.
STABLE_STEPS = [0.001, 0.002, 0.004]
LINEAR_QUICK: dict[str, Any] = {"rounds": 150, "step_size": [0.1, 0.2], "seeds": 2}
LENET: dict[str, Any] = {
    "rounds": 750,
    "batch_size": 8,
    "step_size": [0.001, 0.01, 0.1],
    "seeds": 8,
}
LENET_QUICK: dict[str, Any] = LENET | {"rounds": 40, "seeds": 2}


def same_gap_series(base: str, points: int) -> list[eg.Gossip]:
    """Return topologies with the gap of ``base``, from the lowest noise gain to the highest."""
    found = eg.analyze(base)
    assert found.gap_bound is not None
    gains = found.gap_bound / found.nodes * np.geomspace(1, found.nodes - 1, points)
    return [eg.same_gap(base, noise_gain=gain) for gain in gains]


def linear(
    name: str, models: list[Any], data: eg.Dataset, runner: Runner, variant: str | None = None
) -> Reproduction:
    """Measure the final loss against Q at a fixed p, with all the data shared by 200 nodes.

    This is Figures 2 and 4. The variant ``scaled`` gives the examples unit length and regularises,
    and ``stable`` takes step sizes that train.
    """
    name, scaled = f"{name}-{variant}" if variant else name, variant == "scaled"
    data = unit_length(data) if scaled else data
    settings, points = (LINEAR_QUICK, 3) if runner.quick else (LINEAR, 5)
    if variant == "stable":
        settings, points = settings | {"step_size": STABLE_STEPS}, 3
    by_base = {label: same_gap_series(base, points) for label, base in BASES.items()}
    rows: list[Row] = []
    for model in models:
        problem, case = model(data, l2=L2 if scaled else 0), model.__name__
        lower = RIDGE_STEPS if model is eg.ridge and not scaled else []
        own = settings | {"step_size": [*lower, *settings["step_size"]]}
        rows += _tuned(f"{name}-{case}", case, by_base, problem, runner, own)
    what = f"{data.name} at unit length with l2 = {L2}" if scaled else data.name
    title = runner.title(f"{what}, shared by 200 nodes, after {settings['rounds']:,} rounds")
    figure = figures.against_gain(title, rows, "train_loss")
    return trends.conclude(title, rows, ["train_loss", "node_loss"], figure)


def figure3(data: eg.Dataset, runner: Runner) -> Reproduction:
    """Measure LeNet's test accuracy against Q at a fixed p, with IID and non-IID data."""
    from eigengossip.torch import lenet

    settings, points = (LENET_QUICK, 2) if runner.quick else (LENET, 3)
    by_base, rows = {"ring": same_gap_series("ring:25", points)}, list[Row]()
    for partition in ("dirichlet:10", "dirichlet:0.1"):
        problem = lenet(data, partition=partition)
        rows += _tuned(f"figure3-{partition}", partition, by_base, problem, runner, settings)
    title = runner.title(f"LeNet on {data.name}, 25 nodes, after {settings['rounds']:,} rounds")
    figure = figures.against_gain(title, rows, "test_accuracy")
    return trends.conclude(title, rows, ["test_accuracy", "node_loss"], figure)


def _tuned(
    name: str,
    case: str,
    by_base: dict[str, list[eg.Gossip]],
    problem: eg.Problem,
    runner: Runner,
    settings: dict[str, Any],
) -> list[Row]:
    """Let seed 0 pick each topology's step size, and fresh seeds measure it."""
    topologies = [gossip for series in by_base.values() for gossip in series]
    tuning = runner.train(name, topologies, problem, **settings | {"seeds": 1})
    best, sweeps = {row.topology: row for row in tuning.summary()}, []
    for step in sorted({row.step_size for row in best.values()}):
        own = [gossip for gossip in topologies if best[gossip.name].step_size == step]
        fresh = settings | {"step_size": step, "seeds": range(1, 1 + settings["seeds"])}
        sweeps.append(runner.train(f"{name}-step-{step:g}", own, problem, **fresh))
    return [
        row | {"grid_edge": best[row["topology"]].grid_edge}
        for label, series in by_base.items()
        for row in trends.along(series, sweeps, case=case, series=label)
    ]


def converse(data: eg.Dataset, runner: Runner) -> Reproduction:
    """Compare a worse p at a fixed Q with a Q that is as much worse at a fixed p.

    Powers of a ring have its eigenvectors and wider gaps. With the ring's own Q, they lead to a
    topology with both its numbers, and from there the ring's gap is given larger gains.
    """
    settings, factors = (LINEAR_QUICK, [1, 60]) if runner.quick else (LINEAR, [1, 4, 15, 60])
    ring = eg.topology(BASES["ring"])
    gain = eg.analyze(ring).noise_gain
    assert gain is not None

    def built(steps: int, factor: int) -> eg.Gossip:
        base = eg.topology(eg.topology(ring, steps=steps).matrix(), name=f"ring:200^{steps}")
        return eg.same_gap(base, noise_gain=factor * gain)

    worse_gap = [built(factors[-1] // factor, 1) for factor in factors]
    worse_gain = [worse_gap[-1], *(built(1, factor) for factor in factors[1:])]
    paths = {
        "1/p grows, Q stays": worse_gap,
        "1/p grows, ending in the real ring": [worse_gap[0], ring],
        "Q grows, 1/p stays": worse_gain,
    }
    topologies, scaled = [*worse_gap, *worse_gain[1:], ring], unit_length(data)
    rows: list[Row] = []
    for partition in ("shared", "dirichlet:0.1", "sorted"):
        problem = eg.logistic(scaled, l2=L2, partition=partition)
        sweep = runner.train(f"converse-{partition}", topologies, problem, **settings)
        for label, path in paths.items():
            rows += trends.along(path, [sweep], case=partition, series=label)
    title = runner.title(f"Logistic on {data.name}, 200 nodes, after {settings['rounds']:,} rounds")
    figure = figures.against_factor(title, rows)
    return trends.conclude(title, rows, ["train_loss", "node_loss"], figure)
