import math
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import eigengossip as eg
from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.planning import sampling
from eigengossip.planning.search import Search
from eigengossip.planning.trials import Target, TrialRunner, grid_index, local_search, step_size
from eigengossip.timing.rounds import Machines

SIZE = {"parameters": 10**6, "compute": "20ms"}
PROBLEM = eg.logistic(l2=0.01)


def options(machines, algorithms, gaps, routed=False):
    return list(Search(machines, {}, gaps, algorithms=algorithms, routed=routed).options())


@pytest.fixture(scope="module")
def slow():
    return eg.read_links(8, latency="5ms", bandwidth="100Mbit")


@pytest.fixture(scope="module")
def simulated(slow):
    own = {"algorithm": "dsgd", "rounds": 20, "batch_size": 256, "local_steps": 1, "seeds": 4}
    return eg.plan(slow, PROBLEM, **own, **SIZE)


def test_the_baselines_are_there_and_none_is_ahead(simulated):
    released = {"all-reduce", "ring", "spanning tree", "Metropolis"}
    assert simulated.speedups.keys() == released | {"DDP", "DiLoCo"}
    assert (
        min(simulated.speedups[name] for name in released) > 1 <= min(simulated.speedups.values())
    )
    times = [each.seconds_to_target for each in simulated.candidates]
    assert times == sorted(times)
    assert simulated.best.seeds == 4


def test_a_candidate_has_the_numbers_of_its_gossip(simulated, slow):
    for each in [it for it in simulated.candidates if it.baseline != "DDP"]:
        pace = eg.seconds_per_round(each.gossip, slow, **SIZE, algorithm=each.algorithm)
        assert each.seconds_to_target == pytest.approx(pace * each.rounds_to_target)
        found = eg.analyze(each.gossip, algorithm=each.algorithm)
        assert each.algorithm_noise_gain == pytest.approx(found.algorithm_noise_gain, abs=1e-12)
        rare = eg.analyze(replace(each.gossip, local_steps=each.local_steps))
        assert each.noise_gain == pytest.approx(rare.noise_gain, abs=1e-12)


def test_the_simulator_reaches_the_target_with_the_settings_on_other_seeds(simulated):
    (row,) = eg.simulate(
        simulated.gossip, PROBLEM, **simulated.settings, seeds=range(50, 54)
    ).summary()
    assert row.node_loss == pytest.approx(simulated.target.value, rel=0.25)


def test_the_search_finds_what_trying_everything_finds(slow):
    problem = eg.logistic(partition="dirichlet:0.3")
    plan = eg.plan(slow, problem, rounds=60, local_steps=(1, 8), algorithm="dsgd", **SIZE)
    field = options(Machines(slow, 10**6, 0.02), [DSGD()], (1, 8), routed=False)
    runner = TrialRunner(problem, 16, 60, plan.target, threads=1)

    def seconds(option, index):
        most = 2 * plan.best.seconds_to_target / option.price
        runs = [runner.run(option, index, seed, most).reached for seed in range(1, 5)]
        return np.mean(runs) * option.price

    least = min(seconds(option, index) for option in field for index in range(1, 4))
    assert plan.best.seconds_to_target <= 1.1 * least


def test_where_links_cost_nothing_it_says_first_that_a_baseline_is_as_good():
    plan = eg.plan(eg.read_links(4, latency=0), rounds=50, compute="10s", seeds=3)
    assert min(plan.speedups.values()) < 1.2
    assert any(said in plan.reason.partition(". ")[0] for said in ("is as good", "is best here"))


def test_a_target_of_accuracy():
    plan = eg.plan(4, target_accuracy=0.9, rounds=50, local_steps=1, seeds=2, **SIZE)
    assert all(trial.values[-1] >= 0.9 > trial.values[0] for trial in plan.best.trials)
    assert "90% accuracy" in plan.reason


@pytest.mark.parametrize("model", [eg.logistic, eg.ridge])
@pytest.mark.parametrize("metric", ["node_loss", "test_accuracy"])
def test_a_quick_evaluation_of_equal_nodes_is_a_whole_one(model, metric):
    problem = model(l2=0.01)
    task = problem.task(2, 0, 1, np.dtype(float))
    x = task.start() + np.random.default_rng(0).normal(0, 0.1, task.start().shape[1])
    whole = task.evaluate(x)
    expected = whole.train_loss if metric == "node_loss" else whole.test_accuracy
    assert task.evaluate_quickly({"x": x}, metric) == pytest.approx(expected)


