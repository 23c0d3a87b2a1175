"""What the first rank of an elastic site offers its neighbours, for itself or for another rank."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from eigengossip.algorithms.traffic import Traffic
from eigengossip.gossip.repair import Pair, bridged, pair, restricted
from eigengossip.runtime.network.payloads import Payload
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.messages import Offer
from eigengossip.runtime.protocol.state import Exchange
from eigengossip.runtime.sites.balance import Balance
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.transport.messenger import Slot


class Offers:
    """Weighs the links. Its calls take and give plain values alone, so they can be forwarded.

    A *pairing* is the number of a link between two models. It changes with either.

    Attributes
    ----------
    rate, rates
        The learning rate, and for each neighbour the two rates of their latest exchange.
    balance, unlike
        By the clock: this site's speed and gradients, and how far the job balances.
    """

    def __init__(self, peers: ElasticPeers) -> None:
        self._peers = peers
        self._messages: dict[tuple[int, int], tuple[Slot, tuple[Any, ...]]] = {}
        self._pairings = defaultdict[tuple[int, int], list[set[int]]](list)  # of the last two
        self._begun: dict[tuple[int, ...], list[Exchange]] = {}
        self.rate, self.rates = 0.0, dict[int, tuple[float, float]]()
        self.balance: Balance | None = None
        self.unlike = 0.0

    def regroup(self, traffic: Traffic) -> None:
        """Weigh the links as some traffic does."""
        self._traffic = traffic
        self._repaired = lru_cache(2 * (traffic.gossip.schedule.period or 1))(self._weights_on)

    def announce(self, slot: Slot, patience: float) -> None:
        """Note a message whose chunks are to follow. By the clock, each may wait for some time."""
        about = (self.balance.speed, self.balance.gradient) if self.balance else (0.0, ())
        self._messages[message := _message(slot)] = slot, (self.rate, *about)
        with self._peers.network.using() as protocol:
            protocol.exchanges.announce(message, slot.round, patience)
            pairings = {link.pairing.number for link in protocol.state.paired.values()}
        self._pairings[message] = [*self._pairings[message][-1:], pairings]

    def has_new_link(self, fragment: int, message: int) -> bool:
        """Return whether a message goes along a link that its last did not."""
        *earlier, latest = self._pairings[fragment, message]
        return not (earlier and latest <= earlier[0])

    def conclude(self, slot: Slot) -> None:
        """Note that no more will follow."""
        with self._peers.network.using() as protocol:
            protocol.exchanges.conclude(_message(slot))

    def spoil(self, finite: bool) -> None:
        """Have the model replaced."""
        with self._peers.network.using() as protocol:
            protocol.membership.spoil(finite=finite)

    def begin(self, key: Any, only: Sequence[int] | None) -> tuple[dict[int, int], list[int]]:
        """Return the pairing with each neighbour that takes part, and the sites present."""
        slot = self._messages[key[0], key[1]][0]
        with self._peers.network.using() as protocol:
            weights = self._weights(protocol, slot) if only is None else dict.fromkeys(only, 0.0)
            begun = protocol.exchanges.begin(tuple(key), slot.round, weights)
            present = sorted(protocol.state.directory.view.present)
        self._begun[tuple(key)] = begun
        return {it.link.site: it.pairing.number for it in begun}, present

    def send(self, key: Any, payloads: Mapping[int, Payload], owners: int) -> None:
        """Send each of those its offer. The first chunk carries the sample of the gradients."""
        rate, speed, gradient = self._messages[key[0], key[1]][1]
        with self._peers.network.using() as protocol:
            for it in self._begun.pop(tuple(key)):
                it.sent = rate, speed, () if key[2] else gradient, owners
                protocol.exchanges.send(it, payloads[it.link.site], *it.sent)

    def collect(self, key: Any) -> tuple[list[Any], list[int], list[int]]:
        """Return the exchanges that count, the pairings that may yet answer, and all that last.

        Each of the first is a site, its pairing, the round, the weight and the payload.
        """
        network, t = self._peers.network, self._messages[key[0], key[1]][0].round
        ended: Any = network.run(network.protocol.exchanges.collect(tuple(key), f"round {t}"))
        counted = [
            [it.link.site, it.pairing.number, it.round, self._weight(it, it.answer), it.payload]
            for it in ended
            if it.answer.owners == it.sent[-1]
        ]
        with network.using() as protocol:
            lasting = [link.pairing.number for link in protocol.state.neighbours.values()]
            return counted, protocol.exchanges.uncollected(tuple(key)), lasting

    def refuse(self, site: int) -> None:
        """Close the link to a site that has sent what is not finite."""
        with self._peers.network.using() as protocol:
            if link := protocol.state.neighbours.get(site):
                protocol.state.close(link, "sent a model that is not finite")

    def _weight(self, exchange: Exchange, answer: Offer) -> float:
        """Hear what an offer says of its sender, and return how much of its pull to take."""
        site, (rate, _, gradient, _) = exchange.link.site, exchange.sent
        weight = min(exchange.weight, answer.weight)
        if not self.balance:
            self.rates = self.rates | {site: (rate, answer.learning_rate)}
            return weight
        self.balance.compare(site, gradient, answer.gradient)
        return weight * self.balance.share(answer.speed, self.unlike)

    def _weights(self, protocol: Protocol, slot: Slot) -> dict[int, float]:
        """Return the weight that this site offers each neighbour of a round."""
        directory, planned = protocol.state.directory, slot.route.senders
        view, layout = directory.view, directory.layout
        if not view.bridges or layout.n != self._traffic.gossip.n:  # The job has just grown.
            return planned
        added = view.weighted_bridges
        direct = layout.links & {pair(self._peers.rank, site) for site in protocol.state.paired}
        return dict.fromkeys(planned, 0.0) | self._repaired(slot.turn, view.links | direct, added)

    def _weights_on(
        self, turn: int, kept: frozenset[Pair], added: tuple[Pair, ...]
    ) -> dict[int, float]:
        mixing = bridged(restricted(self._traffic.hop(turn), kept), added)
        receivers, senders, weights = mixing.entries()
        own = (receivers == self._peers.rank) & (senders != receivers)
        return dict(zip(senders[own].tolist(), weights[own].tolist(), strict=True))


def name_of(owners: Sequence[int]) -> int:
    """Return what stands for the sites among which an all-reduce is sliced."""
    return zlib.crc32(repr(list(owners)).encode())


def _message(slot: Slot) -> tuple[int, int]:
    return slot.fragment or 0, slot.message
