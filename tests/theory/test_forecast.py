import math

import numpy as np
import pytest
import twins
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.theory.forecasting.multiplicative import Dynamics, PrincipalAxes, principal_axes
from eigengossip.theory.gains import exact

METRICS = ("train_loss", "node_loss", "consensus_error")


def values(record):
    return [getattr(record, name) for name in METRICS]


def test_a_quadratic_matches_the_worked_example():
    problem = eg.quadratic(2, strong_convexity=0.5, noise=2**0.5, squared_distance=2)
    found = eg.forecast("ring:8", problem, step_size=0.2, rounds=10)
    assert values(found) == pytest.approx([0.0488022525784, 0.0592312520536, 0.0286703629691])
    assert (found.exact, found.max_step_size, found.notes) == (True, 2, ())


@given(
    st.sampled_from(
        ["star:5", "tree:6", "isolated:3", "ring:4,weights=max-degree", "line:5,steps=2"]
    ),
    st.floats(0.01, 1.9),
    st.sampled_from([0.0, 0.3]),
    st.sampled_from([0.0, 2.0]),
)
def test_a_quadratic_matches_the_full_covariance_recurrence(spec, step_size, mu, zeta):
    gossip, problem = eg.topology(spec), eg.quadratic(2, strong_convexity=mu, heterogeneity=zeta)
    n, matrix = gossip.n, gossip.matrix().toarray()
    # The metrics are quadratic in the pulls, so a basis of them averages as the sphere does.
    basis = np.linalg.svd(np.ones((1, n)))[2][1:] * zeta * n**0.5
    pulls = [sign * np.outer(v, axis) for v in basis for axis in np.eye(2) for sign in (1, -1)]
    runs = [twins.quadratic_moments(problem, c, lambda t: [matrix], step_size, 20) for c in pulls]
    curve = eg.forecast(gossip, problem, step_size=step_size, rounds=20).curve
    assert_allclose(values(curve), np.mean(runs, axis=0).T[[0, 2, 3]], rtol=1e-8, atol=1e-12)


def test_a_quadratic_matches_simulation_and_settles_in_its_steady_state():
    problem = eg.quadratic(20, strong_convexity=0.5, heterogeneity=0.3)
    settings = {"step_size": 0.3, "rounds": 100, "batch_size": 2}
    found = eg.forecast("tree:12", problem, **settings)
    (row,) = eg.simulate("tree:12", problem, seeds=100, evaluations=1, **settings).summary()
    for name in METRICS:
        assert abs(getattr(row, name) - getattr(found, name)) < 3.5 * getattr(row, f"{name}_stderr")
    assert values(found) == pytest.approx(values(found.steady_state))


@pytest.mark.parametrize("spec", ["one-peer-exp:4", "exponential:4"])
def test_other_gossip_gets_the_train_loss_of_a_quadratic_and_no_more(spec):
    gossip, problem = eg.topology(spec), eg.quadratic(2, heterogeneity=1)
    found = eg.forecast(gossip, problem, step_size=0.3, rounds=12)
    rounds = lambda t: [gossip.matrix(t).toarray()]  # noqa: E731
    moments = twins.quadratic_moments(problem, problem.pulls(4, 0), rounds, 0.3, 12)
    assert found.train_loss == pytest.approx(moments[-1, 0])
    assert math.isnan(found.consensus_error)
    assert "beyond the paper" in found.notes[0]


def gaussian(spec, h):
    """Gaussian features with unit label noise, for which the fourth moments are known."""
    axes = PrincipalAxes(h, np.ones(len(h)), h, np.diag(h**2) + np.outer(h, h), 0.0)
    gossip = eg.topology(spec)
    return Dynamics(axes, gossip.n, exact.round_spectrum(gossip), 1)


def test_gaussian_least_squares_matches_the_worked_example():
    steady = gaussian("ring:8", np.array([1, 0.5])).steady(0.2)
    assert values(steady) == pytest.approx([0.0108774545201, 0.0199037556226, 0.022162984832])


@pytest.mark.parametrize(
    ("spec", "limit"),
    [("isolated:32", 0.43), ("ring:32", 1.06), ("hypercube:32", 1.49), ("complete:32", 1.88)],
)
def test_the_largest_step_size_depends_on_the_topology(spec, limit):
    assert gaussian(spec, 1 / np.arange(1, 21)).max_step_size() == pytest.approx(limit, abs=0.005)


