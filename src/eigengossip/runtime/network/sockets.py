"""ZeroMQ's sockets: one that listens, and one for each site that is called.

CURVE encrypts every stream. The job's key is the secret key of both ends, so each proves that it
has it. ZeroMQ's own threads send heartbeats on every stream, even while Python stands still.
"""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from eigengossip.runtime.network import descriptors
from eigengossip.runtime.network.addresses import Address
from eigengossip.runtime.network.frames import MOST_FRAME
from eigengossip.runtime.network.key import Key
from eigengossip.runtime.protocol.events import NO_ANSWER, REFUSED

#: For how many seconds a caller may stay without proving the key, and how many may at once.
HANDSHAKE_SECONDS, MOST_UNVERIFIED = 5.0, 128
WRONG_KEY = "has another key"
_RETRY_MILLISECONDS = 200
_BATCH = 256  # messages of one socket, after which the others have their turn
_EVENTS = (
    zmq.EVENT_ACCEPTED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CLOSED
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Answer(NamedTuple):
    """The IP address at which a site answers, and the seconds that its answer took."""

    address: Address
    round_trip: float


def find_site(address: Address) -> Answer | str:
    """Find a site, or say what was seen instead.

    It waits for DNS and for the first byte of ZeroMQ's greeting, so it needs a thread. ZeroMQ
    would not tell a closed port from a silent one, and would look names up while all else waits.
    """
    try:
        with socket.create_connection(address, HANDSHAKE_SECONDS) as connection:
            start, first = perf_counter(), connection.recv(1)
            if first != b"\xff":
                return "is some other program" if first else "hangs up at once"
            return Answer(Address(*connection.getpeername()[:2]), perf_counter() - start)
    except ConnectionRefusedError:
        return REFUSED
    except (socket.gaierror, UnicodeError):
        return "has a name that cannot be found"
    except OSError as error:
        unreachable = error.errno in (errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
        return "has no route from here" if unreachable else NO_ANSWER


class Router:
    """A socket with some streams, each of which has a name, and the socket that tells of them."""

    def __init__(self, sockets: "Sockets") -> None:
        self._sockets, self.socket = sockets, sockets.new(zmq.ROUTER)
        secret, public = sockets.keys
        milliseconds = int(1000 * min(sockets.timeout, 1e6))
        options: dict[int, int | bytes] = {
            zmq.CURVE_SECRETKEY: secret,
            zmq.CURVE_PUBLICKEY: public,
            zmq.MAXMSGSIZE: MOST_FRAME,
            zmq.HANDSHAKE_IVL: int(1000 * HANDSHAKE_SECONDS),
            zmq.HEARTBEAT_IVL: max(1, min(1000, milliseconds // 5)),
            zmq.HEARTBEAT_TIMEOUT: milliseconds,
            zmq.TCP_MAXRT: milliseconds,  # for a stream too full to take a heartbeat
        }
        for option, value in options.items():
            self.socket.set(option, value)
        self.socket.monitor(place := f"inproc://monitor-{next(sockets.numbers)}", _EVENTS)
        self.monitor = sockets.new(zmq.PAIR)
        self.monitor.connect(place)

    def connect(self, address: Address, retry: bool) -> bytes:
        """Open a stream, and return its name. It takes frames at once.

        With ``retry``, ZeroMQ dials again if it breaks. Otherwise it ends all to that address.
        """
        name = b"%d" % next(self._sockets.numbers)
        self.socket.set(zmq.CURVE_SERVERKEY, self._sockets.keys[1])
        self.socket.set(zmq.IPV6, ":" in address.host)
        self.socket.set(zmq.CONNECT_ROUTING_ID, name)
        self.socket.set(zmq.RECONNECT_IVL, _RETRY_MILLISECONDS if retry else -1)
        self.socket.connect(f"tcp://{address}")
        return name

    def listen(self, listener: socket.socket) -> None:
        """Take over a socket that listens."""
        listener.setblocking(False)
        descriptors.remember(listener.fileno())
        self.socket.set(zmq.CURVE_SERVER, 1)
        self.socket.set(zmq.USE_FD, listener.detach())
        self.socket.bind("tcp://127.0.0.1:1")  # ZeroMQ wants an address, and does not use it.

    def send(self, name: bytes, data: bytes) -> None:
        """Queue a frame. It is dropped if its stream has ended."""
        self.socket.send(name, zmq.SNDMORE)
        self.socket.send(data)

    def frames(self, most: int = _BATCH) -> Iterator[tuple[bytes, zmq.Frame]]:
        """Yield what has arrived, with the name of its stream."""
        for _ in range(most):
            if not _readable(self.socket):
                return
            name, frame, *_ = self.socket.recv_multipart(copy=False)
            yield name.bytes, frame

    def events(self) -> list[tuple[int, int]]:
        """Return what has happened to its streams, each with a descriptor or a code."""
        found = []
        while _readable(self.monitor):
            event = parse_monitor_message(self.monitor.recv_multipart())
            found.append((int(event["event"]), event["value"]))
        return found

    def close(self) -> None:
        """End all its streams."""
        self.socket.disable_monitor()
        self._sockets.close(self.monitor, self.socket)


class Sockets:
    """A ZeroMQ context, which admits only callers that have the key. One thread uses it."""

    def __init__(self, key: Key, timeout: float) -> None:
        secret = z85.encode(bytes.fromhex(key.text))
        self.keys, self.timeout, self.numbers = (secret, zmq.curve_public(secret)), timeout, count()
        self._context, self._poller = zmq.Context(io_threads=2), zmq.Poller()
        self._context.set(zmq.MAX_SOCKETS, 2**13)
        self._authenticator = self.new(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._poller.register(self._wakeup_reader, zmq.POLLIN)

    def new(self, kind: int) -> "zmq.Socket[bytes]":
        """Return a socket whose queues have no limit, as credit bounds them."""
        made = self._context.socket(kind)
        made.linger = made.sndhwm = made.rcvhwm = 0
        self._poller.register(made, zmq.POLLIN)
        return made

    def close(self, *sockets: "zmq.Socket[bytes]") -> None:
        """Close some of its sockets."""
        for each in sockets:
            self._poller.unregister(each)
            each.close()

    def wake(self) -> None:
        """End a `wait`. Any thread may call this."""
        with suppress(OSError):  # A wake-up is pending already, or it has been closed.
            self._wakeup_writer.send(b"\0")

    def wait(self, seconds: float) -> dict[Any, int]:
        """Return the sockets that have something to read, as soon as any has."""
        ready = dict(self._poller.poll(max(0, int(1000 * seconds) + 1)))
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(2**16)
        while self._authenticator in ready and _readable(self._authenticator):
            version, request, *_, mechanism, public = self._authenticator.recv_multipart()
            known = mechanism == b"CURVE" and z85.encode(public) == self.keys[1]
            status = b"200" if known else b"400"
            self._authenticator.send_multipart([version, request, status, b"", b"", b""])
        return ready

    def destroy(self) -> None:
        """Close everything, and free the port."""
        self._context.destroy()
        self._wakeup_reader.close()
        self._wakeup_writer.close()


def _readable(source: "zmq.Socket[bytes]") -> bool:
    return bool(int(source.get(zmq.EVENTS)) & zmq.POLLIN)
