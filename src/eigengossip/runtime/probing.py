"""Measuring what the time model needs to know of the links between ranks or sites."""

import socket
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from itertools import combinations
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import torch

from eigengossip.core.limits import number, whole
from eigengossip.core.striping import DIALS_OUT, STRIPE
from eigengossip.core.tensors import require_device
from eigengossip.gossip.network import Network
from eigengossip.io.files import PathLike, write_csv
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.membership.launch import START_TIMEOUT, TIMEOUT, join
from eigengossip.runtime.network.addresses import Sites, sites_of
from eigengossip.runtime.network.descriptors import can_use_bbr
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.sites.start import Place, job_of, start_site
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import Alone, Peers

_PINGS, _REPEATS = 5, 3
_MARKS = "the start of a bandwidth test", "the end of a bandwidth test"
_MBIT = 125_000  # bytes
_LEAST_BYTES, _MOST_BYTES = 2**18, 2**26
_ROUND_TRIPS = 3  # that a test must outlast, for TCP to have found the link's rate
_BURST, _MOST_GAIN = 0.03, 4  # its seconds, and the factor by which it may raise a rate
_IP_MTU = 14  # Linux's option
_WINDOW_SHARE = 0.7  # of a send buffer, which also holds the kernel's own records
#: For each partner of a node, the one-way milliseconds and the Mbit/s of the way there.
Partners: TypeAlias = dict[int, tuple[float, float]]


class Measurement(NamedTuple):
    """An estimate for two nodes: half the median round trip, and the rate of the slower way."""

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
    listen: str | None = None,
    job: str | None = None,
    no_route: Iterable[Sequence[int]] = (),
) -> list[Measurement]:
    """Measure all pairs of ranks, and return the links on each. All ranks call it.

    The pairs take ``n`` turns, in each of which every rank has one partner, as in gossip.

    Parameters
    ----------
    out
        A CSV file for rank 0 to write, which `eigengossip.plan` and the designs read.
    seconds
        The message that measures a bandwidth grows until it takes this long and three round trips,
        or has 64 MiB.
    device, timeout
        As for `join`.
    site, sites, listen, job
        As for `GossipOptimizer`, to measure between sites instead, with the streams that training
        would use. Each is one process, connects to all others, and writes the file. That has a row
        for each direction, with the sender's uplink, its TCP settings and its device's memory.
        Two sites that only dial out are measured through their relay.
    no_route
        Pairs of sites, by their numbers, that cannot reach each other.
    """
    number("seconds", seconds, positive=True)
    if out is not None and Path(out).suffix.lower() != ".csv":
        raise ValueError(f"A probe writes a table; end {out} in .csv.")
    peers: Peers
    wait, facts = timeout or TIMEOUT, Facts()
    missing = sorted({tuple(sorted(pair)) for pair in no_route})
    if places := sites_of(site, sites, listen, job):
        facts.state("the pairs with no route", str(missing))
        facts.state("the job's name", places.job)
        facts.state("the number of sites", len(places.addresses))
        pairs, place = _routes(len(places.addresses), missing), Place(places, Alone())
        device = require_device(device)
        peers = start_site(place, job_of(place, pairs, None, facts, wait), _MOST_BYTES)
        peers.connect(timeout or START_TIMEOUT)
        peers.timeout, peers.device = wait, device
    elif missing:
        raise ValueError("The ranks of a process group all connect; no_route is for sites.")
    else:
        peers = Peers(None, join(device, timeout=wait), wait)
    with closing(peers):
        own = _measure_pairs(peers, seconds, missing)
        said = share(peers, "the probe", own)
        ways = {(a, b): it for a, partners in said.items() for b, it in partners.items()}
        links = [
            Measurement(a, b, ms, min(mbit, ways[b, a][1]))
            for (a, b), (ms, mbit) in sorted(ways.items())
            if a < b
        ]
        header: Sequence[str] = Measurement._fields
        rows: Sequence[Sequence[Any]] = links
        if places:
            described = share(peers, "the probe of the sites", _site(peers, places, own, seconds))
            ways |= {way: ["no route", ""] for a, b in missing for way in ((a, b), (b, a))}
            header = *header, *described[0]
            rows = [[a, b, *it, *described[a].values()] for (a, b), it in sorted(ways.items())]
    if out is not None and peers.leads:
        write_csv(out, header, rows)
    return links