@pytest.mark.parametrize("features", [5, 130])
def test_strides_merged_modes_and_iterative_solves_match_the_plain_recurrence(features):
    problem = eg.ridge(twins.blobs(400, features), l2=0.001)
    axes, squares = principal_axes(problem), eg.eigenvalues("line:300")[:, None] ** 2
    limit = eg.forecast("line:300", problem, step_size=1e-3, batch_size=2).max_step_size
    responses = limit**2 * squares / (1 - squares * (1 - limit * axes.curvatures) ** 2) / 300
    assert max(np.linalg.eigvals(axes.coupling * responses.sum(0) / 2).real) == pytest.approx(
        1, 1e-3
    )

    eta, u = limit / 2, np.outer(np.arange(300) == 0, axes.start)
    for _ in range(3000):
        noise = (axes.noise + axes.coupling @ u.sum(axis=0)) / 2
        u = squares * ((1 - eta * axes.curvatures) ** 2 * u + eta**2 * noise / 300)
    losses = axes.least_loss + np.array([u[0], u.sum(axis=0)]) @ axes.curvatures / 2
    found = eg.forecast("line:300", problem, step_size=eta, rounds=3000, batch_size=2)
    assert values(found) == pytest.approx([*losses, u[1:].sum()], rel=1e-3)
    late = eg.forecast("line:300", problem, step_size=eta, rounds=10**9, batch_size=2)
    assert values(late) == pytest.approx(values(late.steady_state))


def assert_within_a_tenth_of_simulation(problem, spec, share, rounds, seeds):
    step = share * eg.forecast(spec, problem, step_size=1e-6).max_step_size
    found = eg.forecast(spec, problem, step_size=step, rounds=rounds).curve
    sweep = eg.simulate(spec, problem, rounds=rounds, step_size=step, seeds=seeds, evaluations=50)
    simulated = np.mean([values(run.curve) for run in sweep.runs], axis=0)
    assert_allclose(
        np.mean(values(found), axis=1, where=found.rounds > 50),
        simulated.mean(axis=1, where=found.rounds > 50),
        rtol=0.1,
    )


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_ridge_on_the_digits(share):
    assert_within_a_tenth_of_simulation(eg.ridge("digits", l2=0.01), "ring:32", share, 3000, 4)


def test_ridge_on_mnist_at_half_the_largest_step(data):
    assert_within_a_tenth_of_simulation(eg.ridge(data / "mnist"), "ring:32", 0.5, 3000, 2)


def test_training_survives_below_the_largest_step_size_and_not_above():
    problem = eg.ridge("digits", l2=0.01)
    limit = eg.forecast("ring:16", problem, step_size=0.01).max_step_size
    grid = [0.9 * limit, 1.15 * limit]
    runs = eg.simulate("ring:16", problem, rounds=3000, step_size=grid).runs
    assert [run.status for run in runs] == ["ok", "diverged"]
    below, above = (eg.forecast("ring:16", problem, step_size=step, rounds=9) for step in grid)
    assert (below.status, above.status, above.train_loss) == ("ok", "unstable", math.inf)


@pytest.mark.parametrize(
    ("spec", "step_size", "warning"),
    [
        ("torus:4x4", 0.01, None),
        (np.full((3, 3), 1 / 3), 0.01, None),
        ("line:16", 0.01, "mix equally well"),
        ("tree:16", 0.01, "mix equally well"),
        ("ring:16", 0.15, "Above half"),
    ],
)
def test_an_optimistic_forecast_says_so(spec, step_size, warning):
    notes = eg.forecast(spec, eg.ridge("digits"), step_size=step_size).notes
    assert [warning in note for note in notes] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("spec", "problem", "reason"),
    [
        ("ring:4", eg.logistic(twins.blobs()), "never settle"),
        ("random-matching:4", eg.ridge(twins.blobs()), "one symmetric matrix"),
        (
            eg.topology([[-0.5, 1.5], [1.5, -0.5]], signed=True),
            eg.quadratic(),
            "pushes nodes apart",
        ),
        ("ring:100000000", eg.quadratic(), "nodes times dimension"),
    ],
)
def test_what_the_model_does_not_cover_is_refused(spec, problem, reason):
    with pytest.raises(ValueError, match=reason):
        eg.forecast(spec, problem, step_size=0.01)


def test_a_topology_that_a_function_gives_has_no_forecast():
    apart = np.array([[1.2, -0.2], [-0.2, 1.2]])
    gossip = eg.topology(lambda _: apart, signed=True, read_as="weights")
    with pytest.raises(ValueError, match="not known to repeat"):
        eg.forecast(gossip, eg.quadratic(), step_size=0.05, rounds=1000)


def test_without_noise_the_loss_falls_below_the_rounding_error():
    problem = eg.quadratic(noise=0)
    h, best = problem.curvatures(), problem.minimiser()
    found = eg.forecast("ring:8", problem, step_size=0.05, rounds=20_000)
    assert_allclose(found.train_loss, (1 - 0.05 * h) ** 40_000 * best**2 @ h / 2, 1e-9)
    assert found.steady_state.train_loss == 0
