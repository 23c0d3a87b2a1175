"""What an algorithm of one's own can do, and RelaySum, which does no more."""

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import eigengossip as eg


class ByIndex(eg.Algorithm):
    def step(self, x, gradient, state, now):
        x = now.descend(x, gradient)
        return (now.mix(x) if now.index % 4 == 3 else x), state


class ByCounter(eg.Algorithm):
    def start(self, x):
        return {"t": 0 * x[:, :1]}

    def step(self, x, gradient, state, now):
        x, t = now.descend(x, gradient), state["t"] + 1
        return (now.mix(x) if t[0, 0] % 4 == 0 else x), {"t": t}


class Plain(eg.Algorithm):
    def step(self, x, gradient, state, now):
        return now.mix(now.descend(x, gradient)), state


class Pulling(eg.Algorithm):
    def step(self, x, gradient, state, now):
        return now.descend(x, gradient) + now.correction(x), state


@pytest.mark.parametrize("own", [ByIndex(), ByCounter()])
def test_skipped_exchanges_cost_neither_bytes_nor_time(own):
    options = {"rounds": 100, "step_size": 0.1}
    ours, theirs = eg.simulate("ring:8", algorithm=[own, "dsgd,every=4"], **options).runs
    assert ours.bytes_per_round == theirs.bytes_per_round == 1300
    assert ours.curve.final == pytest.approx(theirs.curve.final, rel=1e-4)
    (run,) = eg.simulate("ring:8", algorithm=own, rounds=102, step_size=0.1).runs
    assert run.bytes_per_round == pytest.approx(25 * 5200 / 102)
    links, size = eg.read_links(8, bandwidth="10Mbit"), {"parameters": 10**6, "compute": "1s"}
    due = eg.seconds_per_round("ring:8,local-steps=4", links, **size)
    assert eg.seconds_per_round("ring:8", links, algorithm=own, **size) == pytest.approx(due)
    found = eg.seconds_per_round("ring:8,local-steps=2", links, algorithm=own, **size)
    assert found == pytest.approx(due)


def test_it_is_composed_as_a_built_in_rule_is(train):
    keys = {"optimizer": "adamw", "every": 4, "outer": "auto", "compress": "int4", "delay": 2}
    task = eg.quadratic().task(8, 0, 1, np.dtype(float))
    found = [train(task, "ring:8", eg.algorithm(it, **keys), 0.1, 20) for it in (Plain(), "dsgd")]
    assert_allclose(*(engine.parameters() for engine in found), atol=0)
    with pytest.raises(ValueError, match="uses correction or add_correction"):
        train(task, "ring:8", eg.algorithm(Pulling(), delay=1), 0.1, 1)


@pytest.mark.parametrize("tree", ["line:7", "star:5", "tree:10", "line:1"])
def test_relaysum_averages_each_nodes_model_from_as_many_rounds_ago_as_it_is_far(tree, train):
    gossip = eg.topology(tree)
    task = eg.quadratic(heterogeneity=2).task(n := gossip.n, 0, 1, np.dtype(float))
    hops = nx.floyd_warshall_numpy(nx.from_numpy_array(gossip.matrix().toarray() != 0)).astype(int)
    x, stepped = task.start(), []
    for t in range(12):
        stepped.append(x - 0.1 * task.gradients(x, t))
        ages = np.maximum(hops - 1, 0)
        x = np.array(
            [
                np.mean([stepped[t - ages[i, j]][j] for j in range(n) if ages[i, j] <= t], axis=0)
                for i in range(n)
            ]
        )
    assert_allclose(train(task, gossip, "relaysum", 0.1, 12).parameters(), x, atol=1e-12)


def test_relaysum_finds_the_minimiser_that_skewed_data_keep_dsgd_from(train, bowls):
    errors = [
        abs(train(bowls(8), "line:8", spec, 0.02, 3000).parameters().mean() - 91 / 23)
        for spec in ("relaysum", "dsgd")
    ]
    assert errors[0] < errors[1] / 4


def test_an_early_message_gives_overlap(train):
    def step(self, x, gradient, state, now):
        return now.add_correction(now.descend(x, gradient), x), state

    own = type("Own", (eg.Algorithm,), {"step": step, "early_message": lambda self, x: x})()
    task = eg.quadratic().task(8, 0, 1, np.dtype(float))
    assert_allclose(*(train(task, "ring:8", it, 0.1, 9).parameters() for it in (own, "overlap")))
    links, size = eg.read_links(8, bandwidth="100Mbit"), {"parameters": 10**6, "compute": "1s"}
    times = [eg.seconds_per_round("ring:8", links, algorithm=it, **size) for it in (own, "dsgd")]
    assert times[0] < 1.1 < 1.5 < times[1]
