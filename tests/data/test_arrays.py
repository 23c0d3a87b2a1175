import numpy as np
import pytest
from scipy import sparse

import eigengossip as eg

X = np.arange(300.0).reshape(100, 3)
Y = np.arange(100) % 4


def test_a_fifth_is_held_out_and_every_example_keeps_its_label():
    dataset = eg.load_data((X, Y))
    train, test = (part.stored[:, 0].astype(int) // 3 for part in (dataset.train, dataset.test))
    assert (len(train), len(test)) == (80, 20)
    assert sorted([*train, *test]) == list(range(100))
    np.testing.assert_array_equal(dataset.train.targets, Y[train])
    np.testing.assert_array_equal(dataset.test.targets, Y[test])
    assert np.ptp(test) > 50


def test_the_held_out_examples_depend_on_the_count_alone():
    first, second = eg.load_data((X, Y)), eg.load_data((X, X[::-1, 0] / 7))
    np.testing.assert_array_equal(first.test.stored, second.test.stored)


@pytest.mark.parametrize("kind", [np.ndarray.tolist, sparse.csr_array, np.float32, np.int32])
def test_a_given_split_is_kept_whatever_holds_the_features(kind):
    dataset = eg.load_data((kind(X[:90]), Y[:90], kind(X[90:]), Y[90:]))
    np.testing.assert_array_equal(dataset.train.features(), X[:90])
    np.testing.assert_array_equal(dataset.test.features(), X[90:])
    assert dataset.notes == ()


@pytest.mark.parametrize(
    ("targets", "classes", "numbers"),
    [
        ([10, 9, 10], ("9", "10"), [1, 0, 1]),
        ([1.0, -1.0, 1.0], ("-1", "1"), [1, 0, 1]),
        ([[2], [1], [2]], ("1", "2"), [1, 0, 1]),
        ([True, False, True], ("0", "1"), [1, 0, 1]),
        (["b", "a", "b"], ("a", "b"), [1, 0, 1]),
        (np.array([10, 9, 10], object), ("9", "10"), [1, 0, 1]),
        ([[0, 1], [1, 0], [0, 1]], ("0", "1"), [1, 0, 1]),
        ([0.5, 1, 2], None, [[0.5], [1], [2]]),
        (np.array([0.5, 1, 2], object), None, [[0.5], [1], [2]]),
        ([[1, 2], [3, 4], [5, 6]], None, [[1, 2], [3, 4], [5, 6]]),
    ],
)
def test_targets_are_classes_or_values_as_they_look(targets, classes, numbers):
    dataset = eg.load_data((X[:3], targets, X[:3], targets))
    assert (dataset.classes, dataset.train.targets.tolist()) == (classes, numbers)


def test_many_distinct_whole_numbers_are_values_unless_called_classes():
    assert eg.load_data((X, np.arange(100))).classes is None
    assert len(eg.load_data((X, np.arange(100)), targets="classes").classes) == 100
    assert eg.load_data((X, Y), targets="values").train.targets.shape == (80, 1)


def test_a_class_that_only_the_test_split_has_gets_its_own_number():
    dataset = eg.load_data((X[:2], [0, 2], X[:2], [1, 2]))
    assert (dataset.train.targets.tolist(), dataset.test.targets.tolist()) == ([0, 2], [1, 2])


@pytest.mark.parametrize(
    ("x", "largest"),
    [
        (np.full((100, 4, 4), 51, np.uint8), 0.2),
        (np.full((100, 64), 255), 1),
        (np.full((100, 8, 8), 255.0), 1),
        (np.full((100, 4, 4), 1, np.uint8), 1),
        (np.full((100, 3), 255), 255),
        (np.full((100, 64), 51), 51),
        (np.linspace(0, 255, 64) * np.ones((100, 1)), 255),
    ],
)
def test_pixels_are_scaled_and_other_features_are_not(x, largest):
    dataset = eg.load_data((x, Y))
    assert dataset.train.features(float).max() == largest
    assert ("divided by 255" in dataset.notes[0]) == (largest != x.max())


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ((np.where(X == 16, np.nan, X), Y), {}, "1 in all, the first at example 5, column 1"),
        ((X, Y, X + np.inf, Y), {}, "features hold NaN or infinity"),
        ((X, np.where(Y, 1, np.nan)), {}, "targets hold NaN"),
        ((X[:2], ["a", None]), {}, "targets hold NaN"),
        ((X, Y[:99]), {}, "100 examples but targets of shape"),
        ((X, Y, X[:, :2], Y), {}, "differ in shape"),
        (([[1, 2], [3]], [0, 1]), {}, "as many for each example"),
        (([["a"], ["b"]], [0, 1]), {}, "encode any text"),
        ((X * 1j, Y), {}, "real numbers"),
        ((X[:0], Y[:0]), {}, "no examples"),
        ((X[:1], [0.5]), {}, "at least two"),
        ((X, Y / 3), {"targets": "classes"}, "not class labels"),
        ((X[:2], ["a", "b"]), {"targets": "values"}, "targets are text"),
        ((X, Y), {"targets": "labels"}, "choose from classes, values"),
        ((X, Y), {"label": 0}, "picks a column of a table"),
        (X, {}, r"\(x, y\)"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(source, options, message):
    with pytest.raises(ValueError, match=message):
        eg.load_data(source, **options)