def test_a_trial_without_noise_ends_where_gradient_descent_does(slow):
    problem = eg.quadratic(noise=0)
    (run,) = eg.simulate("complete:8", problem, step_size=0.1, rounds=80).runs
    usual, *_ = options(Machines(slow, 1, 0), [DSGD()], [1], routed=False)
    runner = TrialRunner(problem, 1, 80, Target("node_loss", run.curve.final.node_loss))
    assert runner.run(usual, grid_index(0.1), 0, 1000).reached == pytest.approx(80, abs=1)
    assert runner.run(usual, grid_index(0.1), 0, 70).reached == math.inf
    assert runner.run(usual, grid_index(10), 0, 1000).reached == math.inf


def test_noise_and_heterogeneity_are_those_of_a_known_problem():
    problem = eg.quadratic(dimension=200, noise=4, heterogeneity=1.5)
    found = sampling.measure_spread(problem, 16, batch_size=4, seed=0)
    assert (found.noise, found.heterogeneity) == pytest.approx((2, 1.5), rel=0.05)


@pytest.mark.parametrize("start", range(-5, 6))
def test_the_local_search_finds_the_lowest_step_size_even_from_divergence(start):
    assert local_search(start, lambda index: (math.inf if index > 2 else abs(index - 1),)) == 1
    assert grid_index(step_size(start)) == start


def test_theory_solves_its_rate_and_says_that_it_is_theory(slow):
    constants = eg.Constants(noise=3)
    plan = eg.plan(slow, constants, target_loss=0.05, local_steps=1, **SIZE)
    ring = next(each for each in plan.candidates if each.name == "ring")
    gain = eg.analyze("ring:8").noise_gain

    def progress(size):
        return -size * (0.05 - size * 9 / 8 - size**2 * 9 * gain)

    best = minimize_scalar(progress, bounds=(0, 1), options={"xatol": 1e-10})
    assert ring.rounds_to_target == pytest.approx(-1 / best.fun, rel=2e-3)
    assert ring.step_size == pytest.approx(best.x, rel=0.05)
    assert (plan.basis, plan.best.seeds) == ("theory", 0)
    assert "theory" in plan.reason


def test_skew_makes_theory_mix_more(slow):
    similar, skewed = (
        eg.plan(slow, eg.Constants(noise=1, heterogeneity=zeta), algorithm="dsgd", **SIZE).best
        for zeta in (0, 3)
    )
    assert skewed.noise_gain < similar.noise_gain


@pytest.mark.parametrize("routed", [False, True])
def test_gossip_keeps_to_the_links_unless_it_is_routed(routed):
    tree = nx.balanced_tree(2, 2)
    field = options(Machines(eg.read_links(tree), 10**6, 0.01), [DSGD()], [1], routed)[2:]
    used = {tuple(pair) for option in field for pair in option.gossip.network.links.tolist()}
    assert (used <= set(tree.edges)) != routed
    assert len({option.name for option in field}) == len(field)


def test_a_network_in_pytorch_is_planned():
    egt = pytest.importorskip("eigengossip.torch")
    plan = eg.plan(2, egt.mlp("digits"), algorithm="dsgd", rounds=5, local_steps=2, seeds=1)
    assert plan.parameters == egt.mlp("digits").settings()["parameters"]
    assert plan.best.trials[0].values[-1] <= plan.target.value < math.log(10)


def test_a_model_of_ones_own_is_not_mistaken_for_a_built_in_one(tmp_path):
    egt = pytest.importorskip("eigengossip.torch")
    from torch import nn

    def mlp():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    plan = eg.plan(
        2, egt.problem(mlp, "digits"), algorithm="dsgd", rounds=5, local_steps=2, seeds=1
    )
    with pytest.raises(ValueError, match="--model"):
        eg.load_experiment(topologies=plan.gossip)
    with pytest.raises(ValueError, match="problem of its own"):
        egt.train(plan.gossip)


def test_an_algorithm_of_ones_own_runs_from_the_settings(slow):
    class Mine(DSGD):
        label = "mine"

    problem = eg.quadratic(noise=0)
    plan = eg.plan(slow, problem, algorithm=Mine(), rounds=20, local_steps=4, seeds=1, **SIZE)
    plan = replace(plan, candidates=[it for it in plan.candidates if it.algorithm == "mine"])
    (row,) = eg.simulate(plan.gossip, problem, **plan.settings).summary()
    assert row.algorithm == "mine"
    *_, (_, line) = replace(plan, stand_in=False, workload={"model": "mlp", "data": ""}).commands()
    assert f"--algorithm '{__name__}:" in line
    assert row.node_loss <= 1.1 * plan.target.value


