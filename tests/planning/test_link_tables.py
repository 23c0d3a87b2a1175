"""Tables of links as people publish them."""

import json
from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.cli import main

NAMES = ["oslo", "rome", "pune", "lima", "kobe", "accra"]


@pytest.fixture
def file(tmp_path):
    def write(text, name="links.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write


def way(links, source="oslo", target="rome"):
    """In ms and Mbit/s."""
    latency, bandwidth = links.between(source, target)
    return pytest.approx((1e3 * latency, bandwidth / 1e6), rel=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "src,dst,latency,bw\noslo,rome,20,80\nrome,pune,60,40",
        "FROM;TO;RTT (US);RATE (MB/S)\noslo;rome;40000;10\n;;;\nrome;pune;90000;7,5",
        "from,to,latency,bitrate\noslo,rome,0.02 s,80000000\nrome,pune,600us,4e7",
        "from;to;a;b\noslo;rome;20,0 msec;0,08 Gbits/sec\nrome;pune;6 ms;4 MiB/s",
        "from,to,delay,unit,speed,unit\noslo,rome,20,ms,80,Mbps\nrome,pune,1,s,2,Gbps",
        "from,to,delay,speed,delay_unit,speed_unit\noslo,rome,20,80,ms,M\nrome,pune,1,2,s,G",
        "```\nfrom,to,rtt,bw\n,,[us],MB/s\noslo,rome,40\u00a0000,10\nrome,pune,9,9\n```",
        "oslo rome 20 ms 80 Mbit/s\nrome pune 1 s 2 Gbit/s",
        "from,to,metric,value,unit\noslo,rome,rtt,40,ms\noslo,rome,jitter,3,ms\n"
        "oslo,rome,throughput,80,Mbps\noslo,rome,loss,1,%",
        "from,to,minRttMs,avgRttMs,maxRttMs,jitterMs,lossRate,bandwidthMbps\n"
        "oslo,rome,30,40,90,2,0.1,80",
        "time,from,to,latency,distance,price_usd,mbit_s\n1700000000,oslo,rome,20,2000,3,80",
        "Round trips in us\n\nfrom,to,mean,std,bw\noslo,rome,40000,5,80\nrome,pune,70000,5,9",
        '# Links\n\nOur "new, fast links.\n\n'
        "| From | To | Latency | Bandwidth |\n|:--|--|--:|--:|\n"
        "| **oslo** | `rome` | 20 ms | 80 Mbps |\n\nMeasured in May, twice.",
        '[{"src": "oslo", "dst": "rome", "rtt": {"min": 9, "avg": 40}, "bw": "80 Mbps"}]',
        '{"src": "oslo", "dst": "rome", "rtt": 40, "bw": 80}\n'
        '{"src": "pune", "dst": "rome", "rtt": 1}',
        '[{"from": "oslo", "peers": [{"to": "rome", "latency": 20, "bw": 80}]}]',
        '{"oslo": {"rome": {"rtt_ms": 40, "gbps": 0.08}}, "rome": {"pune": {"rtt_ms": 9}}}',
        '{"latency": {"oslo": {"rome": 20}}, "bandwidth": {"oslo": {"rome": 80}}}',
        '{"nodes": ["oslo", "rome"], "rtt": [[0, 40], [40, 0]], "bw": [[0, 80], [9, 0]]}',
    ],
)
def test_a_list_gives_a_latency_and_a_bandwidth(file, text):
    assert way(eg.read_links(file(text))) == (20, 80)


@pytest.mark.parametrize(
    "text",
    [
        "RTT (us),oslo,rome\noslo,0,40000\nrome,40000,0",
        "Latency (s),oslo,rome\noslo,0.5,0.02\nrome,0.02,0.5",
        "Ping times between US regions\n,oslo,rome\noslo,0,40\nrome,40,0",
        ",oslo,rome,pune\noslo,\u2014,20ms,0.1s\nrome,20ms,\u2014,9ms\npune,0.1s,9ms,\u2014",
        ",oslo,rome,pune\noslo,0\nrome,20,0\npune,70,60,0",
        ",oslo,rome,pune\noslo,,20,\nrome,20,,60\npune,,60,",
        "Source,rome,pune\noslo,20,70\nrome,,60",
        "Source,rome,pune\noslo,20,70",
        "|  | oslo | rome |\n|-|-|-|\n| oslo | 0 | 20 |\n| rome | 20 | 0 |",
        '{"unit": "us", "data": {"oslo": {"rome": 20000, "oslo": null}, "rome": {"oslo": 9}}}',
    ],
)
def test_a_matrix_gives_a_latency(file, text):
    assert way(eg.read_links(file(text))) == (20, 930)


