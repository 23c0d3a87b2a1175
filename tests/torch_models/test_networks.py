"""Every way of running the nodes, against a module and an optimiser for each node."""

# ruff: noqa: E402

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

import eigengossip as eg
from eigengossip.torch import lenet, mlp, problem
from eigengossip.torch.models import trials


def normalised():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding="same", bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), nn.GroupNorm(2, 6), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(24, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 10)),
    )


def cumulative():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10, momentum=None))


def repeated():
    block = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())
    return nn.Sequential(nn.Flatten(), block, block, nn.Linear(64, 10))


def lazy():
    return nn.Sequential(nn.LazyConv2d(2, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(10))


class Awkward(nn.Module):
    """Frozen, unused and tied parameters, a view, a skip, and a buffer that is rebound."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(1, 2, 3, padding=1).requires_grad_(False)
        self.conv, self.unused = nn.Conv2d(2, 2, 3, padding=1), nn.Linear(3, 3)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
        self.second.weight = self.first.weight
        self.last = nn.utils.parametrizations.weight_norm(nn.Linear(32, 10))
        self.activation = torch.tanh
        self.register_buffer("level", torch.zeros(()))

    def forward(self, images):
        h = self.frozen(images)
        h = functional.max_pool2d(h + self.conv(h), 2).view(-1, 32)
        if self.training:
            self.level = 0.5 * self.level + h.detach().mean()
        h = self.second(self.activation(self.first(h - self.level)).clone().relu_())
        return self.last(h @ self.first.weight)


class Branching(nn.Linear):
    def forward(self, images):
        outputs = super().forward(images.flatten(1))
        return outputs if outputs.sum().item() > 0 else 2 * outputs


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(8, 6, batch_first=True), nn.Linear(6, 10)

    def forward(self, images):
        return self.head(self.cell(images[:, 0])[0][:, -1])


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.block(self.words(tokens)))


def trained(module):
    return [p for p in module.parameters() if p.requires_grad]


def flat(modules):
    return torch.stack([parameters_to_vector(trained(m)) for m in modules]).detach()


def assign(module, row):
    nn.utils.vector_to_parameters(row.clone(), trained(module))


def tensors(split):
    inputs = torch.tensor(split.held)
    return inputs.double() / split.scale if split.scale else inputs, torch.tensor(split.targets)


def twin(made, how, optimiser, loss=functional.cross_entropy, rounds=4, batch_size=3):
    """Train one module for each node."""
    inputs, targets = tensors(made.data.train)
    with torch.random.fork_rng():
        first = made.factory.build(how.seed, inputs[:2]).double()
    modules = [copy.deepcopy(first) for _ in range(how.gossip.n)]
    optimisers = [optimiser(trained(module)) for module in modules]
    shares = made.partition.split(made.data.strata(), how.gossip.n, how.seed)
    for t, batches in enumerate(shares.minibatches(how.seed, np.arange(rounds), batch_size)):
        for module, own, examples in zip(modules, optimisers, batches, strict=True):
            own.zero_grad()
            penalty = made.l2 / 2 * sum(p.square().sum() for p in trained(module))
            (loss(module(inputs[examples]), targets[examples]) + penalty).backward()
            own.step()
        mixed = torch.tensor(how.gossip.matrix(t).toarray()) @ flat(modules)
        for module, row in zip(modules, mixed, strict=True):
            assign(module, row)
    return modules


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


def assert_alike(engine, modules, tolerance=1e-9):
    assert_allclose(engine.parameters(), flat(modules), atol=tolerance)
    for name, _ in modules[0].named_buffers():
        expected = torch.stack([module.get_buffer(name) for module in modules])
        assert_allclose(engine.state()[f"buffer.{name}"], expected, atol=tolerance)


@pytest.mark.parametrize("at_once", [1, 4, 5])
@pytest.mark.parametrize("model", [lenet, mlp, normalised, repeated, Awkward])
def test_any_grouping_of_nodes_follows_the_twin(model, at_once, images, start, recipe, monkeypatch):
    monkeypatch.setattr(trials, "capacity", lambda device, each: at_once)
    options = {"l2": 0.01, "partition": "shards:2"}
    made = model(images, **options) if model in (lenet, mlp) else problem(model, images, **options)
    engine = start(made, "random-matching:5", seed=3)
    engine.advance(4)
    assert engine.name == ("torch-loop" if at_once == 1 else "torch-stacked")
    assert_alike(engine, twin(made, recipe("random-matching:5", seed=3), sgd))


def ragged():
    """Dense layers of odd widths, one of them used twice."""
    again = nn.Linear(131, 131, bias=False)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 131), nn.ReLU(), again, nn.Tanh(), again, nn.Linear(131, 10)
    )


@pytest.mark.parametrize("model", [lenet, ragged])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-5)])
def test_one_example_at_a_time_follows_the_twin(model, dtype, tolerance, images, start, recipe):
    made = lenet(images) if model is lenet else problem(model, images)
    engine = start(made, batch_size=1, dtype=dtype)
    engine.advance(4)
    assert engine.name == "torch-stacked"
    assert_alike(engine, twin(made, recipe(), sgd, batch_size=1), tolerance)


@pytest.mark.parametrize("model", [cumulative, Recurrent, lambda: Branching(64, 10)])
def test_what_vmap_refuses_is_looped(model, images, start, recipe):
    made = problem(model, images)
    engine = start(made)
    engine.advance(4)
    assert engine.name == "torch-loop"
    assert_alike(engine, twin(made, recipe(), sgd))


@pytest.mark.parametrize("model", [normalised, lazy])
def test_float32_follows_the_twin(model, images, start, recipe):
    made = problem(model, images)
    engine = start(made, dtype=np.float32)
    engine.advance(2)
    assert (engine.name, engine.parameters().dtype) == ("torch-stacked", np.float32)
    assert_alike(engine, twin(made, recipe(), sgd, rounds=2), 1e-4)


@pytest.mark.parametrize(
    ("algorithm", "decay", "optimiser"),
    [
        ("momentum", 0, lambda p: torch.optim.SGD(p, 0.05, momentum=0.9)),
        ("adam", 0.1, lambda p: torch.optim.AdamW(p, 0.05, weight_decay=0.1)),
        ("dsgd", 0.1, lambda p: torch.optim.SGD(p, 0.05, weight_decay=0.1)),
    ],
)
def test_local_optimisers_are_pytorchs(algorithm, decay, optimiser, images, start, recipe):
    made = mlp(images)
    engine = start(made, "ring:4", algorithm, decay=decay)
    engine.advance(4)
    assert_alike(engine, twin(made, recipe(), optimiser))


def test_tokens_stay_integers_and_every_position_has_a_label(start, recipe):
    tokens = torch.randint(7, (40, 5), generator=torch.Generator().manual_seed(0))
    made = problem(Language, TensorDataset(tokens, tokens.roll(1, 1)), partition="dirichlet:1")
    engine = start(made)
    engine.advance(4)
    assert_alike(engine, twin(made, recipe(), sgd, lambda o, y: functional.cross_entropy(o.mT, y)))
    assert 0 < engine.evaluate().test_accuracy < 1


@pytest.mark.parametrize(
    ("loss", "formula"),
    [(None, lambda o, y: (o - y).square().sum(1).mean() / 2), (nn.L1Loss(), functional.l1_loss)],
)
def test_real_targets(loss, formula, start, recipe):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 3))
    made = problem(lambda shape, outputs: nn.Linear(*shape, outputs), (x, y), loss=loss)
    engine = start(made)
    engine.advance(4)
    assert_alike(engine, twin(made, recipe(), sgd, formula))
    assert made.settings()["classes"] is None
    assert np.isnan(engine.evaluate().test_accuracy)


@pytest.mark.parametrize("model", [normalised, cumulative])
def test_metrics_are_their_definitions(model, images, start, recipe):
    made = problem(model, images, l2=0.01, partition="iid")
    engine = start(made)
    engine.advance(4)
    modules = [module.eval() for module in twin(made, recipe(), sgd)]
    mean, x = copy.deepcopy(modules[0]), flat(modules)
    assign(mean, x.mean(0))
    for name, buffer in mean.named_buffers():
        buffer.copy_(torch.stack([m.get_buffer(name) for m in modules]).double().mean(0))

    def f(module):
        inputs, labels = tensors(made.data.train)
        loss = functional.cross_entropy(module(inputs), labels).item()
        return loss + 0.005 * flat([module]).square().sum().item()

    inputs, labels = tensors(made.data.test)
    accuracy = (mean(inputs).argmax(1) == labels).double().mean()
    spread = (x - x.mean(0)).square().sum(1).mean()
    assert_allclose(engine.evaluate(), [f(mean), np.mean([*map(f, modules)]), spread, accuracy])


@pytest.mark.parametrize("at_once", [1, 8])
def test_dropout_is_independent_seeded_and_off_in_evaluation(at_once, start, monkeypatch):
    monkeypatch.setattr(trials, "capacity", lambda device, each: at_once)
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(2000, 1, bias=False))
    nn.init.constant_(module[1].weight, 1 / 2000)
    data = TensorDataset(torch.ones(5, 2000), torch.zeros(5))
    made = problem(module, data, loss=lambda outputs, targets: outputs.mean())

    def masks(seed):
        task = made.task(8, seed, 1, np.dtype(float))
        return torch.cat([task.gradients(task.start(), t) for t in range(3)]).numpy()

    kept = np.vstack([masks(0), masks(1)])
    assert_allclose(np.unique(kept), [0, 4 / 3])
    assert (kept > 0).mean() == pytest.approx(0.75, abs=0.01)
    assert np.abs(np.corrcoef(kept) - np.eye(48)).max() < 0.11
    assert np.array_equal(masks(0), kept[:24])
    engine = start(made, "isolated:8", batch_size=1)
    assert engine.evaluate().train_loss == pytest.approx(1)
    engine.advance(3)
    assert_allclose(engine.parameters(), 1 / 2000 - 0.05 * sum(np.split(kept[:24], 3)), atol=1e-9)


@pytest.mark.parametrize("shape", [(28, 28), (3, 32, 32), (32, 32, 3), (9, 41)])
@pytest.mark.parametrize("model", [lenet, mlp])
def test_built_in_networks_fit_any_images(model, shape, start):
    pixels = np.random.default_rng(0).integers(256, size=(10, *shape), dtype=np.uint8)
    engine = start(model((pixels, np.arange(10) % 2)), dtype=np.float32)
    engine.advance(1)
    assert engine.name == "torch-stacked"
    assert np.isfinite(engine.evaluate()).all()


def test_a_sweep_learns_and_survives_a_step_that_diverges():
    sweep = eg.simulate("ring:4", mlp(), rounds=80, batch_size=16, step_size=[0.3, 1e6], threads=1)
    assert [run.status for run in sweep.runs] == ["ok", "diverged"]
    assert sweep.runs[0].curve.final.test_accuracy > 0.85
