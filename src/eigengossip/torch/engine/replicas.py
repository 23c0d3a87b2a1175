"""One module, run with the parameters and buffers of many nodes."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from eigengossip.algorithms.layout import Layout
from eigengossip.core.tensors import Tensors
from eigengossip.runtime.layout import layout_of
from eigengossip.torch.engine.batching import NodesAsChannels
from eigengossip.torch.models.losses import Loss, averaged


class Replicas:
    """A module's copies on the nodes.

    A node's row of ``x`` holds the trainable parameters in the order of ``module.parameters()``,
    tied ones once. Frozen parameters stay in the module, where all nodes share them.

    Attributes
    ----------
    stack
        The most nodes that go through the module at once, or None for a plain loop over them.
    autocast, compile
        Whether gradients are computed in mixed precision, and whether a compiler will fuse them.
    """

    def __init__(
        self,
        module: nn.Module,
        stack: int | None = None,
        *,
        autocast: bool = False,
        compile: bool = False,
    ) -> None:
        self.module, self.stack, self.autocast, self.compile = module, stack, autocast, compile
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._sizes = [parameter.numel() for parameter in self._trained.values()]
        names = {id(t): name for name, t in (*self._trained.items(), *module.named_buffers())}
        self._slots: list[tuple[dict[str, Any], str, str]] = [
            (holder, key, names[id(tensor)])
            for part in module.modules()
            for holder in (part._parameters, part._buffers)
            for key, tensor in holder.items()
            if id(tensor) in names
        ]

    @property
    def layout(self) -> Layout:
        """Where each parameter lies in a row."""
        return layout_of(self.module, self._trained)

    def start(self, n: int) -> Tensor:
        """Return the module's parameters on each of ``n`` rows."""
        return torch.cat([p.detach().flatten() for p in self._trained.values()]).repeat(n, 1)

    def buffers(self, n: int) -> Tensors:
        """Return ``n`` copies of each of the module's buffers."""
        return {
            name: buffer.detach()
            .expand(n, *buffer.shape)
            .clone(memory_format=torch.contiguous_format)
            for name, buffer in self.module.named_buffers()
        }

    def add_gradients(
        self,
        result: Tensor,
        loss: Loss,
        x: Tensor,
        buffers: Tensors,
        inputs: Tensor,
        targets: Tensor,
    ) -> None:
        """Add each node's gradient on its own examples to its row, and update its buffers."""
        for rows in self._groups(len(x)):
            leaves = {name: p.detach().requires_grad_() for name, p in self._views(x[rows]).items()}
            totals = dict(zip(leaves.values(), self._views(result[rows]).values(), strict=True))
            own = {name: buffer[rows].detach() for name, buffer in buffers.items()}
            direct = {} if self.autocast or self.compile else totals
            with torch.enable_grad(), self.casting(x.device):
                losses, replaced = self._run(
                    averaged(loss), leaves | own, inputs[rows], targets[rows], direct
                )
                total = losses.sum()
            parts = torch.autograd.grad(
                total, list(totals), allow_unused=True, materialize_grads=self.compile
            )
            if self.compile:  # which would make a pass over all of the result for each view of it
                nodes = result[rows].shape[:-1]
                result[rows].add_(torch.cat([part.reshape(*nodes, -1) for part in parts], -1))
            else:
                for view, part in zip(totals.values(), parts, strict=True):
                    if part is not None:
                        view.add_(part)
            for name, value in replaced.items():
                own[name].copy_(value)

    def casting(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return the context of a forward pass in training."""
        if not self.autocast:
            return nullcontext()
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

    def scores(
        self, score: Loss, x: Tensor, buffers: Tensors, inputs: Tensor, targets: Tensor
    ) -> Tensor:
        """Return a row of scores for each node, on the same examples and in evaluation mode."""
        found = []
        with evaluating(self.module):
            for rows in self._groups(len(x)):
                own = {name: buffer[rows].clone() for name, buffer in buffers.items()}
                # Each node gets its own copy, as a model may work in place.
                copies = [t.expand(len(x), *t.shape)[rows].clone() for t in (inputs, targets)]
                scores, _ = self._run(score, self._views(x[rows]) | own, copies[0], copies[1], {})
                found.append(scores.reshape(len(scores) if self.stack else 1, -1))
        return torch.cat(found)

    def _groups(self, n: int) -> list[int] | list[slice]:
        if self.stack is None:
            return list(range(n))
        count = -(-n // self.stack)
        return [slice(n * k // count, n * (k + 1) // count) for k in range(count)]

    def _views(self, x: Tensor) -> Tensors:
        pieces = zip(self._trained.items(), x.split_with_sizes(self._sizes, -1), strict=True)
        return {name: piece.view((*x.shape[:-1], *p.shape)) for (name, p), piece in pieces}

    def _run(
        self,
        score: Loss,
        state: Tensors,
        inputs: Tensor,
        targets: Tensor,
        totals: dict[Tensor, Tensor],
    ) -> tuple[Tensor, Tensors]:
        """Return the scores, and the buffers that the module rebound rather than wrote to."""
        if self.stack is None:
            outputs, replaced = self._call(state, inputs)
            return score(outputs, targets), replaced

        nodes = len(inputs)

        def one_node(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensors]:
            rules = NodesAsChannels(nodes, totals)
            own = {name: rules.mapped(tensor) for name, tensor in state.items()}
            with rules:
                outputs, replaced = self._call(own, inputs)
                return score(outputs, targets), replaced

        with warnings.catch_warnings():
            # Where vmap has no rule it loops over that one operation, which still beats our loop.
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(one_node, randomness="different")(inputs, targets)

    def _call(self, state: Tensors, inputs: Tensor) -> tuple[Any, Tensors]:
        """Do what ``functional_call`` does, which fails to restore a layer that is used twice."""
        originals = [holder[key] for holder, key, _ in self._slots]
        try:
            for holder, key, name in self._slots:
                holder[key] = state[name]
            outputs = self.module(inputs)
            after = [(name, holder[key]) for holder, key, name in self._slots]
            return outputs, {name: tensor for name, tensor in after if tensor is not state[name]}
        finally:
            for (holder, key, _), original in zip(self._slots, originals, strict=True):
                holder[key] = original


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and then each of its parts back in the mode that it had."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