@pytest.mark.parametrize(
    ("name", "corner", "cell", "options"),
    [
        ("b.csv", "Throughput (Gbit/s)", "0.08", {}),
        ("b.csv", "", "10 MB/s", {}),
        ("bandwidth_gbps.csv", "", "0.08", {}),
        ("b.csv", "", "80", {"bandwidth_column": "b.csv"}),
    ],
)
def test_two_matrices_are_joined_by_name(file, name, corner, cell, options):
    latencies = file(",oslo,rome\noslo,0,20\nrome,20,0")
    rates = file(f"{corner},Rome,Oslo\nRome,0,3\nOslo,{cell},0", name)
    assert way(eg.read_links([latencies, rates], **options)) == (20, 80)


def as_list(rows, unit):
    return f"from,to,{unit}\n" + "".join(
        f"{a},{b},{it}\n" for a in rows for b, it in rows[a].items()
    )


def as_matrix(rows, unit, line=",".join, rule=""):
    body = (line([a, *(str(rows[a].get(b, 0)) for b in rows)]) for a in rows)
    return "\n".join([line([unit, *rows]) + rule, *body])


def as_markdown(rows, unit):
    return as_matrix(rows, unit, lambda cells: f"| {' | '.join(cells)} |", "\n|---|---|")


def as_json(rows, unit):
    return json.dumps({unit: rows})


WRITERS = st.sampled_from([as_list, as_matrix, as_markdown, as_json])


