"""Where a site keeps an algorithm's state, and moving that state from one such way to another."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from eigengossip.algorithms.exchanges import PREFIX
from eigengossip.algorithms.rows import State, slices
from eigengossip.runtime.row import Row, absent, copy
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

    If ``owned`` is None, it keeps the state of what it holds, and cuts that in fragments itself.
    """

    held: Share
    owned: Share | None

    @classmethod
    def whole(cls, width: int) -> "Placement":
        """Return that of a rank which has all columns."""
        return cls(share := Share.whole(width), share)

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
    """The state that a rank has, or has read. On other ranks only its shapes are used."""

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
        """The keys of its entries."""
        return sorted(self.holdings[0].state)

    def without(self, key: str) -> "SpreadState":
        """Return it without an entry."""
        holdings = [
            it._replace(state={k: v for k, v in it.state.items() if k != key})
            for it in self.holdings
        ]
        return replace(self, holdings=holdings)

    def cut_as(self, placements: Sequence[Placement]) -> bool:
        """Return whether some placements have the same fragments, and a codec can go on."""
        then = [it.placement for it in self.holdings]
        if all(it.owned or it.held == Share.whole(self.width) for it in (*then, *placements)):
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
                Row(there[it][k] if it in there else absent(widths[it], like) for it in parts)
                for k in range(len(like))
            )
            found.append([Holder(rank, placement.share(key), row) for row in rows])
        return [self._spread(each, self.width) for each in zip(*found, strict=True)]

    def moved(self, to: Sequence[Placement], allocate: Allocate) -> State:
        """Return this rank's part of the same state, given the placement of each rank."""
        found: State = {}
        for key in self.names:
            own = self._held_as(to, key)
            if own is not None:
                found[key] = copy(allocate(key, own.shape, own.dtype), own)
                continue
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
            target = Row(found[it][k] if it in found else absent(widths[it], like) for it in parts)
            for span, values in source.dealt([it.share(key) for it in to], columns):
                target[span] = values
        return found

    def copied(self, key: str, allocate: Allocate) -> Tensor:
        """Return an entry of which all ranks have the whole."""
        like = self.holdings[0].state[key]
        share, target = Share.whole(like.numel()), allocate(key, like.shape, like.dtype)
        holders = [Holder(rank, share, Row([state[key]])) for rank, _, state in self.holdings]
        source, shares = self._spread(holders, share.width), [share] * self.ranks.size
        for span, values in source.dealt(shares):
            Row([target])[span] = values
        return target

    def _held_as(self, to: Sequence[Placement], key: str) -> Tensor | None:
        """Return this rank's entry, if all ranks have theirs as they are to."""
        held = {(it.rank, it.placement): it.state for it in self.holdings}
        fits = all(it in held for it in enumerate(to))
        return held[self.ranks.rank, to[self.ranks.rank]][key] if fits else None

    def _spread(self, holders: Sequence[Holder], width: int) -> Spread:
        return Spread(self.ranks, holders, width, "the moving of a state")
