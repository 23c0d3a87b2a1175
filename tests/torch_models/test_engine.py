"""The engine's contract, and what a CUDA graph asks of a round, as far as a CPU can show it."""

# ruff: noqa: E402

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import eigengossip as eg
from eigengossip.algorithms.presets import PRESETS
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.torch import gpt, lenet, mlp, on_device, problem
from eigengossip.torch.engine import choice, graphs, mixer
from eigengossip.torch.models import trials

ALGORITHMS = [
    *(*PRESETS, "choco,random-k=0.2", "choco,bits=4"),
    *(f"dsgd,optimizer={name}" for name in ("momentum", "nesterov", "adam", "adamw")),
    *("dsgd,every=3", "diloco,every=4,compress=int4,fragments=2,delay=3"),
    *("diloco,every=2,outer=local", "tracking,optimizer=adamw,compress=top-k:0.4"),
    "all-reduce,optimizer=adam,every=3,outer=mixed,compress=int8,delay=1",
]
GOSSIP = [
    *(
        "ring:1",
        "star:6",
        "complete:6",
        "ring:8,local-steps=2",
        "ring:12,steps=5",
        "ring:6,drop=0.3",
    ),
    *("one-peer-exp:8", "random-matching:7", "equidyn:8", "isolated:3"),
]


class Lookahead(eg.Algorithm):
    """Keeps the very x that it was given, and one more thing after the first round."""

    def start(self, x):
        return {"last": x}

    def step(self, x, gradient, state, now):
        moved = now.mix(now.descend(x, gradient)) + 0.1 * (x - state.get("older", state["last"]))
        return moved + 1e-3 * now.uniform(), {"last": x, "older": state["last"]}


def noisy():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(27, 10))


def assert_follows_numpy(host, how, engine):
    expected = StepwiseEngine(host.task(how.gossip.n, how.seed, 3, np.dtype(float)), how)
    assert engine.advance(12) == expected.advance(12)
    assert_allclose(engine.parameters(), expected.parameters(), atol=1e-9)
    assert engine.evaluate().named() == pytest.approx(
        expected.evaluate().named(), abs=1e-9, nan_ok=True
    )


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, Lookahead()])
@pytest.mark.parametrize("model", [eg.logistic, eg.ridge])
def test_every_algorithm_follows_numpy(model, algorithm, start, recipe):
    # Top-k may break ties either way, and normal features with three classes have none.
    features = np.random.default_rng(0).normal(size=(60, 9))
    targets = np.arange(60) % 3 if model is eg.logistic else features[:, :2] ** 2
    host = model((features, targets), l2=0.01, partition="iid")
    how = "line:5", algorithm, "cosine,warmup=2", 0.02, 7
    assert_follows_numpy(host, recipe(*how), start(on_device(host, "cpu"), *how))


@pytest.mark.parametrize("widest", [0, 10**6])
@pytest.mark.parametrize("gossip", [*GOSSIP, "push"])
def test_every_gossip_follows_numpy(gossip, widest, start, recipe, monkeypatch):
    monkeypatch.setattr(mixer, "_WIDEST_BAG", widest)
    columns = np.array([[0.5, 0, 0.2], [0.5, 0.5, 0.3], [0, 0.5, 0.5]])
    host = eg.ridge("digits")
    for how in (
        [(eg.topology(columns), "push-sum")]
        if gossip == "push"
        else [(gossip,), (gossip, "tracking")]
    ):
        engine = start(on_device(host, "cpu"), *how, decay=0.1)
        assert_follows_numpy(host, recipe(*how, decay=0.1), engine)


