import math
import tracemalloc
from itertools import count

import networkx as nx
import numpy as np
import pytest
import twins
from numpy.testing import assert_allclose, assert_array_equal

import eigengossip as eg
from eigengossip.simulation.sweeps.pool import default_threads


@pytest.fixture(scope="module")
def digits():
    return eg.load_data("digits")


@pytest.fixture(scope="module")
def sweep(digits):
    topologies = ["ring:16", "torus:4x4", "complete:16"]
    return eg.simulate(topologies, eg.logistic(digits), rounds=400, step_size=[0.1, 0.5], seeds=3)


def test_a_run_ends_where_equation_2_does():
    problem, gossip = (
        eg.logistic(twins.blobs(), l2=0.1, partition="shards:1"),
        eg.topology("line:5"),
    )
    settings = {"rounds": 30, "batch_size": 2, "step_size": 0.3, "dtype": "float64"}
    (run,) = eg.simulate(gossip, problem, seeds=[7], **settings).runs
    minibatches = problem.task(5, 7, 2, np.dtype(float)).minibatches(0, 30)
    x, (a, y) = twins.dsgd(problem, gossip, minibatches, 0.3), twins.training_design(problem)
    final = run.curve.final
    assert final.train_loss == pytest.approx(twins.loss(problem, x.mean(axis=0), a, y))
    assert final.node_loss == pytest.approx(np.mean([twins.loss(problem, row, a, y) for row in x]))
    assert final.consensus_error == pytest.approx(x.var(axis=0).sum())
    assert (run.engine, run.status, run.curve.rounds[-1]) == ("fused", "ok", 30)


def test_the_summary_is_the_mean_over_seeds_at_the_best_step_size(sweep):
    assert len(sweep.runs) == 18
    for row in sweep.summary():
        losses = {
            step: [
                run.curve.train_loss[-1]
                for run in sweep.runs
                if (run.topology, run.step_size) == (row.topology, step)
            ]
            for step in (0.1, 0.5)
        }
        assert row.step_size == min(losses, key=lambda step: np.mean(losses[step]))
        assert row.train_loss == pytest.approx(np.mean(losses[row.step_size]))
        assert row.train_loss_stderr == pytest.approx(
            np.std(losses[row.step_size], ddof=1) / 3**0.5
        )
        assert row.train_loss_stderr > 0
        assert row.test_accuracy > 0.9


def test_a_lower_noise_gain_leaves_less_disagreement(sweep):
    ring, torus, complete = sweep.summary()
    assert ring.noise_gain > torus.noise_gain > complete.noise_gain == 0
    assert ring.consensus_error > torus.consensus_error > complete.consensus_error == 0
    assert ring.node_loss > torus.node_loss > complete.node_loss == complete.train_loss


@pytest.mark.parametrize(
    ("grid", "edge"),
    [([1e-4, 1e-3], "largest"), ([1, 1.8], "smallest"), ([1e-4, 0.1, 1.8], None), ([0.1], None)],
)
def test_a_best_step_at_the_edge_of_the_grid_is_marked(grid, edge):
    (row,) = eg.simulate("ring:4", eg.quadratic(), rounds=200, step_size=grid, seeds=4).summary()
    assert row.grid_edge == edge


@pytest.mark.parametrize("problem", [eg.quadratic(), eg.ridge(twins.blobs())], ids=repr)
def test_divergence_is_a_status_and_never_wins(problem):
    sweep = eg.simulate("ring:4", problem, rounds=300, step_size=[0.05, 5, 1e30], seeds=2)
    assert [run.status for run in sweep.runs] == ["ok", "diverged", "diverged"] * 2
    (row,) = sweep.summary()
    assert (row.status, row.step_size, row.diverged_step_sizes) == ("ok", 0.05, (5, 1e30))

    (row,) = eg.simulate("ring:4", problem, rounds=300, step_size=[5, 50]).summary()
    assert (row.status, row.step_size) == ("diverged", 5)
    assert math.isnan(row.train_loss)


@pytest.mark.parametrize("topologies", [["ring:40"], ["ring:40", "random-matching:40"]])
def test_the_thread_count_changes_no_number(topologies):
    problem = eg.logistic(twins.blobs(features=700, kind="pixels"))
    settings = {"rounds": 40, "batch_size": 4, "step_size": 0.05}
    one, many = (eg.simulate(topologies, problem, threads=k, **settings) for k in (1, 4))
    for left, right in zip(one.runs, many.runs, strict=True):
        assert_array_equal(left.curve, right.curve)


def test_a_seed_reaches_the_noise_and_the_gossip_and_repeats():
    noiseless = eg.quadratic(1, noise=0, heterogeneity=1)
    for spec, problem in [("ring:8", eg.quadratic()), ("random-matching:8", noiseless)]:
        first, second = eg.simulate(spec, problem, rounds=20, step_size=0.1, seeds=2).runs
        (again,) = eg.simulate(spec, problem, rounds=20, step_size=0.1, seeds=[1]).runs
        assert first.curve.final.consensus_error != second.curve.final.consensus_error
        assert_array_equal(again.curve, second.curve)


