import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.spectral import extremes, fill, spectrum


@given(st.integers(2, 700), st.dictionaries(st.integers(1, 699), st.floats(0.01, 1), min_size=1))
def test_a_circulant_spectrum_is_the_fourier_transform_of_a_row(n, weight_of):
    offsets, weights = np.array(list(weight_of)) % n, np.array(list(weight_of.values()))
    ((rates, counts),) = spectrum.circulant(n, offsets, weights)
    expected = weights.sum() - n * np.fft.ifft(np.bincount(offsets, weights, n))
    assert_allclose(rates, expected[1 : n // 2 + 1], atol=1e-11)
    assert counts.sum() == n - 1


def test_the_pieces_of_a_large_spectrum_hold_every_mode_once():
    sides = [2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in (70_000, 3)]
    pieces = spectrum.product(lambda: spectrum.path(70_000), lambda: spectrum.path(3))
    rates = np.concatenate([piece.rates for piece in pieces])
    assert_allclose(np.sort(rates), np.sort(np.add.outer(*sides).ravel())[1:], atol=1e-12)


@pytest.mark.parametrize("graph", [nx.grid_2d_graph(9, 13), nx.path_graph(300), nx.star_graph(50)])
def test_extreme_rates_by_factorisation_are_the_dense_ones(graph, monkeypatch):
    monkeypatch.setattr(extremes, "SMALL", 0)
    laplacian = nx.laplacian_matrix(graph).astype(float)
    expected = np.linalg.eigvalsh(laplacian.toarray())[[1, -1]]
    assert_allclose(extremes.extreme_rates(laplacian), expected, rtol=1e-8)


def test_an_estimate_of_the_highest_rate_errs_upward(monkeypatch):
    monkeypatch.setattr(extremes, "SMALL", 0)
    monkeypatch.setattr(fill, "MAX_FRONT", 10)
    laplacian = nx.laplacian_matrix(nx.random_regular_graph(4, 500, seed=0)).astype(float)
    expected = np.linalg.eigvalsh(laplacian.toarray())[[1, -1]]
    found = extremes.extreme_rates(laplacian)
    assert_allclose(found, expected, rtol=0.01)
    assert found[1] >= expected[1] - 1e-12


@pytest.mark.parametrize(
    ("spec", "fills"),
    [("grid:150x150", False), ("tree:30000", False), ("star:5000", False), ("regular:9000", True)],
)
def test_only_expanders_are_predicted_to_fill_in(spec, fills):
    assert (fill.front(eg.topology(spec).matrix()) > fill.MAX_FRONT) == fills


def test_an_expander_is_found_beside_other_components():
    graph = nx.disjoint_union_all(
        [nx.empty_graph(2), nx.path_graph(10_000), nx.random_regular_graph(4, 9000, seed=0)]
    )
    assert fill.front(nx.laplacian_matrix(graph)) > fill.MAX_FRONT
