import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg

PROBED = """\
source,target,one_way_latency_ms,bandwidth_mbit,uplink_mbit,window_bytes,congestion,address
oslo,pune,no route,,900,4194304,bbr,192.168.100.1:29400
oslo,rome,20,80,900,4194304,bbr,192.168.100.1:29400
rome,oslo,21,30,400,,cubic,192.168.100.2
rome,pune,60,50,400,,cubic,192.168.100.2
pune,oslo,no route,,,,,
pune,rome,61,70,,,,
"""


@pytest.fixture
def probed(tmp_path):
    (tmp_path / "probed.csv").write_text(PROBED, "utf-8")
    return tmp_path / "probed.csv"


def test_a_probed_table_describes_links_and_sites(probed):
    links = eg.read_links(probed)
    assert links.sites == (
        eg.Site("oslo", address="192.168.100.1:29400", window=2**22, congestion="bbr"),
        eg.Site("pune"),
        eg.Site("rome", address="192.168.100.2", congestion="cubic"),
    )
    assert_allclose(links.rates, [9e8, 7e7, 4e8])
    assert_allclose(links.capacities, [8e7, 3e7, 7e7, 5e7])
    assert_allclose([links.delays, links.bandwidths], [[0.0205, 0.0605], [3e7, 5e7]])
    assert_allclose([links.latencies[0, 1], links.latencies[1, 0]], [0.080, 0.082])
    with pytest.raises(ValueError, match="no route between pune and oslo"):
        links.between("pune", "oslo")


def test_a_probed_table_is_a_topology_with_costs(probed):
    network = eg.topology(probed).network
    assert (network.link_count, [*network.costs]) == (2, ["one_way_latency_ms", "bandwidth_mbit"])
    assert eg.design.round_time(probed) == 60.5


@pytest.mark.parametrize(
    ("text", "no_route"),
    [
        ("a b 1\nb c 2\na c no route", None),
        ("from,to,ms,status\na,b,1,ok\nb,c,2,ok\nc,a,,Unreachable\na,c,1,ok", None),
        (",a,b,c\na,0,1,no route\nb,1,0,2\nc,no route,2,0", None),
        ('{"a": {"b": 1, "c": "no route"}, "b": {"c": 2}}', None),
        ("a b 1\nb c 2\na c 1", ["C, a"]),
        ("a b 1\nb c 2\na c 1", [("a", "c")]),
    ],
)
def test_a_pair_with_no_route_has_no_link_but_a_detour(tmp_path, text, no_route):
    (tmp_path / "links.txt").write_text(text, "utf-8")
    links = eg.read_links(tmp_path / "links.txt", no_route=no_route)
    assert np.argwhere(~links.reachable).tolist() == [[0, 2], [2, 0]]
    assert (links.network.link_count, links.latencies[0, 2]) == (2, pytest.approx(0.003))


@pytest.mark.parametrize(
    "sites",
    [
        "name,speed,ranks,line,egress,hourly\noslo,2,8,10Gbit,0.02,30\nrome,,,,,",
        "Our sites\n\nSite;Speed;GPUs;Line (Gbit/s);Egress ($/GB);Hourly ($/h);Owner\n"
        "Oslo;2x;8;10;$0,02;$30/h;Ada",
        {"oslo": {"speed": 2, "ranks": 8, "uplink": "10Gbit", "egress": 0.02, "hourly": 30}},
    ],
)
def test_a_site_has_its_own_speed_ranks_line_and_prices(probed, sites):
    if isinstance(sites, str):
        probed.with_name("sites.csv").write_text(sites, "utf-8")
        sites = probed.with_name("sites.csv")
    links = eg.read_links(probed, sites=sites, bandwidth="1Gbit", egress=0.09)
    oslo = links.sites[0]
    assert (oslo.speed, oslo.ranks, oslo.hourly, oslo.congestion) == (2, 8, 30, "bbr")
    assert_allclose(links.rates, [9.3e9, 9.3e8, 9.3e8])
    assert_allclose(links.prices, [[0, 0.02, 0.02], [0.09, 0, 0.09], [0.09, 0.09, 0]])


def test_a_link_has_its_own_price():
    graph = nx.DiGraph([(0, 1, {"price_per_gb": 0.1}), (1, 0, {"price_per_gb": 0.2}), (1, 2)])
    assert_allclose(eg.read_links(graph).prices, [[0, 0.1, 0], [0.2, 0, 0], [0, 0, 0]])


