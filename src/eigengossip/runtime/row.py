"""A model's trainable parameters as one row, which is what algorithms step and ranks send."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import torch
from torch import Tensor, nn

from eigengossip.core.tensors import zeros


class Row:
    """A tensor ``x`` of shape ``(1, d)``, with the parameters in order, as in the simulator.

    A contiguous parameter of the row's type and device becomes a view of it, which costs nothing.
    Any other, such as a channels-last one or one that has been rebound, is copied in and out.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        dtype = reduce(torch.promote_types, (p.dtype for p in parameters))
        self.x = zeros((1, sum(p.numel() for p in parameters)), dtype, parameters[0].device)
        self._pairs = list(zip(parameters, self.views(self.x), strict=True))
        for p, view in self._pairs:
            view.copy_(p)
            if p.is_contiguous() and (p.dtype, p.device) == (view.dtype, view.device):
                p.data = view

    def views(self, row: Tensor) -> list[Tensor]:
        """Return the part of a row that belongs to each parameter, in its shape."""
        pieces = row[0].split_with_sizes([p.numel() for p in self.parameters])
        return [piece.view(p.shape) for p, piece in zip(self.parameters, pieces, strict=True)]

    def read(self) -> Tensor:
        """Return ``x``, up to date with the parameters."""
        for p, view in self._detached():
            view.copy_(p)
        return self.x

    def write(self, x: Tensor) -> None:
        """Set the parameters."""
        self.x.copy_(x)  # which does nothing if they are the same tensor
        for p, view in self._detached():
            p.copy_(view)

    def gradient(self) -> Tensor:
        """Return the gradients as a new row, with zeros for those that are missing."""
        row = torch.zeros_like(self.x)
        for p, view in zip(self.parameters, self.views(row), strict=True):
            if p.grad is not None:
                view.copy_(p.grad.to_dense())
        return row

    @contextmanager
    def with_gradient(self, row: Tensor) -> Iterator[None]:
        """Put a copy of a row in place of the gradients for a while. Optimisers may change it."""
        saved = [p.grad for p in self.parameters]
        try:
            for p, view in zip(self.parameters, self.views(row), strict=True):
                p.grad = torch.empty_like(p).copy_(view)
            yield
        finally:
            for p, gradient in zip(self.parameters, saved, strict=True):
                p.grad = gradient

    def _detached(self) -> list[tuple[nn.Parameter, Tensor]]:
        return [(p, view) for p, view in self._pairs if p.data_ptr() != view.data_ptr()]
