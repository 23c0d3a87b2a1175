"""The clocks against closed forms, where one cost is far above the others."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eigengossip as eg
from eigengossip.timing.costs import cost_of
from eigengossip.timing.rounds import Machines

PARAMETERS = 10**7
SEND = 32 * PARAMETERS / (0.93 * 1e8)  # seconds for a model on a line of 100 Mbit/s
SHARED = 1.15  # what seven messages or more lose by sharing a line


def uniform(n, site=None, **options):
    """Return links whose sites take no time to code or add, unless ``site`` says otherwise."""
    facts = {"memory_rate": 1e18} | (site or {})
    return eg.read_links(n, sites=dict.fromkeys(map(str, range(n)), facts), **options)


@pytest.mark.parametrize(
    ("gossip", "algorithm", "models"),
    [
        ("one-peer-exp:8", "dsgd", 1),
        ("random-matching:8", "dsgd", 1),
        ("ring:8", "dsgd", 2),
        ("ring:8,steps=3", "dsgd", 6),
        ("ring:8,local-steps=4", "dsgd", 1 / 2),
        ("star:8", "dsgd", 7 * SHARED),
        ("complete:8", "dsgd", 7 * SHARED),
        ("isolated:8", "dsgd", 0),
        ("ring:8", "all-reduce", 2 * 7 / 8 * SHARED),
        ("ring:8", "local-sgd,every=5", 2 * 7 / 8 / 5 * SHARED),
        ("ring:8", "tracking", 4),
        ("ring:8", "bfloat16", 1),
        ("ring:8", "choco,top-k=0.1", 2 * 0.2),
        ("ring:8", "diloco,every=4,fragments=3", 2 / 4),
        ("one-peer-exp:8", "dsgd,compress=int4", 17 / 128),
        ("ring:8", "all-reduce,every=2,compress=bfloat16", 7 / 8 / 2 * SHARED),
        ("ring:8,local-steps=4", "all-reduce", 2 * 7 / 8 / 4 * SHARED),
    ],
)
def test_on_thin_lines_a_round_sends_so_many_models(gossip, algorithm, models):
    links = uniform(8, latency=0, bandwidth="100Mbit")
    found = eg.seconds_per_round(
        gossip, links, parameters=5 * PARAMETERS, compute="1s", algorithm=algorithm
    )
    assert found == pytest.approx(1 + 5 * models * SEND, rel=2e-3)


def test_a_short_burst_loses_a_round_trip_if_it_shares_its_uplink():
    links, size = uniform(3, latency="150ms", bandwidth="20Mbit"), {"compute": "50ms"}
    shared = eg.seconds_per_round("ring:3", links, parameters=60_000, **size)
    assert shared == pytest.approx(0.731, rel=0.15)  # as real sites took; the line needs 0.41


@pytest.mark.parametrize("compute", [1, 10])
def test_overlap_takes_the_longer_of_computing_and_sending(compute):
    links = uniform(8, latency=0, bandwidth="100Mbit")
    found = eg.seconds_per_round(
        "one-peer-exp:8", links, parameters=PARAMETERS, compute=f"{compute}s", algorithm="overlap"
    )
    assert found == pytest.approx(max(compute, SEND), rel=1e-3)


@pytest.mark.parametrize(
    ("timing", "seconds"),
    [
        ("every=10,delay=1", 10 + SEND - 1),
        ("every=10,delay=4", 10),
        ("every=10,delay=1,fragments=2", 10 + SEND - 2),
        ("every=10,delay=1,fragments=5", 10),
        ("every=2,delay=2,fragments=2", SEND),  # The line is never idle.
    ],
)
def test_a_delay_hides_as_much_of_each_transfer_as_it_lasts(timing, seconds):
    links, method = uniform(8, latency=0, bandwidth="100Mbit"), eg.algorithm(f"dsgd,{timing}")
    found = eg.seconds_per_round(
        "one-peer-exp:8", links, parameters=PARAMETERS, compute="1s", algorithm=method
    )
    assert found * method.timing.every == pytest.approx(seconds, rel=1e-3)


def small(gossip, links, compute=0, **options):
    return eg.seconds_per_round(gossip, links, parameters=1, compute=compute, **options)


def test_all_reduce_waits_for_two_latencies_and_gossip_for_one():
    links = eg.read_links(6, latency="1s")
    assert small("ring:6", links) == pytest.approx(1, rel=1e-2)
    assert small("ring:6", links, algorithm="all-reduce") == pytest.approx(2, rel=1e-2)


@pytest.mark.parametrize(
    ("gossip", "kib", "latencies"),
    [("ring:8", 1024, 1), ("ring:8", 1025, 2), ("base:8", 64, 1), ("base:8", 65, 2)],
)
def test_a_large_message_also_waits_to_hear_of_its_inbox(gossip, kib, latencies):
    links = uniform(8, {"mtu": 1e6}, latency="1s", bandwidth="100Gbit")
    found = eg.seconds_per_round(gossip, links, parameters=256 * kib, compute=0, transport="group")
    assert found == pytest.approx(latencies, rel=1e-2)


@given(st.lists(st.floats(1, 1.5), min_size=4, max_size=8))
def test_a_ring_waits_for_its_slowest_link_and_a_one_way_ring_for_the_mean(delays):
    graph, n = nx.cycle_graph(len(delays)), len(delays)
    nx.set_edge_attributes(graph, {(k, (k + 1) % n): s for k, s in enumerate(delays)}, "latency_s")
    links = eg.read_links(graph)
    one_way = (np.eye(n) + np.roll(np.eye(n), 1, axis=0)) / 2
    assert small(graph, links, "1s") == pytest.approx(1 + max(delays), rel=1e-2)
    assert small(one_way, links, "1s") == pytest.approx(1 + np.mean(delays), rel=1e-2)
    # Without work to hide it, the word that an inbox is open is what a rank waits for.
    assert small(one_way, links) == pytest.approx(np.mean(delays), rel=1e-2)
    assert small(one_way, links, transport="group") == pytest.approx(max(delays), rel=1e-2)


def test_messages_share_a_link_that_they_cross():
    barbell = nx.barbell_graph(3, 0)
    nx.set_edge_attributes(barbell, 1e12, "capacity")
    barbell.edges[2, 3]["capacity"] = 1e8
    links, size = eg.read_links(barbell, latency=0), {"parameters": PARAMETERS, "compute": 0}
    alone = 32 * PARAMETERS / 1e8
    assert eg.seconds_per_round(barbell, links, **size) == pytest.approx(alone, rel=1e-2)
    crossing = eg.seconds_per_round("complete:6", links, **size)
    assert crossing == pytest.approx(9 * SHARED * alone, rel=1e-2)


def test_the_gossip_must_fit_the_links():
    with pytest.raises(ValueError, match="5 nodes and the links join 4"):
        small("ring:5", eg.read_links(4))
    with pytest.raises(ValueError, match="read_links"):
        small("ring:4", "ring:4")


FAR = {"latency": "100ms", "bandwidth": "1000Gbit"}


def exchange(links, size, compute=0, **options):
    """Return the seconds that a message of so many bytes adds to a step of two nodes."""
    own = {"parameters": int(size / 4), "compute": f"{compute}s"}
    return eg.seconds_per_round("line:2", links, **own, **options) - compute


@pytest.mark.parametrize(("transport", "streams"), [("group", 1), ("sites", 48)])
def test_a_stream_carries_one_window_in_each_round_trip(transport, streams):
    links = uniform(2, {"window": "1 MB", "congestion": "cubic"}, **FAR)
    found = exchange(links, 1e9, transport=transport)
    asking = 0.1 * (transport == "group")  # whether the inbox is open
    assert found == pytest.approx(0.2 * (1000 / streams - 1) + 0.1 + asking, rel=1e-3)


@pytest.mark.parametrize(("pause", "doublings"), [(0.1, 0), (0.9, 2), (60, 5)])
def test_after_a_pause_cubic_starts_slowly(pause, doublings):
    links = uniform(2, {"congestion": "cubic", "mtu": 1000}, **FAR)
    assert exchange(links, 32 * 10_000, pause) == pytest.approx(0.1 + 0.2 * doublings, rel=0.02)


def test_bbr_keeps_its_pace_through_a_pause():
    links = uniform(2, **FAR)
    assert exchange(links, 1e6, 60) == pytest.approx(exchange(links, 1e6, 0.2), rel=1e-3)
    assert exchange(links, 1e6, 60) < 0.2


def test_on_long_links_single_streams_put_all_reduce_ahead_of_one_peer():
    """Three real ranks took 1.57 s and 2.30 s a round."""
    links = eg.read_links(3, latency="75ms", bandwidth="1Gbit")
    size = {"parameters": 8_000_000, "compute": "50ms", "transport": "group"}
    exact, one_peer = (
        eg.seconds_per_round("one-peer-exp:3", links, algorithm=it, **size)
        for it in ("all-reduce", "dsgd")
    )
    assert exact < 0.8 * one_peer
    assert one_peer == pytest.approx(2.3, rel=0.25)


def test_the_two_directions_and_the_sites_speeds_count():
    graph = nx.DiGraph([("a", "b", {"bandwidth_mbit": 100}), ("b", "a", {"bandwidth_mbit": 10})])
    sites = {"a": {"speed": 0.5, "memory_rate": 1e18}, "b": {"memory_rate": 1e18}}
    links = eg.read_links(graph, latency=0, sites=sites)
    size = {"parameters": 10**6, "compute": "1s", "algorithm": "dsgd,every=100"}
    assert eg.seconds_per_round("line:2", links, **size) == pytest.approx(2, rel=2e-3)
    assert exchange(links, 4e6) == pytest.approx(3.2, rel=1e-2)


def test_a_codec_takes_time_in_proportion_to_the_memorys_rate():
    quick, slow = (
        uniform(2, {"memory_rate": it}, latency=0, bandwidth="1000Tbit") for it in (2e9, 1e9)
    )
    coded = exchange(slow, 4e8, algorithm="dsgd,compress=int4")
    assert coded == pytest.approx(2 * exchange(quick, 4e8, algorithm="dsgd,compress=int4"), 1e-3)
    assert coded > 3 * exchange(slow, 4e8)


def test_ddp_sends_half_precision_twice_round_its_ring():
    thin, far = uniform(5, latency=0, bandwidth="100Mbit"), uniform(5, latency="1s")
    ring = np.arange(5)
    assert Machines(thin, PARAMETERS, 0).ddp_seconds(ring) == pytest.approx(4 / 5 * SEND, 1e-2)
    assert Machines(far, 1, 0).ddp_seconds(ring) == pytest.approx(2 * 8, rel=1e-2)  # with inboxes


@pytest.mark.parametrize(
    ("n", "latency", "mbit", "parameters", "measured"),
    [
        (4, 31, 2.87, 54_000, 0.99),
        (4, 76, 980, 6_000_000, 1.84),
        (4, 51, 980, 40 * 2**20, 4.33),
        (3, 26, 294, 28 * 2**20, 3.18),
        (3, 76, 980, 28 * 2**20, 3.74),
        (4, 11, 196, 28 * 2**20, 3.84),
    ],
)
def test_ddp_takes_as_long_as_it_did_on_emulated_links(n, latency, mbit, parameters, measured):
    links = uniform(n, latency=f"{latency}ms", bandwidth=f"{mbit}Mbit")
    modelled = Machines(links, parameters, 0.025).ddp_seconds(np.arange(n))
    assert modelled == pytest.approx(measured, rel=0.2)


def test_gossip_may_not_use_a_pair_with_no_route():
    links = eg.read_links(4, no_route=[("0", "2")])
    assert small("ring:4", links) > 0
    with pytest.raises(ValueError, match="0 and 2, which have no route"):
        small("ring:4", links, algorithm="all-reduce")


@pytest.mark.parametrize("gossip", ["ring:6", "one-peer-exp:6", "star:6,local-steps=2"])
@pytest.mark.parametrize("algorithm", ["tracking", "diloco,every=4,compress=int4", "all-reduce"])
def test_the_bytes_that_are_priced_are_those_that_the_simulator_counts(gossip, algorithm):
    problem, links = eg.quadratic(dimension=768), eg.read_links(6, egress=2)
    (run,) = eg.simulate(gossip, problem, algorithm=algorithm, step_size=0.01, rounds=24).runs
    cost = cost_of(Machines(links, 768, 1), eg.topology(gossip), eg.algorithm(algorithm))
    assert cost.sent == pytest.approx(6 * run.bytes_per_round)
    assert cost.dollars == pytest.approx(2e-9 * cost.sent)


@pytest.mark.parametrize(
    ("algorithm", "models"),
    [
        ("dsgd", 2),  # weights and gradients
        ("dsgd,optimizer=adamw", 2 + 2),
        ("diloco,outer=local", 2 + 2 + 2),
        ("diloco,outer=local,compress=int4,fragments=5,delay=10", 6 + 2 + 1 / 5),
    ],
)
@pytest.mark.parametrize("ranks", [1, 8])
def test_memory_counts_each_copy_of_a_gpus_shard(algorithm, models, ranks):
    machines = Machines(uniform(6, {"ranks": ranks}, latency=1, bandwidth="1Gbit"), 7 * 10**9, 1)
    cost = cost_of(machines, eg.topology("ring:6"), eg.algorithm(algorithm))
    assert 0 < cost.memory / (28e9 / ranks) - models < 0.15
