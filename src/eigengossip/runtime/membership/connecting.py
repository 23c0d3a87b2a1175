"""Connecting the ranks of a site with each other, and with those of its neighbours."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from time import monotonic, sleep
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_process_group_store

from eigengossip.core import striping
from eigengossip.core.tensors import CPU
from eigengossip.gossip.network import Network
from eigengossip.runtime.membership.addresses import Address, Sites
from eigengossip.runtime.membership.agreement import Facts, agreeing
from eigengossip.runtime.membership.greeting import Neighbour, greet, host_store, reach
from eigengossip.runtime.transport import streams
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import PeerError, Peers
from eigengossip.runtime.transport.site_peers import Link, SitePeers
from eigengossip.runtime.transport.tree import Tree

_ROLL_CALLS: Counter[str] = Counter()  # by process group
_CONNECT_SECONDS = 120.0


def roll_call(sites: Sites, group: dist.ProcessGroup | None, timeout: float) -> dict[int, int]:
    """Return the site of each rank of the process group, by its global rank.

    It goes through the group's store, so nothing is added to the group's own traffic.
    """
    if not dist.is_initialized():
        return {0: sites.own}
    whole: Any = group or dist.group.WORLD
    _ROLL_CALLS[whole.group_name] += 1
    store, ranks = _get_process_group_store(whole), dist.get_process_group_ranks(whole)
    keys = {rank: f"eigengossip/{_ROLL_CALLS[whole.group_name]}/{rank}" for rank in ranks}
    store.set(keys[dist.get_rank()], str(sites.own))
    try:
        store.wait(list(keys.values()), timedelta(seconds=timeout))
    except dist.DistError as error:
        raise PeerError(
            "Not every rank of the process group has built its GossipOptimizer."
        ) from error
    return {rank: int(store.get(key)) for rank, key in keys.items()}


class Site(NamedTuple):
    """A site's connected ranks, its store, the device on which a rank listens, and its facts."""

    ranks: Peers
    store: dist.Store
    card: Any
    facts: Facts


def open_site(sites: Sites, members: list[int], facts: Facts, timeout: float) -> Site:
    """Connect the ranks of this site, given by their global numbers, if they state the same facts.

    Each listens at the site's address if that is its machine's, and otherwise on the interface by
    which it reaches that address.
    """
    rank = members.index(dist.get_rank()) if dist.is_initialized() else 0
    address = sites.addresses[sites.own]
    store = _await_store(address, timeout) if rank else host_store(address)
    card = streams.gloo_device(own_host(address))
    group = streams.gloo_group(dist.PrefixStore("site", store), rank, len(members), card, timeout)
    local = Peers(group, CPU, timeout + 10)  # The first rank knows better who is late.
    facts = Facts(facts)
    facts.state("the list of sites", ", ".join(map(str, sites.addresses)))
    with agreeing(local, "the start-up check") as own:
        own |= facts
    return Site(local, store, card, facts)


def meet(
    sites: Sites,
    members: list[int],
    network: Network,
    facts: Facts,
    device: torch.device,
    timeout: float,
) -> SitePeers:
    """Return the connected neighbours, once they have stated the same facts."""
    local, store, card, facts = open_site(sites, members, facts, timeout)
    tree = Tree.within(network)
    pairs = [*network.links.tolist(), *tree.parents.items()]
    others = sorted({sum(pair) - sites.own for pair in pairs if sites.own in pair})
    with agreeing(local, "the wait for the other sites"):
        met = {} if local.rank else greet(sites, store, others, facts, len(members), timeout)
    told = share(local, "the meeting", met)[0]
    neighbours = {int(site): Neighbour(*said) for site, said in told.items()}
    local.timeout = timeout
    peers = SitePeers(sites.own, tree, local, _connect(sites, local, neighbours, card), device)
    peers.held += [store, card]
    return peers


def _connect(
    sites: Sites, local: Peers, neighbours: dict[int, Neighbour], card: Any
) -> dict[int, Link]:
    """Open all streams side by side, each through the store of the lower of its two sites."""

    def stream(site: int, rank: int, number: int) -> Any:
        first = sites.own < site
        ends = (local.rank, rank) if first else (rank, local.rank)
        try:
            client = reach(sites.addresses[min(site, sites.own)], _CONNECT_SECONDS)
            store = dist.PrefixStore(f"{neighbours[site].name}/{ends}/{number}", client)
            return streams.gloo_group(store, int(not first), 2, card, _CONNECT_SECONDS)
        except (OSError, RuntimeError) as error:
            raise PeerError(
                f"Site {sites.own} has met site {site}, but cannot connect to its rank {rank}; "
                "see its log, and let the two reach each other on all TCP ports.",
                [site],
            ) from error

    distant = [
        site for site, it in neighbours.items() if it.stays_warm and it.round_trip > striping.NEAR
    ]
    with streams.staying_warm(bool(distant)), ThreadPoolExecutor(256) as pool:
        opening = {
            site: {
                rank: [pool.submit(stream, site, rank, k) for k in range(_count(local, it))]
                for rank in range(it.ranks)
                # Two ranks need each other if their shares of a message overlap.
                if local.rank * it.ranks < (rank + 1) * local.size
                and rank * local.size < (local.rank + 1) * it.ranks
            }
            for site, it in sorted(neighbours.items())
        }
    return {
        site: Link(
            ranks=neighbours[site].ranks,
            gauge=streams.Gauge(neighbours[site].round_trip / 2),
            streams={rank: [it.result() for it in futures] for rank, futures in own.items()},
        )
        for site, own in opening.items()
    }


def _count(local: Peers, neighbour: Neighbour) -> int:
    """Return the streams for one pair of ranks, which share those that the link needs."""
    needed = striping.stream_count(neighbour.round_trip, neighbour.stays_warm)
    return -(-needed // max(local.size, neighbour.ranks))


def _await_store(address: Address, timeout: float) -> dist.TCPStore:
    deadline = monotonic() + timeout
    while monotonic() < deadline:
        with suppress(OSError):
            return reach(address, timeout)
        sleep(0.05)
    raise PeerError(f"The first rank of this site did not listen at {address}; see its log.")


def own_host(address: Address) -> str:
    """Return an address's host if that is this machine, or else the interface that leads to it."""
    family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((place[0], 0))
        except OSError:
            probe.connect(place)  # which sends nothing, but picks the interface
        return probe.getsockname()[0]
