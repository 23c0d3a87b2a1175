"""A network on given nodes: its gradients and its metrics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eigengossip.algorithms.rows import within
from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import Tensors
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.partitions import Shares, sampled
from eigengossip.problems.task import DIVERGED, split_sample
from eigengossip.torch.data.on_device import DeviceSplit
from eigengossip.torch.engine.choice import SimulatedTask
from eigengossip.torch.engine.replicas import Replicas
from eigengossip.torch.generators import forked_state, reseed
from eigengossip.torch.models.losses import Loss, accuracy, averaged

#: Pairs of a node and an example that estimate the node loss, and the fewest examples.
NODE_LOSS_PAIRS, _FEWEST_SAMPLED = 8192, 32
_QUICK_SAMPLE = 2048  # examples


@dataclass(eq=False)
class NeuralTask(SimulatedTask):
    """A `NeuralProblem` partitioned among nodes.

    Attributes
    ----------
    evaluated
        The most examples of a split that an evaluation reads, or None for all.
    weights
        Those of the training examples in the loss, or None if all are 1.
    block
        How many examples pass through the model at once in an evaluation.
    """

    replicas: Replicas
    loss: Loss
    l2: float
    classifies: bool
    train: DeviceSplit
    test: DeviceSplit
    evaluated: int | None
    shares: Shares
    weights: Array | None
    batch_size: int
    block: int
    seed: int
    device: torch.device
    dtype: np.dtype[Any]

    def __post_init__(self) -> None:
        self.n, self.layout = len(self.shares.sizes), self.replicas.layout
        self.compile = self.replicas.compile
        self.method = "loop" if self.replicas.stack is None else "stacked"

    def start(self) -> Tensor:
        """Return the module's parameters on every node."""
        return self.replicas.start(self.n)

    def buffers(self) -> Tensors:
        """Return the module's buffers on every node."""
        return self.replicas.buffers(self.n)

    def minibatches(self, start: int, stop: int) -> dict[str, Array]:
        """Draw the examples that a linear model would."""
        examples = self.shares.minibatches(self.seed, np.arange(start, stop), self.batch_size)
        return self.with_scales(self.shares, self.train.minibatches(examples, self.seed, start))

    def differentiate(self, x: Tensor, buffers: Tensors, minibatch: Tensors, out: Tensor) -> None:
        """Add each node's gradient on its minibatch."""
        self.replicas.add_gradients(out, self.loss, x, buffers, *self.train.load(minibatch))
        if "scales" in minibatch:
            out.mul_(minibatch["scales"][:, None])
        if self.l2:
            out.add_(x, alpha=self.l2)

    def node(self) -> tuple[nn.Module, Callable[[Tensors], None]]:
        """Return the module itself."""
        module = self.replicas.module
        forward = torch.compile(module) if self.compile else module

        @torch.enable_grad()
        def backward(minibatch: Tensors) -> None:
            inputs, targets = self.train.load(minibatch)
            with self.replicas.casting(self.device):
                loss = self.loss(forward(inputs[0]), targets[0]).mean()
            loss = loss * minibatch["scales"][0] if "scales" in minibatch else loss
            if self.l2:
                loss = loss + self.l2 / 2 * sum(p.square().sum() for p in module.parameters())
            loss.backward()

        return module, backward

    def measure(self, x: Tensor, buffers: Tensors) -> Metrics:
        """Measure the parameters, in evaluation mode.

        The node loss is the train loss plus the nodes' excess over the mean model on a sample. All
        nodes see the same sample, so the terms that are linear in their offsets cancel, and those
        would be most of its noise.
        """
        mean = _mean(x), {name: _mean(buffer) for name, buffer in buffers.items()}
        consensus_error = float((x - mean[0]).square_().sum(1).double().mean())
        penalty = self.l2 / 2
        train_loss = sum(
            w * self._score(self.loss, *mean, self.train, own) for w, own in self._weighted_examples
        )
        train_loss += penalty * float(mean[0].double().square().sum())
        excess = 0.0
        if consensus_error or any((buffers[name] != b).any() for name, b in mean[1].items()):
            own = self._score(self.loss, x, buffers, self.train, self._sample)
            excess = own - self._score(self.loss, *mean, self.train, self._sample)
        test_loss = hits = math.nan
        if self.test is not self.train:
            tested = self._evaluated(self.test)
            test_loss, hits = self._scores(self._loss_and_accuracy, *mean, self.test, tested)
        node_loss = train_loss + excess + penalty * consensus_error
        return Metrics(train_loss, node_loss, consensus_error, hits, test_loss)

    def evaluate_quickly(self, state: dict[str, Array], metric: str) -> float:
        """Score each node on its part of the sample, one at a time."""
        split, score = (self.train, self.loss) if metric == "node_loss" else (self.test, accuracy)
        count = min(_QUICK_SAMPLE, max(self.n, (self.evaluated or 4 * _QUICK_SAMPLE) // 4))
        weights = self.weights if metric == "node_loss" else None
        alone = replace(self, replicas=Replicas(self.replicas.module))
        with forked_state(self.device):
            x, buffers = self._on_device(state)
            scores = [
                alone._score(
                    score, x[[k]], {name: b[[k]] for name, b in buffers.items()}, split, own
                )
                for k, own in enumerate(split_sample(len(split), self.n, count, weights))
            ]
            penalty = self.l2 / 2 * float(x.square().sum()) if metric == "node_loss" else 0
        return (sum(scores) + penalty) / self.n

    def gradient_norm(self, state: dict[str, Array]) -> float:
        """Return that of the train loss at the mean model, which is in evaluation mode."""
        with forked_state(self.device), torch.enable_grad():
            x, buffers = self._on_device(state)
            x, buffers = _mean(x).requires_grad_(), {k: _mean(v) for k, v in buffers.items()}
            total, alone = self.l2 * x.detach(), Replicas(self.replicas.module)
            for weight, examples in self._weighted_examples:
                for inputs, targets in self.train.blocks(examples, self.block):
                    loss = alone.scores(averaged(self.loss), x, buffers, inputs, targets).sum()
                    total += weight * len(inputs) / len(examples) * torch.autograd.grad(loss, x)[0]
            return float(total.norm())

    def node_accuracy(self, state: dict[str, Array]) -> float:
        """Return the mean over nodes of their own model's accuracy on the test set."""
        if not self.classifies or self.test is self.train:
            raise ValueError("it needs classes and a test set")
        with forked_state(self.device):
            return self._score(
                accuracy, *self._on_device(state), self.test, self._evaluated(self.test)
            )

    def loss_ceiling(self) -> float:
        """Scale the ceiling to the loss at the start."""
        with forked_state(self.device, threads=1):
            x, buffers = self.replicas.start(1), self.replicas.buffers(1)
            first = self._score(self.loss, x, buffers, self.train, self._sample[:_FEWEST_SAMPLED])
            return DIVERGED * max(1.0, abs(first) + self.l2 / 2 * float(x.square().sum()))

    @cached_property
    def _sample(self) -> Indices:
        """The examples on which the nodes are measured, the same for every seed and round."""
        order = draws.permutation(len(self.train), 0, Purpose.EVALUATION)
        pairs = min(NODE_LOSS_PAIRS, self.evaluated or NODE_LOSS_PAIRS)
        count = max(min(_FEWEST_SAMPLED, pairs // 4 + 1), pairs // self.n)
        return order[:count] if self.weights is None else sampled(self.weights, np.arange(count))

    @cached_property
    def _weighted_examples(self) -> list[tuple[float, Indices]]:
        """Sets of examples, each with the weight of its mean loss in the train loss."""
        if self.weights is None:
            return [(1.0, self._evaluated(self.train))]
        if self.evaluated and self.evaluated < len(self.shares.order):
            return [(1.0, sampled(self.weights, np.arange(self.evaluated)))]
        scales = np.ones(self.n) if self.shares.scales is None else self.shares.scales
        return [(float(scales[node]) / self.n, self.shares.of(node)) for node in range(self.n)]

    def _on_device(self, state: dict[str, Array]) -> tuple[Tensor, Tensors]:
        """Return the parameters and the buffers in an engine's state."""
        x, buffers = state["x"], within(state, "buffer.")
        placed = {name: torch.tensor(rows, device=self.device) for name, rows in buffers.items()}
        return torch.tensor(x, device=self.device), placed

    def _evaluated(self, split: DeviceSplit) -> Indices:
        """Return all of a split's examples, or as many as are read, at even distances."""
        count = min(len(split), self.evaluated or len(split))
        return np.arange(count) * len(split) // count

    def _loss_and_accuracy(self, outputs: Any, targets: Tensor) -> Tensor:
        """Return the loss and the accuracy, for which the test set then passes through once."""
        loss = self.loss(outputs, targets).mean().double()
        return torch.stack(
            [loss, accuracy(outputs, targets) if self.classifies else loss * math.nan]
        )

    def _score(
        self, score: Loss, x: Tensor, buffers: Tensors, split: DeviceSplit, examples: Indices
    ) -> float:
        """Return the mean over the rows of ``x`` and these examples."""
        return self._scores(averaged(score), x, buffers, split, examples)[0]

    def _scores(
        self, score: Loss, x: Tensor, buffers: Tensors, split: DeviceSplit, examples: Indices
    ) -> list[float]:
        """Return that mean for each entry of a score."""
        reseed(self.device, 0, Purpose.EVALUATION)
        size = max(2, self.block // min(len(x), self.replicas.stack or 1))
        totals = [
            self.replicas.scores(score, x, buffers, inputs, targets).double().mean(0) * len(inputs)
            for inputs, targets in split.blocks(examples, size)
        ]
        return (torch.stack(totals).sum(0) / len(examples)).tolist()


def _mean(rows: Tensor) -> Tensor:
    """Average the nodes into one row, exactly where they agree. Counters are the first node's."""
    first = rows[:1]
    if not rows.is_floating_point():
        return first
    return first + torch.where(rows == first, 0, rows - first).mean(0, keepdim=True)
