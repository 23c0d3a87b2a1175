import math

import brute_force
import numpy as np
import pytest
from brute_force import KINDS, example, shift, switched

import eigengossip as eg
from eigengossip.spectral import estimate


def ring_matchings(weight):
    return [[(i, (i + 1) % 16, weight) for i in range(first, 16, 2)] for first in (0, 1)]


@pytest.mark.parametrize("local_steps", [1, 3])
@pytest.mark.parametrize("method", ["auto", "dense"])
@pytest.mark.parametrize("kind", KINDS)
def test_gain_and_gap_solve_the_kronecker_equations(kind, method, local_steps):
    gossip, law = example(kind, local_steps)
    found = eg.analyze(gossip, method=method)
    assert found.noise_gain == pytest.approx(brute_force.noise_gain(law), rel=1e-9)
    assert found.spectral_gap == pytest.approx(brute_force.gap(law), rel=1e-9)
    assert (found.gap_bound is None) == (len(law) > 1)


@pytest.mark.parametrize("kind", KINDS)
def test_probes_agree_with_the_kronecker_equations(kind, monkeypatch):
    monkeypatch.setattr(estimate, "TARGET", 0.03)
    gossip, law = example(kind, local_steps=2)
    found, gain = eg.analyze(gossip, method="stochastic"), brute_force.noise_gain(law)
    assert found.noise_gain == pytest.approx(gain, abs=4 * found.noise_gain_error + 1e-4)
    assert found.spectral_gap == pytest.approx(brute_force.gap(law), rel=0.005)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "steps" not in kind])
def test_messages_are_the_expected_entries_off_the_diagonal(kind):
    gossip, law = example(kind)
    away = ~np.eye(gossip.n, dtype=bool)
    sent = sum(chance * np.count_nonzero(w[away]) for phase in law for chance, w in phase)
    assert eg.analyze(gossip).messages_per_round == pytest.approx(sent / len(law) / gossip.n)


@pytest.mark.parametrize(
    ("gossip", "gain"),
    [
        ("ring:16,directed", 4.375),
        ("one-peer-exp:16", 0.6875),
        ("one-peer-exp:25", 0.802715319),
        ("random-matching:16", 15 * 14 / 16**2),
        ("ring:16,drop=0.5", 3.77303899274),
        ([brute_force.weighted(16, links) for links in ring_matchings(0.5)], 1.3125),
        (switched(16, ring_matchings(0.25), [1, 1]), 2.05667839059),
        (switched(16, ring_matchings(0.5), [0.5, 0.5]), 2.84974489796),
        (switched(16, ring_matchings(1), [0.25, 0.25]), math.inf),
    ],
)
def test_schedules_have_their_own_gain_and_not_that_of_their_mean(gossip, gain):
    assert eg.analyze(gossip).noise_gain == pytest.approx(gain, rel=1e-8)


@pytest.mark.parametrize("spec", ["ring:10,drop=0.3", "equidyn:9", "base:11,local-steps=2"])
def test_the_gain_is_the_disagreement_that_noise_sustains(spec):
    gossip, rng = eg.topology(spec), np.random.default_rng(0)
    x, errors = np.zeros((gossip.n, 50)), []
    for t in range(2100):
        x = gossip.mixing(t) @ (x + rng.standard_normal(x.shape))
        errors.append(x.var(axis=0).mean())
    assert np.mean(errors[100:]) == pytest.approx(eg.analyze(gossip).noise_gain, rel=0.04)


@pytest.mark.parametrize("method", ["dense", "stochastic"])
def test_a_directed_matrix_can_lack_a_gap_and_have_a_finite_gain(method):
    matrix = np.array([[0, 1, 0], [0.5, 0, 0.5], [0.5, 0, 0.5]])
    found, gain = eg.analyze(matrix, method=method), brute_force.noise_gain([[(1, matrix)]])
    assert found.spectral_gap == 0
    assert found.noise_gain == pytest.approx(gain, 1e-9, 4 * found.noise_gain_error)


@pytest.mark.parametrize("matrices", [[shift(5, 1)], [shift(6, 1), shift(6, 2)]])
def test_passing_values_round_never_averages_them(matrices):
    found = eg.analyze(matrices)
    assert (found.connected, found.spectral_gap, found.noise_gain) == (True, 0, math.inf)
