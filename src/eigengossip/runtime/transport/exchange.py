"""One row of ``W @ x``, by messages to and from this rank's neighbours."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from torch import Tensor

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.codecs import Codec, Encoded, decoded, narrowed
from eigengossip.algorithms.round import Handle, Message
from eigengossip.algorithms.rows import BLOCK, Rows, empty, slices
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core import draws
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import uniform
from eigengossip.gossip.core import Gossip
from eigengossip.runtime.transport.messenger import Messenger, Slot
from eigengossip.runtime.transport.peers import Peers, Transfer

#: Waits for a correction, adds it to a row in place, and returns that.
Adder: TypeAlias = Callable[[Tensor], Tensor]


class Exchange(Messenger):
    """What a `Round` does with all rows, done with a chunk of this rank's.

    A message must not change until its exchange has finished.

    Attributes
    ----------
    narrow
        The type of a 16-bit model. Its messages travel in that, and are mixed in float32.
    two_steps
        Whether an exchange has to send again once it has heard, which cannot wait for its end.
    """

    narrow: torch.dtype | None = None

    def __init__(self, peers: Peers, algorithm: Composed, gossip: Gossip, seed: int) -> None:
        traffic = Traffic(gossip, algorithm.timing, algorithm.reduces and not peers.elastic)
        super().__init__(peers, traffic)
        self._codes_changes = algorithm.codes_changes
        self._copies = algorithm.copies_under_way(gossip)
        self.two_steps = algorithm.reduces and not algorithm.timing.seconds
        self._seed = seed
        self._stochastic = traffic.gossip.doubly_stochastic

    def copies(self, slot: Slot) -> float:
        """Return about how many copies of a chunk are held while it is under way."""
        return self._copies

    def start_mix(self, slot: Slot, row: Tensor) -> Handle:
        """Start to overwrite a row with this rank's row of ``W @ row``."""
        if slot.idle:
            return lambda: row
        if self.peers.elastic or self.narrow or not self.traffic.gossip.steps.single:
            return partial(self.start_adding(slot, row), row)
        if self.traffic.reduces:
            return self._start_all_reduce(slot, row)
        transfer = self._post(slot, row)

        def finish() -> Tensor:
            own, senders, _ = slot.route
            # A running mean takes one pass a neighbour, and cannot scale the row by rounding.
            running = self._stochastic and min([own, *senders.values()]) >= 0
            with self.received(slot, transfer, row.device) as received:
                if not running:
                    row.mul_(own)
                for rank, (theirs,) in received.items():
                    own += (weight := senders[rank])
                    if running:
                        row.lerp_(theirs, weight / own if weight else 0)
                    else:
                        row.add_(theirs, alpha=weight)
            return row

        return finish

    def start_adding(self, slot: Slot, message: Message) -> Adder:
        """Start this rank's row of ``W @ message - message``."""
        if slot.idle:
            return lambda x: x
        if (steps := self.traffic.gossip.steps).single:
            return self._launch(slot, self._narrowed(message))

        def pull(v: Tensor) -> Tensor:
            return self._launch(slot, self._narrowed(v))(torch.zeros_like(v))

        return lambda x: x.add_(steps.pull(decoded(message), pull))

    def start_swap(self, slot: Slot, message: Message) -> Handle:
        """Start to send a row to each neighbour."""
        if slot.idle:
            return lambda: decoded(message)
        parts, device = self.packed(message := self._narrowed(message)), device_of(message)
        outboxes = {
            rank: [part[k : k + 1] for part in parts] for k, rank in enumerate(slot.route.senders)
        }
        transfer = self.send(slot, self.expect(slot, [part[:1] for part in parts]), outboxes)

        def finish() -> Tensor:
            with self.received(slot, transfer, device) as received:
                rows = zip(*(received[rank] for rank in outboxes), strict=True)
                return unpacked(message, list(map(torch.cat, rows)))

        return finish

    def start_mean(self, slot: Slot, v: Tensor, codec: Codec) -> Handle:
        """Start what `Round.start_mean` does."""
        if slot.idle:
            return lambda: (v, torch.zeros_like(v))
        parts, own = slices(v.shape[1], self.peers.size), self.peers.rank
        coded = [codec(v[:, part], slot.layout.cut(part)) for part in parts]
        error = v.sub_(torch.cat([message.decoded() for message in coded], 1))

        def average(rows: list[Tensor]) -> Message:
            handed = codec(exact := torch.cat(rows).mean(0)[None], slot.layout.cut(parts[own]))
            error[:, parts[own]] += len(rows) * (exact - handed.decoded())
            return handed

        finish = self._start_slices(slot, coded, average)
        return lambda: (torch.cat(finish(), 1), error)

    def uniform(self, like: Rows, t: int, rank: int) -> Tensor:
        """Return the random numbers that the simulator gives a node in some round."""
        key = draws.bits(self._seed, Purpose.ALGORITHM, t, [rank]).view(np.int64)
        return uniform(torch.from_numpy(key).to(like.device), like)

    def _narrowed(self, message: Message) -> Message:
        plain = self.narrow and not isinstance(message, Encoded)
        return narrowed(message, self.narrow) if plain else message

    def _post(self, slot: Slot, message: Message) -> Transfer:
        """Send a message to all receivers, and expect one like it from each sender."""
        parts = self.packed(message)
        return self.send(slot, self.expect(slot, parts), dict.fromkeys(slot.route.receivers, parts))

    def _launch(self, slot: Slot, message: Message) -> Adder:
        if self.traffic.reduces:
            reduce = self._start_all_reduce(slot, decoded(message).clone())
            return lambda x: x.add_(reduce().sub_(decoded(message)))
        route, transfer = slot.route, self._post(slot, message)

        def add(x: Tensor) -> Tensor:
            """Add up differences, whose rounding errors cancel across each symmetric link."""
            with self.received(slot, transfer, x.device) as received:
                if self._codes_changes and _is_scaled(message, x):  # Their errors are small.
                    for rank, got in received.items():
                        theirs = message._replace(parts=message.packing.unpack(None, *got))
                        plus(x, theirs, route.senders[rank], x)
                    weight = -sum(route.senders.values()) if self._stochastic else route.own - 1
                    return plus(x, message, weight, x)
                own, draw = decoded(message), partial(self.uniform, x, slot.round)
                pulls = (
                    (route.senders[rank], unpacked(message, got, partial(draw, rank)).sub_(own))
                    for rank, got in received.items()
                )
                if not self._stochastic:
                    own, rest = own.clone(), route.own + sum(route.senders.values()) - 1
                    x.add_(own, alpha=rest)
                for weight, pull in list(pulls) if own is x else pulls:
                    x.add_(pull, alpha=weight)
                return x

        return add

    def _start_all_reduce(self, slot: Slot, row: Tensor) -> Handle:
        parts = row.tensor_split(self.peers.size, 1)

        def average(rows: list[Tensor]) -> Tensor:
            mean = rows.pop(self.peers.rank)
            for count, theirs in enumerate(rows, start=2):
                mean.lerp_(theirs, 1 / count)
            return mean

        reduce = self._start_slices(slot, parts, average)

        def finish() -> Tensor:
            for part, mean in zip(parts, reduce(), strict=True):
                part.copy_(mean)
            return row

        return finish

    def _start_slices(
        self, slot: Slot, parts: Sequence[Message], average: Callable[[list[Tensor]], Message]
    ) -> Callable[[], list[Tensor]]:
        """Send each rank the slice of its number, which averages those and hands out the result.

        That is a ring all-reduce's bytes in two steps, and gives all the same bits.
        """
        peers, device, found = self.peers, device_of(parts[0]), {}
        outboxes = dict(enumerate(map(self.packed, parts)))
        first = self.expect(slot, like := outboxes.pop(peers.rank))
        self.count(slot, dict.fromkeys(outboxes, like))  # for the second step
        # No rank can return a slice before it has received it, so a plain one lands where it was.
        plain = not isinstance(parts[0], Encoded)
        inboxes = {k: it if plain else [*map(torch.empty_like, it)] for k, it in outboxes.items()}
        second = self.expect_in(slot, inboxes)
        self.send(slot, first, outboxes)

        def send_mean() -> None:
            own = parts[peers.rank]
            with self.received(slot, first, device) as received:
                rows = [
                    unpacked(own, received[k]) if k in received else decoded(own)
                    for k in range(peers.size)
                ]
                found[peers.rank] = decoded(mean := average(rows))
            peers.send(second, dict.fromkeys(peers.others, self.packed(mean)))

        def finish() -> list[Tensor]:
            slot.run_second_step()
            for rank, inbox in self.finish(slot, second, device).items():
                found[rank] = unpacked(parts[rank], inbox)
            return [found[rank] for rank in range(peers.size)]

        slot.second_step.append(send_mean)
        return finish

    def packed(self, message: Message) -> list[Tensor]:
        """Return a message as it travels."""
        parts = message.packing.pack(*message.parts) if isinstance(message, Encoded) else [message]
        return [part.to(self.peers.device).contiguous() for part in parts]


def plus(a: Tensor, b: Message, factor: float, out: Tensor) -> Tensor:
    """Set a tensor to ``a + factor b``. Scaled levels are decoded in the same pass."""
    if not _is_scaled(b, a):
        return torch.add(a, decoded(b), alpha=factor, out=out)
    levels, scales = b.parts
    shape, levels = (*scales.shape, BLOCK), empty(a, a.dtype).copy_(levels)
    torch.addcmul(
        a.view(shape), levels.view(shape), scales[..., None], value=factor, out=out.view(shape)
    )
    return out


def _is_scaled(message: Message, x: Tensor) -> TypeGuard[Encoded]:
    return isinstance(message, Encoded) and message.packing.scaled and x.dtype == torch.float32


def device_of(message: Message) -> torch.device:
    """Return where a message is."""
    return (message.parts[0] if isinstance(message, Encoded) else message).device


def unpacked(like: Message, parts: Sequence[Tensor], draw: Any = None) -> Tensor:
    """Return the rows of a message that has arrived, given this rank's own of the same kind."""
    return (
        like.decode(*like.packing.unpack(draw, *parts)) if isinstance(like, Encoded) else parts[0]
    )
