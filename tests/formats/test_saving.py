import csv

import networkx as nx
import numpy as np
import pytest
from scipy import io

import eigengossip as eg

STATIC = [
    *("ring:1", "ring:2", "ring:3", "ring:9", "isolated:1", "isolated:2", "isolated:4"),
    *("complete:2", "complete:6", "star:5", "star:5,weights=max-degree", "grid:2x3,weights=lazy"),
    *(
        "star:6,weights=best-constant",
        "geometric:12,radius=0.2",
        "exponential:8",
        "equistatic:12,degree=4",
    ),
    *(
        "ring:3,directed",
        "ring:9,steps=3",
        "complete:5,weights=lazy,steps=2",
        "line:6,steps=4,chebyshev",
    ),
]
VARYING = [
    *("one-peer-exp:8", "base:7,degree=2", "random-matching:7,seed=3", "equidyn:9,seed=5"),
    *(
        "equidyn:6,directed",
        "ring:6,drop=0.3,seed=11",
        "complete:5,drop=0.5",
        "isolated:3,drop=0.5",
    ),
    *("ring:5,local-steps=3", "one-peer-exp:4,local-steps=2", "ring:5,steps=2,local-steps=2"),
]
ODD_NAMES = [
    ["=cmd()", "+1", "-x", "@y"],
    ["a,b", 'say "hi"', "c;d", "{e}"],
    ["Zürich", "東京", "<b>&amp;", "it's"],
    ["#general", "%busy", "//host", "a # b"],
    ["source", "target", "node", "n/a"],
    ["a", "A", "b", "B"],
    ["-2", "-1", "5", "10"],
]
EXPORTS = [".graphml", ".mtx", ".csv"]


def reloaded(gossip, path, **options):
    eg.save_topology(gossip, path)
    return eg.topology(path, **options)


@pytest.mark.parametrize("spec", STATIC + VARYING)
def test_the_gossip_file_holds_any_gossip_exactly(tmp_path, spec):
    gossip = eg.topology(spec)
    again = reloaded(gossip, tmp_path / "gossip.json")
    assert (again.n, again.period, again.connected) == (gossip.n, gossip.period, gossip.connected)
    assert again.schedule.degrees() == gossip.schedule.degrees()
    np.testing.assert_array_equal(again.network.links, gossip.network.links)
    for t in [*range(7), 10**9]:
        np.testing.assert_array_equal(again.matrix(t).toarray(), gossip.matrix(t).toarray())


@pytest.mark.parametrize("suffix", EXPORTS)
@pytest.mark.parametrize("spec", STATIC)
def test_an_export_holds_the_matrix_of_a_round(tmp_path, spec, suffix):
    gossip = eg.topology(spec)
    again = reloaded(gossip, tmp_path / f"gossip{suffix}", signed=True)
    np.testing.assert_allclose(again.matrix().toarray(), gossip.matrix().toarray(), atol=1e-15)
    assert again.network.names is None


@pytest.mark.parametrize("suffix", [".json", *EXPORTS])
def test_a_matrix_for_push_sum_comes_back_the_same_way_round(tmp_path, suffix):
    matrix = np.array([[0.5, 0.25, 0], [0.5, 0.5, 0.75], [0, 0.25, 0.25]])
    again = reloaded(eg.topology(matrix), tmp_path / f"gossip{suffix}")
    np.testing.assert_array_equal(again.matrix().toarray(), matrix)


@pytest.mark.parametrize("suffix", [".json", *EXPORTS])
@pytest.mark.parametrize("lonely", [0, 3])
def test_a_node_without_links_survives(tmp_path, check, suffix, lonely):
    graph = nx.path_graph(sorted({0, 1, 2, 3} - {lonely}))
    graph.add_node(lonely)
    check(reloaded(eg.topology(graph), tmp_path / f"gossip{suffix}"), graph)


@pytest.mark.parametrize("suffix", [".json", ".graphml", ".csv"])
@pytest.mark.parametrize("names", ODD_NAMES, ids=lambda names: names[0])
def test_odd_names_survive(tmp_path, check, suffix, names):
    graph = nx.path_graph(names)
    again = reloaded(eg.topology(graph), tmp_path / f"gossip{suffix}")
    assert list(again.network.names) == names
    check(again, graph)


@pytest.mark.parametrize("suffix", [".json", ".graphml"])
def test_costs_survive_even_where_some_are_missing(tmp_path, cities, suffix):
    del cities["Oslo"]["Rome"]["latency"]
    gossip = eg.topology(cities)
    costs = reloaded(gossip, tmp_path / f"gossip{suffix}").network.costs
    assert list(costs) == ["latency"]
    np.testing.assert_array_equal(costs["latency"], gossip.network.costs["latency"])


def test_new_weights_replace_those_that_a_file_came_with(tmp_path):
    eg.save_topology(eg.topology("star:4,weights=lazy"), tmp_path / "old.graphml")
    gossip = eg.topology(tmp_path / "old.graphml", read_as="adjacency")
    assert reloaded(gossip, tmp_path / "new.graphml").matrix()[0, 1] == 1 / 4


def test_other_libraries_read_the_exports(tmp_path):
    gossip = eg.topology("exponential:5")
    matrix = gossip.matrix().toarray()
    for suffix in EXPORTS:
        eg.save_topology(gossip, tmp_path / f"w{suffix}")
    graph = nx.read_graphml(tmp_path / "w.graphml")
    np.testing.assert_array_equal(nx.to_numpy_array(graph, weight="mixing_weight").T, matrix)
    np.testing.assert_array_equal(io.mmread(tmp_path / "w.mtx").toarray(), matrix)
    table = np.loadtxt(tmp_path / "w.csv", delimiter=",", skiprows=1, usecols=range(1, 6))
    np.testing.assert_array_equal(table, matrix)


def test_a_csv_export_has_distinct_labels_that_are_not_formulas(tmp_path, file):
    text = (
        'graph [ node [ id 0 label "=A1" ] node [ id 1 label "=A1" ] edge [ source 0 target 1 ] ]'
    )
    eg.save_topology(eg.topology(file(text, "net.gml")), tmp_path / "net.csv")
    header = next(csv.reader((tmp_path / "net.csv").read_text().splitlines()))
    assert header == ["node", "'=A1 (0)", "'=A1 (1)"]


@pytest.mark.parametrize(
    ("spec", "name", "message"),
    [
        ("ring:4", "w.txt", "end it in .json"),
        ("one-peer-exp:4", "w.csv", "changes from round to round"),
        ("ring:4,drop=0.5", "w.graphml", "changes from round to round"),
        ("ring:6000", "w.csv", "limited to 5,000 nodes"),
    ],
)
def test_an_export_that_cannot_hold_the_gossip_is_refused(tmp_path, spec, name, message):
    with pytest.raises(ValueError, match=message):
        eg.save_topology(eg.topology(spec), tmp_path / name)
    assert not list(tmp_path.iterdir())
