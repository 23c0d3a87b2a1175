"""What each algorithm is for."""

import numpy as np
import pytest
import twins
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.algorithms.presets import algorithms

DOUBLE, SINGLE = np.dtype("float64"), np.dtype("float32")
COMPRESSORS = ["top-k=0.01", "top-k=0.1", "random-k=0.1", "bits=2", "bits=3", "bits=8"]


def error(engine, minimiser):
    return abs(engine.parameters() - minimiser).max()


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("tracking", "line:8"),
        ("tracking", "one-peer-exp:8"),
        ("tracking", "ring:8,drop=0.3"),
        ("exact-diffusion", "line:8"),
        ("exact-diffusion", "ring:8,weights=max-degree"),
    ],
)
def test_corrections_remove_the_bias_that_dsgd_keeps(name, topology, train, bowls):
    task = bowls(8)
    assert error(train(task, topology, name, 0.05, 1200), task.minimiser) < 1e-8
    assert error(train(task, topology, "dsgd", 0.05, 800), task.minimiser) > 0.1


@pytest.mark.parametrize("name", ["tracking", "exact-diffusion", "all-reduce"])
def test_weight_decay_leads_to_the_minimiser_with_that_penalty(name, train, bowls):
    task = bowls(8)
    minimiser = (task.curvatures * task.centres).mean() / (task.curvatures.mean() + 0.5)
    assert error(train(task, "ring:8", name, 0.05, 800, weight_decay=0.5), minimiser) < 1e-8


@pytest.mark.parametrize("topology", ["ring:8", "hypercube:8", "one-peer-exp:6"])
def test_the_steady_consensus_error_of_tracking_is_its_noise_gain(topology, train):
    task = eg.quadratic(200, heterogeneity=3).task(eg.topology(topology).n, 0, 1, DOUBLE)
    engine, errors = train(task, topology, "tracking", 1e-3, 100), []
    for _ in range(600):
        engine.advance(1)
        errors.append(engine.evaluate().consensus_error / 1e-3**2)
    assert np.mean(errors) == pytest.approx(eg.tracking_noise_gain(topology).value, rel=0.03)


def test_quasi_global_momentum_keeps_the_fixed_point_that_local_momentum_spoils(train, bowls):
    task = bowls(8)
    plain, quasi, local = (
        train(task, "ring:8", name, 0.02, 1500) for name in ("dsgd", "quasi-global", "momentum")
    )
    assert_allclose(quasi.parameters(), plain.parameters(), atol=1e-8)
    assert error(local, task.minimiser) > 4 * error(quasi, task.minimiser)


def test_quasi_global_momentum_survives_rounds_with_a_step_size_of_zero(train, bowls):
    task = bowls(8, SINGLE, start=0.7)
    paused = train(task, "ring:8", "quasi-global", 0.02, 40, lambda t: float(t % 20 > 0))
    assert error(paused, task.minimiser) < 2


def test_push_sum_reaches_the_minimiser_that_plain_mixing_misses(train, bowls, unbalanced):
    task, matrix = bowls(8), unbalanced.matrix().toarray()
    engine = train(task, unbalanced, "push-sum", 0.3, 3000, "inverse,scale=5")
    x = task.start()
    for t in range(3000):
        x = matrix / matrix.sum(axis=1)[:, None] @ (x - 0.3 / (1 + t / 5) * task.gradients(x, t))
    assert error(engine, task.minimiser) < 0.01
    assert abs(x - task.minimiser).min() > 0.3


@pytest.mark.parametrize("topology", ["ring:8", "one-peer-exp:8", "random-matching:8"])
def test_push_sum_is_dsgd_on_doubly_stochastic_gossip(topology, train, bowls):
    pushed, plain = (train(bowls(8), topology, name, 0.05, 50) for name in ("push-sum", "dsgd"))
    assert_allclose(pushed.parameters(), plain.parameters(), rtol=1e-12)


class Scattered:
    """Nodes are thrown apart in the first round, and then only gossip."""

    targets = np.random.default_rng(0).normal(size=(8, 100))

    def start(self):
        return np.ones_like(self.targets)

    def gradients(self, x, t):
        return (t == 0) * (x - self.targets)


@pytest.mark.parametrize("topology", ["ring:8", "complete:8", "exponential:8"])
@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_choco_agrees_on_the_mean_with_its_default_gamma(compressor, topology, train):
    rounds = 2500 if compressor in ("top-k=0.01", "random-k=0.1") else 700
    engine = train(Scattered(), topology, f"choco,{compressor}", 1, rounds, stop=5)
    mean = Scattered.targets.mean(axis=0)
    assert_allclose(engine.parameters().mean(axis=0), mean, atol=1e-12)
    engine.advance(rounds - 5)
    assert error(engine, mean) < 1e-3


