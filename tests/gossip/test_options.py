import networkx as nx
import numpy as np
import pytest
from brute_force import dense, gain_and_gap, metropolis
from numpy.polynomial import Chebyshev
from numpy.testing import assert_allclose

import eigengossip as eg


@pytest.mark.parametrize("spec", ["ring:9", "tree:10", "complete:6,weights=lazy"])
def test_plain_steps_are_a_power_of_the_matrix(spec):
    assert_allclose(dense(f"{spec},steps=3"), np.linalg.matrix_power(dense(spec), 3), atol=1e-14)


@pytest.mark.parametrize("steps", [1, 2, 5, 16])
@pytest.mark.parametrize("spec", ["ring:12", "tree:10", "star:7", "ring:8,weights=max-degree"])
def test_chebyshev_steps_are_the_polynomial_fitted_to_the_spectrum(spec, steps):
    values, vectors = np.linalg.eigh(dense(spec))
    polynomial = Chebyshev.basis(steps, domain=[values[0], values[-2]])
    expected = vectors * (polynomial(values) / polynomial(1)) @ vectors.T
    gossip = eg.topology(spec, steps=steps, chebyshev=True)
    assert_allclose(dense(gossip), expected, atol=1e-12)
    analysis = eg.analyze(gossip)
    assert_allclose([analysis.noise_gain, analysis.spectral_gap], gain_and_gap(expected), atol=1e-9)


@pytest.mark.parametrize("spec", ["complete:6,weights=lazy", "ring:2", "ring:1"])
def test_chebyshev_steps_average_exactly_if_the_other_eigenvalues_are_equal(spec):
    matrix = dense(f"{spec},steps=2,chebyshev")
    assert_allclose(matrix, 1 / len(matrix))


def test_chebyshev_steps_can_raise_the_noise_gain():
    gains = [
        [eg.analyze(f"ring:64,steps={steps}{kind}").noise_gain for kind in ("", ",chebyshev")]
        for steps in (2, 16)
    ]
    assert_allclose(gains, [[3.62, 4.23], [0.381, 0.096]], rtol=0.005)


def test_a_dropped_link_returns_its_weight_to_both_ends():
    full, gossip = dense("grid:4x4"), eg.topology("grid:4x4,drop=0.25")
    rounds = np.array([dense(gossip, t) for t in range(200)])
    links = np.triu(full, 1) > 0
    assert ((rounds == full) | (rounds == 0) | np.eye(16, dtype=bool)).all()
    assert (rounds == rounds.swapaxes(1, 2)).all()
    assert_allclose(rounds.sum(axis=2), 1)
    assert (rounds[:, links] == 0).mean() == pytest.approx(0.25, abs=0.025)


def test_dropping_nothing_is_static_and_dropping_everything_is_disconnected():
    assert eg.topology("ring:5,drop=0").period == 1
    assert not eg.topology("ring:5,drop=1").connected
    assert_allclose(dense("ring:5,drop=1"), np.eye(5))


def test_local_steps_gossip_in_the_last_round_of_each_turn():
    gossip = eg.topology("one-peer-exp:4,local-steps=3")
    assert gossip.period == 6
    for t in range(12):
        assert_allclose(
            dense(gossip, t), dense("one-peer-exp:4", t // 3) if t % 3 == 2 else np.eye(4)
        )


def test_the_largest_component_keeps_its_names_and_weights():
    gossip = eg.topology(nx.Graph([(0, 1), (2, 5), (5, 7), (7, 9)]), largest_component=True)
    assert gossip.network.names == ("2", "5", "7", "9")
    assert_allclose(dense(gossip), metropolis(nx.path_graph(4)))
    assert "4 of 6 nodes" in gossip.notes[-1]


def test_components_are_numbered_from_the_largest():
    assert eg.topology(nx.Graph([(0, 1), (2, 3), (3, 4)])).components().tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("option", ["weights=lazy", "drop=0.1", "steps=2"])
@pytest.mark.parametrize(
    ("spec", "kind"),
    [("exponential:8", "directed"), ("base:6", "periodic"), ("equidyn:6", "random")],
)
def test_options_of_static_symmetric_gossip_are_refused_elsewhere(spec, kind, option):
    with pytest.raises(ValueError, match=f"is {kind}; leave"):
        eg.topology(f"{spec},{option}")