@given(st.integers(2, 6), st.integers(0, 1000), WRITERS, WRITERS)
def test_each_direction_reads_back_as_written(tmp_path_factory, n, seed, first, second):
    generator, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("links")
    values = generator.uniform(0.1, 900, (2, n, n)).round(2)
    for write, table, unit in zip((first, second), values, ("RTT (ms)", "MB/s"), strict=True):
        order = generator.permutation(n)
        rows = {NAMES[i]: {NAMES[j]: table[i, j] for j in order if j != i} for i in order}
        (folder / f"{unit[0]}.txt").write_text(write(rows, unit), "utf-8")
    links = eg.read_links([eg.topology(folder / "R.txt"), folder / "M.txt"])
    for i, j in np.argwhere(~np.eye(n, dtype=bool)):
        assert way(links, NAMES[i], NAMES[j]) == (values[0, i, j] / 2, 8 * values[1, i, j])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from,to,hops\noslo,rome,7", "'hops' is not taken for one.*--cost"),
        ("from,to,bw,fee\noslo,rome,80,0.1", "'fee' is not taken"),
        ("from,to,bw,jitter_ms\noslo,rome,80,2", "'jitter_ms' is not taken"),
        ("from,to,bw,seconds\noslo,rome,80,10", "'seconds' is not taken"),
        ("from,to,cost\noslo,rome,$3", "'cost' is not taken"),
        ("Loss (%),oslo,rome\noslo,0,2\nrome,3,0", "Loss.* is not taken"),
        ("from,to,rtt_v4,rtt_v6\noslo,rome,4,6", "'rtt_v4' or 'rtt_v6'.*--cost"),
        ("from,to,bw_day,bw_night\noslo,rome,4,6", "'bw_day' or 'bw_night'.*--bandwidth-column"),
        ("from,to,latency\noslo,rome,4 ticks\nrome,pune,5 ticks", "not a number"),
        ("from,to,bw,unit\noslo,rome,4,Mbps\nrome,pune,5,baud", "line 3: 'baud' is no known unit"),
        ("from,to,latency\noslo,rome,-4\nrome,oslo,9", "oslo and rome is -4"),
        ("from,to,bw\noslo,rome,0", "above 0"),
        ("from,to,latency,bw\noslo,rome,4,9\nrome,pune,,9", "between rome and pune is missing"),
        ("from,to,latency\noslo,rome,4\nrome,pune,no route", "disconnected"),
        (",oslo,rome,puna\noslo,0,4,5\nrome,4,0,6\npune,5,6,0", r"labels \(puna, pune\)"),
        (",oslo,rome\noslo,0,4ms\nrome,4Mbps,0", "mixes units"),
        ("|a|b|\n|-|-|\n|x|y|\n\n|a|b|\n|-|-|\n|x|y|", "second table"),
        ('{"model": {"width": 3}}', "holds no links"),
        ("PING rome (192.0.2.9) 56(84) bytes of data.", "ping that does not name its source"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_way_out(file, text, message):
    with pytest.raises(ValueError, match=message):
        eg.read_links(file(text))


def test_flags_pick_the_columns(file):
    path = file("from,to,hops,bw_day,bw_night\noslo,rome,20,4,80")
    assert way(eg.read_links(path, cost="Hops", bandwidth_column="bw_night")) == (20, 80)
    with pytest.raises(ValueError, match="called 'hops', 'bw_day', 'bw_night'"):
        eg.read_links(path, bandwidth_column="bw")


def test_two_unnamed_matrices_are_not_averaged(file):
    paths = [file(",oslo,rome\noslo,0,20\nrome,20,0", name) for name in ("a.csv", "b.csv")]
    with pytest.raises(ValueError, match="--bandwidth-column"):
        eg.read_links(paths)


def test_a_design_takes_no_bandwidth_for_a_cost(file):
    with pytest.raises(ValueError, match="grows with the time"):
        eg.design.round_time(file("Mbit/s,oslo,rome\noslo,0,20\nrome,20,0"))


def test_the_largest_component_keeps_its_directions(file):
    path = file("from,to,bw\nlima,kobe,1\noslo,rome,80\nrome,oslo,8\nrome,pune,5")
    links = eg.read_links(eg.topology(path, largest_component=True))
    assert (way(links), way(links, "rome", "oslo")) == ((1, 80), (1, 8))


def test_graph_files_keep_exponents_defaults_and_units(file):
    nodes = 'node [ id 0 label "oslo" ] node [ id 1 label "rome" note "1e5" ]'
    edge = 'edge [ source 0 target 1 delay_s 2e-02 LinkSpeed "80" LinkSpeedUnits "M" ]'
    assert way(eg.read_links(file(f"graph [ {nodes} {edge} ]", "a.gml"))) == (20, 80)
    graph = nx.Graph([("oslo", "rome"), ("rome", "pune", {"latency": 5})])
    graph.graph["edge_default"] = {"latency": 20}
    path = file("\n".join(nx.generate_graphml(graph)), "a.graphml")
    assert eg.topology(path).network.costs["latency"].tolist() == [20, 5]


@pytest.mark.parametrize(
    "text",
    [
        "City,Lat,Lon\noslo,0,10\nrome,0,100",
        "name;latitude;longitude\noslo;45,0° N;3 E\nrome;45,0° S;3 E",
        "from,to,src_lat,src_lon,dst_lat,dst_lon\noslo,rome,90,0,0,7",
    ],
)
def test_coordinates_give_a_latency(file, text):
    assert way(eg.read_links(file(text))) == (4 + 8.5e-3 * 6371 * np.pi / 2, 930)


def ping(prompt, target, address, mean):
    result = f"0% packet loss\nrtt min/avg/max/mdev = 1.0/{mean}/99.0/0.1 ms"
    return (
        f"{prompt}\nPING {target} ({address}) 56(84) bytes of data.\n\n--- statistics ---\n"
        f"3 packets transmitted, {result if mean else '100% packet loss'}\n"
    )


def iperf(local, remote, rate, reverse=0, **more):
    start = {"connected": [{"local_host": local, "remote_host": remote}], **more}
    end = {
        "streams": [{"sender": {"min_rtt": 3000}}],
        "sum_sent": {"bits_per_second": 1.1 * rate},
        "sum_received": {"bits_per_second": rate},
    }
    test = {"start": start | {"test_start": {"reverse": reverse}}, "intervals": [], "end": end}
    return json.dumps(test, indent=1)


@pytest.mark.parametrize(
    "text",
    [
        ping("me@oslo:~$ ping rome", "rome", "192.0.2.9", 40),
        ping("[me@oslo tmp]$ ping rome", "rome", "192.0.2.9", 40),
        ping("oslo:~ me$ ping rome", "rome", "192.0.2.9", 40),
        ping("me@oslo:~$ ping rome", "rome", "192.0.2.9", 40).replace("\n", "\r"),
        "source: oslo\nPinging rome [192.0.2.9] with 32 bytes of data:\n Average = 40ms",
        "# from oslo\nPING rome (192.0.2.9): 56 data bytes\n time=39 ms\n time=41 ms\n^C",
    ],
)
def test_ping_gives_half_its_mean(file, text):
    assert way(eg.read_links(file(text))) == (20, 930)


def test_ping_and_iperf_are_joined_by_name_and_address(file):
    oslo = ping("me@oslo:~$ ping rome", "rome.example.net", "192.0.2.9", 40)
    oslo += ping("me@oslo:~$ ping pune", "pune", "192.0.2.7", None)
    rome = ping("me@rome:~$ ping pune", "pune", "192.0.2.7", 90)
    tests = iperf("192.0.2.8", "192.0.2.9", 8e7) + iperf("192.0.2.8", "192.0.2.9", 3e7, reverse=1)
    tests += iperf("192.0.2.7", "192.0.2.9", 5e6, accepted_connection={})
    tests += '{"start": {"connected": []}, "intervals": [], "end": {}, "error": "refused"}'
    paths = [file(oslo, "oslo.txt"), file(rome, "rome.txt"), file(tests, "iperf.json")]
    links = eg.read_links(paths, sites={"oslo": {"address": "192.0.2.8:29400"}})
    assert links.names == ("oslo", "rome", "pune")
    assert way(links) == (20, 80)
    assert (way(links, "rome", "oslo"), way(links, "rome", "pune")) == ((20, 30), (45, 5))
    assert not links.reachable[0, 2]
    assert "1 of iperf3's 4 tests failed" in " ".join(links.notes)
    assert way(eg.read_links(paths[2]), "192.0.2.8", "192.0.2.9") == (1.5, 80)


PUBLIC = {"oslo": "198.51.100.1", "rome": "198.51.100.2", "pune": "198.51.100.3"}
PRIVATE = {"oslo": "172.31.0.4", "rome": "172.31.8.4", "pune": "192.168.1.4"}
RATES = {"oslo": 8e7, "rome": 3e7, "pune": 5e6}
PATTERNS = {
    "two": list(permutations(NAMES[:2], 2)),
    "both ways": list(permutations(NAMES[:3], 2)),
    "one way": list(combinations(NAMES[:3], 2)),
    "round": [("oslo", "rome"), ("rome", "pune"), ("pune", "oslo")],
}


def behind_nat(source, target, private=PRIVATE, by_name=False):
    start = {
        "system_info": f"Linux {source} 6.8.0-31-generic #31 SMP aarch64",
        "connecting_to": {"host": f"{target}.example.net" if by_name else PUBLIC[target]},
    }
    return iperf(private[source], PUBLIC[target], RATES[source], **start)


def pinged(source, target):
    return ping(f"me@{source}:~$ ", PUBLIC[target], PUBLIC[target], 0.4 if source == target else 3)


def saved(file, texts, together):
    texts = ["\n".join(texts)] if together else texts
    return [file(text, f"{k}.txt") for k, text in enumerate(texts)]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("tool", [behind_nat, pinged])
@pytest.mark.parametrize("pairs", PATTERNS.values(), ids=PATTERNS)
def test_machines_behind_nat_are_refused_until_they_are_named(file, pairs, tool, together):
    paths = saved(file, [tool(*pair) for pair in pairs], together)
    with pytest.raises(ValueError, match=r"behind NAT.*--site-table"):
        eg.read_links(paths)
    if together:
        with pytest.raises(ValueError, match="behind NAT"):
            eg.topology(paths[0])
    names = {name for pair in pairs for name in pair}
    for own in [{name: name for name in names}, PRIVATE][: 1 + (tool is behind_nat)]:
        links = eg.read_links(paths, sites={own[it]: {"address": PUBLIC[it]} for it in names})
        assert sorted(links.names) == sorted(own[it] for it in names)
        assert way(links, own["oslo"], own["rome"]) == (1.5, 80 if tool is behind_nat else 930)


def test_the_command_takes_the_table_that_names_the_machines(file, capsys):
    (path,) = saved(file, [behind_nat(*pair) for pair in PATTERNS["both ways"]], together=True)
    table = file("name,address\n" + "".join(f"{it},{PUBLIC[it]}\n" for it in PUBLIC))
    size = ["--parameters", "1B", "--compute", "2s"]
    with pytest.raises(SystemExit, match="0"):
        main(["plan", str(path), "--site-table", str(table), *size])
    assert "172.31" not in capsys.readouterr().out


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("private", [PRIVATE, dict.fromkeys(PRIVATE, "10.0.0.4")])
def test_a_machine_that_is_dialled_by_its_host_name_is_one_node(file, private, together):
    tests = [behind_nat(*pair, private, by_name=True) for pair in PATTERNS["both ways"]]
    links = eg.read_links(paths := saved(file, tests, together))
    assert [name.partition(".")[0] for name in links.names] == NAMES[:3]
    assert way(links, *links.names[1:]) == (1.5, 30)
    assert not together or eg.topology(paths[0]).n == 3


@pytest.mark.parametrize("together", [False, True])
def test_two_machines_with_one_private_address_stay_two(file, together):
    private = dict.fromkeys(PRIVATE, "10.0.0.4")
    tests = [behind_nat(source, "pune", private) for source in ("oslo", "rome")]
    links = eg.read_links(saved(file, tests, together))
    assert [way(links, it, PUBLIC["pune"]) for it in ("oslo", "rome")] == [(1.5, 80), (1.5, 30)]


def test_machines_that_also_ping_themselves_are_not_doubled(file):
    path = file("".join(pinged(a, b) for a in PUBLIC for b in PUBLIC))
    with pytest.raises(ValueError, match="behind NAT"):
        eg.read_links(path)
    assert eg.read_links(path, sites={it: {"address": PUBLIC[it]} for it in PUBLIC}).n == 3


def test_a_table_may_give_the_address_of_a_name_that_was_pinged(file):
    runs = (ping(f"me@{a}:~$ ", f"vm-{b}", PUBLIC[b], 40) for a, b in PATTERNS["two"])
    sites = {it: {"address": PUBLIC[it]} for it in NAMES[:2]}
    assert eg.read_links(file("".join(runs)), sites=sites).names == ("oslo", "rome")


def test_machines_that_are_plainly_distinct_need_no_table(file):
    clone = {"system_info": "Linux ubuntu 6.8.0"}
    chain = iperf("10.0.0.1", "10.0.0.2", 8e7, **clone) + iperf("10.0.0.2", "10.0.0.3", 1, **clone)
    assert eg.read_links(file(chain)).names == ("10.0.0.1", "10.0.0.2", "10.0.0.3")
    clients = "".join(pinged(a, b) for a in ("lima", "kobe") for b in ("oslo", "rome"))
    assert eg.read_links(file(clients)).n == 4


def test_a_table_can_say_that_doubtful_machines_are_distinct(file):
    path = file(pinged("lima", "oslo") + pinged("lima", "rome") + pinged("kobe", "rome"))
    sites = {"kobe": {}, "oslo": {"address": PUBLIC["oslo"]}}
    assert eg.read_links(path, sites=sites).n == 4


@pytest.mark.parametrize(
    ("above", "summary", "ends"),
    [
        ("me@oslo ~ % ping6 rome", "--- rome ping6 statistics ---", ("oslo", "rome")),
        ("", "^C", ("2001:db8:a::5", "2001:db8:b::6")),
    ],
)
def test_ping6_of_macos_is_read(file, above, summary, ends):
    replies = (f"16 bytes from 2001:db8:b::6, icmp_seq=0 hlim=49 time={it} ms" for it in (39, 41))
    lines = above, "PING6(56=40+8+8 bytes) 2001:db8:a::5 --> 2001:db8:b::6", *replies, summary
    assert way(eg.read_links(file("\n".join(lines))), *ends) == (20, 930)


IPERF_TEXT = "[ ID] Interval       Transfer   Bitrate\n[  4] 0.00-5.00 sec  50 MBytes  84 Mbits/sec"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "HOST: kobe  Loss%  Snt  Avg\n 1.|-- lima  0.0%  5  88.1", "mtr.*ping -c"),
        ("a.csv", "MTR.0.95,1750000000,OK,lima,1,lima,0.00,5,0,88.1", "mtr.*ping -c"),
        ("a.json", '{"report": {\n"mtr": {\n"src": "kobe", "dst": "lima"}}}', "mtr.*ping -c"),
        ("a.xml", '<?xml version="1.0"?>\n<MTR SRC="kobe" DST="lima"></MTR>', "mtr.*ping -c"),
        ("a.txt", "traceroute to lima (192.0.2.3), 30 hops max\n1 lima 88 ms", "traceroute.*ping"),
        ("a.txt", IPERF_TEXT, "iperf3 without -J.*iperf3 -c HOST -J"),
        ("a.json", "Server listening on 5201\n", "iperf3 without -J"),
        ("a.json", '{"event":"start","data":{}}', "iperf3 without -J"),
        ("a.txt", "Client connecting to lima, TCP port 5001\n", "iperf,.*iperf3 -c HOST -J"),
        ("a.txt", pinged("oslo", "rome") + IPERF_TEXT, "iperf3 without -J"),
    ],
)
def test_other_tools_are_named_with_the_command_to_use(file, name, text, message):
    with pytest.raises(ValueError, match=f"output of {message}"):
        eg.read_links(file(text, name))


