import pickle

import brute_force
import numpy as np
import pytest
from brute_force import KINDS, dense, example, shift
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import eigengossip as eg
from eigengossip.gossip.schedules.random import pair_counts, walk_pairs

RANDOM = ["ring:12,drop=0.4", "random-matching:12", "equidyn:12", "equidyn:12,directed"]


def test_exponential_graphs_hear_from_powers_of_two_ahead():
    hops = [shift(10, hop) for hop in (1, 2, 4, 8)]
    assert_allclose(dense("exponential:10"), (np.eye(10) + sum(hops)) / 5)
    for t in range(9):
        assert_allclose(dense("one-peer-exp:10", t), (np.eye(10) + hops[t % 4]) / 2)


def test_undirected_one_peer_exp_flips_one_bit_a_round():
    for t in range(3):
        partner = np.eye(8)[np.arange(8) ^ 2**t]
        assert_allclose(dense("one-peer-exp:8,directed=false", t), (np.eye(8) + partner) / 2)


@given(st.integers(3, 40), st.integers(2, 39), st.booleans(), st.integers(0, 9))
def test_equistatic_has_its_degree_and_is_connected(n, degree, directed, seed):
    degree = min(degree, n - 1)
    degree -= not directed and n * degree % 2
    gossip = eg.topology(f"equistatic:{n},degree={degree}", directed=directed, seed=seed)
    matrix = dense(gossip)
    assert_allclose(np.sort(matrix[0, 1:])[-degree:], (1 - 1 / n) / degree)
    assert_allclose(matrix.diagonal(), 1 / n)
    assert_allclose(matrix, np.roll(matrix, (1, 1), (0, 1)))
    assert directed or (matrix == matrix.T).all()
    assert gossip.connected


def test_walk_pairs_are_those_of_a_literal_walk():
    for n in range(2, 36):
        walks = [brute_force.walk(n, offset) for offset in range(1, n)]
        for offset, pairs in enumerate(walks, start=1):
            assert list(map(tuple, walk_pairs(n, offset).tolist())) == pairs
        assert pair_counts(n, np.arange(1, n)).tolist() == list(map(len, walks))


@pytest.mark.parametrize("kind", KINDS)
def test_rounds_are_drawn_from_the_law_that_is_analyzed(kind):
    gossip, law = example(kind, local_steps=2)
    turns = 1 if gossip.period else 600
    for phase, outcomes in enumerate(law):
        drawn = np.array([dense(gossip, phase + len(law) * turn) for turn in range(turns)])
        chances, possible = map(np.array, zip(*outcomes, strict=True))
        assert np.abs(drawn[:50, None] - possible).max(axis=(2, 3)).min(axis=1).max() < 1e-12
        error = np.abs(drawn.mean(axis=0) - np.tensordot(chances, possible, 1))
        assert (error <= 4.5 * drawn.std(axis=0) / turns**0.5 + 1e-12).all()


@pytest.mark.parametrize("spec", RANDOM)
def test_a_round_depends_on_the_seed_and_its_number_alone(spec):
    used = eg.topology(spec, seed=3)
    forward = [dense(used, t) for t in range(8)]
    for gossip in (eg.topology(f"{spec},seed=3"), pickle.loads(pickle.dumps(used)), used):
        assert np.array_equal([dense(gossip, t) for t in range(7, -1, -1)], forward[::-1])
    assert not np.array_equal([dense(used.reseeded(4), t) for t in range(8)], forward)
    assert not np.array_equal(forward[:4], forward[4:])


@pytest.mark.parametrize("kind", KINDS)
def test_changing_a_returned_matrix_leaves_the_gossip_alone(kind):
    gossip, _ = example(kind)
    before, matrix = dense(gossip), gossip.matrix()
    assert isinstance(matrix, sparse.sparray)
    matrix.data[:] = 7
    assert_allclose(gossip.mixing() @ np.eye(gossip.n), before, atol=1e-15)


@pytest.mark.parametrize("t", [-1, 0.5])
def test_a_round_number_is_whole(t):
    with pytest.raises(ValueError, match="t must be a whole number"):
        eg.topology("ring:4").matrix(t)
