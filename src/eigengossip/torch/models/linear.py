"""Logistic and ridge regression on a PyTorch device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eigengossip.algorithms.layout import Layout
from eigengossip.core.arrays import Array
from eigengossip.core.tensors import Tensors, precision, require_device
from eigengossip.problems.linear.problem import LinearProblem, LinearTask
from eigengossip.problems.metrics import OPTIONAL, Metrics
from eigengossip.torch.engine.choice import SimulatedTask
from eigengossip.torch.generators import forked_state


@dataclass(frozen=True, eq=False, repr=False)
class DeviceProblem:
    """See `on_device`."""

    host: LinearProblem
    device: torch.device
    compile: bool = False
    _uploads: dict[np.dtype[Any], tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)
    side_by_side = False  # PyTorch has one pool of threads.

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed about the data."""
        return self.host.notes

    @property
    def layout(self) -> Layout:
        """That of the model, which is one matrix."""
        return self.host.layout

    def settings(self) -> dict[str, Any]:
        """Return the model, the data, the partition and the device."""
        return self.host.settings() | {"device": str(self.device)}

    def identity(self) -> Any:
        """Return the problem and the kind of device, whose rounding differs."""
        return self.host.identity(), "torch" + "+compiled" * self.compile, self.device.type

    def step_sizes(self) -> list[float]:
        """Return the problem's own grid."""
        return self.host.step_sizes()

    def evaluation_cost(self) -> int:
        """Count the training and test examples."""
        return self.host.evaluation_cost()

    def footprint(self, n: int, batch_size: int) -> tuple[int, int]:
        """Count the parameters and the minibatches."""
        return self.host.footprint(n, batch_size)

    def task(self, n: int, seed: int, batch_size: int, dtype: np.dtype[Any]) -> "DeviceTask":
        """Partition the training examples among the nodes. All runs share a copy on the device."""
        task = self.host.task(n, seed, batch_size, dtype)
        with forked_state(self.device):
            if dtype not in self._uploads:
                table = torch.from_numpy(task.train.table).to(self.device)
                targets = torch.from_numpy(self.host.targets(slice(None), dtype)).to(self.device)
                self._uploads[dtype] = table[:, : task.train.features], targets
        return DeviceTask(task, *self._uploads[dtype], compile=self.compile)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceProblem, (self.host, self.device, self.compile)

    def __repr__(self) -> str:
        return f"on_device({self.host!r}, '{self.device}')"


class DeviceTask(SimulatedTask):
    """A `LinearTask` whose gradients are two batched products on the device."""

    method = "linear"

    def __init__(self, host: LinearTask, table: Tensor, targets: Tensor, *, compile: bool) -> None:
        self._host, self._table, self._targets, self.compile = host, table, targets, compile
        self.device, self.dtype, self.seed = table.device, host.train.dtype, host.seed
        self.layout = host.layout

    def start(self) -> Tensor:
        """Start at zero."""
        return torch.tensor(self._host.start(), device=self.device)

    def minibatches(self, start: int, stop: int) -> dict[str, Array]:
        """Return the numbers of the examples."""
        examples = self._host.minibatches(start, stop)
        return self.with_scales(self._host.shares, {"examples": examples})

    def differentiate(self, x: Tensor, buffers: Tensors, minibatch: Tensors, out: Tensor) -> None:
        """Add each node's gradient on its minibatch."""
        host, problem, examples = self._host, self._host.problem, minibatch["examples"]
        rows = self._table.index_select(0, examples.flatten()).view(*examples.shape, -1)
        features = rows.to(precision(self.dtype)) * host.train.unit
        models = x.view(-1, *problem.shape)
        single = host.batch_size == 1  # Then the products are elementwise, and can be fused.
        fused = single and self.compile
        outputs = (features * models).sum(-1)[:, None] if fused else features @ models.mT
        predictions = outputs if problem.model == "ridge" else outputs.softmax(-1)
        residuals = predictions - self._targets[examples]
        if "scales" in minibatch:
            residuals *= minibatch["scales"][:, None, None]
        add = out.view_as(models).addcmul_ if single else out.view_as(models).baddbmm_
        add(residuals.mT / host.batch_size, features)
        if problem.l2:
            out.add_(x, alpha=problem.l2)

    def node(self) -> tuple[nn.Module, Callable[[Tensors], None]]:
        """Return a ``weight`` with a row for each output, whose last column is the intercept."""
        weight = nn.Parameter(self.start()[0].view(self._host.problem.shape))

        def backward(minibatch: Tensors) -> None:
            weight.grad = torch.zeros_like(weight)
            self.differentiate(weight.detach().view(1, -1), {}, minibatch, weight.grad.view(1, -1))

        return nn.ParameterDict({"weight": weight}), backward

    def measure(self, x: Tensor, buffers: Tensors) -> Metrics:
        """Measure a copy on the host, so that the metrics are the problem's own."""
        return self._host.evaluate(x.numpy(force=True))

    def evaluate_quickly(self, state: dict[str, Array], metric: str) -> float:
        """Return the problem's own."""
        return self._host.evaluate_quickly(state, metric)

    def __getattr__(self, name: str) -> Any:
        if name in OPTIONAL:
            return getattr(self._host, name)
        raise AttributeError(name)

    def loss_ceiling(self) -> float:
        """Return the problem's own."""
        return self._host.loss_ceiling()


def on_device(
    problem: LinearProblem, device: str | torch.device, *, compile: bool = False
) -> DeviceProblem:
    """Return a linear problem that trains in PyTorch, on the same minibatches.

    Its trajectory and metrics are those of ``problem``, but for rounding.

    Parameters
    ----------
    problem
        From `eigengossip.logistic` or `eigengossip.ridge`.
    device
        ``cpu``, ``cuda``, or one GPU, such as ``cuda:1``.
    compile
        Put whole rounds through `torch.compile`.

    Examples
    --------
    >>> import eigengossip as eg
    >>> on_device(eg.logistic("digits"), "cpu")
    on_device(logistic('digits', l2=0, partition='shared'), 'cpu')
    """
    if not isinstance(problem, LinearProblem):
        raise ValueError(
            f"on_device takes logistic(data) or ridge(data), not a {type(problem).__name__}; "
            "give a network its device where you make it, as in lenet(data, device='cuda')."
        )
    return DeviceProblem(problem, require_device(device), compile)
