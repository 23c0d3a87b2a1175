"""What a site notes of its own training, for the network thread to pass on when it is asked."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic, time
from typing import NamedTuple, SupportsFloat

from eigengossip.runtime.guards.sampling import model_sample
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.messages import Vitals
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.messenger import Messenger

MOST_METRICS, _MOST_CHARACTERS = 32, 64
_MARK_SECONDS, _RECENT_SECONDS, _RECENT_EXCHANGES = 0.5, 20.0, 3


class _Mark(NamedTuple):
    time: float
    steps: int
    waited: float


class Readings:
    """The training thread replaces its values whole, so another can read them at any time.

    Attributes
    ----------
    speed, waiting
        Lately: the site's own steps a second, and the share of its time in which it waited.
    """

    def __init__(self, node: Node, messenger: Messenger, cure: Callable[[float], str]) -> None:
        self._node, self._messenger, self._cure = node, messenger, cure
        self.speed = self.waiting = self.learning_rate = math.nan
        self._marks, self._steps, self._stride = deque[_Mark](), 0, 1
        self._metrics, self._weights = dict[str, float](), tuple[float, ...]()
        self._stepped: float | None = None
        self._checkpoint: tuple[int, float] | None = None
        peers = node.peers
        self._network = peers.network if isinstance(peers, SitePeers) and peers.first else None
        if self._network:
            self._network.protocol.inquiries.vitals = self._vitals

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Keep the latest values of the names that were logged last."""
        found = {name: it for name, it in self._metrics.items() if name not in metrics}
        for name, value in metrics.items():
            try:
                found[name[:_MOST_CHARACTERS]] = float(getattr(value, "item", lambda v=value: v)())
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(f"log takes single numbers, but {name} is {value!r}.") from None
        self._metrics = dict([*found.items()][-MOST_METRICS:])

    def saved(self, rounds: int, when: float) -> None:
        """Note a checkpoint, and tell the others, who may outlive this site."""
        self._checkpoint = rounds, when
        if self._network:
            with self._network.using() as protocol:
                protocol.inquiries.refresh()

    def stepped(self) -> None:
        """Note a step. Sites of like speed sample their weights at the same rounds."""
        if not self._network:
            return
        self._steps, self._stepped = self._steps + 1, time()
        marks, now = self._marks, _Mark(monotonic(), self._steps, self._messenger.waited)
        if self._messenger.round % self._stride == 0:
            self._weights = tuple(model_sample(self._node.row.parameters).tolist())
        if marks and now.time < marks[-1].time + _MARK_SECONDS * (len(marks) > 3):
            return
        marks.append(now)
        before = now.time - _RECENT_SECONDS, now.steps - _RECENT_EXCHANGES * self._gap
        while len(marks) > 2 and marks[1].time < before[0] and marks[1].steps < before[1]:
            marks.popleft()
        if seconds := now.time - marks[0].time:
            self.speed = (now.steps - marks[0].steps) / seconds
            self.waiting = min(1, (now.waited - marks[0].waited) / seconds)
            self._stride = 2 ** int(self.speed).bit_length()

    @property
    def _gap(self) -> int:
        return self._messenger.traffic.gap

    def _vitals(self) -> Vitals:
        own, links = self._messenger, self._node.peers.links()
        return Vitals(
            *(time(), self._stepped, own.round, self.speed, self.waiting, self.learning_rate),
            *(own.sent, self._metrics, self._checkpoint),
            links={site: (it.latency, it.rate) for site, it in links.items()},
            weights=self._weights,
            cure=self._cure(self.waiting) if self.waiting > 0 else "",
        )
