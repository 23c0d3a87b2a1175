"""A row that is spread over the ranks of a site, and is put together a chunk at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from eigengossip.algorithms.rows import chunks
from eigengossip.core.tensors import CPU, empty
from eigengossip.runtime.row import TensorRow
from eigengossip.runtime.shards.share import Box, Share
from eigengossip.runtime.transport.peers import Alone, Peers


class Holder(NamedTuple):
    """A rank with a share of a row. Only on that rank are the values read."""

    rank: int
    share: Share
    row: TensorRow


class Spread:
    """A row of some width, of which each holder has a share. All ranks make the same calls.

    The ``purpose`` keeps its transfers apart from those of another thread.
    """

    def __init__(self, ranks: Peers, holders: Iterable[Holder], width: int, purpose: str) -> None:
        self._ranks, self._holders, self._purpose = ranks, list(holders), purpose
        self._own = [it for it in self._holders if it.rank == ranks.rank]
        self.width, like = width, (self._own or self._holders)[0].row
        self.dtype, self.device = like.dtype, like.device if self._own else CPU

    @classmethod
    def alone(cls, ranks: Peers, row: TensorRow) -> "Spread":
        """Return a row that every rank holds in full."""
        share = Share.full(row.shape[1])
        return cls(ranks, (Holder(k, share, row) for k in range(ranks.size)), share.width, "")

    @classmethod
    def of_boxes(
        cls, shape: Sequence[int], parts: Iterable[Tensor], boxes: Iterable[Box | None]
    ) -> "Spread":
        """Return one tensor as a row, given all of its parts and where each lies."""
        holders = (
            Holder(0, Share.of([shape], [box]), TensorRow([part]))
            for part, box in zip(parts, boxes, strict=True)
        )
        return cls(Alone(), holders, math.prod(shape), "")

    def __getitem__(self, columns: slice) -> Tensor:
        """Return some columns on every rank. They may be the holder's own memory."""
        return self.gather(dict.fromkeys(range(self._ranks.size), columns))

    def __setitem__(self, columns: slice, values: Tensor) -> None:
        """Set some columns, whose values every rank has."""
        for _, share, row in self._own:
            row[share.span(columns)] = share.extract(columns, values)

    def copy_to(
        self,
        target: TensorRow,
        shares: Sequence[Share],
        columns: slice | None = None,
        *,
        add: bool = False,
    ) -> None:
        """Copy or ``add`` some columns, or all, to a row of which the ranks hold other shares."""
        own, write = shares[self._ranks.rank], target.add if add else target.__setitem__
        for chunk in chunks(columns or slice(0, self.width), self.width):
            spans = enumerate(share.span(chunk) for share in shares)
            wanted = {rank: chunk for rank, span in spans if span.start < span.stop}
            values = self.gather(wanted)
            if self._ranks.rank in wanted:
                write(own.span(chunk), own.extract(chunk, values))

    def gather(self, wanted: Mapping[int, slice]) -> Tensor:
        """Give each rank the columns that it wants, and return those of this rank, if any."""
        me, found = self._ranks.rank, []
        outboxes = defaultdict[int, list[Tensor]](list)
        inboxes = defaultdict[int, list[Tensor]](list)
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
        full = empty((1, width), self.dtype, self.device)
        for share, values in found:
            for target, part in share.pieces(columns, full, values.to(self.device)):
                target.copy_(part)
        return full

    def _inbox(self, span: slice) -> Tensor:
        return empty((1, span.stop - span.start), self.dtype, CPU)

    def _sources(self, rank: int) -> list[Holder]:
        """Return one holder of each share for a rank. Its own are preferred, and come last."""
        chosen = (
            next((it for it in replicas if it.rank == rank), replicas[rank % len(replicas)])
            for replicas in self._replicas
        )
        return sorted(chosen, key=lambda it: it.rank == rank)

    @cached_property
    def _replicas(self) -> list[list[Holder]]:
        groups = defaultdict[Share, list[Holder]](list)
        for holder in self._holders:
            groups[holder.share].append(holder)
        return list(groups.values())
