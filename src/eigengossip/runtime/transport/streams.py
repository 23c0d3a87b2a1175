"""TCP streams between two ranks of different sites, each a Gloo group of two."""

import math
import os
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from eigengossip.core.striping import STRIPE
from eigengossip.runtime.transport.peers import LinkStats, as_bytes

#: Whether Gloo is known to take ``lazy_init``, and libuv's store a socket that already listens.
RECENT_TORCH = torch.__version__ >= "2.13"  # which compares as a version
_UNIT = 64  # bytes at whose multiples a tensor may be cut
_RATED = 2**16  # bytes from which a message tells of a rate
_KEEP_ALIVE = 1  # the tag


def gloo_device(host: str) -> Any:
    """Return what Gloo groups connect through, which listens at this host alone."""
    eager: dict[str, Any] = {"lazy_init": False} if RECENT_TORCH else {}
    return dist.ProcessGroupGloo.create_device(hostname=host, **eager)


def gloo_group(store: dist.Store, rank: int, size: int, device: Any, timeout: float) -> Any:
    """Return a Gloo group that ``torch.distributed`` knows nothing of, once all ranks have come."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [device], 1, timedelta(seconds=timeout)
    return gloo(store, rank, size, options)


def spans(tensors: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """Return the bytes between two units of a message, in which each tensor begins a new unit."""
    found = []
    for tensor in tensors:
        if tensor.numel() and stop > 0 and start * _UNIT < tensor.nbytes:
            found.append(as_bytes(tensor)[max(0, start) * _UNIT : stop * _UNIT])
        start, stop = (end + -tensor.nbytes // _UNIT for end in (start, stop))
    return [span for span in found if len(span)]


def units(tensors: Sequence[Tensor]) -> int:
    """Return the length of a message, in the units at which it may be cut."""
    return sum(-(-tensor.nbytes // _UNIT) for tensor in tensors)


def stripes(tensors: Sequence[Tensor], start: int, length: int, most: int) -> list[list[Tensor]]:
    """Cut some units of a message into a part for each stream that they are worth."""
    count = min(-(-length * _UNIT // STRIPE), most)
    return [
        spans(tensors, *(start + length * j // count for j in (k, k + 1))) for k in range(count)
    ]


def can_stay_warm() -> bool:
    """Return whether this process may use BBR, which Linux spares the slow start after a pause."""
    with socket.socket() as trial:
        return _use_bbr(trial)


@contextmanager
def staying_warm(wanted: bool) -> Iterator[None]:
    """Put the connections that this process opens or accepts meanwhile under BBR.

    Gloo does not show its sockets, so they are found among the process's own.
    """
    before = _connections() if wanted else set()
    yield
    for descriptor, *_ in _connections() - before if wanted else ():
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            _use_bbr(connection)


def hang_up(address: tuple[str, int]) -> None:
    """Break this process's connections to an address. Nothing else ends a call to one frozen."""
    with suppress(OSError):
        places = {found[4][:2] for found in socket.getaddrinfo(*address)}
        for descriptor, _, (host, port) in _connections():
            if (host.removeprefix("::ffff:"), port) in places:
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                    connection.shutdown(socket.SHUT_RDWR)


class Gauge:
    """What has been measured of a link."""

    def __init__(self, latency: float) -> None:
        self.latency, self._rates = latency, deque[float](maxlen=8)

    @property
    def stats(self) -> LinkStats:
        """The estimates so far."""
        return LinkStats(self.latency, max(self._rates, default=math.nan))

    def add(self, size: int, seconds: float) -> None:
        """Note how long a message of so many bytes took until its receipt."""
        if size >= _RATED:
            self._rates.append(8 * size / max(seconds - 2 * self.latency, seconds / 4))


class KeepAlive(threading.Thread):
    """Passes a byte each way on some streams every second, and never waits for one.

    Every ten seconds BBR all but stops a stream, to measure its round trip. This lets that happen
    in a pause, where it would otherwise be put off to the start of the next message.
    """

    def __init__(self, groups: list[Any]) -> None:
        super().__init__(daemon=True)
        self._groups, self._stopped = groups, threading.Event()
        self.start()

    def run(self) -> None:
        """Go on until `stop`. Gloo cannot test a receive, but its byte can be read."""
        heard, one = (
            torch.ones(len(self._groups), dtype=torch.uint8),
            torch.ones(1, dtype=torch.uint8),
        )
        works = [deque[Any](maxlen=4) for _ in self._groups]  # An operation ends with its handle.
        while not self._stopped.wait(1):
            for k in heard.nonzero().flatten().tolist():
                group, other = self._groups[k], 1 - self._groups[k].rank()
                with suppress(RuntimeError):  # The next transfer will tell of it.
                    works[k].append(group.recv([heard[k : k + 1].zero_()], other, _KEEP_ALIVE))
                    works[k].append(group.send([one], other, _KEEP_ALIVE))

    def stop(self) -> None:
        """End it, and let go of the streams."""
        self._stopped.set()
        self.join()
        self._groups = []


def _connections() -> set[tuple[int, Any, Any]]:
    return {
        (it.fd, it.laddr, it.raddr) for it in psutil.Process().net_connections("tcp") if it.raddr
    }


def _use_bbr(connection: socket.socket) -> bool:
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
    except (OSError, AttributeError):
        return False
    return True
