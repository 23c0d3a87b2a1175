"""The parcels that a site's first rank sends and fetches, for itself or for another rank."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.network.payloads import Payload
from eigengossip.runtime.network.thread import NetworkThread


class Courier:
    """Takes and gives plain values and payloads alone, so that its calls can be forwarded."""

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

    def fetch(self, tag: int, sizes: Mapping[int, list[int]], purpose: str) -> dict[int, Payload]:
        """Wait for what was posted to go, and return what has come, which must have some sizes."""
        with self._network.using() as protocol:
            posted = self._posted[tag].pop(0)
            if not self._posted[tag]:
                del self._posted[tag]
        call = protocol.collectives.fetch(tag, posted, sizes, purpose, self._timeout())
        arrived: Any = self._network.run(call)
        for site, payload in arrived.items():
            if list(map(len, payload)) != sizes[site]:
                raise other_sizes(purpose, protocol.state.job.kind, site)
        return arrived


def other_sizes(purpose: str, kind: str, site: int) -> PeerError:
    """Return the error for a message that does not fit."""
    return PeerError(
        f"In {purpose}, {kind} {site} has sent tensors of other sizes than this one expects; "
        "check that both run the same program, and cast and tie their models alike.",
        [site],
    )
