from dataclasses import replace

import numpy as np
import pytest
import twins
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import eigengossip as eg
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.schedules.periodic import Cycle
from eigengossip.simulation.engines.fused import FusedEngine
from eigengossip.simulation.engines.program import compile_mixing
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.recipe import Recipe

GOSSIP = [
    "ring:1",
    "line:2",
    "ring:9",
    "star:7",
    "torus:3x4",
    "complete:6",
    "complete:6,weights=lazy",
    "ring:9,bulk=0.5",
    "line:7,bulk=-0.3,steps=2",
    "isolated:3",
    "ring:6,weights=max-degree",
    "exponential:7",
    "equistatic:10,degree=4",
    "one-peer-exp:6",
    "base:7,degree=2",
    "random-matching:7",
    "equidyn:8",
    "equidyn:8,directed=true",
    "ring:8,drop=0.4",
    "ring:8,local-steps=3",
    "line:8,steps=3",
    "line:8,steps=3,chebyshev",
]
ROUNDS = 14


def trained(problem, gossip, batch_size=1, dtype="float64", threads=1, stretches=(ROUNDS,)):
    task = problem.task(gossip.n, 3, batch_size, np.dtype(dtype))
    engine = FusedEngine(task, Recipe(gossip, 0.2, ROUNDS), threads)
    for rounds in stretches:
        engine.advance(rounds)
    return engine.parameters(), task


def assert_follows_equation_2(problem, gossip, batch_size=1, dtype="float64"):
    x, task = trained(problem, gossip, batch_size, dtype)
    expected = twins.dsgd(problem, gossip, task.minibatches(0, ROUNDS), 0.2)
    tolerance = 1e-12 if dtype == "float64" else 1e-5
    assert x.dtype == dtype
    assert_allclose(x, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("spec", GOSSIP)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_every_kind_of_gossip_follows_equation_2(spec, batch_size):
    problem = eg.logistic(twins.blobs(), l2=0.05, partition="iid")
    assert_follows_equation_2(problem, eg.topology(spec), batch_size)


@pytest.mark.parametrize("model", [eg.logistic, eg.ridge])
@pytest.mark.parametrize("kind", ["dense", "pixels"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 33])
def test_every_model_precision_and_batch_follows_equation_2(model, kind, dtype, batch_size):
    problem = model(twins.blobs(kind=kind), l2=0.01)
    assert_follows_equation_2(problem, eg.topology("grid:2x3"), batch_size, dtype)


@pytest.mark.parametrize("features", [1, 30, 31, 32, 63, 64])
def test_regression_works_at_the_edges_of_a_tile(features):
    generator = np.random.default_rng(0)
    data = generator.normal(size=(50, features)) / features, generator.normal(size=(50, 2))
    assert_follows_equation_2(eg.ridge(data), eg.topology("ring:4"))


@given(st.integers(2, 9), st.integers(1, 3), st.integers(0, 3), st.integers(0, 2**16))
def test_any_sequence_of_sparse_plus_low_rank_matrices_runs_in_place(n, period, rank, seed):
    generator = np.random.default_rng(seed)

    def draw():
        entries = generator.normal(size=(n, n)) * (generator.random((n, n)) < generator.random())
        entries *= np.eye(n) if generator.random() < 0.5 else 1
        return Mixing(sparse.csr_array(entries / n), *generator.normal(size=(2, n, rank)) / n)

    base = eg.topology(f"complete:{n}")
    gossip = replace(base, schedule=Cycle(base.network, tuple(draw() for _ in range(period))))
    assert_follows_equation_2(eg.ridge(twins.blobs()), gossip, 1 + seed % 3)


@pytest.mark.parametrize("spec", ["ring:9", "complete:6", "one-peer-exp:6", "ring:8,drop=0.4"])
def test_the_kernel_matches_the_definition_of_the_algorithm(spec):
    problem, gossip = eg.logistic(twins.blobs(), l2=0.05), eg.topology(spec)
    x, task = trained(problem, gossip, 2)
    engine = StepwiseEngine(task, Recipe(gossip, 0.2, ROUNDS))
    engine.advance(5)
    engine.advance(ROUNDS - 5)
    assert_allclose(x, engine.parameters(), atol=1e-13)


@pytest.mark.parametrize("spec", ["ring:9", "complete:6", "ring:9,bulk=0.5", "random-matching:7"])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_threads_and_pauses_change_no_bit(spec, batch_size):
    arguments = eg.logistic(twins.blobs(features=300, kind="pixels")), eg.topology(spec), batch_size
    alone, _ = trained(*arguments, "float32")
    for threads, stretches in [(2, [ROUNDS]), (3, [1, 6, 7]), (1, [1] * ROUNDS)]:
        assert_array_equal(trained(*arguments, "float32", threads, stretches)[0], alone)


def test_one_node_is_plain_sgd():
    problem = eg.logistic(twins.blobs())
    (x,), task = trained(problem, eg.topology("isolated:1"))
    (a, y), expected = twins.training_design(problem), np.zeros_like(x)
    for (batch,) in task.minibatches(0, ROUNDS):
        expected -= 0.2 * twins.gradient(problem, expected, a[batch], y[batch])
    assert_allclose(x, expected, atol=1e-13)


def test_a_ring_needs_the_same_scratch_memory_at_any_size():
    small, large = (compile_mixing(eg.topology(f"ring:{n}").mixing()) for n in (10, 1000))
    assert small.slot_count == large.slot_count <= 5


@pytest.mark.parametrize(
    "spec", ["complete:1000", "ring:1000,bulk=0.9", "ring:1000,bulk=0,steps=3"]
)
def test_a_dense_matrix_of_low_rank_takes_linear_work(spec):
    assert len(compile_mixing(eg.topology(spec).mixing()).weights) < 6000


def test_the_engines_agree_on_wide_models():
    generator = np.random.default_rng(0)
    problem = eg.logistic((generator.normal(size=(90, 3000)), np.arange(90) % 3))
    runs = eg.simulate(
        "ring:9",
        problem,
        algorithm=["dsgd", "momentum,beta=0"],
        step_size=1e-3,
        rounds=9,
        dtype="float64",
    ).runs
    assert [run.engine for run in runs] == ["fused", "stepwise"]
    assert_allclose(runs[0].curve.consensus_error, runs[1].curve.consensus_error, rtol=1e-9)
