"""The columns of a model that one rank steps and exchanges, and the chunks that it does so in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.rows import chunks, shifted, slices
from eigengossip.core.tensors import empty, kept
from eigengossip.runtime.lazy import Lazy
from eigengossip.runtime.row import Row, absent, local
from eigengossip.runtime.shards.placement import Placement
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.shards.spread import Holder, Spread
from eigengossip.runtime.transport.peers import Peers


class Chunk(NamedTuple):
    """Some of a rank's columns, which are exchanged at once.

    Attributes
    ----------
    number
        Its place in its fragment, or None if the rank has no part in this ``wave``.
    wave
        The model's columns that each rank of a sharded site takes at the same time.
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
        """Return that to a tensor of a rank's columns."""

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
        That of the row, or of the whole model if that is gathered.
    own_messages
        Whether each rank of a site has other columns.
    gathers, dealt
        Whether the ranks pass their columns to each other, and if so whether each takes only some.
    """

    gathers = dealt = False
    layout = Layout()

    def __init__(
        self, row: Row, fragments: int, *, offload: bool, own_messages: bool = False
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

    def access(self, row: Row, purpose: str = "a step") -> Access:
        """Return the access to these columns of a row like the parameters'."""
        return Access(lambda it: row.read(it.own), lambda it, new: row.__setitem__(it.own, new))

    def layout_of(self, chunk: Chunk) -> Layout:
        """Return that of a chunk's columns."""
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

    def clone(self, row: Row | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of these columns of the parameters, or of a like row."""
        values = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)
        self.transfer(self.access(row or self.row), Access.of(values))
        return values

    def to(self, dtype: torch.dtype, copy: bool = True) -> Tensor:
        """Return a copy in another number type, which is made when it is first used."""
        return Lazy.of(self.shape, dtype, self.device, lambda: self.clone(dtype=dtype))

    def assign(self, values: Tensor, row: Row | None = None) -> None:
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
        return self.clone(Row(gradients, self.dtype))

    @contextmanager
    def with_gradient(self, values: Tensor) -> Iterator[None]:
        """Put a copy of a row in place of the gradients for a while. Optimisers may change it."""
        parameters = self.row.parameters
        saved = [p.grad for p in parameters]
        try:
            for p in parameters:
                p.grad = torch.empty_like(p)
            self.assign(values, Row((p.grad for p in parameters), self.dtype))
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

    def around(self, buffer: Tensor, fragment: int) -> Row:
        """Return a row like the parameters', in which a `buffer` is one fragment."""
        return Row([absent(self.held[fragment].start, buffer), buffer])


class Gathered(Columns):
    """Stands for ``x`` at a sharded site, whose ranks gather the model's columns chunk by chunk.

    So it exchanges what a site of one rank would. If the chunks are ``dealt``, each rank steps and
    sends its own. Otherwise each gathers all.
    """

    gathers = True

    def __init__(
        self,
        row: Row,
        fragments: int,
        width: int,
        placements: Sequence[Placement],
        ranks: Peers,
        *,
        offload: bool,
        dealt: bool,
    ) -> None:
        super().__init__(row, fragments, offload=offload, own_messages=dealt)
        self._ranks, self._shares, rank = ranks, [it.held for it in placements], ranks.rank
        self.model_width, self.dealt, (held, owned) = width, dealt, placements[rank]
        assert owned
        cuts, self.shape = slices(width, fragments), torch.Size((1, owned.width))
        self.fragments, self.held = [*map(owned.span, cuts)], [*map(held.span, cuts)]
        self.chunks = []
        for part, found in zip(cuts, waves(width, fragments, len(placements), dealt), strict=True):
            starts = {it.start: k for k, it in enumerate(chunks(part, width))}
            own = [wave.get(rank, slice(part.stop, part.stop)) for wave in found]
            self.chunks.append(
                [
                    Chunk(starts.get(it.start), owned.span(it), wave)
                    for it, wave in zip(own, found, strict=True)
                ]
            )

    def access(self, row: Row, purpose: str = "a step") -> Access:
        """Return the access to these columns of a row like the parameters', for all ranks."""
        holders = (Holder(*it, row) for it in enumerate(self._shares))
        spread = Spread(self._ranks, holders, self.model_width, f"the gathering of {purpose}")

        def write(chunk: Chunk, values: Tensor) -> None:
            if self.dealt:
                spread.scatter(chunk.wave, values.to(spread.dtype))
            else:
                spread[chunk.own] = values

        return Access(lambda chunk: spread.gather(chunk.wave), write)

    def layout_of(self, chunk: Chunk) -> Layout:
        """Return that of the model's columns that this rank takes."""
        return self.layout.cut(chunk.wave.get(self._ranks.rank, slice(0, 0)))


def waves(width: int, fragments: int, ranks: int, dealt: bool) -> list[list[dict[int, slice]]]:
    """Return, for each fragment, the chunks that the ranks take together, by rank."""
    found, first = [], 0
    for part in slices(width, fragments):
        cuts = chunks(part, width)
        if dealt:
            turns = [((first + k) % ranks, chunk) for k, chunk in enumerate(cuts)]
            found.append([dict(turns[k : k + ranks]) for k in range(0, len(cuts), ranks)])
        else:
            found.append([dict.fromkeys(range(ranks), chunk) for chunk in cuts])
        first += len(cuts)
    return found


def dealt_share(width: int, fragments: int, ranks: int, rank: int) -> Share:
    """Return the chunks that are dealt to a rank."""
    own = (wave.get(rank) for part in waves(width, fragments, ranks, True) for wave in part)
    return Share.of_runs((it.start, it.stop) for it in own if it)
