"""Nodes that leave, return and lag, against a loop over nodes that is written from the rules."""

import json
from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eigengossip as eg
from eigengossip.simulation.engines.choice import start_engine
from eigengossip.simulation.faults.churn import Churn
from eigengossip.simulation.faults.settings import Faults
from eigengossip.simulation.recipe import Recipe

FAULTS = Faults(uptime=12, downtime=5, stragglers=2, slowdown=2.5)
PROBLEM = eg.quadratic(6, heterogeneity=1)
GOSSIPS = "ring:7", "star:7", "tree:7", "complete:7", "base:7", "random-matching:7", "isolated:7"


def graph_of(gossip):
    return nx.from_numpy_array(sum(gossip.matrix(t).toarray() for t in range(60)))


def dense_repair(gossip, turn, present):
    w, graph = gossip.matrix(turn).toarray() * np.outer(present, present), graph_of(gossip)
    np.fill_diagonal(w, 0)
    left, added = nx.Graph(graph.subgraph(np.flatnonzero(present))), np.zeros_like(w)
    gaps = nx.connected_components(graph.subgraph(np.flatnonzero(~present)))
    beside = [sorted(nx.node_boundary(graph, gap)) for gap in gaps]
    for a, b in sorted(pair for nodes in beside for pair in combinations(nodes, 2)):
        if not nx.has_path(left, a, b):
            left.add_edge(a, b)
            added[a, b] = added[b, a] = 1
    share = (1 - w.sum(1)) / (1 + added.sum(1))
    w += added * np.minimum.outer(share, share)
    return w + np.diag(1 - w.sum(1))


def engine_of(gossip, algorithm="dsgd", faults=FAULTS, problem=PROBLEM):
    method = eg.algorithm(algorithm)
    gossip = method.gossip(eg.topology(gossip))
    decay = 0.1 * ("nesterov" in algorithm)
    options = {"weight_decay": decay, "seed": 3, "dtype": np.dtype(float), "faults": faults}
    recipe = Recipe(gossip, 0.05, 80, method, **options)
    return recipe, *start_engine(problem, recipe, 1)


@given(st.sampled_from(GOSSIPS), st.integers(0, 999))
def test_the_weights_of_those_present_are_doubly_stochastic_and_connected(name, seed):
    gossip = eg.topology(name)
    churn = Churn(Faults(3, 3), gossip, seed)
    present, w = churn.present(9), churn.hop(9, turn := seed % 5).matrix().toarray()
    np.testing.assert_allclose(w, dense_repair(gossip, turn, present), atol=1e-12)
    np.testing.assert_allclose([w.sum(0), w.sum(1)], 1)
    assert w.min() > -1e-12
    used = sum(churn.hop(9, turn).matrix().toarray() for turn in range(60))[present][:, present]
    assert nx.is_connected(nx.from_numpy_array(used)) or not gossip.connected


def test_the_times_have_the_means_that_were_asked_for():
    churn = Churn(Faults(20, 5, 3, 4), eg.topology("ring:50"), 0)
    present = np.array([churn.present(t) for t in range(4000)])
    departures = (present[:-1] & ~present[1:]).sum()
    assert present.sum() / departures == pytest.approx(20, rel=0.04)
    assert (~present).sum() / departures == pytest.approx(5, rel=0.04)
    np.testing.assert_array_equal(churn.present(1234), present[1234])
    steady = Churn(Faults(stragglers=3, slowdown=4), eg.topology("ring:50"), 0)
    idle = np.bincount(np.concatenate([steady.idle(t) for t in range(100)]))
    assert idle[idle > 0].tolist() == [75] * 3


def test_the_last_node_stays():
    churn = Churn(Faults(uptime=2), eg.topology("ring:5"), 0)
    assert churn.present(200).sum() == 1


