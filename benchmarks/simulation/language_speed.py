"""A whole round of ``diloco`` on 16 small language models, against a loop with fused AdamW.

Both run in float32 on one core, on the same windows, and must arrive at the same parameters.
"""

import copy

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import eigengossip as eg
from benchmarks.support.harness import compare_times, print_table, use_one_core
from eigengossip.simulation.engines.choice import start_engine
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch import gpt

NODES, STEP_SIZE, EVERY, LAPS = 16, 0.003, 5, 15
#: Width, context and batch size.
SIZES = (48, 32, 1), (48, 32, 4), (48, 32, 8), (64, 64, 1), (64, 64, 4)


class Loop:
    """A module and a fused AdamW for each node, on views of one matrix."""

    def __init__(self, problem, task, matrix):
        module, self.task, self.matrix, self.round = task.node()[0], task, matrix, 0
        self.windows = [
            torch.tensor(a) for a in (problem.data.train.held, problem.data.train.targets)
        ]
        self.x = parameters_to_vector(module.parameters()).detach().repeat(NODES, 1)
        self.anchor, self.momentum = self.x.clone(), torch.zeros_like(self.x)
        self.modules = [copy.deepcopy(module) for _ in range(NODES)]
        for row, own in zip(self.x, self.modules, strict=True):
            vector_to_parameters(row, own.parameters())
        self.optimizers = [
            torch.optim.AdamW(own.parameters(), STEP_SIZE, fused=True) for own in self.modules
        ]

    def advance(self, rounds):
        """Take the local steps, and then the outer one."""
        for examples in self.task.minibatches(self.round, self.round + rounds)["examples"]:
            inputs, targets = (part[examples].long() for part in self.windows)
            for node, (module, local) in enumerate(zip(self.modules, self.optimizers, strict=True)):
                cross_entropy(
                    module(inputs[node]).flatten(0, 1), targets[node].flatten()
                ).backward()
                local.step()
                local.zero_grad()
        progress = self.anchor - self.matrix @ self.x
        self.momentum.mul_(0.9).add_(progress)
        self.x.copy_(self.anchor.sub_(progress.add_(self.momentum, alpha=0.9), alpha=0.7))
        self.round += rounds


def compare(width, context, batch_size):
    problem, gossip = gpt(width=width, context=context), eg.topology(f"hypercube:{NODES}")
    method = eg.algorithm("diloco", every=EVERY)
    recipe = Recipe(gossip, STEP_SIZE, 10**6, method, weight_decay=0.01, batch_size=batch_size)
    task, engine = start_engine(problem, recipe, threads=1)
    loop = Loop(problem, task, torch.tensor(gossip.matrix().toarray()).float())
    start = engine.parameters()
    for contender in (engine, loop):
        contender.advance(EVERY)
    moved = np.linalg.norm(engine.parameters() - start)
    assert np.linalg.norm(loop.x.numpy() - engine.parameters()) < 0.01 * moved
    laps = compare_times({c: lambda c=c: c.advance(EVERY) for c in (engine, loop)}, LAPS)
    ours, theirs = (1e3 * lap / EVERY for lap in laps.values())
    size = f"{problem.size.parameters:,}"
    return size, context, batch_size, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"


if __name__ == "__main__":
    use_one_core()
    torch.set_num_threads(1)
    header = (
        "Parameters",
        "Context",
        "Batch",
        "eigengossip, ms",
        "The loop, ms",
        "Share of its time",
    )
    print_table(header, (compare(*size) for size in SIZES))
