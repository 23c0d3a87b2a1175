"""Real processes against the simulator, for each algorithm on each kind of gossip."""

import random
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pytest
from jobs import results
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.algorithms.presets import PRESETS, algorithms
from eigengossip.algorithms.step_schedules import step_schedule
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.recipe import Recipe

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")

HAS_MUON = hasattr(torch.optim, "Muon")
ROUNDS, SEED, DECAY, SIZES = 7, 3, 0.02, (2, 3, 5)
PROBLEM = eg.quadratic(21, heterogeneity=2)


class Anchored(eg.Algorithm):
    """A user's own: it sends two kinds of message, and looks at x after it has descended."""

    def step(self, x, gradient, state, now):
        moved = now.mix(now.descend(x, gradient)) + 0.01 * now.uniform()
        return moved + 0.1 * now.correction(x) + 0.1 * now.mix(x[:, :1] * now.step_size), state


class Sometimes(eg.Algorithm):
    """A user's own: it skips two exchanges in three, and codes the third itself."""

    def step(self, x, gradient, state, now):
        x = now.descend(x, gradient)
        return (now.add_correction(x, eg.codec("int8")(x)) if now.index % 3 == 1 else x), state


ALGORITHMS = [
    *(name for name in PRESETS if name not in ("local-sgd", "diloco", "muloco")),
    *("muloco,every=2", "muloco,every=2,compress=sign,fragments=2,delay=1") * HAS_MUON,
    "ddp,optimizer=adamw",
    Sometimes(),
    *("local-sgd,every=3", "choco,random-k=0.3", "choco,bits=3", "choco,bits=8", Anchored()),
]


@cache
def kinds(n):
    arcs = np.eye(n) + np.roll(np.eye(n), 1, axis=0) + np.eye(n)[:, [0]] * np.eye(n)[[0]]
    specs = [
        *(f"{family}:{n}" for family in ("line", "complete", "isolated", "exponential")),
        *(f"{family}:{n}" for family in ("one-peer-exp", "base", "random-matching", "equidyn")),
        *(f"line:{n},{option}" for option in ("drop=0.4", "local-steps=2", "steps=3")),
        *(f"line:{n},steps=3,chebyshev", f"star:{n},weights=best-constant"),
        *([f"line:{n},bulk=0.1"] if n > 2 else []),
    ]
    return [
        *map(eg.topology, specs),
        eg.topology(arcs / arcs.sum(axis=0), name="columns alone sum to 1"),
        eg.design.weights(f"line:{n}").gossip,
        eg.design.schedule(f"line:{n}", budget=0.7, objective="gap").gossip,
    ]


@cache
def cases(n):
    """D-SGD has all kinds of gossip, and the others have theirs spread over the three sizes."""
    found = []
    for (k, spec), (j, gossip) in product(enumerate(ALGORITHMS), enumerate(kinds(n))):
        (algorithm,) = algorithms(spec)
        with suppress(ValueError):
            own, due = algorithm.gossip(gossip), (k + j) % 3 == SIZES.index(n) or spec == "dsgd"
            if j == 0 or (own is gossip and due):
                found.append((algorithm, gossip, own))
    return found


def task(n):
    return PROBLEM.task(n, SEED, 1, np.dtype(float))


def step_size(t):
    return 0.2 * 0.9**t


def on_ranks(rank, n, algorithm, gossip):
    from eigengossip.torch.engine.rank import local_optimizers

    # The parameters are cut in two, so that they pass through the flat row.
    model = torch.nn.ParameterList(torch.tensor(task(n).start()[0]).split([5, 16]))
    (local,) = local_optimizers(model, Recipe(gossip, 0.2, 1, algorithm, weight_decay=DECAY))
    optimizer = egt.GossipOptimizer(
        model, local, gossip, algorithm=algorithm, seed=SEED, timeout=30
    )
    scheduler, path = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for t in range(ROUNDS):
        x = torch.cat(list(model)).detach()
        gradient = torch.tensor(task(n).gradients(x.numpy()[None].repeat(n, 0), t)[rank])
        model[0].grad, model[1].grad = gradient.split([5, 16])
        optimizer.step()
        scheduler.step()
        path.append(torch.cat(list(model)).detach().numpy())
    return path, optimizer.bytes_sent, optimizer.consensus_error()


@cache
def real(n):
    pairs = [case[:2] for case in cases(n)]
    return results(lambda rank: [on_ranks(rank, n, *pair) for pair in pairs], n)


@pytest.mark.parametrize("spec", ALGORITHMS, ids=lambda spec: algorithms(spec)[0].name)
@pytest.mark.parametrize("n", SIZES)
def test_ranks_follow_the_simulator(n, spec):
    own = [(k, case) for k, case in enumerate(cases(n)) if case[0].name == algorithms(spec)[0].name]
    assert own
    for k, (algorithm, _, gossip) in own:
        assert_follows(algorithm, gossip, [rank[k] for rank in real(n)])


def assert_follows(algorithm, gossip, ranks):
    n = gossip.n
    gossip = gossip.reseeded(gossip.seed + SEED)
    recipe = Recipe(gossip, 1, ROUNDS, algorithm, step_schedule(step_size), DECAY, SEED)
    engine = StepwiseEngine(task(n), recipe)
    paths, sent, errors = zip(*ranks, strict=True)
    counted = 0
    for t in range(ROUNDS):
        size, turn = engine.advance(1), recipe.traffic.turn(t)
        if turn is not None:
            weights = gossip.schedule.mixing(turn, gossip.seed)
            links = (
                n * (n - 1)
                if weights.rank
                else np.count_nonzero(weights.direct.toarray() * (1 - np.eye(n)))
            )
            counted += size * (2 * (n - 1) if recipe.parts.reduces else links * gossip.steps.count)
        assert_allclose(
            np.array(paths)[:, t],
            engine.parameters(),
            0,
            1e-10,
            err_msg=f"{algorithm.name} on {gossip.name}",
        )
    assert_allclose(errors, engine.parameters().var(axis=0).sum(), 1e-9, 1e-20)
    # CHOCO's packing into bits may add a byte or two to a message.
    slack = 0.11 * ("bits" in algorithm.name) + 1e-9
    assert np.mean(sent) == pytest.approx(counted / n, rel=slack)


