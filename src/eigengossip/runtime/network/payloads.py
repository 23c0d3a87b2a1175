"""Payloads on one link, as runs of chunks of which a window is under way at once."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from eigengossip.core.mapped import done_with, spooled
from eigengossip.core.striping import NEAR
from eigengossip.runtime.network.frames import MOST_CHUNK, Chunk, Credit, Head
from eigengossip.runtime.network.gauge import MOST_WINDOW, Gauge
from eigengossip.runtime.protocol.events import Receipt, Received, Send, Sent
from eigengossip.runtime.protocol.messages import Message, StateTransfer

#: Flat arrays of bytes.
Payload: TypeAlias = Sequence[Any]

#: The bytes of a model that is handed over, beyond which it waits in a file at both ends.
SPOOLED_BYTES = 2**24
_SMALL = 2**14  # bytes of a payload that goes with the messages
_PACED_CHUNK = 2**18
_BURST_SECONDS = 0.02  # by which a sender that has fallen behind its pace may catch up


@dataclass
class _Outgoing:
    send: Send
    number: int
    size: int
    part: int = 0
    offset: int = 0


class Sender:
    """Cuts payloads into chunks, and spreads those over the lanes with the least under way.

    Attributes
    ----------
    due
        When its pace allows the next chunk, if that is all that it waits for.
    """

    def __init__(self, link: int, round_trip: float) -> None:
        self._link, self.gauge, self._count = link, Gauge(round_trip), 0
        self._queue, self._unconfirmed = deque[_Outgoing](), deque[_Outgoing]()
        self._under_way = Counter[int]()  # bytes, by lane
        self._next, self.due = 0.0, math.inf

    def add(self, send: Send) -> Head:
        """Queue a payload, and return the frame that announces it."""
        sizes = tuple(map(len, send.payload))
        self._queue.append(_Outgoing(send, self._count, sum(sizes)))
        self._count += 1
        return Head(self._link, send.message, self._count - 1, sizes)

    def chunks(self, lanes: int, now: float) -> Iterator[Chunk | Sent]:
        """Yield what may be sent now. A chunk must be copied before the next is asked for."""
        gauge, self.due = self.gauge, math.inf
        while self._queue:
            own = self._queue[0]
            if own.part == len(parts := own.send.payload):
                self._queue.popleft()
                if own.send.receipt is Receipt.COPIED:
                    yield Sent(self._link, parts)
                elif own.send.receipt is Receipt.DELIVERED:
                    self._unconfirmed.append(own)
            elif own.offset == len(parts[own.part]):
                own.part, own.offset = own.part + 1, 0
            elif self._under_way.total() >= gauge.window or not (lanes or own.size <= _SMALL):
                return
            elif now < self._next:
                self.due = self._next
                return
            else:
                yield (chunk := self._chunk(own, lanes, now))
                done_with(parts[chunk.part], chunk.offset, len(chunk.data))

    def _chunk(self, own: _Outgoing, lanes: int, now: float) -> Chunk:
        gauge = self.gauge
        if not (own.part or own.offset or self._under_way.total()):
            gauge.begin(now)
        backlog = self._under_way.total() + sum(it.size for it in self._queue) - own.offset
        streams = min(lanes, gauge.streams(max(own.size, backlog)))
        usable = range(1, 1 + streams) if own.size > _SMALL else [0]
        lane = min(usable, key=self._under_way.__getitem__)
        size = min(gauge.window // 16, MOST_CHUNK if gauge.round_trip < NEAR else _PACED_CHUNK)
        data = memoryview(own.send.payload[own.part])[own.offset : own.offset + size]
        own.offset += len(data)
        self._under_way[lane] += len(data)
        self._next = max(self._next, now - _BURST_SECONDS) + len(data) / gauge.pace
        return Chunk(self._link, own.number, own.part, own.offset - len(data), lane, data)

    def credit(self, credit: Credit, now: float) -> Iterator[Sent]:
        """Hear what has arrived."""
        self._under_way.subtract(credit.lanes)
        if credit.lanes:
            self.gauge.add(sum(credit.lanes.values()), now)
        while self._unconfirmed and self._unconfirmed[0].number < credit.complete:
            yield Sent(self._link, self._unconfirmed.popleft().send.payload)


@dataclass
class _Incoming:
    message: Message
    parts: Payload
    missing: int


class Receiver:
    """Puts payloads together, and delivers them in order. It raises ValueError for a wrong size."""

    def __init__(self, link: int, most_bytes: int) -> None:
        self._link, self._most_bytes = link, most_bytes
        self._incoming: dict[int, _Incoming] = {}
        self._early: list[Chunk] = []  # which have overtaken their head
        self._complete, self._arrived = 0, Counter[int]()

    def head(self, head: Head) -> None:
        """Set memory aside for a payload."""
        size = sum(head.sizes)
        if head.number != self._complete + len(self._incoming):
            raise ValueError("a payload out of its turn")
        if size > self._most_bytes:
            raise ValueError(f"a payload of {size:,} bytes")
        if isinstance(head.message, StateTransfer) and size > SPOOLED_BYTES:
            parts = spooled(head.sizes, reserve=False)  # Heartbeats wait for this thread.
        else:
            parts = [np.empty(it, np.uint8) for it in head.sizes]
        self._incoming[head.number] = _Incoming(head.message, parts, size)
        early, self._early = self._early, []
        for chunk in early:
            self.chunk(chunk)

    def chunk(self, chunk: Chunk) -> None:
        """Copy a chunk to its place."""
        size = len(chunk.data)
        if (own := self._incoming.get(chunk.number)) is None:
            self._early.append(chunk)
            if (
                chunk.number < self._complete
                or sum(len(it.data) + 1 for it in self._early) > 2 * MOST_WINDOW
            ):
                raise ValueError("a chunk of no payload")
            return
        part = own.parts[chunk.part] if chunk.part < len(own.parts) else b""
        if not 0 < size <= min(own.missing, len(part) - chunk.offset):
            raise ValueError("a chunk outside its payload")
        memoryview(part)[chunk.offset : chunk.offset + size] = chunk.data
        done_with(part, chunk.offset, size)
        own.missing -= size
        self._arrived[chunk.lane] += size

    def finished(self) -> tuple[list[Received], Credit]:
        """Return the messages that are whole, and the credit for all that has arrived."""
        whole = []
        while (own := self._incoming.get(self._complete)) and not own.missing:
            del self._incoming[self._complete]
            self._complete += 1
            whole.append(Received(self._link, own.message, own.parts))
        lanes, self._arrived = dict(self._arrived), Counter()
        return whole, Credit(self._link, lanes, self._complete)
