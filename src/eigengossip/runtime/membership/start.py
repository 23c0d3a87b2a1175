"""Setting a rank up as a node of the gossip, or as a part of one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.core.limits import MAX_SEED, whole
from eigengossip.core.tensors import CPU
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import weighted_pairs
from eigengossip.runtime.frozen import Frozen, digest, digest_of
from eigengossip.runtime.membership import admission
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.membership.launch import START_TIMEOUT, TIMEOUT, join_as, require_nodes
from eigengossip.runtime.network.addresses import Sites
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.row import TensorRow, is_sharded
from eigengossip.runtime.shards.spread import Spread
from eigengossip.runtime.sites import start
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.view import View
from eigengossip.runtime.wrapped.fitting import applied, require_fitting
from eigengossip.theory.stability import instability, resolved

#: The seconds of silence after which a site of an elastic job is declared dead, by default.
HEARTBEAT_TIMEOUT = 15.0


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
    local_parameters: admission.Local,
    settings: Facts,
) -> Node:
    """Connect, check that all mean the same job, and give all the model of node 0.

    Sites of an elastic job only start to dial here, and do the rest as they find each other.
    """
    device = next((p.device for p in model.parameters()), CPU)
    facts = Facts()

    def admit(
        nodes: dict[int, int], size: int, backend: str
    ) -> tuple[Algorithm, Algorithm, Gossip, View]:
        given = topology(gossip)
        method = one_algorithm(algorithm or given.training.get("algorithm", "dsgd"), clock=True)
        given = require_nodes(method.gossip(given), size, sites=bool(sites))
        given = given.reseeded(given.seed + whole("seed", seed, 0, MAX_SEED))
        admission.require_supported(*model.modules())
        names = admission.local_names(model, local_parameters)
        trained = (view := View(model, optimizer, names, offload=offload)).trained
        admission.require_apart(model, trained.values(), nodes)
        require_fitting(parts := Composed.of(method), optimizer)
        parts.timing.require_width(sum(p.numel() for p in view.distinct.values()))
        if elastic := is_elastic(method, survive):
            parts.require_elastic(given)
        if survive and backend == "nccl":
            raise ValueError("NCCL cannot outlive a rank; to survive, start the group with gloo.")
        if unstable := instability(chosen := resolved(method, given), given, elastic=elastic):
            raise ValueError(unstable)
        admission.describe_job(facts, given, chosen, seed, survive)
        admission.describe_model(facts, model, trained)
        if sites and sites.job:
            facts.state("the job's name", sites.job)
        return method, chosen, given, view

    def start_site(place: start.Place, stated: Facts, origin: str = "") -> SitePeers:
        # A bound on any message, such as a model with the algorithm's state
        size = 8 * sum(p.numel() for p in {*model.parameters(), *view.trained.values()})
        most_bytes = (given.n + 16) * (size + sum(buffer.nbytes for buffer in model.buffers()))
        if is_elastic(method, survive):
            job = start.job_of(
                *(place, weighted_pairs(given), given, stated, timeout or HEARTBEAT_TIMEOUT),
                elastic=True,
                survive=survive,
                by_clock=bool(Composed.of(method).timing.seconds),
                settings=admission.hyperparameters(optimizer),
                origin=origin,
            )
        else:  # One-way links count too.
            job = start.job_of(place, given.network.links.tolist(), given, stated, wait)
        return start.start_site(place, job, most_bytes)

    def lay_out(ranks: Peers | None, *, by_shard: bool) -> Frozen:
        view.lay_out(ranks, applied(Composed.of(method), optimizer), by_shard=by_shard)
        return Frozen(model, view.trained.values(), view.local)

    peers: Peers
    wait = TIMEOUT if survive else timeout or TIMEOUT  # To survive, the timeout is for heartbeats.
    if not sites:
        if not dist.is_initialized():
            join_as(gossip, device, survive=survive, timeout=wait)
        peers = Peers(group, device, wait)
        nodes = {rank: k for k, rank in enumerate(dist.get_process_group_ranks(peers.group))}
        with agreeing(peers, "the start-up check") as stated:
            asked, method, given, view = admit(nodes, peers.size, peers.backend)
            stated |= facts | settings
        _copy_first_model(peers, model, view, frozen := lay_out(None, by_shard=True))
        if is_elastic(method, survive):
            peers = start_site(start.as_site(peers), Facts())
        return Node(model, optimizer, asked, method, given, facts, peers, view, frozen, nodes)
    place, nodes = start.join_site(sites, group, wait)
    asked, method, given, view = admit(nodes, len(sites.addresses), "gloo")
    stated = Facts(facts | settings)
    if is_elastic(method, survive):
        frozen, buffers = lay_out(place.ranks, by_shard=False), admission.saved_buffers(model)
        origin = digest_of(view.spread(view.trained)) + digest(buffers.values())[:8]
        for name, found in frozen.compared(view).items():
            stated.state(f"the digest of the frozen parameter {name}", found[:12])
        peers = start_site(place, stated, origin)
    else:
        (peers := start_site(place, stated)).connect(timeout or START_TIMEOUT)
        with peers.closing_on_error():
            frozen = lay_out(peers.ranks, by_shard=_sharded_alike(peers, view))
            _copy_first_model(peers, model, view, frozen)
        peers.timeout, peers.senders_change = wait, given.schedule.period != 1
    return Node(model, optimizer, asked, method, given, facts, peers, view, frozen, nodes)


def is_elastic(algorithm: Algorithm, survive: bool) -> bool:
    """Return whether nodes may come, go or lag."""
    return survive or bool(Composed.of(algorithm).timing.seconds)


def _sharded_alike(peers: SitePeers, view: View) -> bool:
    """Return whether all sites cut every parameter over all their ranks, and in the same way."""
    trained: list[Any] = list(view.trained.values())
    layout = [
        [p.device_mesh.size(), repr(p.placements)]
        if is_sharded(p)
        and p.device_mesh.size() == peers.ranks.size
        and all(it.is_shard() for it in p.placements)
        else None
        for p in trained
    ]
    found = collectives.share(peers, "the start-up check", layout)
    return all(layout) and all(theirs == layout for theirs in found.values())


@torch.no_grad()
def _copy_first_model(peers: Peers, model: nn.Module, view: View, frozen: Frozen) -> None:
    """Copy what differs from node 0's model. Sites whose frozen parameters differ are refused."""
    tensors, buffers = frozen.tensors, admission.saved_buffers(model)
    purpose = f"the copy of {peers.kind} 0's model"
    own = {
        "trained": digest_of(weights := view.spread(view.trained)),
        "buffers": digest(buffers.values()),
        "frozen": frozen.compared(view),
    }
    said = collectives.share_by_name(peers, "the comparison of the models", own)
    first = next(iter(said.values()))
    for who, theirs in said.items():
        differing = [name for name, it in first["frozen"].items() if theirs["frozen"][name] != it]
        refused = [k for k in differing if not tensors[k].requires_grad or is_sharded(tensors[k])]
        if refused and peers.kind == "site":
            raise ValueError(
                f"The sites disagree: the frozen parameter {refused[0]} has other values on "
                f"{who} than on site 0; load the same weights, or use the same seed, on all."
            )
        frozen.copied.update(differing)
    differ = {key for key in own for theirs in said.values() if theirs[key] != first[key]}
    if "trained" in differ:
        collectives.broadcast(peers, purpose, weights)
    others: list[torch.Tensor] = [tensors[name] for name in sorted(frozen.copied)]
    others += buffers.values() if "buffers" in differ else ()
    for dtype in dict.fromkeys(it.dtype for it in others):
        row = TensorRow(it for it in others if it.dtype == dtype)
        collectives.broadcast(peers, purpose, Spread.alone(view.ranks, row))
