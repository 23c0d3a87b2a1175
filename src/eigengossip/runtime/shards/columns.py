"""The columns of a model that one rank steps and exchanges, and the chunks that it does so in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.rows import chunks, shifted, slices
from eigengossip.core.tensors import empty, kept
from eigengossip.runtime.lazy import Lazy
from eigengossip.runtime.row import TensorRow, absent, local
from eigengossip.runtime.shards.placement import Placement
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.shards.spread import Holder, Spread
from eigengossip.runtime.transport.peers import Peers

#: The model's columns that the ranks of a sharded site take at the same time, by rank.
Wave = Mapping[int, slice]


class Chunk(NamedTuple):
    """Some of a rank's ``own`` columns, which are exchanged at once.

    ``number`` is its place in its fragment, or None if the rank has no part in this ``wave``.
    """

    number: int | None
    own: slice
    wave: Mapping[int, slice] = {}


class Access(NamedTuple):
    """Reads and writes the chunks of a row. What is read may be the row's own memory."""

    read: Callable[[Chunk], Any]
    write: Callable[[Chunk, Tensor], None]

    @classmethod
    def of(cls, values: Tensor) -> "Access":
        """Return the access to a tensor that holds the rank's columns."""

        def write(chunk: Chunk, new: Tensor) -> None:
            values[:, chunk.own] = new

        return cls(lambda chunk: values[:, chunk.own], write)


class Columns:
    """Stands for ``x`` on a rank that steps the very columns which it holds.

    Attributes
    ----------
    fragments, held, chunks
        For each fragment: its place among these columns, that in the rank's row, and its chunks.
    layout
        The tensors in the row, or in the full model if the ranks gather that.
    own_messages
        Whether each rank of a site has other columns, and so sends its own messages.
    gathers, round_robin
        Whether the ranks pass their columns to each other, and whether they then take the chunks in
        turn. Otherwise each takes all.
    """

    gathers = round_robin = False
    layout = Layout()

    def __init__(
        self, row: TensorRow, fragments: int, *, offload: bool, own_messages: bool = False
    ) -> None:
        self.row, self.offload, self.own_messages = row, offload, own_messages
        self.shape, self.dtype, self.model_width = row.shape, row.dtype, row.shape[1]
        self.fragments = self.held = slices(row.shape[1], fragments)
        self.chunks = [[Chunk(*it) for it in enumerate(row.chunks(part))] for part in self.held]
        self._spare: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """Where it is computed on."""
        return self.row.device

    def access(self, row: TensorRow, purpose: str = "a step") -> Access:
        """Return the access to these columns of a row like the parameters'."""
        return Access(lambda it: row.read(it.own), lambda it, new: row.__setitem__(it.own, new))

    def layout_of(self, chunk: Chunk) -> Layout:
        """Return the layout of a chunk's columns."""
        return self.layout.cut(chunk.own)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return memory for the state of the exchanges."""
        return kept(shape, dtype, self.device, self.offload)

    def fetched(self, state: Tensor) -> Tensor:
        """Return a chunk of the state where it is computed on. Changes must be copied back."""
        return state.to(self.device, copy=self.offload, non_blocking=True)

    def copies(self) -> list[Tensor]:
        """Return a copy of each fragment, as a state."""
        read, found = self.access(self.row).read, []
        for part, own in zip(self.fragments, self.chunks, strict=True):
            found.append(self.empty((1, part.stop - part.start), self.dtype))
            for chunk in own:
                found[-1][:, shifted(chunk.own, part.start)] = read(chunk)
        return found

    def clone(self, row: TensorRow | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of these columns of the parameters, or of a like row."""
        values = empty(self.shape, dtype or self.dtype, self.device)
        self.transfer(self.access(row or self.row), Access.of(values))
        return values

    def to(self, dtype: torch.dtype, copy: bool = True) -> Tensor:
        """Return a copy in another number type, which is made when it is first used."""
        return Lazy.of(self.shape, dtype, self.device, lambda: self.clone(dtype=dtype))

    def assign(self, values: Tensor, row: TensorRow | None = None) -> None:
        """Set these columns of the parameters, or of a like row."""
        self.transfer(Access.of(values), self.access(row or self.row))

    def transfer(
        self, source: Access, target: Access, fragment: int | None = None, *, add: bool = False
    ) -> None:
        """Copy a fragment or all, or ``add`` it."""
        for chunk in chain(*self.chunks) if fragment is None else self.chunks[fragment]:
            values = source.read(chunk).to(self.device)
            target.write(chunk, target.read(chunk).add_(values) if add else values)

    def gradient(self) -> Tensor:
        """Return the gradients as a new row, with zeros for those that are missing."""
        gradients = (
            absent(size, p) if p.grad is None else local(p.grad).to_dense()
            for p, size in zip(self.row.parameters, self.row.sizes, strict=True)
        )
        return self.clone(TensorRow(gradients, self.dtype))

    @contextmanager
    def with_gradient(self, values: Tensor) -> Iterator[None]:
        """Put a copy of a row in place of the gradients for a while. Optimisers may change it."""
        parameters = self.row.parameters
        saved = [p.grad for p in parameters]
        try:
            for p in parameters:
                p.grad = torch.empty_like(p)
            self.assign(values, TensorRow((p.grad for p in parameters), self.dtype))
            yield
        finally:
            for p, gradient in zip(parameters, saved, strict=True):
                p.grad = gradient

    def buffer(self, fragment: int) -> Tensor:
        """Return memory for what this rank holds of a fragment. Fresh pages would be slow."""
        size = self.held[fragment].stop - self.held[fragment].start
        spare, self._spare = self._spare, None
        if spare is None or spare.device != self.device:
            spare = empty([max(it.stop - it.start for it in self.held)], self.dtype, self.device)
        return spare.as_strided((1, size), (size, 1))

    def recycle(self, buffer: Tensor) -> None:
        """Keep a `buffer` for the next fragment."""
        room = max(it.stop - it.start for it in self.held) * self.dtype.itemsize
        fits = buffer.dtype == self.dtype and buffer.untyped_storage().nbytes() >= room
        self._spare = buffer if fits and buffer.is_cpu else None

    def around(self, buffer: Tensor, fragment: int) -> TensorRow:
        """Return a row like the parameters', in which a `buffer` is one fragment."""
        return TensorRow([absent(self.held[fragment].start, buffer), buffer])