def test_topologies_meet_the_same_noise():
    settings = {"rounds": 50, "step_size": 0.1, "dtype": "float64"}
    ring, star = eg.simulate(["ring:8", "star:8"], eg.quadratic(), **settings).runs
    assert_allclose(ring.curve.train_loss, star.curve.train_loss, rtol=1e-10)


def test_step_sizes_from_a_generator_reach_every_topology():
    sizes = (10.0**-k for k in (1, 2))
    sweep = eg.simulate(["ring:4", "star:4"], eg.quadratic(), rounds=2, step_size=sizes)
    assert [run.step_size for run in sweep.runs] == [0.01, 0.1] * 2


def test_a_disconnected_topology_trains(digits):
    (row,) = eg.simulate("isolated:4", eg.logistic(digits), rounds=500, step_size=0.1).summary()
    assert (row.status, row.noise_gain, row.gap_bound) == ("ok", math.inf, math.inf)
    assert row.train_loss < row.node_loss < math.log(10)
    assert math.isnan(row.train_loss_stderr)


def test_graphs_and_matrices_are_topologies_with_names_of_their_own():
    halves = [[0.5, 0.5], [0.5, 0.5]]
    settings = {"rounds": 2, "step_size": 0.1}
    sweep = eg.simulate([nx.path_graph(3), halves, np.eye(2)], eg.quadratic(), **settings)
    assert [row.topology for row in sweep.summary()] == ["graph", "matrix", "matrix (2)"]
    assert len(eg.simulate(halves, eg.quadratic(), **settings).runs) == 1


@pytest.mark.parametrize("model", [eg.logistic, eg.ridge])
def test_the_default_grid_trains(model, digits):
    sweep = eg.simulate("ring:8", model(digits), rounds=500)
    assert sweep.summary()[0].test_accuracy > 0.85
    assert any("No step size" in note for note in sweep.notes)


def test_memory_does_not_grow_with_rounds_or_copy_the_data_for_each_node(digits, monkeypatch):
    # The clock decides how many rounds are drawn at once.
    monkeypatch.setattr("eigengossip.simulation.loop.perf_counter", count(step=1e-6).__next__)
    problem = eg.logistic(digits)

    def peak(rounds):
        tracemalloc.start()
        eg.simulate("ring:400", problem, rounds=rounds, step_size=0.1, threads=1, evaluations=5)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(4000) < 1.2 * peak(1000) < 400 * digits.train.stored.nbytes / 2


def test_ctrl_c_keeps_the_finished_runs(tmp_path):
    def interrupt(done, total):
        if done > total // 50:
            raise KeyboardInterrupt

    settings = {"rounds": 200, "step_size": [0.01, 0.1], "seeds": 500, "threads": 2}
    with pytest.raises(eg.Interrupted) as stop:
        eg.simulate("ring:4", eg.quadratic(), out=tmp_path, progress=interrupt, **settings)
    kept = eg.load_sweep(tmp_path)
    assert 10 < len(kept.runs) == len(stop.value.sweep.runs) < 1000
    assert not kept.complete
    assert all(run.curve.rounds[-1] == 200 for run in kept.runs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rounds": 0}, "rounds must be a whole number"),
        ({"batch_size": 1.5}, "batch_size must be a whole number"),
        ({"step_size": -1}, "step_size must be a number above 0"),
        ({"step_size": [0.1, math.nan]}, "step_size must be a number above 0"),
        ({"step_size": []}, "number of runs"),
        ({"seeds": 0}, "seeds must be a whole number"),
        ({"dtype": "float16"}, "choose from float32, float64"),
        ({"algorithm": "sgd"}, "did you mean dsgd"),
        ({"problem": "digits"}, "must come from logistic"),
        ({"topologies": []}, "at least one"),
        ({"topologies": [[1, 0.5], [0, 0.5]]}, "push-sum"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        eg.simulate(**{"topologies": "ring:4", "problem": eg.quadratic()} | arguments)


def test_more_nodes_than_examples_is_refused(digits):
    with pytest.raises(ValueError, match="use fewer nodes"):
        eg.simulate(["ring:4", "ring:2000"], eg.logistic(digits, partition="iid"))


def test_a_run_too_large_for_memory_is_refused_before_it_starts(tmp_path):
    with pytest.raises(MemoryError, match="GB is free; use fewer nodes"):
        eg.simulate("ring:100000000", eg.quadratic(10**6), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_advice_covers_a_rising_loss_and_periodic_gossip():
    topologies = {"plain": "ring:4", "patient": "ring:4,local-steps=3"}
    rising, periodic = eg.simulate(topologies, eg.quadratic(), step_size=2.05, rounds=50).advice()
    assert rising.endswith("smaller learning rate (plain; patient).")
    assert periodic.endswith("the last round falls (patient).")


@pytest.mark.parametrize(
    ("given", "threads"), [("1", 1), ("4,2", 4), ("64", 8), ("0", 8), ("", 8), ("many", 8)]
)
def test_the_default_threads_keep_to_the_limit_of_openmp(given, threads, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    assert default_threads() == threads
