"""A row that is spread over the ranks of a site, and is put together a chunk at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from eigengossip.algorithms.rows import chunks
from eigengossip.core.tensors import CPU, empty
from eigengossip.runtime.row import Row
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.transport.peers import Peers


class Holder(NamedTuple):
    """A rank with a share of a row. Only on that rank are the values read."""

    rank: int
    share: Share
    row: Row


class Spread:
    """The holders of a row of some width. All ranks gather and scatter together.

    The ``purpose`` keeps its transfers apart from those of another thread.
    """

    def __init__(self, ranks: Peers, holders: Iterable[Holder], width: int, purpose: str) -> None:
        self._ranks, self._holders, self._purpose = ranks, list(holders), purpose
        self._own = [it for it in self._holders if it.rank == ranks.rank]
        self.width, like = width, (self._own or self._holders)[0].row
        self.dtype, self.device = like.dtype, like.device if self._own else CPU

    @classmethod
    def alone(cls, ranks: Peers, row: Row) -> "Spread":
        """Return a row that every rank holds whole."""
        share = Share.whole(row.shape[1])
        return cls(ranks, (Holder(k, share, row) for k in range(ranks.size)), share.width, "")

    def __getitem__(self, columns: slice) -> Tensor:
        """Return some columns on every rank. They may be the holder's own memory."""
        return self.gather(dict.fromkeys(range(self._ranks.size), columns))

    def __setitem__(self, columns: slice, values: Tensor) -> None:
        """Set some columns, whose values every rank has."""
        for _, share, row in self._own:
            row[share.span(columns)] = share.extract(columns, values)

    def dealt(
        self, shares: Sequence[Share], columns: slice | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield this rank's new share of some columns or all, chunk by chunk, with their places."""
        own = shares[self._ranks.rank]
        for chunk in chunks(columns or slice(0, self.width), self.width):
            spans = enumerate(share.span(chunk) for share in shares)
            wanted = {rank: chunk for rank, span in spans if span.start < span.stop}
            values = self.gather(wanted)
            if self._ranks.rank in wanted:
                yield own.span(chunk), own.extract(chunk, values)

    def gather(self, wanted: Mapping[int, slice]) -> Tensor:
        """Return the columns that this rank is to get, given those of each. They may be none."""
        me, found = self._ranks.rank, []
        outboxes, inboxes = (
            defaultdict[int, list[Tensor]](list),
            defaultdict[int, list[Tensor]](list),
        )
        for rank, columns in wanted.items():
            for holder in self._sources(rank):
                span = holder.share.span(columns) if me in (rank, holder.rank) else slice(0, 0)
                if span.start == span.stop:
                    continue
                values = holder.row.read(span) if holder.rank == me else self._inbox(span)
                if rank != me:
                    outboxes[rank].append(values.cpu())
                    continue
                found.append((holder.share, values))
                if holder.rank != me:
                    inboxes[holder.rank].append(values)
        if outboxes or inboxes:
            self._ranks.swap(self._purpose, outboxes, inboxes)
        return self._assembled(wanted.get(me, slice(0, 0)), found)

    def scatter(self, given: Mapping[int, slice], values: Tensor) -> None:
        """Undo `gather`, where each rank holds one share."""
        me, ((_, own, row),) = self._ranks.rank, self._own
        outboxes = {
            rank: [part.cpu()]
            for rank, share, _ in self._holders
            if me in given and rank != me and (part := share.extract(given[me], values)).numel()
        }
        spans = {rank: own.span(columns) for rank, columns in given.items() if rank != me}
        inboxes = {rank: [self._inbox(it)] for rank, it in spans.items() if it.start < it.stop}
        transfer = self._ranks.send(self._ranks.expect(self._purpose, inboxes, "back"), outboxes)
        if me in given:
            self[given[me]] = values
        self._ranks.finish(transfer)
        for rank, (part,) in inboxes.items():
            row[spans[rank]] = part.to(self.device)

    def _assembled(self, columns: slice, found: list[tuple[Share, Tensor]]) -> Tensor:
        width = columns.stop - columns.start
        if len(found) == 1 and found[0][1].shape[1] == width and found[0][0].width == self.width:
            return found[0][1].to(self.device)
        whole = empty((1, width), self.dtype, self.device)
        for share, values in found:
            for target, part in share.pieces(columns, whole, values.to(self.device)):
                target.copy_(part)
        return whole

    def _inbox(self, span: slice) -> Tensor:
        return empty((1, span.stop - span.start), self.dtype, CPU)

    def _sources(self, rank: int) -> list[Holder]:
        """Return a holder of each different share for a rank: itself, if it can be, and last."""
        chosen = (
            next((it for it in alike if it.rank == rank), alike[rank % len(alike)])
            for alike in self._alike
        )
        return sorted(chosen, key=lambda it: it.rank == rank)

    @cached_property
    def _alike(self) -> list[list[Holder]]:
        groups = defaultdict[Share, list[Holder]](list)
        for holder in self._holders:
            groups[holder.share].append(holder)
        return list(groups.values())
