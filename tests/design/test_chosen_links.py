from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pytest
from brute_force import dense, gain_and_gap, metropolis
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import connected, graphs, links_of

import eigengossip as eg
from eigengossip.design.graphs import spanning, updates
from eigengossip.design.weighting.noise import Noise


def graph_of(design):
    return nx.Graph(design.gossip.network.links.tolist())


@given(graphs(4, 9), st.integers(0, 2**16), st.integers(0, 2))
def test_updates_match_starting_afresh(graph, seed, classes):
    n, generator = len(graph), np.random.default_rng(seed)
    pairs = np.column_stack(np.triu_indices(n, 1))
    drift = (np.eye(n) - 1 / n) @ generator.random((n, classes)) if classes else None
    noise = Noise(n, pairs, drift=drift)
    before = metropolis(graph)[tuple(pairs.T)]
    chosen = generator.choice(len(pairs), 3, replace=False)
    after = before.copy()
    after[chosen] = np.where(before[chosen], 0, generator.uniform(0.1, 0.9, 3))

    state, move = (
        updates.Inverses.of(n, pairs, before, drift),
        (pairs[chosen], (after - before)[chosen]),
    )
    if noise(after) is None:
        assert updates.change(state, *move) == np.inf
        return
    expected = n * (noise(after).value - noise(before).value)
    assert updates.change(state, *move) == pytest.approx(expected)
    updates.commit(state, *move)
    for ours, theirs in zip(state, updates.Inverses.of(n, pairs, after, drift), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)


def test_ten_nodes_of_degree_three_form_the_petersen_graph():
    assert nx.is_isomorphic(graph_of(eg.design.graph(nodes=10, degree=3)), nx.petersen_graph())


def test_64_nodes_of_degree_four_beat_the_torus_and_random_graphs():
    design = eg.design.graph(nodes=64, degree=4, effort=0.3)
    assert gain_and_gap(dense(design.gossip))[0] <= 0.305
    assert [row["name"] for row in design.compare()[1:]] == ["random graph", "ring:64", "torus:8x8"]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_an_edge_budget_comes_close_to_trying_every_choice(seed):
    allowed = connected(7, 0.35, seed)
    choices = filter(nx.is_connected, map(nx.Graph, combinations(allowed.edges, 8)))
    least = min(eg.design.weights(it).noise_gain for it in choices if len(it) == 7)
    assert eg.design.graph(allowed, edges=8).noise_gain <= 1.03 * least


@given(graphs(4, 8), st.integers(2, 4), st.integers(0, 4), st.integers(0, 2))
def test_limits_hold_and_a_refusal_is_right(allowed, degree, spare, count):
    n, required = len(allowed), list(allowed.edges)[:count]
    settings = {"degree": degree, "edges": n - 1 + spare, "required": required, "effort": 0.1}
    try:
        design = eg.design.graph(allowed, **settings)
    except ValueError:
        # Two required links form no cycle, so any answer would hold such a tree.
        for links in combinations(list(allowed.edges)[count:], n - 1 - count):
            tree = nx.Graph([*links, *required])
            assert len(tree) < n or not nx.is_tree(tree) or max(dict(tree.degree).values()) > degree
        return
    found = graph_of(design)
    assert all(found.has_edge(*link) for link in required)
    assert all(allowed.has_edge(*link) for link in found.edges)
    assert design.analysis.max_degree <= degree
    assert design.analysis.edges <= n - 1 + spare
    assert not design.analysis.violations


def test_an_exact_search_takes_over_when_chance_fails(monkeypatch):
    monkeypatch.setattr(spanning, "_TRIES", 0)
    design = eg.design.graph("grid:5x6", degree=2, required=[(7, 8)])
    assert design.analysis.connected
    assert design.analysis.max_degree == 2
    assert graph_of(design).has_edge(7, 8)


def test_the_fewest_links_come_close_to_the_best_tree():
    best = min(eg.design.weights(tree).noise_gain for tree in nx.nonisomorphic_trees(8))
    assert eg.design.graph(nodes=8, edges=7).noise_gain < 1.03 * best


def test_a_number_is_a_name_where_the_names_are_numbers():
    with pytest.raises(ValueError, match="ends at 0, which is not a node"):
        eg.design.graph(nx.complete_graph([1, 2, 3, 4]), degree=2, required=[(0, 3)])


def test_a_seed_repeats():
    first, again = (eg.design.graph(nodes=20, degree=3, seed=5, effort=0.1) for _ in range(2))
    np.testing.assert_array_equal(dense(first.gossip), dense(again.gossip))


@pytest.mark.parametrize(
    ("network", "settings", "message"),
    [
        (None, {"nodes": 8}, "give degree or edges"),
        (None, {"degree": 3}, "one of the two"),
        (None, {"nodes": 10**6, "degree": 3}, "from 2 to 2,000"),
        (None, {"nodes": 8, "edges": 6}, "takes 7 links, and the budget is 6"),
        (None, {"nodes": 8, "degree": 1}, "only makes pairs"),
        (None, {"nodes": 8, "degree": 2, "required": "star:4"}, "0 has 3 required links"),
        (None, {"nodes": 8, "degree": 2, "required": "ring:3"}, "around 0 leave no room"),
        (None, {"nodes": 8, "degree": 2, "required": [(0, 9)]}, "ends at 9"),
        (None, {"nodes": 8, "degree": 2, "required": (0, 1)}, "pairs of nodes"),
        ("ring:8", {"degree": 2, "required": [(0, 4)]}, "not allow the link between 0 and 4"),
        (nx.star_graph("habcd"), {"degree": 3}, "4 parts of the network meet only at h"),
        (nx.complete_bipartite_graph(2, 5), {"degree": 2}, "rules out every choice"),
    ],
)
def test_an_infeasible_request_is_explained(network, settings, message):
    with pytest.raises(ValueError, match=message):
        eg.design.graph(network, **settings)


@given(graphs(3, 8))
def test_the_ranking_matches_editing_the_graph(graph):
    ranking = eg.design.links(graph, count=3)

    def gains(pairs):
        edited = (nx.Graph(set(map(frozenset, graph.edges)) ^ {frozenset(it)}) for it in pairs)
        whole = (it for it in edited if len(it) == len(graph) and nx.is_connected(it))
        return sorted(gain_and_gap(metropolis(it))[0] for it in whole)[:3]

    for edits, pairs in [(ranking.additions, nx.non_edges(graph)), (ranking.removals, graph.edges)]:
        assert [edit.noise_gain for edit in edits] == pytest.approx(gains(pairs), abs=1e-9)
        assert all(edit.optimal_noise_gain <= edit.noise_gain + 1e-12 for edit in edits)


def test_the_exact_ring_is_the_shortest_of_all():
    places = np.random.default_rng(0).random((8, 2)) + np.repeat([[0], [5]], 4, axis=0)
    lengths, links = (
        np.linalg.norm(places - places[:, None], axis=2),
        links_of(nx.complete_graph(8)),
    )
    ring, certain = spanning.cheapest(8, links, lengths[tuple(links.T)], (2, 2), 60)
    tours = (lengths[(0, *order), (*order, 0)].sum() for order in permutations(range(1, 8)))
    assert certain
    assert lengths[tuple(ring.T)].sum() == pytest.approx(min(tours))
