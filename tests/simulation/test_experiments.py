"""Metrics, splits and objectives of one's own, and grids over options."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import eigengossip as eg
from eigengossip.algorithms.step_schedules import step_schedule
from eigengossip.core import draws

RNG = np.random.default_rng(0)
FEATURES, VALUES = RNG.normal(size=(60, 3)), RNG.normal(size=60)
ROWS = np.column_stack([FEATURES, np.ones(60)])
SHARES = np.split(np.arange(60), [4, 12])
CENTRES = np.arange(8.0).reshape(4, 2)
BUILT_IN = ["gradient_norm", "distance_to_optimum"]


def bowls(scale=1.0):
    return eg.objective(
        lambda x: scale * np.square(x - CENTRES).sum(1) / 2,
        lambda x: scale * (x - CENTRES),
        [0, 0],
        optimum=CENTRES.mean(0),
    )


def test_metrics_and_parameters_resume_and_run_on_an_executor(tmp_path):
    options = {"rounds": 30, "step_size": 0.5, "seeds": 2, "keep_parameters": True}
    options["metrics"] = ["node_accuracy", {"norm": lambda x: float((x**2).sum())}]
    sweep = eg.simulate("ring:4", **options, out=tmp_path)
    run, test = sweep.runs[0], eg.load_data().test
    assert list(sweep.curves())[len(run.curve.rounds) - 1]["norm"] == (run.parameters**2).sum()
    outputs = run.parameters.reshape(4, 10, 65) @ np.vstack([test.features().T, np.ones(len(test))])
    assert run.curve.final.extra["node_accuracy"] == np.mean(outputs.argmax(1) == test.targets)
    with ThreadPoolExecutor(1) as pool:
        remote = eg.simulate("ring:4", **options, executor=pool)
    again = eg.simulate("ring:4", **options, out=tmp_path)
    assert "Reused 2 of the 2" in again.notes[-1]
    for other in remote, again, eg.load_sweep(tmp_path):
        assert_array_equal(other.runs[0].parameters, run.parameters)
        assert other.summary()[0].norm_stderr == sweep.summary()[0].norm_stderr > 0
    options["metrics"][1] = {"norm": lambda x: float((x**4).sum())}
    assert "Reused" not in eg.simulate("ring:4", **options, out=tmp_path).notes[-1]
    assert "seeds: [0, 1]" in (tmp_path / "provenance.txt").read_text()


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ({"mine": lambda x: 1 / 0}, "mine failed in round 0: ZeroDivisionError"),
        ({"mine": lambda x: None}, "mine returned None in round 0"),
        ({"mine": lambda x: x.sum(0)}, "mine returned an array of shape"),
        ({"seed": np.sum}, "have a column seed"),
        (lambda x: 1, "a name and a function"),
        ("distance-to-optimum", "no minimiser"),
        ("gradient_nrm", "did you mean gradient-norm"),
    ],
)
def test_a_bad_metric_is_named(metric, words):
    with pytest.raises(ValueError, match=words):
        eg.simulate("ring:3", metrics=metric, rounds=10**9, step_size=1)


@pytest.mark.parametrize("weigh", ["nodes", "examples"])
@pytest.mark.parametrize("how", ["dsgd", "tracking", "torch"])
def test_unequal_shares_lead_to_the_weighted_least_squares(weigh, how):
    split = eg.partition(SHARES, weigh=weigh, shuffle=True)
    problem = eg.ridge((FEATURES, VALUES), partition=split)
    if how == "torch":
        torch = pytest.importorskip("torch")
        model = torch.nn.Linear(3, 1)
        problem = pytest.importorskip("eigengossip.torch").problem(
            model, (FEATURES, VALUES), partition=split
        )
    sizes = np.repeat([4, 8, 48], [4, 8, 48])
    weights = 1 / (3 * sizes) if weigh == "nodes" else np.full(60, 1 / 60)
    best = np.linalg.solve(ROWS.T * weights @ ROWS, ROWS.T * weights @ VALUES)
    options = {"batch_size": 48, "dtype": "float64", "keep_parameters": True, "rounds": 150}
    options |= {"metrics": BUILT_IN[: 1 if how == "torch" else 2], "step_size": 0.3}
    algorithm = "tracking" if how == "tracking" else "dsgd"
    (run,) = eg.simulate("complete:3", problem, algorithm=algorithm, **options).runs
    assert_allclose(run.parameters, [best] * 3, atol=1e-6)  # Each batch is whole passes.
    assert run.curve.final.train_loss == pytest.approx(weights @ (ROWS @ best - VALUES) ** 2 / 2)
    assert np.isnan(run.curve.final.test_loss)
    assert max(run.curve.final.extra.values()) < 1e-6
    if how != "torch":
        first = [np.linalg.norm(ROWS.T * weights @ VALUES), np.linalg.norm(best)]
        assert_allclose([run.curve.extra[name][0] for name in BUILT_IN], first)


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        ([[0], []], "node 1 is empty"),
        ([[0], [True, False]], "flatnonzero"),
        ([[0], [60]], "the index 60, and there are 60"),
        ([[0], [1], [2]], "3 nodes, and the topology has 2"),
    ],
)
def test_a_bad_split_is_explained(shares, words):
    with pytest.raises(ValueError, match=words):
        eg.simulate("ring:2", eg.ridge((FEATURES, VALUES), partition=shares), rounds=1)


def test_an_objective_follows_the_recurrence_and_its_noise_the_seed():
    options = {"rounds": 5, "step_size": 0.3, "dtype": "float64", "keep_parameters": True}
    (run,), x = eg.simulate("line:4", bowls(), metrics=BUILT_IN, **options).runs, np.zeros((4, 2))
    for _ in range(5):
        x = eg.topology("line:4").matrix() @ (x - 0.3 * (x - CENTRES))
    assert_allclose(run.parameters, x)
    assert run.curve.final.node_loss == pytest.approx(np.square(x[:, None] - CENTRES).mean())
    assert_allclose([*run.curve.final.extra.values()], np.linalg.norm((x - CENTRES).mean(0)))
    noisy = eg.objective(lambda x: x[:, 0], lambda x, rng: rng.normal(size=x.shape), [0])
    a, b, c = (eg.simulate("ring:3", noisy, seeds=[k], **options).runs[0] for k in (0, 0, 1))
    assert a.parameters[0] == b.parameters[0] != c.parameters[0]
    with pytest.raises(ValueError, match=r"loss has the shape \(\).*one for each node"):
        eg.simulate("ring:3", eg.objective(np.sum, np.sign, [0]))


@dataclass(frozen=True)
class Damped(eg.Algorithm):
    share: float = 1

    def step(self, x, gradient, state, now):
        return now.mix(now.descend(x, self.share * gradient)), state


def test_each_point_of_a_grid_is_the_run_that_it_names():
    options = {"rounds": 12, "step_size": 0.1}
    grid = {"N": [4, 6], "alpha": [0.5, 5], "beta": [0.5], "outer-lr": [0.2], "share": [0.3]}
    algorithms = ["momentum", "diloco,every=3", Damped()]
    rows = eg.simulate("ring:9,drop=0.1", algorithm=algorithms, grid=grid, **options).summary()
    assert len(rows) == 12
    named = ["momentum,beta=0.5", "diloco,every=3,outer-lr=0.2", Damped(0.3)]
    problem = eg.logistic(partition="dirichlet:5")
    plain = eg.simulate("ring:6,drop=0.1", problem, algorithm=named, **options).summary()
    found = [(row.topology, row.algorithm, row.train_loss) for row in rows[3::4]]
    assert found == [(row.topology, row.algorithm, row.train_loss) for row in plain]
    assert rows[3].label == "momentum on ring,drop=0.1 with n=6, alpha=5, beta=0.5"
    with pytest.raises(ValueError, match="has the option outer-lr"):
        eg.simulate("ring:4", grid={"outer-lr": [1]})


def test_rows_are_tuned_by_the_cost_of_a_target(tmp_path):
    """On a complete graph, the distance shrinks by 1 - step_size * scale * share in each round."""
    links, size = eg.read_links(4, latency="5ms", bandwidth="1Gbit"), {"compute": "10ms"}
    sweep = eg.simulate(
        "complete:4",
        bowls,
        algorithm=Damped(),
        grid={"scale": [0.5, 2]},
        tune={"share": [0.2, 0.4, 0.8]},
        step_size=1,
        metrics="distance_to_optimum",
        target="distance_to_optimum < 0.01",
        tune_by="rounds-to-target",
        stop_at_target=True,
        rounds=20,
        evaluations=20,
        links=links,
        out=tmp_path,
        **size,
    )
    slow, quick = eg.load_sweep(tmp_path).summary()
    assert (slow.options["share"], quick.options["share"]) == (0.8, 0.4)
    assert (slow.rounds_to_target, quick.rounds_to_target) == (13, 4)
    assert quick.bytes_to_target == 4 * 3 * 8
    pace = eg.seconds_per_round("complete:4", links, parameters=2, **size)
    assert quick.seconds_to_target == pytest.approx(4 * pace)
    assert sweep.best_runs()[1][0].curve.rounds[-1] == 4
    assert sweep.advice() == [
        "The best share is the largest tried, so try a larger one "
        "(Damped on complete:4 with scale=0.5, share=0.8)."
    ]
    worst = sweep.retuned(tune_by="max:distance_to_optimum", target="train_loss<0").summary()[0]
    assert (worst.options["share"], worst.rounds_to_target) == (0.2, np.inf)


def test_differences_are_those_of_a_paired_t_test():
    options = {"rounds": 40, "step_size": 0.5, "seeds": 5, "grid": {"alpha": [0.1, 10]}}
    sweep = eg.simulate("ring:8", algorithm="dsgd,tracking", **options)
    finals = [[run.curve.final.node_loss for run in runs] for runs in sweep.best_runs()]
    for found, ours, theirs in zip(
        sweep.differences("dsgd", "node_loss"), finals[2:], finals[:2], strict=True
    ):
        assert_allclose(
            [found.low, found.high], stats.ttest_rel(ours, theirs).confidence_interval()
        )
    assert [it.versus for it in sweep.differences("alpha=10")] == [
        "ring:8 with alpha=10",
        "tracking on ring:8 with alpha=10",
    ]


@given(st.integers(1, 300), st.integers(0, 99))
def test_a_shuffle_is_a_permutation(size, seed):
    found = draws.shuffled(np.arange(size), size, seed, draws.Purpose.MINIBATCH, 3)
    assert sorted(found) == list(range(size))


def test_every_order_of_a_shuffle_is_as_likely():
    orders = draws.shuffled(np.arange(4), 4, 0, draws.Purpose.MINIBATCH, np.arange(9600)[:, None])
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("partition", ["shared,shuffle", "iid,shuffle"])
def test_an_epoch_meets_each_example_once(partition):
    problem = eg.ridge((FEATURES, VALUES), partition=partition)
    first, second = problem.task(4, 0, 3, np.dtype(float)).minibatches(0, 8).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(48))
    assert list(first) != list(second)


def test_epochs_and_milestones():
    schedule = step_schedule("step,milestones=3+5,factor=0.5,warmup=2")
    assert schedule.factors(np.arange(7), 7).tolist() == [0.5, 1, 1, 0.5, 0.5, 0.25, 0.25]
    options = {"batch_size": 3, "step_size": 0.1}
    data = FEATURES, VALUES
    counted = {"epochs": 2.5, "step_schedule": "step,milestones=1+2"}
    sweep = eg.simulate("ring:4", eg.ridge(data, partition="iid"), **counted, **options)
    counted = {"rounds": 10, "step_schedule": "step,milestones=4+8"}
    twin = eg.simulate("ring:4", eg.ridge(data, partition="iid,shuffle"), **counted, **options)
    assert sweep.runs[0].curve.final.train_loss == twin.runs[0].curve.final.train_loss
    assert list(sweep.curves())[-1]["epoch"] == 2.5


def test_a_partition_can_be_weighed_anew_and_otherwise_keeps_its_weighing():
    by_examples = eg.partition(eg.partition([[0], [1, 2, 3]]), weigh="examples")
    assert by_examples.weights(4) is None
    assert eg.partition(by_examples, shuffle=True).weights(4) is None
    assert eg.partition(by_examples, weigh="nodes").weights(4)[0] == 2
