"""One row of ``W @ x`` among the sites that are present, in step or by the clock."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from time import monotonic
from typing import NoReturn

import torch
from torch import Tensor

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.round import Message
from eigengossip.gossip.core import Gossip
from eigengossip.runtime.guards.growth import Growth
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.sites.balance import Balance
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.links import LinkMixer, Pulls
from eigengossip.runtime.sites.offers import Offers
from eigengossip.runtime.sites.slices import SlicedAllReduce
from eigengossip.runtime.transport.exchange import Adder, Exchange
from eigengossip.runtime.transport.messenger import Slot
from eigengossip.runtime.transport.peers import Transfer

_PATIENCE = 2  # periods for which a chunk waits for a neighbour, by the clock


class ElasticExchange(Exchange):
    """Exchanges in step with the neighbours, and goes on without those that are not there."""

    peers: ElasticPeers

    def __init__(
        self, peers: ElasticPeers, algorithm: Composed, gossip: Gossip, seed: int, growth: Growth
    ) -> None:
        super().__init__(peers, algorithm, gossip, seed)
        kind = SlicedAllReduce if self.two_steps else LinkMixer
        self.links = kind(self, algorithm.split_codec()[1], algorithm.gamma or 1.0, growth)
        self._algorithm, self.offers = algorithm, Offers(peers)
        self.regroup(gossip)
        self._broadcasts: dict[tuple[int, int], Transfer] = {}  # to the site's other ranks
        peers.moved, peers.settle = self._moved, self.settle

    @property
    def idle(self) -> bool:
        """Whether this round is a local step."""
        return self.turn is None

    def regroup(self, gossip: Gossip) -> None:
        """Go on with some gossip. Nothing may be under way."""
        self._route(replace(self.traffic, gossip=gossip))
        self._copies = self._algorithm.copies_under_way(gossip)
        self._in_full = replace(self._algorithm, codec=None).copies_under_way(gossip) + 1
        self.offers.regroup(self.traffic)

    def next_message(self, *, own: bool, background: bool) -> Slot:
        """Return the slot of the round's next message, whose chunks the protocol then expects."""
        slot = super().next_message(own=own, background=background)
        if self.peers.first and not slot.idle:
            patience = _PATIENCE * (self.traffic.timing.seconds or 0) * background
            self.offers.announce(slot, patience)
        return slot

    @contextmanager
    def with_gateway(self, slot: Slot) -> Iterator[None]:
        """Give a message the first rank's `Offers`, unless that rank sends it for this one."""
        own = nullcontext(self.offers if self.peers.first else None)
        with self.peers.forwarding(slot.name, self.offers) if slot.own else own as slot.gateway:
            yield

    def copies(self, slot: Slot) -> float:
        """Return how many copies of a chunk are under way. On a new link it is not compressed."""
        gateway = (slot.own or not self.peers.several) and slot.gateway  # All ranks must agree.
        anew = gateway and gateway.has_new_link(*slot.key)
        return self._in_full if anew else super().copies(slot)

    def concluded(self, slot: Slot) -> None:
        """Have any further offers for a message declined."""
        if not slot.idle:
            self.peers.tell(lambda it: it.exchanges.conclude(slot.key))

    def start_swap(self, slot: Slot, message: Message) -> NoReturn:
        """Refuse, as what is kept for an edge would not survive its loss."""
        raise ValueError("An algorithm that uses swap needs every node; leave survive out.")

    def restart(self, rounds: int, sent: int) -> None:
        """Take up another position, and forget what was under way."""
        super().restart(rounds, sent)
        self._broadcasts, self._waits = {}, {}

    def settle(self) -> None:
        """Let all that is under way arrive, at the site's other ranks too."""
        super().settle()
        for broadcast in self._broadcasts.values():
            self.peers.ranks.finish(broadcast)
        self._broadcasts = {}

    def leave(self) -> None:
        """Disconnect."""
        self.peers.close()
        self._await_background()

    def _moved(self, rounds: int, replaced: bool) -> None:
        if replaced:
            self.restart(rounds, self.sent)
            self.links.forget()
        self._enter(rounds)

    def _launch(self, slot: Slot, message: Message) -> Adder:
        place = slot.round, slot.message, slot.chunk, slot.transfers
        pulls: Pulls = self.links.start(slot, message) if slot.gateway else list
        slot.transfers += not slot.gateway

        def add(x: Tensor) -> Tensor:
            if self.peers.several and not slot.own:
                return x.add_(self._shared(slot, pulls(), x, place))
            for weight, pull in pulls():
                x.add_(pull, alpha=weight)
            return x

        return add

    def _shared(
        self, slot: Slot, pulls: list[tuple[float, Tensor]], like: Tensor, place: object
    ) -> Tensor:
        """Return the sum of the first rank's corrections on each rank. The first does not wait."""
        ranks, total = self.peers.ranks, torch.zeros_like(like)
        for weight, pull in pulls:
            total.add_(pull, alpha=weight)
        if not self.peers.first:
            with self.waiting(slot):
                ranks.finish(ranks.expect("an exchange", {0: [total := total.cpu()]}, place))
            return total.to(like.device)
        if earlier := self._broadcasts.get(slot.key):
            ranks.finish(earlier)
        outboxes = dict.fromkeys(ranks.others, (total.cpu(),))
        self._broadcasts[slot.key] = ranks.send(ranks.expect("an exchange", {}, place), outboxes)
        return total


class TimedExchange(ElasticExchange):
    """An exchange by the clock, for which training never waits.

    A site starts a turn when its time has come, or when a neighbour has started that turn. A chunk
    is matched with the next that comes back for it, however late, and is not sent again until then.
    """

    def __init__(
        self, peers: ElasticPeers, algorithm: Composed, gossip: Gossip, seed: int, growth: Growth
    ) -> None:
        self._index: int | None = None  # of this round's turn, counting those of all fragments
        super().__init__(peers, algorithm, gossip, seed, growth)
        self._period = (algorithm.timing.seconds or 0) / algorithm.timing.fragments
        self.balance = self.offers.balance = Balance(self._period)
        self._due: float | None = None
        self._begun: dict[int, int] = {}  # the round of each fragment's latest turn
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
        self._index, self._ready = self.peers.ask(self._plan)
        if self._index is not None:
            fragment = self._index % self.traffic.timing.fragments
            self._begun.pop(fragment, None)
            self._begun[fragment] = self.round
            self.turn = self.traffic.turn(self._index)
            self.route = self._routes(self.turn)

    def _plan(self, protocol: Protocol) -> tuple[int | None, list[int]]:
        timing, now, exchanges = self.traffic.timing, monotonic(), protocol.exchanges
        early = {it for it, began in self._begun.items() if self.round < began + timing.delay}
        busy = list(self._begun)[-1:] if self.busy else []
        ready = set(range(timing.fragments)) - {*early, *busy, *exchanges.awaited(self._begun)}
        self._due = self._due or now + self._period
        if busy or not (due := exchanges.take_turns(timed_out=now >= self._due)):
            return None, sorted(ready)
        self._due = now + self._period
        self.balance.turn(now)
        protocol.state.publish(heterogeneity=self.balance.unlike)
        view = protocol.state.directory.view
        self.offers.unlike = max(view.records[site].heterogeneity for site in view.present)
        # A site that skips turns might otherwise never come to some fragment.
        latest = due[::-1][: timing.fragments]
        return min(latest, key=lambda k: self._begun.get(k % timing.fragments, -1)), sorted(ready)

    def _enter(self, t: int) -> None:
        self.round, self.turn, self._index, self._count = t, None, None, 0
