from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from eigengossip.core import draws
from eigengossip.core.draws import Purpose

MANY = np.arange(20_000)


def splitmix(state, position):
    z = (state + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def test_the_generator_gives_splitmix64s_published_outputs():
    assert draws.splitmix(1234567, np.arange(5)).tolist() == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
        4593380528125082431,
        16408922859458223821,
    ]
    assert draws.splitmix(0, 0) == 0xE220A8397B1DCDAF


@given(st.integers(0, 2**63), st.sampled_from(Purpose), st.lists(st.integers(0, 2**62), max_size=4))
def test_each_counter_picks_an_output_that_seeds_the_next(seed, purpose, counters):
    state = seed
    for counter in (int(purpose), *counters):
        state = splitmix(state, counter)
    assert int(draws.bits(seed, purpose, *counters)) == state


def test_the_purposes_that_stored_gossip_replays_keep_their_numbers():
    assert (Purpose.GOSSIP, Purpose.NETWORK) == (4, 5)


def test_a_draw_is_the_same_alone_and_in_an_array():
    table = draws.uniform(3, Purpose.MINIBATCH, np.arange(4)[:, None], np.arange(6))
    assert table[2, 5] == draws.uniform(3, Purpose.MINIBATCH, 2, 5)


@pytest.mark.parametrize(("draw", "law"), [(draws.uniform, "uniform"), (draws.normal, "norm")])
def test_draws_follow_their_distribution(draw, law):
    assert stats.kstest(draw(0, Purpose.PROBE, MANY), law).pvalue > 0.001


def test_integers_fill_their_range_evenly():
    counts = np.bincount(draws.integers(7, 0, Purpose.MINIBATCH, MANY))
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 0.001


def test_every_permutation_is_as_likely():
    counts = Counter(tuple(draws.permutation(3, 0, Purpose.GOSSIP, t)) for t in range(1200))
    assert len(counts) == 6
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_neighbouring_seeds_purposes_and_counters_are_uncorrelated():
    keys = [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1), (1, 2, 1)]
    streams = [draws.uniform(seed, Purpose(purpose), t, MANY) for seed, purpose, t in keys]
    assert np.abs(np.corrcoef(streams) - np.eye(5)).max() < 4 / len(MANY) ** 0.5
