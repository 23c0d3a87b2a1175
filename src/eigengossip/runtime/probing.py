"""Measuring the latency and the bandwidth between every two ranks."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist

from eigengossip.core.limits import number
from eigengossip.core.tensors import require_device
from eigengossip.gossip import graphs
from eigengossip.io.files import PathLike, write_csv
from eigengossip.runtime.membership.addresses import sites_of
from eigengossip.runtime.membership.agreement import Facts, agreeing
from eigengossip.runtime.membership.connecting import meet
from eigengossip.runtime.membership.launch import START_TIMEOUT, TIMEOUT, join
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import Peers

_PINGS = 9
_LEAST_BYTES, _MOST_BYTES = 2**16, 2**26


class Measurement(NamedTuple):
    """An estimate for two ranks: half the median round trip, and the rate of a two-way exchange."""

    source: int
    target: int
    one_way_latency_ms: float
    bandwidth_mbit: float


def probe(
    out: PathLike | None = None,
    *,
    seconds: float = 0.5,
    device: str | torch.device = "cpu",
    timeout: float | None = None,
    site: int | None = None,
    sites: str | Sequence[str] | None = None,
) -> list[Measurement]:
    """Measure all pairs of ranks, and return the links on each. All ranks call it.

    The pairs take ``n`` turns, in each of which every rank has one partner, as in gossip.

    Parameters
    ----------
    out
        A CSV file for rank 0 to write, which `eigengossip.plan` and the designs read.
    seconds
        The message that measures a bandwidth grows until it takes this long, or has 64 MiB.
    device, timeout
        As for `join`.
    site, sites
        As for `GossipOptimizer`, to measure between sites instead, with the streams that training
        would use. Each is one process, connects to all others, and writes the file.
    """
    number("seconds", seconds, positive=True)
    peers: Peers
    if places := sites_of(site, sites):
        pairs = graphs.complete(len(places.addresses))
        members = [dist.get_rank() if dist.is_initialized() else 0]
        peers = meet(
            places, members, pairs, Facts(), require_device(device), timeout or START_TIMEOUT
        )
    else:
        peers = Peers(None, join(device, timeout=timeout or TIMEOUT), timeout or TIMEOUT)
    with closing(peers):
        return _probe(peers, out, seconds)


def _probe(peers: Peers, out: PathLike | None, seconds: float) -> list[Measurement]:
    with agreeing(peers, "the start of the probe") as facts:
        facts.state("the time of a test", float(seconds))
        if peers.size < 2:
            raise ValueError(
                "A probe needs two ranks or more; start it with torchrun, or give it sites."
            )
        if out is not None and Path(out).suffix.lower() != ".csv":
            raise ValueError(f"A probe writes a table; end {out} in .csv.")
    own = []
    for turn in range(peers.size):
        share(peers, f"turn {turn} of the probe")
        if (partner := (turn - peers.rank) % peers.size) != peers.rank:
            latency = _round_trip(peers, partner) / 2
            bandwidth = _bandwidth(peers, partner, latency, seconds)
            if peers.rank < partner:
                own.append(
                    [
                        peers.rank,
                        partner,
                        *(float(f"{v:.4g}") for v in (1e3 * latency, bandwidth / 1e6)),
                    ]
                )
    links = sorted(
        Measurement(*row) for rows in share(peers, "the probe", own).values() for row in rows
    )
    if out is not None and peers.leads:
        write_csv(out, Measurement._fields, links)
    return links


def _round_trip(peers: Peers, partner: int) -> float:
    """Bounce a byte. All receives are posted first, so that Gloo's handshake is not timed."""
    byte = torch.zeros(1, dtype=torch.uint8, device=peers.device)
    arrivals = [peers.expect("a ping", {partner: [byte.clone()]}) for _ in range(_PINGS)]
    laps = []
    for arrival in arrivals:
        start, departure = perf_counter(), peers.expect("a ping", {})
        turns = [(departure, {partner: [byte]}), (arrival, {})]
        for transfer, outboxes in turns if peers.rank < partner else reversed(turns):
            peers.finish(peers.send(transfer, outboxes))
        laps.append(perf_counter() - start)
    return median(laps)


def _bandwidth(peers: Peers, partner: int, latency: float, seconds: float) -> float:
    """Return bits a second, from the first size of message that takes long enough."""
    size = _LEAST_BYTES
    while True:
        message = torch.zeros(size, dtype=torch.uint8, device=peers.device)
        transfer = peers.expect("a bandwidth test", {partner: [message.clone()]}, size)
        _longer(peers, partner, 0.0)  # Now both are ready.
        start = perf_counter()
        peers.finish(peers.send(transfer, {partner: [message]}))
        taken = _longer(peers, partner, perf_counter() - start)
        if taken >= seconds + latency or size == _MOST_BYTES:
            return 8 * size / max(taken - latency, taken / 2)
        size = min(_MOST_BYTES, size * (2 if 3 * taken > seconds else 4))


def _longer(peers: Peers, partner: int, seconds: float) -> float:
    own = torch.tensor([seconds], dtype=torch.float64, device=peers.device)
    peers.swap("a bandwidth test", {partner: [own]}, {partner: [theirs := torch.empty_like(own)]})
    return max(seconds, float(theirs))
