"""Any algorithm on stacked tensors, in rounds that touch nothing but fixed places on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from eigengossip.algorithms.base import Round
from eigengossip.algorithms.dsgd import DSGD
from eigengossip.core import draws
from eigengossip.core.arrays import Array
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import uniform, zeros_like
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.engines.base import Recipe
from eigengossip.torch.engine import graphs, mixer
from eigengossip.torch.engine.packets import Form, Inbox, Packet, upload
from eigengossip.torch.engine.rounds import FusedRound, TensorRound
from eigengossip.torch.generators import borrowed, reseed

Tensors: TypeAlias = dict[str, Tensor]

_AHEAD_BYTES, _AHEAD_ROUNDS = 2**24, 256  # the most that one upload holds


class TorchTask(ABC):
    """A problem dealt to ``n`` nodes whose parameters are the rows of one tensor."""

    #: How the nodes' gradients are computed, for the name of the engine.
    method: str
    device: torch.device
    dtype: np.dtype[Any]
    seed: int

    @abstractmethod
    def start(self) -> Tensor:
        """Return the parameters before the first round, the same on every node."""

    def buffers(self) -> Tensors:
        """Return what else each node keeps and never sends, with a row for each node."""
        return {}

    @abstractmethod
    def minibatches(self, start: int, stop: int) -> dict[str, Array]:
        """Return what the device must be told of these rounds, with rounds on the first axis."""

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
    def glance(self, state: dict[str, Array], metric: str) -> float:
        """Estimate the ``node_loss`` or the nodes' ``test_accuracy`` from an engine's state."""

    @abstractmethod
    def node(self) -> tuple[nn.Module, Callable[[Tensors], None]]:
        """Return one node as a module, and what sets its gradients from its own minibatch."""

    def gradients(self, x: Tensor, t: int) -> Tensor:
        """Return each node's gradient in round ``t``, with the buffers that it starts with."""
        with borrowed(self.device):
            (packet,) = upload(self.minibatches(t, t + 1), self.device)
            reseed(self.device, self.seed, Purpose.DROPOUT, t)
            self.differentiate(x, self.buffers(), packet.opened(), out := zeros_like(x))
        return out

    def lone_step(self) -> Callable[[], None]:
        """Return a function that takes the first node's gradient and descends."""
        (module, backward), device = self.node(), self.device
        (packet,) = upload(
            {key: rows[:, :1] for key, rows in self.minibatches(0, 1).items()}, device
        )
        local = torch.optim.SGD(module.parameters(), 0.0)

        def step() -> None:
            backward(packet.opened())
            local.step()
            local.zero_grad()
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        return step

    def engine(self, recipe: Recipe, threads: int) -> "TorchEngine":
        """Return an engine at round 0."""
        return TorchEngine(self, recipe, threads)


