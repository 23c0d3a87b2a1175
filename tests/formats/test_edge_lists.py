import gzip

import networkx as nx
import numpy as np
import pytest

import eigengossip as eg

PATHS = {
    "centre last": "2 0\n0 1\n",
    "centre first": "0 1\n2 0\n",
    "repeats": "0 1\n0 2\n0 1\n0 1\n",
    "both ways": "0 1\n1 0\n0 2\n2 0\n",
    "self-loops": "0 0\n0 1\n0 2\n2 2\n",
    "tabs": "0\t1\n0\t2",
    "aligned": "  0    1\n  0    2  \n",
    "spaces and tabs": "0 1\t5\n0 2\t7\n",
    "commas": "0,1\n0,2\n",
    "commas and spaces": "0, 1\n0, 2\n",
    "semicolons": "0;1\r\n0;2\r\n",
    "bars": "0|1\n0|2\n",
    "quotes": '"0","1"\n"0","2"\n',
    "comments": "# a path\n% of three\n0 1 # first\n\n// next\n0 2\n",
    "bare header": "FromNodeId ToNodeId\n0 1\n0 2\n",
    "other header": "u v\n0 1\n0 2\n",
    "upper-case header": "\ufeffSOURCE,TARGET\n0,1\n0,2\n",
    "repeated header": "source,target\n0,1\nsource,target\n0,2\n",
    "title": "Our three machines\n\nsource,target\n0,1\n,\n0,2\n",
    "margin": ",,\n,source,target\n,0,1\n,0,2\n",
    "node count": "3\n0 1\n0 2\n",
    "node and link counts": "3 4\n0 1\n1 0\n0 2\n2 0\n",
    "counts above costs": "3 2\n0 1 5\n0 2 7\n",
    "row numbers": ",source,target\n0,0,1\n1,0,2\n",
    "ends last": "ms,to,from\n4.5,1,0\n7,2,0\n",
    "dictionaries": "0 1 {}\n0 2 {'weight': 0.9, 'kind': 'fibre, new'}\n",
    "three rows with costs": "0 1 5\n2 0 3\n1 0 5\n",
    "decimal points": "0. 1.\n0. 2.\n",
    "leading zeros": "00 01\n0 2\n",
}


@pytest.mark.parametrize("text", PATHS.values(), ids=PATHS)
def test_a_path_around_node_0_is_the_same_however_it_is_spelt(file, check, text):
    gossip = eg.topology(file(text))
    check(gossip, nx.star_graph(2))
    assert eg.analyze(gossip).noise_gain == pytest.approx(4 / 15)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ";"])
@pytest.mark.parametrize(
    ("data", "cost"), [(False, None), (True, "latency"), (["latency"], "cost")]
)
def test_networkx_edge_lists_are_read(tmp_path, graph, cities, check, named, delimiter, data, cost):
    graph = cities if named else graph
    nx.write_edgelist(graph, tmp_path / "net.edges", delimiter=delimiter, data=data)
    check(eg.topology(tmp_path / "net.edges"), graph, cost)


@pytest.mark.parametrize("delimiter", [" ", ","])
@pytest.mark.parametrize(("header", "cost"), [("", "cost"), ("source target latency", "latency")])
def test_savetxt_edge_lists_are_read(tmp_path, graph, check, delimiter, header, cost):
    header = header.replace(" ", delimiter)
    rows = list(graph.edges(data="latency"))
    np.savetxt(tmp_path / "net.txt", rows, delimiter=delimiter, header=header)
    check(eg.topology(tmp_path / "net.txt"), graph, cost)


@pytest.mark.parametrize("suffix", [".gz", ".bz2"])
def test_a_compressed_edge_list_is_read(tmp_path, graph, check, suffix):
    nx.write_edgelist(graph, tmp_path / f"net.txt{suffix}")
    check(eg.topology(tmp_path / f"net.txt{suffix}"), graph, "latency")


def test_a_truncated_compressed_edge_list_is_refused(tmp_path):
    (tmp_path / "net.gz").write_bytes(gzip.compress(b"0 1\n1 2\n")[:-9])
    with pytest.raises(ValueError, match="truncated"):
        eg.topology(tmp_path / "net.gz")


def test_numpy_scalars_in_dictionaries_are_costs(tmp_path, graph, check):
    for _, _, link in graph.edges(data=True):
        link["latency"] = np.float64(link["latency"])
    nx.write_edgelist(graph, tmp_path / "net.txt")
    check(eg.topology(tmp_path / "net.txt"), graph, "latency")


