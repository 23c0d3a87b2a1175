import numpy as np
import pytest
from brute_force import dense, weighted
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg


def check_averages_exactly(n, degree):
    gossip, x = eg.topology(f"base:{n},degree={degree}"), np.eye(n)
    for t in range(gossip.period):
        matrix = gossip.matrix(t)
        assert (matrix != matrix.T).nnz == 0
        assert matrix.min() >= 0
        assert ((matrix != 0).sum(axis=1) - (matrix.diagonal() != 0)).max() <= degree
        x = matrix @ x
    assert_allclose(x, 1 / n, atol=1e-13)


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_a_period_averages_exactly_within_the_degree(degree):
    for n in range(1, 41):
        check_averages_exactly(n, degree)


@pytest.mark.parametrize("n", [*range(243, 251), 1000])
def test_the_degree_holds_where_a_float_logarithm_would_fall_short(n):
    check_averages_exactly(n, 2)


@given(st.integers(1, 300), st.integers(1, 12))
def test_any_size_and_degree_average_exactly(n, degree):
    check_averages_exactly(n, degree)


@pytest.mark.parametrize(
    ("degree", "lengths"),
    [
        (1, [3, 4, 9, 9, 11, 11, 16]),
        (2, [1, 2, 5, 6, 6, 8, 12]),
        (3, [1, 2, 5, 5, 5, 6, 9]),
        (4, [1, 2, 4, 2, 5, 3, 5]),
    ],
)
def test_periods_are_as_short_as_the_authors(degree, lengths):
    sizes = (3, 6, 17, 25, 39, 100, 1000)
    assert [eg.topology(f"base:{n},degree={degree}").period for n in sizes] == lengths


def test_five_nodes_take_the_authors_rounds():
    near, far = [(0, 1, 0.5), (2, 3, 0.5)], [(0, 2, 0.5), (1, 3, 0.5)]
    for t, links in enumerate([near, far, [(0, 1, 0.5), (3, 4, 0.8)], near, far]):
        assert_allclose(dense("base:5", t), weighted(5, links))


@pytest.mark.parametrize(
    ("spec", "gain"),
    [
        ("base:25", 1.119119096),
        ("base:25,degree=3", 0.491579233),
        ("base:100,degree=2", 0.772673437),
    ],
)
def test_exact_averaging_leaves_a_noise_gain(spec, gain):
    analysis = eg.analyze(spec)
    assert analysis.spectral_gap == 1
    assert analysis.noise_gain == pytest.approx(gain, abs=1e-8)
