"""How far linearising about a centralised run carries for a perceptron on the digits.

The Hessian's spectrum, as the noise and the pulls see it, comes from Lanczos on its products with
vectors. ``forecast`` does not offer this, and these figures are the reason.
"""

from functools import partial
from itertools import product

import numpy as np
import torch
from harness import print_table, use_one_core
from torch import nn
from torch.func import functional_call, grad, jvp, vmap

import eigengossip as eg
from eigengossip.torch import problem

N, BATCH, ROUNDS, SEEDS, PROBES, ITERATIONS = 16, 4, 400, 12, 16, 10
SPECS, RUNS = ("ring:16", "hypercube:16"), 4
DATA = eg.load_data("digits")
INPUTS = torch.tensor(DATA.train.features(), dtype=torch.float32).flatten(1)
LABELS = torch.tensor(DATA.train.targets).long()


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def loss(model, x, rows):
    shapes = dict(model.named_parameters())
    pieces = zip(shapes.items(), x.split([it.numel() for it in shapes.values()]), strict=True)
    weights = {name: piece.view_as(like) for (name, like), piece in pieces}
    return nn.functional.cross_entropy(functional_call(model, weights, INPUTS[rows]), LABELS[rows])


def measure(product, v):
    """Return the curvatures that a vector has a part in, and the squares of those parts."""
    basis, images = [v / v.norm()], []
    for _ in range(ITERATIONS):
        images.append(product(basis[-1]))
        rest, known = images[-1], torch.stack(basis)
        for _ in range(2):
            rest = rest - known.T @ (known @ rest)
        basis.append(rest / rest.norm())
    values, vectors = torch.linalg.eigh(torch.stack(basis[:-1]) @ torch.stack(images).T)
    return values.clamp(min=0).numpy(), (vectors[0] * v.norm()).square().numpy()


def predicted(partition, step_size, seed):
    """Return the excess loss and the consensus error on each topology, from one run."""
    torch.manual_seed(seed)
    model, everything = perceptron(), torch.arange(len(LABELS))
    x, gradient = (
        nn.utils.parameters_to_vector(model.parameters()).detach(),
        grad(partial(loss, model)),
    )
    for rows in torch.randint(len(LABELS), (ROUNDS, N * BATCH)):
        x = x - step_size * gradient(x, rows)
    each = vmap(gradient, (None, 0))(x, everything[:, None])
    shares = eg.partition(partition).deal(DATA.train.targets, N, seed)
    held = [each[shares.of(node)] for node in range(N)]
    pulls = torch.stack([it.mean(0) for it in held])
    within = torch.cat([it - it.mean(0) for it in held])
    noise = torch.randn(PROBES, len(within)) @ within / (len(within) * BATCH * PROBES) ** 0.5
    curved = partial(measure, lambda v: jvp(partial(gradient, rows=everything), (x,), (v,))[1])
    found = np.zeros((len(SPECS), 2))
    for rows, steady in (noise, False), ((pulls - pulls.mean(0)) / (N - 1) ** 0.5, True):
        for h, parts in (curved(v) for v in rows if v.norm() > 1e-5):
            for total, spec in zip(found, SPECS, strict=True):
                kept = (lam := eg.eigenvalues(spec)[1:, None]) * (1 - step_size * h)
                gains = (step_size * lam) ** 2 / ((1 - kept) ** 2 if steady else 1 - kept**2)
                total += np.array([h / 2, np.ones_like(h)]) @ (gains.sum(0) * parts) / N
    return found


def rows():
    for partition, step_size in product(("shared", "dirichlet:0.3"), (0.03, 0.1, 0.3)):
        ours = np.mean([predicted(partition, step_size, seed) for seed in range(RUNS)], axis=0)
        settings = {"rounds": ROUNDS, "batch_size": BATCH, "seeds": SEEDS, "evaluations": 1}
        task = problem(perceptron, DATA, partition=partition)
        sweep, cells = eg.simulate(list(SPECS), task, step_size=step_size, **settings), []
        for own, runs in zip(ours, sweep.best_runs(), strict=True):
            finals = (run.curve.final for run in runs)
            seen = np.array([[it.node_loss - it.train_loss, it.consensus_error] for it in finals])
            ratios, errors = own / seen.mean(0), seen.std(0, ddof=1) / seen.mean(0) / SEEDS**0.5
            cells += [f"{a:.2f} ± {abs(a * b):.2f}" for a, b in zip(ratios, errors, strict=True)]
        yield f"`{partition}`", step_size, *cells


if __name__ == "__main__":
    use_one_core()
    names = [f"`{spec}`: {it}" for spec in SPECS for it in ("excess loss", "consensus error")]
    print_table(["Partition", "Step size", *names], rows())
