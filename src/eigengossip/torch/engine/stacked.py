"""Any algorithm on the stacked tensors of all nodes, which never leave their device."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import prefixed, within
from eigengossip.core import draws
from eigengossip.core.arrays import Array, keep_free_memory
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import Tensors, uniform, zeros_like
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine import mixer
from eigengossip.torch.engine.task import TorchTask, upload
from eigengossip.torch.generators import forked_state, reseed

_AHEAD_BYTES, _AHEAD_ROUNDS = 2**24, 256  # the most that one upload holds


class TorchEngine:
    """Runs an algorithm's own definition on tensors.

    A round reads its inputs and the parameters from static tensors, as a CUDA graph requires.
    """

    round_type: type[Round] = Round

    def __init__(self, task: TorchTask, recipe: Recipe, threads: int) -> None:
        self._task, self._recipe, self._parts = task, recipe, recipe.parts
        self._threads, self._round = threads, 0
        self._matrices: dict[Mixing, Tensors] = {}
        self.name = f"torch-{task.method}"
        keep_free_memory()
        with forked_state(task.device, threads):
            start, self._buffers = task.start(), task.buffers()
            self._x, self._gradient = zeros_like(start), zeros_like(start)
            self._inputs = {name: rounds[0] for name, rounds in self._upload(0, 1).items()}
            self._keep(start, recipe.parts.start(start))
        round_bytes = sum(tensor.nbytes for tensor in self._inputs.values())
        self._ahead = min(max(1, _AHEAD_BYTES // round_bytes), _AHEAD_ROUNDS)
        self._differentiate = partial(task.differentiate, self._x, self._buffers, self._inputs)

    def advance(self, rounds: int) -> float:
        """Run some more rounds, and wait for the device once they are all under way."""
        device, stop, sent = self._task.device, self._round + rounds, 0.0
        with forked_state(device, self._threads):
            for first in range(self._round, stop, self._ahead):
                uploaded = self._upload(first, min(stop, first + self._ahead))
                for inputs in zip(*uploaded.values(), strict=True):
                    for static, value in zip(self._inputs.values(), inputs, strict=True):
                        static.copy_(value)
                    take_round = self._next_round()  # Recording it would use up random numbers.
                    reseed(device, self._task.seed, Purpose.DROPOUT, self._round)
                    sent += take_round() * self._recipe.counts(self._round)
                    self._round += 1
            if device.type == "cuda":
                torch.cuda.synchronize()
        return sent

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._x.to("cpu", copy=True).numpy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        with forked_state(self._task.device, self._threads):
            return self._task.measure(self._x, self._buffers)

    def state(self) -> dict[str, Array]:
        """Return the parameters, the buffers and the algorithm's state."""
        own = prefixed(self._buffers, "buffer.") | prefixed(self._state, "algorithm.")
        return {name: tensor.numpy(force=True) for name, tensor in ({"x": self._x} | own).items()}

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Go on from a saved state."""
        with forked_state(self._task.device):
            saved = {name: torch.tensor(a, device=self._task.device) for name, a in state.items()}
            for name, buffer in self._buffers.items():
                buffer.copy_(saved[f"buffer.{name}"])
            self._keep(saved["x"], within(saved, "algorithm."))
        self._round = rounds

    def _next_round(self) -> Callable[[], float]:
        """Return what takes the next round, and gives the bytes that it sends to a neighbour."""
        return self._take_round

    def _take_round(self) -> float:
        self._differentiate(self._gradient)
        sent = self._step(self._gradient)
        self._gradient.zero_()
        return sent

    def _step(self, gradient: Tensor) -> float:
        """Update the parameters and the state, and return the bytes sent to a neighbour."""
        recipe, x = self._recipe, self._x
        multiply = partial(mixer.multiply, self._matrix())
        local = recipe.traffic.mixing(self._round) is recipe.gossip.identity
        now = self.round_type(
            step_size=self._inputs["step_size"],
            weight_decay=recipe.weight_decay,
            # A user's own rule may write to what it receives, so that gets a copy.
            multiply=(lambda message: message) if local and recipe.parts.preset else multiply,
            uniform=partial(uniform, self._inputs["keys"], x),
            index=self._round,
            traffic=recipe.traffic,
            layout=self._task.layout,
        )
        self._keep(*self._parts.step(x, gradient, dict(self._state), now))
        return now.sent

    def _keep(self, x: Tensor, state: Tensors, static: Iterable[Tensor] = ()) -> None:
        """Put an algorithm's results where the next round will look for them."""
        if not all(isinstance(value, Tensor) for value in (x, *state.values())):
            raise ValueError(
                f"{self._recipe.algorithm.name} must keep tensors alone to train a PyTorch model; "
                "derive its state from x, as in 0 * x, and avoid NumPy's functions."
            )
        # A state may hold a static tensor, such as the last x, which will be overwritten.
        static = self._x, self._gradient, *self._inputs.values(), *static
        addresses = {tensor.untyped_storage().data_ptr() for tensor in static}
        self._state = {
            name: value.clone() if value.untyped_storage().data_ptr() in addresses else value
            for name, value in state.items()
        }
        self._x.copy_(x)

    def _upload(self, start: int, stop: int) -> Tensors:
        """Send the device the minibatches, step sizes and random keys of these rounds."""
        task, recipe = self._task, self._recipe
        counters = np.ogrid[start:stop, : len(self._x)]
        inputs = task.minibatches(start, stop) | {
            "step_size": recipe.step_sizes(start, stop).astype(task.dtype),
            "keys": draws.bits(recipe.seed, Purpose.ALGORITHM, *counters).view(np.int64),
        }
        return upload(inputs, task.device)

    def _matrix(self) -> Tensors:
        """Return the `mixer.pieces` of this round's W, on the device."""
        mixing = self._recipe.traffic.mixing(self._round)
        if mixing not in self._matrices:
            if self._recipe.gossip.period is None:  # A replay reads those of a period.
                self._matrices.clear()
            pieces = mixer.pieces(mixing, self._x, self._task.dtype, fused=self._task.compile)
            self._matrices[mixing] = upload(pieces, self._task.device)
        return self._matrices[mixing]