@pytest.mark.parametrize(
    "text",
    [
        ",oslo,rome,pune,Remarks\noslo,0,20,70,fibre\nrome,20,0,60,new ISP\npune,70,60,0,at night",
        ",oslo,rome,pune,Status\noslo,0,20,70,\nrome,20,0,60,flaky\npune,70,60,0,",
        ",oslo,rome,pune,Notes\noslo,0,20,70,\nrome,20,0,60,\npune,70,60,0,",
        ",oslo,rome,pune,Notes\noslo,0,20,70,2024\nrome,20,0,60,2 hops\npune,70,60,0,ok",
        ",oslo,rome,pune\noslo,0,20,70\nrome,20,0,60,ask Ada, or Bo\npune,70,60,0",
        "site;country;oslo;rome\noslo;Norway;0;20,0\nrome;Italy;20,0;0",
        "oslo rome pune note\noslo 0 20 70 fibre\nrome 20 0 60 two words\npune 70 60 0 ok",
        "| | oslo | rome | Comment |\n|-|-|-|-|\n| oslo | - | 20 ms | ok |\n| rome | 20 ms | - | |",
    ],
)
def test_a_matrix_is_read_without_its_remarks(file, text):
    links = eg.read_links(file(text))
    assert set(links.names) <= set(NAMES)
    assert way(links) == (20, 930)
    assert "Left out, as remarks" in " ".join(links.notes)


