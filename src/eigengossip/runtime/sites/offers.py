"""What the first rank of an elastic site offers its neighbours, for itself or for another rank."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from eigengossip.algorithms.traffic import Traffic
from eigengossip.gossip.repair import Pair, bridged, pair, restricted
from eigengossip.runtime.network.payloads import Payload
from eigengossip.runtime.protocol.state import State
from eigengossip.runtime.sites.balance import Balance
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.transport.messenger import Slot


class Offers:
    """Weighs the links, and sends the offers. Its methods deal in plain data, to be `forwarded`.

    A *pairing* is the number of a link between two models. It changes when either is replaced.

    Attributes
    ----------
    rate, rates
        This site's learning rate, and for each neighbour the two rates of their latest exchange.
    balance, unlike
        By the clock: this site's speed and gradients, and how far the job's data differ.
    """

    def __init__(self, peers: ElasticPeers) -> None:
        self._peers = peers
        self._messages: dict[tuple[int, int], tuple[Slot, dict[str, Any]]] = {}
        self._pairings = defaultdict[tuple[int, int], list[set[int]]](list)  # of the last two
        self.rate, self.rates = 0.0, dict[int, tuple[float, float]]()
        self.balance: Balance | None = None
        self.unlike = 0.0

    def regroup(self, traffic: Traffic) -> None:
        """Weigh the links as some traffic does."""
        self._traffic = traffic
        self._repaired = lru_cache(2 * (traffic.gossip.schedule.period or 1))(self._weights_on)

    def announce(self, slot: Slot, patience: float) -> None:
        """Note a message whose chunks are to follow. By the clock, each may wait for some time."""
        fields: dict[str, Any] = {"learning_rate": self.rate}
        if self.balance:
            fields |= {"speed": self.balance.speed, "gradient": self.balance.gradient}
        self._messages[slot.key] = slot, fields
        with self._peers.network.using() as protocol:
            protocol.exchanges.announce(slot.key, slot.round, patience)
            pairings = {link.pairing.number for link in protocol.state.paired.values()}
        self._pairings[slot.key] = [*self._pairings[slot.key][-1:], pairings]

    def has_new_link(self, fragment: int, message: int) -> bool:
        """Return whether a message goes along a link that it did not take the last time."""
        *earlier, latest = self._pairings[fragment, message]
        return not (earlier and latest <= earlier[0])

    def invalidate(self, finite: bool) -> None:
        """Have the model replaced."""
        self._peers.tell(lambda it: it.membership.invalidate(finite=finite))

    def begin(self, key: Any, only: Sequence[int] | None) -> tuple[dict[int, int], list[int]]:
        """Return the pairing with each neighbour that takes part, and the sites present."""
        slot, _ = self._messages[key[0], key[1]]
        with self._peers.network.using() as protocol:
            state = protocol.state
            weights = self._weights(state, slot) if only is None else dict.fromkeys(only, 0.0)
            begun = protocol.exchanges.begin(tuple(key), slot.round, weights)
            present = sorted(state.directory.view.present)
        return {it.link.site: it.pairing.number for it in begun}, present

    def send(self, key: Any, payloads: Mapping[int, Payload], owners: int) -> None:
        """Send each of those its offer. Only the first chunk has the sample of the gradients."""
        _, fields = self._messages[key[0], key[1]]
        fields = fields | {"gradient": ()} if key[2] else fields
        with self._peers.network.using() as protocol:
            protocol.exchanges.send(tuple(key), payloads, owners=owners, **fields)

    def collect(self, key: Any) -> tuple[list[Any], list[int], list[int]]:
        """Return the exchanges that count, the pairings that may yet answer, and all pairings.

        Each exchange is a site, its pairing, the round, the weight and the payload.
        """
        network, t = self._peers.network, self._messages[key[0], key[1]][0].round
        ended: Any = network.run(network.protocol.exchanges.collect(tuple(key), f"round {t}"))
        counted = [
            [it.link.site, it.pairing.number, it.round, self._weight(it), it.payload]
            for it in ended
            if it.answer.owners == it.offer.owners
        ]
        with network.using() as protocol:
            pairings = [link.pairing.number for link in protocol.state.neighbours.values()]
            return counted, protocol.exchanges.uncollected(tuple(key)), pairings

    def refuse(self, site: int) -> None:
        """Close the link to a site that has sent what is not finite."""
        with self._peers.network.using() as protocol:
            if link := protocol.state.neighbours.get(site):
                protocol.state.close(link, "sent a model that is not finite")

    def _weight(self, exchange: Any) -> float:
        """Note what the answer says of its sender, and return the weight of the exchange."""
        site, own, theirs = exchange.link.site, exchange.offer, exchange.answer
        weight = min(own.weight, theirs.weight)
        if not self.balance:
            self.rates = self.rates | {site: (own.learning_rate, theirs.learning_rate)}
            return weight
        self.balance.compare(site, own.gradient, theirs.gradient)
        return weight * self.balance.share(theirs.speed, self.unlike)

    def _weights(self, state: State, slot: Slot) -> dict[int, float]:
        """Return the weight that this site offers each neighbour of a round."""
        view, planned = state.directory.view, slot.route.senders
        if not view.bridges or state.n != self._traffic.gossip.n:  # The job has just grown.
            return planned
        direct = view.overlay.links & {pair(state.site, site) for site in state.paired}
        repaired = self._repaired(slot.turn, view.links | direct, view.weighted_bridges)
        return dict.fromkeys(planned, 0.0) | repaired

    def _weights_on(
        self, turn: int, kept: frozenset[Pair], added: tuple[Pair, ...]
    ) -> dict[int, float]:
        mixing = bridged(restricted(self._traffic.hop(turn), kept), added)
        receivers, senders, weights = mixing.entries()
        own = (receivers == self._peers.rank) & (senders != receivers)
        return dict(zip(senders[own].tolist(), weights[own].tolist(), strict=True))
