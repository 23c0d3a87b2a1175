"""What a site's first rank does for its other ranks, as it alone is connected to other sites."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from eigengossip.runtime.errors import PeerError, described, revived
from eigengossip.runtime.network.payloads import Payload
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.transport.collectives import swap_values
from eigengossip.runtime.transport.peers import Peers, in_thread

T = TypeVar("T")


class Gateway:
    """Sends and receives payloads. Its methods deal in plain data, so they can be `forwarded`."""

    def __init__(self, network: NetworkThread, timeout: Callable[[], float]) -> None:
        self._network, self._timeout = network, timeout
        self._posted = defaultdict[int, list[Mapping[int, Payload]]](list)

    def expect(self, tag: int, senders: Sequence[int]) -> None:
        """Let some sites send what they hold back."""
        with self._network.using() as protocol:
            protocol.collectives.expect(tag, senders)

    def post(self, tag: int, payloads: Mapping[int, Payload], held: bool) -> None:
        """Send each site its payload: at once, or when it expects that if it is ``held``."""
        with self._network.using() as protocol:
            self._posted[tag].append(payloads)
            protocol.collectives.post(tag, payloads, held=held)

    def fetch(self, tag: int, senders: Sequence[int], purpose: str) -> Any:
        """Wait until what was posted has gone, and return the payload of each sender."""
        with self._network.using() as protocol:
            posted = self._posted[tag].pop(0)
            if not self._posted[tag]:
                del self._posted[tag]
        call = protocol.collectives.fetch(tag, posted, senders, purpose, self._timeout())
        return self._network.run(call)


def send_outcome(ranks: Peers, purpose: str, function: Callable[[], T], to: Sequence[int]) -> T:
    """On the first rank, call a function, and send its result or its error to other ranks."""
    try:
        result = function()
    except Exception as error:
        swap_values(ranks, purpose, [None, described(error)], to, [])
        raise
    swap_values(ranks, purpose, [result, None], to, [])
    return result


def receive_outcome(ranks: Peers, purpose: str) -> Any:
    """On another rank, return the result of `send_outcome` as plain data, or raise its error."""
    result, error = swap_values(ranks, purpose, None, [], [0])[0]
    if error:
        raise revived(error)
    return result


@contextmanager
def forwarded(ranks: Peers, service: Any, purpose: str) -> Iterator[Any]:
    """Yield a service on the first rank, and on the other ranks a proxy that calls it there.

    The first rank has a thread for each other rank, so none waits for the call of another.
    """
    purpose = f"the forwarding of {purpose}"
    if ranks.rank:
        try:
            yield _Proxy(ranks, purpose)
        finally:
            with suppress(PeerError):
                swap_values(ranks, purpose, None, [0], [])
    else:
        serving = [in_thread(partial(_serve, ranks, purpose, service, it)) for it in ranks.others]
        yield service
        for each in serving:
            each.result()


class _Proxy:
    def __init__(self, ranks: Peers, purpose: str) -> None:
        self._ranks, self._purpose = ranks, purpose

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            swap_values(self._ranks, self._purpose, [method, arguments], [0], [])
            return receive_outcome(self._ranks, self._purpose)

        return call


def _serve(ranks: Peers, purpose: str, service: Any, rank: int) -> None:
    while request := swap_values(ranks, purpose, None, [], [rank])[rank]:
        with suppress(Exception):  # The caller raises it.
            send_outcome(ranks, purpose, partial(getattr(service, request[0]), *request[1]), [rank])