class Gathered(Columns):
    """Stands for ``x`` at a sharded site, whose ranks gather the model's columns chunk by chunk.

    So the site exchanges what a site of one rank would.

    Attributes
    ----------
    placements
        What each rank holds of the parameters, and of the state.
    """

    gathers = True

    def __init__(
        self,
        row: TensorRow,
        fragments: int,
        width: int,
        shares: Sequence[Share],
        ranks: Peers,
        round_robin: bool,
        *,
        offload: bool,
    ) -> None:
        super().__init__(row, fragments, offload=offload, own_messages=round_robin)
        self._ranks, self.model_width, self.round_robin = ranks, width, round_robin
        cuts = slices(width, fragments)
        waves = _waves([chunks(part, width) for part in cuts], ranks.size, round_robin)
        owned = [_taken(waves, k) if round_robin else Share.full(width) for k in range(ranks.size)]
        self.placements = list(map(Placement, shares, owned))
        held, own = shares[ranks.rank], owned[ranks.rank]
        self.shape = torch.Size((1, own.width))
        self.fragments, self.held = list(map(own.span, cuts)), list(map(held.span, cuts))
        self.chunks = []
        for part, its_waves in zip(cuts, waves, strict=True):
            numbers = {it.start: k for k, it in enumerate(chunks(part, width))}
            self.chunks.append([])
            for wave in its_waves:
                columns = wave.get(ranks.rank, slice(part.stop, part.stop))
                self.chunks[-1].append(Chunk(numbers.get(columns.start), own.span(columns), wave))

    def access(self, row: TensorRow, purpose: str = "a step") -> Access:
        """Return the access to these columns of a row like the parameters', for all ranks."""
        holders = (Holder(k, it.held, row) for k, it in enumerate(self.placements))
        spread = Spread(self._ranks, holders, self.model_width, f"the gathering of {purpose}")

        def write(chunk: Chunk, values: Tensor) -> None:
            if self.round_robin:
                spread.scatter(chunk.wave, values.to(spread.dtype))
            else:
                spread[chunk.own] = values

        return Access(lambda chunk: spread.gather(chunk.wave), write)

    def layout_of(self, chunk: Chunk) -> Layout:
        """Return the layout of the model's columns that this rank takes."""
        return self.layout.cut(chunk.wave.get(self._ranks.rank, slice(0, 0)))


def _waves(fragments: list[list[slice]], ranks: int, round_robin: bool) -> list[list[Wave]]:
    """Group each fragment's chunks in waves."""
    if not round_robin:
        return [[dict.fromkeys(range(ranks), chunk) for chunk in cuts] for cuts in fragments]
    takers = cycle(range(ranks))
    turns = ([(next(takers), chunk) for chunk in cuts] for cuts in fragments)
    return [[dict(own[k : k + ranks]) for k in range(0, len(own), ranks)] for own in turns]


def _taken(waves: list[list[Wave]], rank: int) -> Share:
    """Return all columns that a rank takes."""
    own = (wave[rank] for wave in chain(*waves) if rank in wave)
    return Share.of_runs((it.start, it.stop) for it in own)
