"""Fit `loss_gap`, and judge it on runs left out: ``python -m benchmarks.loss.fit [--write]``.

With ``--write``, it replaces the package's ``fitted.json``. A case's loss is that of its best
learning rate. The runs are in four tables:

- ``cpu.csv`` is from ``train.py``.
- ``language.csv`` has the means of three seeds from ``benchmarks/loss/language.py``.
- ``gpu.csv`` is from one H100: a byte-level transformer of 4 layers, width 256 and context 256, on
  Python sources, with 16 windows a node. ``ring:8*1.2`` has 1.2 times Metropolis's link weights.
- ``published.csv`` is from Thérien et al., *MuLoCo* (arXiv 2505.23725), at 20 tokens a parameter.
  Its steps assume a million tokens in each, and its outer step is that of the runs on the GPU.
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares, minimize
from scipy.stats import spearmanr

import eigengossip as eg
from eigengossip.algorithms.composed import Composed
from eigengossip.theory.loss import formula
from eigengossip.theory.loss.model import LossModel

_OF_SCALE = {"small": 0.4, "tiny": 1.5, "large": 1, "larger": 0.7, "muon": 0.3}
#: Each constant's prior mean, and the prior deviation of its weight on each trait.
PRIORS = {
    "scale": (0, {"base": 0.7, **_OF_SCALE, "muon small": 0.2, "muon large": 0.2}),
    "progress_power": (0.25, {"base": 0.1, "small": 0.05, "muon": 0.1}),
    "noise_power": (0.2, {"base": 0.1}),
    "least_noise": (-2, {"base": 1, "muon": 1}),
    "gain_power": (0.8, {"base": 0.3, "small": 0.15, "muon": 0.3}),
    "memory": (0, {"base": 1, "small": 0.5, "muon": 1}),
    "annealing": (0, {"base": 0.3, "small": 1}),
    "most_mean": (3, {"base": 1}),
    "sharp_mean": (-1, {"base": 2, "small": 1}),
    "nodes_power": (0, {"base": 0.3}),
    "sharp": (-1, {"base": 1.5, "small": 0.75, "muon": 1.5}),
    "sharp_power": (0.7, {"base": 0.3, "small": 0.15, "muon": 0.3}),
    "sharp_gain": (-0.5, {"base": 0.5, "small": 0.3, "muon": 0.5}),
    "most_sharp": (1, {"base": 1}),
    "normalising": (0, {"base": 1.5, "small": 0.75}),
    "codec": (-2, {"base": 1.5, "small": 0.75}),
    "flat": (-1, {"base": 1.5, "small": 1.5, "muon": 1, "muon small": 1}),
    "flat_power": (1, {"base": 0.3, "small": 0.4}),
    "flat_gain": (-1, {"base": 0.5, "small": 0.3, "muon": 0.5}),
}
TERMS = [(name, key) for name, (_, deviations) in PRIORS.items() for key in deviations]
MEANS = np.array([PRIORS[name][0] * (key == "base") for name, key in TERMS], float)
DEVIATIONS = np.array([PRIORS[name][1][key] for name, key in TERMS])


def tuned_losses():
    """Return the lowest loss of each size, topology, algorithm and length."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*.csv")):
        for row in csv.DictReader(path.read_text("utf-8").splitlines()):
            case = int(row["parameters"]), row["topology"], row["algorithm"], int(row["rounds"])
            found[case] = min(found.get(case, np.inf), float(row["test_loss"]))
    return {case: loss for case, loss in found.items() if np.isfinite(loss)}


def dynamics(parameters, topology, algorithm, _):
    spec, _, scale = topology.partition("*")
    gossip, method = eg.topology(spec), eg.algorithm(algorithm)
    if scale:
        eye = np.eye(gossip.n)
        gossip = eg.topology(eye + float(scale) * (gossip.matrix().toarray() - eye))
    return LossModel.of(method.gossip(gossip), Composed.of(method), parameters).dynamics


