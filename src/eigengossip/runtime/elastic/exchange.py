"""One row of ``W @ x`` among the nodes that are present, link by link.

Each link adds ``w (theirs - own)`` at both ends, where w is the smaller of the weights that the
two offer. So W is doubly stochastic even while they differ on who is there.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NoReturn

import torch
from torch import Tensor

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.codecs import decoded
from eigengossip.algorithms.round import Message
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.tensors import all_finite
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import Pair, bridged, pair, restricted
from eigengossip.runtime.elastic.neighbour import Neighbour, Offer, Slot
from eigengossip.runtime.elastic.peers import ElasticPeers
from eigengossip.runtime.transport.exchange import Adder, Exchange, cut_like, unpacked
from eigengossip.runtime.transport.peers import Parcels, Transfer


class ElasticExchange(Exchange):
    """Exchanges in step with the neighbours, and goes on without those that are not there.

    A coarse codec is applied here, against a model that the two ends of a channel share. That
    begins with one message in full, so it does not matter who has come or gone.

    Attributes
    ----------
    rate, rates
        The learning rate, and for each neighbour the two rates of their latest exchange.
    """

    peers: ElasticPeers

    def __init__(self, peers: ElasticPeers, algorithm: Composed, gossip: Gossip, seed: int) -> None:
        super().__init__(peers, Traffic(gossip, algorithm.timing), seed)
        self._codec = algorithm.split_codec()[1]
        self._gamma = algorithm.gamma or 1.0
        self._repaired = lru_cache(2 * (gossip.schedule.period or 1))(self._weights_on)
        self._offers: dict[Slot, list[Offer]] = {}  # by fragment and message
        self._handouts: dict[Slot, Transfer] = {}  # to the node's other ranks
        self._serial = 0
        self.rate, self.rates = 0.0, dict[int, tuple[float, float]]()
        peers.moved = self._moved

    @property
    def idle(self) -> bool:
        """Whether this round is a local step."""
        return self.turn is None

    def mix(self, rows: Sequence[Tensor]) -> None:
        """Overwrite each row with this node's row of ``W @ rows``."""
        if not self.idle:
            self._mix_joined(rows)

    def start_swap(self, message: Message) -> NoReturn:
        """Refuse, as what is kept for an edge would not survive its loss."""
        raise ValueError("An algorithm that uses swap needs every node; leave survive out.")

    def restart(self, rounds: int, sent: int) -> None:
        """Take up another position, and forget what was under way."""
        super().restart(rounds, sent)
        self._offers, self._handouts, self._waits = {}, {}, {}

    def settle(self) -> None:
        """Let all that is under way arrive, at the node's other ranks too."""
        super().settle()
        for handout in self._handouts.values() if self.peers.local else ():
            self.peers.local.finish(handout)  # type: ignore[union-attr]
        self._handouts = {}

    def leave(self) -> None:
        """Disconnect."""
        self.peers.close()

    def _moved(self, rounds: int, replaced: bool) -> None:
        if replaced:
            self.restart(rounds, self.sent)
        self._enter(rounds)

    def _launch(self, message: Message) -> tuple[Adder, Parcels]:
        key, outboxes = (self.starting or 0, self._count), {}
        self._count, self._serial = self._count + 1, self._serial + 1
        serial, own = self._serial, decoded(message) if self.peers.several else None
        if self.peers.first:
            outboxes = self._offer(message, key)
        offers, absent = self._offers.get(key, []), self.route.senders.keys() - outboxes.keys()

        def pulls() -> list[tuple[float, Tensor]]:
            found = self._answered(offers, absent, key) if self.peers.first else []
            return found if own is None else [(1.0, self._shared(found, own, key, serial))]

        wait = self.awaited(pulls)

        def add(x: Sequence[Tensor]) -> Sequence[Tensor]:
            for weight, pull in wait():
                for piece, part in zip(x, cut_like(pull, x), strict=True):
                    piece.add_(part, alpha=weight)
            return x

        return add, outboxes

    def _offer(self, message: Message, key: Slot) -> dict[int, list[Tensor]]:
        """Send a message to the neighbours of this round, unless it is not finite."""
        membership, overlay = self.peers.membership, self.peers.membership.overlay
        parts, outboxes, slot = self._packed(message), {}, self._slot(key)
        finite = all_finite(parts)
        with overlay.changed:
            if not finite:
                membership.spoil()
            weights = self._partners(slot) if overlay.pulse.finite else {}
            offers = [
                Offer(it, slot, weight, self.rate, message, it.shared)
                for it, weight in weights.items()
            ]
            for offer in offers:
                offer.neighbour.offers[slot] = offer
            self._started(slot)
            overlay.match()
            notes = [
                {"kind": "offer", "slot": slot, "lives": overlay.lives(it.neighbour)}
                | {"weight": it.weight, "work": overlay.pulse.work, "rate": self.rate}
                for it in offers
            ]
        for offer, note in zip(offers, notes, strict=True):
            if self._codec and (shared := offer.shared.get(key)) is not None:
                offer.message = self._codec(decoded(message) - shared)
            sent = parts if offer.message is message else self._packed(offer.message)
            offer.neighbour.channel.post(note | {"checked": len(sent)}, sent)
            outboxes[offer.neighbour.node] = sent
        self._offers[key] = [*self._offers.get(key, []), *offers]
        return outboxes

    def _slot(self, key: Slot) -> Slot:
        return self.round, key[1]

    def _started(self, slot: Slot) -> None:
        overlay = self.peers.membership.overlay
        overlay.passed, overlay.pulse = slot, overlay.pulse._replace(turns=overlay.pulse.turns + 1)

    def _partners(self, slot: Slot) -> dict[Neighbour, float]:
        """Return the neighbours to send to, with the weights that this node offers them."""
        overlay, own, weights = self.peers.membership.overlay, self.peers.rank, self.route.senders
        view, accepted, parts = overlay.roster.view, overlay.accepted, overlay.roster.layout.parts
        if view.bridges:
            added = tuple((a, b) for a, b in view.bridges if parts[a] == parts[b])
            direct = overlay.roster.layout.links & {pair(own, node) for node in accepted}
            weights = self._repaired(self.turn, view.links | direct, added)
        return {accepted[node]: weight for node, weight in weights.items() if node in accepted}

    def _weights_on(
        self, turn: int, kept: frozenset[Pair], added: tuple[Pair, ...]
    ) -> dict[int, float]:
        mixing = bridged(restricted(self.traffic.hop(turn), kept), added)
        receivers, senders, weights = mixing.entries()
        own = (receivers == self.peers.rank) & (senders != receivers)
        return dict(zip(senders[own].tolist(), weights[own].tolist(), strict=True))

    def _awaited(self, offers: list[Offer]) -> list[Neighbour]:
        """Return the neighbours that an exchange still waits for."""
        return [it.neighbour for it in offers if it.open or not it.neighbour.channel.delivered]

    def _answered(
        self, offers: list[Offer], absent: set[int], key: Slot
    ) -> list[tuple[float, Tensor]]:
        """Wait for an exchange, and return the weight and difference of each link that counts."""
        membership, overlay = self.peers.membership, self.peers.membership.overlay
        with overlay.changed:
            while awaited := self._awaited(offers):
                overlay.wait(awaited)
            ended = [it for it in offers if not it.open]
            self._offers[key] = [it for it in self._offers.get(key, []) if it not in ended]
            for offer in ended:
                if offer.neighbour.offers.get(offer.slot) is offer:
                    del offer.neighbour.offers[offer.slot]
                if offer.answer:
                    work = max(overlay.pulse.work, offer.answer[0]["work"])
                    membership.move(overlay.pulse.rounds, work)
                elif offer.neighbour.channel.ending:
                    absent.add(offer.neighbour.node)
            for node in absent - overlay.accepted.keys():
                membership.miss(node, f"round {self.round}")
        return [self._pull(offer, key) for offer in ended if offer.answer]

    def _pull(self, offer: Offer, key: Slot) -> tuple[float, Tensor]:
        assert offer.answer
        (note, parts), own = offer.answer, decoded(offer.message)
        theirs = unpacked(offer.message, [part.to(own.device) for part in parts])
        if self._codec:
            offer.shared[key] = offer.shared.get(key, 0) + (own + theirs) / 2
        if not self.traffic.timing.seconds:
            self.rates[offer.neighbour.node] = offer.rate, note["rate"]
        return self._gamma * min(offer.weight, note["weight"]), theirs.sub_(own)

    def _shared(
        self, pulls: list[tuple[float, Tensor]], like: Tensor, key: Slot, serial: int
    ) -> Tensor:
        """Return the sum of the first rank's pulls on each rank. That one waits for no other."""
        ranks, total = self.peers.local, torch.zeros_like(like, device="cpu")
        assert ranks
        for weight, pull in pulls:
            total.add_(pull.cpu(), alpha=weight)
        if not self.peers.first:
            ranks.finish(ranks.expect("an exchange", {0: [total]}, serial))
            return total.to(like.device)
        if key in self._handouts:
            ranks.finish(self._handouts[key])
        handout = ranks.expect("an exchange", {}, serial)
        self._handouts[key] = ranks.send(handout, dict.fromkeys(ranks.others, (total,)))
        return total.to(like.device)
