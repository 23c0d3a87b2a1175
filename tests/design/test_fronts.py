from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import connected, graphs

import eigengossip as eg


def priced(graph, seed=0):
    costs = np.random.default_rng(seed).integers(0, 20, graph.number_of_edges()).tolist()
    nx.set_edge_attributes(graph, dict(zip(graph.edges, costs, strict=True)), "latency")
    return graph


def time_of(graph, transfer):
    links = graph.edges(data="latency")
    return max(cost + transfer * max(graph.degree[a], graph.degree[b]) for a, b, cost in links)


def assert_dominates(front):
    rows = front.compare()[len(front.points) :]
    assert rows
    for row in rows:
        assert front.within(row["round_time"]).noise_gain <= 1.0002 * row["noise_gain"] + 1e-12
    assert np.all(np.diff(front.round_times) > 0)
    assert np.all(np.diff([point.noise_gain for point in front.points]) < 0)
    assert not any(point.analysis.violations for point in front.points)


@given(graphs(3, 7), st.sampled_from([0, 3]))
def test_a_front_matches_or_beats_the_usual_overlays(graph, transfer):
    graph = priced(graph)
    front = eg.design.front(graph, transfer=transfer, points=3)
    assert_dominates(front)
    for point, time in zip(front.points, front.round_times, strict=True):
        links = map(tuple, point.gossip.network.links.tolist())
        assert time == time_of(graph.edge_subgraph(links), transfer)
    tree = nx.minimum_spanning_tree(graph, "latency").size("latency")
    assert front.baselines[0].network.costs["latency"].sum() == tree


def test_a_front_comes_close_to_trying_every_subgraph():
    graph = priced(connected(6, 0.4, 3))
    subsets = (links for k in range(5, 16) for links in combinations(graph.edges, k))
    parts = [it for it in map(graph.edge_subgraph, subsets) if len(it) == 6 and nx.is_connected(it)]
    known = [(time_of(part, 4), eg.design.weights(part).noise_gain) for part in parts]
    front = eg.design.front(graph, transfer=4)
    for point, time in zip(front.points, front.round_times, strict=True):
        assert point.noise_gain <= 1.03 * min(gain for own, gain in known if own <= time)


@pytest.mark.parametrize(
    ("name", "transfer"), [("gaia.gml", 500), ("aws-latencies.csv", 5), ("geantdistance.gml", 0)]
)
def test_real_networks_have_a_front_beyond_their_baselines(data, name, transfer):
    front = eg.design.front(eg.design.routed(data / "networks" / name), transfer=transfer, points=4)
    assert {"spanning tree", "shortest ring", "4 nearest"} <= {it.name for it in front.baselines}
    assert_dominates(front)


def test_a_degree_limit_holds_on_the_whole_front():
    front = eg.design.front(priced(nx.complete_graph(9)), degree=3, points=4)
    assert max(point.analysis.max_degree for point in front.points) == 3


@given(graphs())
def test_routing_follows_the_cheapest_paths(graph):
    network, lengths = eg.design.routed(priced(graph)).network, nx.floyd_warshall(graph, "latency")
    assert network.costs["latency"].tolist() == [lengths[a][b] for a, b in network.links.tolist()]


@pytest.mark.parametrize("bad", ["-4", "", "n/a", "slow"])
@pytest.mark.parametrize(
    "text",
    [
        "from,to,latency\nOslo,Lima,9\nLima,Pune,{}\nOslo,Pune,7\nOslo,Rome,2\nRome,Pune,5",
        ",Oslo,Lima,Pune,Rome\nOslo,0,9,7,2\nLima,9,0,{0},3\nPune,7,{0},0,5\nRome,2,3,5,0",
    ],
)
def test_a_bad_cost_is_refused_by_the_name_of_its_link(tmp_path, text, bad):
    (path := tmp_path / "costs.csv").write_text(text.format(bad))
    with pytest.raises(ValueError, match=r"Lima(,| and) Pune"):
        eg.design.front(path)


@pytest.mark.parametrize("bad", [{"latency": -1}, {"latency": "slow"}, {"latency": np.inf}, {}])
def test_a_bad_attribute_is_refused_by_the_name_of_its_link(bad):
    graph = nx.Graph([("a", "b", {"latency": 3}), ("b", "c", bad)])
    with pytest.raises(ValueError, match="latency of the link between b and c is"):
        eg.design.front(graph)


def test_the_other_direction_does_not_hide_a_negative_cost():
    graph = nx.DiGraph([(0, 1, {"latency": -3}), (1, 0, {"latency": 9})])
    with pytest.raises(ValueError, match="between 0 and 1 is -3"):
        eg.design.round_time(graph)


def test_a_bandwidth_is_not_taken_for_a_time():
    with pytest.raises(ValueError, match="'bandwidth'; give as cost"):
        eg.design.front(nx.Graph([(0, 1, {"bandwidth": 5}), (1, 2, {"bandwidth": 1})]))


def test_one_of_several_costs_is_chosen_by_name():
    graph = nx.Graph([("a", "b", {"RTT": 3, "Distance": 40})])
    assert eg.design.round_time(graph, cost="rtt", transfer=2) == 5
    with pytest.raises(ValueError, match="'RTT', 'Distance'; give as cost"):
        eg.design.round_time(graph)
    with pytest.raises(ValueError, match="no costs"):
        eg.design.front("ring:8")
