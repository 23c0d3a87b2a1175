import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.timing import units


def written(folder, text):
    (path := folder / "links.csv").write_text(text, "utf-8")
    return path


@pytest.mark.parametrize(
    ("text", "bits"),
    [
        ("100Mbit", 1e8),
        ("100 mbit/s", 1e8),
        ("100Mbps", 1e8),
        ("100 MBPS", 1e8),
        ("100Mb/s", 1e8),
        ("12.5MB/s", 1e8),
        ("1e-1 Gbit", 1e8),
        ("56kbit", 56e3),
    ],
)
def test_rates_as_people_type_them(text, bits):
    assert units.bits_a_second("bandwidth", text) == pytest.approx(bits)


@pytest.mark.parametrize("text", ["100", "100M", "fast", "0Mbit", "-1Mbit", "1.2.3Mbit", ""])
def test_a_rate_needs_a_size_and_a_unit(text):
    with pytest.raises(ValueError, match="bandwidth"):
        eg.read_links(4, bandwidth=text)


@pytest.mark.parametrize(
    ("column", "options", "seconds", "said"),
    [
        ("latency", {}, 0.04, "ms, one-way"),
        ("RTT (ms)", {}, 0.02, "round trips"),
        ("ping", {}, 0.02, "round trips"),
        ("rtt", {"round_trip": False}, 0.04, "one-way"),
        ("latency", {"round_trip": True}, 0.02, "round trips"),
        ("delay_us", {}, 4e-5, "as us"),
        ("latency (s)", {}, 40, "as s,"),
        ("latency", {"latency_unit": "US"}, 4e-5, "as us"),
        ("distance", {}, 0.004 + 40 * 8.5e-6, "kilometres"),
        ("distance_ms", {}, 0.04, "as ms"),
        ("latency", {"latency": "0.5s"}, 0.5, "500 ms"),
    ],
)
def test_the_unit_of_a_latency_is_read_stated_and_changed(tmp_path, column, options, seconds, said):
    links = eg.read_links(written(tmp_path, f"from,to,{column}\na,b,40\n"), **options)
    assert_allclose(links.latencies, [[0, seconds], [seconds, 0]])
    assert said in " ".join(links.notes)


@pytest.mark.parametrize(
    ("column", "value", "options"),
    [
        ("bandwidth_mbit", 80, {}),
        ("bandwidth", 80, {}),
        ("Speed (MB/s)", 10, {}),
        ("capacity", 8e7, {}),
        ("bandwidth", 0.08, {"bandwidth_unit": "Gbit"}),
    ],
)
def test_a_link_has_its_own_bandwidth(tmp_path, column, value, options):
    table = written(tmp_path, f"source,target,latency,{column}\n0,1,5,{value}\n")
    links = eg.read_links(table, **options)
    assert_allclose([*links.bandwidths, *links.rates], 8e7)


@pytest.mark.parametrize(
    ("name", "halved"),
    [
        ("avg_rtt", True),
        ("Round trip (ms)", True),
        ("transport_time", False),
        ("shipping_delay", False),
    ],
)
def test_only_the_words_for_a_round_trip_halve_a_latency(name, halved):
    links = eg.read_links(nx.Graph([(0, 1, {name: 10})]))
    assert links.delays == pytest.approx([0.005 if halved else 0.01])


@given(st.integers(3, 12), st.integers(0, 1000))
def test_messages_take_their_own_link_or_else_the_quickest_path(n, seed):
    graph = nx.connected_watts_strogatz_graph(n, 2, 0.5, seed=seed)
    generator = np.random.default_rng(seed)
    graph.add_edges_from([generator.choice(n, 2, replace=False).tolist()])
    nx.set_edge_attributes(graph, {e: generator.uniform(1, 50) for e in graph.edges}, "latency")
    found = 1000 * eg.read_links(graph).latencies
    quickest = nx.floyd_warshall_numpy(graph, range(n), "latency")
    own = nx.to_numpy_array(graph, range(n), weight="latency")
    assert_allclose(found, np.where(own > 0, own, quickest))


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (1, {}, "number of nodes"),
        (201, {}, "number of nodes"),
        ("ring:5000", {}, "2 to 200 nodes"),
        ("isolated:4", {}, "disconnected"),
        (4, {"latency": "5 parsecs"}, "unknown unit"),
        (4, {"latency": -1}, "latency"),
        (4, {"latency_unit": "s"}, "leave them out"),
        (4, {"bandwidth_unit": "Mbit"}, "no bandwidths"),
    ],
)
def test_bad_links_are_refused(network, options, message):
    with pytest.raises(ValueError, match=message):
        eg.read_links(network, **options)


@pytest.mark.parametrize(
    ("name", "nodes"),
    [("gaia.gml", 11), ("geantdistance.gml", 40), ("aws-latencies.csv", 13)],
)
def test_real_networks_have_earthly_latencies(data, name, nodes):
    links = eg.read_links(data / "networks" / name)
    assert links.n == nodes
    assert 0.03 < links.latencies.max() < 0.4
