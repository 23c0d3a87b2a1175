"""Setting a rank up as a node of the gossip, or as a part of one."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import settled
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.rows import State, prefixed, within
from eigengossip.core.limits import MAX_SEED, whole
from eigengossip.core.tensors import CPU, Tensors, all_finite
from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import weighted_pairs
from eigengossip.runtime.frozen import Frozen, digest
from eigengossip.runtime.membership import admission
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.membership.launch import START_TIMEOUT, TIMEOUT, join_as, require_nodes
from eigengossip.runtime.network.addresses import Sites
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.row import Row, is_sharded, local
from eigengossip.runtime.sites import start
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers, as_bytes
from eigengossip.theory.stability import instability, resolved

_SAMPLE = 4096


@dataclass(eq=False)
class Node:
    """A rank's model and its peers, who have agreed on the job and start from the same model.

    Attributes
    ----------
    nodes
        The node of each rank of the process group, by its global rank.
    state
        That of the algorithm.
    """

    model: nn.Module
    optimizer: Optimizer
    algorithm: Algorithm
    gossip: Gossip
    facts: Facts
    peers: Peers
    row: Row
    frozen: Frozen
    nodes: dict[int, int]
    state: State = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Masks and the like hold infinities by design.
        self._watched = {name for name, it in self.model.named_buffers() if all_finite([local(it)])}

    @property
    def shard(self) -> int | None:
        """Which shard of the model this rank gossips, or None if it gossips all of it."""
        own = self.row.shards and any(map(is_sharded, self.row.parameters))
        return dist.get_rank() if own else None

    def sample(self) -> str:
        """Return a digest of the first and the last parameters."""
        return digest([self.row[:, :_SAMPLE], self.row[:, -_SAMPLE:]])

    def require_equal_ranks(self) -> None:
        """Compare a sample within a site, since each of its ranks sends a part of its own copy."""
        if (ranks := self.peers.replicas) is None or ranks.size == 1:
            return
        if len(set(collectives.share(ranks, "a comparison", self.sample()).values())) > 1:
            raise ValueError(
                f"The ranks of site {self.peers.rank} hold different models; join them by DDP or "
                "FSDP2, or make each a site of its own."
            )

    def follow_parameters(self, *, started: bool) -> None:
        """Refuse new parameters, unless a framework has sharded the old before the first step."""
        row, groups = self.row, self.optimizer.param_groups
        if set(map(id, row.parameters)) >= {
            id(p) for it in groups for p in it["params"] if p.requires_grad
        }:
            return
        found = list(admission.trained_parameters(self.model, self.optimizer).values())
        if started or row.shards or [p.shape for p in found] != [p.shape for p in row.parameters]:
            raise ValueError(
                "A parameter has become trainable since this GossipOptimizer was built, and "
                "would not be gossiped; build a new one inside its averaged()."
            )
        row.parameters = found

    def set_parameters(self, x: torch.Tensor) -> None:
        """Set the trained parameters to a row, even between two forward passes."""
        for module in self.model.modules():
            if hasattr(module, "reshard"):  # FSDP2 would go on with the copy that it has gathered.
                module.reshard()  # type: ignore[operator]
        self.row[:, :] = x

    def buffers_finite(self) -> bool:
        """Return whether those still are that were at the start."""
        return all_finite(local(it) for k, it in self.model.named_buffers() if k in self._watched)

    def finite(self) -> bool:
        """Return whether the model is, once an elastic node has replaced one that is not."""
        own = all_finite(map(local, self.row.parameters)) and self.buffers_finite()
        ranks = self.peers.local
        finite = all(collectives.share(ranks, "a check", own).values()) if ranks else own
        if not finite and isinstance(self.peers, ElasticPeers):
            self.peers.heal()
            return True
        return finite

    @torch.no_grad()
    def export(self) -> Tensors:
        """Return copies of all that a node takes over when it joins, with the model first."""
        self.state = settled(self.state)
        buffers = [as_bytes(it.detach().cpu().contiguous()) for it in self.model.buffers()]
        joined = torch.cat([torch.empty(0, dtype=torch.uint8), *buffers])
        state = {key: rows.to(CPU, copy=True).contiguous() for key, rows in self.state.items()}
        return {"model": self.row.clone().cpu(), "buffers": joined} | prefixed(state, "state.")

    @torch.no_grad()
    def adopt(self, tensors: Tensors) -> None:
        """Take up another node's `export`. The wrapped optimiser's state stays, if it is finite."""
        self.set_parameters(tensors["model"].to(self.row.device))
        buffers = list(self.model.buffers())
        parts = tensors["buffers"].split([buffer.nbytes for buffer in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.copy_(part.clone().view(buffer.dtype).view(buffer.shape))
        self.state = {key: it.to(self.row.device) for key, it in within(tensors, "state.").items()}
        held = (value for own in self.optimizer.state.values() for value in own.values())
        if not all_finite(local(value) for value in held if torch.is_tensor(value)):
            self.optimizer.state.clear()


def start_node(
    model: nn.Module,
    optimizer: Optimizer,
    gossip: Topology,
    *,
    algorithm: Algorithm | str | None,
    seed: int,
    timeout: float | None,
    survive: bool,
    group: dist.ProcessGroup | None,
    sites: Sites | None,
    offload: bool,
    settings: Facts,
) -> Node:
    """Connect, check that all mean the same job, and give all the model of node 0.

    Sites of an elastic job do only the first of these here, and the rest as they meet.
    """
    device = CPU if offload and sites else next((p.device for p in model.parameters()), CPU)
    facts = Facts()

    def admit(
        nodes: dict[int, int], size: int, backend: str
    ) -> tuple[Algorithm, Gossip, list[Any]]:
        given = topology(gossip)
        method = one_algorithm(algorithm or given.training.get("algorithm", "dsgd"), clock=True)
        given = require_nodes(method.gossip(given), size, sites=bool(sites))
        given = given.reseeded(given.seed + whole("seed", seed, 0, MAX_SEED))
        trained = admission.trained_parameters(model, optimizer)
        admission.require_apart(trained.values(), nodes)
        if is_elastic(method, survive):
            Composed.of(method).require_elastic(given)
        if survive and backend == "nccl":
            raise ValueError("NCCL cannot outlive a rank; to survive, start the group with gloo.")
        method = resolved(method, given)
        if warning := instability(method, given):
            warnings.warn(warning, stacklevel=4)
        admission.describe_job(facts, given, method, seed, survive)
        admission.describe_model(facts, model, trained)
        if outer := Composed.of(method).outer:
            facts.state("the outer rule", outer.rule)
        if sites and sites.job:
            facts.state("the job's name", sites.job)
        return method, given, list(trained.values())

    def most_bytes() -> int:
        """Return a bound on any message, such as a model with the algorithm's state."""
        size = 8 * sum(p.numel() for p in {*model.parameters(), *trained})
        return (given.n + 16) * (size + sum(buffer.nbytes for buffer in model.buffers()))

    def elastic(place: start.Place, stated: Facts, origin: str) -> Peers:
        return start.elastic_peers(
            *(place, weighted_pairs(given), stated),
            origin=origin,
            most_bytes=most_bytes(),
            timeout=timeout,
            survive=survive,
            by_clock=bool(Composed.of(method).timing.seconds),
            settings=admission.hyperparameters(optimizer),
        )

    peers: Peers
    wait = TIMEOUT if survive else timeout or TIMEOUT  # To survive, the timeout is for heartbeats.
    if sites:
        place, nodes = start.roll_call(sites, group, wait)
        method, given, trained = admit(nodes, len(sites.addresses), "gloo")
        stated = Facts(facts | settings)
        if is_elastic(method, survive):
            row, frozen = Row(trained, shards=False, offload=offload), Frozen(model, trained)
            with torch.no_grad(), row.pieces() as pieces:
                origin = digest([*pieces, *model.buffers()])
                for name, found in frozen.compared(shards=False).items():
                    stated.state(f"the digest of the frozen parameter {name}", found[:12])
            peers = elastic(place, stated, origin)
            return Node(model, optimizer, method, given, facts, peers, row, frozen, nodes)
        limits = {"timeout": wait, "start_timeout": timeout or START_TIMEOUT}
        pairs = [(a, b) for a, b in given.network.links.tolist()]  # One-way links count too.
        peers = start.connected_peers(
            place, pairs, stated, device, most_bytes=most_bytes(), **limits
        )
        peers.senders_change = given.schedule.period != 1
    else:
        if not dist.is_initialized():
            join_as(gossip, device, survive=survive, timeout=wait)
        peers = Peers(group, device, wait)
        nodes = {rank: k for k, rank in enumerate(dist.get_process_group_ranks(peers.group))}
    with peers.closing_on_error():
        if not sites:
            with agreeing(peers, "the start-up check") as stated:
                method, given, trained = admit(nodes, peers.size, peers.backend)
                stated |= facts | settings
        if peers.local and _sharded_alike(peers, trained):
            peers.replicas = None
        shards = peers.replicas is None
        row, frozen = Row(trained, shards=shards, offload=offload), Frozen(model, trained)
        with torch.no_grad():
            _copy_first_model(peers, row, frozen, list(model.buffers()))
    peers.timeout = wait
    if is_elastic(method, survive):
        peers = elastic(start.as_site(peers), Facts(), "")
    return Node(model, optimizer, method, given, facts, peers, row, frozen, nodes)


