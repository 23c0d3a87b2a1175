"""Making a problem: models, data sets, identity and bad input."""

# ruff: noqa: E402

import copy
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import eigengossip as eg
from eigengossip.io.fingerprints import fingerprint
from eigengossip.torch import gpt, lenet, mlp, on_device, problem
from eigengossip.torch.data import reading

X = torch.linspace(-1, 1, 600).view(150, 4).sin()
Y = torch.arange(150) % 3
TABLE = TensorDataset(X, Y)


class Made(Dataset):
    def __init__(self, example, count=150):
        self.example, self.count = example, count

    def __len__(self):
        return self.count

    def __getitem__(self, k):
        return self.example(k)


def softmax():
    return nn.Linear(4, 3)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_an_instance_starts_every_seed_and_is_never_changed(start):
    module = nn.Sequential(softmax(), nn.BatchNorm1d(3)).eval()
    before, made = copy.deepcopy(module.state_dict()), problem(module, TABLE)
    one, other = start(made, seed=0), start(made, seed=1)
    expected = nn.utils.parameters_to_vector(module.parameters()).detach().expand(4, -1)
    assert_equal([one.parameters(), other.parameters()], [expected.numpy()] * 2)
    one.advance(2)
    assert one.state()["buffer.1.num_batches_tracked"].tolist() == [2] * 4
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not module.training


def test_a_factory_is_run_under_each_seed(start):
    made = problem(softmax, TABLE)
    first, again, other = (start(made, seed=seed).parameters() for seed in (0, 0, 1))
    assert (first == again[0]).all()
    assert (first != other).all()


def test_a_layer_that_was_put_in_evaluation_mode_stays_there(start):
    engine = start(problem(nn.Sequential(softmax(), nn.BatchNorm1d(3).eval()), TABLE))
    engine.evaluate()
    engine.advance(2)
    assert not engine.state()["buffer.1.running_mean"].any()


def test_a_dataset_trains_as_its_arrays_do(start):
    made = problem(softmax, TABLE, partition="iid")
    engines = [start(p) for p in (made, problem(softmax, (X.numpy(), Y.numpy()), partition="iid"))]
    for engine in engines:
        engine.advance(3)
    assert engines[0].evaluate() == engines[1].evaluate()
    assert made.settings() == {
        **{"model": "softmax", "parameters": 15, "data": "TensorDataset", "classes": 3},
        **{"training_examples": 120, "l2": 0, "partition": "iid", "device": "cpu"},
    }
    for data in (TABLE, (X.numpy(), Y.numpy())):
        assert problem(softmax, data, test_data=data).settings()["training_examples"] == 150


def test_a_dataset_too_large_to_hold_gives_the_same_numbers(start, monkeypatch):
    held = start(problem(softmax, TABLE))
    monkeypatch.setattr(reading, "MOST_HELD_BYTES", 0)
    made = problem(softmax, TABLE)
    read = start(made)
    for engine in (held, read):
        engine.advance(3)
    assert made.data.train.held is None
    assert held.evaluate() == read.evaluate()


def test_augmentation_is_fresh_in_every_round_and_fixed_by_the_seed(start):
    made = problem(softmax, Made(lambda k: (torch.rand(4), k % 3), count=5))
    inputs = made.task(4, 0, 3, np.dtype(float)).minibatches(0, 5)["inputs"]
    assert len(np.unique(inputs)) == inputs.size
    assert "afresh" in made.notes[0]
    whole, cut = start(made), start(made)
    whole.advance(5)
    for rounds in (2, 3):
        cut.evaluate()
        cut.advance(rounds)
    assert whole.evaluate() == cut.evaluate()


def test_a_dataset_with_its_own_generator_is_noted():
    own = np.random.default_rng(0)
    assert "do not repeat" in problem(softmax, Made(lambda k: (own.random(4), k % 3))).notes[0]


@pytest.mark.parametrize("make", [mlp, lambda data: on_device(eg.ridge(data), "cpu")])
def test_problems_pickle_without_their_caches(make, images, start):
    made = make(images)
    size, engine = len(cloudpickle.dumps(made)), start(made)
    assert len(cloudpickle.dumps(made)) == size
    travelled = cloudpickle.loads(cloudpickle.dumps(made))
    assert fingerprint(travelled.identity()) == fingerprint(made.identity())
    other = start(travelled)
    for one in (engine, other):
        one.advance(2)
    assert_allclose(other.parameters(), engine.parameters(), rtol=0)


