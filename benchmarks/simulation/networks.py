"""A whole round of D-SGD on LeNet, against the ways that one would write it by hand.

25 nodes on a ring train on Fashion-MNIST in float32, on one core. Every contender gathers the same
minibatches, takes the gradients, updates and mixes, and must arrive at the same parameters.
"""

import copy
from itertools import count

import numpy as np
import torch
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import eigengossip as eg
from benchmarks.support.harness import compare_times, fashion_mnist, print_table, use_one_core
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch import lenet

NODES, STEP_SIZE, LAPS = 25, 0.01, 11
ROUNDS_PER_LAP = {1: 10, 8: 4, 32: 2}  # by batch size


class ByHand:
    """What the contenders share: the data as tensors, and minibatches that are drawn already."""

    def __init__(self, module, data, minibatches, matrix):
        self.images = torch.tensor(data.train.stored)[:, None]
        self.labels = torch.tensor(data.train.targets)
        self.minibatches, self.rounds, self.matrix = minibatches, count(), matrix
        self.prepare(copy.deepcopy(module))

    def advance(self, rounds):
        for _ in range(rounds):
            examples = self.minibatches[next(self.rounds)]
            self.step(self.images[examples] / 255, self.labels[examples])


class Loop(ByHand):
    """A module and an optimiser for each node, on views of one matrix that is mixed sparsely."""

    def prepare(self, module):
        self.x = parameters_to_vector(module.parameters()).detach().repeat(NODES, 1)
        self.modules = [copy.deepcopy(module) for _ in range(NODES)]
        for row, own in zip(self.x, self.modules, strict=True):
            torch.nn.utils.vector_to_parameters(row, own.parameters())
        self.optimisers = [torch.optim.SGD(own.parameters(), STEP_SIZE) for own in self.modules]

    def step(self, images, labels):
        for node, (module, optimiser) in enumerate(zip(self.modules, self.optimisers, strict=True)):
            optimiser.zero_grad()
            cross_entropy(module(self.laid_out(images[node])), labels[node]).backward()
            optimiser.step()
        self.x.copy_(self.matrix @ self.x)

    def laid_out(self, images):
        return images

    def parameters(self):
        return self.x.numpy()


class ChannelsLastLoop(Loop):
    """The loop, with the memory format that PyTorch recommends for convolutions on a CPU."""

    def laid_out(self, images):
        return torch.empty_like(images, memory_format=torch.channels_last).copy_(images)


class Vmap(ByHand):
    """PyTorch's recipe for ensembles."""

    def prepare(self, module):
        def loss(weights, images, labels):
            return cross_entropy(functional_call(module, weights, images), labels)

        self.weights = torch.func.stack_module_state([module] * NODES)[0]
        self.gradients = vmap(grad(loss))

    @torch.no_grad()
    def step(self, images, labels):
        for name, gradient in self.gradients(self.weights, images, labels).items():
            moved = self.weights[name].add(gradient, alpha=-STEP_SIZE)
            self.weights[name] = (self.matrix @ moved.flatten(1)).view(moved.shape)

    def parameters(self):
        return torch.cat([weight.flatten(1) for weight in self.weights.values()], 1).numpy()


class OneModel(ByHand):
    """The limit: one model's step on all the nodes' images, in channels-last, with no gossip."""

    def prepare(self, module):
        self.module = module.to(memory_format=torch.channels_last)
        self.optimiser = torch.optim.SGD(module.parameters(), STEP_SIZE)

    def step(self, images, labels):
        self.optimiser.zero_grad()
        cross_entropy(self.module(images.flatten(0, 1)), labels.flatten()).backward()
        self.optimiser.step()


def compare(problem, data, batch_size):
    gossip, rounds = eg.topology(f"ring:{NODES}"), ROUNDS_PER_LAP[batch_size]
    total = 1 + (LAPS + 1) * rounds
    task = problem.task(NODES, 0, batch_size, np.dtype(np.float32))
    minibatches = torch.from_numpy(task.minibatches(0, total)["examples"])
    matrix = torch.from_numpy(gossip.matrix().toarray()).float().to_sparse()
    shared = problem.factory.build(0, torch.empty(0)), data, minibatches, matrix
    engine = task.engine(Recipe(gossip, STEP_SIZE, total), threads=1)
    rivals = [kind(*shared) for kind in (Loop, ChannelsLastLoop, Vmap)]
    contenders = [engine, *rivals, OneModel(*shared)]

    # Later on, a ReLU that rounding has flipped sets the trajectories slightly apart.
    start = engine.parameters()
    for contender in contenders:
        contender.advance(1)
    require_equal(engine, rivals, start, 1e-3)
    laps = compare_times({c: lambda c=c: c.advance(rounds) for c in contenders}, LAPS)
    require_equal(engine, rivals, start, 0.1)

    ours, *others = (1e3 * lap / rounds for lap in laps.values())
    return batch_size, engine.name, f"{ours:.1f}", *(f"{t:.1f} ({t / ours:.2f}x)" for t in others)


def require_equal(engine, rivals, start, tolerance):
    ours = engine.parameters()
    for rival in rivals:
        error = np.linalg.norm(rival.parameters() - ours) / np.linalg.norm(ours - start)
        assert error < tolerance, f"{type(rival).__name__} is off by {error:.1e} of the way moved"


def main():
    use_one_core()
    torch.set_num_threads(1)
    data = fashion_mnist()
    problem = lenet(data)
    print(f"LeNet on ring:{NODES}: ms a round, and as a multiple of eigengossip's\n")
    header = "batch", "engine", "eigengossip", "loop", "channels-last loop", "vmap", "one model"
    print_table(header, (compare(problem, data, size) for size in ROUNDS_PER_LAP))


if __name__ == "__main__":
    main()
