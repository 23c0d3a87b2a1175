import numpy as np
import pytest
import twins

import eigengossip as eg
from eigengossip.theory.forecasting import additive
from eigengossip.theory.forecasting.multiplicative import max_step_size
from eigengossip.theory.gains import exact
from eigengossip.theory.response import Response


def values(it):
    return it.train_loss, it.node_loss - it.train_loss, it.consensus_error


def simulated(spec, problem, seeds, **settings):
    runs = eg.simulate(spec, problem, seeds=seeds, evaluations=1, **settings).runs
    seen = np.array([values(run.curve.final) for run in runs])
    return seen.mean(axis=0), seen.std(axis=0, ddof=1) / seeds**0.5


def test_probing_dsgd_gives_its_closed_form():
    problem, gossip, stops = (
        eg.quadratic(3, heterogeneity=2),
        eg.topology("tree:7"),
        [0, 1, 37, np.inf],
    )
    probed = Response.of(eg.algorithm("dsgd"), gossip, 0.3)
    found = additive.moments(problem, 7, exact.round_spectrum(gossip), probed, 2, stops)
    expected = additive.moments(problem, 7, exact.round_spectrum(gossip), 0.3, 2, stops)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("spec", "algorithm"),
    [
        ("line:5", "tracking"),
        ("line:5", "momentum,beta=0.5"),
        ("line:5,local-steps=4", "dsgd"),
        ("ring:5", "dsgd,every=4,outer=auto,delay=2"),
        ("ring:5", "local-sgd,every=4"),
    ],
)
def test_a_quadratic_matches_simulation_between_two_exchanges(spec, algorithm):
    problem = eg.quadratic(100, heterogeneity=0.5)
    settings = {"algorithm": algorithm, "step_size": 0.1, "rounds": 23}
    found, (mean, error) = (
        eg.forecast(spec, problem, **settings),
        simulated(spec, problem, 20, **settings),
    )
    assert found.exact
    assert (np.abs(values(found) - mean) < 4 * error).all()


def test_the_largest_step_size_of_momentum_is_that_of_the_heavy_ball():
    found = eg.forecast("complete:4", eg.quadratic(smoothness=2), step_size=2, algorithm="momentum")
    assert (found.status, found.max_step_size) == ("unstable", pytest.approx(1.9))


def test_the_largest_step_size_by_probing_is_that_of_the_gaussian_formula():
    h, gossip = 1 / np.arange(1, 21), eg.topology("ring:32")
    response, coupling = Response.of(eg.algorithm("dsgd"), gossip), np.diag(h**2) + np.outer(h, h)
    assert max_step_size(response, exact.round_spectrum(gossip), h, coupling) == pytest.approx(
        1.06, 0.03
    )


BLOBS = twins.blobs(600)
UNEQUAL = eg.partition(np.split(np.arange(400), [40, 120, 250]), weigh="examples")


@pytest.mark.parametrize(
    ("spec", "problem", "settings"),
    [
        ("ring:16", eg.logistic(l2=0.01), {"step_size": 0.5}),
        ("hypercube:16", eg.logistic(partition="dirichlet:1"), {"step_size": 0.1, "batch_size": 4}),
        ("hypercube:16", eg.logistic(partition="sorted"), {"step_size": 0.05, "batch_size": 4}),
        ("ring:8", eg.ridge(partition="iid"), {"step_size": 0.002, "algorithm": "momentum"}),
        ("line:4", eg.logistic(BLOBS, partition=UNEQUAL), {"step_size": 0.02, "batch_size": 8}),
    ],
    ids=repr,
)
def test_linearising_comes_within_a_tenth_of_simulation(spec, problem, settings):
    found = eg.forecast(spec, problem, rounds=150, **settings)
    mean, error = simulated(spec, problem, 40, rounds=150, **settings)
    assert found.in_range
    assert (np.abs(values(found) - mean) < 0.1 * mean + 2 * error).all()


def test_the_steady_state_is_where_a_long_run_ends():
    problem = eg.logistic(l2=0.1, partition="iid")
    found = eg.forecast("ring:8", problem, step_size=0.1)
    mean, error = simulated("ring:8", problem, 30, rounds=500, step_size=0.1)
    assert (np.abs(values(found) - mean) < 0.1 * mean + 2 * error).all()


def test_a_forecast_says_where_non_iid_data_take_it_out_of_its_range():
    problem, settings = eg.logistic(partition="sorted"), {"step_size": 0.3, "rounds": 100}
    far, near = (eg.forecast(spec, problem, **settings) for spec in ("ring:16", "complete:16"))
    assert (far.in_range, near.in_range, near.consensus_error) == (False, True, pytest.approx(0))
    assert "Non-IID data" in far.notes[0]


@pytest.mark.parametrize(
    "algorithm", ["diloco", "choco", "dsgd,every=4,fragments=2", "dsgd,compress=int4"]
)
def test_an_algorithm_that_is_not_linear_is_refused(algorithm):
    with pytest.raises(ValueError, match="one linear step"):
        eg.forecast("ring:4", eg.quadratic(), step_size=0.1, algorithm=algorithm)


def test_each_algorithm_of_a_sweep_has_its_own_forecast():
    problem = eg.quadratic()
    sweep = eg.simulate("ring:4", problem, algorithm="dsgd,tracking", rounds=20, step_size=0.1)
    found = eg.forecast_sweep(sweep, "ring:4", problem)
    drawn = eg.plot_curves(sweep, forecasts=found).axes[2].lines
    assert [it.algorithm for it in found] == ["dsgd", "tracking"]
    assert {it.consensus_error for it in found} <= {line.get_ydata()[-1] for line in drawn}


def test_a_network_comes_within_a_fifth_of_simulation():
    mlp = pytest.importorskip("eigengossip.torch", exc_type=ImportError).mlp
    settings = {"step_size": 0.05, "rounds": 40, "batch_size": 4}
    found = eg.forecast("ring:8", mlp("digits"), **settings)
    mean, error = simulated("ring:8", mlp("digits"), 8, **settings)
    assert found.in_range
    assert (np.abs(values(found) - mean) < 0.2 * mean + 2 * error).all()
    with pytest.raises(ValueError, match="too low on non-IID data"):
        eg.forecast("ring:8", mlp("digits", partition="sorted"), **settings)
