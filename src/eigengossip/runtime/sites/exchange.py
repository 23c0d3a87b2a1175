"""One row of ``W @ x`` among the sites that are present, link by link.

Each link adds ``w (theirs - own)`` at both ends, where w is the smaller of the weights that the
two offer. So W is doubly stochastic even while they differ on who is there.
"""

from collections.abc import Sequence
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.codecs import decoded
from eigengossip.algorithms.round import Message
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.tensors import all_finite
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import Pair, bridged, pair, restricted
from eigengossip.runtime.guards.growth import Growth
from eigengossip.runtime.protocol import state
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.messages import Key, Offer
from eigengossip.runtime.sites.balance import Balance
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.inboxes import payload_of, tensors_of
from eigengossip.runtime.transport.exchange import Adder, Exchange, cut_like, unpacked
from eigengossip.runtime.transport.peers import Parcels, Transfer


class _Sent(NamedTuple):
    """A message, the types and shapes in which it travels, and its offer's last fields."""

    message: Message
    forms: list[tuple[torch.dtype, torch.Size]]
    about: tuple[Any, ...]


class ElasticExchange(Exchange):
    """Exchanges in step with the neighbours, and goes on without those that are not there.

    A coarse codec is applied here, against a model that the two ends of a link share. That begins
    with one message in full, so it does not matter who has come or gone.

    Attributes
    ----------
    rate, rates
        The learning rate, and for each neighbour the two rates of their latest exchange.
    """

    peers: ElasticPeers

    def __init__(
        self, peers: ElasticPeers, algorithm: Composed, gossip: Gossip, seed: int, growth: Growth
    ) -> None:
        super().__init__(peers, Traffic(gossip, algorithm.timing), seed)
        self._growth = growth
        self._codec = algorithm.split_codec()[1]
        self._gamma = algorithm.gamma or 1.0
        self._repaired = lru_cache(2 * (gossip.schedule.period or 1))(self._weights_on)
        self._handouts: dict[Key, Transfer] = {}  # to the site's other ranks
        self._serial = 0
        self.rate, self.rates = 0.0, dict[int, tuple[float, float]]()
        peers.moved = self._moved

    @property
    def idle(self) -> bool:
        """Whether this round is a local step."""
        return self.turn is None

    def mix(self, rows: Sequence[Tensor]) -> None:
        """Overwrite each row with this site's row of ``W @ rows``."""
        if not self.idle:
            self._mix_joined(rows)

    def start_swap(self, message: Message) -> NoReturn:
        """Refuse, as what is kept for an edge would not survive its loss."""
        raise ValueError("An algorithm that uses swap needs every node; leave survive out.")

    def restart(self, rounds: int, sent: int) -> None:
        """Take up another position, and forget what was under way."""
        super().restart(rounds, sent)
        self._handouts, self._waits = {}, {}

    def settle(self) -> None:
        """Let all that is under way arrive, at the site's other ranks too."""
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
        key = self.starting or 0, self._count
        self._count, self._serial = self._count + 1, self._serial + 1
        serial, own = self._serial, decoded(message) if self.peers.several else None
        outboxes = self._offer(message, key) if self.peers.first else {}

        def pulls() -> list[tuple[float, Tensor]]:
            found = self._collect(key) if self.peers.first else []
            return found if own is None else [(1.0, self._shared(found, own, key, serial))]

        wait = self.awaited(pulls)

        def add(x: Sequence[Tensor]) -> Sequence[Tensor]:
            for weight, pull in wait():
                for piece, part in zip(x, cut_like(pull, x), strict=True):
                    piece.add_(part, alpha=weight)
            return x

        return add, outboxes

    def _offer(self, message: Message, key: Key) -> dict[int, list[Tensor]]:
        """Send a message to the neighbours of this round, unless it is spoiled."""
        network, outboxes, whole = self.peers.network, {}, self._packed(message)
        sound = self._growth.allows(
            [it for it in whole if it.is_floating_point() or it.is_complex()], key
        )
        finite = sound or all_finite(whole)
        with network.using() as protocol:
            if not sound:
                protocol.membership.spoil(finite=finite)
            begun = protocol.exchanges.begin(key, self.round, self._weights(protocol))
        for exchange in begun:
            own, parts = message, whole
            if self._codec and (shared := exchange.pairing.shared.get(key)) is not None:
                parts = self._packed(own := self._codec(decoded(message) - shared))
            exchange.sent = _Sent(own, [(it.dtype, it.shape) for it in parts], self._about)
            with network.using() as protocol:
                protocol.exchanges.send(exchange, payload_of(parts), *self._about)
            outboxes[exchange.link.site] = parts
        return outboxes

    @property
    def _about(self) -> tuple[Any, ...]:
        return (self.rate,)

    def _share(self, exchange: state.Exchange, answer: Offer) -> float:
        """Hear what an offer says of its sender, and return how much of its pull to take."""
        self.rates[exchange.link.site] = exchange.sent.about[0], answer.learning_rate
        return 1.0

    def _weights(self, protocol: Protocol) -> dict[int, float]:
        """Return the weight that this site offers each neighbour of the round."""
        directory, planned = protocol.state.directory, self.route.senders
        view, layout = directory.view, directory.layout
        if not view.bridges:
            return planned
        added = tuple((a, b) for a, b in view.bridges if layout.parts[a] == layout.parts[b])
        direct = layout.links & {pair(self.peers.rank, site) for site in protocol.state.paired}
        return dict.fromkeys(planned, 0.0) | self._repaired(self.turn, view.links | direct, added)

    def _weights_on(
        self, turn: int, kept: frozenset[Pair], added: tuple[Pair, ...]
    ) -> dict[int, float]:
        mixing = bridged(restricted(self.traffic.hop(turn), kept), added)
        receivers, senders, weights = mixing.entries()
        own = (receivers == self.peers.rank) & (senders != receivers)
        return dict(zip(senders[own].tolist(), weights[own].tolist(), strict=True))

    def _collect(self, key: Key) -> list[tuple[float, Tensor]]:
        """Wait for an exchange, and return the weight and difference of each link that counts."""
        network = self.peers.network
        counted: Any = network.run(network.protocol.exchanges.collect(key, f"round {self.round}"))
        return [pull for exchange in counted if (pull := self._pull(exchange))]

    def _pull(self, exchange: state.Exchange) -> tuple[float, Tensor] | None:
        sent, answer, shared = exchange.sent, exchange.answer, exchange.pairing.shared
        assert answer
        if list(map(len, exchange.payload)) != [
            it.numel() * kind.itemsize for kind, it in sent.forms
        ]:
            raise self.peers.other_sizes(f"round {self.round}", exchange.link.site)
        own, parts = decoded(sent.message), tensors_of(exchange.payload, sent.forms)
        if not all_finite(parts):
            with self.peers.network.using() as protocol:
                protocol.state.close(exchange.link, "sent a model that is not finite")
            return None
        theirs = unpacked(sent.message, [part.to(own.device) for part in parts])
        if self._codec:
            shared[exchange.key] = shared.get(exchange.key, 0) + (own + theirs) / 2
        weight = min(exchange.weight, answer.weight) * self._share(exchange, answer)
        return self._gamma * weight, theirs.sub_(own)

    def _shared(
        self, pulls: list[tuple[float, Tensor]], like: Tensor, key: Key, serial: int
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


class TimedExchange(ElasticExchange):
    """An exchange by the clock, which never waits.

    A site starts a turn when its time has come, or when a neighbour has started it. A message meets
    the next that comes back for the same fragment, however late, and until then that link rests.
    """

    def __init__(
        self, peers: ElasticPeers, algorithm: Composed, gossip: Gossip, seed: int, growth: Growth
    ) -> None:
        self._index: int | None = None  # of this round's turn, counting those of all fragments
        super().__init__(peers, algorithm, gossip, seed, growth)
        self._period = (algorithm.timing.seconds or 0) / algorithm.timing.fragments
        self.balance, self._unlike = Balance(self._period), 0.0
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
            self._begun[self._index % self.traffic.timing.fragments] = self.round
            self.turn = self.traffic.turn(self._index)
            self.route = self._routes(self.turn)

    def _plan(self, protocol: Protocol) -> tuple[int | None, list[int]]:
        timing, now, exchanges = self.traffic.timing, monotonic(), protocol.exchanges
        early = {it for it, began in self._begun.items() if self.round < began + timing.delay}
        ready = sorted(set(range(timing.fragments)) - early - exchanges.awaited(self._begun))
        self._due = self._due or now + self._period
        if not (due := exchanges.take_turns(timed_out=now >= self._due)):
            return None, ready
        self._due = now + self._period
        self.balance.turn(now)
        protocol.state.publish(unlike=self.balance.unlike)
        view = protocol.state.directory.view
        self._unlike = max(view.records[site].unlike for site in view.present)
        # A site that skips turns might otherwise never come to some fragment.
        latest = due[::-1][: timing.fragments]
        return min(latest, key=lambda k: self._begun.get(k % timing.fragments, -1)), ready

    @property
    def _about(self) -> tuple[Any, ...]:
        return self.rate, self.balance.speed, self.balance.gradient

    def _share(self, exchange: state.Exchange, answer: Offer) -> float:
        self.balance.compare(exchange.link.site, exchange.sent.about[2], answer.gradient)
        return self.balance.share(answer.speed, self._unlike)

    def _enter(self, t: int) -> None:
        self.round, self.turn, self._index, self._count = t, None, None, 0
