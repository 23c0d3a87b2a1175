"""The one thread that runs a site's protocol on the real network."""

import logging
import os
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from random import SystemRandom
from time import monotonic
from typing import Any, TypeVar

from eigengossip.runtime.errors import PeerError, PeerWarning
from eigengossip.runtime.network.connections import Connections
from eigengossip.runtime.network.key import Key
from eigengossip.runtime.network.switch import Switch
from eigengossip.runtime.protocol.events import Call, Close, Log, Task, Tick
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.protocol.version import ModelVersion

T = TypeVar("T")
logger = logging.getLogger("eigengossip")
_POLL_SECONDS = 0.05


class NetworkThread:
    """Feeds the protocol with events and carries out its actions, whatever training is doing.

    A payload that arrives may have up to ``most_bytes``.
    """

    def __init__(
        self,
        job: Job,
        version: ModelVersion,
        key: Key,
        listener: socket.socket | None,
        most_bytes: int,
    ) -> None:
        self.protocol = Protocol(job, version, SystemRandom(), monotonic())
        self._connections = Connections(key, listener, job.timeout)
        self._switch = Switch(job.site, self._connections, most_bytes)
        self._changed, self._process = threading.Condition(), os.getpid()
        self._stopping, self._error = False, None
        self._thread = threading.Thread(target=self._run, name="eigengossip", daemon=True)
        self._thread.start()

    @contextmanager
    def using(self) -> Iterator[Protocol]:
        """Yield the protocol to another thread, and then pass on what it has to send and say."""
        state = self.protocol.state
        if self._process != os.getpid():
            raise PeerError(f"{state.name} belongs to the process that this one was forked from.")
        try:
            with self._changed:
                yield self.protocol
        finally:
            self._wake_if_needed()
            while state.warnings:  # No line of code is to blame for these, so they quote none.
                warnings.warn_explicit(state.warnings.pop(0), PeerWarning, "eigengossip", 0)

    def run(self, call: Call[T]) -> T | Task:
        """Drive a call until it has a result, or a task for the training thread."""
        with self.using() as protocol:
            while True:
                if self._error:
                    raise PeerError(
                        f"The network thread has ended: {self._error!r}"
                    ) from self._error
                try:
                    if task := protocol.resume(call, monotonic()):
                        return task
                except StopIteration as stop:
                    return stop.value
                self._wake_if_needed()
                self._changed.wait(_POLL_SECONDS)

    def measured(self) -> dict[int, tuple[float, float]]:
        """Return the round trip to each neighbour, and the bytes a second."""
        gauges = sorted(self._switch.gauges.copy().items())
        return {site: (it.round_trip, it.rate) for site, it in gauges}

    def leave(self, limit: float) -> None:
        """Take leave of the neighbours, and free the port. A fork must do neither."""
        if self._process != os.getpid():
            return
        own = threading.current_thread() is self._thread  # The garbage collector may call this.
        try:
            if not (own or self._error):
                self.run(self.protocol.leave(limit))
        finally:
            self._stopping = True
            self._connections.sockets.wake()
            if not own:
                self._thread.join()

    def _wake_if_needed(self) -> None:
        if self.protocol.state.actions or self.protocol.state.changed:
            self._connections.sockets.wake()

    def _run(self) -> None:
        error: Any = ConnectionAbortedError("This site has left.")
        try:
            while not self._stopping:
                self._turn()
            self._turn()
            for link in list(self._connections.open):
                self._switch.act(Close(link))
            while any(it.closing < float("inf") for it in self._connections.open.values()):
                self._switch.wait(_POLL_SECONDS)
        except BaseException as caught:
            error = caught
            logger.exception("The network thread has failed.")
        finally:
            self._error = error
            self._connections.sockets.destroy()

    def _turn(self) -> None:
        events = self._switch.wait(-1 if self._stopping else self.protocol.due - monotonic())
        with self._changed:
            now = monotonic()
            actions = [it for event in (*events, Tick()) for it in self.protocol.handle(event, now)]
            self._changed.notify_all()
        for action in actions:
            if isinstance(action, Log):
                logger.log(action.level, "%s", action.text)
            else:
                self._switch.act(action)
