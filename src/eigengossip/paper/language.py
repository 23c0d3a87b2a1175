"""The paper's claim on a language model: how each number of a topology ranks the final loss."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

import eigengossip as eg
from eigengossip.core.arrays import Array
from eigengossip.paper import figures
from eigengossip.paper.experiment import Reproduction, Row, Runner

ALGORITHM = "diloco,every=10"
STAR, RING = "star:16", "ring:16"
#: The last six have one gap, and two of those one Q.
TOPOLOGIES = [
    *("complete:16", "hypercube:16", "regular:16,degree=3", "tree:16", "line:16", STAR),
    *("exponential:16", "one-peer-exp:16", "base:16"),
    *(RING, *(f"ring:16,bulk={bulk}" for bulk in (0, 0.5, 0.7, -0.7, 0.9))),
]
MODEL: dict[str, Any] = {"layers": 2, "width": 32, "context": 32}
SETTINGS: dict[str, Any] = {"rounds": 600, "batch_size": 4, "step_size": 0.005, "seeds": 5}
MODEL_QUICK: dict[str, Any] = {"layers": 1, "width": 8, "context": 8}
SETTINGS_QUICK: dict[str, Any] = SETTINGS | {"rounds": 20, "batch_size": 1, "seeds": 2}
_MEASURES = "inverse_gap", "noise_gain", "algorithm_noise_gain"
_METRICS = "test_loss", "node_loss"
_RESAMPLES = 4000


def language(runner: Runner) -> Reproduction:
    """Train ``gpt`` on each topology, and correlate the ranks of the losses with each number's."""
    from eigengossip.torch import gpt

    model, settings = (MODEL_QUICK, SETTINGS_QUICK) if runner.quick else (MODEL, SETTINGS)
    gossips = list(map(eg.topology, TOPOLOGIES))
    sweep = runner.train("language", gossips, gpt(**model), algorithm=ALGORITHM, **settings)
    rows = list(map(_row, gossips, sweep.summary()))
    measures = {key: np.array([row[key] for row in rows]).round(9) for key in _MEASURES}
    findings, best = [], sweep.best_runs()
    for metric in _METRICS:
        losses = np.array([[run.curve.named()[metric][-1] for run in runs] for runs in best])
        losses[[row["status"] != "ok" for row in rows]] = np.inf
        findings += [{"metric": metric} | it for it in rank_correlations(measures, losses)]
    notes = (
        f"Spearman's correlation over {len(rows)} topologies, with the mean loss of "
        f"{settings['seeds']} seeds. The 95% intervals resample both topologies and seeds.",
        *_star_against_ring(rows, sweep),
    )
    title = runner.title(f"gpt with {ALGORITHM} on 16 nodes, after {settings['rounds']:,} rounds")
    figure = figures.against_measures(title, rows, findings)
    return Reproduction(title, rows, findings, notes, figure)


def _star_against_ring(rows: list[Row], sweep: eg.Sweep) -> Iterator[str]:
    """Compare the two topologies on which the gap and Q disagree most plainly."""
    named = {row["topology"]: row for row in rows}
    if not named.keys() >= {STAR, RING}:
        return
    wider = named[RING]["inverse_gap"] / named[STAR]["inverse_gap"]
    noisier = named[STAR]["noise_gain"] / named[RING]["noise_gain"]
    topology_of = {row.label: row.topology for row in sweep.summary()}
    for it in sweep.differences(RING, "test_loss"):
        if topology_of[it.label] == STAR:
            yield (
                f"The star has {wider:.2g} times the ring's gap, and {noisier:.2g} times its Q. "
                f"Paired by seed, its test loss less the ring's is {it.mean:+.3f} "
                f"({it.low:+.3f} to {it.high:+.3f})."
            )


def rank_correlations(measures: dict[str, Array], losses: Array) -> list[Row]:
    """Return each measure's correlation with the losses, and its lead over the one before it.

    ``losses`` has a row for each topology and a column for each seed.
    """
    from scipy.stats import rankdata

    generator = np.random.default_rng(0)
    rows, seeds = (
        np.vstack([np.arange(count), generator.integers(count, size=(_RESAMPLES, count))])
        for count in losses.shape
    )

    def standardised(values: Array) -> Array:
        ranks = rankdata(values, axis=1) - (len(losses) + 1) / 2
        return ranks / np.linalg.norm(ranks, axis=1, keepdims=True).clip(1e-300)

    def interval(name: str, values: Array) -> Row:
        low, high = np.quantile(values[1:], [0.025, 0.975]).tolist()
        return {"measure": name, "correlation": float(values[0]), "low": low, "high": high}

    ranked = standardised(losses[rows[:, :, None], seeds[:, None]].mean(axis=2))
    found = {key: np.vecdot(standardised(it[rows]), ranked) for key, it in measures.items()}
    leads = {f"{b} less {a}": found[b] - found[a] for a, b in pairwise(found)}
    return [interval(*item) for item in (found | leads).items()]


def _row(gossip: eg.Gossip, summary: eg.Summary) -> Row:
    found = eg.analyze(gossip, algorithm=ALGORITHM)
    assert found.spectral_gap
    row: Row = {"topology": gossip.name, "inverse_gap": 1 / found.spectral_gap}
    row |= {key: getattr(found, key) for key in (*_MEASURES[1:], "outer")}
    keys = "status", "seeds", *(f"{metric}{end}" for metric in _METRICS for end in ("", "_stderr"))
    return row | {key: getattr(summary, key) for key in keys}
