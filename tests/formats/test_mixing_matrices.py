import networkx as nx
import numpy as np
import pytest
from scipy import sparse

import eigengossip as eg

THIRDS = (np.eye(5) + nx.to_numpy_array(nx.cycle_graph(5))) / 3
SIGNED = np.eye(4) - 0.4 * nx.laplacian_matrix(nx.star_graph(3)).toarray()


def assert_doubly_stochastic(matrix):
    np.testing.assert_allclose([matrix.sum(axis=0), matrix.sum(axis=1)], 1, rtol=1e-13)


@pytest.mark.parametrize(
    "kind", [np.array, np.ndarray.tolist, sparse.csr_array, sparse.coo_matrix, sparse.lil_array]
)
def test_a_matrix_in_memory_is_used_as_it_is(kind):
    gossip = eg.topology(kind(THIRDS))
    np.testing.assert_array_equal(gossip.matrix().toarray(), THIRDS)
    assert (gossip.network.link_count, gossip.notes) == (5, ())


def test_changing_a_matrix_afterwards_does_not_change_the_gossip():
    matrix = sparse.csr_array(THIRDS)
    gossip = eg.topology(matrix)
    matrix.data[:] = 0
    np.testing.assert_array_equal(gossip.matrix().toarray(), THIRDS)


def test_adjacency_in_memory_must_be_declared(check):
    adjacency = nx.to_scipy_sparse_array(nx.star_graph(4))
    with pytest.raises(ValueError, match="read_as='adjacency'"):
        eg.topology(adjacency)
    check(eg.topology(adjacency, read_as="adjacency"), nx.star_graph(4))


def test_three_typed_decimals_are_refused_without_repair():
    with pytest.raises(ValueError, match=r"sums to 0\.999, not 1.*--repair"):
        eg.topology(THIRDS.round(3))


@pytest.mark.parametrize(
    "exact",
    [
        THIRDS,
        nx.to_numpy_array(nx.hypercube_graph(3)) / 3,
        np.eye(7) - nx.laplacian_matrix(nx.star_graph(6)).toarray() / 6,
        np.eye(300) - nx.laplacian_matrix(nx.ladder_graph(150)).toarray() / 3,
        sum(np.roll(np.eye(7), shift, axis=1) for shift in (0, 1, 3)) / 3,
    ],
    ids=["ring", "no diagonal", "one empty diagonal", "long and thin", "directed"],
)
def test_repair_restores_the_sums_and_keeps_links_signs_and_symmetry(exact):
    with pytest.warns(UserWarning, match="rounded"):
        gossip = eg.topology(exact.round(3), repair=True)
    mended = gossip.matrix().toarray()
    assert_doubly_stochastic(mended)
    np.testing.assert_allclose(mended, exact, atol=2e-3)
    apart = ~np.eye(len(exact), dtype=bool)
    np.testing.assert_array_equal(mended[apart] != 0, exact[apart] != 0)
    assert mended.min() > -1e-15
    assert gossip.symmetric == np.allclose(exact, exact.T)


def test_single_precision_is_mended_with_a_warning():
    with pytest.warns(UserWarning, match="rounded"):
        gossip = eg.topology(THIRDS.astype(np.float32))
    assert_doubly_stochastic(gossip.matrix().toarray())


def test_repair_does_not_hide_a_wrong_matrix():
    with pytest.raises(ValueError, match="not stochastic"):
        eg.topology(0.9 * THIRDS, repair=True)


def test_negative_weights_need_consent():
    with pytest.raises(ValueError, match=r"\(0, 0\) of the matrix is -0\.2.*--signed"):
        eg.topology(SIGNED)
    np.testing.assert_array_equal(eg.topology(SIGNED, signed=True).matrix().toarray(), SIGNED)


def test_columns_alone_may_sum_to_one_but_rows_alone_may_not():
    matrix = np.array([[0.5, 0.25, 0], [0.5, 0.5, 0.5], [0, 0.25, 0.5]])
    gossip = eg.topology(matrix)
    assert not gossip.doubly_stochastic
    assert (eg.analyze(gossip).noise_gain, eg.analyze(gossip).spectral_gap) == (None, None)
    with pytest.raises(ValueError, match="would not keep the mean"):
        eg.topology(matrix.T)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((2, 3)), "one row and one column for each node"),
        (np.ones(3), "one row and one column for each node"),
        ([[0.5, 0.5], [1]], "differ in length"),
        (np.eye(2) * 1j, "real numbers"),
        ([["a", "b"], ["c", "d"]], "real numbers"),
        ([[1, 0], [np.nan, 1]], r"\(1, 0\) of the matrix is nan"),
        ([np.eye(2), np.eye(3)], "differ in size"),
    ],
)
def test_a_bad_matrix_is_refused_with_its_cause(matrix, message):
    with pytest.raises(ValueError, match=message):
        eg.topology(matrix)
