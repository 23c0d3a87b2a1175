import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import eigengossip as eg
from eigengossip.algorithms.parts import codecs, qsgd
from eigengossip.core import draws

ENTRIES = st.just(0.0) | st.floats(1e-3, 1e3) | st.floats(-1e3, -1e-3)
VECTORS = arrays(float, st.integers(1, 40), elements=ENTRIES)
SHARES, BITS = st.floats(0.001, 1), st.integers(2, 8)
COPIES = 2000


def strata(v):
    """Return copies of v, and uniform numbers that cover (0, 1) evenly down each column."""
    evenly = np.tile((np.arange(COPIES)[:, None] + 0.5) / COPIES, len(v))
    shuffled = np.random.default_rng(0).permuted(evenly, axis=0)
    return np.tile(v, (COPIES, 1)), lambda: shuffled


def loss(message, v):
    return np.square(message.decoded() - v).sum(axis=1).mean()


@given(VECTORS, SHARES)
def test_top_k_drops_the_smallest_entries_and_contracts(v, share):
    message, count = codecs.top_k(v[None], share), max(1, round(share * len(v)))
    assert loss(message, v) == pytest.approx(np.sort(v**2)[:-count].sum())
    assert loss(message, v) <= (1 - codecs.sparse_delta(len(v), share) + 1e-12) * (v @ v)


@given(VECTORS, SHARES)
def test_random_k_loses_what_its_delta_says_on_average(v, share):
    rows, uniform = strata(v)
    expected = (1 - codecs.sparse_delta(len(v), share)) * (v @ v)
    message = codecs.random_k(rows, share, uniform)
    assert loss(message, v) == pytest.approx(expected, abs=0.04 * (v @ v))


@given(VECTORS, BITS)
def test_quantisation_contracts(v, bits):
    rows, uniform = strata(v)
    bound = (1 - qsgd.quantised_delta(len(v), bits)) * (v @ v)
    assert loss(qsgd.quantised(rows, bits, uniform), v) <= bound


@given(VECTORS, BITS)
def test_quantisation_fits_its_bits_and_is_unbiased_before_shrinking(v, bits):
    rows, uniform = strata(v)
    levels, unit = qsgd.quantised(rows, bits, uniform).parts
    assert levels.dtype == np.int8
    assert abs(levels.astype(int)).max() < 2 ** (bits - 1)
    assert_allclose((levels * unit).mean(axis=0), v, atol=unit.max() / COPIES)


class Drawing(eg.Algorithm):
    def step(self, x, gradient, state, now):
        return now.uniform(), state


def test_draws_follow_the_seed_the_round_and_the_node_however_large_the_model(train):
    task = eg.quadratic(15_000).task(5, 0, 1, np.dtype(float))
    expected = draws.uniform(7, draws.Purpose.ALGORITHM, 2, *np.ogrid[:5, :15_000])
    assert_array_equal(train(task, "ring:5", Drawing(), 1, 3, seed=7).parameters(), expected)


def test_draws_stay_below_one_in_single_precision(train, bowls, monkeypatch):
    monkeypatch.setattr(draws, "uniform", lambda *counters: 1 - 1e-12)
    assert train(bowls(3, "float32"), "ring:3", Drawing(), 1, 1).parameters().max() < 1


@given(
    arrays(float, st.tuples(st.integers(1, 3), st.integers(1, 200)), elements=ENTRIES),
    st.booleans(),
)
def test_integers_miss_by_half_a_level_of_their_block_at_most(v, short):
    bits, width = 4 if short else 8, v.shape[1]
    message = eg.codec(f"int{bits}")(v)
    assert message.bytes_each == -(-width * bits // 8) + 2 * -(-width // 64)
    for start in range(0, width, 64):
        block, found = v[:, start : start + 64], message.decoded()[:, start : start + 64]
        level = abs(block).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
        assert (abs(found - block) <= 0.51 * level).all()


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4", "int2", "sign", "top-k:0.1"])
@pytest.mark.parametrize("width", [1, 63, 64, 131])
def test_what_travels_has_the_stated_size_and_unpacks_to_the_message(name, width):
    torch = pytest.importorskip("torch")
    v = np.random.default_rng(width).normal(size=(2, width)).astype(np.float32)
    message = eg.codec(name)(torch.tensor(v))
    packed = message.packing.pack(*message.parts)
    assert sum(part.nbytes for part in packed) == 2 * message.bytes_each
    arrived = message.decode(*message.packing.unpack(None, *packed))
    assert_array_equal(arrived, eg.codec(name)(v).decoded())
