import json

import networkx as nx
import numpy as np
import pytest

import eigengossip as eg


def write_json(key):
    return lambda graph, path: path.write_text(json.dumps(nx.node_link_data(graph, edges=key)))


WRITERS = {
    "net.graphml": nx.write_graphml,
    "net.graphml.gz": nx.write_graphml,
    "net.gml": nx.write_gml,
    "NET.GML": nx.write_gml,
    "links.json": write_json("links"),
    "edges.json": write_json("edges"),
}


@pytest.fixture(params=[*WRITERS, "in memory"])
def saved(request, tmp_path):
    def save(graph):
        if request.param not in WRITERS:
            return graph
        WRITERS[request.param](graph, tmp_path / request.param)
        return tmp_path / request.param

    return save


def test_integer_nodes_are_rows_in_order_of_value(saved, graph, check):
    check(eg.topology(saved(graph)), graph, "latency")


def test_names_and_costs_are_kept(saved, cities, check):
    check(eg.topology(saved(cities)), cities, "latency")


def test_a_node_without_links_is_kept(saved, graph, check):
    graph.add_node(6)
    gossip = eg.topology(saved(graph))
    check(gossip, graph)
    assert gossip.components().tolist() == [0, 0, 0, 0, 0, 0, 1]
    assert eg.topology(saved(graph), largest_component=True).n == 6


def test_repeats_and_self_loops_do_not_change_degrees(saved, graph, check):
    crowded = nx.MultiGraph(graph)
    crowded.add_edges_from([(3, 1), (1, 3), (4, 4)])
    check(eg.topology(saved(crowded)), graph, "latency")


def test_links_listed_both_ways_are_undirected(saved, graph, check):
    check(eg.topology(saved(graph.to_directed())), graph, "latency")


def test_one_way_links_stay_one_way_unless_told_otherwise(saved, check):
    source = saved(nx.cycle_graph(4, nx.DiGraph))
    expected = (np.eye(4) + np.roll(np.eye(4), 1, axis=0)) / 2
    np.testing.assert_allclose(eg.topology(source).matrix().toarray(), expected)
    assert "one-way" in eg.topology(source).notes[0]
    check(eg.topology(source, directed=False), nx.cycle_graph(4))


def test_an_attribute_called_weight_is_a_cost(saved, graph, check):
    nx.set_edge_attributes(graph, nx.get_edge_attributes(graph, "latency"), "weight")
    check(eg.topology(saved(graph)), graph, "weight")


def test_a_number_stored_as_text_is_a_cost(saved, graph, check):
    spelt = nx.Graph((u, v, {"latency": str(ms)}) for u, v, ms in graph.edges(data="latency"))
    check(eg.topology(saved(spelt)), graph, "latency")


def test_a_graph_without_nodes_is_refused(saved):
    with pytest.raises(ValueError, match="no nodes"):
        eg.topology(saved(nx.Graph()))


@pytest.mark.parametrize("declared", ["", "multigraph 0", "multigraph 1"])
def test_gml_may_repeat_links_and_repeat_or_omit_labels(file, declared):
    text = f"""graph [ {declared}
        node [ id 2 label "Hub" ] node [ id 0 label "Hub" ] node [ id 1 ]
        edge [ source 2 target 0 ] edge [ source 0 target 2 ] edge [ source 0 target 1 ]
    ]"""
    network = eg.topology(file(text, "net.gml")).network
    assert network.names == ("Hub", "1", "Hub")
    assert network.links.tolist() == [[0, 1], [0, 2]]


def test_json_nodes_without_ids_are_numbered_by_position(file):
    document = {"nodes": [{"name": "b"}, {"name": "a"}], "links": [{"source": 0, "target": 1}]}
    network = eg.topology(file(json.dumps(document), "net.json")).network
    assert (network.names, network.link_count) == (("b", "a"), 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.graphml", "<graphml><graph>", "not valid GraphML"),
        ("a.xml", "<html/>", "not valid GraphML"),
        ("a.gml", "graph [ node [ id 0 ]", "not valid GML"),
        ("a.gml", "graph [ node [ id 0 ] edge [ source 0 target 1 ] ]", "undefined target 1"),
        ("a.json", '{"nodes": [', "not valid JSON"),
        ("a.json", "42", "not valid node-link JSON"),
        ("a.json", '{"links": []}', "'nodes' is missing"),
        ("a.json", '{"nodes": [{"id": 0}], "links": [{"source": 0, "target": 7}]}', "link to 7"),
        ("a.json", "[[1, 0], [0]]", "matrix or a list of pairs"),
        ("a.json", "[]", "one row and one column"),
        ("a.gpickle", "", "format that is not read"),
        ("a.adjlist", "0 1 2\n1 2\n", "format that is not read"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(file, name, text, message):
    with pytest.raises(ValueError, match=message):
        eg.topology(file(text, name))
