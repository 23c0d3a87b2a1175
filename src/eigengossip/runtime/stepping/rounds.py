"""A node's rounds: what is checked before the first, and all that goes with each."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import key_of, settled
from eigengossip.algorithms.parts.codecs import Bfloat16
from eigengossip.algorithms.rules.choco import Choco
from eigengossip.algorithms.rules.dsgd import AllReduce
from eigengossip.core.arrays import keep_free_memory
from eigengossip.gossip.core import Gossip
from eigengossip.runtime import averaging
from eigengossip.runtime.guards.batches import Batches
from eigengossip.runtime.guards.bypass import Bypass
from eigengossip.runtime.guards.effect import Effect
from eigengossip.runtime.guards.neighbours import Neighbours
from eigengossip.runtime.guards.sampling import checksum
from eigengossip.runtime.membership import admission
from eigengossip.runtime.monitor import Monitor
from eigengossip.runtime.network.thread import logger
from eigengossip.runtime.node import Node
from eigengossip.runtime.sites.exchange import ElasticExchange, TimedExchange
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.stepping.initial_state import (
    give_reference,
    start_state,
    take_first_weights,
)
from eigengossip.runtime.stepping.rank_round import take_round
from eigengossip.runtime.stepping.uneven import Uneven
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.wrapped.fitting import applied, warn_if_other
from eigengossip.runtime.wrapped.optimizers import learning_rates
from eigengossip.runtime.wrapped.schedule import Schedule
from eigengossip.theory.stability import resolved

_FREE_BYTES = 2**23  # so that one chunk's temporaries serve the next
_CHECK_STEPS = 1024  # between two checks of the model, which come at each power of two before that


class Rounds:
    """Takes a node's rounds, and runs the guards around them.

    Attributes
    ----------
    parts
        The algorithm, without the parts that the wrapped optimiser or each link applies.
    """

    def __init__(self, node: Node, seed: int, *, same_batches: bool, by_speed: bool) -> None:
        self._node, self._by_speed, peers = node, by_speed, node.peers
        self._elastic = node.elastic
        warn_if_other(Composed.of(node.algorithm), node.optimizer)
        self.parts = parts = applied(Composed.of(node.algorithm), node.optimizer)
        if self._elastic:
            kind = TimedExchange if parts.timing.seconds else ElasticExchange
            self.exchange: Exchange = kind(self._elastic, parts, node.gossip, seed, node.growth)
            self.parts, self._elastic.regroup = parts.split_codec()[0], self._regroup
        else:
            self.exchange = Exchange(peers, parts, node.gossip, seed)
            self.exchange.shard = node.view.ranks.rank * node.view.by_shard
            if node.row.narrow and isinstance(parts.rule, AllReduce):
                # A mean that is handed out in 16 bits would be rounded, so its change is.
                self.parts = replace(parts, codec=parts.codec or Bfloat16())
        self.monitor, self.schedule = Monitor(node, self.exchange, parts), Schedule(node.optimizer)
        self._uneven = Uneven(self.exchange)
        self._bypass = Bypass(node.model, node.optimizer, node.view.local)
        peers.on_close.append(self._bypass.close)
        self._batches = None if same_batches or peers.size == 1 else Batches(node.model, peers)
        self._started, self._next_round, self._steps = False, 0, 0
        codes_changes = self.parts.feeds_back or isinstance(parts.rule, Choco)
        self._has_reference = codes_changes and not self._elastic  # a model that all code against
        self._built = self._checksums()
        keep_free_memory(_FREE_BYTES)
        start_state(node, self.parts)

    def restart(self) -> None:
        """Forget what was under way before a state was loaded."""
        self._node.note_size()
        self._started, self._next_round = False, 0

    @torch.no_grad()
    def refresh(self) -> bool:
        """Adapt to a model that was cast or sharded, and return whether it can be gossiped."""
        node, view = self._node, self._node.view
        before, kept = view.columns, view.placements
        fits = view.refresh(started=self._started)
        if (x := view.columns) is before and self._started:
            return fits
        self.exchange.narrow = None if self.exchange.traffic.reduces else node.row.narrow
        if isinstance(self.exchange, ElasticExchange):
            self.exchange.links.columns = x
        if view.placements != kept and not self.exchange.round:
            start_state(node, self.parts)
        elif view.placements != kept and x.model_width == before.model_width:
            state = view.spread_state(node.state, kept)  # It was sharded after a load.
            node.state = state.moved(view.placements, view.allocate)
        for key, it in node.state.items():
            if isinstance(it, Tensor):
                dtype = x.dtype if it.dtype in (before.dtype, node.row.narrow) else it.dtype
                node.state[key] = it.to(view.device_of(key), dtype)
        return fits

    def step(self, closure: Callable[[], Any] | None, *, descend: bool) -> Any:
        """Take the round of a user's step, unless the node has just taken another's model."""
        rounds, elastic = self.exchange.round, self._elastic
        self._prepare()
        if self.exchange.round != rounds:
            self.schedule.steps += 1
            with torch.enable_grad():
                return closure and closure()
        if elastic:
            if self._next_round > rounds:
                elastic.skip_to(self._next_round)
            self._next_round = 0
            with self.schedule.at(self.exchange.round, elastic.heard) as rates:
                loss = self._round(closure, descend=descend)
        else:
            loss = self._round(closure, descend=descend)
        self.schedule.steps, self._steps = self.schedule.steps + 1, self._steps + 1
        if self._batches:
            self._batches.stepped(self._node.row.parameters)
        if isinstance(self.exchange, TimedExchange) and not self._by_speed:
            self.exchange.balance.stepped(self._node.row.parameters, monotonic())
        if self._steps.bit_count() == 1 or self._steps % _CHECK_STEPS == 0:
            self._node.require_equal_ranks()
            self._bypass.check()
        if elastic:
            elastic.stepped(self.exchange.round, rates)
        self.monitor.stepped()
        for hook in self._node.step_hooks.values():
            hook()
        return loss

    @contextmanager
    def collective(self) -> Iterator[Peers]:
        """Yield the nodes that take part in an average."""
        purpose = averaging.PURPOSE
        self.refresh()
        with torch.no_grad():
            if self._elastic:
                self._node.finite()
            else:
                self._uneven.catch_up(purpose, self._gossip)
        with self._node.peers.collective(purpose) as present:
            if self._elastic and not self.parts.timing.seconds:
                said = collectives.share(present, purpose, self.exchange.round)
                self._next_round = max(said.values())
            yield present

    def finish(self, *, own_model: bool) -> None:
        """Let what is under way arrive, and take effect if the node holds its own model."""
        node, exchange = self._node, self.exchange
        try:
            exchange.settle()
            # Otherwise x is not what was mixed, but push-sum's quotient.
            if own_model and node.gossip.doubly_stochastic and not exchange.failed:
                self.refresh()
                node.row.find_iterates()
                node.state = settled(node.state)
                for fragment, columns in enumerate(node.view.columns.held):
                    if (gain := node.state.pop(key_of(0, fragment, "gain"), None)) is not None:
                        node.row.add(columns, gain)
        finally:
            exchange.restart(exchange.round, exchange.sent)

    def _regroup(self, gossip: Gossip) -> None:
        """Switch to the gossip of a job that has grown, and the outer rule that suits it."""
        node = self._node
        assert isinstance(self.exchange, ElasticExchange)
        if node.peers.first:
            said = f"goes on with {gossip.name} in place of {node.gossip.name}"
            logger.warning("Site %d %s, as the job now lists %d.", node.peers.rank, said, gossip.n)
        node.gossip, node.algorithm = gossip, resolved(node.asked, gossip)
        admission.describe_gossip(node.facts, gossip, node.algorithm)
        self.parts = replace(self.parts, outer=Composed.of(node.algorithm).outer)
        self.exchange.regroup(gossip)

    def _gossip(self) -> None:
        """Take a round with no gradient, for the nodes that still have batches."""
        self._prepare()
        self._round(None, descend=False)

    def _prepare(self) -> None:
        if not self.refresh():
            admission.require_apart(self._node.model, self._node.row.parameters, self._node.nodes)
            raise ValueError(
                "A parameter has become trainable since this GossipOptimizer was built, or has "
                "lost its tie, and would not be gossiped; build a new one inside its averaged()."
            )
        if not self._started or (self._elastic and not self._elastic.running):
            self._start()

    def _start(self) -> None:
        """Check what a framework, or a loaded state, may have changed since construction."""
        node, peers, rounds = self._node, self._node.peers, self.exchange.round
        admission.require_apart(node.model, node.row.parameters, node.nodes)
        node.note_size()
        if self._elastic:
            self._elastic.rendezvous(ready=True)
        elif isinstance(peers, SitePeers):
            peers.device = node.row.device
            peers.begin_epoch()
        self._neighbours = Neighbours(self.exchange)
        if self._has_reference:
            peers.stepping(rounds)  # A node that has no batches then comes too.
            node.row.find_iterates()
            if rounds:
                give_reference(node, self.parts)
            else:
                take_first_weights(node, self.parts, changed=self._built != self._checksums())
        self.schedule.start()
        self._effect = Effect(node.view.distinct, node.optimizer, self.parts.timing.fragments)
        self._bypass.start(node.row.parameters)
        self._started = True

    def _round(self, closure: Callable[[], Any] | None, *, descend: bool) -> Any:
        node, exchange, rates = self._node, self.exchange, learning_rates(self._node.optimizer)
        self.monitor.begin(rate := sum(rates) / len(rates))
        exchange.begin()
        node.peers.stepping(exchange.round)
        self._neighbours.check(math.nan if self.schedule.following else rate)
        loss = take_round(node, self.parts, exchange, self._effect, closure, descend)
        node.peers.stepping(None)
        return loss

    def _checksums(self) -> list[int]:
        return [int(checksum(p)) for p in self._node.row.parameters if self._has_reference]
