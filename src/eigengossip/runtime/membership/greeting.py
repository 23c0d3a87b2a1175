"""How the first ranks of neighbouring sites find each other, in whatever order they start.

Each hosts a store, and writes its greeting into its neighbours' until they have answered to its own
nonce. So nothing that an earlier attempt has left can be taken for an answer.
"""

import json
import os
import socket
import sys
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from time import monotonic, perf_counter, sleep
from typing import Any, NamedTuple

import torch.distributed as dist

from eigengossip.runtime.membership.addresses import Address, Sites
from eigengossip.runtime.membership.agreement import Facts
from eigengossip.runtime.transport import streams
from eigengossip.runtime.transport.peers import PeerError

_POLL_SECONDS, _CALL_SECONDS = 0.05, 10.0
_FIRST_NOTICE, _NOTICE_SECONDS = 1.0, 30.0
_MOST_RANKS = 2**14
_LISTENERS: dict[int, os.stat_result] = {}  # by descriptor, which may have been reused


class Neighbour(NamedTuple):
    """What two sites have settled. The name is that of this meeting alone."""

    name: str
    ranks: int
    round_trip: float
    stays_warm: bool


def host_store(address: Address) -> dist.TCPStore:
    """Return a store that listens at this address, and on no other interface."""
    if sys.platform == "win32":
        raise OSError("Sites do not run on Windows; use WSL, or the ranks of one process group.")
    try:
        family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(place, family=family, backlog=1024)
    except OSError as error:
        raise OSError(
            f"This site cannot listen at {address} ({error.strerror}). Give it an address of this "
            "machine and a free port; if it has several ranks, start their process group first."
        ) from None
    options: dict[str, Any] = {"is_master": True, "wait_for_workers": False}
    options["use_libuv"] = streams.RECENT_TORCH
    port = listener.getsockname()[1]  # which the system picks in place of 0
    _LISTENERS[listener.fileno()] = os.fstat(listener.fileno())
    return dist.TCPStore(address.host, port, master_listen_fd=listener.detach(), **options)


def _stop_listening() -> None:
    """In a fork, such as a DataLoader's worker, which would keep a dead site's port open."""
    for descriptor, socket_file in _LISTENERS.items():
        with suppress(OSError), socket.socket() as unbound:
            if os.path.samestat(os.fstat(descriptor), socket_file):
                os.dup2(unbound.fileno(), descriptor, inheritable=False)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_listening)


def reach(address: Address, timeout: float) -> dist.TCPStore:
    """Connect to a store that is up. If it is not, this fails at once, as PyTorch's would not."""
    socket.create_connection(address, _CALL_SECONDS).close()
    return dist.TCPStore(*address, timeout=timedelta(seconds=timeout), wait_for_workers=False)


def greeting(facts: Facts, ranks: int) -> dict[str, Any]:
    """Return what a site says of itself, under a new nonce."""
    return {
        "nonce": uuid.uuid4().hex,
        "ranks": ranks,
        "warm": streams.can_stay_warm(),
        "facts": facts,
    }


def disagreement(facts: Facts, own: int, site: int, theirs: dict[str, Any]) -> str | None:
    """Describe how the job of another site's greeting differs, if it does."""
    found = facts.difference(theirs["facts"], f"on site {own}", f"on site {site}")
    return found and f"The sites disagree: {found}; make it the same on all."


class Vigil:
    """A wait for other sites, which says now and then who they are, and has a limit."""

    def __init__(self, sites: Sites, timeout: float) -> None:
        self._sites, self._timeout = sites, timeout
        self._start, self._notice = monotonic(), _FIRST_NOTICE

    def check(self, awaited: list[int], *, quiet: bool = False) -> float:
        """Return the seconds so far, or raise `PeerError` if they are too many."""
        sites, waited = self._sites, monotonic() - self._start
        who = " and ".join(f"site {site} at {sites.addresses[site]}" for site in awaited)
        if waited > self._timeout:
            raise PeerError(
                f"Site {sites.own} waited {self._timeout:g} s for {who}; check that it was started "
                "with the same sites, and that both can reach each other's ports.",
                awaited,
            )
        if waited > self._notice and not quiet:
            print(f"Site {sites.own} is waiting for {who}.", file=sys.stderr, flush=True)
            self._notice = waited + _NOTICE_SECONDS
        return waited


def greet(
    sites: Sites, store: dist.Store, neighbours: list[int], facts: Facts, ranks: int, timeout: float
) -> dict[int, Neighbour]:
    """Wait for the neighbours, or raise ValueError if any site that calls has other facts."""
    hello = greeting(facts, ranks)
    trips: dict[int, float] = {}
    met: dict[int, Neighbour] = {}

    def call(site: int, theirs: dict[str, Any] | None) -> None:
        """Leave the greeting at a site, with an answer to its own."""
        with suppress(OSError, dist.DistError):
            client = reach(sites.addresses[site], _CALL_SECONDS)
            if site not in trips:
                trips[site] = min(round_trip(client) for _ in range(3))
            answer = {"round_trip": trips[site], "heard": theirs and theirs["nonce"]}
            client.set(f"hello/{sites.own}", json.dumps(hello | answer))
            round_trip(client)  # which shows that it has arrived
            if theirs and theirs["heard"] == hello["nonce"]:
                name = "-".join(sorted([hello["nonce"], theirs["nonce"]]))
                trip, warm = (
                    min(trips[site], theirs["round_trip"]),
                    hello["warm"] and theirs["warm"],
                )
                met[site] = Neighbour(name, theirs["ranks"], trip, warm)

    vigil, calls = Vigil(sites, timeout), dict[int, Future[None]]()
    pool = ThreadPoolExecutor(len(neighbours) or 1)
    try:
        while awaited := [site for site in neighbours if site not in met]:
            heard = {site: read_greeting(store, site) for site in range(len(sites.addresses))}
            for site, theirs in heard.items():
                if theirs and (found := disagreement(facts, sites.own, site, theirs)):
                    call(site, None)  # So it learns of the difference too.
                    raise ValueError(found)
            for site in awaited:
                if site not in calls or calls[site].done():
                    calls[site] = pool.submit(call, site, heard[site])
            waited = vigil.check(awaited, quiet=trips.keys() >= set(awaited))
            sleep(_POLL_SECONDS if waited < _NOTICE_SECONDS else 10 * _POLL_SECONDS)
    finally:
        pool.shutdown(wait=False)
    return met


def round_trip(client: dist.Store) -> float:
    """Return the seconds in which a store answers."""
    start = perf_counter()
    client.check(["nothing"])
    return perf_counter() - start


def read_greeting(store: dist.Store, site: int) -> dict[str, Any] | None:
    """Return the greeting that a site has left, if it has the form of one."""
    if not store.check([key := f"hello/{site}"]):
        return None
    with suppress(ValueError):
        match hello := json.loads(store.get(key)):
            case {
                "nonce": str(),
                "ranks": int(ranks),
                "warm": bool(),
                "facts": dict(facts),
                "round_trip": float(),
                "heard": _,
            } if 0 < ranks <= _MOST_RANKS and all(
                isinstance(it, list) and len(it) == 2 for it in facts.values()
            ):
                return hello
    return None
