"""``--compile``, beside a script that is written for one model: on a GPU if there is one.

The script stacks the nodes' weights by hand and compiles its loss and AdamW. On a GPU it has
autocast, and its step is a CUDA graph. On a CPU all run in float32 on one core, at a smaller size.
"""

import numpy as np
import torch
from torch.nn import functional

import eigengossip as eg
from benchmarks.support.harness import (
    compare_times,
    fashion_mnist,
    print_table,
    seconds,
    use_one_core,
)
from eigengossip.simulation.engines.choice import start_engine
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch import gpt, on_device
from eigengossip.torch.engine.graphs import recorder

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
NODES, HEADS, STEP_SIZE, EVERY = 8, 4, 0.003, 10
#: Layers, width, context and batch size.
SIZES = [(4, 256, 256, 16)] if GPU else [(2, 48, 32, 4), (2, 128, 64, 4)]


@torch.compile(dynamic=False)
def summed_loss(weights, inputs, targets):
    positions, tokens, *blocks, last, output = weights
    n, batch, length = inputs.shape

    def dense(h, matrix, gain=None):
        return (h if gain is None else functional.layer_norm(h, h.shape[-1:]) * gain[:, None]) @ (
            matrix.mT
        )

    rows = inputs + 256 * torch.arange(n, device=DEVICE).view(n, 1, 1)
    h = (functional.embedding(rows, tokens.flatten(0, 1)) + positions[:, None]).flatten(1, 2)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
        for first, into, out, second, up, down in zip(*[iter(blocks)] * 6, strict=True):
            heads = dense(h, into, first).view(n * batch, length, 3, HEADS, -1)
            heads = heads.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
            h = h + dense(attended.transpose(1, 2).reshape_as(h), out)
            h = h + dense(functional.gelu(dense(h, up, second)), down)
        logits = dense(h, output, last)
    return n * functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


@torch.compile(dynamic=False)
def adamw(x, gradient, mean, square, t):
    t += 1
    mean.lerp_(gradient, 0.1), square.lerp_(gradient * gradient, 0.001)
    direction = mean / (1 - 0.9**t) / ((square / (1 - 0.999**t)).sqrt() + 1e-8)
    x -= STEP_SIZE * (direction + 0.01 * x)


class Script:
    """DiLoCo on a ring, from the task's weights and on its windows."""

    def __init__(self, problem, task, matrix):
        self.task, self.round, self.matrix = task, 0, torch.tensor(matrix, device=DEVICE).float()
        train, self.anchor = problem.data.train, task.start().expand(NODES, -1).clone()
        self.windows = [torch.tensor(it, device=DEVICE) for it in (train.held, train.targets)]
        self.x, self.momentum = self.anchor.clone(), torch.zeros_like(self.anchor)
        self.state = torch.zeros_like(self.x), torch.zeros_like(self.x), self.x.new_zeros(())
        self.shapes = [it.shape for it in task.node()[0].parameters()]
        self.examples = torch.tensor(task.minibatches(0, 1)["examples"][0], device=DEVICE)
        self.replay = recorder(DEVICE)(self.step) if GPU else self.step
        self.x.copy_(self.anchor), [it.zero_() for it in self.state]

    def step(self):
        parts = zip(self.x.split([it.numel() for it in self.shapes], 1), self.shapes, strict=True)
        weights = [it.view(NODES, *shape).detach().requires_grad_() for it, shape in parts]
        loss = summed_loss(weights, *(it[self.examples].long() for it in self.windows))
        gradient = torch.cat([it.flatten(1) for it in torch.autograd.grad(loss, weights)], 1)
        adamw(self.x, gradient, *self.state)

    def advance(self, rounds):
        drawn = self.task.minibatches(self.round, self.round + rounds)["examples"]
        for examples in torch.tensor(drawn, device=DEVICE):
            self.examples.copy_(examples)
            self.replay()
        progress = self.anchor - self.matrix @ self.x
        self.momentum.mul_(0.9).add_(progress)
        self.x.copy_(self.anchor.sub_(progress.add_(self.momentum, alpha=0.9), alpha=0.7))
        self.round += rounds

    def parameters(self):
        return self.x.numpy(force=True)


def finished(call, *arguments):
    call(*arguments)
    if GPU:
        torch.cuda.synchronize()


def language(layers, width, context, batch_size):
    shape = {"layers": layers, "width": width, "context": context, "device": DEVICE}
    ring, method = eg.topology(f"ring:{NODES}"), eg.algorithm("diloco", every=EVERY, outer="mixed")
    recipe = Recipe(ring, STEP_SIZE, 10**6, method, weight_decay=0.01, batch_size=batch_size)
    task, plain = start_engine(problem := gpt(**shape), recipe, threads=1)
    start, ways = plain.parameters(), [plain]

    def prepare():
        ways.append(start_engine(gpt(**shape, autocast=GPU, compile=True), recipe, threads=1)[1])
        ways[-1].advance(2 * EVERY)

    compiling = seconds(prepare)
    ways.append(script := Script(problem, task, ring.matrix().toarray()))
    plain.advance(2 * EVERY), script.advance(EVERY), script.advance(EVERY)
    moved = np.linalg.norm(plain.parameters() - start)
    for way in ways:
        assert (
            np.linalg.norm(way.parameters() - plain.parameters()) < (0.5 if GPU else 0.02) * moved
        )
    laps = compare_times({it: lambda it=it: finished(it.advance, EVERY) for it in ways})
    cells = (f"{1000 * it / EVERY:.1f}" for it in laps.values())
    return f"{problem.size.parameters:,}", *cells, f"{compiling:.0f}"


def linear(name, nodes=20_000 if GPU else 2_000):
    recipe = Recipe(eg.topology(f"ring:{nodes}"), 0.01, 10**6, eg.algorithm(name), batch_size=1)
    problems = (on_device(eg.logistic(fashion_mnist()), DEVICE, compile=it) for it in (False, True))
    engines = [start_engine(it, recipe, threads=1)[1] for it in problems]
    source, target = torch.ones(2, *engines[0].parameters().shape, device=DEVICE)
    calls = {it: lambda it=it: finished(it.advance, 4) for it in engines}
    copying = {"copy": lambda: [finished(target.copy_, source) for _ in range(4)]}
    *laps, copy = compare_times(calls | copying, 5).values()
    return f"`{name}`", *(f"{it / copy:.1f}" for it in laps)


if __name__ == "__main__":
    if not GPU:
        use_one_core()
        torch.set_num_threads(1)
    header = "Parameters", "Plain, ms", "`--compile`, ms", "The script, ms", "Seconds to compile"
    print_table(header, (language(*size) for size in SIZES))
    header = "Logistic regression on a ring", "Plain, copies", "`--compile`, copies"
    print_table(header, map(linear, ["dsgd", "tracking"]))
