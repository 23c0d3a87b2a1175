import math

import numpy as np
import pytest
import twins
from hypothesis import given
from hypothesis import strategies as st

import eigengossip as eg
from eigengossip.problems.metrics import evaluation_rounds


def evaluated(problem, n, dtype="float64", spread=0.3):
    task, generator = problem.task(n, 0, 1, np.dtype(dtype)), np.random.default_rng(0)
    size = math.prod(problem.shape)
    x = (generator.normal(size=size) + spread * generator.normal(size=(n, size))).astype(dtype)
    return task.evaluate(x), x.astype(float)


@pytest.mark.parametrize("model", [eg.logistic, eg.ridge])
@pytest.mark.parametrize("kind", ["dense", "sparse", "pixels"])
@pytest.mark.parametrize("classes", [2, 10, 19])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_metrics_match_their_definitions(model, kind, classes, dtype, tolerance):
    problem = model(twins.blobs(classes=classes, kind=kind), l2=0.01)
    (metrics, x), (a, y) = evaluated(problem, 5, dtype), twins.training_design(problem)
    test_a, test_y = twins.design(problem.dataset.test, problem.dataset.classes)
    guesses = (test_a @ x.mean(axis=0).reshape(classes, -1).T).argmax(axis=1)
    expected = (
        twins.loss(problem, x.mean(axis=0), a, y),
        np.mean([twins.loss(problem, row, a, y) for row in x]),
        x.var(axis=0).sum(),
        np.mean(guesses == test_y.argmax(axis=1)),
    )
    assert metrics == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("model", [eg.logistic, eg.ridge])
def test_the_sampled_node_loss_is_close_to_the_full_one(model):
    problem = model("digits")
    (metrics, x), (a, y) = evaluated(problem, 100), twins.training_design(problem)
    excess = np.mean([twins.loss(problem, row, a, y) for row in x]) - metrics.train_loss
    assert metrics.node_loss - metrics.train_loss == pytest.approx(excess, rel=0.1)


def test_real_targets_have_a_loss_and_no_accuracy():
    generator = np.random.default_rng(0)
    problem = eg.ridge((generator.normal(size=(40, 3)), generator.normal(size=40)))
    (metrics, x), (a, y) = evaluated(problem, 3), twins.training_design(problem)
    assert metrics.train_loss == pytest.approx(twins.loss(problem, x.mean(axis=0), a, y))
    assert math.isnan(metrics.test_accuracy)


def test_training_starts_from_zero():
    task = eg.logistic("digits").task(3, 0, 1, np.dtype("float32"))
    assert task.evaluate(task.start())[:3] == pytest.approx((math.log(10), math.log(10), 0))


def test_a_quadratic_has_the_constants_that_it_was_given():
    problem = eg.quadratic(6, smoothness=3, strong_convexity=0.5, noise=2, heterogeneity=0.7)
    task = problem.task(20, 0, 4, np.dtype(float))
    at_minimiser = np.tile(problem.minimiser(), (20, 1))
    gradients = np.array([task.gradients(at_minimiser, t) for t in range(2000)])
    assert gradients.var(axis=0).sum(axis=1).mean() == pytest.approx(2**2 / 4, rel=0.02)
    assert (gradients.mean(axis=0) ** 2).sum(axis=1).mean() == pytest.approx(0.7**2, rel=0.02)
    slopes = task.gradients(at_minimiser + 1, 0) - gradients[0]
    assert (slopes.min(), slopes.max()) == pytest.approx((0.5, 3))
    assert task.evaluate(at_minimiser)[:3] == pytest.approx((0, 0, 0))


@given(st.integers(1, 10**9), st.integers(1, 200))
def test_evaluation_rounds_rise_from_zero_to_the_last_round(rounds, count):
    points = evaluation_rounds(rounds, count)
    assert (points[0], points[-1], len(points)) == (0, rounds, 1 + min(rounds, count))
    assert points == sorted(set(points))
