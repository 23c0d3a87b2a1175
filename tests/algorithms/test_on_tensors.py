import numpy as np
import pytest
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.algorithms.presets import algorithms
from eigengossip.algorithms.step_schedules import step_schedule
from eigengossip.algorithms.traffic import Traffic

torch = pytest.importorskip("torch")
schedulers = torch.optim.lr_scheduler


def stepped(spec, convert):
    (algorithm,), generator = algorithms(spec), np.random.default_rng(0)
    x, matrix = convert(np.ones((5, 20))), convert(eg.topology("line:5").matrix().toarray())
    state = algorithm.start(x)
    for step_size in (0.1, 0.05, 1e-30, 0.2, 0.1):
        gradient, drawn = convert(generator.normal(size=x.shape)), generator.random(x.shape)
        now = eg.Round(convert(step_size), 0.1, matrix.__matmul__, convert(drawn).__pos__)
        now.traffic = Traffic(eg.topology("line:5"))
        given = [x, gradient, *state.values()]
        copies = [1 * array for array in given]
        x, state = algorithm.step(x, gradient, state, now)
        if not getattr(x, "is_meta", False):
            assert all((a == b).all() for a, b in zip(given, copies, strict=True))
    return {"x": x, **state}, now.sent


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_tensors_step_as_arrays_do(spec, dtype, tolerance):
    expected, size = stepped(spec, lambda values: np.asarray(values, dtype))
    found, sent = stepped(spec, lambda values: torch.tensor(np.asarray(values, dtype)))
    assert sent == size
    for key, value in found.items():
        assert value.numpy().dtype == expected[key].dtype == dtype
        assert_allclose(value.numpy(), expected[key], atol=tolerance)


def test_no_step_reads_a_value_back_from_the_device(spec):
    # A meta tensor has no values, so reading one raises.
    found, _ = stepped(spec, lambda values: torch.empty(np.shape(values), device="meta"))
    assert all(value.is_meta for value in found.values())


@pytest.mark.parametrize(
    ("name", "optimiser", "options"),
    [
        ("dsgd", "SGD", {"weight_decay": 0.1}),
        ("momentum,beta=0.8", "SGD", {"momentum": 0.8}),
        ("adam", "Adam", {}),
        ("adam,beta1=0.5,beta2=0.9,epsilon=0.01", "Adam", {"betas": (0.5, 0.9), "eps": 0.01}),
        ("adam", "AdamW", {"weight_decay": 0.1}),
        ("dsgd,optimizer=momentum", "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        (
            "dsgd,optimizer=nesterov,beta=0.5",
            "SGD",
            {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1},
        ),
        ("dsgd,optimizer=adam", "Adam", {"weight_decay": 0.1}),
        ("dsgd,optimizer=adamw,beta2=0.95", "AdamW", {"betas": (0.9, 0.95), "weight_decay": 0.1}),
    ],
)
def test_one_node_follows_the_optimisers_of_pytorch(name, optimiser, options, train):
    task = eg.quadratic().task(1, 0, 1, np.dtype(float))
    x = torch.tensor(task.start())
    theirs = getattr(torch.optim, optimiser)([x], lr=0.1, **options)
    for t in range(30):
        x.grad = torch.tensor(task.gradients(x.numpy(), t))
        theirs.step()
    ours = train(task, "ring:1", name, 0.1, 30, weight_decay=options.get("weight_decay", 0))
    assert_allclose(ours.parameters(), x.numpy(), atol=1e-12)


def warm_cosine(optimiser):
    rise = schedulers.LinearLR(optimiser, 1 / 5, total_iters=4)
    fall = schedulers.CosineAnnealingLR(optimiser, 25)
    return schedulers.SequentialLR(optimiser, [rise, fall], [5])


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("constant,warmup=5", lambda o: schedulers.LinearLR(o, 1 / 5, total_iters=4)),
        ("linear", lambda o: schedulers.PolynomialLR(o, 30)),
        ("cosine", lambda o: schedulers.CosineAnnealingLR(o, 30)),
        ("cosine,warmup=5", warm_cosine),
        ("step", lambda o: schedulers.MultiStepLR(o, [10, 20])),
        ("step,every=4,factor=0.5", lambda o: schedulers.StepLR(o, 4, 0.5)),
        ("inverse,scale=2,power=2", lambda o: schedulers.LambdaLR(o, lambda t: 4 / (2 + t) ** 2)),
        (lambda t: 0.9**t, lambda o: schedulers.ExponentialLR(o, 0.9)),
    ],
)
def test_schedules_follow_the_schedulers_of_pytorch(schedule, scheduler):
    optimiser, expected = torch.optim.SGD([torch.zeros(1)], lr=1), []
    theirs = scheduler(optimiser)
    for _ in range(30):
        expected += theirs.get_last_lr()
        optimiser.step()
        theirs.step()
    assert_allclose(step_schedule(schedule).factors(np.arange(30), 30), expected, rtol=1e-10)
