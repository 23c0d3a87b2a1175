"""One module, run with the parameters and buffers of many nodes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

from eigengossip.torch.batching import NodesAsChannels
from eigengossip.torch.engine import Tensors
from eigengossip.torch.losses import Loss


class Replicas:
    """A module's copies on the nodes.

    A node's row of ``x`` holds the trainable parameters in the order of ``module.parameters()``,
    tied ones once. Frozen parameters stay in the module, where all nodes share them.

    Attributes
    ----------
    stack
        The most nodes that go through the module at once, or None for a plain loop over them.
    """

    def __init__(self, module: nn.Module, stack: int | None = None) -> None:
        self._module, self.stack = module, stack
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._sizes = [parameter.numel() for parameter in self._trained.values()]

    def start(self, n: int) -> Tensor:
        """Return the module's parameters on each of ``n`` rows."""
        return torch.cat([p.detach().flatten() for p in self._trained.values()]).repeat(n, 1)

    def buffers(self, n: int) -> Tensors:
        """Return ``n`` copies of each of the module's buffers."""
        return {
            name: buffer.detach()
            .expand(n, *buffer.shape)
            .clone(memory_format=torch.contiguous_format)
            for name, buffer in self._module.named_buffers()
        }

    def gradients(
        self, loss: Loss, x: Tensor, buffers: Tensors, inputs: Tensor, targets: Tensor
    ) -> Tensor:
        """Return each node's gradient on its own examples, and update its buffers in place."""
        result = torch.empty_like(x)
        for rows in self._groups(len(x)):
            leaves = {name: p.detach().requires_grad_() for name, p in self._views(x[rows]).items()}
            own = {name: buffer[rows].detach() for name, buffer in buffers.items()}
            with torch.enable_grad():  # type: ignore[no-untyped-call]
                losses, replaced = self._run(loss, leaves, own, inputs[rows], targets[rows])
                total = losses.sum()
            parts = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
            for place, part in zip(self._views(result[rows]).values(), parts, strict=True):
                place.copy_(part.to_dense())
            for name, value in replaced.items():
                own[name].copy_(value)
        return result

    def scores(
        self, score: Loss, x: Tensor, buffers: Tensors, inputs: Tensor, targets: Tensor
    ) -> Tensor:
        """Return each node's score on the same examples, in evaluation mode."""
        found = []
        with self._evaluating():
            for rows in self._groups(len(x)):
                own = {name: buffer[rows].clone() for name, buffer in buffers.items()}
                # Each node gets its own copy, as a model may work in place.
                examples = [t.expand(len(x), *t.shape)[rows].clone() for t in (inputs, targets)]
                found.append(self._run(score, self._views(x[rows]), own, *examples)[0].flatten())
        return torch.cat(found)

    def _groups(self, n: int) -> list[int] | list[slice]:
        if self.stack is None:
            return list(range(n))
        count = -(-n // self.stack)
        return [slice(n * k // count, n * (k + 1) // count) for k in range(count)]

    def _views(self, x: Tensor) -> Tensors:
        pieces = zip(self._trained.items(), x.split_with_sizes(self._sizes, -1), strict=True)
        return {name: piece.view((*x.shape[:-1], *p.shape)) for (name, p), piece in pieces}

    def _run(self, score: Loss, *arguments: Tensors | Tensor) -> tuple[Tensor, Tensors]:
        one_node = partial(self._one_node, score)
        if self.stack is None:
            return one_node(*arguments)  # type: ignore[arg-type]
        with warnings.catch_warnings():
            # Where vmap has no rule it loops over that one operation, which still beats our loop.
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(one_node, randomness="different")(*arguments)

    def _one_node(
        self, score: Loss, parameters: Tensors, buffers: Tensors, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensors]:
        """Return the score, and the buffers that the module rebound rather than wrote to."""
        state = parameters | buffers
        with nullcontext() if self.stack is None else NodesAsChannels():
            outputs = functional_call(self._module, state, (inputs,))
        replaced = {name: state[name] for name in buffers if state[name] is not buffers[name]}
        return score(outputs, targets).mean(), replaced

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {part: part.training for part in self._module.modules()}
        self._module.eval()
        try:
            yield
        finally:
            for part, training in modes.items():
                part.training = training