class TorchEngine:
    """Runs an algorithm's own definition on tensors, and replays it as a graph where it can.

    A round reads its minibatch, step size and matrix from inboxes, and overwrites the state in
    place. That one function is called on a CPU, and recorded once for each form of matrix on CUDA.
    """

    def __init__(self, task: TorchTask, recipe: Recipe, threads: int) -> None:
        self._task, self._recipe, self._threads = task, recipe, threads
        self._round, self.sent = 0, 0.0
        self._fusable = type(recipe.algorithm).step is DSGD.step and recipe.gossip.doubly_stochastic
        self._news, self._matrices = Inbox(), Inbox()
        self._uploaded: dict[Mixing, Packet] = {}
        self._replays: dict[Form, graphs.Work] = {}
        with borrowed(task.device, threads):
            start, self._buffers = task.start(), task.buffers()
            self._x, self._gradient = zeros_like(start), zeros_like(start)
            self._state: Tensors = {}
            self._keep(start, recipe.algorithm.start(start))
            ((news, matrix),) = self._upload(0, 1)
            size = len(news.content) + len(matrix.content) * (recipe.gossip.period is None)
            self._ahead = min(max(1, _AHEAD_BYTES // size), _AHEAD_ROUNDS)
            self._record = graphs.recorder(task.device)
            if self._record and not self._replayable(self._work(news, matrix)):
                self._record = None
        self.name = f"torch-{task.method}" + ("+graph" if self._record else "")

    def advance(self, rounds: int) -> None:
        """Run some more rounds, and wait for the device once they are all under way."""
        device, stop = self._task.device, self._round + rounds
        with borrowed(device, self._threads):
            while self._round < stop:
                for news, matrix in self._upload(self._round, min(stop, self._round + self._ahead)):
                    work = self._work(news, matrix)
                    if self._record:
                        if matrix.form not in self._replays:
                            with self._undone():
                                self._replays[matrix.form] = self._record(work)
                        work = self._replays[matrix.form]
                    reseed(device, self._task.seed, Purpose.DROPOUT, self._round)
                    work()
                    self._round += 1
            if device.type == "cuda":
                torch.cuda.synchronize()

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._x.to("cpu", copy=True).numpy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        with borrowed(self._task.device, self._threads):
            return self._task.measure(self._x, self._buffers)

    def state(self) -> dict[str, Array]:
        """Return the parameters, the buffers and the algorithm's state."""
        return {name: tensor.numpy(force=True) for name, tensor in self._tensors().items()}

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up a saved state."""
        with borrowed(self._task.device):
            saved = {name: torch.tensor(a, device=self._task.device) for name, a in state.items()}
            self._load(saved)
        self._round = rounds

    def _step(self, news: Tensors, matrix: Tensors) -> None:
        """Run one round."""
        recipe, x, gradient = self._recipe, self._x, self._gradient
        options = news["step_size"], recipe.weight_decay
        now: Round
        if self._fusable and matrix.keys() == {"entries", "weights"}:
            now = FusedRound(*options, matrix)
        else:
            draw = partial(uniform, news["keys"], x)
            now = TensorRound(*options, partial(mixer.multiply, matrix), draw)
        self._task.differentiate(x, self._buffers, news, gradient)
        self._keep(*recipe.algorithm.step(x, gradient, dict(self._state), now))
        if not isinstance(now, FusedRound):
            gradient.zero_()
        self.sent = now.sent

    def _work(self, news: Packet, matrix: Packet) -> graphs.Work:
        return partial(self._step, self._news.receive(news), self._matrices.receive(matrix))

    def _keep(self, x: Tensor, state: Tensors) -> None:
        """Copy an algorithm's results to where the next round will look for them."""
        if not all(isinstance(value, Tensor) for value in (x, *state.values())):
            raise ValueError(
                f"{self._recipe.algorithm.name} must keep tensors alone to train a PyTorch model; "
                "derive its state from x, as in 0 * x, and avoid NumPy's functions."
            )
        if _shapes(state) != _shapes(self._state):
            self._state = {name: value.new_empty(value.shape) for name, value in state.items()}
            self._replays.clear()
        places = [self._x, *(self._state[name] for name in state)]
        taken = {place.untyped_storage().data_ptr() for place in places}
        # A result may be an old value, such as the last x, which is about to be overwritten.
        values = [
            value.clone()
            if value is not place and value.untyped_storage().data_ptr() in taken
            else value
            for place, value in zip(places, (x, *state.values()), strict=True)
        ]
        for place, value in zip(places, values, strict=True):
            place.copy_(value)

    def _upload(self, start: int, stop: int) -> list[tuple[Packet, Packet]]:
        """Send the device all that it needs for these rounds."""
        task, recipe = self._task, self._recipe
        counters = np.ogrid[start:stop, : len(self._x)]
        news = task.minibatches(start, stop) | {
            "step_size": recipe.step_sizes(start, stop).astype(task.dtype),
            "keys": draws.bits(recipe.seed, Purpose.ALGORITHM, *counters).view(np.int64),
        }
        if random := recipe.gossip.period is None:
            self._uploaded.clear()
        mixings = [recipe.gossip.mixing(t) for t in range(start, stop)]
        for mixing in set(mixings) - self._uploaded.keys():
            pieces = mixer.pieces(mixing, self._x, task.dtype, rounded_up=random)
            (self._uploaded[mixing],) = upload({k: v[None] for k, v in pieces.items()}, task.device)
        return list(
            zip(upload(news, task.device), map(self._uploaded.__getitem__, mixings), strict=True)
        )

    def _replayable(self, work: graphs.Work) -> bool:
        """Return whether a round leaves nothing to the host, and its state in the same places."""
        places = self._state
        with self._undone():
            return not graphs.obstacles(work, self._task.device) and self._state is places

    @contextmanager
    def _undone(self) -> Iterator[None]:
        saved = {name: tensor.clone() for name, tensor in self._tensors().items()}
        yield
        self._load(saved)

    def _tensors(self) -> Tensors:
        parts = {"buffer": self._buffers, "algorithm": self._state}
        named = {f"{kind}.{key}": v for kind, part in parts.items() for key, v in part.items()}
        return {"x": self._x} | named

    def _load(self, saved: Tensors) -> None:
        for name, buffer in self._buffers.items():
            buffer.copy_(saved[f"buffer.{name}"])
        own = [name for name in saved if name.startswith("algorithm.")]
        self._keep(saved["x"], {name.removeprefix("algorithm."): saved[name] for name in own})


def _shapes(tensors: Tensors) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
