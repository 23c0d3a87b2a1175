"""The clocks against closed forms, where one cost is far above the others."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eigengossip as eg

PARAMETERS = 10**7
SEND = 32 * PARAMETERS / (0.93 * 1e8)  # seconds for a model on a line of 100 Mbit/s
SHARED = 1.15  # what messages lose by sharing a line


@pytest.mark.parametrize(
    ("gossip", "algorithm", "models"),
    [
        ("one-peer-exp:8", "dsgd", 1),
        ("random-matching:8", "dsgd", 1),
        ("ring:8", "dsgd", 2 * SHARED),
        ("ring:8,steps=3", "dsgd", 6 * SHARED),
        ("ring:8,local-steps=4", "dsgd", 1 / 2 * SHARED),
        ("star:8", "dsgd", 7 * SHARED),
        ("complete:8", "dsgd", 7 * SHARED),
        ("isolated:8", "dsgd", 0),
        ("ring:8", "all-reduce", 2 * 7 / 8 * SHARED),
        ("ring:8", "local-sgd,every=5", 2 * 7 / 8 / 5 * SHARED),
        ("ring:8", "tracking", 4 * SHARED),
        ("ring:8", "bfloat16", SHARED),
        ("ring:8", "choco,top-k=0.1", 2 * 0.2 * SHARED),
        ("ring:8", "diloco,every=4,fragments=3", 2 / 4 * SHARED),
        ("one-peer-exp:8", "dsgd,compress=int4", 17 / 128),
        ("ring:8", "all-reduce,every=2,compress=bfloat16", 7 / 8 / 2 * SHARED),
        ("ring:8,local-steps=4", "all-reduce", 2 * 7 / 8 / 4 * SHARED),
    ],
)
def test_on_thin_lines_a_round_sends_so_many_models(gossip, algorithm, models):
    links = eg.read_links(8, latency=0, bandwidth="100Mbit")
    found = eg.seconds_per_round(
        gossip, links, parameters=PARAMETERS, compute="1s", algorithm=algorithm
    )
    assert found == pytest.approx(1 + models * SEND, rel=2e-3)


@pytest.mark.parametrize("compute", [1, 10])
def test_overlap_takes_the_longer_of_computing_and_sending(compute):
    links = eg.read_links(8, latency=0, bandwidth="100Mbit")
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
    links, method = eg.read_links(8, latency=0, bandwidth="100Mbit"), eg.algorithm(f"dsgd,{timing}")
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
    links = eg.read_links(8, latency="1s", bandwidth="100Gbit")
    found = eg.seconds_per_round(gossip, links, parameters=256 * kib, compute=0)
    assert found == pytest.approx(latencies, rel=1e-2)


@given(st.lists(st.floats(1, 1.5), min_size=4, max_size=8))
def test_a_ring_waits_for_its_slowest_link_and_a_one_way_ring_for_the_mean(delays):
    graph, n = nx.cycle_graph(len(delays)), len(delays)
    nx.set_edge_attributes(graph, {(k, (k + 1) % n): s for k, s in enumerate(delays)}, "latency_s")
    links = eg.read_links(graph)
    one_way = (np.eye(n) + np.roll(np.eye(n), 1, axis=0)) / 2
    assert small(graph, links, "1s") == pytest.approx(1 + max(delays), rel=1e-2)
    assert small(one_way, links, "1s") == pytest.approx(1 + np.mean(delays), rel=1e-2)
    # Without work to hide it, the word that an inbox is open is what a sender waits for.
    assert small(one_way, links) == pytest.approx(max(delays), rel=1e-2)


def test_messages_share_a_link_that_they_cross():
    barbell = nx.barbell_graph(3, 0)
    nx.set_edge_attributes(barbell, 1e12, "capacity")
    barbell.edges[2, 3]["capacity"] = 1e8
    links, size = eg.read_links(barbell), {"parameters": PARAMETERS, "compute": 0}
    alone = 32 * PARAMETERS / 1e8
    assert eg.seconds_per_round(barbell, links, **size) == pytest.approx(alone, rel=1e-2)
    crossing = eg.seconds_per_round("complete:6", links, **size)
    assert crossing == pytest.approx(9 * SHARED * alone, rel=1e-2)


def test_the_gossip_must_fit_the_links():
    with pytest.raises(ValueError, match="5 nodes and the links join 4"):
        small("ring:5", eg.read_links(4))
    with pytest.raises(ValueError, match="read_links"):
        small("ring:4", "ring:4")