def test_a_list_with_remarks_is_no_matrix(file):
    links = eg.read_links(file("0 1 2 new\n1 0 2 old\n2 1 0.5 old"), cost="column_3")
    assert (links.n, way(links, "2", "1")) == (3, (0.5, 930))


def test_a_slip_in_a_nodes_column_is_no_remark(file):
    with pytest.raises(ValueError, match="'slow' is not a number"):
        eg.read_links(file(",oslo,rome,pune\noslo,0,20,slow\nrome,20,0,6\npune,7,6,0"))


@pytest.mark.parametrize("text", ["name,speed,ranks\n", "Our sites\nname;uplink\n;\nTotal;3\n"])
def test_a_table_of_sites_needs_a_site(file, text):
    with pytest.raises(ValueError, match="a header but no sites"):
        eg.read_links(3, sites=file(text))


def test_the_published_shapes_give_their_known_values(data):
    if not (folder := data.parent / "faults" / "links").is_dir():
        pytest.skip("there is no folder of faults beside the data")
    for name, case in json.loads((folder / "expected.json").read_text("utf-8")).items():
        if "refusal_names" in case:
            with pytest.raises(
                ValueError, match="".join(f"(?=.*{it})" for it in case["refusal_names"])
            ):
                eg.read_links(folder / name, **case["kwargs"])
            continue
        links = eg.read_links(folder / name, **case["kwargs"])
        for pair in case["pairs"]:
            latency, bandwidth = links.between(pair["from"], pair["to"])
            found = {"latency_ms": 1e3 * latency, "bandwidth_mbit": bandwidth / 1e6}
            for key in found.keys() & pair.keys():
                assert found[key] == pytest.approx(pair[key], rel=1e-3), name
        for node, line in case.get("node_lines_mbit", {}).items():
            assert_allclose(links.rates[links.names.index(node)], 1e6 * line)
