"""Where a rank's time goes: for the user, for ``eigengossip status``, and as a warning."""

import math
import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic, time
from typing import NamedTuple, SupportsFloat

from eigengossip.algorithms.composed import Composed
from eigengossip.runtime.guards.sampling import model_sample
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.messages import Telemetry
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.transport.peers import LinkStats

_MOST_METRICS, _MOST_CHARACTERS = 32, 64
_MOST_WAITING, _LEAST_SECONDS = 0.2, 2.0  # the share of the time that brings a warning, and when
_MARK_SECONDS, _RECENT_SECONDS = 0.5, 20.0
_LEAST_EXCHANGES = 3  # over which waiting is measured


@dataclass(frozen=True)
class Stats:
    """What this rank has measured.

    Attributes
    ----------
    rounds, bytes_sent
        As on the optimiser.
    seconds_waiting, seconds_computing
        From this process's first step to its last: the time in which it waited for messages, and
        all the rest.
    links
        For each neighbouring site, its ``latency`` in one-way seconds and its ``rate`` in bit/s.
    """

    rounds: int
    bytes_sent: int
    seconds_waiting: float
    seconds_computing: float
    links: dict[int, LinkStats]

    def as_dict(self, prefix: str = "gossip/") -> dict[str, float]:
        """Return plain numbers under flat keys, as loggers take them."""
        numbers = {key: value for key, value in vars(self).items() if key != "links"}
        for site, link in self.links.items():
            numbers |= {f"site_{site}/{key}": value for key, value in link._asdict().items()}
        return {prefix + key: value for key, value in numbers.items() if math.isfinite(value)}

    def __str__(self) -> str:
        links = "".join(
            f"; site {site}: {1000 * it.latency:.3g} ms"
            + (f", {it.rate / 1e6:,.0f} Mbit/s" if math.isfinite(it.rate) else "")
            for site, it in self.links.items()
        )
        return (
            f"{self.seconds_computing:,.1f} s computing, {self.seconds_waiting:,.1f} s waiting, "
            f"{self.bytes_sent / 1e6:,.1f} MB sent{links}"
        )


class _Mark(NamedTuple):
    time: float
    steps: int
    waited: float


class Monitor:
    """Times a rank's steps. The network thread reads its values, so it only ever replaces them.

    Attributes
    ----------
    speed, waiting
        Lately: the site's own steps a second, and the share of its time in which it waited.
    """

    def __init__(self, node: Node, exchange: Exchange, algorithm: Composed) -> None:
        self._node, self._exchange, self._algorithm = node, exchange, algorithm
        self.speed = self.waiting = self.learning_rate = math.nan
        self._first = self._last = _Mark(0.0, 0, 0.0)
        self._recent, self._stride, self._warned = deque[_Mark](), 1, False
        self._metrics, self._weights = dict[str, float](), tuple[float, ...]()
        self._stepped: float | None = None
        self._checkpoint: tuple[int, float] | None = None
        peers = node.peers
        self._network = peers.network if isinstance(peers, SitePeers) and peers.first else None
        if self._network:
            self._network.protocol.polls.telemetry = self._telemetry

    @property
    def stats(self) -> Stats:
        """The measurements so far."""
        own, waited = self._exchange, self._last.waited - self._first.waited
        computing = self._last.time - self._first.time - waited
        return Stats(own.round, own.sent, waited, computing, own.peers.links())

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Keep the latest values of the names that were logged last."""
        found = {name: it for name, it in self._metrics.items() if name not in metrics}
        for name, value in metrics.items():
            try:
                found[name[:_MOST_CHARACTERS]] = float(getattr(value, "item", lambda v=value: v)())
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(f"log takes single numbers, but {name} is {value!r}.") from None
        self._metrics = dict([*found.items()][-_MOST_METRICS:])

    def saved(self, rounds: int, when: float) -> None:
        """Note a checkpoint, and tell the other sites, which may outlive this one."""
        self._checkpoint = rounds, when
        if self._network:
            with self._network.using() as protocol:
                protocol.polls.refresh()

    def begin(self, learning_rate: float) -> None:
        """Note that a step begins."""
        self.learning_rate = learning_rate
        if not self._last.steps:
            self._first = self._last = _Mark(monotonic(), 0, self._exchange.waited)

    def stepped(self) -> None:
        """Note that a step has ended."""
        self._last = _Mark(monotonic(), self._last.steps + 1, self._exchange.waited)
        if self._node.peers.kind == "site" and not self._warned:
            self._warn_of_waiting()
        if self._network:
            self._update_telemetry()

    def _update_telemetry(self) -> None:
        self._stepped, marks, now = time(), self._recent, self._last
        if self._exchange.round % self._stride == 0:  # Sites of like speed sample the same rounds.
            self._weights = tuple(model_sample(self._node.row.parameters).tolist())
        if len(marks) > 3 and now.time < marks[-1].time + _MARK_SECONDS:
            return
        marks.append(now)
        old_time = now.time - _RECENT_SECONDS
        old_steps = now.steps - _LEAST_EXCHANGES * self._exchange.traffic.gap
        while len(marks) > 2 and marks[1].time < old_time and marks[1].steps < old_steps:
            marks.popleft()
        if seconds := now.time - marks[0].time:
            self.speed = (now.steps - marks[0].steps) / seconds
            self.waiting = min(1, (now.waited - marks[0].waited) / seconds)
            self._stride = 2 ** int(self.speed).bit_length()

    def _telemetry(self) -> Telemetry:
        own, links = self._exchange, self._node.peers.links()
        return Telemetry(
            *(time(), self._stepped, own.round, self.speed, self.waiting, self.learning_rate),
            *(own.sent, self._metrics, self._checkpoint),
            links={site: (it.latency, it.rate) for site, it in links.items()},
            weights=self._weights,
            cure=self._advice(self.waiting) if self.waiting > 0 else "",
        )

    def _warn_of_waiting(self) -> None:
        first, last = self._first, self._last
        seconds, exchanges = last.time - first.time, last.steps // self._exchange.traffic.gap
        if seconds <= _LEAST_SECONDS or exchanges < _LEAST_EXCHANGES:
            return
        if (share := (last.waited - first.waited) / seconds) > _MOST_WAITING:
            self._warned = True
            warnings.warn(
                f"Site {self._node.peers.rank} waits for {share:.0%} of its time. If its links are "
                f"the cause, {self._advice(share)}. If a slower site is, make every a time, such "
                "as 2s.",
                stacklevel=2,
            )

    def _advice(self, waiting: float) -> str:
        """Return the keys of an algorithm that would hide the links, at some share of waiting."""
        timing, algorithm = self._algorithm.timing, self._algorithm
        lacking = waiting / max(1 - waiting, 1e-3) * self._exchange.traffic.gap  # steps a cycle
        delay = timing.delay + math.ceil(1.2 * lacking / timing.fragments)
        every = max(timing.every, timing.fragments * delay)
        keys = f"every={every},delay={delay}" if every > timing.every else f"delay={delay}"
        if "delay" in algorithm.rule.refuses:
            keys = f"dsgd,{keys}"
        codec = ", and compress=int4 would shorten it if the uplink is full"
        return f"{keys} in the algorithm would hide that{'' if algorithm.codec else codec}"
