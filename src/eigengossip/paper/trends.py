"""How a metric changes along a series of topologies, and whether the seeds can tell."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import eigengossip as eg
from eigengossip.paper.experiment import Reproduction, Row
from eigengossip.spectral.estimate import half_width, mean_of

_SETTINGS = ("data", "model", "partition", "l2", "rounds", "batch_size")


def along(topologies: list[eg.Gossip], sweeps: list[eg.Sweep], **labels: str) -> list[Row]:
    """Return each topology's final metrics at its best step, and their change from the first's.

    A seed gives every topology the same start, split and minibatches. So a change is taken seed by
    seed, which removes most of their noise.
    """
    best = {
        summary.topology: (sweep, summary, runs)
        for sweep in sweeps
        for summary, runs in zip(sweep.summary(), sweep.best_runs(), strict=True)
    }
    finals = {
        name: np.array([run.curve.final for run in runs]) * (1 if row.status == "ok" else np.nan)
        for name, (_, row, runs) in best.items()
    }
    rows = []
    for gossip in topologies:
        sweep, summary, runs = best[gossip.name]
        found = eg.analyze(gossip)
        row: Row = labels | {key: sweep.settings[key] for key in _SETTINGS}
        row |= {key: getattr(found, key) for key in ("topology", "spectral_gap", "noise_gain")}
        row |= {key: getattr(summary, key) for key in ("step_size", "grid_edge", "status", "seeds")}
        row["initial_loss"] = float(runs[0].curve.train_loss[0])
        changes = finals[gossip.name] - finals[topologies[0].name]
        for metric, change in zip(eg.Metrics._fields, changes.T, strict=True):
            row |= {key: getattr(summary, key) for key in (metric, f"{metric}_stderr")}
            moved = mean_of(change) if np.isfinite(change).all() else (math.nan, math.nan)
            row[f"{metric}_change"], row[f"{metric}_change_stderr"] = moved
        rows.append(row)
    return rows


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    """Return the rows by their value in a column, in the order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return dict(groups)


def verdict(change: eg.Estimate, seeds: int) -> str:
    """Say which way a change goes, if Student's 95% interval leaves out 0.

    >>> [verdict(eg.Estimate(value, 1.0), seeds=3) for value in (-4.4, 4.2, 4.4)]
    ['lower', 'unresolved', 'higher']
    """
    if math.isnan(change.value):
        return "diverged"
    if abs(change.value) <= half_width(change.error, seeds):
        return "unresolved"
    return "higher" if change.value > 0 else "lower"


def _qualified(direction: str, series: list[Row], metric: str) -> str:
    """Add what the two ends hide: runs that do not train, or a stretch that goes the other way."""
    if direction not in ("higher", "lower"):
        return direction
    if any(row["train_loss"] >= row["initial_loss"] for row in series):
        return f"{direction}, but does not train"
    for a, b in pairwise(series):
        error = math.hypot(a[f"{metric}_stderr"], b[f"{metric}_stderr"])
        step = verdict(eg.Estimate(b[metric] - a[metric], error), b["seeds"])
        if step not in (direction, "unresolved"):
            return f"{direction}, but not throughout"
    return direction


def conclude(title: str, rows: list[Row], metrics: list[str], figure: Figure) -> Reproduction:
    """Compare the two ends of every series."""
    findings = []
    for metric in metrics:
        for case, in_case in grouped(rows, "case").items():
            for series, own in grouped(in_case, "series").items():
                first, last = own[0], own[-1]
                change = eg.Estimate(last[f"{metric}_change"], last[f"{metric}_change_stderr"])
                finding = {"metric": metric, "case": case, "series": series, "first": first[metric]}
                direction = _qualified(verdict(change, last["seeds"]), own, metric)
                findings.append(finding | {"change": change, "verdict": direction})
    seeds = " or ".join(map(str, grouped(rows, "seeds")))
    notes = [
        "A change is from the first topology of a series to its last, on the same seeds: mean ± "
        f"standard error of {seeds}. It is unresolved if its 95% interval holds 0."
    ]
    if at_edge := sum(row["grid_edge"] is not None for row in rows):
        notes.append(f"In {at_edge} of {len(rows)} rows, the best step size is an end of the grid.")
    return Reproduction(title, rows, findings, tuple(notes), figure)
