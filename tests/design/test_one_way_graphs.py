import networkx as nx
import numpy as np
import pytest
from brute_force import dense
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

import eigengossip as eg
from eigengossip.design.graphs.permutations import Mixture, evaluate
from eigengossip.design.schedules.periods import lower_bound

seeds = st.integers(0, 2**16)


def shares_for(n, seed):
    return np.random.default_rng(seed).dirichlet([0.3] * 3, n)


@given(st.integers(3, 7), st.integers(1, 3), seeds)
def test_the_objective_is_what_analysis_finds_and_has_its_slopes(n, degree, seed):
    mixture, shares = Mixture.random(n, degree, np.random.default_rng(seed)), shares_for(n, seed)
    matrix, drift = mixture.matrix(), shares - shares.mean(axis=0)
    value, gradient = evaluate(matrix, drift)
    assert value == pytest.approx(
        eg.analyze(matrix).noise_gain + eg.design.label_bias(matrix, shares)
    )
    slopes = approx_fprime(matrix.ravel(), lambda it: evaluate(it.reshape(n, n), drift)[0], 1e-7)
    np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-3, atol=1e-4)


@settings(max_examples=15)
@given(st.integers(2, 12), st.integers(1, 4), seeds)
def test_a_one_way_graph_keeps_its_degree_and_is_never_above_stl_fw(n, degree, seed):
    design = eg.design.graph(
        nodes=n, degree=degree, directed=True, labels=shares_for(n, seed), effort=0.05, seed=seed
    )
    matrix = dense(design.gossip)
    talks = matrix * (1 - np.eye(n)) > 0
    assert matrix.min() >= 0
    assert max(talks.sum(axis=0).max(), talks.sum(axis=1).max()) <= degree
    np.testing.assert_allclose([matrix.sum(axis=0), matrix.sum(axis=1)], 1)
    ours, *others = (row["noise_gain"] + row["label_bias"] for row in design.compare())
    assert lower_bound(n, degree) - 1e-9 <= ours <= min(others) + 1e-9


def test_one_way_links_mix_better_than_the_best_two_way_ones():
    petersen = eg.design.weights(nx.petersen_graph()).noise_gain
    assert eg.design.graph(nodes=10, degree=3, directed=True).noise_gain < 0.95 * petersen


@pytest.mark.parametrize(
    "arguments",
    [
        {"network": "ring:8"},
        {"nodes": 8, "edges": 9},
        {"nodes": 8, "required": [(0, 1)]},
        {"nodes": 1001},
    ],
)
def test_other_limits_are_refused(arguments):
    with pytest.raises(ValueError, match="leave directed out"):
        eg.design.graph(degree=2, directed=True, **arguments)
