import networkx as nx
import numpy as np
import pytest
from brute_force import gain_and_gap, metropolis
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from eigengossip.spectral.factorisation import (
    Inverse,
    NotPositiveDefiniteError,
    Resolvent,
)


@st.composite
def matrices(draw):
    n, density, seed = draw(st.integers(3, 40)), draw(st.floats(0, 0.5)), draw(st.integers(0, 99))
    return metropolis(
        nx.compose(nx.gnp_random_graph(n, density, seed), nx.random_labeled_tree(n, seed=seed))
    )


@given(matrices())
def test_a_singular_inverse_is_the_pseudoinverse(matrix):
    identity = np.eye(len(matrix))
    expected = np.linalg.pinv(identity - matrix, 1e-10, hermitian=True)
    inverse = Inverse(sparse.csr_array(identity - matrix), singular=True)
    assert_allclose(inverse(identity - 1 / len(matrix)), expected, atol=1e-9)
    assert inverse.trace() == pytest.approx(np.trace(expected), rel=1e-10)


@given(matrices())
def test_the_resolvent_gives_the_dense_gain_and_gap(matrix):
    resolvent = Resolvent(sparse.csr_array(np.eye(len(matrix)) - matrix))
    found = resolvent.total_gain() / len(matrix), resolvent.gap()
    assert_allclose(found, gain_and_gap(matrix), rtol=1e-8, atol=1e-12)


@given(matrices(), st.floats(1e-4, 0.9999))
def test_the_damped_gain_is_a_sum_over_eigenvalues(matrix, decay):
    squares = np.linalg.eigvalsh(matrix)[:-1] ** 2
    expected = np.sum(squares / (1 - decay * squares))
    resolvent = Resolvent(sparse.csr_array(np.eye(len(matrix)) - matrix), decay)
    assert resolvent.total_gain() == pytest.approx(expected, 1e-8, 1e-9)


def test_an_eigenvalue_below_minus_one_is_noticed():
    with pytest.raises(NotPositiveDefiniteError):
        Resolvent(0.6 * nx.laplacian_matrix(nx.cycle_graph(10)))