@pytest.mark.parametrize("algorithm", ["dsgd", "adam", "diloco,every=2", "ddp,optimizer=adam"])
def test_a_short_run_without_the_kernels_is_the_same_run(algorithm, images, start, monkeypatch):
    fused = start(mlp(images), "ring:9", algorithm, decay=0.1)
    monkeypatch.setattr(choice, "_KERNEL_NUMBERS", 10**9)
    plain = start(mlp(images), "ring:9", algorithm, decay=0.1)
    assert type(fused) is not type(plain)
    assert fused.advance(5) == plain.advance(5)
    assert_allclose(fused.parameters(), plain.parameters(), atol=1e-9)


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize(
    "how",
    [
        ("ring:4,drop=0.3", "adam", "cosine"),
        ("ring:4,drop=0.3", "dsgd"),
        ("ring:4", "choco,bits=4"),
        ("ring:4", Lookahead()),
        ("ring:4,drop=0.3", "diloco,every=2,compress=int4,fragments=2,delay=2"),
    ],
)
def test_cuts_evaluations_and_resuming_change_no_bit(how, at_once, images, start, monkeypatch):
    monkeypatch.setattr(trials, "capacity", lambda device, each: at_once)
    monkeypatch.setattr(mixer, "_WIDEST_BAG", 0)
    made = problem(noisy, images)
    whole, first, second = (start(made, *how, dtype=np.float32) for _ in range(3))
    whole.advance(7)
    first.advance(1)
    first.evaluate()
    first.advance(2)
    second.restore(first.state(), 3)
    for engine in (second, first):
        engine.advance(4)
        assert_equal(engine.state(), whole.state())
        assert engine.evaluate() == whole.evaluate()
    assert {type(value) for value in whole.state().values()} == {np.ndarray}