@pytest.mark.parametrize("n", [2, 3, 4, 5])
@pytest.mark.parametrize("names", ["01234", "abcde"])
@pytest.mark.parametrize("data", [False, ["latency"]])
def test_every_small_connected_graph_is_read_as_links(tmp_path, check, n, names, data):
    for graph in nx.graph_atlas_g()[:53]:
        if len(graph) == n and nx.is_connected(graph) and not (data and names[0] == "0" and n == 2):
            graph = nx.relabel_nodes(graph, dict(enumerate(names)))
            nx.set_edge_attributes(graph, 7, "latency")
            nx.write_edgelist(graph, tmp_path / "net.txt", data=data)
            try:
                gossip = eg.topology(tmp_path / "net.txt")
            except ValueError as error:
                if "could be a link" not in str(error):
                    raise
                gossip = eg.topology(tmp_path / "net.txt", read_as="edges")
            check(gossip, graph)


def test_integer_ids_are_ordered_by_value_and_kept_as_names(file):
    assert eg.topology(file("10 9\n9 100\n100 -3\n")).network.names == ("-3", "9", "10", "100")


def test_addresses_are_names(file):
    network = eg.topology(file("10.0.0.2 10.0.0.1\n10.0.0.1 10.0.0.3\n")).network
    assert network.names == ("10.0.0.2", "10.0.0.1", "10.0.0.3")


def test_tuples_are_names_between_tabs_and_refused_between_spaces(tmp_path, check):
    grid = nx.grid_2d_graph(2, 3)
    nx.write_edgelist(grid, tmp_path / "tabs.txt", delimiter="\t")
    check(eg.topology(tmp_path / "tabs.txt"), grid)
    nx.write_edgelist(grid, tmp_path / "spaces.txt")
    with pytest.raises(ValueError, match="tab between"):
        eg.topology(tmp_path / "spaces.txt")


def test_names_may_hold_spaces_commas_and_brackets(file):
    text = 'from,to\nNew York,"Paris, TX"\n"Paris, TX",US East (Ohio 2)\n'
    assert eg.topology(file(text)).network.names == ("New York", "Paris, TX", "US East (Ohio 2)")


def test_an_accent_is_the_same_composed_or_not(file):
    assert eg.topology(file("Z\u00fcrich,Bern\nZu\u0308rich,Genf\n")).n == 3


@pytest.mark.parametrize("text", ["5\n0 1\n1 2\n", "5\n1 2\n2 5\n"])
def test_a_node_count_keeps_nodes_without_links(file, text):
    gossip = eg.topology(file(text))
    assert (gossip.n, gossip.network.link_count, gossip.connected) == (5, 2, False)
    assert "count of 5 nodes" in gossip.notes[0]


@pytest.mark.parametrize(
    ("text", "nodes", "links"), [("6 3\n0 1\n1 2\n2 3", 6, 3), ("3 3\n0 1\n1 2\n2 0", 3, 3)]
)
def test_counts_that_would_make_an_odd_link_are_a_header(file, text, nodes, links):
    gossip = eg.topology(file(text))
    assert (gossip.n, gossip.network.link_count) == (nodes, links)
    assert "Line 1 was taken as a header" in gossip.notes[0]


def test_costs_with_units_are_kept_in_one_unit(file):
    network = eg.topology(file("from,to,ping\nA,B,10ms\nB,C,0.02 s")).network
    assert network.costs["ping"].tolist() == pytest.approx([10, 20])


def test_costs_with_unknown_units_are_not_dropped_in_silence(file):
    notes = eg.topology(file("from,to,ping\nA,B,10 ticks\nB,C,20 ticks")).notes
    assert "'20 ticks' is no number with a known unit" in notes[0]


def test_an_unknown_header_above_names_is_dropped_with_a_notice(file):
    path = file("here,there\na,b\nb,c\nc,d\n")
    assert eg.topology(path).network.names == tuple("abcd")
    assert "Line 1 was taken as a header" in eg.topology(path).notes[0]
    assert eg.topology(path, read_as="edges").n == 6


@pytest.mark.parametrize("name", ["weight", "distance", "latency"])
def test_a_number_on_a_link_is_a_cost_and_not_a_mixing_weight(file, check, name):
    gossip = eg.topology(file(f"source,target,{name}\n0,1,0.1\n0,2,0.4\n"))
    check(gossip, nx.star_graph(2))
    assert gossip.network.costs[name].tolist() == [0.1, 0.4]
    assert f"not used as mixing weights: {name}" in gossip.notes[0]


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize(("name", "read_as"), [("mixing_weight", None), ("weight", "weights")])
def test_a_number_on_a_link_is_a_mixing_weight_on_request(file, name, read_as, case):
    gossip = eg.topology(file(f"source,target,{case(name)}\n0,1,0.1\n0,2,0.4\n"), read_as=read_as)
    expected = [[0.5, 0.1, 0.4], [0.1, 0.9, 0], [0.4, 0, 0.6]]
    np.testing.assert_allclose(gossip.matrix().toarray(), expected)


