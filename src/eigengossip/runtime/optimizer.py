"""Gossip in place of ``DistributedDataParallel``, between ranks or between whole sites."""

import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import arrived, settled
from eigengossip.core.limits import number, whole
from eigengossip.gossip.build import Topology
from eigengossip.runtime import averaging, snapshot
from eigengossip.runtime.membership import admission
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.membership.launch import START_TIMEOUT
from eigengossip.runtime.monitor import Monitor, Stats
from eigengossip.runtime.network.addresses import sites_of
from eigengossip.runtime.node import start_node
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.round import around, take_round
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.exchange import ElasticExchange, TimedExchange
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.uneven import Uneven


class GossipOptimizer(Optimizer):
    """Wraps an optimiser so that each step is a round of gossip: by default, descend and average.

    A node is a rank, or with ``sites`` a whole job. All ranks build this, step it and call its
    methods together. Construction checks that the nodes mean the same job, and gives all the model
    of node 0. The optimiser's trainable parameters are gossiped, and buffers stay on their rank.

    Parameters
    ----------
    model
        On its device. DDP and FSDP2 may span the ranks of one node, and no more.
    optimizer
        Any PyTorch optimiser. It makes the local update, and shares its groups with this one.
    gossip
        Anything that `eigengossip.topology` accepts, with a node for each rank or site.
    algorithm
        As for `eigengossip.simulate`. The default is a plan's own, and otherwise ``dsgd``.
        The wrapped optimiser takes the place of any that it names.
    seed
        As in the simulator, it selects the draws of random gossip and of compressors.
    timeout
        The seconds for which a node waits for another: by default 300, and an hour for sites to
        start. With ``survive``, or a time for ``every``, it is the wait for a heartbeat, and 15.
    survive
        Go on without nodes that die, freeze or leave, and take in those that come back. It needs
        symmetric gossip.
    min_sites
        With ``survive``, how many sites must have come before a job starts. The default is all.
    group
        The ranks that gossip, or with ``sites`` those of the site. Without sites, the default group
        is started with `join` if there is none.
    site, sites
        The number of this site, and the ``HOST:PORT`` at which the others reach each, or ``-`` for
        one that only dials out. The defaults are ``EIGENGOSSIP_SITE`` and ``EIGENGOSSIP_SITES``.
        All need the same key, which ``eigengossip key`` prints and ``EIGENGOSSIP_KEY`` sets.
    listen
        Where this site listens, or ``EIGENGOSSIP_LISTEN``. The default is its own address if that
        is on an interface and the others can use it, and otherwise that port on all interfaces.
    job
        A name that all sites must share, or ``EIGENGOSSIP_JOB``. It tells like jobs apart.
    offload
        Keep the algorithm's state and messages on the host, and compute with them there.
    settings
        Further values that must be the same on all nodes, by the names that an error would use.

    Attributes
    ----------
    gossip, algorithm
        What it trains on and with.

    Raises
    ------
    ValueError
        On every rank, if the nodes differ or one has bad input.
    PeerError
        From any call that waits, if another node is dead or late.
    """

    # Unless it is handed its findings, a GradScaler skips the step on the one rank that overflowed.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        gossip: Topology,
        *,
        algorithm: Algorithm | str | None = None,
        seed: int = 0,
        timeout: float | None = None,
        survive: bool = False,
        group: dist.ProcessGroup | None = None,
        site: int | None = None,
        sites: str | Sequence[str] | None = None,
        listen: str | None = None,
        job: str | None = None,
        offload: bool = False,
        min_sites: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
            raise ValueError("GossipOptimizer takes a module, its optimiser, and then the gossip.")
        self.model, self.optimizer = model, optimizer
        self.__setstate__({})  # which sets up the hooks, and not a second list of groups
        places, inner = sites_of(site, sites, listen, job), getattr(model, "_orig_mod", model)
        if min_sites is not None and not (survive and places):
            raise ValueError("min_sites is for sites that survive; give sites and survive=True.")
        if min_sites is not None and places:
            whole("min_sites", min_sites, 1, len(places.addresses))
        self.node = node = start_node(
            # Sites must agree on the names of parameters, whether or not they use DDP.
            inner.module if places and isinstance(inner, DistributedDataParallel) else model,
            optimizer,
            gossip,
            algorithm=algorithm,
            seed=seed,
            timeout=None
            if timeout is None
            else number("timeout", timeout, positive=True, most=1e7),
            survive=bool(survive),
            group=group,
            sites=places,
            offload=offload,
            settings=Facts.of(settings or {}),
        )
        self.gossip, self.algorithm, self.peers = node.gossip, node.algorithm, node.peers
        self._row = node.row
        self._parts = around(Composed.of(self.algorithm), optimizer)
        self._elastic = self.peers if isinstance(self.peers, ElasticPeers) else None
        if self._elastic:
            kind = TimedExchange if self._parts.timing.seconds else ElasticExchange
            self._exchange: Exchange = kind(self._elastic, self._parts, self.gossip, seed)
            self._parts = self._parts.split_codec()[0]
        else:
            self._exchange = Exchange(self.peers, self._parts.traffic(self.gossip), seed)
        with torch.no_grad():
            node.state = self._parts.start(self._row.clone())
            self._first = node.sample() if self._parts.feeds_back else None
        self._monitor = Monitor(self._exchange, self._parts)
        self._uneven = Uneven(self._exchange)
        self._averaging, self._started, self._next_round = False, False, 0
        self._leave = weakref.finalize(self, self._exchange.leave)
        if self._elastic:
            self._elastic.replica = node
            self._elastic.giving_up = partial(_on_giving_up, weakref.ref(self))
            with self.peers.closing_on_error():
                self._elastic.rendezvous(min_sites or self.gossip.n, START_TIMEOUT)
            if survive:
                self.peers.termination.listen(partial(_on_sigterm, weakref.ref(self)))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """Those of the wrapped optimiser, so a scheduler may be given either."""
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        """That of the wrapped optimiser."""
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """Those of the wrapped optimiser."""
        return self.optimizer.defaults

    @property
    def rounds(self) -> int:
        """How many steps have been taken. A node that joins takes over its neighbours' count."""
        return self._exchange.round

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent in its steps, without the headers of Gloo, NCCL or TCP."""
        return self._exchange.sent

    @property
    def lost(self) -> tuple[int, ...]:
        """The nodes that this one has had to go on without, and that are not back."""
        return tuple(sorted(self.peers.lost))

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return not self._leave.alive

    @property
    def stats(self) -> Stats:
        """The time that this rank has computed and waited, its bytes, and its links."""
        return self._monitor.stats

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one round: the wrapped optimiser's update, and the exchange with the neighbours."""
        self._require_own_model("step")
        self._require_open()
        if not (self._rate or self.state) and _only_fills_state():
            return self.optimizer.step()
        return self._round(None if self._overflowed() else self.optimizer, closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients."""
        self.optimizer.zero_grad(set_to_none)

    @torch.no_grad()
    def close(self) -> None:
        """Let delayed exchanges take effect, and disconnect. No other node has to wait for this."""
        if self.closed:
            return
        with self.peers.closing_on_error():
            self._leave.detach()
            try:
                self._exchange.settle()
                # Otherwise x is not what was mixed: it is the mean, or push-sum's quotient.
                if self.gossip.doubly_stochastic and not (self._averaging or self._exchange.failed):
                    self.node.state = arrived(self._parts, self._row, self.node.state)
            finally:
                self._exchange.restart(self.rounds, self.bytes_sent)
        self.peers.close()

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """Yield the model with the mean of all nodes' parameters and buffers, and then undo that.

        All ranks enter, though one alone may evaluate or save. Integer buffers stay as they are.
        """
        with self._meeting() as present:
            undo = averaging.take_mean(self.node, present)
        outer, self._averaging = self._averaging, True
        try:
            yield self.model
        finally:
            self._averaging = outer
            undo()

    def consensus_error(self) -> float:
        """Return ``(1/n) sum_i ||x_i - mean||^2``, exactly. It costs an all-reduce.

        Without sites, a sharded model gives that of this rank's shard.
        """
        with self._meeting() as present:
            return averaging.consensus_error(self.node, present)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return all that this rank needs to go on: the optimiser's state, and its own model too.

        Each node's is different, and one rank of a DDP site can save it for all. Frozen parameters
        are left out. As in PyTorch, the tensors are not copies. A delayed exchange is waited for,
        and still takes effect when it is due.
        """
        self._require_own_model("take its state")
        self.node.state = settled(self.node.state)
        return snapshot.snapshot(
            self.node, snapshot.Position(self.rounds, self.bytes_sent, self.node.state)
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up this node's own state. If any rank's does not fit, all raise and none changes.

        Sites load on their own, and compare their rounds before the next exchange ends. With
        ``survive``, all go on from the state that has had the most work.
        """
        self._require_own_model("load a state")
        self._exchange.settle()
        node, elastic = self.node, self._elastic
        if self.peers.local:
            own = snapshot.checked(node, state_dict)
        else:
            with agreeing(self.peers, "the loading of a state") as facts:
                own = snapshot.checked(node, state_dict)
                if not elastic:
                    facts.state("the round of the saved state", own["rounds"])
        standing = snapshot.standing(own, self.gossip.n)
        outdated = elastic and elastic.outdates(standing)
        snapshot.restore_optimizer(node, state_dict)
        if not outdated:
            rounds, sent, state = snapshot.restore_model(node, own)
            node.state = self._parts.migrated(state) if own["version"] == 1 else state
            self._exchange.restart(rounds, sent)
        self._monitor.restart()
        self._started, self._next_round = False, 0
        if elastic:
            elastic.resume(None if outdated else standing)
            elastic.keep_count(standing.rounds if own["rank"] == elastic.rank else 0)
        elif isinstance(self.peers, SitePeers):
            self.peers.loaded(standing.lineage)

    def __repr__(self) -> str:
        parts = type(self.optimizer).__name__, self.gossip.name, self.algorithm.name
        return "GossipOptimizer({}, {!r}, algorithm={!r})".format(*parts)

    @property
    def _rate(self) -> float:
        rates = [float(group.get("lr") or 0) for group in self.param_groups]
        return sum(rates) / len(rates)

    def _round(self, optimizer: Optimizer | None, closure: Callable[[], Any] | None) -> Any:
        """Take a round. One that is used to catch up with a running job changes nothing else."""
        node, elastic, rounds = self.node, self._elastic, self.rounds
        node.follow_parameters(started=self._started)
        if not self._started or (elastic and not elastic.running):
            self._start()
        if self.rounds != rounds:
            with torch.enable_grad():
                return closure and closure()
        if elastic and self._next_round > rounds:
            elastic.skip_to(self._next_round)
        self._next_round = 0
        self._exchange.begin()
        with self._monitor.step(self._rate):
            node.state, loss = take_round(
                self._parts, node.state, self._row, self._exchange, optimizer, closure
            )
        if elastic:
            elastic.stepped(self.rounds)
            if elastic.leaving:
                elastic.termination.leave(self)
        if self.rounds.bit_count() == 1:
            node.require_equal_ranks()
        return loss

    def _start(self) -> None:
        """Check what a framework, or a loaded state, may have changed since construction."""
        peers, row = self.peers, self._row
        admission.require_apart(row.parameters, self.node.nodes)
        self.node.state = {
            key: rows.to(row.device) if isinstance(rows, Tensor) else rows
            for key, rows in self.node.state.items()
        }
        if self._elastic:
            self._elastic.rendezvous(ready=True)
        elif isinstance(peers, SitePeers):
            peers.device = row.device
            peers.begin_epoch()
            self._monitor.announce_round(peers)
        if self._first and not self.rounds and self._first != self.node.sample():
            warnings.warn(
                f"The weights have changed since they were wrapped, and {self._parts.codec} must "
                "now send all of that change; load them before you build the GossipOptimizer.",
                stacklevel=6,
            )
        self._started = True

    def _overflowed(self) -> bool:
        """Undo a GradScaler's factor, and return whether it found a gradient that is not finite."""
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in self._row.parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        return bool(getattr(self, "found_inf", False))

    @contextmanager
    def _meeting(self) -> Iterator[Peers]:
        """Yield the nodes that take part in an average."""
        self._require_open()
        purpose = averaging.PURPOSE
        with torch.no_grad():
            if self._elastic:
                self.node.finite()
            else:
                self._uneven.level(purpose, partial(self._round, None, None))
        with self.peers.meeting(purpose) as present:
            if self._elastic and not self._parts.timing.seconds:
                self._next_round = max(collectives.share(present, purpose, self.rounds).values())
            yield present

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("This GossipOptimizer has been closed; build a new one to go on.")

    def _require_own_model(self, action: str) -> None:
        if self._averaging:
            raise ValueError(f"The optimiser cannot {action} inside averaged(); leave that first.")


def _only_fills_state() -> bool:
    """Return whether ``torch.distributed.checkpoint`` is stepping, to make the state appear."""
    return any(
        frame.f_code.co_name == "_init_optim_state" for frame, _ in traceback.walk_stack(None)
    )


def _on_giving_up(alive: Callable[[], GossipOptimizer | None]) -> None:
    if (self := alive()) is not None and (save := self.peers.termination.save):
        save(self, given_up=True)


def _on_sigterm(alive: Callable[[], GossipOptimizer | None], busy: bool) -> bool:
    """Leave at once if that is safe. The ranks of a site do so together, after their next step."""
    if (self := alive()) is None or not self._elastic:
        return True
    self._elastic.hurry()
    if not (busy or self._averaging or self._elastic.several):
        self.peers.termination.leave(self)
    return self._elastic.several
