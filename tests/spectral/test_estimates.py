import math

import networkx as nx
import numpy as np
import pytest
from brute_force import dense, gain_and_gap, metropolis, shift

import eigengossip as eg
from eigengossip.spectral import estimate, lanczos
from eigengossip.spectral.estimate import mean_of, sample_mean
from eigengossip.theory.gains import large_schedules


def test_a_mean_comes_with_its_standard_error():
    assert mean_of(np.array([1.0, 3.0])) == pytest.approx((2, 1))
    assert math.isnan(mean_of(np.array([1.0])).error)
    assert mean_of(np.array([1.0, math.inf])) == (math.inf, 0)


def test_sampling_goes_on_to_its_target_or_its_budget():
    def draw(batch):
        return np.random.default_rng(batch).normal(1, 0.05, 8)

    assert sample_mean(draw, 10**6).error == pytest.approx(0.002, rel=0.3)
    assert sample_mean(draw, 64) == mean_of(np.concatenate([draw(batch) for batch in range(8)]))


def test_the_ends_of_a_spectrum_are_within_their_errors():
    laplacian = np.eye(400) - dense("regular:400")
    low, high = np.linalg.eigvalsh(laplacian)[[1, -1]]
    ends = lanczos.ends(laplacian.__matmul__, 400, lambda _: True, least=40)
    assert -1e-12 <= ends.low - low <= ends.low_error
    assert -1e-12 <= high - ends.high <= ends.high_error


@pytest.mark.parametrize(
    ("spec", "seeds"),
    [
        ("regular:300", 100),
        ("base:48,degree=2", 60),
        ("torus:6x6,drop=0.3", 30),
        ("equidyn:30", 30),
    ],
)
def test_standard_errors_cover_the_exact_gain_as_often_as_they_claim(spec, seeds, monkeypatch):
    monkeypatch.setattr(estimate, "TARGET", 0.02)
    gossip = eg.topology(spec)
    exact = eg.analyze(gossip).noise_gain
    runs = [eg.analyze(gossip, method="stochastic", seed=seed) for seed in range(seeds)]
    scores = np.array([(run.noise_gain - exact) / run.noise_gain_error for run in runs])
    assert np.mean(np.abs(scores) < 2) > 0.95 - 3.5 * (0.95 * 0.05 / seeds) ** 0.5
    assert abs(scores.mean()) < 4 / seeds**0.5
    assert 0.65 < scores.std() < 1.4


def test_one_slow_mode_does_not_hide_behind_a_fast_bulk():
    graph = nx.disjoint_union(*[nx.random_regular_graph(8, 200, seed=0)] * 2)
    graph.add_edge(0, 200)
    gain, gap = gain_and_gap(metropolis(graph))
    found = eg.analyze(graph, method="stochastic")
    assert found.noise_gain == pytest.approx(gain, abs=4 * found.noise_gain_error)
    assert found.spectral_gap == pytest.approx(gap, rel=0.005)


def test_a_run_goes_on_until_slow_modes_have_settled():
    """All modes are slow here, so a run that ended early would be too low by many errors."""
    matrix = 0.97 * np.eye(64) + 0.03 * dense("exponential:64")
    exact, found = (eg.analyze(matrix, method=it) for it in ("dense", "stochastic"))
    assert found.noise_gain == pytest.approx(exact.noise_gain, abs=4 * found.noise_gain_error)
    assert found.noise_gain_error <= 1.5 * estimate.TARGET * found.noise_gain


def test_a_run_that_grows_has_an_infinite_gain():
    expanding = eg.topology([1.5 * shift(4, 1) - 0.5 * np.eye(4), shift(4, 2)], signed=True)
    assert eg.analyze(expanding, method="stochastic").noise_gain == math.inf


def test_random_links_that_fill_in_are_probed_without_factors(monkeypatch):
    monkeypatch.setattr(large_schedules, "_square_factorises", lambda _: False)
    monkeypatch.setattr(estimate, "TARGET", 0.02)
    exact, found = (eg.analyze("regular:80,drop=0.2", method=m) for m in ("dense", "stochastic"))
    assert found.noise_gain == pytest.approx(exact.noise_gain, abs=4 * found.noise_gain_error)
    assert found.spectral_gap == pytest.approx(exact.spectral_gap, rel=0.005)
