"""Composed algorithms against dense formulas, and what each part promises."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import eigengossip as eg
from eigengossip.algorithms.parts.timing import Timing

N, D, STEP = 8, 10, 0.05
KINDS = "ring:8", "one-peer-exp:8", "random-matching:8", "ring:8,drop=0.3", "ring:8,local-steps=2"
CODECS = "bfloat16", "int8", "int4", "top-k:0.2"


def task():
    return eg.quadratic(D, heterogeneity=2).task(N, 0, 1, np.dtype(float))


def streaming_diloco(gossip, rounds, every, outer, fragments=1, delay=0, adamw=False):
    """The rules as the manual states them, with a list of the exchanges under way."""
    eta, beta, g = 0.7, 0.9, task().gradients
    y, x, m, mean, square = (np.zeros((N, D)) for _ in range(5))
    columns, late = np.array_split(np.arange(D), fragments), []
    for step in range(1, rounds + 1):
        direction = g(y, step - 1)
        if adamw:
            mean, square = 0.9 * mean + 0.1 * direction, 0.999 * square + 0.001 * direction**2
            root = np.sqrt(square / (1 - 0.999**step))
            direction = mean / (1 - 0.9**step) / (root + 1e-8) + 0.01 * y
        y = y - STEP * direction
        for due, c, gain in late:
            y[:, c] += gain * (due == step)
        for f, c in enumerate(columns):
            k, rest = divmod(step - (f + 1) * every // fragments, every)
            if k < 0 or rest:
                continue
            w = gossip.matrix(k).toarray()
            d = x[:, c] - (w @ y[:, c] if outer == "mixed" else y[:, c])
            m[:, c] = beta * m[:, c] + d
            stepped = x[:, c] - eta * (d + beta * m[:, c])
            x[:, c] = {"none": w @ y[:, c], "local": w @ stepped, "mixed": stepped}[outer]
            late.append((step + delay, c, x[:, c] - y[:, c]))
            if not delay:
                y[:, c] = x[:, c]
    return y


@pytest.mark.parametrize("kind", [*KINDS[:-1], "complete:8"])
@pytest.mark.parametrize("outer", ["none", "local", "mixed"])
def test_timing_and_outer_rules_follow_their_formulas(kind, outer, train):
    for every, fragments, delay in (1, 1, 0), (1, 1, 1), (4, 1, 0), (5, 3, 0), (5, 3, 2), (4, 2, 4):
        spec = f"dsgd,every={every},outer={outer},fragments={fragments},delay={delay}"
        expected = streaming_diloco(eg.topology(kind), 23, every, outer, fragments, delay)
        assert_allclose(train(task(), kind, spec, STEP, 23).parameters(), expected, atol=1e-12)


@pytest.mark.parametrize(("kind", "rule"), [("ring:8", "mixed"), ("one-peer-exp:8", "mixed")])
def test_diloco_is_adamw_with_an_outer_step_every_fifty(kind, rule, train):
    expected = streaming_diloco(eg.topology(kind), 160, 50, rule, adamw=True)
    found = train(task(), kind, "diloco", STEP, 160, weight_decay=0.01).parameters()
    assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize(
    "spec",
    [
        "diloco,every=5",
        "diloco,every=5,outer=local",
        "all-reduce,optimizer=adamw,every=5,outer=auto",
    ],
)
def test_on_a_complete_graph_it_is_diloco_as_pytorch_would_run_it(spec):
    torch = pytest.importorskip("torch")
    problem, shared = eg.quadratic(D, heterogeneity=2), torch.zeros(D, dtype=torch.float64)
    workers, gradients = shared.repeat(N, 1), task().gradients
    inner = torch.optim.AdamW([workers], STEP)
    outer = torch.optim.SGD([shared], 0.7, 0.9, nesterov=True)
    for t in range(20):
        workers.grad = torch.tensor(gradients(workers.numpy(), t))
        inner.step()
        if t % 5 == 4:
            shared.grad = (shared - workers).mean(0)
            outer.step()
            workers[:] = shared
    options = {"algorithm": spec, "rounds": 20, "step_size": STEP, "dtype": "float64"}
    (run,) = eg.simulate("complete:8", problem, **options).runs
    assert run.curve.final[:3] == pytest.approx(task().evaluate(workers.numpy())[:3], abs=1e-12)
    assert run.curve.rounds.tolist() == [0, 5, 10, 15, 20]


@given(st.integers(1, 40), st.data())
def test_fragments_take_turns_at_even_distances(every, data):
    timing = Timing(every, fragments := data.draw(st.integers(1, every)))
    starts = [t for t in range(2 * every) if timing.starting(t) is not None]
    assert [timing.starting(t) for t in starts] == 2 * list(range(fragments))
    assert starts[-1] == 2 * every - 1
    assert np.ptp(np.diff([-1, *starts])) <= 1
    assert all(timing.next_start(t) == min(s for s in starts if s >= t) for t in range(2 * every))


class Kicked:
    """Each node is moved by its own amount in the first round, and then only gossips."""

    kicks = np.random.default_rng(0).normal(size=(N, 200))

    def start(self):
        return np.full((N, 200), 0.25)

    def gradients(self, x, t):
        return -self.kicks * (t == 0)


@pytest.mark.parametrize("kind", [*KINDS, "complete:8"])
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("timing", ["every=1", "every=2,fragments=2,delay=2"])
def test_compressed_gossip_keeps_the_mean_and_reaches_it(kind, codec, timing, train):
    engine = train(Kicked(), kind, f"dsgd,compress={codec},{timing}", 1, 1500, stop=7)
    mean = 0.25 + Kicked.kicks.mean(axis=0)
    assert_allclose(engine.parameters().mean(axis=0), mean, atol=1e-12)
    close = 0.02 if codec == "bfloat16" else 1e-6
    for _ in range(29):
        if abs(engine.parameters() - mean).max() < close:
            break
        engine.advance(50)
    engine.advance(40)
    assert abs(engine.parameters() - mean).max() < close


@pytest.mark.parametrize("codec", CODECS)
def test_a_compressed_all_reduce_keeps_all_nodes_alike_and_loses_nothing(codec, train):
    engine = train(Kicked(), "ring:8", f"all-reduce,compress={codec}", 1, 300, stop=3)
    assert_array_equal(engine.parameters(), engine.parameters()[[0] * N])
    engine.advance(297)
    assert_allclose(engine.parameters()[0], 0.25 + Kicked.kicks.mean(axis=0), atol=1e-9)


@pytest.mark.parametrize(("kind", "outer"), list(product(KINDS[:4], ["none", "local", "mixed"])))
def test_a_codec_that_drops_nothing_changes_nothing(kind, outer, train):
    spec = f"dsgd,every=3,outer={outer},fragments=2,delay=2"
    plain = train(task(), kind, spec, STEP, 30).parameters()
    coded = train(task(), kind, f"{spec},compress=top-k:1,gamma=1", STEP, 30).parameters()
    assert_allclose(coded, plain, atol=1e-12)


@pytest.mark.parametrize("kind", [*KINDS[:4], "star:8", "exponential:8"])
@pytest.mark.parametrize("codec", ["int4", "top-k:0.02"])
def test_coarse_codecs_are_stable_under_an_outer_step(kind, codec):
    problem, spec = (
        eg.quadratic(200, squared_distance=100),
        f"dsgd,every=2,outer=auto,compress={codec}",
    )
    (run,) = eg.simulate(kind, problem, algorithm=spec, rounds=1000, step_size=0.02).runs
    assert run.curve.final.node_loss < 0.01 * run.curve.node_loss[0]


@pytest.mark.parametrize(
    ("kind", "spec", "reason"),
    [
        ("line:8,steps=2", "dsgd,compress=int8", "leave steps out"),
        ("line:8,steps=2", "dsgd,delay=1", "leave steps out"),
        ("equidyn:8,directed", "dsgd,compress=int4", "needs two-way links"),
        ("ring:8", "diloco,fragments=11", "10 parameters cannot be cut"),
        ("ring:8", "relaysum", "needs a fixed tree"),
    ],
)
def test_gossip_that_a_part_cannot_work_on_is_refused(kind, spec, reason, train):
    with pytest.raises(ValueError, match=reason):
        train(task(), kind, spec, STEP, 1)


@pytest.mark.parametrize(
    ("spec", "kind", "models"),
    [
        ("dsgd,every=4", "ring:8", 2 / 4),
        ("diloco,every=4,fragments=2,delay=1", "hypercube:8", 3 / 4),
        ("dsgd,every=2", "ring:8,local-steps=3", 2 / 6),
        ("dsgd,compress=int8", "one-peer-exp:8", (1 + 2 / 64) / 4),
        ("dsgd,compress=int4", "random-matching:8", (1 / 2 + 2 / 64) / 4),
        ("dsgd,compress=top-k:0.125", "ring:8", 2 * 2 / 8),
        ("all-reduce,compress=bfloat16", "ring:8", 7 / 4 / 2),
        ("all-reduce,every=4,compress=int4", "ring:8", 7 / 4 / 4 * (1 / 2 + 2 / 64) / 4),
        ("all-reduce", "ring:8,local-steps=4", 7 / 4 / 4),
        ("local-sgd,every=6,outer=auto", "ring:8,local-steps=4", 7 / 4 / 6),
        ("relaysum", "line:8", 14 / 8 * 513 / 512),
    ],
)
def test_bytes_are_those_of_the_messages(spec, kind, models):
    (run,) = eg.simulate(kind, eg.quadratic(512), algorithm=spec, rounds=12, step_size=0.01).runs
    assert run.bytes_per_round == pytest.approx(4 * 512 * models)


def test_only_adamw_decays_by_default(tmp_path):
    def losses(**options):
        both = "dsgd,optimizer=adam", "dsgd,optimizer=adamw"
        sweep = eg.simulate(
            "ring:4", eg.quadratic(), algorithm=both, step_size=0.1, rounds=9, **options
        )
        return [run.curve.final.train_loss for run in sweep.runs]

    usual, none, some = (losses(out=tmp_path, weight_decay=it) for it in (None, 0, 0.01))
    assert usual == [none[0], some[1]]
    assert none[0] == none[1] != some[1] != some[0]
