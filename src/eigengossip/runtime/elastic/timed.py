"""Exchanges by the clock, between which each node takes as many steps as it can."""

from time import monotonic

from eigengossip.algorithms.composed import Composed
from eigengossip.gossip.core import Gossip
from eigengossip.runtime.elastic.exchange import ElasticExchange
from eigengossip.runtime.elastic.neighbour import Neighbour, Offer, Slot
from eigengossip.runtime.elastic.peers import ElasticPeers


class TimedExchange(ElasticExchange):
    """An exchange that never waits.

    A node starts a turn when its time has come, or when a neighbour has started it. A message meets
    the next that comes back for the same fragment, however late, and until then that link rests.
    """

    def __init__(self, peers: ElasticPeers, algorithm: Composed, gossip: Gossip, seed: int) -> None:
        self._index: int | None = None  # of this round's turn, counting those of all fragments
        super().__init__(peers, algorithm, gossip, seed)
        peers.by_clock = True
        self._period = (algorithm.timing.seconds or 0) / algorithm.timing.fragments
        self._due: float | None = None
        self._begun: dict[int, tuple[int, list[Offer]]] = {}  # each fragment's round and offers
        self._ready: list[int] = []

    @property
    def starting(self) -> int | None:
        """The fragment whose exchange starts in this round, if there is one."""
        return None if self._index is None else self.traffic.timing.starting(self._index)

    def arrived(self, fragment: int) -> bool:
        """Return whether a fragment's exchange has ended, or must make way for its next."""
        return fragment in self._ready or fragment == self.starting

    def begin(self) -> None:
        """Decide what this round does."""
        self._index, self._ready = self.peers.decided(self._plan)
        if self._index is not None:
            self.turn = self.traffic.turn(self._index)
            self.route = self._routes(self.turn)

    def _plan(self) -> tuple[int | None, list[int]]:
        overlay, timing, now = self.peers.membership.overlay, self.traffic.timing, monotonic()
        busy = {
            fragment
            for fragment, (began, offers) in self._begun.items()
            if self.round < began + timing.delay or any(it.open for it in offers)
        }
        ready = [fragment for fragment in range(timing.fragments) if fragment not in busy]
        self._due, own = self._due or now + self._period, overlay.pulse.turns
        turns = max(
            [own + (now >= self._due), *(it.pulse.turns for it in overlay.accepted.values())]
        )
        if turns == own:
            return None, ready
        self._due, overlay.pulse = now + self._period, overlay.pulse._replace(turns=turns)
        overlay.beat()
        # A node that skips turns might otherwise never come to some fragment.
        due = range(turns - 1, max(own, turns - timing.fragments) - 1, -1)
        return min(due, key=lambda k: self._begun.get(k % timing.fragments, (-1,))[0]), ready

    def _enter(self, t: int) -> None:
        self.round, self.turn, self._index, self._count = t, None, None, 0

    def _slot(self, key: Slot) -> Slot:
        return key

    def _started(self, slot: Slot) -> None:
        neighbours = self.peers.membership.overlay.accepted.values()
        known = self._offers.get(slot, [])
        offers = [it.offers[slot] for it in neighbours if slot in it.offers]
        self._begun[slot[0]] = self.round, [it for it in offers if it not in known]

    def _partners(self, slot: Slot) -> dict[Neighbour, float]:
        """Also answer those who wait, as far as this node's own weight allows."""
        planned = super()._partners(slot)
        weights = {it: weight for it, weight in planned.items() if slot not in it.offers}
        for it in self.peers.membership.overlay.accepted.values():
            if slot in it.waiting and slot not in it.offers and it not in weights:
                weights[it] = min(it.waiting[slot][0]["weight"], max(0, 1 - sum(weights.values())))
        return weights

    def _awaited(self, offers: list[Offer]) -> list[Neighbour]:
        return []
