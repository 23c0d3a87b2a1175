"""What the engine needs from a problem in PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eigengossip.algorithms.layout import Layout
from eigengossip.core.arrays import Array
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import Tensors, zeros_like
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.partitions import Shares
from eigengossip.torch.generators import forked_state, reseed


class TorchTask(ABC):
    """A problem partitioned among ``n`` nodes whose parameters are the rows of one tensor."""

    #: How the nodes' gradients are computed, for the name of the engine.
    method: str
    device: torch.device
    dtype: np.dtype[Any]
    seed: int
    layout: Layout
    compile: bool

    @abstractmethod
    def start(self) -> Tensor:
        """Return the parameters before the first round, the same on every node."""

    def buffers(self) -> Tensors:
        """Return what else each node keeps and never sends, with a row for each node."""
        return {}

    @abstractmethod
    def minibatches(self, start: int, stop: int) -> dict[str, Array]:
        """Return the minibatches of these rounds, with rounds and nodes on the first two axes."""

    @abstractmethod
    def differentiate(self, x: Tensor, buffers: Tensors, minibatch: Tensors, out: Tensor) -> None:
        """Add each node's gradient to ``out`` and update its buffers, with no synchronisation."""

    @abstractmethod
    def measure(self, x: Tensor, buffers: Tensors) -> Metrics:
        """Measure the parameters."""

    @abstractmethod
    def loss_ceiling(self) -> float:
        """Return the node loss beyond which a run has diverged."""

    @abstractmethod
    def evaluate_quickly(self, state: dict[str, Array], metric: str) -> float:
        """Estimate the ``node_loss`` or the nodes' ``test_accuracy`` from an engine's state."""

    @abstractmethod
    def node(self) -> tuple[nn.Module, Callable[[Tensors], None]]:
        """Return one node as a module, and what sets its gradients from its own minibatch."""

    def with_scales(self, shares: Shares, minibatches: dict[str, Array]) -> dict[str, Array]:
        """Add the factors on the nodes' losses to some rounds' minibatches, if there are any."""
        if shares.scales is None:
            return minibatches
        rounds = len(next(iter(minibatches.values())))
        return minibatches | {"scales": np.tile(shares.scales.astype(self.dtype), (rounds, 1))}

    def minibatch(self, t: int, nodes: slice = slice(None)) -> Tensors:
        """Return one round's minibatch of some nodes, on the device."""
        arrays = self.minibatches(t, t + 1)
        return upload({name: rounds[0, nodes] for name, rounds in arrays.items()}, self.device)

    def gradients(self, x: Tensor, t: int) -> Tensor:
        """Return each node's gradient in round ``t``, with the buffers that it starts with."""
        with forked_state(self.device):
            minibatch = self.minibatch(t)
            reseed(self.device, self.seed, Purpose.DROPOUT, t)
            self.differentiate(x, self.buffers(), minibatch, out := zeros_like(x))
        return out

    def lone_step(self) -> Callable[[], None]:
        """Return a function that takes the first node's gradient and descends."""
        module, backward = self.node()
        minibatch, optimizer = self.minibatch(0, slice(1)), torch.optim.SGD(module.parameters(), 0)

        def step() -> None:
            backward(minibatch)
            optimizer.step()
            optimizer.zero_grad()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)

        return step


def upload(arrays: dict[str, Array], device: torch.device) -> Tensors:
    """Copy arrays to a device, without waiting for it."""
    tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    if device.type == "cuda":  # Only pinned memory is copied in the background.
        tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
    return {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
