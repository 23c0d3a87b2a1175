import math

import brute_force
import networkx as nx
import numpy as np
import pytest
from brute_force import KINDS, dense, example

import eigengossip as eg
from eigengossip.spectral import estimate
from eigengossip.theory.measures import effective_neighbours, neglia_alpha, tracking_noise_gain

METHODS = ["auto", "dense", "factorisation", "stochastic"]


def close_to(expected, found):
    return found.value == pytest.approx(expected, 1e-7, 4 * found.error + 1e-12)


@pytest.fixture(autouse=True)
def few_probes(monkeypatch):
    monkeypatch.setattr(estimate, "TARGET", 0.03)


@pytest.mark.parametrize("local_steps", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_exact_measures_solve_the_kronecker_equations(kind, local_steps):
    gossip, law = example(kind, local_steps)
    assert tracking_noise_gain(gossip) == pytest.approx((brute_force.tracking_gain(law), 0))
    for decay in (0, 0.9):
        expected = brute_force.neighbours(law, decay)
        assert effective_neighbours(gossip, decay) == pytest.approx((expected, 0))


@pytest.mark.parametrize(
    "spec", ["exponential:60", "base:30,local-steps=2", "regular:40,drop=0.2", "equidyn:40"]
)
@pytest.mark.parametrize("measure", [tracking_noise_gain, effective_neighbours])
def test_probes_of_a_schedule_agree_with_its_exact_measures(spec, measure):
    found = measure(spec, method="stochastic")
    assert close_to(measure(spec).value, found)
    assert 0 < found.error < 0.1 * found.value


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("spec", ["grid:9x14", "tree:60,steps=3,chebyshev", "line:40,steps=2"])
def test_static_measures_are_sums_over_eigenvalues(spec, method):
    values = np.linalg.eigvalsh(dense(spec))
    rest = values[:-1]
    tracking = np.sum(2 * rest**2 / ((1 - rest) * (1 + rest) ** 3)) / len(values)
    assert close_to(tracking, tracking_noise_gain(spec, method=method))
    for decay in (0, 1e-12, 1e-6, 0.5, 0.999):
        expected = 1 / ((1 - decay) * np.mean(values**2 / (1 - decay * values**2)))
        assert close_to(expected, effective_neighbours(spec, decay, method=method))


@pytest.mark.parametrize("method", METHODS[2:])
@pytest.mark.parametrize("measure", [tracking_noise_gain, effective_neighbours])
def test_sparse_methods_allow_for_local_steps(measure, method):
    spec = "grid:9x14,local-steps=4"
    assert close_to(measure(spec).value, measure(spec, method=method))


def test_the_tracking_gain_is_the_disagreement_that_noise_sustains():
    gossip, rng = eg.topology("equidyn:8,local-steps=2"), np.random.default_rng(0)
    x, errors = np.zeros((8, 50)), []
    tracker = gradient = rng.standard_normal(x.shape)
    for t in range(6000):
        matrix, fresh = gossip.mixing(t), rng.standard_normal(x.shape)
        x, tracker, gradient = matrix @ (x - tracker), matrix @ tracker + fresh - gradient, fresh
        errors.append(x.var(axis=0).mean())
    assert np.mean(errors[200:]) == pytest.approx(tracking_noise_gain(gossip).value, rel=0.08)


def test_tracking_keeps_its_digits_on_a_very_long_ring():
    n = 10**6
    rates = 4 / 3 * np.sin(np.pi * np.arange(1, n) / n) ** 2
    expected = np.sum(2 * (1 - rates) ** 2 / (rates * (2 - rates) ** 3)) / n
    assert tracking_noise_gain(f"ring:{n}").value == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("spec", ["isolated:8", "ring:8,weights=max-degree"])
def test_tracking_has_infinite_gain_if_nodes_never_agree(spec, method):
    assert tracking_noise_gain(spec, method=method) == (math.inf, 0)


@pytest.mark.parametrize(
    ("gossip", "expected"),
    [
        ("ring:32", 6.632115),
        ("star:32", 1.6735808),
        ("hypercube:32", 19.6363636),
        (nx.davis_southern_women_graph(), 11.5381383),
        ("ring:32,directed", 4.1622777),
        ("one-peer-exp:32", 9.2863983),
        ("complete:32", 32),
        ("isolated:32", 1),
    ],
)
def test_effective_neighbours_are_those_of_the_authors_code(gossip, expected):
    assert effective_neighbours(gossip, 0.9).value == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_separate_cliques_are_as_many_neighbours_as_one_holds(method):
    assert close_to(5, effective_neighbours(nx.caveman_graph(8, 5), method=method))


@pytest.mark.parametrize("spec", ["ring:6,drop=1", "circulant:8,offsets=2,drop=0.5"])
def test_disconnected_random_links_have_effective_neighbours(spec):
    static, _, chance = spec.partition(",drop=")
    expected = brute_force.neighbours(brute_force.drops_law(static, float(chance)), 0.9)
    assert close_to(expected, effective_neighbours(spec))


@pytest.mark.parametrize("method", METHODS)
def test_weights_that_outgrow_the_decay_leave_no_neighbours(method):
    matrix = np.eye(20) - nx.laplacian_matrix(nx.path_graph(20)).toarray()
    gossip = eg.topology(matrix, signed=True)
    assert effective_neighbours(gossip, method=method) == (0, 0)
    assert neglia_alpha(gossip) is None


@pytest.mark.parametrize("decay", [1, -0.1, math.nan, "slow"])
def test_a_decay_lies_below_one(decay):
    with pytest.raises(ValueError, match="decay must be"):
        effective_neighbours("ring:8", decay)


@pytest.mark.parametrize("kind", KINDS)
def test_alpha_with_equal_shares_compares_the_mean_mode_with_the_worst(kind):
    gossip, law = example(kind)
    if len(law) > 1:
        assert neglia_alpha(gossip) is None
    else:
        kept = sum(chance * np.sum((w - 1 / gossip.n) ** 2) for chance, w in law[0])
        expected = (kept / (gossip.n - 1) / (1 - brute_force.gap(law))) ** 0.5
        assert neglia_alpha(gossip) == pytest.approx((expected, 0))


def test_alpha_of_gradients_in_one_mode_is_its_eigenvalue_over_the_largest():
    values, vectors = np.linalg.eigh(dense("line:9"))
    for mode in (0, 4, 7):
        gradients = (3 + scale * vectors[:, [mode]] for scale in (1, -2))
        expected = abs(values[mode]) / values[-2]
        assert neglia_alpha("line:9", gradients) == pytest.approx((expected, 0), abs=1e-12)


@pytest.mark.parametrize("spec", ["ring:12", "ring:12,drop=0.4"])
def test_alpha_of_white_gradients_has_an_honest_error(spec):
    gossip, rng = eg.topology(spec), np.random.default_rng(0)
    exact = neglia_alpha(gossip).value
    runs = [neglia_alpha(gossip, rng.normal(size=(30, 12, 3)), seed=seed) for seed in range(60)]
    scores = np.array([(value - exact) / error for value, error in runs])
    assert abs(scores.mean()) < 0.5
    assert 0.7 < scores.std() < 1.4


@pytest.mark.parametrize("spec", ["complete:8", "ring:1", "isolated:4"])
def test_alpha_is_one_if_all_modes_are_alike(spec):
    assert neglia_alpha(spec) == pytest.approx((1, 0))


def test_alpha_is_undefined_with_local_steps_or_equal_gradients():
    assert neglia_alpha("ring:8,drop=0.1,local-steps=2") is None
    assert neglia_alpha("ring:7", [np.full((7, 2), 0.1)]) is None


@pytest.mark.parametrize(
    ("gradients", "says"),
    [([], "empty"), (np.ones((8, 3)), "needs shape"), ([np.full((8, 3), np.nan)], "not finite")],
)
def test_bad_gradients_are_refused(gradients, says):
    with pytest.raises(ValueError, match=says):
        neglia_alpha("ring:8", gradients)


@pytest.mark.parametrize("measure", [tracking_noise_gain, effective_neighbours, neglia_alpha])
def test_a_matrix_for_push_sum_alone_has_no_measures(measure):
    assert measure([[0.5, 0.2], [0.5, 0.8]]) is None
