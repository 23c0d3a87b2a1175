import networkx as nx
import numpy as np
import pytest
from brute_force import dense, gain_and_gap, metropolis
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg

# The small example of Xiao and Boyd's graph Laplacian problems in CVX.
CVX = nx.Graph(
    {0: [1, 4], 1: [2, 3, 6, 7], 2: [3, 6], 3: [7], 4: [5, 6], 5: [6], 6: [7]},
)


@given(st.integers(2, 14), st.floats(0, 1), st.integers(0, 99))
def test_each_rule_follows_its_formula(n, density, seed):
    graph = nx.compose(nx.gnp_random_graph(n, density, seed), nx.random_labeled_tree(n, seed=seed))
    identity, laplacian = np.eye(n), nx.laplacian_matrix(graph, range(n)).toarray()
    rates = np.linalg.eigvalsh(laplacian)
    expected = {
        "metropolis": metropolis(graph),
        "lazy": (identity + metropolis(graph)) / 2,
        "max-degree": identity - laplacian / laplacian.max(),
        "best-constant": identity - 2 * laplacian / (rates[1] + rates[-1]),
    }
    for rule, matrix in expected.items():
        assert_allclose(dense(eg.topology(graph, weights=rule)), matrix, atol=1e-12)


@pytest.mark.parametrize(("rule", "slem"), [("max-degree", 0.7793), ("best-constant", 0.7119)])
def test_rules_give_the_published_second_eigenvalue(rule, slem):
    gap = eg.analyze(eg.topology(CVX, weights=rule)).spectral_gap
    assert (1 - gap) ** 0.5 == pytest.approx(slem, abs=1e-4)


@pytest.mark.parametrize("spec", ["ring:9", "star:6", "grid:3x4", "tree:12"])
def test_no_other_constant_has_a_larger_gap_than_the_best(spec):
    best = dense(f"{spec},weights=best-constant")
    identity = np.eye(len(best))
    for scale in (0.999, 1.001):
        assert gain_and_gap(identity - scale * (identity - best))[1] < gain_and_gap(best)[1]


def test_a_disconnected_network_has_no_best_constant():
    with pytest.raises(ValueError, match="none is best"):
        eg.topology("isolated:3,weights=best-constant")


def test_an_edge_attribute_called_weight_is_not_a_mixing_weight():
    graph = nx.path_graph(3)
    nx.set_edge_attributes(graph, 0.1, "weight")
    assert eg.analyze(graph).noise_gain == pytest.approx(4 / 15)