def _routes(n: int, missing: list[tuple[int, ...]]) -> list[tuple[int, int]]:
    for pair in missing:
        if len({whole("A site with no route", site, 0, n - 1) for site in pair}) != 2:
            raise ValueError(f"No route is between two sites, not {pair}; give two numbers.")
    pairs = [it for it in combinations(range(n), 2) if it not in missing]
    if not Network.from_links(n, pairs).connected:
        raise ValueError("Those pairs with no route split the sites; probe each part on its own.")
    return pairs


def _measure_pairs(peers: Peers, seconds: float, missing: list[tuple[int, ...]]) -> Partners:
    with agreeing(peers, "the start of the probe") as facts:
        facts.state("the time of a test", float(seconds))
        if peers.size < 2:
            raise ValueError(
                "A probe needs two ranks or more; start it with torchrun, or give it sites."
            )
    partners = {}
    for turn in range(peers.size):
        share(peers, f"turn {turn} of the probe")
        partner = (turn - peers.rank) % peers.size
        if partner != peers.rank and tuple(sorted((peers.rank, partner))) not in missing:
            trip = _round_trip(peers, partner)
            for sender in sorted((peers.rank, partner)):
                if sender == partner:
                    _receive(peers, partner)
                else:
                    rate = _bandwidth(peers, partner, trip, seconds) / _MBIT
                    partners[partner] = _rounded(500 * trip), _rounded(rate)
    return partners


def _round_trip(peers: Peers, partner: int) -> float:
    """Bounce a byte. All receives are posted first, so that Gloo's handshake is not timed."""
    byte = _zeros(peers)
    arrivals = [peers.expect("a ping", {partner: [byte.clone()]}) for _ in range(_PINGS)]
    laps = []
    for arrival in arrivals:
        start, departure = perf_counter(), peers.expect("a ping", {})
        turns = [(departure, {partner: [byte]}), (arrival, {})]
        for transfer, outboxes in turns if peers.rank < partner else reversed(turns):
            peers.finish(peers.send(transfer, outboxes))
        laps.append(perf_counter() - start)
    return median(laps)


def _bandwidth(peers: Peers, partner: int, trip: float, seconds: float) -> float:
    """Return the best rate of a message that grows until it takes long enough, and then repeats.

    On a long link, CUBIC spends much of that time on its own losses, which the time model adds
    again. So it also sends short bursts, which lose nothing and arrive at the link's own rate.
    """
    size, best, wanted, left = _LEAST_BYTES, 0.0, seconds + _ROUND_TRIPS * trip, _REPEATS
    while left:
        taken = _timed(peers, {partner: size})
        best = max(best, size / max(taken - trip, taken / 4))
        # A size's first tries may be slow only because its streams are new.
        grown = min(_MOST_BYTES, 16 * size, int(wanted * best))
        size, left = (grown, _REPEATS) if grown > 1.25 * size else (size, left - 1)
    if trip > _BURST and not can_use_bbr():
        size = min(STRIPE, int(_BURST * best) + 1)
        burst = median(_timed(peers, {partner: size}) for _ in range(_PINGS)) - trip
        best = max(best, size / max(burst, size / best / _MOST_GAIN))
    _announce(peers, {partner: 0})
    return best