def test_sites_name_numbered_nodes_or_are_the_network():
    sites = {"a": {"latitude": 0, "longitude": 0}, "b": {"latitude": 0, "longitude": 0}}
    for links in (eg.read_links(2, sites=sites), eg.read_links(sites)):
        assert links.between("a", "b") == pytest.approx((0.004, 9.3e8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": {"olso": {"speed": 2}}}, "No node is called 'olso'.*oslo"),
        ({"sites": {"oslo": {"sped": 2}}}, "did you mean speed"),
        ({"sites": {"oslo": {"speed": 0}}}, "speed of oslo must be a number above 0"),
        ({"sites": {"oslo": {"ranks": 1.5}}}, "ranks of oslo must be a whole number"),
        ({"sites": {"oslo": {"uplink": "5ms"}}}, "uplink of oslo cannot be in ms"),
        ({"sites": {"oslo": {"latitude": 120}}}, "from -90 to 90"),
        ({"sites": ["oslo"]}, "as a file"),
        ({"no_route": ["oslo"]}, "A,B"),
        ({"no_route": ["oslo,oslo"]}, "A,B"),
        ({"no_route": ["oslo,rome"]}, "disconnected"),
        ({"egress": -1}, "egress"),
    ],
)
def test_bad_sites_are_refused(probed, options, message):
    with pytest.raises(ValueError, match=message):
        eg.read_links(probed, **options)


def measured(n, seed):
    """A ring with chords, and other numbers in each direction."""
    generator = np.random.default_rng(seed)
    graph = nx.newman_watts_strogatz_graph(n, 2, 0.5, seed=seed).to_directed()
    for link in graph.edges.values():
        link.update(latency=generator.uniform(1, 50), bw=generator.uniform(1, 900))
    return graph


@given(st.integers(4, 9), st.integers(0, 1000))
def test_a_route_has_the_sum_of_its_latencies_and_its_narrowest_link(n, seed):
    links = eg.read_links(graph := measured(n, seed))
    for i, j in np.argwhere(~np.eye(n, dtype=bool)):
        path = [i, j] if graph.has_edge(i, j) else nx.shortest_path(graph, i, j, "latency")
        ways = [graph.edges[way] for way in nx.utils.pairwise(path)]
        expected = sum(it["latency"] for it in ways) / 1e3, min(it["bw"] for it in ways) * 1e6
        assert links.between(i, j) == pytest.approx(expected)


@given(st.integers(4, 9), st.integers(0, 1000))
def test_losing_a_site_or_a_link_is_like_never_having_it(n, seed):
    links = eg.read_links(graph := measured(n, seed))
    for left, expected in (
        (links.without("1"), eg.read_links(graph.subgraph(set(graph) - {1}))),
        (links.without_link("1", "0"), eg.read_links(graph, no_route=[(0, 1)])),
    ):
        assert (left.names, left.sites) == (expected.names, expected.sites)
        for name in ("latencies", "capacities", "reachable", "prices"):
            assert_allclose(getattr(left, name), getattr(expected, name))


def test_a_loss_that_disconnects_is_refused(probed):
    links = eg.read_links(probed)
    with pytest.raises(ValueError, match=r"Without rome.*disconnected"):
        links.without("rome")
    with pytest.raises(ValueError, match=r"between oslo and rome.*disconnected"):
        links.without_link("rome", "oslo")


def test_an_uplink_column_outside_a_probe_is_each_links_bandwidth(tmp_path):
    (path := tmp_path / "links.csv").write_text("from,to,ms,uplink_mbit\na,b,5,10\na,c,5,90\n")
    assert [eg.read_links(path).between("a", it).bandwidth for it in "bc"] == [10e6, 90e6]


def behind_nats(tmp_path, addresses=("a:1", "-", "-")):
    rows = (f"{name},{address},1\n" for name, address in zip("abc", addresses, strict=True))
    (table := tmp_path / "sites.csv").write_text("name,address,egress\n" + "".join(rows))
    return eg.read_links(3, latency="1ms", bandwidth="100Mbit", sites=table)


def test_a_relay_carries_and_pays_for_the_messages_of_two_sites_that_only_dial_out(tmp_path):
    from eigengossip.timing.costs import cost_of
    from eigengossip.timing.rounds import Machines

    relayed, direct = behind_nats(tmp_path), behind_nats(tmp_path, ("a:1", "b:1", "-"))
    assert (relayed.between("b", "c").latency, direct.between("b", "c").latency) == (0.002, 0.001)
    ring, dsgd = eg.topology("ring:3"), eg.algorithm("dsgd")
    slow, quick = (cost_of(Machines(it, 10**7, 1e-3), ring, dsgd) for it in (relayed, direct))
    # Six messages become eight, and the relay sends four in place of two.
    assert slow.dollars / quick.dollars == pytest.approx(8 / 6)
    assert slow.seconds / quick.seconds == pytest.approx(2, rel=0.1)


def test_a_plan_keeps_ddp_from_sites_that_only_dial_out(tmp_path):
    links = behind_nats(tmp_path)
    plan = eg.plan(links, parameters=10**8, compute="1000s")
    assert not plan.baselines["DDP"].runnable
    assert plan.best.baseline != "DDP"
    assert plan.commands()[0][1] == "export EIGENGOSSIP_SITES=a:1,-,-"
    assert "eigengossip key" in plan.preparations[0]
    with pytest.raises(ValueError, match="must listen, and b does not"):
        eg.plan(links, parameters=10**8, transport="group")
    assert not any(site.address for site in behind_nats(tmp_path, "---").sites)
