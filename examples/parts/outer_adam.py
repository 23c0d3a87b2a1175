"""Adam as the outer step, without a correction of its bias, as in FedAdam (Reddi et al., 2021)."""

from dataclasses import dataclass

import eigengossip as eg


@dataclass(frozen=True)
class OuterAdam(eg.OuterStep):
    lr: float = 0.03
    beta1: float = 0.5
    beta2: float = 0.9
    epsilon: float = 0.01

    def start(self, x):
        return {"mean": 0 * x, "square": 0 * x}

    def direction(self, gradient, state, now):
        mean = self.beta1 * state["mean"] + (1 - self.beta1) * gradient
        square = self.beta2 * state["square"] + (1 - self.beta2) * gradient**2
        return mean / (square**0.5 + self.epsilon), {"mean": mean, "square": square}