def _uplink(peers: Peers, partners: Partners, seconds: float) -> float:
    """Return the Mbit/s at which this site sends to all its partners at once. Sites take turns."""
    trip = max(ms for ms, _ in partners.values()) / 500
    rates = {site: mbit for site, (_, mbit) in partners.items()}
    span, best = (seconds + _ROUND_TRIPS * trip) / len(rates) ** 0.5, max(rates.values())
    sizes = {site: min(_MOST_BYTES, int(span * mbit * _MBIT) + 1) for site, mbit in rates.items()}
    for sender in range(peers.size):
        if sender == peers.rank:
            taken = _timed(peers, sizes)
            best = max(best, sum(sizes.values()) / max(taken - trip, taken / 4) / _MBIT)
            _announce(peers, dict.fromkeys(sizes, 0))
        elif sender in sizes:
            _receive(peers, sender)
        share(peers, f"the probe of uplink {sender}")
    return _rounded(best)


def _timed(peers: Peers, sizes: dict[int, int]) -> float:
    """Send so many bytes to each node, and return the seconds until all have confirmed."""
    outboxes = {node: [_zeros(peers, size)] for node, size in sizes.items()}
    ready, done = (
        peers.expect(purpose, {node: [_zeros(peers)] for node in sizes}) for purpose in _MARKS
    )
    _announce(peers, sizes)
    peers.finish(peers.send(ready, {}))
    start = perf_counter()
    peers.swap("a bandwidth test", outboxes, {})
    peers.finish(peers.send(done, {}))
    return perf_counter() - start


def _announce(peers: Peers, sizes: dict[int, int]) -> None:
    told = {node: [torch.tensor([size], device=peers.device)] for node, size in sizes.items()}
    peers.swap("the size of a test", told, {})


def _receive(peers: Peers, sender: int) -> None:
    """Answer a sender's `_timed`, until it announces no bytes."""
    size = torch.zeros(1, dtype=torch.int64, device=peers.device)
    while True:
        peers.swap("the size of a test", {}, {sender: [size]})
        if not 0 < int(size) <= _MOST_BYTES:
            return
        test = peers.expect("a bandwidth test", {sender: [_zeros(peers, int(size))]})
        peers.swap(_MARKS[0], {sender: [_zeros(peers)]}, {})
        peers.finish(peers.send(test, {}))
        peers.swap(_MARKS[1], {sender: [_zeros(peers)]}, {})


def _zeros(peers: Peers, size: int = 1) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=peers.device)


def _site(peers: Peers, sites: Sites, partners: Partners, seconds: float) -> dict[str, Any]:
    """Return the columns that describe this site. Linux alone tells its window and packet size."""
    device, window, mtu = peers.device, None, None
    with suppress(OSError, IndexError):
        limits = (Path(f"/proc/sys/net/ipv4/tcp_{way}mem").read_text() for way in "wr")
        window = int(_WINDOW_SHARE * min(int(it.split()[-1]) for it in limits))
        others = [it for site, it in enumerate(sites.addresses) if it and site != sites.own]
        with socket.socket(type=socket.SOCK_DGRAM) as unsent:
            unsent.connect(others[0])
            mtu = unsent.getsockopt(socket.IPPROTO_IP, _IP_MTU)
    on_gpu = device.type == "cuda"
    return {
        "uplink_mbit": _uplink(peers, partners, seconds),
        "window_bytes": window or "",
        "congestion": "bbr" if can_use_bbr() else "cubic",
        "mtu": mtu or "",
        "memory_rate (GB/s)": _rounded(_memory_rate(device) / 1e9),
        "gpu_memory (GB)": _rounded(torch.cuda.mem_get_info(device)[1] / 1e9) if on_gpu else "",
        "address": str(sites.addresses[sites.own] or DIALS_OUT),
        "listen": str(sites.listen or ""),
    }


def _memory_rate(device: torch.device) -> float:
    """Return the bytes a second of one array that a device adds to another."""
    x, y = torch.ones(2, 2**24, device=device)
    laps = []
    for _ in range(5):
        start = perf_counter()
        x.add_(y)[0].item()  # which waits for a GPU
        laps.append(perf_counter() - start)
    return x.nbytes / min(laps)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
