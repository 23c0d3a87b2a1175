"""A model's trainable parameters as one row, which is what algorithms step and ranks send."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from eigengossip.algorithms.rows import chunks, shifted
from eigengossip.core.mapped import page_out
from eigengossip.core.tensors import empty, tree_map
from eigengossip.runtime.shards.share import Box, blocks


def is_sharded(tensor: Tensor) -> bool:
    """Return whether a tensor is a ``DTensor``, as those under FSDP2 are."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Return the part of a tensor that this rank holds, without a copy."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def box_of(tensor: Any) -> Box:
    """Return where in a sharded tensor this rank's part lies."""
    ((corner, sizes),) = ((it.offsets, it.sizes) for it in tensor.__create_chunk_list__())
    return [[first, first + size] for first, size in zip(corner, sizes, strict=True)]


def refill(buffer: Tensor, values: Tensor) -> None:
    """Set a buffer, which may have grown or shrunk."""
    if buffer.shape == values.shape:
        buffer.copy_(values)
    else:
        buffer.data = values.to(buffer, copy=True)


def memory_of(tensor: Tensor) -> object:
    """Return a key that tied parameters share, even if they are tied only through ``.data``."""
    place = 0 if is_sharded(tensor) else tensor.data_ptr()
    return (tensor.device, place, tensor.nbytes) if place and tensor.numel() else id(tensor)


def plain_name(name: str) -> str:
    """Return a tensor's name without what ``torch.compile`` and checkpointing add to it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def mapped(value: Any) -> Any:
    """Mark a tensor as memory-mapped, so that a `TensorRow` releases its pages after reading."""
    if _is_dense(value):
        local(value).untyped_storage().in_file = True  # type: ignore[attr-defined]
    return value


def is_mapped(value: Any) -> bool:
    """Return whether something is a tensor that is `mapped`."""
    return _is_dense(value) and hasattr(local(value).untyped_storage(), "in_file")


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def copy(target: Tensor, source: Tensor) -> Tensor:
    """Copy this rank's part of a tensor a chunk at a time, and return the target."""
    into, row = TensorRow([target]), TensorRow([source])
    if into.shape != row.shape:
        raise ValueError(f"A saved tensor has {row.shape[1]} entries, and not {into.shape[1]}.")
    for columns in row.chunks():
        into[columns] = row.read(columns)
    return target


def in_memory(value: Any) -> Any:
    """Return a value, or containers of such, with a copy in place of each `mapped` tensor."""
    return tree_map(lambda it: copy(torch.empty_like(it), it) if is_mapped(it) else it, value)


def absent(width: int, like: Any) -> Tensor:
    """Return zeros that take no memory, to stand for some columns of a `TensorRow`."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(width)


class TensorRow:
    """Stands for a tensor of shape ``(1, d)``: this rank's part of some tensors, in their order.

    The tensors keep their own memory: ``row[a:b]`` copies some columns out, and assigning to it
    copies them back. Several number types are read in the widest, and in ``least`` at least.
    """

    def __init__(self, tensors: Iterable[Any], least: torch.dtype | None = None) -> None:
        self.parameters = list(tensors)
        self.sizes = [local(p).numel() for p in self.parameters]
        self._starts = list(accumulate(self.sizes, initial=0))
        types = {p.dtype for p in self.parameters}.union(filter(None, [least]))
        self.dtype = reduce(torch.promote_types, types or {torch.bool})
        self.shape = torch.Size((1, self._starts[-1]))
        self._mapped = any(map(is_mapped, self.parameters))

    @property
    def device(self) -> torch.device:
        """Where copies are made. It follows a model that is moved."""
        return self.parameters[0].device

    def chunks(self, columns: slice | None = None) -> list[slice]:
        """Cut some columns, or all, in runs that take little memory."""
        return chunks(columns or slice(0, self.shape[1]), self.shape[1])

    def __getitem__(self, columns: slice) -> Tensor:
        values = empty((1, columns.stop - columns.start), self.dtype, self.device)
        self.fill(values, columns)
        return values

    def fill(self, values: Tensor, columns: slice) -> None:
        """Copy some columns into a row."""
        for k, entries, part in self._split(columns, values):
            for held, target in self._paired(self._source(k), entries, part):
                target.copy_(held)

    def read(self, columns: slice) -> Tensor:
        """Return some columns: their own memory if they lie in one tensor, or else a copy."""
        k = bisect_right(self._starts, columns.start) - 1
        within = k < len(self.sizes) and columns.stop <= self._starts[k + 1]
        if within and (view := self._view(k)) is not None:
            return view[None, shifted(columns, self._starts[k])]
        return self[columns]

    def __setitem__(self, columns: slice, values: Tensor) -> None:
        for k, entries, part in self._split(columns, values):
            self._assign(k, entries, part)

    def add(self, columns: slice, values: Tensor) -> None:
        """Add to some columns."""
        for k, entries, part in self._split(columns, values):
            if (view := self._view(k)) is not None:
                view[entries].add_(part.to(view.device))
                continue
            span = shifted(entries, -self._starts[k])
            for chunk in self.chunks(span):
                self[chunk] = self[chunk].add_(part[shifted(chunk, span.start)].to(self.device))

    def _source(self, k: int) -> Tensor:
        return self.parameters[k]

    def _assign(self, k: int, entries: slice, values: Tensor) -> None:
        if self.parameters[k].stride() == (0,):  # It is `absent`.
            return
        for held, new in self._paired(self._source(k), entries, values):
            held.copy_(new)

    def _split(self, columns: slice, values: Tensor) -> Iterable[tuple[int, slice, Tensor]]:
        """Return each tensor among some columns: its number, which entries, and their values."""
        start, stop, starts, sizes = columns.start, columns.stop, self._starts, self.sizes
        tensors = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        runs = [slice(max(start - starts[k], 0), min(stop - starts[k], sizes[k])) for k in tensors]
        parts = values[0].split([it.stop - it.start for it in runs]) if runs else ()
        return zip(tensors, runs, parts, strict=True)

    def _paired(self, tensor: Tensor, entries: slice, values: Tensor) -> Iterator[Sequence[Tensor]]:
        """Yield matching views of a run of a tensor's entries, and of as many values."""
        tensor = local(tensor)
        if entries == slice(0, tensor.numel()) and not self._mapped:
            yield tensor, values.view_as(tensor)
        elif tensor.is_contiguous():
            yield (held := tensor.view(-1)[entries]), values
            if self._mapped and is_mapped(held):
                page_out(held.data_ptr(), held.nbytes)
        else:
            first = 0
            for block in blocks(tensor.shape, entries.start, entries.stop):
                held = tensor[tuple(slice(it.start, it.stop) for it in block)]
                yield held, values[first : (first := first + held.numel())].view_as(held)

    def _view(self, k: int) -> Tensor | None:
        """Return a flat view of a tensor, if it is contiguous and has the row's type and device."""
        tensor = local(self.parameters[k])
        fits = tensor.is_contiguous() and (tensor.dtype, tensor.device) == (self.dtype, self.device)
        return tensor.view(-1) if fits and not self._mapped else None
