import math

import networkx as nx
import numpy as np
import pytest
from brute_force import dense, gain_and_gap, metropolis
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.spectral import estimate

METHODS = ["auto", "dense", "factorisation", "stochastic"]


@pytest.mark.parametrize(
    ("spec", "gap", "gain"),
    [
        ("ring:256", 0.000401534756093, 31.4354541081),
        ("line:64", 0.00160541353721, 15.4369189519),
        ("torus:16x16", 0.0599692818997, 0.707770136359),
        ("hypercube:64", 24 / 49, 0.199153645833),
        ("star:16", 31 / 256, 14 * 15**2 / (16 * 31)),
        ("line:3", 5 / 9, 4 / 15),
        ("complete:16", 1, 0),
        ("ring:1", 1, 0),
        ("ring:2", 1, 0),
        ("ring:3", 1, 0),
    ],
)
@pytest.mark.parametrize("method", ["closed-form", "dense", "factorisation"])
def test_exact_methods_give_the_known_values(spec, gap, gain, method):
    found = eg.analyze(spec, method=method)
    numbers = found.spectral_gap, found.gap_bound, found.noise_gain
    assert_allclose(numbers, [gap, (1 - gap) / gap, gain], rtol=1e-9, atol=1e-13)
    assert found.noise_gain_error == found.spectral_gap_error == 0


@pytest.mark.parametrize(
    "spec",
    [
        "grid:9x14",
        "tree:150",
        "geometric:120,radius=0.2,seed=1",
        "regular:100,weights=best-constant",
        "grid:9x14,steps=3",
        "tree:60,steps=4,chebyshev",
        "ring:16,weights=max-degree,steps=2,chebyshev",
        "star:40",
        "complete:12",
    ],
)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_agrees_with_the_eigenvalues(spec, method, monkeypatch):
    monkeypatch.setattr(estimate, "TARGET", 0.02)
    gain, gap = gain_and_gap(dense(spec))
    found = eg.analyze(spec, method=method)
    assert found.noise_gain == pytest.approx(gain, 1e-8, 4 * found.noise_gain_error + 1e-12)
    assert found.spectral_gap == pytest.approx(gap, 1e-8, found.spectral_gap_error)
    assert method in ("auto", found.method)
    assert method == "stochastic" or found.noise_gain_error == 0


def test_the_gain_follows_from_the_kemeny_constant_of_two_steps():
    graph = nx.karate_club_graph()
    matrix, n = metropolis(graph), len(graph)
    kemeny = nx.kemeny_constant(nx.from_numpy_array(matrix @ matrix), weight="weight")
    assert eg.analyze(graph).noise_gain == pytest.approx((kemeny - (n - 1)) / n)


@given(st.integers(2, 20), st.floats(0, 1), st.integers(0, 99))
def test_the_gain_ignores_node_order_and_lies_below_the_gap_bound(n, density, seed):
    graph = nx.compose(nx.gnp_random_graph(n, density, seed), nx.random_labeled_tree(n, seed=seed))
    order = np.random.default_rng(seed).permutation(n)
    found, shuffled = eg.analyze(graph), eg.analyze(metropolis(graph)[order][:, order])
    assert shuffled.noise_gain == pytest.approx(found.noise_gain)
    assert found.gap_bound / n - 1e-12 <= found.noise_gain <= found.gap_bound * (n - 1) / n + 1e-12


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "spec",
    [
        "isolated:8",
        "circulant:12,offsets=2",
        "ring:6,drop=1",
        "ring:2,weights=max-degree",
        "ring:50,weights=max-degree",
        "ring:50,weights=max-degree,steps=2",
        "hypercube:64,weights=max-degree",
        "torus:6x10,weights=max-degree",
    ],
)
def test_nodes_that_never_agree_have_no_gap_and_infinite_gain(spec, method):
    if method == "factorisation" and "drop" in spec:
        method = "auto"
    found = eg.analyze(spec, method=method)
    assert (found.spectral_gap, found.gap_bound, found.noise_gain) == (0, math.inf, math.inf)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("weight", [0.7, -0.1])
def test_signed_weights_that_expand_have_infinite_gain(weight, method):
    matrix = np.eye(20) - weight * nx.laplacian_matrix(nx.path_graph(20)).toarray()
    found = eg.analyze(eg.topology(matrix, signed=True), method=method)
    assert (found.spectral_gap, found.noise_gain) == (0, math.inf)


def test_a_matrix_for_push_sum_alone_has_no_gain_or_gap():
    found = eg.analyze([[0.5, 0.2], [0.5, 0.8]])
    assert (found.noise_gain, found.spectral_gap, found.gap_bound) == (None, None, None)


@pytest.mark.parametrize(
    ("spec", "edges", "degree", "messages"),
    [
        ("ring:10", 10, 2, 2),
        ("ring:10,steps=3", 10, 2, 6),
        ("ring:10,local-steps=4", 10, 2, 0.5),
        ("ring:10,drop=0.25", 10, 2, 1.5),
        ("ring:10,directed", 10, 1, 1),
        ("star:10", 9, 9, 1.8),
        ("complete:10", 45, 9, 9),
        ("exponential:8", 20, 3, 3),
        ("one-peer-exp:8", 20, 1, 1),
        ("base:3", 2, 1, 2 / 3),
        ("random-matching:5", 10, 1, 0.8),
    ],
)
def test_links_and_messages_are_the_physical_ones(spec, edges, degree, messages):
    found = eg.analyze(spec)
    assert (found.edges, found.max_degree) == (edges, degree)
    assert found.messages_per_round == pytest.approx(messages)
    assert found.bytes_per_round(1000) == pytest.approx(4000 * messages)


@pytest.mark.parametrize(
    ("spec", "method", "says"),
    [
        ("tree:9", "closed-form", "no closed form"),
        ("base:9", "factorisation", "static symmetric"),
        ("ring:9", "quick", "Unknown method"),
    ],
)
def test_a_method_that_does_not_apply_is_refused(spec, method, says):
    with pytest.raises(ValueError, match=says):
        eg.analyze(spec, method=method)


@pytest.mark.parametrize("spec", ["exponential:8", "base:6", "equidyn:6", "ring:6,local-steps=2"])
def test_only_static_symmetric_gossip_lists_eigenvalues(spec):
    with pytest.raises(ValueError, match="static symmetric"):
        eg.eigenvalues(spec)