def test_plans_bring_their_problem_and_no_costs():
    problem = eg.quadratic(dimension=7, noise=3)
    gossip = eg.plan(3, problem, rounds=20, local_steps=1, seeds=1, **SIZE).gossip
    assert not gossip.network.costs
    for sources in ([gossip], [gossip, replace(gossip, name="copy")]):
        assert eg.load_experiment(topologies=sources)["problem"] == problem


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target_loss": 1, "target_accuracy": 0.5}, "one target"),
        ({"target_accuracy": 90}, "target_accuracy"),
        ({"target_loss": 1e-9, "max_rounds": 50}, "Even all-reduce"),
        ({"target_loss": 5}, "before any training"),
        ({"problem": eg.quadratic(), "target_accuracy": 0.5}, "accuracy"),
        ({"problem": eg.Constants(noise=1), "target_loss": 1e-30}, "easier target"),
        ({"problem": "mnist"}, "problem"),
        ({"algorithm": "all-reduce"}, "always tries"),
        ({"local_steps": 0}, "local_steps"),
        ({"minimize": "dollars"}, "--egress"),
        ({"simulate": False}, "--parameters"),
        ({"optimizer": "adam", "algorithm": "tracking"}, "its own optimiser"),
        ({"optimizer": "lion"}, "lion"),
        ({"optimizer": "sgd,adam", "problem": eg.Constants(noise=1)}, "Theory cannot"),
        ({"compute": "soon"}, "compute"),
        ({"compute": 0.025}, "needs a unit"),
        ({"problem": eg.Constants(noise=1), "batch_size": 64}, "whole minibatch"),
    ],
)
def test_bad_plans_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        eg.plan(3, **arguments)


def test_compression_does_not_cure_heterogeneity(slow):
    """The drift gain bounds how far the steady pulls of non-IID data part the nodes."""
    methods = [eg.algorithm(it) for it in ("dsgd", "choco,top-k=0.1", "tracking")]
    field = [it for it in options(Machines(slow, 10**6, 0), methods, [1]) if it.topology == "ring"]
    plain, choco, tracking = (it.drift_gain for it in field)
    assert tracking == 0 < 5 * plain < choco
    problem = eg.quadratic(dimension=100, noise=0, heterogeneity=1)
    rows = eg.simulate("ring:8", problem, algorithm=methods[:2], step_size=0.002, rounds=600)
    apart = [row.consensus_error**0.5 / 0.002 for row in rows.summary()]
    assert 0.3 * plain < apart[0] < plain < apart[1] < choco


def test_the_baselines_get_the_optimiser_that_was_chosen():
    plan = eg.plan(3, optimizer="sgd,adam", rounds=30, local_steps=(1, 4), seeds=1, **SIZE)
    assert len({each.definition.optimizer for each in plan.candidates}) == 1
    named = eg.plan(3, algorithm="diloco,every=4", rounds=30, local_steps=4, seeds=1, **SIZE)
    assert all("optimizer=adamw" in each.algorithm for each in named.baselines.values())


@pytest.mark.parametrize("calls", [3, 9])
def test_ctrl_c_keeps_the_best_so_far(slow, calls):
    heard = []

    def progress(name):
        heard.append(name)
        if len(heard) == calls:
            raise KeyboardInterrupt

    plan = eg.plan(slow, rounds=20, progress=progress, **SIZE)
    assert (plan.status, len(heard)) == ("interrupted", calls)
    assert plan.best.seconds_to_target == min(it.seconds_to_target for it in plan.candidates)
    assert plan.reason.startswith("The search was interrupted")


def test_a_stand_in_keeps_its_learning_rate_to_itself(simulated):
    assert "stand-in, logistic on digits" in simulated.reason
    assert eg.load_experiment(topologies=simulated.gossip)["step_size"] == simulated.best.step_size
    other = eg.load_experiment(topologies=simulated.gossip, model="ridge")
    assert not other.keys() & {"step_size", "rounds"}
    assert other["algorithm"] == [simulated.best.algorithm]
    assert replace(simulated, parameters=10**9).gossip.training == {
        "algorithm": simulated.best.algorithm
    }


@pytest.mark.parametrize("neural", [False, True])
def test_a_plan_takes_a_partition_of_indices_and_judges_by_its_loss(neural):
    """The nodes hold four of the ten digits, so the loss on all would be far higher."""
    labels = eg.load_data().train.targets
    options = {"partition": [np.flatnonzero(labels == digit) for digit in range(4)]}
    problem = (
        pytest.importorskip("eigengossip.torch").mlp(**options)
        if neural
        else eg.logistic(**options)
    )
    own = {"algorithm": "dsgd", "rounds": 100, "batch_size": 8, "local_steps": 1, "seeds": 1}
    plan = eg.plan(eg.read_links(4), problem, **own, **SIZE)
    assert 0 < plan.target.value < 0.7 * math.log(4)
    assert math.isfinite(plan.best.rounds_to_target)
