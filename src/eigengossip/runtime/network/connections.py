"""Connections to other sites: one TCP stream for messages, and as many for payloads as it takes."""

import math
import socket
import threading
from collections import Counter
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
    MOST_UNVERIFIED,
    WRONG_KEY,
    Answer,
    Router,
    Sockets,
    find_site,
)
from eigengossip.runtime.protocol import messages
from eigengossip.runtime.protocol.events import CLOSED, NO_ANSWER, Ended, WrongKey

_UNDECIPHERABLE = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
_GONE = zmq.EVENT_DISCONNECTED, zmq.EVENT_CLOSED  # Each stream ends with one of them.
_ATTEMPTS = 8  # for each lane, on average
_PARTING_SECONDS = 2.0  # for the other end to confirm that a connection is over


class Stream(NamedTuple):
    """One TCP stream, by its name in ZeroMQ and its descriptor."""

    name: bytes
    descriptor: int


@dataclass(eq=False)
class Connection:
    """The streams to one site. Its number is that of the link between the two.

    Attributes
    ----------
    address
        Where it was called, or None if it has called.
    streams
        Those that both ends have opened. The first is for messages.
    wanted, lanes
        How many this site has asked to have for payloads, and how many there are once all are open.
    failures
        How many were cut before they had opened.
    closing
        When it is cut, if it has been ended and the other site has not confirmed that.
    """

    link: int
    router: Router
    address: Address | None
    round_trip: float
    bbr: bool = False
    streams: list[Stream] = field(default_factory=list)
    wanted: int = 0
    lanes: int = 0
    failures: int = 0
    closing: float = math.inf

    def send(self, frame: Frame) -> None:
        """Queue a frame on the stream for its kind."""
        lane = frame.lane if isinstance(frame, Chunk) and self.lanes else 0
        stream = self.streams[lane and 1 + (lane - 1) % self.lanes]
        self.router.send(stream.name, frames.encode(frame))


class Arrival(NamedTuple):
    """A frame has come. The first is the `Open` of the stream for messages."""

    connection: Connection
    frame: Frame


