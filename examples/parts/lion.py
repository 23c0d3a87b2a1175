"""Lion (Chen et al., 2023), as each node's optimiser."""

from dataclasses import dataclass

import torch

import eigengossip as eg


@dataclass(frozen=True)
class Lion(eg.Optimizer):
    beta1: float = 0.9
    beta2: float = 0.99

    def start(self, x):
        return {"mean": 0 * x}

    def direction(self, gradient, state, now):
        ahead, mean = (torch.lerp(gradient, state["mean"], it) for it in (self.beta1, self.beta2))
        return torch.sign(ahead), {"mean": mean}

    def step_sizes(self, for_sgd):
        return [0.0003, 0.001, 0.003, 0.01]
