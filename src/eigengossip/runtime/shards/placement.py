"""How an algorithm's state is sharded over a site's ranks, and moving it to another sharding."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eigengossip.algorithms.exchanges import PREFIX
from eigengossip.algorithms.rows import State, slices
from eigengossip.runtime.row import TensorRow, absent, copy
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.shards.spread import Holder, Spread
from eigengossip.runtime.transport.peers import Peers

#: Returns memory for an entry of a state, given its key, shape and type.
Allocate = Callable[[str, Sequence[int], torch.dtype], Tensor]
#: The key under which what 16-bit parameters could not hold is moved with a state.
REMAINDER = "remainder of the parameters"
_FRAGMENT = re.compile(rf"(?<=^{re.escape(PREFIX)})(\d+)\.\d+\.")


class Placement(NamedTuple):
    """The columns of which a rank holds the parameters, and those of which it keeps the state.

    If ``owned`` is None, the rank gossips its own shard: it keeps the state of what it holds, and
    cuts that in fragments itself.
    """

    held: Share
    owned: Share | None

    def share(self, key: str) -> Share:
        """Return the columns of an entry. A delayed exchange's gain lies with the parameters."""
        with_parameters = key == REMAINDER or (key.startswith(PREFIX) and key.endswith(".gain"))
        return self.held if with_parameters or self.owned is None else self.owned

    def parts(self, key: str, fragments: Sequence[slice]) -> dict[str, slice]:
        """Return the keys that an entry has in each fragment, with their place in its `share`."""
        share = self.share(key)
        if not key.startswith(PREFIX):
            return {key: slice(0, share.width)}
        spans = map(share.span, fragments) if self.owned else slices(share.width, len(fragments))
        return {_FRAGMENT.sub(rf"\1.{k}.", key): span for k, span in enumerate(spans)}


class Holding(NamedTuple):
    """The state that a rank has, or has read from a file. Other ranks use only its shapes."""

    rank: int
    placement: Placement
    state: State


@dataclass(frozen=True)
class SpreadState:
    """The state of a model of some width, in so many fragments. All ranks move it together."""

    ranks: Peers
    holdings: Sequence[Holding]
    width: int
    fragments: int

    @property
    def names(self) -> list[str]:
        """The keys of the algorithm's entries."""
        return sorted(self.holdings[0].state.keys() - {REMAINDER})

    def same_fragments(self, placements: Sequence[Placement]) -> bool:
        """Return whether other placements cut the same fragments, so that a codec can go on."""
        then = [it.placement for it in self.holdings]
        if all(it.owned or it.held == Share.full(self.width) for it in (*then, *placements)):
            return True
        return set(then) == set(placements)

    def rows(self, key: str) -> list[Spread]:
        """Return an entry's rows across all fragments, or none if it has not the model's columns.

        Fragments that lack it give zeros.
        """
        cuts, found = slices(self.width, self.fragments), []
        for rank, placement, state in self.holdings:
            parts = placement.parts(key, cuts)
            there = {it: state[it] for it in parts if it in state}
            widths = {it: span.stop - span.start for it, span in parts.items()}
            if not there or any(v.shape[1:] != (widths[it],) for it, v in there.items()):
                return []
            like = next(iter(there.values()))
            rows = (
                TensorRow(there[it][k] if it in there else absent(widths[it], like) for it in parts)
                for k in range(len(like))
            )
            found.append([Holder(rank, placement.share(key), row) for row in rows])
        return [self._spread(each, self.width) for each in zip(*found, strict=True)]

    def moved(self, to: Sequence[Placement], allocate: Allocate) -> State:
        """Return this rank's part of the same state, given the placement of each rank."""
        held = {(it.rank, it.placement): it.state for it in self.holdings}
        if all(it in held for it in enumerate(to)):
            own = held[self.ranks.rank, to[self.ranks.rank]]
            return {k: copy(allocate(k, own[k].shape, own[k].dtype), own[k]) for k in self.names}
        found: State = {}
        for key in self.names:
            found |= self.entries(key, to, allocate, self.fragments, only=key)
        return found

    def entries(
        self, key: str, to: Sequence[Placement], allocate: Allocate, fragments: int, only: str = ""
    ) -> State:
        """Return an entry for another placement, in some fragments or ``only`` one of those."""
        if not (rows := self.rows(key)):
            return {key: self.copied(key, allocate)} if key in self.holdings[0].state else {}
        cuts, found = slices(self.width, fragments), {}
        parts = to[self.ranks.rank].parts(key, cuts)
        widths = {it: span.stop - span.start for it, span in parts.items()}
        for it in [only] if only else parts:
            found[it] = allocate(it, (len(rows), widths[it]), rows[0].dtype)
        like, columns = next(iter(found.values())), slice(0, self.width)
        if only and len(parts) > 1 and to[0].owned:
            columns = cuts[list(parts).index(only)]
        for k, source in enumerate(rows):
            target = (found[it][k] if it in found else absent(widths[it], like) for it in parts)
            source.copy_to(TensorRow(target), [it.share(key) for it in to], columns)
        return found

    def copied(self, key: str, allocate: Allocate) -> Tensor:
        """Return a copy of an entry that is not sharded, on every rank."""
        like = self.holdings[0].state[key]
        share, target = Share.full(like.numel()), allocate(key, like.shape, like.dtype)
        holders = [Holder(rank, share, TensorRow([state[key]])) for rank, _, state in self.holdings]
        self._spread(holders, share.width).copy_to(TensorRow([target]), [share] * self.ranks.size)
        return target

    def _spread(self, holders: Sequence[Holder], width: int) -> Spread:
        return Spread(self.ranks, holders, width, "the moving of a state")
