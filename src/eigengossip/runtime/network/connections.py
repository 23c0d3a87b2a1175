"""Connections to other sites: one TCP stream for messages, and as many for payloads as it takes."""

import math
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from time import monotonic
from typing import NamedTuple

import zmq

from eigengossip.core import striping
from eigengossip.runtime.network import descriptors, frames
from eigengossip.runtime.network.addresses import Address
from eigengossip.runtime.network.frames import Chunk, End, Frame, Open
from eigengossip.runtime.network.key import Key
from eigengossip.runtime.network.sockets import (
    MOST_STRANGERS,
    WRONG_KEY,
    Answer,
    Router,
    Sockets,
    knock,
)
from eigengossip.runtime.protocol import messages
from eigengossip.runtime.protocol.events import CLOSED, NO_ANSWER, Ended, Intruded

_UNDECIPHERABLE = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
_PARTING_SECONDS = 2.0  # for the other end to confirm that a connection is over


@dataclass(eq=False)
class Connection:
    """The streams to one site. Its number is that of the link between the two.

    Attributes
    ----------
    address
        Where it was called, or None if it has called.
    streams
        The name of each that both ends have opened, by its number.
    lanes
        How many are for payloads, once all of them are open.
    closing
        When it is cut, if it has been ended and the other site has not confirmed that.
    """

    link: int
    router: Router
    address: Address | None
    round_trip: float
    bbr: bool = False
    streams: dict[int, bytes] = field(default_factory=dict)
    lanes: int = 0
    closing: float = math.inf

    def send(self, frame: Frame) -> None:
        """Queue a frame on the stream for its kind."""
        lane = frame.lane if isinstance(frame, Chunk) and self.lanes else 0
        name = self.streams[lane and 1 + (lane - 1) % self.lanes]
        self.router.send(name, frames.encode(frame))


class Arrival(NamedTuple):
    """A frame has come. The first is the `Open` of stream 0."""

    connection: Connection
    frame: Frame


