"""Where a rank's time goes, and warnings of what would spoil a job unnoticed."""

import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import torch

from eigengossip.algorithms.composed import Composed
from eigengossip.runtime.sites.exchange import ElasticExchange
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.messenger import Messenger
from eigengossip.runtime.transport.peers import LinkStats, Transfer

_MOST_WAITING = 0.2
_JUDGED_SECONDS, _JUDGED_EXCHANGES = 2.0, 3
_RATES_ROUNDS, _RATES_APART = 32, 0.05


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


class Monitor:
    """Watches a rank's steps."""

    def __init__(self, messenger: Messenger, algorithm: Composed) -> None:
        self._messenger, self._algorithm = messenger, algorithm
        self._began = self._seconds = self._waited = 0.0
        self._steps, self._warned = 0, set[str]()
        self._rates: tuple[float, Callable[[], Transfer]] | None = None
        self._rates_due = 0
        self._rounds: tuple[int, int, Callable[[], Transfer]] | None = None

    @property
    def stats(self) -> Stats:
        """The measurements so far."""
        own, computing = self._messenger, self._seconds - self._waited
        return Stats(own.round, own.sent, self._waited, computing, own.peers.links())

    def restart(self) -> None:
        """Forget what was under way before a state was loaded."""
        self._rates, self._rates_due = None, 0

    def announce_round(self, peers: SitePeers) -> None:
        """Tell the neighbouring sites from which round of which run this one starts."""
        messenger, run = self._messenger, zlib.crc32(peers.lineage.encode())
        sent = [torch.tensor([messenger.round, run], device=peers.device)]
        inboxes = {site: [torch.empty_like(sent[0])] for site in peers.neighbours}
        transfer = peers.expect("the first step", inboxes)
        self._rounds = (
            messenger.round,
            run,
            messenger.tracked(transfer, dict.fromkeys(inboxes, sent)),
        )

    @contextmanager
    def step(self, rate: float) -> Iterator[None]:
        """Time a step at some learning rate."""
        self._began, before = self._began or perf_counter(), self._messenger.waited
        self._messenger.peers.stepping(self._messenger.round)
        self._require_same_round()
        self._compare(rate)
        yield
        self._messenger.peers.stepping(None)
        self._seconds, self._steps = perf_counter() - self._began, self._steps + 1
        self._waited += self._messenger.waited - before
        exchanges = self._steps // self._messenger.traffic.gap
        judged = self._seconds > _JUDGED_SECONDS and exchanges >= _JUDGED_EXCHANGES
        if (
            self._messenger.peers.kind == "site"
            and judged
            and self._waited > _MOST_WAITING * self._seconds
        ):
            self._warn("waiting", self._waiting)

    def _require_same_round(self) -> None:
        """Read the neighbours' rounds, once this one is about to wait for them in any case."""
        if self._rounds is None:
            return
        messenger, (own, run, wait) = self._messenger, self._rounds
        if (
            messenger.round
            >= messenger.traffic.timing.next_start(own) + messenger.traffic.timing.delay
        ):
            for site, ((theirs, their_run),) in wait().inboxes.items():
                if int(theirs) == own and int(their_run) != run:
                    raise ValueError(
                        f"The sites disagree: site {site} has resumed another job than site "
                        f"{messenger.peers.rank}; check the folders of their checkpoints."
                    )
                if int(theirs) != own:
                    raise ValueError(
                        f"The sites disagree: the round is {own} on site {messenger.peers.rank}, "
                        f"but {int(theirs)} on site {site}; resume all from the same step."
                    )
            self._rounds = None

    def _compare(self, rate: float) -> None:
        """Now and then, send the learning rate to the neighbours, and read theirs of last time."""
        messenger, peers = self._messenger, self._messenger.peers
        if isinstance(messenger, ElasticExchange):  # Its messages carry them.
            messenger.offers.rate = rate
            for node, (own, theirs) in messenger.offers.rates.items():
                self._require_near(own, node, theirs)
            return
        if messenger.round < self._rates_due or messenger.turn is None:
            return
        if self._rates:
            own, wait = self._rates
            for node, (sent_back,) in wait().inboxes.items():
                self._require_near(own, node, float(sent_back))
        sent = [torch.tensor([rate], dtype=torch.float64, device=peers.device)]
        inboxes = {node: [torch.empty_like(sent[0])] for node in messenger.route.senders}
        transfer = peers.expect(f"round {messenger.round}", inboxes, "the learning rates")
        self._rates = (
            rate,
            messenger.tracked(transfer, dict.fromkeys(messenger.route.receivers, sent)),
        )
        self._rates_due = messenger.round + max(_RATES_ROUNDS, messenger.traffic.timing.delay + 1)

    def _require_near(self, own: float, node: int, theirs: float) -> None:
        if abs(own - theirs) > _RATES_APART * max(own, theirs):  # NaN is near anything.
            self._warn("rates", partial(self._unequal, own, node, theirs))

    def _warn(self, subject: str, text: Callable[[], str]) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(text(), stacklevel=6)

    def _unequal(self, own: float, node: int, theirs: float) -> str:
        kind = self._messenger.peers.kind
        return (
            f"The learning rate is {own:.3g} here and {theirs:.3g} on {kind} {node}. A node's data "
            "count in proportion to its rate, so the job may settle elsewhere; give all the same "
            "schedule, and a plateau scheduler the same metric."
        )

    def cure(self, waiting: float) -> str:
        """Return the keys of an algorithm that would hide the links, at some share of waiting."""
        timing, algorithm = self._algorithm.timing, self._algorithm
        lacking = waiting / max(1 - waiting, 1e-3) * self._messenger.traffic.gap  # steps a cycle
        delay = timing.delay + math.ceil(1.2 * lacking / timing.fragments)
        every = max(timing.every, timing.fragments * delay)
        keys = f"every={every},delay={delay}" if every > timing.every else f"delay={delay}"
        if "delay" in algorithm.rule.refuses:
            keys = f"dsgd,{keys}"
        other = (
            "" if algorithm.codec else ", and compress=int4 would shorten it if the uplink is full"
        )
        return f"{keys} in the algorithm would hide that{other}"

    def _waiting(self) -> str:
        share, site = self._waited / self._seconds, self._messenger.peers.rank
        return (
            f"Site {site} waits for {share:.0%} of its time. If its links are the cause, "
            f"{self.cure(share)}. If a slower site is, make every a time, such as 2s."
        )
