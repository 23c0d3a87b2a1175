"""Setting the ranks of a node up for an elastic job."""

import os
import socket

import psutil

from eigengossip.gossip.core import Gossip
from eigengossip.runtime.elastic.membership import Membership
from eigengossip.runtime.elastic.overlay import Overlay
from eigengossip.runtime.elastic.peers import ElasticPeers
from eigengossip.runtime.elastic.roster import Layout
from eigengossip.runtime.elastic.standing import Standing
from eigengossip.runtime.membership.addresses import Address, Sites
from eigengossip.runtime.membership.agreement import Facts
from eigengossip.runtime.membership.connecting import Site, own_host
from eigengossip.runtime.membership.greeting import host_store
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.transport.streams import gloo_device

#: The seconds of silence after which a node is declared dead, unless the job says otherwise.
HEARTBEAT_TIMEOUT = 15.0
_FOREVER = 1e7  # seconds, for the ranks of a site, whose first may wait for long


def as_sites(ranks: Peers) -> tuple[Sites, Site]:
    """Give each rank of a process group an address, so that it needs the group no more."""
    host = _rank_host()
    store = host_store(Address(host, 0))
    addresses = share(ranks, "the start-up check", [host, store.port]).values()
    (facts := Facts()).state("the job", ranks.salt)
    sites = Sites(ranks.rank, tuple(Address(*it) for it in addresses))
    return sites, Site(ranks, store, gloo_device(host), facts)


def elastic_peers(
    kind: str,
    sites: Sites,
    site: Site,
    gossip: Gossip,
    *,
    origin: str,
    model_bytes: int,
    timeout: float | None,
    survive: bool,
) -> ElasticPeers:
    """Return the peers of a node whose model has some digest, and start to look for them."""
    standing, membership = Standing(0, 0, sites.own, list(range(gossip.n)), origin), None
    if kind == "rank" or site.ranks.rank == 0:
        most = (gossip.n + 16) * model_bytes + 2**26
        overlay = Overlay(sites, site, Layout(gossip), timeout or HEARTBEAT_TIMEOUT, most, kind)
        membership = Membership(overlay, standing, survive=survive)
    site.ranks.timeout = _FOREVER
    return ElasticPeers(kind, sites.own, gossip.n, site.ranks, membership)


def _rank_host() -> str:
    """Return the address at which the other ranks can reach this one."""
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    for found in psutil.net_if_addrs().get(named, ()):
        if found.family in (socket.AF_INET, socket.AF_INET6):
            return found.address
    try:
        return own_host(Address(os.environ.get("MASTER_ADDR") or socket.gethostname(), 1))
    except socket.gaierror:  # Gloo falls back on this too.
        return "127.0.0.1"
