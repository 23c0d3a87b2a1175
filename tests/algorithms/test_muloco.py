"""Muon, the codecs of two bits and one, DDP, and the outer step of muloco."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.algorithms.parts.muon import Muon, orthogonalised
from eigengossip.simulation.engines.coded import CpuRound
from eigengossip.theory.stability import instability

SHAPES = {"embedding": (9, 4), "up": (12, 4), "bias": (12,), "down": (4, 12), "again": (12, 4)}
HIDDEN = "up", "down", "again"


@pytest.mark.parametrize("on_tensors", [False, True])
def test_muon_is_pytorchs_beside_adamw(on_tensors):
    torch = pytest.importorskip("torch", "2.9")
    torch.manual_seed(0)
    own = {name: torch.randn(shape, requires_grad=True) for name, shape in SHAPES.items()}
    muon = torch.optim.Muon([own[it] for it in HIDDEN], 0.02, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([own["embedding"], own["bias"]], 0.02, weight_decay=0.1)

    def row(tensors):
        found = torch.cat([it.detach().flatten() for it in tensors])[None]
        return found if on_tensors else found.numpy()

    now = eg.Round(0.02, Muon.weight_decay, None, None, layout=eg.Layout.of(SHAPES, HIDDEN))
    x, start, state = row(own.values()), row(own.values()), {}
    for _ in range(5):
        for p in own.values():
            p.grad = torch.randn_like(p)
        x, state = Muon().descend(x, row(p.grad for p in own.values()), state, now)
        muon.step(), adamw.step()
    pairs = now.layout.split(x - start), now.layout.split(row(own.values()) - start)
    for (parameter, ours), (_, theirs) in zip(*pairs, strict=True):
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        assert error < (0.03 if parameter.hidden else 1e-5)  # PyTorch iterates in bfloat16.


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_newton_schulz_is_its_polynomial_in_the_singular_values(rows, columns, seed):
    matrices = np.random.default_rng(seed).normal(size=(3, rows, columns))
    left, values, right = np.linalg.svd(matrices, full_matrices=False)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert_allclose(orthogonalised(matrices), left * values[:, None] @ right, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "bits", "lost"), [("int2", 2, 0.1188), ("sign", 1, 1 - 2 / np.pi)]
)
def test_few_bits_lose_what_the_best_uniform_quantiser_of_a_normal_does(name, bits, lost):
    v = np.random.default_rng(0).normal(size=(4, 6400))
    message = eg.codec(name)(v)
    assert np.square(message.decoded() - v).mean() == pytest.approx(lost, rel=0.05)
    assert message.bytes_each == 6400 * bits / 8 + 2 * 100
    assert len(np.unique(message.decoded()[0, :64])) == 2**bits
    assert not eg.codec(name)(0 * v).decoded().any()


class Wide:
    """Noise alone, on a model that is wide enough for the kernel, and no multiple of a block."""

    def start(self):
        return np.zeros((6, 11_003), np.float32)

    def gradients(self, x, t):
        return np.random.default_rng(t).standard_normal(x.shape, np.float32)


@pytest.mark.parametrize("codec", ["int8", "int4", "int2", "sign"])
@pytest.mark.parametrize("gossip", ["line:6", "one-peer-exp:6"])
def test_the_kernel_of_block_codecs_is_their_definition(codec, gossip, train, monkeypatch):
    def run():
        engine = train(Wide(), gossip, f"dsgd,compress={codec}", 0.1, 5, stop=0)
        return engine.advance(5), engine.parameters()

    used, real = [], CpuRound.code_change
    monkeypatch.setattr(CpuRound, "code_change", lambda *it: used.append(real(*it)) or used[-1])
    sent, quick = run()
    monkeypatch.setattr(CpuRound, "code_change", lambda *_: False)
    due, plain = run()
    assert (used, sent) == ([True] * 5, due)
    assert (
        np.mean(abs(quick - plain) < 1e-6) > 0.995
    )  # An entry on a boundary may round either way.


class Curved:
    """Each entry has its own curvature, from none to one that a period of steps flattens."""

    def __init__(self, n, curvatures=(0, 0.01, 0.1, 0.5, 1), copies=13):
        self.n, self.curvatures = n, np.repeat(curvatures, copies)

    def start(self):
        return np.zeros((self.n, len(self.curvatures)))

    def gradients(self, x, t):
        return self.curvatures * x + np.random.default_rng(t).normal(size=x.shape)


@pytest.mark.parametrize("keys", ["", ",compress=int2,fragments=2,delay=1", ",compress=sign"])
@pytest.mark.parametrize(
    "gossip",
    [
        *("ring:8", "star:8", "hypercube:8", "one-peer-exp:8", "base:7", "exponential:8"),
        *("ring:8,drop=0.3", "random-matching:8", "ring:9,weights=max-degree"),
        "star:8,weights=best-constant",
        0.95 * np.roll(np.eye(8), 1, 0) + 0.05 * np.eye(8),
    ],
    ids=lambda it: it if isinstance(it, str) else "directed ring",
)
def test_muloco_is_stable_at_any_curvature(gossip, keys, train):
    spec, n = f"muloco,optimizer=sgd,every=2{keys}", eg.topology(gossip).n
    engine = train(Curved(n), gossip, spec, 1.0, 1200)
    assert engine.parameters().std(0).max() < 300


@pytest.mark.parametrize(
    ("rule", "codec"), [("diloco", "int2"), ("diloco", "sign"), ("all-reduce,outer=auto", "int2")]
)
@pytest.mark.parametrize("gossip", ["ring:8", "complete:8"])
def test_few_bits_are_stable_under_dilocos_momentum(gossip, codec, rule, train):
    spec = f"{rule},optimizer=sgd,every=2,compress={codec}"
    assert abs(train(Curved(8), gossip, spec, 0.1, 1200).parameters()).max() < 3000


@pytest.mark.parametrize("codec", ["int2", "sign"])
@pytest.mark.parametrize("gossip", ["ring:4,directed", "ring:16,directed", "one-peer-exp:8"])
def test_few_bits_are_stable_on_one_way_links_if_one_entry_outweighs_its_block(gossip, codec):
    sizes = np.append(1.0, np.full(63, 0.01))
    noise = eg.objective(
        loss=lambda x: np.ones(len(x)),
        gradient=lambda x, rng: sizes * rng.normal(size=x.shape),
        start=np.zeros(64),
    )
    algorithm = f"dsgd,compress={codec}"
    (run,) = eg.simulate(gossip, noise, algorithm=algorithm, step_size=1, rounds=2000).runs
    assert run.curve.final.consensus_error < 2000  # which nodes that never exchange would have


def test_a_mixed_step_that_few_bits_make_unstable_is_named():
    method = eg.algorithm("diloco,every=2,outer=mixed,compress=sign")
    assert "a finer codec" in instability(method, eg.topology("ring:8"))


class HeavyTailed:
    """Curvatures up to one that a period flattens, and a few entries with far the most noise."""

    def __init__(self, n):
        generator = np.random.default_rng(1)
        self.n, self.sizes = n, np.exp(2 * generator.normal(size=512))
        self.curvatures = generator.choice([0, 0.01, 0.1, 0.3, 0.7], 512)

    def start(self):
        return np.zeros((self.n, 512))

    def gradients(self, x, t):
        return self.curvatures * x + self.sizes * np.random.default_rng(t).normal(size=x.shape)


@pytest.mark.parametrize(
    ("keys", "diverges"),
    [
        ("outer=mixed,compress=int2", False),
        ("outer=local,compress=int2,delay=1,outer-momentum=0.7", False),
        ("outer=mixed,compress=sign", False),
        ("outer=mixed,compress=top-k:0.01", True),
        ("outer=mixed,compress=int2,outer-lr=1,outer-momentum=0.5", False),
        ("outer=mixed,compress=top-k:0.3", False),
        ("outer=mixed,compress=int4", False),
        ("compress=sign", False),
    ],
)
@np.errstate(all="ignore")
def test_a_coarse_all_reduce_is_refused_if_it_diverges_under_its_outer_step(keys, diverges, train):
    spec, task = f"all-reduce,every=2,{keys}", HeavyTailed(4)
    x = train(task, "ring:4", spec, 1.0, 1200).parameters()
    bounded = (task.curvatures * x**2).mean() < 1e3 * (task.sizes**2).mean()
    assert bounded != diverges
    said = instability(eg.algorithm(spec), eg.topology("complete:4"))
    assert ("use int4, a lower outer-momentum" in (said or "")) == diverges
    assert np.isinf(eg.loss_gap("ring:4", spec).value) == diverges


@pytest.mark.parametrize("timing", ["every=1", "every=3,delay=1", "every=4,fragments=2,delay=4"])
@pytest.mark.parametrize("rule", ["local", "mixed"])
@pytest.mark.parametrize("gossip", ["ring:6", "one-peer-exp:8", "line:4,local-steps=2"])
def test_the_quick_check_of_stability_agrees_with_the_gain_under_any_timing(gossip, rule, timing):
    for rate in 0.3, 1, 2:
        method = eg.algorithm(f"dsgd,{timing},outer={rule},outer-lr={rate}")
        gain = eg.analyze(gossip, algorithm=method).algorithm_noise_gain
        assert bool(instability(method, eg.topology(gossip))) == (gain == np.inf)


@pytest.mark.parametrize("every", [1, 3])
def test_an_outer_step_that_amplifies_rounding_errors_alone_is_named(every, train):
    """No noise reaches the star's mode of eigenvalue 0, so its gain is finite."""
    keys = f"every={every},outer=mixed,outer-lr=2"
    engine = train(Curved(5, [0]), "star:5", f"dsgd,{keys}", 0.1, 100 * every)
    assert engine.parameters().std(0).max() > 1e6
    assert instability(eg.algorithm(f"dsgd,{keys}"), eg.topology("star:5"))
    assert not instability(eg.algorithm(f"all-reduce,{keys}"), eg.topology("complete:5"))


