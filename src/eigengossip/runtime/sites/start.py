"""Connecting the ranks of a site to each other, and starting its network."""

import os
import socket
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from eigengossip.core.tensors import CPU
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import pair
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.network.addresses import Address, Sites, listening_at
from eigengossip.runtime.network.key import Key, key_in_use
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.protocol.facts import OF_THE_GOSSIP, Facts
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import Alone, Peers

_SPARE_BYTES = 2**26  # by which a payload may exceed what the model accounts for
_GROUPS = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]()  # by the group they are in
_EARLIER_JOBS = deque[str](maxlen=8)


class Place(NamedTuple):
    """A site whose ranks are connected. One from `as_site` has a key and a socket already."""

    sites: Sites
    ranks: Peers
    key: Key | None = None
    listener: socket.socket | None = None


def join_site(
    sites: Sites, group: dist.ProcessGroup | None, timeout: float
) -> tuple[Place, dict[int, int]]:
    """Return this site, and the site of each rank of the process group by its global rank.

    The ranks get a Gloo group of their own, so nothing is added to the traffic of the user's.
    """
    if sys.platform == "win32":
        raise OSError("Sites do not run on Windows; use WSL, or the ranks of one process group.")
    if not dist.is_initialized():
        return Place(sites, Alone()), {0: sites.own}
    everyone = dist.get_process_group_ranks(group or dist.group.WORLD)
    ranks = _peers_of(everyone, group, timeout)
    said = share(ranks, "the start-up check", sites.own)
    nodes = dict(zip(everyone, said.values(), strict=True))
    for site in sorted(set(nodes.values())):  # All ranks take part in making each group.
        own = _peers_of([rank for rank in nodes if nodes[rank] == site], group, timeout)
        ranks = own if site == sites.own else ranks
    return Place(sites, ranks), nodes


def as_site(ranks: Peers) -> Place:
    """Make each rank of a process group a site of its own, with an address and a fresh key."""
    listener = listening_at(Address(_rank_host(), 0))
    own = [*listener.getsockname()[:2], Key.fresh().text]
    said = list(share(ranks, "the start-up check", own).values())
    sites = Sites(ranks.rank, tuple(Address(host, port) for host, port, _ in said))
    return Place(sites, Alone(ranks.group), Key(said[0][2]), listener)


def job_of(
    place: Place,
    pairs: Iterable[Sequence[int]],
    gossip: Gossip | None,
    facts: Facts,
    timeout: float,
    **policy: Any,
) -> Job:
    """Return what the protocol is told of a job that links some pairs of sites."""
    addresses = tuple(str(it or "") for it in place.sites.addresses)
    links = tuple(sorted({pair(a, b) for a, b in pairs}))
    roster = Roster.of(addresses, links, gossip) if gossip else Roster(addresses, links)
    job = Job(place.sites.own, roster, facts, timeout, **policy)
    job = replace(job, earlier=tuple(_EARLIER_JOBS), kind="rank" if place.listener else "site")
    if gossip and job.survive and job.kind == "site" and roster.document:  # New sites may join.
        job = replace(job, join_facts=(shared := facts.without(OF_THE_GOSSIP)))
        shared.state("the topology", gossip.name, gossip.steps.count, gossip.local_steps)
    return job


def start_site(place: Place, job: Job, most_bytes: int) -> SitePeers:
    """Start the network for messages of up to some size, if the site's ranks mean the same job."""
    network, ranks = None, place.ranks
    with agreeing(ranks, "the start-up check") as stated:
        stated |= job.facts
    with agreeing(ranks, "the start of the network"):
        if ranks.rank == 0:
            key, listener = place.key or key_in_use(), place.listener or place.sites.listener()
            network = NetworkThread(job, job.untrained, key, listener, most_bytes + _SPARE_BYTES)
    peers = (ElasticPeers if job.elastic else SitePeers)(job, ranks, network)
    if network:
        state = network.protocol.state
        peers.on_close.append(lambda: _EARLIER_JOBS.extend([job.digest] * state.own.running))
    return peers


def _peers_of(members: list[int], within: dist.ProcessGroup | None, timeout: float) -> Peers:
    """Return some ranks as a Gloo group, which is made once."""
    made = _GROUPS.setdefault(within or dist.group.WORLD, {})
    if len(members) > 1 and tuple(members) not in made:
        options: dict[str, Any] = {"use_local_synchronization": within is not None}
        try:
            made[tuple(members)] = dist.new_group(
                members, timedelta(seconds=timeout), "gloo", **options
            )
        except RuntimeError as error:
            raise PeerError(
                "The ranks of this site have not all connected. Build a GossipOptimizer on each; "
                "if they are on several machines, set GLOO_SOCKET_IFNAME to their interface."
            ) from error
    if len(members) == 1 or dist.get_rank() not in members:
        return Alone()
    return Peers(made[tuple(members)], CPU, timeout)


def _rank_host() -> str:
    """Return the address at which the other ranks can reach this one."""
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    for found in psutil.net_if_addrs().get(named, ()):
        if found.family in (socket.AF_INET, socket.AF_INET6):
            return found.address
    try:
        host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        family, *_, place = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    except socket.gaierror:  # Gloo falls back on this too.
        return "127.0.0.1"
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)  # which sends nothing, but picks the interface
        return probe.getsockname()[0]