class Runs:
    """The cases, and pairs of each with a DDP of its size. The ``gaps`` have the same job."""

    def __init__(self, losses):
        self.cases = cases = list(losses)
        self.sizes, self.rounds = (np.array([it[k] for it in cases], float) for k in (0, 3))
        self.dynamics = own = formula.Dynamics(*np.array([dynamics(*it) for it in cases], float).T)
        self.traits = formula.traits(self.sizes, own.muon)
        self.jobs = np.column_stack([self.sizes, own.nodes, self.rounds])
        self.ddp = np.array([it[2].startswith("ddp") for it in cases])
        self.own, self.other = np.array(
            [(k, it) for k in range(len(cases)) for it in self._rivals(k)]
        ).T
        logs = np.log(list(losses.values()))
        self.measured = logs[self.own] - logs[self.other]
        self.gaps = ~self.ddp[self.own] & (self.jobs[self.own] == self.jobs[self.other]).all(axis=1)

    def _rivals(self, k):
        """Yield the nearest DDP with a case's optimiser, and for DDP with Muon, that with AdamW."""
        muon, apart = self.dynamics.muon, np.abs(np.log(self.jobs / self.jobs[k])).sum(axis=1)
        able = self.ddp & (self.sizes == self.sizes[k]) & (self.dynamics.nodes > 1)
        able[k] = False
        if (alike := np.flatnonzero(able & (muon == muon[k]))).size:
            yield alike[apart[alike].argmin()]
        if self.ddp[k] and muon[k]:
            yield from np.flatnonzero(self.ddp & (muon == 0) & (apart == 0))

    @np.errstate(all="ignore")  # The search may try negative powers.
    def logs(self, x):
        constants = formula.constants(weights(x), self.traits)
        return formula.log_loss(constants, self.dynamics, self.rounds, self.sizes)

    @np.errstate(all="ignore")
    def predicted(self, x):
        logs = self.logs(x)
        return logs[self.own] - logs[self.other]

    def judged(self, x, kept):
        """Return each pair's prediction, its level, and its distance from some cases."""
        away = formula.distance(self.trained(kept), *self.jobs[self.own].T)
        return np.array([self.predicted(x), self.logs(x)[self.other], away])

    def fit(self, used, start=MEANS):
        """Return the likeliest weights. A small model counts half, and its outliers less."""
        small = self.sizes[self.own] < formula.PARAMETERS
        scales = (0.007 + 0.1 * np.abs(self.measured)) / (2 - small)

        @np.errstate(all="ignore")
        def residuals(x):
            misses = ((self.predicted(x) - self.measured) / scales)[used]
            robust = misses * np.sqrt(2 / (1 + np.hypot(1, misses * small[used])))
            return np.append(robust, (x - MEANS) / DEVIATIONS)

        return least_squares(residuals, start, ftol=1e-5).x

    def trained(self, cases):
        """Return the jobs of some cases, without the published ones."""
        return np.unique(self.jobs[cases & (self.sizes <= formula.PARAMETERS)], axis=0)

    def held_out(self, groups):
        """Judge each gap by a fit without its group."""
        found = np.full((3, len(self.own)), np.nan)
        for group in np.unique(groups[self.own][self.gaps]):
            kept, out = groups != group, groups[self.own] == group
            found[:, out] = self.judged(self.fit(kept[self.own] & kept[self.other]), kept)[:, out]
        return found[:, self.gaps]


def weights(x):
    found = {name: {} for name in PRIORS}
    for (name, key), value in zip(TERMS, x, strict=True):
        found[name][key] = value
    return found


def fit_error(predicted, level, away, measured):
    """Return the weights of the standard error. As of normal misses, it covers 68%."""

    def misses(weights):
        errors = formula.standard_error(weights, level, predicted, away)
        return np.abs(predicted - measured) / errors, errors

    def surprise(logs):
        sizes, errors = misses(np.exp(logs))
        return np.mean(sizes + np.log(errors))

    shape = np.exp(minimize(surprise, np.log([0.01, 0.1])).x)
    return shape * np.quantile(misses(shape)[0], 0.68)


def report(name, predicted, measured, errors):
    misses = np.abs(np.expm1(predicted - measured))
    rank, within = spearmanr(predicted, measured)[0], np.abs(predicted - measured) <= 2 * errors
    print(
        f"| {name} | {len(misses)} | {rank:.2f} | {np.median(misses):.1%} | {within.mean():.0%} |"
    )


if __name__ == "__main__":
    runs = Runs(tuned_losses())
    x, measured = runs.fit(np.ones(len(runs.own), bool)), runs.measured[runs.gaps]
    graphs = np.where(runs.ddp, "none", [it[1].partition(":")[0] for it in runs.cases])
    groups = {"Each graph": graphs, "Each node count": runs.dynamics.nodes, "Each size": runs.sizes}
    folds = {name: runs.held_out(it) for name, it in groups.items()}
    error = fit_error(*np.hstack(list(folds.values())), np.tile(measured, len(folds)))
    folds = {"Nothing": runs.judged(x, runs.sizes > 0)[:, runs.gaps]} | folds
    sizes = runs.sizes[runs.own][runs.gaps]
    print(
        "| Left out | Runs | Rank correlation | Median miss | Within two errors |\n"
        + "|---" * 5
        + "|"
    )
    for kind, rows in {
        "": sizes > 0,
        ", runs on the GPU": sizes == formula.PARAMETERS,
        ", published": sizes > formula.PARAMETERS,
    }.items():
        for name, (predicted, level, away) in folds.items():
            errors = formula.standard_error(error, level, predicted, away)
            report(name + kind, predicted[rows], measured[rows], errors[rows])
    if "--write" in sys.argv:
        found = {
            "weights": weights(x.round(4).tolist()),
            "error": error.round(4).tolist(),
            "jobs": runs.trained(runs.sizes > 0).astype(int).tolist(),
        }
        Path(formula.__file__).with_name("fitted.json").write_text(json.dumps(found) + "\n")