@pytest.mark.parametrize("name", [it for it in GOSSIPS if "isolated" not in it])
def test_a_run_follows_the_rules(name):
    recipe, task, engine = engine_of(name, "dsgd,optimizer=momentum,every=2,outer=local")
    churn, graph = Churn(FAULTS, recipe.gossip, 3), graph_of(recipe.gossip)
    x, sent = task.start(), 0
    velocity, anchor, outer = 0 * x, x.copy(), 0 * x
    for t in range(80):
        present, gradient = churn.present(t), task.gradients(x, t)
        for node in set(range(7)) - set(churn.idle(t)):
            velocity[node] = 0.9 * velocity[node] + gradient[node]
            x[node] -= 0.05 * velocity[node]
        if t % 2:
            w, outer = dense_repair(recipe.gossip, t // 2, present), 0.9 * outer + anchor - x
            x = w @ (anchor - 0.7 * (anchor - x + 0.9 * outer))
            anchor, sent = x.copy(), sent + 48 * np.count_nonzero(w - np.diag(w.diagonal()))
        for node in np.flatnonzero(churn.present(t + 1) & ~present):
            donor = min((nx.shortest_path_length(graph, node, k), k) for k in np.where(present)[0])
            for rows in x, anchor, outer:
                rows[node] = rows[donor[1]]
    assert recipe.bytes_per_round(engine.advance(80), 80) == pytest.approx(sent / 80 / 7)
    present = churn.present(80)
    np.testing.assert_allclose(engine.parameters()[present], x[present], atol=1e-10)
    measured = engine.evaluate().among(present.mean())
    np.testing.assert_allclose(measured[:3], task.evaluate(x[present])[:3], atol=1e-10)


ALGORITHMS = (
    *("dsgd", "overlap-bfloat16", "all-reduce", "quasi-global", "push-sum", "adam"),
    "diloco,every=4,fragments=2,delay=2",
    "dsgd,optimizer=nesterov",
)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_faults_that_never_strike_change_nothing(algorithm):
    *_, calm = engine_of("ring:5", algorithm, Faults(uptime=1e12))
    *_, plain = engine_of("ring:5", algorithm, None)
    calm.advance(20), plain.advance(20)
    np.testing.assert_allclose(calm.parameters(), plain.parameters(), atol=1e-9)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "dsgd,every=2,compress=int4,delay=1"])
def test_a_restored_engine_goes_on_alike_and_torch_agrees(algorithm):
    egt = pytest.importorskip("eigengossip.torch")
    problem = eg.ridge(l2=1)
    whole, first, second = (engine_of("ring:5", algorithm, problem=problem)[2] for _ in range(3))
    *_, stacked = engine_of("ring:5", algorithm, problem=egt.on_device(problem, "cpu"))
    whole.advance(30), first.advance(17), stacked.advance(30)
    second.restore(first.state(), 17), second.advance(13)
    np.testing.assert_array_equal(second.parameters(), whole.parameters())
    assert stacked.evaluate().node_loss == pytest.approx(whole.evaluate().node_loss, rel=1e-3)


def test_a_sweep_compares_faults_and_resumes(tmp_path):
    options = {"rounds": 300, "step_size": 0.02, "seeds": 2, "out": tmp_path}
    (plain,) = eg.simulate("ring:8", PROBLEM, **options).summary()
    faults = ["none", "uptime=30, DOWNTIME=30", "stragglers=4,slowdown=100"]
    sweep = eg.simulate("ring:8", PROBLEM, faults=faults, **options)
    assert "Reused 2 of the 6 runs" in sweep.notes[-2]
    calm, churned, slowed = eg.load_sweep(tmp_path).summary()
    assert (calm.train_loss, calm.label) == (plain.train_loss, "ring:8")
    assert churned.label == "ring:8 with uptime=30,downtime=30"
    assert churned.bytes_per_round < 0.5 * calm.bytes_per_round == 0.5 * slowed.bytes_per_round
    assert slowed.train_loss > 2 * calm.train_loss
    assert {row["faults"] for row in sweep.curves()} == {
        it.options["faults"] for it in sweep.summary()
    }
    stored = json.loads((tmp_path / "sweep.json").read_text())
    assert stored["settings"]["grid"]["faults"][0] == "none"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"faults": "downtime=5"}, "no effect without uptime"),
        ({"faults": "uptime=0.5"}, "1 or more"),
        ({"faults": "uptime=20s"}, "uptime"),
        ({"faults": "uptme=5"}, "uptime"),
        ({"faults": "stragglers=4"}, "stragglers of ring:4"),
        ({"algorithm": "tracking"}, "balances across all nodes"),
        ({"topologies": "one-peer-exp:4"}, "such as those of base:4"),
        ({"algorithm": "dsgd,every=2s"}, "only real ranks"),
    ],
)
def test_what_cannot_be_simulated_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        eg.simulate(**{"topologies": "ring:4", "faults": "uptime=9"} | options)
