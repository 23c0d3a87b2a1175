"""Neighbours that have resumed from another checkpoint, or that train at another learning rate."""

import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence

import torch

from eigengossip.runtime.sites.exchange import ElasticExchange
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.transport.peers import Transfer

_RATES_ROUNDS, _TOLERANCE = 32, 0.05


class Neighbours:
    """Sends a few numbers to the neighbours, and reads theirs once that costs no further wait.

    It is built before the first step, and again after each load.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, peers = exchange, exchange.peers
        self._starts: Callable[[], Transfer] | None = None
        self._rates: Callable[[], Transfer] | None = None
        self._rate, self._rates_due, self._warned = 0.0, 0, False
        if isinstance(peers, SitePeers) and not peers.elastic:
            self._start = exchange.round, zlib.crc32(peers.lineage.encode())
            others = peers.neighbours
            self._starts = self._send("the first step", self._start, others, others)

    def check(self, rate: float) -> None:
        """Compare what is due before a round at some learning rate. NaN is near any other."""
        exchange, timing = self._exchange, self._exchange.traffic.timing
        if self._starts and exchange.round >= timing.next_start(self._start[0]) + timing.delay:
            for site, (theirs,) in self._starts().inboxes.items():
                self._require_same_start(site, *map(int, theirs))
            self._starts = None
        if isinstance(exchange, ElasticExchange):  # Its messages carry the rates.
            exchange.offers.rate = rate
            for node, rates in exchange.offers.rates.items():
                self._warn_if_unequal(node, *rates)
        elif exchange.round >= self._rates_due and exchange.turn is not None:
            for node, (theirs,) in self._rates().inboxes.items() if self._rates else ():
                self._warn_if_unequal(node, self._rate, float(theirs))
            purpose, route = f"round {exchange.round}", exchange.route
            self._rates = self._send(purpose, [rate], route.senders, route.receivers)
            self._rate = rate
            self._rates_due = exchange.round + max(_RATES_ROUNDS, timing.delay + 1)

    def _send(
        self, purpose: str, own: Sequence[float], senders: Iterable[int], receivers: Iterable[int]
    ) -> Callable[[], Transfer]:
        peers = self._exchange.peers
        sent = torch.tensor(own, dtype=torch.float64, device=peers.device)
        inboxes = {node: [torch.empty_like(sent)] for node in senders}
        transfer = peers.expect(purpose, inboxes, "a comparison")
        return self._exchange.tracked(transfer, {node: [sent] for node in receivers})

    def _require_same_start(self, site: int, rounds: int, lineage: int) -> None:
        own = self._exchange.peers.rank
        if rounds != self._start[0]:
            raise ValueError(
                f"The sites disagree: the round is {self._start[0]} on site {own}, but {rounds} on "
                f"site {site}; resume all from the same step."
            )
        if lineage != self._start[1]:
            raise ValueError(
                f"The sites disagree: site {site} has resumed another job than site {own}; check "
                "the folders of their checkpoints."
            )

    def _warn_if_unequal(self, node: int, own: float, theirs: float) -> None:
        if abs(own - theirs) > _TOLERANCE * max(own, theirs) and not self._warned:
            self._warned, kind = True, self._exchange.peers.kind
            warnings.warn(
                f"The learning rate is {own:.3g} here and {theirs:.3g} on {kind} {node}. A node's "
                "data count in proportion to its rate, so the job may settle elsewhere; give all "
                "the same schedule, and a plateau scheduler the same metric.",
                stacklevel=2,
            )
