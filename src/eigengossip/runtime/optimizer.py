"""Gossip in place of ``DistributedDataParallel``."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import settled
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.core.limits import MAX_SEED, number, whole
from eigengossip.core.tensors import CPU
from eigengossip.gossip.build import Topology, topology
from eigengossip.runtime.membership import admission
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.membership.launch import TIMEOUT, join_as, require_nodes
from eigengossip.runtime.membership.survivors import Survivors
from eigengossip.runtime.round import around, take_round
from eigengossip.runtime.row import Row
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.transport.peers import PeerError, Peers

FORMAT = "eigengossip.optimizer"
VERSION = 2
_PARTING_SECONDS = 10.0


class GossipOptimizer(Optimizer):
    """Wraps an optimiser so that each step is a round of gossip: by default, descend and average.

    Rank i is node i. All ranks build it, step it and call its methods together. Construction
    copies rank 0's parameters and buffers to the others, after checking that they mean the same
    job. The optimiser's trainable parameters are gossiped, and buffers stay on their rank.

    Parameters
    ----------
    model
        On its device, and not wrapped in ``DistributedDataParallel``.
    optimizer
        Any PyTorch optimiser. It makes the local update, and shares its groups with this one.
    gossip
        Anything that `eigengossip.topology` accepts, with a node for each rank.
    algorithm
        As for `eigengossip.simulate`. The default is a plan's own, and otherwise ``dsgd``.
        The wrapped optimiser takes the place of any that it names.
    seed
        As in the simulator, it selects the draws of random gossip and of compressors.
    timeout
        The seconds for which a rank waits for another.
    survive
        Go on without a rank that dies or times out. It needs Gloo and symmetric gossip.
    group
        The ranks that gossip. The default group is started with `join` if there is none.

    Attributes
    ----------
    gossip, algorithm
        What it trains on and with.

    Raises
    ------
    ValueError
        On every rank, if the ranks differ or one has bad input.
    PeerError
        From any call that waits, if another rank is dead or late.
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
        timeout: float = TIMEOUT,
        survive: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
            raise ValueError("GossipOptimizer takes a module, its optimiser, and then the gossip.")
        timeout = number("timeout", timeout, positive=True, most=1e7)
        self.model, self.optimizer, self._survive = model, optimizer, bool(survive)
        self.__setstate__({})  # which sets up the hooks, and not a second list of groups
        device = next((p.device for p in model.parameters()), CPU)
        if not dist.is_initialized():
            join_as(gossip, device, survive=survive, timeout=timeout)

        self.peers = peers = Peers(group, device, timeout)
        with agreeing(peers, "the start-up check") as self._facts:
            given = topology(gossip)
            self.algorithm = one_algorithm(algorithm or given.training.get("algorithm", "dsgd"))
            given = require_nodes(self.algorithm.gossip(given), peers.size)
            self.gossip = given.reseeded(given.seed + whole("seed", seed, 0, MAX_SEED))
            trained = admission.trained_parameters(model, optimizer, peers.group)
            if survive:
                admission.require_survivable(self.gossip, self.algorithm, peers.backend)
            admission.describe_job(self._facts, self.gossip, self.algorithm, seed, self._survive)
            admission.describe_model(self._facts, model, trained)
        with torch.no_grad():
            self._row = Row(list(trained.values()))
            self._gossiped = set(self._row.parameters)
            rest = [t for t in (*model.parameters(), *model.buffers()) if t not in self._gossiped]
            collectives.broadcast(peers, "the copy of rank 0's model", [self._row.x, *rest])
            self._row.write(self._row.x)
            self._parts = around(Composed.of(self.algorithm), optimizer)
            self._state = self._parts.start(self._row.x.clone())
        if survive:
            self.peers = Survivors(peers, self.gossip.network)
        traffic = self._parts.traffic(self.gossip)
        # To survive, no rank may answer for a slice of the mean.
        self._exchange = Exchange(
            self.peers, replace(traffic, reduces=False) if survive else traffic, seed
        )
        self._averaging = False
        weakref.finalize(self, _part, self.peers, self._exchange)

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

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one round: the wrapped optimiser's update, and the exchange with the neighbours."""
        self._require_own_model("step")
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter.requires_grad and parameter not in self._gossiped:
                raise ValueError(
                    "A parameter has become trainable since this GossipOptimizer was built, and "
                    "would not be gossiped; build a new one inside its averaged()."
                )
        optimizer = None if self._overflowed() else self.optimizer
        self._state, loss = take_round(
            self._parts, self._state, self._row, self._exchange, optimizer, closure
        )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients."""
        self.optimizer.zero_grad(set_to_none)

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """Yield the model with the mean of all ranks' parameters and buffers, and then undo that.

        All ranks enter, though one alone may evaluate or save. Integer buffers stay as they are.
        """
        buffers = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        with torch.no_grad():
            own, kept = self._row.read().clone(), [b.clone() for b in self.model.buffers()]
            mean = self._mean(own)
            if buffers:
                flat = torch.cat([buffer.flatten().to(own.device) for buffer in buffers])
                means = torch.where(flat.isfinite(), self._mean(flat), flat)  # Masks hold -inf.
                for buffer, part in zip(
                    buffers, means.split([b.numel() for b in buffers]), strict=True
                ):
                    buffer.copy_(part.view(buffer.shape))
            self._row.write(mean)
        outer, self._averaging = self._averaging, True
        try:
            yield self.model
        finally:
            self._averaging = outer
            with torch.no_grad():
                self._row.write(own)
                for buffer, values in zip(self.model.buffers(), kept, strict=True):
                    buffer.copy_(values)

    @torch.no_grad()
    def consensus_error(self) -> float:
        """Return ``(1/n) sum_i ||x_i - mean||^2``, exactly. It costs an all-reduce."""
        x = self._row.read()
        own = float(self._mean(x).sub_(x).abs().double().square().sum())
        squares = collectives.share(self.peers, "the consensus error", own)
        return sum(squares.values()) / len(squares)

    def state_dict(self) -> dict[str, Any]:
        """Return all that this rank needs to go on: the optimiser's state, and its own model too.

        Each rank's is different. As in PyTorch, the tensors are not copies. A delayed exchange is
        waited for, and still takes effect when it is due.
        """
        self._require_own_model("take its state")
        with torch.no_grad():
            self._state = settled(self._state)
        own = {
            "format": FORMAT,
            "version": VERSION,
            "rank": self.peers.rank,
            "facts": dict(self._facts),
            "rounds": self.rounds,
            "bytes_sent": self.bytes_sent,
            "algorithm": self._state,
            "model": self.model.state_dict(),
            "parameters": self._outside_model(),
        }
        return self.optimizer.state_dict() | {"gossip": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up this rank's own state. If any rank's does not fit, all raise and none changes."""
        self._require_own_model("load a state")
        self._exchange.settle()
        with agreeing(self.peers, "the loading of a state") as facts:
            own = self._checked(state_dict)
            facts.state("the round of the saved state", own["rounds"])
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != "gossip"})
        self.model.load_state_dict(own["model"])
        for parameter, values in zip(self._outside_model(), own["parameters"], strict=True):
            parameter.copy_(values)
        state = self._parts.migrated(own["algorithm"]) if own["version"] == 1 else own["algorithm"]
        self._state = {key: rows.to(self._row.x.device, copy=True) for key, rows in state.items()}
        self._exchange.restart(own["rounds"], own["bytes_sent"])

    def __repr__(self) -> str:
        parts = type(self.optimizer).__name__, self.gossip.name, self.algorithm.name
        return "GossipOptimizer({}, {!r}, algorithm={!r})".format(*parts)

    def _outside_model(self) -> list[Tensor]:
        known = set(self.model.parameters())
        return [p.detach() for p in self._row.parameters if p not in known]

    def _checked(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        own = state_dict.get("gossip", {})
        if own.get("format") != FORMAT:
            raise ValueError(
                "This is not the state of a GossipOptimizer; load it into the plain optimiser."
            )
        if own["version"] > VERSION:
            raise ValueError("This state is from a later release; upgrade eigengossip.")
        if own["rank"] != self.peers.rank:
            raise ValueError(
                f"Rank {self.peers.rank} was given the state of rank {own['rank']}; each rank has "
                "its own model, so each must save and load its own state."
            )
        saved = own["facts"] | {"survive": self._facts["survive"]}
        if found := self._facts.difference(saved, "now", "in the saved state"):
            raise ValueError(f"The saved state is of another job: {found}.")
        now, then = (
            [len(group["params"]) for group in groups]
            for groups in (self.param_groups, state_dict["param_groups"])
        )
        if now != then:
            raise ValueError(
                f"The optimiser's groups hold {now} parameters, and the saved ones {then}; "
                "build it as it was."
            )
        return own

    def _overflowed(self) -> bool:
        """Undo a GradScaler's factor, and return whether it found a gradient that is not finite."""
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in self._row.parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        return bool(getattr(self, "found_inf", False))

    def _mean(self, x: Tensor) -> Tensor:
        rounds = collectives.share(self.peers, "the averaging of the model", self.rounds)
        if len(set(rounds.values())) > 1:
            raise ValueError(f"The ranks have taken different numbers of steps: {rounds}.")
        return collectives.mean(self.peers, "the averaging of the model", x, survive=self._survive)

    def _require_own_model(self, action: str) -> None:
        if self._averaging:
            raise ValueError(f"The optimiser cannot {action} inside averaged(); leave that first.")


def _part(peers: Peers, exchange: Exchange) -> None:
    peers.timeout = min(peers.timeout, _PARTING_SECONDS)
    with suppress(PeerError):
        exchange.settle()
