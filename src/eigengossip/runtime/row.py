"""A model's trainable parameters as one row, which is what algorithms step and ranks send."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn

from eigengossip.algorithms.rows import slices
from eigengossip.core.tensors import CPU

#: The numbers in a chunk. A large model has larger ones, as each may cost a round trip.
CHUNK, _MOST_CHUNKS = 2**21, 32
_LARGE = 2**16  # numbers, from which a parameter is worth a message of its own


def is_sharded(tensor: Tensor) -> bool:
    """Return whether a tensor is a ``DTensor``, as those under FSDP2 are."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Return the part of a tensor that this rank holds, without a copy."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor. For a sharded one, all its ranks call this together."""
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).detach()


def own_part(tensor: Any, values: Tensor) -> Tensor:
    """Return values for this rank's part of a tensor, given those or the values for all of it."""
    if is_sharded(tensor) and values.numel() == tensor.numel():
        from torch.distributed.tensor import distribute_tensor

        layout = tensor.device_mesh, tensor.placements
        values = values.to(tensor.device).view(tensor.shape)
        values = distribute_tensor(values, *layout, src_data_rank=None).to_local()
    return values.view(local(tensor).shape).to(tensor.device)


def assign(tensor: Any, values: Tensor) -> None:
    """Set a tensor from all of its values, or from those of this rank's part."""
    local(tensor).copy_(own_part(tensor, values))


def refill(buffer: Tensor, values: Tensor) -> None:
    """Set a buffer, which may have grown or shrunk."""
    if buffer.shape == values.shape:
        buffer.copy_(values)
    else:
        buffer.data = values.to(buffer, copy=True)


def memory_of(tensor: Tensor) -> object:
    """Return what is equal for parameters that are tied, even if only through ``.data``."""
    place = 0 if is_sharded(tensor) else tensor.data_ptr()
    return (tensor.device, place, tensor.nbytes) if place and tensor.numel() else id(tensor)


def plain_name(name: str) -> str:
    """Return a tensor's name without what ``torch.compile`` and checkpointing add to it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


class Row:
    """Stands for a tensor of shape ``(1, d)``, with the parameters in order, as in the simulator.

    The parameters keep their own memory: ``row[:, a:b]`` copies some columns out, and assigning to
    it copies them back. Parameters of several types are read in the widest.

    Parameters
    ----------
    shards
        Whether a sharded parameter counts with this rank's part alone.
    offload
        Whether copies are made on the host.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], *, shards: bool, offload: bool) -> None:
        self.parameters, self.shards, self._offload = list(parameters), shards, offload
        self._read = local if shards else whole
        self.sizes = [(local(p) if shards else p).numel() for p in parameters]
        self._starts = list(accumulate(self.sizes, initial=0))
        self.dtype = reduce(torch.promote_types, (p.dtype for p in parameters))
        self.shape = torch.Size((1, self._starts[-1]))
        self._runs: list[range] = []  # of the parameters that travel together
        for large, group in groupby(range(len(self.sizes)), lambda k: self.sizes[k] >= _LARGE):
            run = list(group)
            self._runs += [range(k, k + 1) for k in run] if large else [range(run[0], run[-1] + 1)]

    @property
    def device(self) -> torch.device:
        """Where copies are made. It follows a model that is moved."""
        return CPU if self._offload else self.parameters[0].device

    def __getitem__(self, key: tuple[slice, slice]) -> Tensor:
        return self._copied(self._source, key[1], self.dtype)

    def __setitem__(self, key: tuple[slice, slice], values: Tensor) -> None:
        for k, own, part in self._overlaps(key[1]):
            new = values[0, part]
            if len(new) < self.sizes[k]:
                if (view := self._view(k)) is not None:
                    view[0, own] = new
                    continue
                (new := self._read(self._source(k)).flatten().clone())[own] = values[0, part]
            self._assign(k, new)

    def to(self, dtype: torch.dtype, copy: bool = True) -> Tensor:
        """Return a copy in another number type."""
        return self._copied(self._source, slice(None), dtype)

    def clone(self) -> Tensor:
        """Return a copy."""
        return self[:, :]

    @contextmanager
    def pieces(self) -> Iterator[list[Tensor]]:
        """Yield the row in pieces to be changed. Large parameters are their own, without a copy."""
        pieces, copies = [], []
        for run in self._runs:
            piece = self._view(run[0]) if len(run) == 1 else None
            if piece is None:
                columns = slice(self._starts[run[0]], self._starts[run[-1] + 1])
                copies.append((columns, piece := self[:, columns]))
            pieces.append(piece)
        yield pieces
        for columns, piece in copies:
            self[:, columns] = piece

    def gradient(self) -> Tensor:
        """Return the gradients as a new row, with zeros for those that are missing."""
        gradients = [
            torch.zeros_like(p)
            if p.grad is None
            else p.grad.to_dense()
            if p.grad.is_sparse
            else p.grad
            for p in self.parameters
        ]
        return self._copied(gradients.__getitem__, slice(None), self.dtype)

    @contextmanager
    def with_gradient(self, row: Tensor) -> Iterator[None]:
        """Put a copy of a row in place of the gradients for a while. Optimisers may change it."""
        saved = [p.grad for p in self.parameters]
        try:
            for p, values in zip(self.parameters, row[0].split(self.sizes), strict=True):
                p.grad = torch.empty_like(p)
                assign(p.grad, values)
            yield
        finally:
            for p, gradient in zip(self.parameters, saved, strict=True):
                p.grad = gradient

    def chunks(self) -> list[slice]:
        """Cut the columns in runs that take little memory, equally many for each rank's shard."""
        size = sum(p.numel() for p in self.parameters)
        return slices(self.shape[1], min(-(-size // CHUNK), _MOST_CHUNKS))

    def columns_of(self, other: "Row") -> Tensor | slice:
        """Return where in this row the parameters of another are."""
        if other.shape == self.shape:
            return slice(None)
        chosen = set(other.parameters)
        kept = torch.tensor([p in chosen for p in self.parameters])
        return kept.repeat_interleave(torch.tensor(self.sizes))

    def _source(self, k: int) -> Tensor:
        return self.parameters[k]

    def _assign(self, k: int, values: Tensor) -> None:
        assign(self.parameters[k], values)

    def _copied(
        self, tensor: Callable[[int], Tensor], columns: slice, dtype: torch.dtype
    ) -> Tensor:
        start, stop, _ = columns.indices(self.shape[1])
        pinned = self._offload and self.parameters[0].is_cuda
        row = torch.empty(1, stop - start, dtype=dtype, device=self.device, pin_memory=pinned)
        for k, own, part in self._overlaps(columns):
            row[0, part] = self._read(tensor(k)).flatten()[own]
        return row

    def _overlaps(self, columns: slice) -> Iterator[tuple[int, slice, slice]]:
        """Yield each parameter among some columns, with their place in it and its place in them."""
        start, stop, _ = columns.indices(self.shape[1])
        for k in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            first, last = max(start, self._starts[k]), min(stop, self._starts[k + 1])
            own = slice(first - self._starts[k], last - self._starts[k])
            yield k, own, slice(first - start, last - start)

    def _view(self, k: int) -> Tensor | None:
        """Return a parameter's memory as a part of the row, if it has that form."""
        parameter = self.parameters[k]
        if is_sharded(parameter) and not self.shards:
            return None
        own = local(parameter)
        fits = own.is_contiguous() and (own.dtype, own.device) == (self.dtype, self.device)
        return own.view(1, -1) if fits else None