class Connections:
    """Makes and ends connections."""

    def __init__(self, key: Key, listener: socket.socket | None, timeout: float) -> None:
        self.sockets, self._bbr = Sockets(key, timeout), descriptors.can_use_bbr()
        self.open: dict[int, Connection] = {}
        self._knocking: set[int] = set()
        self._answers = SimpleQueue[tuple[int, Answer | str]]()
        self._listener, self._port = None, 0
        self._callers: dict[bytes, Connection] = {}  # by the names of their streams
        self._accepted: dict[int, bytes] = {}  # those names, by descriptor
        self._strangers: dict[int, None] = {}  # descriptors that have not proved the key
        if listener:
            self._listener, self._port = Router(self.sockets), listener.getsockname()[1]
            self._listener.listen(listener)

    def dial(self, link: int, address: str) -> None:
        """Start to call a site."""

        def find() -> None:
            try:
                self._answers.put((link, knock(Address.parse(address))))
            except ValueError:
                self._answers.put((link, "has given no valid address"))
            self.sockets.wake()

        self._knocking.add(link)
        threading.Thread(target=find, daemon=True).start()

    def widen(self, connection: Connection, neighbours: int) -> None:
        """Open the streams for payloads, if this site has called."""
        count = int(striping.stream_count(connection.round_trip, connection.bbr, neighbours))
        for stream in range(1, count + 1) if connection.address else ():
            self._connect(connection, stream, count)

    def close(self, link: int) -> None:
        """End a connection or a call, once the other site has all that was sent on stream 0."""
        self._knocking.discard(link)
        if (connection := self.open.get(link)) and not connection.streams:
            self.cut(connection)
        elif connection and connection.closing == math.inf:
            connection.closing = monotonic() + _PARTING_SECONDS + connection.round_trip
            connection.send(End(link))

    def cut(self, connection: Connection) -> None:
        """End a connection at once."""
        del self.open[connection.link]
        if connection.address:
            connection.router.close()
        for descriptor, name in list(self._accepted.items()):
            if self._callers[name] is connection:
                del self._accepted[descriptor], self._callers[name]
                descriptors.hang_up(descriptor, self._port)

    def wait(self, seconds: float) -> Iterator[Arrival | Ended | Intruded]:
        """Yield what happens, as soon as anything does."""
        ready = self.sockets.wait(seconds)
        while not self._answers.empty():
            yield from self._answered(*self._answers.get())
        if (router := self._listener) and (router.socket in ready or router.monitor in ready):
            yield from self._read(router, None)
        for connection in list(self.open.values()):
            router = connection.router
            if connection.address and (router.socket in ready or router.monitor in ready):
                yield from self._read(router, connection)
            if monotonic() > connection.closing and connection.link in self.open:
                self.cut(connection)

    def _answered(self, link: int, answer: Answer | str) -> Iterator[Ended]:
        if link not in self._knocking:
            return
        self._knocking.remove(link)
        if isinstance(answer, str):
            yield Ended(link, answer)
            return
        try:
            self.open[link] = Connection(link, Router(self.sockets), *answer, self._bbr)
        except zmq.ZMQError as error:
            yield Ended(link, f"cannot be called from here ({error})")
            return
        self._connect(self.open[link], 0, 0)

    def _connect(self, connection: Connection, stream: int, count: int) -> None:
        assert connection.address
        connection.router.connect(connection.address, name := b"%d" % stream)
        self._greet(connection, name, stream, count)

    def _greet(self, connection: Connection, name: bytes, stream: int, count: int) -> None:
        greeting = Open(
            messages.VERSION, connection.link, stream, count, connection.round_trip, connection.bbr
        )
        connection.router.send(name, frames.encode(greeting))

    def _read(self, router: Router, own: Connection | None) -> Iterator[Arrival | Ended | Intruded]:
        """Read a socket. All that came on a stream is read before the news of its end."""
        events = router.events()
        ended, unnamed = ([], set()) if own else self._sort_out(events)
        for name, data in router.frames(2**62) if events else router.frames():
            connection = own or self._callers.get(name)
            try:
                frame = frames.decode(data.buffer)
                if isinstance(frame, Open):
                    yield from self._opened(router, name, data.get(zmq.SRCFD), frame)
                elif connection and connection.streams:
                    yield from self._arrived(connection, frame)
            except ValueError as error:
                if connection:
                    yield from self._ended(connection, f"sent what no real one would ({error})")
            if own and own.link not in self.open:
                return
        if own and events:
            # The site has answered the knock. One with another key hangs up without a word.
            event, code = events[0]
            late = event != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL or code == zmq.ETIMEDOUT
            yield from self._ended(own, CLOSED if own.streams else NO_ANSWER if late else WRONG_KEY)
        for name in ended + [self._accepted.pop(it) for it in unnamed & self._accepted.keys()]:
            yield from self._ended(self._callers.pop(name), CLOSED)
        if not own and _UNDECIPHERABLE in events:
            yield Intruded()
        while len(self._strangers) > MOST_STRANGERS:
            del self._strangers[oldest := next(iter(self._strangers))]
            descriptors.hang_up(oldest, self._port)

    def _sort_out(self, events: list[tuple[int, int]]) -> tuple[list[bytes], set[int]]:
        """Return the callers' streams that have ended, and the descriptors of any without a name.

        This comes before their frames are read, as a descriptor may be in use again by then.
        """
        ended, unnamed = [], set()
        for event, descriptor in events:
            if event == zmq.EVENT_ACCEPTED:
                self._strangers[descriptor] = None
                unnamed.discard(descriptor)
            elif event == zmq.EVENT_DISCONNECTED:
                self._strangers.pop(descriptor, None)
                if name := self._accepted.pop(descriptor, None):
                    ended.append(name)
                else:
                    unnamed.add(descriptor)
        return ended, unnamed

    def _opened(
        self, router: Router, name: bytes, descriptor: int, frame: Open
    ) -> Iterator[Arrival | Ended]:
        connection = self.open.get(frame.link)
        if router is self._listener and not (frame.stream or connection):
            connection = Connection(frame.link, router, None, frame.round_trip, self._bbr)
            self.open[frame.link] = connection
        if not connection or connection.router is not router or frame.stream in connection.streams:
            return
        descriptors.remember(descriptor)
        connection.streams[frame.stream], connection.bbr = name, connection.bbr and frame.bbr
        if router is self._listener:
            self._strangers.pop(descriptor, None)
            self._accepted[descriptor], self._callers[name] = name, connection
            self._greet(connection, name, frame.stream, frame.streams)
        if connection.bbr and frame.round_trip > striping.NEAR:
            descriptors.use_bbr(descriptor)
        if frame.version != messages.VERSION:
            self.close(frame.link)
            said = (
                f"speaks version {frame.version} of the protocol, and this site {messages.VERSION}"
            )
            yield Ended(frame.link, f"{said}; install the same release on all", fatal=True)
        elif not frame.stream:
            yield Arrival(connection, frame)
        elif connection.streams.keys() == set(range(frame.streams + 1)):
            connection.lanes = frame.streams

    def _arrived(self, connection: Connection, frame: Frame) -> Iterator[Arrival | Ended]:
        if isinstance(frame, End) and frame.link == connection.link:
            yield from self._ended(connection, CLOSED)
        elif connection.closing == math.inf:
            yield Arrival(connection, frame)

    def _ended(self, connection: Connection, reason: str) -> Iterator[Ended]:
        if self.open.get(connection.link) is connection:
            self.cut(connection)
            yield Ended(connection.link, reason)
