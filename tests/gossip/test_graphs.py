import networkx as nx
import numpy as np
import pytest
from brute_force import dense, metropolis
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.gossip.network import Network

SIZES = (1, 2, 3, 4, 5, 12)
SIDES = ((1, 1), (1, 4), (2, 2), (2, 3), (3, 3), (5, 4))
GRAPHS = {
    **{f"ring:{n}": nx.cycle_graph(n) for n in SIZES},
    **{f"line:{n}": nx.path_graph(n) for n in SIZES},
    **{f"star:{n}": nx.star_graph(n - 1) for n in SIZES},
    **{f"complete:{n}": nx.complete_graph(n) for n in SIZES},
    **{f"isolated:{n}": nx.empty_graph(n) for n in SIZES},
    **{f"tree:{n}": nx.full_rary_tree(2, n) for n in SIZES},
    **{f"torus:{a}x{b}": nx.grid_2d_graph(a, b, periodic=True) for a, b in SIDES},
    **{f"grid:{a}x{b}": nx.grid_2d_graph(a, b) for a, b in SIDES},
    **{f"hypercube:{2**k}": nx.hypercube_graph(k) for k in (1, 2, 3, 5)},
    "hypercube:1": nx.empty_graph(1),
    "torus:3x3x3": nx.grid_graph([3, 3, 3], periodic=True),
    "torus:16": nx.grid_2d_graph(4, 4, periodic=True),
    "circulant:12,offsets=1+6+9": nx.circulant_graph(12, [1, 6, 9]),
    "circulant:12,offsets=2+4": nx.circulant_graph(12, [2, 4]),
    "exponential:12,directed=false": nx.circulant_graph(12, [1, 2, 4, 8]),
    "regular:20,degree=3,seed=5": nx.random_regular_graph(3, 20, seed=5),
    "geometric:30,radius=0.3,seed=1": nx.random_geometric_graph(30, 0.3, seed=1),
    "geometric:5,radius=0": nx.empty_graph(5),
}


@pytest.mark.parametrize("spec", GRAPHS)
def test_a_family_is_the_networkx_graph_with_metropolis_weights(spec):
    graph, gossip = GRAPHS[spec].copy(), eg.topology(spec)
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    assert_allclose(dense(gossip), metropolis(graph), atol=1e-15)
    network = gossip.network
    assert network.link_count == len(network.links) == graph.number_of_edges()
    assert network.max_degree == max(degree for _, degree in graph.degree)
    assert gossip.connected == nx.is_connected(graph)


@pytest.mark.parametrize("weights", ["metropolis", "max-degree", "lazy"])
@pytest.mark.parametrize("spec", GRAPHS)
def test_a_closed_form_spectrum_is_the_dense_one(spec, weights):
    gossip = eg.topology(spec, weights=weights)
    assert_allclose(eg.eigenvalues(gossip), np.linalg.eigvalsh(dense(gossip))[::-1], atol=1e-12)


@pytest.mark.parametrize(("n", "degree"), [(10, 0), (10, 3), (10, 8), (10, 9), (31, 28)])
def test_a_regular_graph_has_its_degree_everywhere(n, degree):
    assert set(eg.topology(f"regular:{n},degree={degree}").network.degrees()) == {degree}


def test_the_seed_reaches_a_random_graph():
    first, again, other = (dense(eg.topology("regular:20", seed=seed)) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7))))
def test_direction_repeats_and_loops_do_not_count(pairs):
    graph = nx.empty_graph(8)
    graph.add_edges_from((i, j) for i, j in pairs if i != j)
    network = Network.from_links(8, pairs)
    assert network.links.tolist() == sorted(map(sorted, graph.edges))
    assert network.connected == nx.is_connected(graph)


def test_a_repeated_link_gets_the_mean_of_its_known_costs():
    pairs, latency = [(0, 1), (1, 0), (0, 1), (1, 2)], np.array([2, 4, np.nan, np.nan])
    network = Network.from_links(3, pairs, costs={"latency": latency})
    assert_allclose(network.costs["latency"], [3, np.nan])


def test_a_complete_graph_mixes_without_listing_its_links():
    x = np.arange(200_000.0)[:, None]
    assert_allclose(eg.topology("complete:200000").mixing() @ x, x.mean())
