"""The traced engine, against the same algorithm on NumPy arrays."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import eigengossip as eg
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.engines.traced.engine import TracedEngine
from eigengossip.simulation.recipe import Recipe

ROUNDS = 9


@cache
def problem(kind="floats"):
    if kind == "floats":
        return eg.logistic(l2=0.01)
    pixels = np.random.default_rng(0).integers(256, size=(90, 12, 12), dtype=np.uint8)
    shares = np.split(np.arange(90), [3, 10, 30, 50, 70])
    data = pixels, np.arange(90) % 3
    return eg.logistic(data, partition=eg.partition(shares, weigh="examples"))


def engines(algorithm, gossip="ring:6", kind="floats", batch=1, dtype=float, **options):
    method = eg.algorithm(algorithm)
    gossip, dtype = method.gossip(eg.topology(gossip)), np.dtype(dtype)
    recipe = Recipe(gossip, 0.01, ROUNDS, method, batch_size=batch, dtype=dtype, **options)
    task = problem(kind).task(gossip.n, 0, batch, dtype)
    return TracedEngine(task, recipe), StepwiseEngine(task, recipe)


def compare(pair, name="traced", tolerance=1e-9):
    traced, plain = pair
    assert traced.advance(ROUNDS) == plain.advance(ROUNDS)
    assert traced.name == name
    assert traced.state().keys() == plain.state().keys()
    for key, rows in plain.state().items():
        assert_allclose(
            traced.state()[key], rows, 0, tolerance * (1 + abs(rows).max()), err_msg=key
        )
    assert_allclose(traced.evaluate()[:3], plain.evaluate()[:3], 1e4 * tolerance, tolerance)


@pytest.mark.parametrize(
    ("algorithm", "gossip"),
    [
        *((name, "ring:6") for name in ("momentum", "adam", "quasi-global", "overlap-bfloat16")),
        *(("tracking", it) for it in ("star:12", "random-matching:6", "ring:8,bulk=0.5")),
        *(("exact-diffusion", it) for it in ("ring:6", "complete:5", "torus:3x3,steps=2")),
        ("push-sum", [[0.5, 0.3, 0], [0.5, 0.3, 0.6], [0, 0.4, 0.4]]),
        ("relaysum", "tree:6"),
        ("all-reduce,optimizer=nesterov,every=2", "ring:6"),
        ("diloco,every=3,delay=2", "one-peer-exp:6"),
    ],
    ids=str,
)
def test_the_presets_are_traced(algorithm, gossip):
    compare(engines(algorithm, gossip, weight_decay=0.1))


@pytest.mark.parametrize(("batch", "dtype"), [(1, np.float32), (5, np.float32), (3, float)])
def test_bytes_batches_and_weighted_shares(batch, dtype):
    tolerance = 1e-9 if dtype is float else 1e-5
    compare(engines("tracking", kind="bytes", batch=batch, dtype=dtype), tolerance=tolerance)


@dataclass(frozen=True)
class Own(eg.Algorithm):
    work: object

    def start(self, x):
        return {"m": 0 * x}

    def step(self, x, gradient, state, now):
        x, m = self.work(now.descend(x, gradient), state["m"], now)
        return x, {"m": m}


def in_place(y, m, now):
    alias = total = 0.5 * m
    total += y
    return now.mix(y), alias


UNARY = (
    *(abs, np.sign, np.square, lambda v: -v, lambda v: v.clip(-0.001, 0.002), lambda v: 1 - v),
    *(lambda v: np.sqrt(abs(v)), lambda v: 1 / (1 + v**2), lambda v: np.maximum(v, 0) / 3),
    *(
        lambda v: np.arange(6)[:, None] * v,
        lambda v: v[np.array([1, 1, 0, 5, 4, 3])],
        "mix",
        "correction",
    ),
)
BINARY = np.add, np.subtract, np.multiply, np.minimum, lambda u, v: u / (abs(v) + 1)
OPERATIONS = st.tuples(st.sampled_from([*UNARY, *BINARY]), st.integers(0, 20), st.integers(0, 20))


@settings(max_examples=25)
@given(st.lists(OPERATIONS, min_size=1, max_size=9), st.integers(0, 20))
def test_any_arithmetic_around_mix_is_traced(operations, kept):
    def work(y, m, now):
        values = [y, m]
        for operation, *places in operations:
            u, v = (values[-1 - place % len(values)] for place in places)
            call = getattr(now, operation) if isinstance(operation, str) else operation
            values.append(call(u, v) if operation in BINARY else call(u))
        return y + 1e-3 * values[-1].clip(-1, 1), values[kept % len(values)]

    traced, plain = engines(Own(work))
    traced.advance(2), plain.advance(2)
    assert traced.name == "traced"
    # Where a difference is rounding alone, its sign and its root are not the same.
    close = np.isclose(traced.parameters(), plain.parameters(), 0, 1e-9)
    assert close.mean() > (0.5 if np.sign in [it[0] for it in operations] else 0.9999)


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (in_place, "traced"),
        (lambda y, m, now: (now.mix(y) if now.index % 3 else m + y, y), "traced"),
        (lambda y, m, now: (y / (1 + np.linalg.norm(y, axis=1)[:, None]), m), "stepwise"),
        (lambda y, m, now: (y + 0.01 * now.uniform(), m), "stepwise"),
        (lambda y, m, now: (y - y[:, :1], m), "stepwise"),
        (lambda y, m, now: (np.where(y == 0, 0.1, y), m), "stepwise"),
        (lambda y, m, now: (y - y.mean() if now.index == 4 else now.mix(y), y), "traced+stepwise"),
    ],
)
def test_what_cannot_be_traced_runs_as_it_is(work, name):
    compare(engines(Own(work)), name)


def test_an_error_in_a_step_is_the_users_own():
    with pytest.raises(KeyError, match="absent"):
        engines(Own(lambda y, m, now: {}["absent"]))[0].advance(1)


@pytest.mark.parametrize("algorithm", ["tracking", "diloco,every=4,fragments=2,compress=int4"])
def test_cuts_restores_and_threads_change_no_bit(algorithm):
    whole, first, second = (engines(algorithm, dtype=np.float32)[0] for _ in range(3))
    threaded = TracedEngine(whole._task, whole._recipe, threads=2)
    whole.advance(ROUNDS), first.advance(2), first.evaluate(), first.advance(3)
    second.restore(first.state(), 5), second.advance(ROUNDS - 5)
    for _ in range(ROUNDS):
        threaded.advance(1)
    assert_array_equal(second.parameters(), whole.parameters())
    assert_array_equal(threaded.parameters(), whole.parameters())


def test_only_a_run_that_is_long_enough_is_compiled():
    options = {"algorithm": "tracking", "step_size": 0.1, "evaluations": 1}
    short, long = (eg.simulate("ring:64", rounds=it, **options).runs[0] for it in (20, 500))
    assert (short.engine, long.engine) == ("stepwise", "traced")
