"""Opening channels in the background, for as long as a job runs.

The lower of two sites calls, by leaving its greeting in the other's store. They then connect
through that store. Sites of different jobs only tell each other so.
"""

import json
import math
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from time import monotonic, sleep
from typing import Any, NamedTuple

import torch.distributed as dist

from eigengossip.core import striping
from eigengossip.runtime.membership import greeting
from eigengossip.runtime.membership.addresses import Sites
from eigengossip.runtime.membership.agreement import Facts
from eigengossip.runtime.membership.connecting import Site
from eigengossip.runtime.transport import streams

_REDIAL_SECONDS, _KNOCK_SECONDS, _LEAVE_SECONDS, _CONNECT_SECONDS = 0.25, 2.0, 2.0, 10.0
#: Of this process. A site that is still in one of them is late, and not mistaken.
_EARLIER_JOBS = deque[Facts](maxlen=8)


class _Attempt(NamedTuple):
    """A thread that works through a site's store, and when it began."""

    thread: threading.Thread
    host: int
    began: float


class Dialer:
    """Calls sites and answers them. ``connected`` gets a site, its streams and their latency.

    Parameters
    ----------
    restarts
        Whether a site may come back once its port has closed. If not, another program may have it.

    Attributes
    ----------
    disagreements
        How the jobs of sites that have called differ, for someone to take out and report.
    """

    def __init__(
        self,
        sites: Sites,
        site: Site,
        connected: Callable[[int, list[Any], float], None],
        *,
        restarts: bool,
    ) -> None:
        self._sites, self._site, self._connected, self._restarts = sites, site, connected, restarts
        self._calls: dict[int, _Attempt] = {}
        self._attempts: list[_Attempt] = []
        self._knocking: set[threading.Thread] = set()
        self._absent_until: dict[int, float] = {}
        self._closed = False
        self._refused: dict[int, float] = {}  # when each site last was
        self.disagreements = deque[str](maxlen=len(sites.addresses))

    def call(self, site: int) -> None:
        """Try to connect to a higher site, unless that was tried a moment ago."""
        last = self._calls.get(site)
        if last and (last.thread.is_alive() or monotonic() - last.began < _REDIAL_SECONDS):
            return
        if site > self._sites.own and monotonic() > self._absent_until.get(site, 0):
            self._calls[site] = self._start(site, self._call, site)

    def let_leave(self, site: int) -> None:
        """Give a site time to close its store. PyTorch logs a stack for each call that is cut."""
        self._absent_until[site] = monotonic() + _LEAVE_SECONDS

    def check(self, site: int, gone: Callable[[], None]) -> None:
        """Find out whether a silent site's port has closed. Its forks may hold its connections."""

        def knock() -> None:
            with suppress(OSError):
                try:
                    socket.create_connection(self._sites.addresses[site], _KNOCK_SECONDS).close()
                except ConnectionRefusedError:
                    gone()

        threading.Thread(target=knock, daemon=True).start()

    def answer(self) -> None:
        """Take the calls that have come, and end the attempts that a frozen site is holding up."""
        own, store = self._sites.own, self._site.store
        for site in range(len(self._sites.addresses)):
            if theirs := greeting.read_greeting(store, site):
                store.delete_key(f"hello/{site}")
                if found := greeting.disagreement(self._site.facts, own, site, theirs):
                    self._start(site, self._refuse, site, theirs, found)
                else:
                    store.set(f"{theirs['nonce']}/answer", "")
                    self._start(own, self._connect, site, theirs)
        self._attempts = [it for it in self._attempts if it.thread.is_alive()]
        for attempt in self._attempts:
            if attempt.host != own and monotonic() - attempt.began > 3 * _CONNECT_SECONDS:
                streams.hang_up(self._sites.addresses[attempt.host])

    def close(self) -> None:
        """Wait for the threads that are inside PyTorch, where none may be when Python exits."""
        self._closed = True
        for thread, host, _ in self._attempts:
            while thread.is_alive() and thread not in self._knocking:
                thread.join(1)
                if thread.is_alive():
                    streams.hang_up(self._sites.addresses[host])
        _EARLIER_JOBS.append(self._site.facts)
        del self._site

    def _start(self, host: int, work: Callable[..., None], *arguments: Any) -> _Attempt:
        def attempt() -> None:
            with suppress(OSError, RuntimeError):  # It is made again if it is still wanted.
                work(*arguments)

        (thread := threading.Thread(target=attempt, daemon=True)).start()
        self._attempts.append(started := _Attempt(thread, host, monotonic()))
        return started

    def _reach(self, site: int) -> dist.Store:
        """Connect to a store that closes a silent connection, which a frozen one does not."""
        self._knocking.add(thread := threading.current_thread())
        try:
            with socket.create_connection(self._sites.addresses[site], _KNOCK_SECONDS) as knock:
                knock.shutdown(socket.SHUT_WR)
                knock.recv(1)
        except ConnectionRefusedError:
            if not self._restarts:
                self._absent_until[site] = math.inf
            raise
        finally:
            self._knocking.remove(thread)
        if self._closed:
            raise ConnectionAbortedError
        return greeting.reach(self._sites.addresses[site], _KNOCK_SECONDS)

    def _greet(self, store: dist.Store, heard: str | None) -> dict[str, Any]:
        trip = min(greeting.round_trip(store) for _ in range(2))
        hello = greeting.greeting(self._site.facts, 1) | {"round_trip": trip, "heard": heard}
        store.set(f"hello/{self._sites.own}", json.dumps(hello))
        return hello

    def _call(self, site: int) -> None:
        began, hello = monotonic(), self._greet(store := self._reach(site), None)
        deadline = monotonic() + _CONNECT_SECONDS
        while not store.check([f"{hello['nonce']}/answer"]):
            if self._closed or self._refused.get(site, 0) > began or monotonic() > deadline:
                return
            sleep(0.02)
        self._connect(site, hello)

    def _refuse(self, site: int, theirs: dict[str, Any], found: str) -> None:
        try:
            if not theirs["heard"]:
                self._greet(store := self._reach(site), theirs["nonce"])
                greeting.round_trip(store)  # which shows that it has arrived
        finally:
            self._refused[site] = monotonic()
            if all(it.difference(theirs["facts"], "", "") for it in _EARLIER_JOBS):
                self.disagreements.append(found)

    def _connect(self, site: int, hello: dict[str, Any]) -> None:
        """Open a stream for notes, and those that the caller's greeting asks for."""
        own, trip, card = self._sites.own, hello["round_trip"], self._site.card

        def stream(number: int) -> Any:
            client = greeting.reach(self._sites.addresses[max(own, site)], _CONNECT_SECONDS)
            if not client.check([f"{hello['nonce']}/answer"]):
                raise ConnectionAbortedError  # The site has been started again meanwhile.
            store = dist.PrefixStore(f"{hello['nonce']}/{number}", client)
            # Gloo waits five timeouts for a site that dies halfway, and nothing can interrupt it.
            # So the two meet first, after which a short timeout will do.
            store.set(f"here/{own}", "")
            store.wait([f"here/{site}"], timedelta(seconds=_CONNECT_SECONDS))
            timeout = _CONNECT_SECONDS / 5 + 5 * trip
            return streams.gloo_group(store, int(own > site), 2, card, timeout)

        count = 1 + striping.stream_count(trip, hello["warm"])
        with streams.staying_warm(trip > striping.NEAR), ThreadPoolExecutor(count) as pool:
            groups = list(pool.map(stream, range(count)))
        self._connected(site, groups, trip / 2)