def test_a_larger_outer_momentum_would_not_be(train):
    spec = "muloco,optimizer=sgd,every=2,outer-momentum=0.6"
    assert train(Curved(9), "ring:9,weights=max-degree", spec, 1.0, 1200).parameters().std() > 1e9


@pytest.mark.parametrize(("anneal", "coasts"), [("true", False), ("false", True)])
def test_the_outer_momentum_stops_with_the_learning_rate(anneal, coasts, train, bowls):
    spec, schedule = f"muloco,every=5,fragments=1,outer-anneal={anneal}", lambda t: float(t < 20)
    engine = train(bowls(4, start=-50.0), "ring:4", spec, 0.1, 100, schedule, stop=20)
    before = engine.parameters().mean()
    engine.advance(80)
    assert (abs(engine.parameters().mean() - before) > 1e-9) == coasts


def test_ddp_is_one_model_on_the_mean_gradient(train, bowls):
    torch, task = pytest.importorskip("torch"), bowls(4, start=9.0)
    x = torch.tensor(task.start()[0], requires_grad=True)
    adamw = torch.optim.AdamW([x], 0.3)
    for t in range(30):
        x.grad = torch.tensor(task.gradients(x.detach().numpy(), t).mean(0))
        adamw.step()
    engine = train(task, "ring:4", "ddp,optimizer=adamw", 0.3, 30, weight_decay=0.01)
    assert_allclose(engine.parameters(), x.item(), atol=1e-12)


@pytest.mark.parametrize(
    "keys", ["", ",outer=local", ",outer=local,compress=int4,fragments=2,delay=1"]
)
def test_local_steps_of_a_topology_multiply_every(keys, train):
    first = train(Curved(4), "one-peer-exp:4,local-steps=3", f"dsgd,every=2{keys}", 0.1, 25)
    second = train(Curved(4), "one-peer-exp:4", f"dsgd,every=6{keys}", 0.1, 25)
    assert_allclose(first.parameters(), second.parameters(), atol=1e-12)
