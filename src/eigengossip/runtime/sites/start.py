"""Setting the ranks of a site up, and starting its network."""

import os
import socket
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
import torch.distributed as dist

from eigengossip.core.tensors import CPU
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import Pair, pair, weighted_pairs
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.network.addresses import Address, Sites, listening_at
from eigengossip.runtime.network.key import Key, key_in_use
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.protocol.facts import OF_THE_GOSSIP, Facts
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.standing import Standing
from eigengossip.runtime.protocol.state import PATIENCE, Job
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import Alone, Peers

P = TypeVar("P", bound=SitePeers)
#: The seconds of silence after which a site of an elastic job is declared dead, by default.
HEARTBEAT_TIMEOUT = 15.0
_FOREVER = 1e7  # seconds, for the ranks of a site, whose first may wait for long
_SPARE_BYTES = 2**26  # by which a payload may exceed what the model accounts for
_GROUPS = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]()  # by the group they are in
_EARLIER_JOBS = deque[str](maxlen=8)


class Place(NamedTuple):
    """A site with its connected ranks. A rank of a process group has a key and a socket already."""

    sites: Sites
    ranks: Peers
    key: Key | None = None
    listener: socket.socket | None = None


def roll_call(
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
    nodes = dict(zip(everyone, share(ranks, "the roll call", sites.own).values(), strict=True))
    for site in sorted(set(nodes.values())):  # All ranks take part in making each group.
        own = _peers_of([rank for rank in nodes if nodes[rank] == site], group, timeout)
        ranks = own if site == sites.own else ranks
    return Place(sites, ranks), nodes


def as_site(ranks: Peers) -> Place:
    """Give each rank of a process group an address and a fresh key, so that it needs it no more."""
    listener = listening_at(Address(_rank_host(), 0))
    own = [*listener.getsockname()[:2], Key.fresh().text]
    said = list(share(ranks, "the start-up check", own).values())
    sites = Sites(ranks.rank, tuple(Address(host, port) for host, port, _ in said))
    return Place(sites, ranks, Key(said[0][2]), listener)


def connected_peers(
    place: Place,
    pairs: Iterable[Pair],
    facts: Facts,
    device: torch.device,
    *,
    most_bytes: int,
    timeout: float,
    start_timeout: float,
    gossip: Gossip | None,
) -> SitePeers:
    """Return the peers of a job that needs every site, once the neighbours have come."""
    job = _job(place, pairs, gossip, facts, timeout)
    peers = _started(SitePeers, place, job, "", most_bytes, device)
    # The first rank knows better who is late, and the others hear from it.
    place.ranks.timeout = _FOREVER if place.ranks.rank else timeout
    peers.timeout = start_timeout
    with peers.closing_on_error():
        peers.connect(start_timeout)
        with agreeing(peers, "the start"):
            pass
    peers.lineage = f"{job.founding}-{peers.salt[:12]}"
    return peers


def elastic_peers(
    place: Place,
    gossip: Gossip,
    facts: Facts,
    *,
    origin: str,
    most_bytes: int,
    timeout: float | None,
    **policy: Any,
) -> ElasticPeers:
    """Return the peers of a site whose model has some digest, and start to look for them."""
    job = _job(place, weighted_pairs(gossip), gossip, facts, timeout or HEARTBEAT_TIMEOUT)
    job = replace(job, elastic=True, **policy)
    if job.survive and job.kind == "site" and job.roster.document:
        job = replace(job, core=(core := facts.without(OF_THE_GOSSIP)))
        core.state("the topology", gossip.name, gossip.steps.count, gossip.local_steps)
    peers = _started(ElasticPeers, place, job, origin, most_bytes, CPU)
    peers.standing, peers.by_clock = _fresh(job, origin), job.by_clock
    place.ranks.timeout, peers.timeout = _FOREVER, PATIENCE * job.timeout
    return peers


def _job(
    place: Place, pairs: Iterable[Pair], gossip: Gossip | None, facts: Facts, timeout: float
) -> Job:
    addresses = tuple(str(it or "") for it in place.sites.addresses)
    links = tuple(sorted({pair(a, b) for a, b in pairs}))
    return Job(
        site=place.sites.own,
        roster=Roster.of(addresses, links, gossip) if gossip else Roster(addresses, links),
        facts=facts,
        timeout=timeout,
        earlier=tuple(_EARLIER_JOBS),
        kind="rank" if place.listener else "site",
    )


def _fresh(job: Job, origin: str) -> Standing:
    return Standing(0, 0, job.site, frozenset(range(job.layout.n)), origin=origin)


def _started(
    kind: type[P], place: Place, job: Job, origin: str, most_bytes: int, device: torch.device
) -> P:
    """Start the first rank's network, if the site's ranks mean the same job."""
    network = None
    ranks = place.ranks if job.kind == "site" else Alone()
    with agreeing(ranks, "the start-up check") as stated:
        stated |= job.facts
    with agreeing(ranks, "the start of the network"):
        if ranks.rank == 0:
            key, listener = place.key or key_in_use(), place.listener or place.sites.listener()
            own = _fresh(job, origin), key, listener, most_bytes + _SPARE_BYTES
            network = NetworkThread(job, *own)
    peers = kind(job, place.ranks, network, device)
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