PARTS = [
    [f"optimizer={name}" for name in ("sgd", "nesterov", "adamw")],
    ["every=1", "every=1,delay=1", "every=2", "every=3,fragments=2", "every=2,fragments=2,delay=2"],
    [f"outer={rule}" for rule in ("none", "local", "mixed")],
    [f"compress={name}" for name in ("none", "bfloat16", "int8", "int4", "int2", "top-k:0.3")],
]
OTHER_RULES = [
    *("tracking,optimizer=adam,every=2,compress=int4,fragments=2,delay=1", "choco,every=2"),
    *("push-sum,optimizer=momentum,compress=int8,delay=1", "exact-diffusion,compress=int8"),
    *("overlap,optimizer=adamw,every=2,compress=bfloat16", "quasi-global,every=3,delay=2"),
    *("relaysum,optimizer=adam,every=2", "local-sgd,every=2,outer=auto", "adam,compress=int4"),
    *("no-communication,every=2,outer=mixed", eg.algorithm(Anchored(), every=2, compress="int8")),
]


def test_combinations_of_parts_follow_the_simulator():
    """Each timing meets each outer rule and codec. Rules, optimisers and gossip take turns."""
    kinds = (
        "line:3",
        "one-peer-exp:3",
        "random-matching:3",
        "line:3,drop=0.4",
        "line:3,local-steps=2",
    )
    pairs = [(rule, kinds[(k + j) % 5]) for k, rule in enumerate(OTHER_RULES) for j in (0, 2)]
    pairs += [(rule, "line:3") for rule in OTHER_RULES[3:7:3]]  # which take nothing else
    ways, chance = [("all-reduce", "line:3"), *product(["dsgd"], kinds)], random.Random(0)
    for keys in product(*PARTS[1:]):
        rule, kind = chance.choice(ways)
        if keys[1:] == ("outer=mixed", "compress=int2"):  # Sparser gossip is refused as unstable.
            rule, kind = ways[0]
        pairs.append((",".join([rule, chance.choice(PARTS[0]), *keys]), kind))
    found = []
    for spec, kind in pairs:
        algorithm = eg.algorithm(spec)
        try:
            found.append((algorithm, algorithm.gossip(eg.topology(kind))))
        except ValueError:
            assert spec in OTHER_RULES
    ranks = results(lambda rank: [on_ranks(rank, 3, *pair) for pair in found], 3)
    for pair, *own in zip(found, *ranks, strict=True):
        assert_follows(*pair, own)


@pytest.mark.parametrize("model", ["logistic", "mlp"])
def test_train_makes_the_run_that_simulate_does(model, tmp_path):
    options = {
        "step_size": 0.1,
        "rounds": 12,
        "batch_size": 4,
        "evaluations": 3,
        "dtype": "float64",
    }
    options |= {"algorithm": "tracking", "step_schedule": "cosine,warmup=2", "weight_decay": 0.1}
    problem = {"logistic": eg.logistic, "mlp": egt.mlp}[model](l2=0.01, partition="dirichlet:0.5")
    (expected,) = eg.simulate("line:3,drop=0.2", problem, seeds=[5], **options).runs
    runs = results(
        lambda _: egt.train("line:3,drop=0.2", problem, seed=5, out=tmp_path, **options), 3
    )
    for run in runs:
        assert_allclose(run.curve, expected.curve, 0, 1e-10)
    weights = torch.load(tmp_path / "model.pt")
    task = (egt.on_device(problem, "cpu") if model == "logistic" else problem).task(
        1, 0, 1, np.dtype(float)
    )
    saved = task.measure(torch.cat([part.flatten() for part in weights.values()])[None], {})
    assert saved.train_loss == pytest.approx(expected.curve.final.train_loss, abs=1e-10)
    assert len((tmp_path / "curve.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("algorithm", "wire"), [("dsgd", torch.float64), ("bfloat16", torch.bfloat16)]
)
def test_a_large_model_is_mixed_to_its_last_number(algorithm, wire):
    rows = torch.randn(3, 600_001, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def work(rank):
        model = torch.nn.ParameterList([rows[0].clone()])
        local = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = egt.GossipOptimizer(model, local, "one-peer-exp:3", algorithm=algorithm)
        model[0].detach().copy_(rows[rank])
        optimizer.step()
        optimizer.step()
        return model[0].detach().numpy()

    expected = rows.numpy().copy()
    for t in range(2):
        sent = torch.tensor(expected).to(wire).double().numpy()
        expected += (eg.topology("one-peer-exp:3").matrix(t) - np.eye(3)) @ sent
    assert_allclose(results(work, 3), expected, 0, 1e-12)


def test_exact_diffusion_does_not_drift_in_float32():
    def work(rank):
        model = torch.nn.ParameterList([torch.full((64,), 100.0)])
        local = torch.optim.SGD(model.parameters(), 0.01)
        optimizer = egt.GossipOptimizer(model, local, "line:3", algorithm="exact-diffusion")
        for _ in range(1500):
            model[0].grad = model[0].detach() - (100 + torch.arange(64) / 7 * (rank - 1))
            optimizer.step()
        return model[0].detach().numpy()

    assert_allclose(results(work, 3), 100, atol=2e-3)
