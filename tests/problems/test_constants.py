import math
from dataclasses import replace

import numpy as np
import pytest
import twins
from sklearn.linear_model import LogisticRegression

import eigengossip as eg


def minimiser(problem, a, y):
    if problem.model == "ridge":
        moment = a.T @ a / len(a) + problem.l2 * np.eye(a.shape[1])
        return np.linalg.lstsq(moment, a.T @ y / len(a))[0].T.ravel()
    strength = 1 / (problem.l2 * len(a)) if problem.l2 else math.inf
    solver = LogisticRegression(C=strength, fit_intercept=False, tol=1e-10, max_iter=10_000)
    return solver.fit(a, y.argmax(axis=1)).coef_.ravel()


def overlapping(features):
    generator = np.random.default_rng(1)
    labels = np.arange(300) % 3
    return eg.load_data((generator.normal(size=(300, features)) + labels[:, None] / 3, labels))


@pytest.mark.parametrize("model", [eg.ridge, eg.logistic])
@pytest.mark.parametrize("partition", ["shared", "shards:1"])
@pytest.mark.parametrize(("features", "l2"), [(4, 0.0), (4, 0.1), (70, 0.1)])
def test_measured_constants_match_their_definitions(model, partition, features, l2):
    problem = model(overlapping(features), l2=l2, partition=partition)
    found, (a, y) = (
        eg.measure_constants(problem, 4, batch_size=2, seed=1),
        twins.training_design(problem),
    )
    shares = problem.task(4, 1, 2, np.dtype(float)).shares
    held, best = [shares.of(node) for node in range(4)], minimiser(problem, a, y)

    def spread(x):
        each = np.array([twins.gradient(problem, x, a[[i]], y[[i]]) for i in range(len(a))])
        noise = max(each[examples].var(axis=0).sum() for examples in held) / 2
        return np.sqrt([noise, np.var([each[examples].mean(0) for examples in held], axis=0).sum()])

    bend = 1 if model is eg.ridge else 0.5
    spectra = np.array([np.linalg.eigvalsh(a[rows].T @ a[rows] / len(rows)) for rows in held])
    expected = {
        "smoothness": bend * (a**2).sum(axis=1).max() + l2,
        "node_smoothness": bend * spectra.max() + l2,
        "strong_convexity": (spectra.min() if model is eg.ridge else 0) + l2,
        "squared_distance": best @ best,
        "initial_excess": twins.loss(problem, 0 * best, a, y) - twins.loss(problem, best, a, y),
    }
    expected["noise"], expected["heterogeneity"] = spread(best)
    peaks = np.maximum(spread(best), spread(0 * best))
    expected["peak_noise"], expected["peak_heterogeneity"] = peaks
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, 1e-3, 1e-9)
    assert found.basis["peak_noise"] == "local estimate"


def test_collinear_features_take_the_nearest_minimiser():
    problem = eg.ridge("digits")
    a, y = twins.training_design(problem)
    found = eg.measure_constants(problem, 2)
    assert found.squared_distance == pytest.approx((np.linalg.lstsq(a, y)[0] ** 2).sum(), rel=1e-6)
    assert found.strong_convexity == 0


def one_class_apart():
    generator = np.random.default_rng(0)
    labels = np.arange(150) % 3
    return generator.normal(size=(150, 2)) + 12 * (labels == 2)[:, None] - 3, labels


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (twins.blobs(), "separates the classes"),
        ("digits", "never occurs in class"),
        (one_class_apart(), "keep growing"),
    ],
    ids=["separable", "rare feature", "one class apart"],
)
def test_a_missing_minimiser_is_reported(data, reason):
    found = eg.measure_constants(eg.logistic(data), 4)
    assert found.squared_distance == math.inf
    assert reason in found.notes[-1]
    assert (found.basis["noise"], found.basis["initial_excess"]) == (
        "local estimate",
        "upper bound",
    )
    assert {bound.case for bound in eg.bounds("ring:4", found).guarantees} == {
        "non-convex",
        "consensus",
    }


def test_skewed_data_has_more_heterogeneity():
    digits = eg.load_data("digits")
    shared, iid, skewed = (
        eg.measure_constants(eg.ridge(digits, l2=0.1, partition=partition), 10).heterogeneity
        for partition in ("shared", "iid", "dirichlet:0.1")
    )
    assert 0 == shared < iid < skewed / 2


def test_sampled_gradients_have_the_measured_noise():
    problem = eg.logistic("digits")
    samples = np.array(list(eg.sample_gradients(problem, 50, batch_size=3, count=100)))
    noise = eg.measure_constants(problem, 50, batch_size=3).noise
    assert samples.var(axis=(0, 1)).sum() == pytest.approx(noise**2, rel=0.02)


@pytest.mark.parametrize(
    "constants", [{"smoothness": 0}, {"noise": -1}, {"strong_convexity": 2}, {"peak_noise": "1"}]
)
def test_impossible_constants_are_refused(constants):
    with pytest.raises(ValueError, match=next(iter(constants))):
        eg.Constants(**constants)


def test_features_of_wildly_different_scales_are_refused():
    generator = np.random.default_rng(0)
    x = np.column_stack([generator.uniform(1e6, 3e6, 200), generator.normal(size=200)])
    with pytest.raises(ValueError, match="standardise"):
        eg.measure_constants(eg.ridge((x, 5 * x[:, 1])), 4)


def test_implied_constants_follow_a_replaced_one():
    assert replace(eg.Constants(), heterogeneity=5).completed().peak_heterogeneity == 5
    with pytest.raises(ValueError, match="peak_heterogeneity is below"):
        replace(eg.Constants().completed(), heterogeneity=5)
