"""What is done to TCP connections that ZeroMQ owns, and that it knows by their descriptors."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_OPEN: dict[int, os.stat_result] = {}  # A descriptor may have been closed, and used again.


def remember(descriptor: int) -> None:
    """Keep a socket from forks, such as a DataLoader's workers, which would outlive a dead site."""
    with suppress(OSError):
        _OPEN[descriptor] = os.fstat(descriptor)


def can_use_bbr() -> bool:
    """Return whether this process may use BBR, which Linux spares the slow start after a pause."""
    with socket.socket() as trial:
        return use_bbr(trial.fileno())


def use_bbr(descriptor: int) -> bool:
    """Put a connection under BBR, and return whether that was allowed."""
    with suppress(OSError, AttributeError), _borrowed(descriptor) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        return True
    return False


def remote_host(descriptor: int) -> str:
    """Return the IP address at the other end of a connection, or nothing if it has ended."""
    with suppress(OSError), _borrowed(descriptor) as connection:
        return connection.getpeername()[0]
    return ""


def hang_up(descriptor: int, port: int) -> None:
    """Break a connection that was accepted at some port, for which ZeroMQ has no call."""
    with suppress(OSError, IndexError), _borrowed(descriptor) as connection:
        if connection.getsockname()[1] == port:
            connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    connection = socket.socket(
        type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=descriptor
    )
    try:
        yield connection
    finally:
        connection.detach()


def _close_in_fork() -> None:
    with open(os.devnull) as nothing:  # noqa: PTH123
        for descriptor, then in _OPEN.items():
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), then):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _OPEN.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_fork)