def test_threads_take_turns_and_leave_global_state_alone(images, start, request):
    def globals_now():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()  # noqa: NPY002
        return generators, torch.get_num_threads(), torch.is_grad_enabled()

    def train(_):
        engine = start(problem(noisy, images))
        for _ in range(5):
            engine.advance(1)
        return engine.state(), engine.evaluate()

    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)  # The engine's own count is 1.
    before = globals_now()
    with torch.inference_mode():
        alone = train(0)
    with ThreadPoolExecutor(3) as pool:
        assert_equal(list(pool.map(train, range(3))), [alone] * 3)
    assert_equal(globals_now(), before)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, repeats the same operations on the same tensors, without Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        fresh = {}
        for func, args, kwargs, result in self.calls:
            args, kwargs = tree_map(lambda v: fresh.get(id(v), v), (args, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            fresh.update({id(old): new for old, new in pairs if isinstance(old, torch.Tensor)})


@pytest.fixture
def record(monkeypatch):
    """Make later engines replay their rounds, and return the recordings that they make."""

    def recording(work):
        with Tape() as tape:
            work()
        tapes.append(tape)
        return tape.replay

    def switch_on():
        monkeypatch.setattr(graphs, "recorder", lambda device: recording)
        return tapes

    tapes = []
    return switch_on


@pytest.mark.parametrize(
    "how",
    [
        *(("line:4", a) for a in ("tracking", "adam", "diloco,every=3", "relaysum")),
        ("one-peer-exp:4", "dsgd"),
        ("ring:4,drop=0.4", "dsgd"),
        ("ring:4,drop=0.4", "diloco,every=3"),
        ("ring:4", "choco,bits=4,every=2"),
        ("ring:4", "ddp,optimizer=adamw"),
        ("ring:4", "muloco,every=4,compress=int2,fragments=2,delay=3"),
        ("one-peer-exp:4", "muloco,every=2,compress=int4,delay=2"),
        ("ring:4", "all-reduce,every=2,outer=local,compress=int4"),
    ],
)
@pytest.mark.parametrize("linear", [True, False])
def test_replayed_rounds_are_the_rounds(linear, how, images, start, record):
    made = on_device(eg.logistic(images), "cpu") if linear else problem(noisy, images)
    eager = start(made, *how, "linear", 0.01)
    tapes = record()
    replayed = start(made, *how, "linear", 0.01)
    for engine in (eager, replayed):
        engine.sent = engine.advance(5)
        engine.restore(engine.state(), 5)
        engine.sent += engine.advance(7)
    assert (replayed.name, replayed.sent) == (eager.name + "+graph", eager.sent)
    assert replayed.state().keys() == eager.state().keys()
    assert 1 + (how != ("ring:4,drop=0.4", "dsgd")) <= len(tapes) <= 7  # the gradient, and rounds
    for name, expected in eager.state().items():
        assert_allclose(replayed.state()[name], expected, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "gpt"])
def test_compiled_rounds_are_the_rounds_and_resume_exactly(model, images, start):
    if model == "gpt" and torch.__version__.startswith("2.6."):
        pytest.skip("this PyTorch cannot compile the gradient of attention in float64")

    def made(**options):
        if model == "linear":
            return start(on_device(eg.logistic(images), "cpu", **options), "line:4", batch_size=1)
        text = gpt(layers=1, width=8, heads=2, context=4, **options)
        return start(text, "ring:4", "diloco,every=3,outer-anneal=true", "linear")

    eager, compiled = made(), made(compile=True)
    eager.advance(8), compiled.advance(4)
    halfway = {key: rows.copy() for key, rows in compiled.state().items()}
    compiled.advance(4)
    assert compiled.name == eager.name + "+compiled"
    assert_allclose(end := compiled.parameters(), eager.parameters(), atol=1e-9)
    compiled.restore(halfway, 4), compiled.advance(4)
    assert_equal(compiled.parameters(), end)


@pytest.mark.parametrize("model", [lenet, partial(gpt, layers=1, width=16, context=8)])
def test_autocast_rounds_the_gradients_to_bfloat16_alone(model):
    exact, mixed = (model(autocast=it).task(4, 0, 3, np.dtype("float32")) for it in (False, True))
    due, found = (task.gradients(task.start(), 0) for task in (exact, mixed))
    assert (mixed.method, found.dtype) == ("stacked", torch.float32)
    assert 1e-4 < (found - due).norm() / due.norm() < 0.15
    assert model(autocast=True).identity()[4:] != model().identity()[4:]


class Hosted(nn.Linear):
    def __init__(self, habit):
        super().__init__(64, 10)
        self.habit = habit

    def forward(self, images):
        return super().forward(images.flatten(1)) * self.habit(images)


@pytest.mark.parametrize(
    "habit",
    [
        lambda x: x.max().item(),
        lambda x: x[x > 0].mean(),
        lambda x: random.random(),
        lambda x: x.max().tolist(),
    ],
)
def test_a_model_that_needs_the_host_is_not_replayed(habit, images, start, record):
    made = problem(Hosted(habit), images)
    eager = start(made)
    tapes = record()
    tried = start(made)
    for engine in (eager, tried):
        engine.advance(3)
    assert (tried.name, tapes) == (eager.name, [])
    assert_equal(tried.state(), eager.state())


def test_python_draws_differ_between_nodes(images, start):
    assert start(problem(Hosted(lambda x: random.random()), images)).name == "torch-loop"


@pytest.mark.parametrize(
    "algorithm",
    ["dsgd", "local-sgd,every=2", "choco,bits=4", "choco", "diloco,every=2,compress=int4"],
)
@pytest.mark.parametrize("model", ["linear", "lenet", "gpt"])
def test_rounds_run_where_no_value_can_be_read(model, algorithm, images, start, monkeypatch):
    monkeypatch.setattr(trials, "can_stack", lambda *arguments, **options: True)
    made = {
        "linear": lambda: on_device(eg.logistic(images), "cpu"),
        "lenet": lambda: lenet(images),
        "gpt": lambda: gpt(__file__, layers=1, width=8, context=4),
    }[model]()
    meta = torch.device("meta")
    engine = start(replace(made, device=meta), "ring:4", algorithm)
    engine.advance(2)
    assert graphs.host_work(engine._next_round(), meta) == []
    assert graphs.host_work(lambda: torch.ones(3).to(meta), meta) != []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize(
    "how",
    [
        ("ring:4", "dsgd"),
        ("ring:4,drop=0.3", "tracking"),
        ("line:4", "relaysum"),
        ("ring:4,drop=0.3", "dsgd,every=2,outer=auto,compress=int8,delay=1"),
        ("ring:4", "all-reduce,compress=int8"),
        ("ring:4", "diloco,every=2,outer-anneal=true,compress=int2,fragments=2,delay=1"),
    ],
)
@pytest.mark.parametrize("linear", [True, False])
def test_cuda_follows_the_cpu(linear, how, images, start):
    cpu, cuda = (
        start(on_device(eg.logistic(images), d) if linear else lenet(images, device=d), *how)
        for d in ("cpu", "cuda")
    )
    for engine in (cpu, cuda):
        engine.advance(6)
    assert cuda.name.endswith("+graph")
    assert_allclose(cuda.parameters(), cpu.parameters(), atol=1e-8)
    assert_allclose(cuda.evaluate(), cpu.evaluate(), atol=1e-8)
