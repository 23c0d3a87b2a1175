"""Gossip in place of ``DistributedDataParallel``, between ranks or between whole sites."""

import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import arrived, settled
from eigengossip.core.limits import number
from eigengossip.gossip.build import Topology
from eigengossip.runtime import snapshot
from eigengossip.runtime.membership import admission
from eigengossip.runtime.membership.addresses import sites_of
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.monitor import Monitor, Stats
from eigengossip.runtime.node import start_node
from eigengossip.runtime.round import around, take_round
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.transport.peers import PARTING_SECONDS, PeerError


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
        start.
    survive
        Go on without a rank that dies or times out. It needs Gloo and symmetric gossip.
    group
        The ranks that gossip, or with ``sites`` those of the site. Without sites, the default group
        is started with `join` if there is none.
    site, sites
        The number of this site, and the ``HOST:PORT`` of each. The defaults are the environment's
        ``EIGENGOSSIP_SITE`` and ``EIGENGOSSIP_SITES``.
    offload
        Keep the algorithm's state and messages on the host, and compute with them there.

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
        offload: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
            raise ValueError("GossipOptimizer takes a module, its optimiser, and then the gossip.")
        self.model, self.optimizer, self._survive = model, optimizer, bool(survive)
        self.__setstate__({})  # which sets up the hooks, and not a second list of groups
        places, inner = sites_of(site, sites), getattr(model, "_orig_mod", model)
        self._node = node = start_node(
            # Sites must agree on the names of parameters, whether or not they use DDP.
            inner.module if places and isinstance(inner, DistributedDataParallel) else model,
            optimizer,
            gossip,
            algorithm=algorithm,
            seed=seed,
            timeout=None
            if timeout is None
            else number("timeout", timeout, positive=True, most=1e7),
            survive=self._survive,
            group=group,
            sites=places,
            offload=offload,
        )
        self.gossip, self.algorithm, self.peers = node.gossip, node.algorithm, node.peers
        self._row = node.row
        self._parts = around(Composed.of(self.algorithm), optimizer)
        with torch.no_grad():
            self._state = self._parts.start(self._row.clone())
            self._first = self._node.sample() if self._parts.feeds_back else None
        traffic = self._parts.traffic(self.gossip)
        # To survive, no rank may answer for a slice of the mean.
        self._exchange = Exchange(
            self.peers, replace(traffic, reduces=False) if survive else traffic, seed
        )
        self._monitor = Monitor(self._exchange, self._parts)
        self._averaging = self._started = False
        self._leave = weakref.finalize(self, _leave, self._exchange)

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
        """How many steps have been taken."""
        return self._exchange.round

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent in its steps, without the headers of Gloo, NCCL or TCP."""
        return self._exchange.sent

    @property
    def lost(self) -> tuple[int, ...]:
        """The ranks that this one has given up, with ``survive``."""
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
        rate = sum(float(group.get("lr") or 0) for group in self.param_groups) / len(
            self.param_groups
        )
        if not (rate or self.state) and _only_fills_state():
            return self.optimizer.step()
        self._node.follow_parameters(started=self._started)
        if not self._started:
            self._start()
        optimizer = None if self._overflowed() else self.optimizer
        with self._monitor.step(rate):
            self._state, loss = take_round(
                self._parts, self._state, self._row, self._exchange, optimizer, closure
            )
        if self.rounds.bit_count() == 1:
            self._node.require_equal_ranks()
        return loss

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
                    self._state = arrived(self._parts, self._row, self._state)
            finally:
                self._exchange.restart(self.rounds, self.bytes_sent)
        self.peers.close()

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """Yield the model with the mean of all nodes' parameters and buffers, and then undo that.

        All ranks enter, though one alone may evaluate or save. Integer buffers stay as they are.
        """
        buffers = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        with torch.no_grad():
            own, kept = self._row.clone(), [b.clone() for b in self.model.buffers()]
            mean = self._mean(own)
            if buffers:
                flat = torch.cat([buffer.flatten().to(own.device) for buffer in buffers])
                means = torch.where(flat.isfinite(), self._mean(flat), flat)  # Masks hold -inf.
                for buffer, part in zip(
                    buffers, means.split([b.numel() for b in buffers]), strict=True
                ):
                    buffer.copy_(part.view(buffer.shape))
            self._node.set_parameters(mean)
        outer, self._averaging = self._averaging, True
        try:
            yield self.model
        finally:
            self._averaging = outer
            with torch.no_grad():
                self._node.set_parameters(own)
                for buffer, values in zip(self.model.buffers(), kept, strict=True):
                    buffer.copy_(values)

    @torch.no_grad()
    def consensus_error(self) -> float:
        """Return ``(1/n) sum_i ||x_i - mean||^2``, exactly. It costs an all-reduce.

        Without sites, a sharded model gives that of this rank's shard.
        """
        x = self._row.clone()
        own = float(self._mean(x).sub_(x).abs().double().square().sum())
        nodes = collectives.share(self.peers, "the consensus error", own)
        if self.peers.local and self._row.shards:
            return sum(collectives.share_by_name(self.peers, "its sum", own).values()) / len(nodes)
        return sum(nodes.values()) / len(nodes)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return all that this rank needs to go on: the optimiser's state, and its own model too.

        Each node's is different, and one rank of a DDP site can save it for all. Frozen parameters
        are left out. As in PyTorch, the tensors are not copies. A delayed exchange is waited for,
        and still takes effect when it is due.
        """
        self._require_own_model("take its state")
        self._state = settled(self._state)
        return snapshot.snapshot(
            self._node, snapshot.Position(self.rounds, self.bytes_sent, self._state)
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up this node's own state. If any rank's does not fit, all raise and none changes.

        Sites load on their own, and compare their rounds before the next exchange ends.
        """
        self._require_own_model("load a state")
        self._exchange.settle()
        if self.peers.local:
            own = snapshot.checked(self._node, state_dict)
        else:
            with agreeing(self.peers, "the loading of a state") as facts:
                own = snapshot.checked(self._node, state_dict)
                facts.state("the round of the saved state", own["rounds"])
        rounds, sent, state = snapshot.restore(self._node, state_dict, own)
        self._state = self._parts.migrated(state) if own["version"] == 1 else state
        self._exchange.restart(rounds, sent)
        self._monitor.restart()
        self._started = False

    def __repr__(self) -> str:
        parts = type(self.optimizer).__name__, self.gossip.name, self.algorithm.name
        return "GossipOptimizer({}, {!r}, algorithm={!r})".format(*parts)

    def _start(self) -> None:
        """Check what a framework, or a loaded state, may have changed since construction."""
        peers, row = self.peers, self._row
        admission.require_apart(row.parameters, self._node.nodes)
        self._state = {
            key: rows.to(row.device) if isinstance(rows, Tensor) else rows
            for key, rows in self._state.items()
        }
        if peers.local:
            peers.device = row.device
            peers.salt += "+"  # Inboxes from before a state was loaded must get no message.
            self._monitor.announce_round()
        if self._first and not self.rounds and self._first != self._node.sample():
            warnings.warn(
                f"The weights have changed since they were wrapped, and {self._parts.codec} must "
                "now send all of that change; load them before you build the GossipOptimizer.",
                stacklevel=5,
            )
        self._started = True

    def _overflowed(self) -> bool:
        """Undo a GradScaler's factor, and return whether it found a gradient that is not finite."""
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in self._row.parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        return bool(getattr(self, "found_inf", False))

    def _mean(self, x: Tensor) -> Tensor:
        self._require_open()
        rounds = collectives.share(self.peers, "the averaging of the model", self.rounds)
        if len(set(rounds.values())) > 1:
            raise ValueError(
                f"The {self.peers.kind}s have taken different numbers of steps: {rounds}."
            )
        return collectives.mean(self.peers, "the averaging of the model", x, survive=self._survive)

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


def _leave(exchange: Exchange) -> None:
    exchange.peers.timeout = min(exchange.peers.timeout, PARTING_SECONDS)
    with suppress(PeerError):
        exchange.settle()
    exchange.restart(exchange.round, exchange.sent)  # Its open inboxes hold on to the streams.
    exchange.peers.close()