@pytest.mark.parametrize("name", ["tracking", "exact-diffusion", "choco,top-k=1,gamma=0.5"])
def test_single_precision_does_not_drift_in_a_long_run(name, train, bowls):
    # Three weights of 1/3 sum to 1 + 3e-8 in float32.
    single, double = (train(bowls(8, kind), "ring:8", name, 0.002, 10**4) for kind in "fd")
    assert_allclose(single.parameters(), double.parameters(), rtol=1e-4)


def sgd(problem, batches, step_size):
    a, y = twins.training_design(problem)
    x = np.zeros(a.shape[1] * y.shape[1])
    for batch in batches:
        x = x - step_size * twins.gradient(problem, x, a[batch], y[batch])
    return x


@pytest.fixture(scope="module")
def task():
    return eg.logistic(twins.blobs(), partition="shards:1").task(5, 0, 2, DOUBLE)


def test_all_reduce_is_sgd_on_the_nodes_minibatches_together(task, train):
    expected = sgd(task.problem, task.minibatches(0, 9).reshape(9, -1), 0.3)
    x = train(task, "ring:5", "all-reduce", 0.3, 9).parameters()
    assert_allclose(x, [expected] * 5, atol=1e-12)


def test_without_communication_each_node_runs_its_own_sgd(task, train):
    expected = [sgd(task.problem, task.minibatches(0, 9)[:, node], 0.3) for node in range(5)]
    x = train(task, "ring:5", "no-communication", 0.3, 9).parameters()
    assert_allclose(x, expected, atol=1e-12)


def test_local_sgd_agrees_exactly_every_so_many_rounds(task, train):
    engine, agreed = train(task, "ring:5", "local-sgd,every=4", 0.3, 12, stop=0), []
    for _ in range(12):
        engine.advance(1)
        agreed.append(not np.ptp(engine.parameters(), axis=0).any())
    assert agreed == [False, False, False, True] * 3


def test_the_default_grid_holds_a_step_size_that_trains(spec, train):
    problem, (algorithm,) = eg.logistic(twins.blobs(), partition="iid"), algorithms(spec)
    task = problem.task(4, 0, 4, SINGLE)
    losses = [
        train(task, "ring:4", spec, step_size, 60).evaluate().train_loss
        for step_size in algorithm.step_sizes(problem.step_sizes())
    ]
    assert min(losses) < 0.05 * np.log(3)


@pytest.mark.parametrize(
    ("name", "topology", "expected"),
    [
        ("dsgd", "ring:8", 2 * 400),
        ("dsgd", "ring:8,steps=3", 6 * 400),
        ("dsgd", "ring:8,local-steps=4", 400 / 2),
        ("dsgd", "ring:8,drop=0.25", 1.5 * 400),
        ("dsgd", "star:8", 14 / 8 * 400),
        ("momentum", "one-peer-exp:8", 400),
        ("quasi-global", "ring:8", 2 * 400),
        ("adam", "ring:8", 2 * 400),
        ("tracking", "ring:8", 2 * 800),
        ("exact-diffusion", "ring:8", 2 * 400),
        ("push-sum", "ring:8,directed", 404),
        ("choco", "ring:8", 2 * 10 * (4 + 4)),
        ("choco,random-k=0.1", "ring:8", 2 * 10 * 4),
        ("choco,bits=3", "ring:8", 2 * (38 + 4)),
        ("all-reduce", "ring:8", 2 * 7 / 8 * 400),
        ("local-sgd,every=5", "ring:8", 2 * 7 / 8 * 400 / 5),
        ("no-communication", "ring:8", 0),
    ],
)
def test_bytes_are_counted_for_a_hundred_single_precision_numbers(name, topology, expected):
    sweep = eg.simulate(
        topology, eg.quadratic(100), algorithm=name, rounds=4, step_size=0.1, threads=1
    )
    assert sweep.summary()[0].bytes_per_round == pytest.approx(expected)


def test_tracking_refuses_the_eigenvalue_minus_one():
    settings = {"algorithm": "tracking", "rounds": 300, "step_size": 0.01}
    with pytest.raises(ValueError, match="eigenvalue -1"):
        eg.simulate("ring:8,weights=max-degree", eg.quadratic(), **settings)
    accepted = ["ring:5,weights=max-degree", "ring:8,weights=max-degree,steps=2", "ring:1"]
    assert {run.status for run in eg.simulate(accepted, eg.quadratic(), **settings).runs} == {"ok"}
