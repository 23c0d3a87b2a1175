"""The fused kernel beside its peers: a ring of 200, MNIST, logistic, batch 1, one core.

Every contender trains on the same minibatches, and must end at the same parameters.
"""

from functools import partial

import numpy as np

import eigengossip as eg
from benchmarks.support.harness import compare_times, mnist, print_table, use_one_core
from eigengossip.simulation.engines.fused import FusedEngine
from eigengossip.simulation.recipe import Recipe

NODES, ROUNDS, STEP, CLASSES = 200, 200, 0.05, 10
LOOP_ROUNDS = 10  # A loop over nodes is too slow for more.


def with_numpy(features, labels, examples, matrix):
    x = np.zeros((NODES, CLASSES, features.shape[1]), np.float32)
    update, nodes = np.empty_like(x), np.arange(NODES)
    for batch in examples:
        a = features[batch]
        outputs = np.matmul(x, a[:, :, None])[:, :, 0]
        residuals = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        residuals /= residuals.sum(axis=1, keepdims=True)
        residuals[nodes, labels[batch]] -= 1
        x -= np.einsum("nk,nd->nkd", STEP * residuals, a, out=update)
        x = (matrix @ x.reshape(NODES, -1)).reshape(x.shape)
    return x


def with_jax(features, labels, examples, matrix, mixing):
    import jax
    import jax.numpy as jnp

    neighbours, weights = matrix.indices.reshape(NODES, 3), matrix.data.reshape(NODES, 3)

    def mix(x):
        if mixing == "rolls":
            return (x + jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0)) / 3
        if mixing == "slices":
            padded = jnp.concatenate([x[-1:], x, x[:1]])
            return (padded[:-2] + padded[1:-1] + padded[2:]) / 3
        return sum(weights[:, k, None, None] * x[neighbours[:, k]] for k in range(3))

    @jax.jit
    def train(features, labels, examples):
        def one_round(x, batch):
            a = features[batch]
            outputs = jnp.einsum("nkd,nd->nk", x, a)
            residuals = jax.nn.softmax(outputs) - jax.nn.one_hot(labels[batch], CLASSES)
            return mix(x - STEP * residuals[:, :, None] * a[:, None]), None

        return jax.lax.scan(one_round, jnp.zeros((NODES, CLASSES, features.shape[1])), examples)[0]

    arguments = jax.device_put((features, labels, examples))
    return lambda: train(*arguments).block_until_ready()


def with_torch(features, labels, examples, matrix):
    import torch

    features, labels = torch.from_numpy(features), torch.from_numpy(labels)
    x = torch.zeros(NODES, CLASSES, features.shape[1])
    mixing = torch.from_numpy(matrix.toarray()).to_sparse()
    for batch in examples.tolist():
        for node, example in enumerate(batch):
            model = x[node].detach().requires_grad_()
            loss = torch.nn.functional.cross_entropy(model @ features[example], labels[example])
            x[node].sub_(torch.autograd.grad(loss, model)[0], alpha=STEP)
        x = torch.sparse.mm(mixing, x.view(NODES, -1)).view(x.shape)
    return x.numpy()


def main():
    use_one_core()
    data, gossip = mnist(), eg.topology(f"ring:{NODES}")
    task = eg.logistic(data).task(NODES, 0, 1, np.dtype("float32"))
    features = np.pad(data.train.features(), [(0, 0), (0, 1)], constant_values=1)
    examples, matrix = task.minibatches(0, ROUNDS)[:, :, 0], gossip.matrix().astype(np.float32)
    inputs = features, data.train.targets.astype(np.int64)

    def fused(rounds, gossip=gossip):
        engine = FusedEngine(task, Recipe(gossip, STEP, rounds))
        engine.advance(rounds)
        return engine.parameters()

    contenders = {
        "eigengossip": (partial(fused, ROUNDS), ROUNDS),
        **{
            f"JAX `jit` + `scan`, mixing by {how}": (
                with_jax(*inputs, examples, matrix, how),
                ROUNDS,
            )
            for how in ("rolls", "slices", "gathers")
        },
        "NumPy, CSR matrix": (partial(with_numpy, *inputs, examples, matrix), ROUNDS),
        "PyTorch, a loop over nodes": (
            partial(with_torch, *inputs, examples[:LOOP_ROUNDS], matrix),
            LOOP_ROUNDS,
        ),
    }
    for call, rounds in contenders.values():
        np.testing.assert_allclose(np.reshape(call(), (NODES, -1)), fused(rounds), atol=1e-4)
    dense = eg.topology(gossip, bulk=0.9)
    contenders[f"eigengossip on the dense `{dense.name}`"] = partial(fused, ROUNDS, dense), ROUNDS
    state = fused(1)
    spare = state.copy()
    contenders["Copying the state once"] = (
        lambda: [np.copyto(spare, state) for _ in range(ROUNDS)],
        ROUNDS,
    )
    times = compare_times({name: call for name, (call, _) in contenders.items()})
    each = {name: times[name] / rounds for name, (_, rounds) in contenders.items()}
    rows = ((name, f"{1e3 * t:.3g}", f"{t / each['eigengossip']:.2f}") for name, t in each.items())
    print_table(["", "ms a round", "Relative to eigengossip"], rows)


if __name__ == "__main__":
    main()