@pytest.mark.parametrize(
    ("text", "costs"),
    [
        ("a;b;1,5\nb;c;2\n", [1.5, 2]),
        ("a,b,n/a\nb,c,2\nc,d,3\n", [np.nan, 2, 3]),
        ("from,to,cost\na,b,\nb,c,2\nc,d,3\n", [np.nan, 2, 3]),
        ("a,b,\nb,c,2\nc,d,3\n", [np.nan, 2, 3]),
        ("0 1 4\n1 2\n2 3\n3 4\n", [4, np.nan, np.nan, np.nan]),
        ("a b 1\nb a 2\nb c 4\n", [1.5, 4]),
    ],
)
def test_costs_may_be_missing_repeated_or_have_decimal_commas(file, text, costs):
    np.testing.assert_array_equal(eg.topology(file(text)).network.costs["cost"], costs)


def test_directed_links_split_a_value_among_its_receivers(file):
    gossip = eg.topology(file("0 1\n0 2\n1 2\n2 0\n"), directed=True)
    expected = [[1 / 3, 0, 1 / 2], [1 / 3, 1 / 2, 0], [1 / 3, 1 / 2, 1 / 2]]
    np.testing.assert_allclose(gossip.matrix().toarray(), expected)
    assert not gossip.doubly_stochastic


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("Paris,Rome\nPARIS,Oslo\nRome,Oslo\n", "'Paris' and 'PARIS' are two nodes"),
        ("0,1\n1,2\n2,3\n3,l\n", "some are names, such as 'l'"),
        ("a b fibre\nb c copper\n", "Text after the first two columns"),
    ],
)
def test_a_likely_slip_is_pointed_out(file, text, notice):
    assert notice in " ".join(eg.topology(file(text)).notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of data"),
        ("source,target\n", "lists no links"),
        ("0 1\n1 2\n3\n2 0\n", "line 3: '3' is not a link"),
        ("a b\nb c\nNew York b\nc d\nd e\n", "line 3: 'b' is not a number"),
        ("a -> b\nb -> c\n", "'->' where a node should be"),
        ("(0, 1)\n(1, 2)\n", "where a node should be"),
        ("0,1\nn/a,2\n1,2\n2,3\n", "'n/a' for a node"),
        ("0,1\n#REF!,2\n1,2\n", "'#REF!' where a node should be"),
        ("a,b,about 3\nb,c,2\nc,a,3\nc,d,1\n", "line 1: 'about 3' is not a number"),
        ("a;b;1,250\nb;c;3\n", "thousands or a decimal"),
        ("0 1\n1 2.5\n2 3\n3 4\n", "2.5 is no node"),
        (" source target\n0 5 6\n1 6 7\n2 7 5\n3 7 8\n", "name every column"),
        ("2\n0 1\n1 2\n2 3\n", "count of 2 nodes"),
        ("3 2\n0 1\n1 2\n", "could be a link, or the numbers of nodes and links"),
        ("0 1 {'weight': print(1)}\n", "not a dictionary of plain values"),
        ("from,to,mixing_weight\n0,1,0.2\n1,0,0.3\n", "two different weights"),
        ("from,to,mixing_weight\n0,1,0.2\n1,2,\n", "between 1 and 2 has no mixing_weight"),
    ],
)
def test_a_bad_edge_list_is_refused_with_its_cause(file, text, message):
    with pytest.raises(ValueError, match=message):
        eg.topology(file(text))


def test_ids_too_long_for_a_float_stay_apart(file):
    ids = [str(2**60 + offset) for offset in range(3)]
    text = "".join(f"{u} {v}\n" for u, v in nx.cycle_graph(ids).edges)
    assert list(eg.topology(file(text)).network.names) == ids


@pytest.mark.parametrize("ending", ["", "# A comment needs the reader that goes row by row.\n"])
def test_a_long_list_of_numbers_is_read_the_same_in_bulk_and_by_rows(file, check, ending):
    graph = nx.relabel_nodes(nx.random_regular_graph(6, 100, seed=0), lambda node: 3 * node)
    nx.set_edge_attributes(graph, {link: sum(link) / 7 for link in graph.edges}, "latency")
    rows = "".join(f"{ms},{u},{v}\n" for u, v, ms in graph.edges(data="latency"))
    check(eg.topology(file(f"latency,src,dst\n{rows}{ending}")), graph, "latency")
