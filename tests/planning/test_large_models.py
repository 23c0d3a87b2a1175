"""Plans that train nothing, and what every plan says of faults and of starting its job."""

import json
import math
import shlex
from dataclasses import replace
from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eigengossip as eg
from eigengossip.planning.graphs import Graphs
from eigengossip.planning.outages import outages
from eigengossip.runtime.network.addresses import sites_of
from eigengossip.timing.rounds import Machines

LARGE = {"parameters": 1_300_000_000, "compute": "2s", "local_steps": (1, 8, 32)}


def continents(**across):
    graph = nx.complete_graph(["Oslo", "Rome", "São Paulo", "Lima", "x; rm -r"])
    for a, b, own in graph.edges(data=True):
        far = (a in ("Oslo", "Rome")) != (b in ("Oslo", "Rome"))
        own |= {"latency_ms": 5, "bandwidth_mbit": 1000, "egress_usd_per_gb": 0.001}
        own |= {"latency_ms": 80} | across if far else {}
    return graph


@pytest.fixture(scope="module")
def plan():
    return eg.plan(eg.read_links(continents(bandwidth_mbit=200)), **LARGE)


def test_it_gives_what_can_be_known_and_no_learning_rate(plan, tmp_path):
    eg.save_plan(plan, tmp_path)
    stored = json.loads((tmp_path / "plan.json").read_text())
    assert stored["training"] == {"algorithm": plan.best.algorithm}
    assert (plan.basis, *stored["plan"]["target"].values()) == ("costs", "rounds_of_ddp", 25_000)
    for each in stored["plan"]["candidates"]:
        assert each["step_size"] is None
        computing = each["compute_share"] * each["seconds_per_round"]
        assert (
            2.05 < computing < 2.3 if "muon" in each["algorithm"] else computing == pytest.approx(2)
        )
        assert each["dollars_per_day"] == pytest.approx(each["bytes_per_day"] * 1e-12)
    assert "YOUR_LEARNING_RATE" in (tmp_path / "report.html").read_text()

    gossip = eg.topology(tmp_path / "plan.json")
    own = {"algorithm": gossip.training["algorithm"], "parameters": plan.parameters}
    assert eg.seconds_per_round(gossip, plan.links, compute="2s", **own) == pytest.approx(
        plan.best.seconds_per_round
    )


def test_no_option_is_quicker_to_the_target_than_the_recommendation(plan):
    _, paces, steps = map(np.array, zip(*plan.considered, strict=True))
    assert plan.best.seconds_to_target == pytest.approx((paces * steps).min())
    assert plan.speedups.keys() > {"DiLoCo", "DDP", "all-reduce", "ring"}


def test_where_links_cost_nothing_a_baseline_is_recommended_in_the_first_words():
    plan = eg.plan(eg.read_links(3, latency=0, bandwidth="1000Gbit"), **LARGE)
    assert plan.best.algorithm_noise_gain == pytest.approx(0, abs=1e-9)
    assert plan.reason.startswith("DDP, Muon, a baseline, is best")
    assert [line.split()[-2] for _, line in plan.commands()] == ["0", "1", "2"]


def test_for_dollars_it_crosses_a_dear_link_less():
    links = eg.read_links(continents(egress_usd_per_gb=0.2))
    quick, cheap = (eg.plan(links, **LARGE, minimize=it).best for it in ("time", "dollars"))
    assert cheap.dollars_per_round < 0.5 * quick.dollars_per_round
    turns = [cheap.gossip.matrix(t).nonzero() for t in range(cheap.gossip.period)]
    assert 0 < np.mean([(links.prices[it] > 0.1).sum() for it in turns]) <= 2  # one each way


def test_a_pair_with_no_route_is_left_to_the_baselines_detour():
    links = eg.read_links(continents(), no_route=[("Oslo", "Lima")])
    plan = eg.plan(links, **LARGE)
    assert plan.best.runnable
    assert links.reachable[tuple(plan.best.gossip.network.links.T)].all()
    assert not any(plan.baselines[name].runnable for name in ("DDP", "DiLoCo"))


def test_each_site_gets_a_line_that_a_shell_reads_as_meant(plan):
    sites = {"Oslo": {"address": "10.0.0.1", "ranks": 8}, "Rome": {"address": "[fd00::1]:5"}}
    links = eg.read_links(continents(), sites=sites)
    (_, export), *lines = replace(plan, links=links).commands()
    addresses = sites_of(0, shlex.split(export)[1].partition("=")[2]).addresses
    assert list(map(str, addresses)) == [
        *("10.0.0.1:29400", "[fd00::1]:5", "sao-paulo:29400", "lima:29400", "x-rm-r:29400")
    ]
    own = "EIGENGOSSIP_SITE=0 eigengossip launch --ranks 8 train.py"
    assert lines[0] == ("Oslo", own)


def lost(gossip, links, algorithm="dsgd"):
    found = outages(Machines(links, 1000, 1), eg.topology(gossip), eg.algorithm(algorithm))
    return {each.lost: each for each in found}


def test_a_ring_that_loses_a_site_or_a_link_is_a_line():
    found = lost("ring:6", eg.read_links(6, sites={"3": {"speed": 0.5}}))
    assert len(found) == 1 + 6 + 6
    assert found["0",].algorithm_noise_gain == pytest.approx(eg.analyze("line:5").noise_gain)
    assert found["0", "1"].algorithm_noise_gain == pytest.approx(eg.analyze("line:6").noise_gain)
    shares = [found[it].throughput for it in [(), ("0",), ("3",), ("0", "1")]]
    assert shares == pytest.approx([1, 5 / 6, 10 / 6, 1], rel=1e-2)


def test_a_gap_is_bridged_only_where_there_is_a_route():
    assert lost("line:3", eg.read_links(3))["1",].throughput == pytest.approx(2 / 3, rel=1e-2)
    apart = lost("line:3", eg.read_links(3, no_route=[("0", "2")]))
    assert apart["1",].throughput == apart["0", "1"].throughput == 0
    assert apart["1",].seconds_per_round == math.inf


def test_no_message_crosses_a_link_that_is_lost():
    assert lost("star:4", eg.read_links("star:4"))["0", "3"].throughput == 0


def test_an_algorithm_that_was_named_is_listed():
    plan = eg.plan(3, algorithm="tracking", **LARGE)
    assert any("tracking" in row["candidate"] for row in plan.table())


def test_a_job_that_cannot_survive_has_no_outages(plan):
    option = replace(
        plan.best.option, gossip=eg.topology("one-peer-exp:5"), algorithm=eg.algorithm("dsgd")
    )
    directed = replace(plan.best, option=option)
    assert plan.outages
    assert replace(plan, candidates=(directed,)).outages == ()


@settings(max_examples=15)
@given(st.integers(4, 8), st.integers(0, 100))
def test_thinning_drops_the_link_that_a_dense_inverse_picks(n, seed):
    graph = nx.connected_watts_strogatz_graph(n, 4, 0.5, seed=seed)
    links = eg.read_links(graph, latency="1s")  # All links are as dear.
    steps = [it for _, it in Graphs(Machines(links, 1, 0), 1, False, False)._thinned()]

    def trace(pairs):
        own = nx.Graph(pairs.tolist())
        whole = len(own) == n and nx.is_connected(own)
        return nx.effective_graph_resistance(own) if whole else math.inf

    assert [len(it) for it in steps] == list(range(len(graph.edges), n - 2, -1))
    for before, after in pairwise(steps):
        best = min(trace(np.delete(before, k, 0)) for k in range(len(before)))
        assert trace(after) == pytest.approx(best)