def is_elastic(algorithm: Algorithm, survive: bool) -> bool:
    """Return whether nodes may come, go or lag."""
    return survive or bool(Composed.of(algorithm).timing.seconds)


def _sharded_alike(peers: Peers, trained: list[Any]) -> bool:
    """Return whether all sites cut every parameter over all their ranks, and in the same way."""
    assert peers.local
    layout = [
        [p.device_mesh.size(), repr(p.placements)]
        if is_sharded(p)
        and p.device_mesh.size() == peers.local.size
        and all(it.is_shard() for it in p.placements)
        else None
        for p in trained
    ]
    found = collectives.share(peers, "the start-up check", layout)
    return all(layout) and all(theirs == layout for theirs in found.values())


def _copy_first_model(peers: Peers, row: Row, frozen: Frozen, buffers: list[torch.Tensor]) -> None:
    """Send what differs. Sites are refused instead if that is a frozen parameter."""
    tensors = frozen.tensors
    with row.pieces() as pieces:
        own = {
            "trained": digest(pieces),
            "buffers": digest(buffers),
            "frozen": frozen.compared(row.shards),
        }
        said = collectives.share_by_name(peers, "the comparison of the models", own)
        lanes = peers.local.size if peers.local and not peers.replicas else 1
        # Where each rank of a site has its own shard, it is compared with that of site 0.
        pairs = [
            (who, it, list(said.values())[k % lanes]) for k, (who, it) in enumerate(said.items())
        ]
        for who, theirs, first in pairs:
            differing = [
                name for name, it in first["frozen"].items() if theirs["frozen"][name] != it
            ]
            refused = [
                name
                for name in differing
                if not tensors[name].requires_grad or is_sharded(tensors[name])
            ]
            if refused and peers.kind == "site":
                raise ValueError(
                    f"The sites disagree: the frozen parameter {refused[0]} has other values on "
                    f"{who} than on site 0; load the same weights, or use the same seed, on all."
                )
            frozen.copied.update(differing)
        sent = [local(tensors[name]) for name in sorted(frozen.copied)]
        for key, part in ("trained", pieces), ("buffers", buffers):
            sent += part if any(theirs[key] != first[key] for _, theirs, first in pairs) else []
        collectives.broadcast(peers, f"the copy of {peers.kind} 0's model", sent)
