"""Calls that a site's first rank makes for the others, as it alone is connected to other sites."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec import msgpack

from eigengossip.core.arrays import Array
from eigengossip.runtime.errors import PeerError, described, revived
from eigengossip.runtime.transport.peers import Peers, in_thread


@contextmanager
def forwarded(ranks: Peers, service: Any, purpose: str) -> Iterator[Any]:
    """Yield the first rank's service on that rank, and a stand-in for it on the others.

    Its methods take and give plain values and arrays of bytes. The first rank has a thread for each
    other, so none waits for a call of another.
    """
    lines = [_Line(ranks, rank, purpose) for rank in (ranks.others if ranks.rank == 0 else [0])]
    serving = [in_thread(partial(_serve, service, line)) for line in lines if ranks.rank == 0]
    try:
        yield _Remote(lines[0]) if ranks.rank else service
    finally:
        with suppress(PeerError):
            if ranks.rank:
                lines[0].send(None)
    for each in serving:
        each.result()


class _Line:
    """Values between this rank and another."""

    def __init__(self, ranks: Peers, rank: int, purpose: str) -> None:
        self._ranks, self._rank, self._purpose = ranks, rank, f"the forwarding of {purpose}"

    def send(self, value: Any) -> None:
        arrays: dict[int, Array] = {}

        def place(array: Array) -> msgpack.Ext:
            arrays.setdefault(id(array), array)
            return msgpack.Ext(0, msgpack.encode([id(array), len(array)]))

        text = np.frombuffer(bytearray(msgpack.encode(value, enc_hook=place)), np.uint8)
        parts = [np.array([len(text)]), text, *arrays.values()]
        self._ranks.swap(self._purpose, {self._rank: list(map(torch.from_numpy, parts))}, {})

    def receive(self) -> Any:
        arrays: dict[int, Array] = {}

        def place(code: int, data: memoryview) -> Array:
            name, size = msgpack.decode(data)
            return arrays.setdefault(name, np.empty(size, np.uint8))

        self._fill(length := np.array([0]))
        self._fill(text := np.empty(length[0], np.uint8))
        value = msgpack.decode(text.data, ext_hook=place)
        self._fill(*arrays.values())
        return value

    def _fill(self, *arrays: Array) -> None:
        self._ranks.swap(self._purpose, {}, {self._rank: list(map(torch.from_numpy, arrays))})


class _Remote:
    def __init__(self, line: _Line) -> None:
        self._line = line

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._line.send([method, arguments])
            result, fault = self._line.receive()
            if fault:
                raise revived(fault)
            return result

        return call


def _serve(service: Any, line: _Line) -> None:
    while request := line.receive():
        try:
            answer = [getattr(service, request[0])(*request[1]), None]
        except Exception as error:
            answer = [None, described(error)]
        line.send(answer)
