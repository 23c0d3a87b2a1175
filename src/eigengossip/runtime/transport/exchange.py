"""One row of ``W @ x``, by messages to and from this rank's neighbours."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from eigengossip.algorithms.base import Encoded
from eigengossip.core import draws
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import uniform, zeros
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.steps import steps_expected
from eigengossip.runtime.transport.collectives import all_reduce, own_slice
from eigengossip.runtime.transport.peers import Peers, Transfer

Forms: TypeAlias = tuple[tuple[torch.Size, torch.dtype], ...]

_PIECE = 2**18


class Route(NamedTuple):
    """A rank's part in one gossip step: its own weight, those of its senders, and its receivers."""

    own: float
    senders: dict[int, float]
    receivers: list[int]

    @classmethod
    def of(cls, mixing: Mixing, rank: int) -> "Route":
        """Read a matrix's row and column. With a low-rank part, every pair is linked."""
        unit = np.eye(1, mixing.n, rank)[0]
        row, column = mixing.transposed() @ unit, mixing @ unit
        senders, receivers = (
            np.flatnonzero(((line != 0) | bool(mixing.rank)) & (unit == 0)).tolist()
            for line in (row, column)
        )
        return cls(float(row[rank]), {other: float(row[other]) for other in senders}, receivers)


class Exchange:
    """Gossips this rank's rows, with an inbox for each neighbour of each step that it expects.

    Attributes
    ----------
    round
        The number of the round that is under way, or is next.
    sent
        The bytes of all messages that have been delivered.
    """

    def __init__(self, peers: Peers, gossip: Gossip, seed: int, *, reduces: bool) -> None:
        self._peers, self._gossip, self._seed, self._reduces = peers, gossip, seed, reduces
        self._stochastic = gossip.doubly_stochastic
        route_of = lru_cache(gossip.schedule.period or 1)(partial(Route.of, rank=peers.rank))
        self._routes = lru_cache(2)(
            lambda turn: route_of(gossip.schedule.mixing(turn, gossip.seed))
        )
        self._inboxes: dict[tuple[int, int, Forms], list[Tensor]] = {}
        self._usual: Forms | None = None  # of the first transfer of a round
        self._expected: dict[tuple[int, Forms], Transfer] = {}  # by round
        self._early: tuple[Transfer, Tensor | Encoded] | None = None
        self.sent = 0
        self._enter(0)

    def mix(self, rows: Sequence[Tensor]) -> None:
        """Overwrite each row with this rank's row of ``W @ rows``."""
        steps = self._gossip.steps
        if self._idle:
            return
        if self._reduces:
            for row in rows:
                first = self._expect([own_slice(self._peers, row)])
                self.sent += all_reduce(self._peers, row, first)
        elif steps.interval:
            for row in rows:
                self.nudge(row, row)
        else:
            for _ in range(steps.count):
                self._average(rows)

    def nudge(self, x: Tensor, message: Tensor | Encoded) -> Tensor:
        """Add this rank's row of ``W @ message - message`` to x, and return it."""
        if self._idle:
            return x
        if (steps := self._gossip.steps).single:
            return self._nudge(x, message)
        rows = message.decoded() if isinstance(message, Encoded) else message
        return x.add_(steps.pull(rows, lambda v: self._nudge(torch.zeros_like(v), v)))

    def uniform(self, like: Tensor, rank: int) -> Tensor:
        """Return the random numbers that the simulator gives a node in this round."""
        key = draws.bits(self._seed, Purpose.ALGORITHM, self.round, [rank]).view(np.int64)
        return uniform(torch.from_numpy(key).to(like.device), like)

    def advance(self) -> None:
        """Enter the next round, and be ready for messages like those of the last."""
        self._enter(self.round + 1)
        self._expected = {key: it for key, it in self._expected.items() if key[0] >= self.round}
        if self._usual is None:
            return
        gap = self._gossip.local_steps
        upcoming = self.round + (-1 - self.round) % gap
        for t in range(upcoming, upcoming + gap * self._depth(self._usual), gap):
            if (t, self._usual) not in self._expected:
                self._expected[t, self._usual] = self._receive(t, 0, self._usual)

    def send_ahead(self, ahead: Callable[[], Tensor | Encoded | None]) -> None:
        """Send the round's first message now, if it is known and has not gone yet."""
        if not (self._idle or self._early) and (message := ahead()) is not None:
            message = message.clone() if isinstance(message, Tensor) else message
            self._early = self._launch(_packed(message)), message

    def restart(self, rounds: int, sent: int) -> None:
        """Take up a saved position."""
        self._enter(rounds)
        self.sent, self._expected = sent, {}

    def settle(self) -> None:
        """Let a message that was sent ahead arrive. To abandon it would block the connection."""
        early, self._early = self._early, None
        if early:
            self._peers.finish(early[0])

    def _enter(self, t: int) -> None:
        self.round, self._count, self._route = t, 0, self._route_in(t)
        self._idle = not (self._route.senders or self._route.receivers)

    def _route_in(self, t: int) -> Route:
        turn, phase = divmod(t, self._gossip.local_steps)
        return self._routes(turn) if phase == self._gossip.local_steps - 1 else Route(1.0, {}, [])

    def _average(self, rows: Sequence[Tensor]) -> None:
        received = self._arrivals(self._launch(rows))
        senders, lost = self._route.senders, self._peers.lost
        own = self._route.own + sum(senders[rank] for rank in lost & senders.keys())
        # A running mean takes one pass for each neighbour, and cannot scale the row by rounding.
        running = self._stochastic and min([own, *senders.values()]) >= 0
        for row in () if running else rows:
            row.mul_(own)
        for _, weight, parts in received:
            own += weight
            for row, part in zip(rows, parts, strict=True):
                if running:
                    row.lerp_(part, weight / own if weight else 0)
                else:
                    row.add_(part, alpha=weight)

    def _nudge(self, x: Tensor, message: Tensor | Encoded) -> Tensor:
        """Add up differences, whose rounding errors cancel across each symmetric link."""
        transfer, message = self._early or (self._launch(_packed(message)), message)
        self._early = None
        own = message if isinstance(message, Tensor) else _expanded(message, message.parts)
        for rank, weight, parts in self._arrivals(transfer):
            theirs = parts[0]
            if isinstance(message, Encoded):
                unpacked = message.packing.unpack(partial(self.uniform, x, rank), *parts)
                theirs = _expanded(message, unpacked)
            # On a CPU, pieces that fit the cache save a pass over memory for each operation.
            pieces = (v.split(_PIECE if x.is_cpu else x.numel(), 1) for v in (x, theirs, own))
            for total, plus, minus in zip(*pieces, strict=True):
                total.add_(plus.to(x.dtype).sub_(minus), alpha=weight)
        if not self._stochastic:
            x.add_(own, alpha=self._route.own + sum(self._route.senders.values()) - 1)
        return x

    def _launch(self, parts: Sequence[Tensor]) -> Transfer:
        self._device = parts[0].device
        travelling = [part.to(self._peers.device).contiguous() for part in parts]
        outboxes = dict.fromkeys(self._route.receivers, travelling)
        return self._peers.send(self._expect(travelling), outboxes)

    def _arrivals(self, transfer: Transfer) -> Iterator[tuple[int, float, list[Tensor]]]:
        """Wait, and then return each living sender with its weight and what it sent."""
        peers, known = self._peers, len(self._peers.lost)
        peers.finish(transfer)
        if len(peers.lost) > known:
            self._inboxes.clear()  # A frozen rank may yet write to one.
        self.sent += sum(
            tensor.nbytes
            for rank in transfer.outboxes.keys() - peers.lost
            for tensor in transfer.outboxes[rank]
        )
        return (
            (rank, weight, [part.to(self._device) for part in transfer.inboxes[rank]])
            for rank, weight in self._route.senders.items()
            if rank not in peers.lost
        )

    def _expect(self, parts: Sequence[Tensor]) -> Transfer:
        """Return the round's next transfer, which may have been waiting for these parts."""
        forms, count = tuple((part.shape, part.dtype) for part in parts), self._count
        self._count += 1
        if count == 0:
            self._usual = forms
            if waiting := self._expected.pop((self.round, forms), None):
                return waiting
        return self._receive(self.round, count, forms)

    def _receive(self, t: int, count: int, forms: Forms) -> Transfer:
        peers, inboxes = self._peers, {}
        bank = t // self._gossip.local_steps % self._depth(forms)
        for slot, rank in enumerate(r for r in self._route_in(t).senders if r not in peers.lost):
            if (key := (bank, slot, forms)) not in self._inboxes:
                self._inboxes[key] = [zeros(*form, peers.device) for form in forms]
            inboxes[rank] = self._inboxes[key]
        # Slices differ in size from rank to rank, but all of an all-reduce's rounds are alike.
        return peers.expect(f"round {t}", inboxes, (count, None if self._reduces else forms))

    def _depth(self, forms: Forms) -> int:
        size = sum(shape.numel() * dtype.itemsize for shape, dtype in forms)
        return steps_expected(size, self._gossip.schedule.period)


def _expanded(message: Encoded, parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if message.packing.narrowed else message.decode(*parts)


def _packed(message: Tensor | Encoded) -> Sequence[Tensor]:
    return message.packing.pack(*message.parts) if isinstance(message, Encoded) else [message]
