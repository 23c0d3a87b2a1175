"""Each algorithm against its textbook form, with dense matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eigengossip as eg
from eigengossip.algorithms.presets import PRESETS
from eigengossip.core import draws

N, D, ROUNDS = 8, 10, 12
PROBLEM = eg.quadratic(D, heterogeneity=2)

# Rounds on `Bowls` at a step size of 0.05: the nodes after 3, and the worst error after 3,000.
TRACES = {
    "dsgd": (
        "0.667768971 0.34379739 0.397072935 0.598576036 0.855193305 1.118530753 1.281902941 "
        "1.04699849",
        0.609542,
    ),
    "tracking": (
        "0.703428693 0.473519613 0.457836824 0.610138536 0.866651638 1.07599603 1.145375163 "
        "0.97949849",
        0,
    ),
    "exact-diffusion": (
        "0.60630504 0.317066135 0.38313973 0.595745388 0.852502794 1.126978461 1.302899007 "
        "1.113812012",
        0,
    ),
    "quasi-global": (
        "0.730698346 0.385219734 0.436734185 0.654298692 0.934618305 1.219538096 1.389610441 "
        "1.139666146",
        0.609542,
    ),
    "push-sum": (
        "1.358124376 0.514775674 0.279237077 0.38249463 0.584364063 0.697266155 1.056270151 "
        "1.45916214",
        0.580837,
    ),
}


def dsgd(x, g, rounds):
    for t, w, eta in rounds:
        x = w @ (x - eta * g(x, t))
    return x


def momentum(x, g, rounds):
    m = 0
    for t, w, eta in rounds:
        m = 0.9 * m + g(x, t)
        x = w @ (x - eta * m)
    return x


def quasi_global(x, g, rounds):
    m = 0
    for t, w, eta in rounds:
        before, x = x, w @ (x - eta * (g(x, t) + 0.9 * m))
        m = 0.9 * m + 0.1 * (before - x) / eta
    return x


def adam(x, g, rounds):
    m = v = 0
    for t, w, eta in rounds:
        m, v = 0.9 * m + 0.1 * g(x, t), 0.999 * v + 0.001 * g(x, t) ** 2
        x = w @ (x - eta * m / (1 - 0.9 ** (t + 1)) / (np.sqrt(v / (1 - 0.999 ** (t + 1))) + 1e-8))
    return x


def tracking(x, g, rounds):
    y = stored = g(x, 0)
    for t, w, eta in rounds:
        x = w @ (x - eta * y)
        y, stored = w @ y + g(x, t + 1) - stored, g(x, t + 1)
    return x


def exact_diffusion(x, g, rounds):
    psi = x
    for t, w, eta in rounds:
        before, psi = psi, x - eta * g(x, t)
        x = (np.eye(N) + w) / 2 @ (psi + x - before)
    return x


def push_sum(x, g, rounds):
    u = np.ones((N, 1))
    for t, w, eta in rounds:
        x, u = w @ (x - eta * g(x / u, t)), w @ u
    return x / u


def choco(compress, gamma):
    def twin(x, g, rounds):
        public = np.zeros_like(x)
        for t, w, eta in rounds:
            x = x - eta * g(x, t)
            u = draws.uniform(0, draws.Purpose.ALGORITHM, t, *np.ogrid[:N, :D])
            public = public + [compress(v, u[i]) for i, v in enumerate(x - public)]
            x = x + gamma * (w - np.eye(N)) @ public
        return x

    return twin


def qsgd(v, u):
    norm = np.linalg.norm(v)
    return norm / 3 * np.floor(3 * v / norm + u) / (1 + np.sqrt(D) / 3)


def sixteen_bits(v):
    """Round to float32 first, as PyTorch does, and then to eight significant bits."""
    fraction, exponent = np.frexp(v.astype(np.float32).astype(float))
    return np.ldexp(np.rint(256 * fraction), exponent - 8)


def bfloat16(x, g, rounds):
    for t, w, eta in rounds:
        x = x - eta * g(x, t)
        x = x + (w - np.eye(N)) @ sixteen_bits(x)
    return x


def overlap(rounded):
    def twin(x, g, rounds):
        for t, w, eta in rounds:
            x = x + (w - np.eye(N)) @ rounded(x) - eta * g(x, t)
        return x

    return twin


def on(matrix):
    return lambda x, g, rounds: dsgd(x, g, [(t, matrix(t), eta) for t, _, eta in rounds])


TWINS = {
    "dsgd": dsgd,
    "momentum": momentum,
    "quasi-global": quasi_global,
    "adam": adam,
    "tracking": tracking,
    "exact-diffusion": exact_diffusion,
    "push-sum": push_sum,
    "choco,top-k=0.3": choco(lambda v, u: v * (abs(v) >= np.sort(abs(v))[-3]), 0.6),
    "choco,random-k=0.3": choco(lambda v, u: v * (u >= np.sort(u)[-3]), 0.15),
    "choco,bits=3": choco(qsgd, 1 / (1 + np.sqrt(D) / 3)),
    "bfloat16": bfloat16,
    "overlap": overlap(lambda x: x),
    "overlap-bfloat16": overlap(sixteen_bits),
    "all-reduce": on(lambda t: np.full((N, N), 1 / N)),
    "local-sgd,every=3": on(lambda t: np.full((N, N), 1 / N) if t % 3 == 2 else np.eye(N)),
    "no-communication": on(lambda t: np.eye(N)),
}
CHANGING = {"exact-diffusion": "one fixed matrix", "choco": "one fixed matrix"}
ONE_STEP = ("choco", "bfloat16", "overlap", "overlap-bfloat16")
NEED_ROWS = ("dsgd", "momentum", "quasi-global", "adam", "tracking", "exact-diffusion", *ONE_STEP)
REFUSALS = {
    "ring:8": {},
    "star:8": {},
    "complete:8": {},
    "isolated:8": {},
    "line:8,steps=3": dict.fromkeys(ONE_STEP, "leave steps out"),
    "line:8,steps=3,chebyshev": dict.fromkeys(ONE_STEP, "leave steps out"),
    "exponential:8": {"exact-diffusion": "is directed"},
    "one-peer-exp:8": CHANGING,
    "base:8,degree=2": CHANGING,
    "ring:8,local-steps=2": CHANGING,
    "ring:8,drop=0.3": CHANGING,
    "random-matching:8": CHANGING,
    "unbalanced": dict.fromkeys(NEED_ROWS, "use the algorithm push-sum"),
}


def task():
    return PROBLEM.task(N, 0, 1, np.dtype(float))


def test_every_algorithm_has_a_twin():
    assert {spec.partition(",")[0] for spec in TWINS} == set(PRESETS) - {
        *("diloco", "relaysum", "ddp", "muloco"),
    }  # Those have files of their own.


@pytest.mark.parametrize("name", TRACES)
def test_the_recorded_traces_are_reproduced(name, train, bowls, unbalanced):
    early, error = TRACES[name]
    engine = train(bowls(8), unbalanced if name == "push-sum" else "ring:8", name, 0.05, 3)
    assert_allclose(engine.parameters().ravel(), np.array(early.split(), float), atol=1e-9)
    engine.advance(2997)
    assert abs(engine.parameters() - 91 / 23).max() == pytest.approx(error, rel=1e-6, abs=1e-11)


@pytest.mark.parametrize("kind", REFUSALS)
def test_on_any_gossip_an_algorithm_follows_its_twin_or_refuses(spec, kind, train, unbalanced):
    gossip = unbalanced if kind == "unbalanced" else eg.topology(kind)
    twin = TWINS[spec]
    if reason := REFUSALS[kind].get(spec.partition(",")[0]):
        with pytest.raises(ValueError, match=reason):
            train(task(), gossip, spec, 0.2, ROUNDS)
        return
    if (spec, kind) == ("all-reduce", "ring:8,local-steps=2"):
        gossip = eg.topology("complete:8,local-steps=2")
        twin = dsgd
    rounds = [(t, gossip.matrix(t).toarray(), 0.2 * (1 - t / ROUNDS)) for t in range(ROUNDS)]
    expected = twin(np.zeros((N, D)), task().gradients, rounds)
    engine = train(task(), gossip, spec, 0.2, ROUNDS, "linear")
    assert_allclose(engine.parameters(), expected, atol=1e-12)


def test_choco_without_compression_and_a_whole_step_is_dsgd(train):
    plain, whole = (train(task(), "ring:8", s, 0.2, ROUNDS) for s in ("dsgd", "choco,top-k=1"))
    assert_allclose(whole.parameters(), plain.parameters(), atol=1e-12)


def test_a_given_gamma_replaces_the_default(train):
    plain = train(task(), "ring:8,weights=lazy", "dsgd", 0.2, ROUNDS)
    halved = train(task(), "ring:8", "choco,top-k=1,gamma=0.5", 0.2, ROUNDS)
    assert_allclose(halved.parameters(), plain.parameters(), atol=1e-12)


@pytest.mark.parametrize(
    ("matrix", "reason"),
    [
        ([[1, 0.5], [0, 0.5]], "mass drains away"),
        ([[[1, 1], [0, 0]], [[0, 0], [1, 1]]], "may bring to 0"),
        ([[1.5, 0.25], [-0.5, 0.75]], "may bring to 0"),
    ],
)
def test_push_sum_refuses_gossip_that_can_empty_a_node(matrix, reason, train, bowls):
    gossip = eg.topology(np.array(matrix, float), signed=True)
    with pytest.raises(ValueError, match=reason):
        train(bowls(2), gossip, "push-sum", 0.1, 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_stopping_evaluating_and_restoring_change_no_bit(spec, dtype, train):
    def trained(stop):
        task = PROBLEM.task(N, 0, 1, np.dtype(dtype))
        return train(task, "ring:8", spec, 0.2, 40, "cosine,warmup=3", stop, weight_decay=0.1)

    first, resumed = trained(7), trained(0)
    first.evaluate()
    resumed.restore({key: value.copy() for key, value in first.state().items()}, 7)
    for rounds in (1, 32):
        resumed.advance(rounds)
    expected = trained(40).state()
    assert resumed.state().keys() == expected.keys()
    for key, value in resumed.state().items():
        assert value.dtype == dtype
        assert_array_equal(value, expected[key])
