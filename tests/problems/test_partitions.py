import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eigengossip.problems.partitions import Partition

LABELS = np.arange(2000) % 10
SPLITS = [
    "iid",
    "sorted",
    "shards:1",
    "shards:3",
    *(f"dirichlet:{a}" for a in (1e-300, 1e-3, 0.5, 1e308)),
]


def held(text, targets, n, seed=0):
    shares = Partition.parse(text).split(targets, n, seed)
    return [shares.of(node) for node in range(n)]


def class_shares(text, n):
    return np.array(
        [np.bincount(LABELS[own], minlength=10) / len(own) for own in held(text, LABELS, n)]
    )


@pytest.mark.parametrize("text", SPLITS)
@given(
    labels=st.lists(st.sampled_from([0, 0, 0, 1, 2, 7]), min_size=3, max_size=120),
    real=st.booleans(),
    seed=st.integers(0, 2**62),
    data=st.data(),
)
def test_every_example_goes_to_one_node_and_nodes_get_equal_numbers(text, labels, real, seed, data):
    each = 3 if text == "shards:3" else 1
    n = data.draw(st.integers(1, len(labels) // each))
    parts = held(text, np.array(labels)[:, None] / 3 if real else np.array(labels), n, seed)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    sizes = list(map(len, parts))
    assert min(sizes) >= max(1, max(sizes) - each)


def test_shared_nodes_all_hold_everything_however_many_they_are():
    assert [own.tolist() for own in held("shared", LABELS[:3], 5)] == [[0, 1, 2]] * 5


@pytest.mark.parametrize("text", SPLITS)
def test_the_seed_decides_the_split(text):
    first, again, other = (np.concatenate(held(text, LABELS, 20, seed)) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.mean(first != other) > 0.9


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_a_node_sees_no_more_classes_than_it_has_shards(shards):
    assert np.count_nonzero(class_shares(f"shards:{shards}", 20), axis=1).max() == shards


def test_sorted_data_follow_the_order_of_the_nodes():
    np.testing.assert_array_equal(class_shares("sorted", 20), np.repeat(np.eye(10), 2, axis=0))


def test_iid_mixes_data_that_came_sorted():
    labels = np.sort(LABELS)
    assert all(len(set(labels[own])) == 10 for own in held("iid", labels, 10))


def test_a_tiny_alpha_gives_each_node_one_class_and_a_huge_one_gives_it_all():
    assert np.all(class_shares("dirichlet:1e-9", 20).max(axis=1) == 1)
    np.testing.assert_allclose(class_shares("dirichlet:1e9", 4), 0.1, atol=0.05)


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_class_mixes_are_as_concentrated_as_the_dirichlet_law_says(alpha):
    labels = np.arange(100_000) % 10
    parts = held(f"dirichlet:{alpha}", labels, 1000)
    mixes = np.array([np.bincount(labels[own], minlength=10) for own in parts]) / 100
    law = (alpha + 1) / (10 * alpha + 1)
    # Sampling 100 examples adds to the squares, and so do classes that run out.
    assert np.mean(np.sum(mixes**2, axis=1)) == pytest.approx(law + (1 - law) / 100, rel=0.12)


@pytest.mark.parametrize("text", ["shards:1", "dirichlet:1e-9"])
def test_real_targets_are_split_by_their_value(text):
    values = np.random.default_rng(0).permutation(1000)[:, None] / 1000
    assert max(np.ptp(values[own]) for own in held(text, values, 10)) < 0.1


def test_minibatches_come_evenly_from_a_nodes_own_examples_whichever_rounds_are_asked_for():
    shares = Partition.parse("iid").split(LABELS[:14], 3, seed=0)
    batches = shares.minibatches(5, np.arange(1000), 4)
    for node in range(3):
        examples, counts = np.unique(batches[:, node], return_counts=True)
        assert examples.tolist() == sorted(shares.of(node))
        np.testing.assert_allclose(counts, 4000 / len(examples), rtol=0.12)
    np.testing.assert_array_equal(shares.minibatches(5, np.array([700]), 4), batches[[700]])
    assert not np.array_equal(shares.minibatches(6, np.arange(1000), 4), batches)


@pytest.mark.parametrize(("text", "n"), [("iid", 11), ("shards:2", 6), ("dirichlet", 11)])
def test_more_nodes_than_examples_are_refused(text, n):
    with pytest.raises(ValueError, match="there are 10; use fewer nodes"):
        held(text, LABELS[:10], n)


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("IID", "iid"),
        ("shards", "shards:2"),
        ("Dirichlet", "dirichlet:0.1"),
        ("shards: 4", "shards:4"),
    ],
)
def test_a_partition_prints_in_full(text, spelt):
    assert str(Partition.parse(text)) == spelt


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dirichelt:1", "did you mean dirichlet"),
        ("iid:2", "takes no number"),
        *((f"shards:{count}", "whole number") for count in (0, 1.5, "two")),
        *((f"dirichlet:{alpha}", "above 0") for alpha in (0, -1, "nan", "inf", "0,1")),
    ],
)
def test_a_bad_partition_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Partition.parse(text)
