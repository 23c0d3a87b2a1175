import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import eigengossip as eg
from eigengossip.paper import figures, training, trends
from eigengossip.spectral.estimate import mean_of


def test_a_series_keeps_the_gap_and_spans_every_gain():
    base = eg.analyze("torus:4x5")
    rungs = [eg.analyze(gossip) for gossip in training.same_gap_series("torus:4x5", 3)]
    assert [rung.spectral_gap for rung in rungs] == pytest.approx([base.spectral_gap] * 3)
    shares = [20 * rung.noise_gain / base.gap_bound for rung in rungs]
    assert shares == pytest.approx([1, 19**0.5, 19])


def test_changes_are_paired_by_seed_at_each_topologys_best_step():
    series = training.same_gap_series("ring:12", 3)
    sweep = eg.simulate(series, eg.logistic(), rounds=60, step_size=[0.3, 3], seeds=4)
    rows = trends.along(series, [sweep], case="digits", series="ring")

    def finals(row):
        key = row["topology"], row["step_size"]
        runs = (run for run in sweep.runs if (run.topology, run.step_size) == key)
        return np.array([run.curve.final.node_loss for run in sorted(runs, key=lambda r: r.seed)])

    for row in rows:
        changes = finals(row) - finals(rows[0])
        assert row["node_loss_change"] == pytest.approx(changes.mean())
        assert row["node_loss_change_stderr"] == pytest.approx(stats.sem(changes))


@given(st.integers(2, 6), st.floats(-3, 3), st.integers(0, 2**16))
def test_the_verdict_is_that_of_students_test(seeds, shift, seed):
    changes = np.random.default_rng(seed).normal(shift, size=seeds)
    direction = "higher" if changes.mean() > 0 else "lower"
    expected = direction if stats.ttest_1samp(changes, 0).pvalue < 0.05 else "unresolved"
    assert trends.verdict(mean_of(changes), seeds) == expected


def test_a_topology_that_diverges_is_a_finding():
    series = training.same_gap_series("ring:12", 2)
    sweep = eg.simulate(series, eg.ridge(), rounds=200, step_size=50, seeds=2)
    rows = trends.along(series, [sweep], case="digits", series="ring")
    figure = figures.against_gain("", rows, "train_loss")
    assert trends.conclude("", rows, ["train_loss"], figure).findings[0]["verdict"] == "diverged"