class Connections:
    """Makes and ends connections."""

    def __init__(self, key: Key, listener: socket.socket | None, timeout: float) -> None:
        self.sockets, self._bbr = Sockets(key, timeout), descriptors.can_use_bbr()
        self.open: dict[int, Connection] = {}
        self._finding: set[int] = set()
        self._answers = SimpleQueue[tuple[int, Answer | str]]()
        self._listener, self._port = None, 0
        self._callers: dict[bytes, Connection] = {}  # by the names of their streams
        self._accepted: dict[int, bytes] = {}  # those names, by descriptor
        self._unverified: dict[int, str] = {}  # hosts yet to prove the key, by descriptor
        if listener:
            self._listener, self._port = Router(self.sockets), listener.getsockname()[1]
            self._listener.listen(listener)

    def dial(self, link: int, address: str) -> None:
        """Start to call a site."""

        def find() -> None:
            try:
                self._answers.put((link, find_site(Address.parse(address))))
            except ValueError:
                self._answers.put((link, "has given no valid address"))
            self.sockets.wake()

        self._finding.add(link)
        threading.Thread(target=find, daemon=True).start()

    def widen(self, connection: Connection, neighbours: int) -> None:
        """Open the streams for payloads, if this site has called."""
        if connection.address:
            count = striping.stream_count(connection.round_trip, connection.bbr, neighbours)
            connection.wanted = int(count)
            for _ in range(connection.wanted):
                self._connect(connection)

    def close(self, link: int) -> None:
        """End a connection or a call, once the other site has all its messages."""
        self._finding.discard(link)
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

    def wait(self, seconds: float) -> Iterator[Arrival | Ended | WrongKey]:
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
        if link not in self._finding:
            return
        self._finding.remove(link)
        if isinstance(answer, str):
            yield Ended(link, answer)
            return
        try:
            self.open[link] = Connection(link, Router(self.sockets), *answer, self._bbr)
        except zmq.ZMQError as error:
            yield Ended(link, f"cannot be called from here ({error})")
            return
        self._connect(self.open[link])

    def _connect(self, connection: Connection) -> None:
        assert connection.address
        name = connection.router.connect(connection.address, retry=connection.wanted > 0)
        self._greet(connection, name, connection.wanted)

    def _greet(self, connection: Connection, name: bytes, lanes: int) -> None:
        greeting = Open(
            messages.VERSION, connection.link, lanes, connection.round_trip, connection.bbr
        )
        connection.router.send(name, frames.encode(greeting))

    def _read(self, router: Router, own: Connection | None) -> Iterator[Arrival | Ended | WrongKey]:
        """Read a socket. All that came on a stream is read before the news of its end."""
        events = router.events()
        ended, unnamed = ([], set()) if own else self._sort_out(events)
        for name, data in router.frames(2**62) if events else router.frames():
            connection = own or self._callers.get(name)
            try:
                frame = frames.decode(data.buffer)
                if isinstance(frame, Open):
                    yield from self._opened(router, Stream(name, data.get(zmq.SRCFD)), frame)
                elif connection and connection.streams:
                    yield from self._arrived(connection, frame)
            except ValueError as error:
                if connection:
                    yield from self._ended(connection, f"sent what no real one would ({error})")
            if own and own.link not in self.open:
                return
        if own and events:
            yield from self._failed(own, events)
        for name in ended + [self._accepted.pop(it) for it in unnamed & self._accepted.keys()]:
            yield from self._ended(self._callers.pop(name), CLOSED)
        if not own and _UNDECIPHERABLE in events:
            yield WrongKey()
        self._drop_unverified()

    def _failed(self, connection: Connection, events: list[tuple[int, int]]) -> Iterator[Ended]:
        """End a connection that this site has made, unless only new lanes have failed.

        A site with too many callers drops some before it knows who they are, so those call again.
        """
        if not connection.streams:
            # The site has answered `find_site`. One with another key hangs up without a word.
            event, code = events[0]
            late = event != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL or code == zmq.ETIMEDOUT
            yield from self._ended(connection, NO_ANSWER if late else WRONG_KEY)
            return
        gone = [descriptor for event, descriptor in events if event in _GONE]
        connection.failures += len(gone)
        was_open = any(stream.descriptor in gone for stream in connection.streams)
        if was_open or connection.failures > _ATTEMPTS * connection.wanted:
            yield from self._ended(connection, CLOSED)

    def _drop_unverified(self) -> None:
        """Hang up on callers past the limit, on the oldest of the host with the most first."""
        while len(self._unverified) > MOST_UNVERIFIED:
            [(busiest, _)] = Counter(self._unverified.values()).most_common(1)
            oldest = next(it for it, host in self._unverified.items() if host == busiest)
            del self._unverified[oldest]
            descriptors.hang_up(oldest, self._port)

    def _sort_out(self, events: list[tuple[int, int]]) -> tuple[list[bytes], set[int]]:
        """Return the callers' streams that have ended, and the descriptors of any without a name.

        This comes before their frames are read, as a descriptor may be in use again by then.
        """
        ended, unnamed = [], set()
        for event, descriptor in events:
            # ZeroMQ may tell of a stream only after its first frame has been read.
            if event == zmq.EVENT_ACCEPTED and descriptor not in self._accepted:
                self._unverified[descriptor] = descriptors.remote_host(descriptor)
                unnamed.discard(descriptor)
            elif event == zmq.EVENT_DISCONNECTED:
                self._unverified.pop(descriptor, None)
                if name := self._accepted.pop(descriptor, None):
                    ended.append(name)
                else:
                    unnamed.add(descriptor)
        return ended, unnamed

    def _opened(self, router: Router, stream: Stream, frame: Open) -> Iterator[Arrival | Ended]:
        connection, (name, descriptor) = self.open.get(frame.link), stream
        if router is self._listener and not (frame.lanes or connection):
            connection = Connection(frame.link, router, None, frame.round_trip, self._bbr)
            self.open[frame.link] = connection
        if (
            not connection
            or connection.router is not router
            or len(connection.streams) > frame.lanes
        ):
            return
        descriptors.remember(descriptor)
        connection.streams.append(stream)
        connection.bbr = connection.bbr and frame.bbr
        if router is self._listener:
            self._unverified.pop(descriptor, None)
            self._accepted[descriptor], self._callers[name] = name, connection
            self._greet(connection, name, frame.lanes)
        if connection.bbr and frame.round_trip > striping.NEAR:
            descriptors.use_bbr(descriptor)
        if frame.version != messages.VERSION:
            self.close(frame.link)
            said = (
                f"speaks version {frame.version} of the protocol, and this site {messages.VERSION}"
            )
            yield Ended(frame.link, f"{said}; install the same release on all", fatal=True)
        elif not frame.lanes:
            yield Arrival(connection, frame)
        elif len(connection.streams) == 1 + frame.lanes:
            connection.lanes = frame.lanes

    def _arrived(self, connection: Connection, frame: Frame) -> Iterator[Arrival | Ended]:
        if isinstance(frame, End) and frame.link == connection.link:
            yield from self._ended(connection, CLOSED)
        elif connection.closing == math.inf:
            yield Arrival(connection, frame)

    def _ended(self, connection: Connection, reason: str) -> Iterator[Ended]:
        if self.open.get(connection.link) is connection:
            self.cut(connection)
            yield Ended(connection.link, reason)
