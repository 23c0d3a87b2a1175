"""One row of ``W @ x``, by messages to and from this rank's neighbours."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from eigengossip.algorithms.parts.codecs import Codec, Encoded, decoded, narrowed
from eigengossip.algorithms.round import Handle, Message
from eigengossip.algorithms.rows import Rows, slices
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core import draws
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import uniform
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.messenger import Messenger
from eigengossip.runtime.transport.peers import Parcels, Peers, in_thread

#: Waits for a pull, adds it to a row that is given in pieces, and returns those.
Adder: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_CACHED = 2**18


class Exchange(Messenger):
    """What a `Round` does with all rows, done with this rank's alone.

    Attributes
    ----------
    narrow
        The type of a 16-bit model. Its messages travel in that, and are mixed in float32.
    """

    narrow: torch.dtype | None = None

    def __init__(self, peers: Peers, traffic: Traffic, seed: int) -> None:
        super().__init__(peers, traffic)
        self._seed, self._steps = seed, traffic.gossip.steps
        self._stochastic = traffic.gossip.doubly_stochastic
        self._early: tuple[Adder, Parcels] | None = None

    def mix(self, rows: Sequence[Tensor]) -> None:
        """Overwrite each row with this rank's row of ``W @ rows``."""
        if self.idle:
            return
        if self.traffic.reduces:
            self._start_all_reduce(rows)()
        elif self._steps.interval or self.narrow:
            self._mix_joined(rows)
        else:
            for _ in range(self._steps.count):
                self._average(rows)

    def add_correction(self, x: Sequence[Tensor], message: Message) -> None:
        """Add this rank's row of ``W @ message - message`` to x, which is given in pieces."""
        if self.idle:
            return
        if self._steps.single:
            self._start_adding(message)(x)
        else:
            pull = self._steps.pull(decoded(message), lambda v: self._start_correction(v)())
            for piece, part in zip(x, cut_like(pull, x), strict=True):
                piece.add_(part)

    def start_correction(self, message: Message) -> Handle:
        """Start ``W @ message - message``. The message must not change until that is finished."""
        if self.idle or not self._steps.single:
            self.add_correction([pull := torch.zeros_like(decoded(message))], message)
            return lambda: pull
        if self.traffic.reduces:
            reduce = self._start_all_reduce([decoded(message).clone()])
            return lambda: reduce()[0].sub_(decoded(message))
        return self._start_correction(message)

    def start_swap(self, message: Message) -> Handle:
        """Start to send a row to each neighbour."""
        if self.idle:
            return lambda: decoded(message)
        parts = self._packed(message := self._narrowed(message))
        outboxes = {
            rank: [part[k : k + 1] for part in parts] for k, rank in enumerate(self.route.senders)
        }
        self.count(outboxes)
        wait, device = self.start(outboxes, [part[:1] for part in parts]), _device(message)

        def finish() -> Tensor:
            with self.opened(wait(), self.peers.device) as received:
                rows = zip(*(received[rank] for rank in outboxes), strict=True)
                return unpacked(message, [torch.cat(part).to(device) for part in rows])

        return finish

    def start_mean(self, v: Tensor, codec: Codec) -> Handle:
        """Start what `Round.start_mean` does. Each rank averages the slice of its own number."""
        peers, parts = self.peers, slices(v.shape[1], self.peers.size)
        coded = dict(enumerate(codec(v[:, part]) for part in parts))
        outboxes = {rank: self._packed(message) for rank, message in coded.items()}
        own, mine = outboxes.pop(peers.rank), coded[peers.rank]
        self.count(outboxes)
        self.count(dict.fromkeys(peers.others, own))
        first = self.expect(own)

        def reduce() -> tuple[Tensor, Tensor]:
            error = v - torch.cat([message.decoded() for message in coded.values()], 1)
            inboxes = {rank: list(map(torch.empty_like, it)) for rank, it in outboxes.items()}
            second = peers.expect(first.purpose, inboxes, first.tag)
            peers.finish(peers.send(first, outboxes))
            with self.opened(first, v.device) as received:
                rows = {rank: unpacked(mine, it) for rank, it in received.items()}
                rows[peers.rank] = mine.decoded()
                exact = torch.cat([rows[rank] for rank in sorted(rows)]).mean(0)[None]
            means = {peers.rank: (handed := codec(exact)).decoded()}
            error[:, parts[peers.rank]] += peers.size * (exact - means[peers.rank])
            peers.finish(peers.send(second, dict.fromkeys(peers.others, self._packed(handed))))
            for rank, inbox in inboxes.items():
                means[rank] = unpacked(coded[rank], [part.to(v.device) for part in inbox])
            return torch.cat([means[rank] for rank in coded], 1), error

        return self._in_background(reduce)

    def uniform(self, like: Rows, rank: int) -> Tensor:
        """Return the random numbers that the simulator gives a node in this round."""
        key = draws.bits(self._seed, Purpose.ALGORITHM, self.round, [rank]).view(np.int64)
        return uniform(torch.from_numpy(key).to(like.device), like)

    def send_early(self, early: Callable[[], Message | None]) -> None:
        """Start the round's first `add_correction` now, if its message is known and unsent."""
        if not (self.idle or self._early) and (message := early()) is not None:
            message = self._narrowed(message)
            self._early = self._launch(message if isinstance(message, Encoded) else message.clone())

    def restart(self, rounds: int, sent: int) -> None:
        """Take up a saved position."""
        super().restart(rounds, sent)
        self._early = None

    def _narrowed(self, message: Message) -> Message:
        plain = self.narrow and not isinstance(message, Encoded)
        return narrowed(message, self.narrow) if plain else message

    def _mix_joined(self, rows: Sequence[Tensor]) -> None:
        joined = torch.cat([row.reshape(1, -1) for row in rows], 1)
        self.add_correction([row.view(1, -1) for row in rows], joined)

    def _average(self, rows: Sequence[Tensor]) -> None:
        parts = [self._packed(row)[0] for row in rows]
        wait = self.start(outboxes := dict.fromkeys(self.route.receivers, parts), parts)
        with self.opened(wait(), rows[0].device) as received:
            self.count(outboxes)
            own, senders, _ = self.route
            # A running mean takes one pass a neighbour, and cannot scale the row by rounding.
            running = self._stochastic and min([own, *senders.values()]) >= 0
            for row in () if running else rows:
                row.mul_(own)
            for rank, theirs in received.items():
                own += (weight := senders[rank])
                for row, part in zip(rows, theirs, strict=True):
                    if running:
                        row.lerp_(part, weight / own if weight else 0)
                    else:
                        row.add_(part, alpha=weight)

    def _start_correction(self, message: Message) -> Handle:
        add = self._start_adding(message)
        return lambda: add([torch.zeros_like(decoded(message))])[0]

    def _start_adding(self, message: Message) -> Adder:
        (add, outboxes), self._early = self._early or self._launch(self._narrowed(message)), None
        self.count(outboxes)
        return add

    def _launch(self, message: Message) -> tuple[Adder, Parcels]:
        route, parts = self.route, self._packed(message)
        wait = self.start(outboxes := dict.fromkeys(route.receivers, parts), parts)

        def add(x: Sequence[Tensor]) -> Sequence[Tensor]:
            """Add up differences, whose rounding errors cancel across each symmetric link."""
            short = isinstance(message, Encoded) and message.packing.narrowed
            own = message.parts[0] if short else decoded(message)
            # On a CPU, parts that fit the cache save passes over the memory.
            totals = [
                part for piece in x for part in piece.split(_CACHED if own.is_cpu else 2**62, 1)
            ]
            with self.opened(wait(), own.device) as received:
                for rank, got in received.items():
                    draw = partial(self.uniform, own, rank)
                    theirs = got[0] if short else unpacked(message, got, draw)
                    for total, plus, minus in zip(
                        totals, cut_like(theirs, totals), cut_like(own, totals), strict=True
                    ):
                        total.add_(plus.to(total.dtype).sub_(minus), alpha=route.senders[rank])
            for piece, part in () if self._stochastic else zip(x, cut_like(own, x), strict=True):
                piece.add_(part, alpha=route.own + sum(route.senders.values()) - 1)
            return x

        return add, outboxes

    def _start_all_reduce(self, rows: Sequence[Tensor]) -> Handle:
        peers, travelling = self.peers, [self._packed(row)[0] for row in rows]
        theirs = collectives.sliced(peers, travelling)
        own = theirs.pop(peers.rank)
        self.count(theirs)
        self.count(dict.fromkeys(theirs, own))
        first = self.expect(own)

        def reduce() -> Sequence[Tensor]:
            collectives.all_reduce(peers, travelling, first)
            self.recycle(first)
            for row, mean in zip(rows, travelling, strict=True):
                row.copy_(mean)
            return rows

        return self._in_background(reduce)

    def _in_background(self, reduce: Handle) -> Handle:
        """Give a delayed all-reduce a thread, as its second step must follow its first at once.

        NCCL needs all ranks' calls in one order, so there it runs when it is waited for.
        """
        if self.traffic.timing.delay and self.peers.backend != "nccl":
            reduce = in_thread(reduce).result
        return self.awaited(reduce)

    def _packed(self, message: Message) -> list[Tensor]:
        parts = message.packing.pack(*message.parts) if isinstance(message, Encoded) else [message]
        return [part.to(self.peers.device).contiguous() for part in parts]


def cut_like(row: Tensor, pieces: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return views of a row that are as wide as some pieces."""
    return row.split([piece.shape[1] for piece in pieces], 1)


def _device(message: Message) -> torch.device:
    return (message.parts[0] if isinstance(message, Encoded) else message).device


def unpacked(like: Message, parts: Sequence[Tensor], draw: Any = None) -> Tensor:
    """Return the rows of a message that has arrived, given this rank's own of the same kind."""
    return (
        like.decode(*like.packing.unpack(draw, *parts)) if isinstance(like, Encoded) else parts[0]
    )
