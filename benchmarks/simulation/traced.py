"""Every algorithm beside the same in JAX: a ring of 200, MNIST, logistic, batch 1, one core.

Both train on the same minibatches, and must end at the same parameters. JAX gets the quicker of two
ways to mix. RelaySum runs on a line.
"""

import sys
from functools import partial

import numpy as np

import eigengossip as eg
from benchmarks.support.harness import compare_times, mnist, print_table, use_one_core
from eigengossip.simulation.engines.choice import start_engine
from eigengossip.simulation.recipe import Recipe

NODES, ROUNDS, STEP, CLASSES, EVERY = 200, 100, 0.003, 10, 50


class SharedMomentum(eg.Algorithm):
    """A user's own: the neighbours' momenta are averaged too."""

    def start(self, x):
        return {"momentum": 0 * x}

    def step(self, x, gradient, state, now):
        momentum = 0.9 * state["momentum"] + gradient
        x, momentum = now.mix(now.descend(x, momentum), momentum)
        return x, {"momentum": momentum}


def in_jax(name, mix):
    """Return an algorithm's state at the start and its step, and any step of every 50th round."""
    import jax.numpy as jnp

    zero = jnp.zeros((NODES, CLASSES, 785))

    def momentum(g, x, m):
        return mix(x - STEP * (m := 0.9 * m + g)), m

    def tracking(g, x, c):
        return mix(x - STEP * (c + g)), mix(c + g) - g

    def diffusion(g, x, c):
        h = x - STEP * g
        return (x := (mix(h + c) + h + c) / 2), x - h

    def shared(g, x, m):
        return mix(x - STEP * (m := 0.9 * m + g)), mix(m)

    def quasi_global(g, x, m):
        return (y := mix(x - STEP * (g + 0.9 * m))), 0.9 * m + 0.1 / STEP * (x - y)

    def adam(g, x, m, v, t, mix=mix, decay=0):
        m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, t + 1
        direction = m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)
        return mix((1 - STEP * decay) * x - STEP * direction), m, v, t

    def outer(y, anchor, m):
        m = 0.9 * m + (d := anchor - mix(y))
        return (x := anchor - 0.7 * (d + 0.9 * m)), x, m

    def push_sum(g, x, mass):
        return mix(mass * x - STEP * g) / mix(mass), mix(mass)

    def bfloat16(g, x):
        sent = (y := x - STEP * g).astype(jnp.bfloat16).astype(y.dtype)
        return (y + mix(sent) - sent,)

    def relay(own, left, right):
        none = jnp.zeros_like(own[:1])
        left, right = (own + left)[:-1], (own + right)[1:]
        left, right = jnp.concatenate([none, left]), jnp.concatenate([right, none])
        return own + left + right, left, right

    def relaysum(g, x, left, right, *counts):
        total, left, right = relay(x - STEP * g, left, right)
        count, *counts = relay(jnp.ones_like(counts[0]), *counts)
        return total / count, left, right, *counts

    column, local = zero[:, :1, :1], partial(adam, mix=lambda x: x, decay=0.01)
    return {
        "momentum": ((zero, zero), momentum, None),
        "tracking": ((zero, zero), tracking, None),
        "exact-diffusion": ((zero, zero), diffusion, None),
        "SharedMomentum": ((zero, zero), shared, None),
        "quasi-global": ((zero, zero), quasi_global, None),
        "adam": ((zero, zero, zero, 0.0), adam, None),
        "diloco": ((zero, zero, zero, 0.0), local, outer),
        "overlap": ((zero,), lambda g, x: (mix(x) - STEP * g,), None),
        "push-sum": ((zero, column + 1), push_sum, None),
        "bfloat16": ((zero,), bfloat16, None),
        "relaysum": ((zero, zero, zero, column, column), relaysum, None),
    }[name]


def with_jax(name, how, *data):
    import jax
    import jax.numpy as jnp

    def mix(x):
        if how == "rolls":
            return (x + jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0)) / 3
        padded = jnp.concatenate([x[-1:], x, x[:1]])
        return (padded[:-2] + padded[1:-1] + padded[2:]) / 3

    @jax.jit
    def train(features, labels, examples):
        start, step, outer = in_jax(name, mix)

        def one_round(state, batch):
            outputs = jnp.einsum("nkd,nd->nk", state[0], a := features[batch])
            residuals = jax.nn.softmax(outputs) - jax.nn.one_hot(labels[batch], CLASSES)
            return step(residuals[:, :, None] * a[:, None], *state), None

        def one_exchange(states, batches):
            y, *inner = jax.lax.scan(one_round, states[0], batches)[0]
            x, *kept = outer(y, *states[1])
            return ((x, *inner), tuple(kept)), None

        if not outer:
            return jax.lax.scan(one_round, start, examples)[0][0]
        exchanges = examples.reshape(-1, EVERY, NODES)
        return jax.lax.scan(one_exchange, (start, start[:2]), exchanges)[0][0][0]

    arguments = jax.device_put(data)
    return lambda: train(*arguments).block_until_ready()


#: Each algorithm, and the vectors that it keeps, the parameters included.
KEPT = {"momentum": 2, "tracking": 2, "exact-diffusion": 2, SharedMomentum(): 2, "quasi-global": 2}
KEPT |= {"adam": 3, "diloco": 3, "overlap": 1, "push-sum": 1, "bfloat16": 1, "relaysum": 3}


def rows():
    problem = eg.logistic(data := mnist())
    features = np.pad(data.train.features(), [(0, 0), (0, 1)], constant_values=1)
    examples = problem.task(NODES, 0, 1, np.dtype("float32")).minibatches(0, ROUNDS)[:, :, 0]
    state = np.ones((2, NODES, CLASSES * 785), np.float32)
    for given, kept in KEPT.items():
        name = (algorithm := eg.algorithm(given)).name
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        gossip = eg.topology(f"{'line' if name == 'relaysum' else 'ring'}:{NODES}")
        recipe = Recipe(gossip, STEP, 10**6, algorithm, weight_decay=0.01 * (name == "diloco"))
        (engine := start_engine(problem, recipe, 1)[1]).advance(ROUNDS)
        inputs = features, data.train.targets, examples
        calls = {how: with_jax(name, how, *inputs) for how in ("rolls", "slices")}
        ours, theirs = engine.parameters(), np.reshape(calls["rolls"](), (NODES, -1))
        assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(ours), name
        calls["ours"] = partial(engine.advance, ROUNDS)
        calls["copy"] = lambda: [np.copyto(*state) for _ in range(ROUNDS)]
        times = compare_times(calls, 3)
        own, jax = times["ours"], min(times["rolls"], times["slices"])
        cells = [f"{1e3 * each / ROUNDS:.2f}" for each in (own, jax)]
        yield f"`{name}`", *cells, f"{jax / own:.1f}x", f"{own / times['copy'] / kept:.1f}"


if __name__ == "__main__":
    use_one_core()
    print_table(["", "ms a round", "In JAX", "Against JAX", "Copies for each vector"], rows())