def test_identity_follows_all_that_decides_the_numbers():
    def net(scale):
        namespace = {"nn": nn, "__name__": "user"}
        exec(
            f"class Net(nn.Linear):\n def forward(s, x): return {scale} * super().forward(x)",
            namespace,
        )
        module = namespace["Net"](4, 3)
        module.load_state_dict({"weight": torch.ones(3, 4), "bias": torch.zeros(3)})
        return module

    moved, frozen = net(1), net(1)
    moved.bias.data += 1
    frozen.bias.requires_grad_(False)
    problems = [
        *(problem(module, TABLE) for module in (net(1), net(2), moved, frozen)),
        *(problem(net(1), data) for data in (TensorDataset(2 * X, Y), TensorDataset(X, Y.flip(0)))),
        *(problem(net(1), TABLE, loss=nn.CrossEntropyLoss(label_smoothing=s)) for s in (0.1, 0.2)),
        *(problem(net(1), TABLE, **option) for option in ({"l2": 1}, {"partition": "iid"})),
    ]
    digests = [fingerprint(made.identity()) for made in problems]
    assert len(set(digests)) == len(problems)
    assert fingerprint(problem(net(1), TABLE).identity()) == digests[0]


def test_identity_is_equal_across_processes():
    code = """
import torch
from eigengossip.io.fingerprints import fingerprint
from eigengossip.torch import problem
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.activation = torch.tanh
        self.register_forward_hook(lambda *arguments: None)
made = problem(Net, ([[0, 1], [1, 0], [2, 2]], [0, 1, 1]), loss=torch.nn.CrossEntropyLoss())
digest = fingerprint(made.identity())
"""
    here = {"__name__": "__main__"}
    exec(code, here)
    assert python(code + "print(digest)").stdout.strip() == here["digest"]


def test_a_short_run_loads_no_compiler():
    done = python("""
import sys, eigengossip as eg, eigengossip.torch as egt
eg.simulate("ring:3", egt.mlp(), rounds=2, step_size=0.1)
print(*sys.modules.keys() & {"numba", "sympy"})
""")
    oldest = torch.__version__.startswith("2.6.")  # which loads SymPy by itself
    assert set(done.stdout.split()) <= ({"sympy"} if oldest else set())
    assert done.returncode == 0


def test_without_pytorch_the_rest_works_and_the_error_names_the_extra():
    done = python("""
import sys
class Absent:
    def find_spec(self, name, *others):
        if name == "torch":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
import eigengossip as eg
print(eg.topology("ring:5").n)
import eigengossip.torch
""")
    assert done.stdout == "5\n"
    assert done.stderr.count("Error") == 2  # the line that raises it, and the message
    assert "pip install 'eigengossip[torch]'" in done.stderr.splitlines()[-1]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TABLE)


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit.script(softmax())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problem("resnet", TABLE), "must be a torch.nn.Module"),
        (lambda: problem(lambda width: None, TABLE), r"\(input_shape, outputs\)"),
        (lambda: problem(lambda: 3, TABLE), "must return a torch.nn.Module"),
        (lambda: problem(scripted(), TABLE), "unscripted"),
        (lambda: problem(nn.ReLU(), TABLE), "no parameters to train"),
        (lambda: problem(nn.Linear(5, 3), TABLE), r"fails on a batch of shape \(2, 4\)"),
        (lambda: problem(nn.LazyConv2d(3, 3), TABLE), r"fails on a batch of shape \(2, 4\)"),
        (lambda: problem(nn.Linear(4, 2), TABLE), "each of the 3 classes"),
        (lambda: problem(softmax, TensorDataset(X, X)), "the targets' shape"),
        (lambda: problem(softmax, TensorDataset(X, Y - 1)), "labels from 0"),
        (lambda: problem(softmax, TABLE, loss="mse"), "loss must be a function"),
        (lambda: problem(softmax, TABLE, loss=nn.MSELoss), "loss must be a function"),
        (lambda: problem(softmax, TABLE, l2=-1), "l2 must be"),
        (lambda: problem(softmax, TABLE, device="tpu"), "Unknown device"),
        (lambda: problem(softmax, DataLoader(TABLE)), "loader.dataset"),
        (lambda: problem(softmax, Stream()), "IterableDataset"),
        (lambda: problem(softmax, TensorDataset(X)), "not a pair"),
        (lambda: problem(softmax, TensorDataset(X[:0], Y[:0])), "empty"),
        (lambda: problem(softmax, TensorDataset(X.log(), Y)), "Example 0 holds NaN"),
        (lambda: problem(softmax, Made(lambda k: ("text", 0))), "holds a str"),
        (lambda: problem(softmax, Made(lambda k: (X[0, : 1 + k % 2], 0))), "differ in shape"),
        (lambda: problem(softmax, TABLE, test_data=TensorDataset(X[:, :2], Y)), "differ in shape"),
        (lambda: problem(softmax, "digits", test_data=TABLE), "both"),
        (lambda: gpt(__file__, test_data=__file__), "leave it out for a name or a path"),
        (lambda: lenet(TABLE), "lenet needs images"),
        (lambda: on_device(eg.quadratic(), "cpu"), "takes logistic"),
        (lambda: eg.simulate("ring:3", problem(nn.BatchNorm1d(4), TABLE)), "batch size"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_bad_input_gets_one_sentence(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "make", [lambda: mlp(device="cuda"), lambda: on_device(eg.ridge(), "cuda")]
)
def test_cuda_must_be_there(make, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=r"cuda is not available.*use the device cpu"):
        make()
