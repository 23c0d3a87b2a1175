"""Any algorithm on the stacked tensors of all nodes, which never leave their device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eigengossip.algorithms.parts.optimizers import Adam
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import prefixed, within
from eigengossip.algorithms.rules.dsgd import DDP, DSGD
from eigengossip.core import draws
from eigengossip.core.arrays import Array, keep_free_memory
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import Tensors, uniform, zeros_like
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.engines.coded import HeldRound
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine import kernel, mixer
from eigengossip.torch.engine.packets import Packet, upload
from eigengossip.torch.engine.task import TorchTask
from eigengossip.torch.generators import borrowed, reseed

_AHEAD_BYTES, _AHEAD_ROUNDS = 2**24, 256  # the most that one upload holds


class TorchEngine:
    """Runs an algorithm's own definition on tensors.

    The gradients read their minibatch and the parameters from fixed places.
    """

    #: Whether on a CPU, kernels take the place of D-SGD's round, Adam's step and block codecs.
    kernels = True

    def __init__(self, task: TorchTask, recipe: Recipe, threads: int) -> None:
        self._task, self._recipe, self._threads, self._round = task, recipe, threads, 0
        self._parts, on_cpu = recipe.parts, self.kernels and task.device.type == "cpu"
        self._kind_of_round = HeldRound if on_cpu else Round
        self._fusable = on_cpu and recipe.parts.is_dsgd and recipe.gossip.doubly_stochastic
        if (
            on_cpu
            and isinstance(self._parts.rule, DSGD | DDP)
            and isinstance(self._parts.optimizer, Adam)
        ):
            self._parts = replace(self._parts, optimizer=kernel.FusedAdam(self._parts.optimizer))
        keep_free_memory()
        self._matrices: dict[Mixing, Tensors] = {}
        with borrowed(task.device, threads):
            start, self._buffers = task.start(), task.buffers()
            self._x, self._gradient = zeros_like(start), zeros_like(start)
            (self._inbox,) = self._upload(0, 1)
            self._ahead = min(max(1, _AHEAD_BYTES // len(self._inbox.content)), _AHEAD_ROUNDS)
            self._keep(start, recipe.parts.start(start))
            self._news = self._inbox.opened()
        self._differentiate = partial(task.differentiate, self._x, self._buffers, self._news)
        self.name = f"torch-{task.method}"

    def advance(self, rounds: int) -> float:
        """Run some more rounds, and wait for the device once they are all under way."""
        device, stop, sent = self._task.device, self._round + rounds, 0.0
        with borrowed(device, self._threads):
            while self._round < stop:
                for packet in self._upload(self._round, min(stop, self._round + self._ahead)):
                    self._inbox.content.copy_(packet.content)
                    take = self._next_round()
                    reseed(device, self._task.seed, Purpose.DROPOUT, self._round)
                    sent += take() * self._recipe.counts(self._round)
                    self._round += 1
            if device.type == "cuda":
                torch.cuda.synchronize()
        return sent

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._x.to("cpu", copy=True).numpy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        with borrowed(self._task.device, self._threads):
            return self._task.measure(self._x, self._buffers)

    def state(self) -> dict[str, Array]:
        """Return the parameters, the buffers and the algorithm's state."""
        own = prefixed(self._buffers, "buffer.") | prefixed(self._state, "algorithm.")
        return {name: tensor.numpy(force=True) for name, tensor in ({"x": self._x} | own).items()}

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up a saved state."""
        with borrowed(self._task.device):
            saved = {name: torch.tensor(a, device=self._task.device) for name, a in state.items()}
            for name, buffer in self._buffers.items():
                buffer.copy_(saved[f"buffer.{name}"])
            self._keep(saved["x"], within(saved, "algorithm."))
        self._round = rounds

    def _next_round(self) -> Callable[[], float]:
        """Return what takes the next round, and gives the bytes that it sends to a neighbour."""
        return self._take_round

    def _take_round(self) -> float:
        recipe, x, gradient = self._recipe, self._x, self._gradient
        self._differentiate(gradient)
        matrix = self._matrix(recipe.traffic.mixing(self._round)) if self._fusable else {}
        if matrix.keys() == {"entries", "weights"}:
            kernel.dsgd(x, gradient, self._news["step_size"], recipe.weight_decay, **matrix)
            return x[0].nbytes
        sent = self._step(gradient)
        gradient.zero_()
        return sent

    def _step(self, gradient: Tensor) -> float:
        """Update the parameters and the state, and return the bytes sent to a neighbour."""
        recipe, x = self._recipe, self._x
        matrix = self._matrix(mixing := recipe.traffic.mixing(self._round))
        alone = mixing is recipe.gossip.identity and recipe.parts.preset  # Others get a copy.
        multiply = (lambda message: message) if alone else partial(mixer.multiply, matrix)
        draw = partial(uniform, self._news["keys"], x)
        place = self._round, recipe.traffic, self._task.layout
        now = self._kind_of_round(
            self._news["step_size"], recipe.weight_decay, multiply, draw, 0.0, *place
        )
        self._keep(*self._parts.step(x, gradient, dict(self._state), now))
        return now.sent

    def _keep(self, x: Tensor, state: Tensors, places: Tensors | None = None) -> None:
        """Put an algorithm's results where the next round will look for them."""
        if not all(isinstance(value, Tensor) for value in (x, *state.values())):
            raise ValueError(
                f"{self._recipe.algorithm.name} must keep tensors alone to train a PyTorch model; "
                "derive its state from x, as in 0 * x, and avoid NumPy's functions."
            )
        # A state may hold one of the fixed places, such as the last x, which will be overwritten.
        fixed = self._x, self._gradient, self._inbox.content, *(places or {}).values()
        taken = {place.untyped_storage().data_ptr() for place in fixed}
        self._state = {
            name: value.clone() if value.untyped_storage().data_ptr() in taken else value
            for name, value in state.items()
        }
        self._x.copy_(x)

    def _upload(self, start: int, stop: int) -> list[Packet]:
        """Send the device the minibatches, step sizes and random keys of these rounds."""
        task, recipe = self._task, self._recipe
        counters = np.ogrid[start:stop, : len(self._x)]
        news = task.minibatches(start, stop) | {
            "step_size": recipe.step_sizes(start, stop).astype(task.dtype),
            "keys": draws.bits(recipe.seed, Purpose.ALGORITHM, *counters).view(np.int64),
        }
        return upload(news, task.device)

    def _matrix(self, mixing: Mixing) -> Tensors:
        if mixing not in self._matrices:
            if self._recipe.gossip.period is None:  # A replay reads those of a period.
                self._matrices.clear()
            pieces = mixer.pieces(mixing, self._x, self._task.dtype, fused=self._task.compile)
            (packet,) = upload({key: v[None] for key, v in pieces.items()}, self._task.device)
            self._matrices[mixing] = packet.opened()
        return self._matrices[mixing]
