"""Reading a network in seconds and bits from whatever describes it, and saying what was assumed."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from eigengossip.core.arrays import Array
from eigengossip.core.limits import number
from eigengossip.core.striping import DIALS_OUT
from eigengossip.design.networks import network_of, plain
from eigengossip.gossip.building.build import Topology
from eigengossip.gossip.network import Network
from eigengossip.io.files import PathLike
from eigengossip.timing import measures, units
from eigengossip.timing.joining import MAX_NODES, Source, joined, sources_of
from eigengossip.timing.measures import SECONDS_A_KM, SECONDS_A_PATH, first_of
from eigengossip.timing.routes import Links, node_called, ways_of
from eigengossip.timing.sites import Fields, Site, amounts, described, kilometres, site_of

__all__ = ["MAX_NODES", "Links", "Site", "read_links"]

_GOODPUT = 0.93  # of an uplink's rate, beside the headers and acknowledgements of TCP over Ethernet
_USUAL_RATE, _USUAL_LATENCY = "1Gbit", 1e-3


def read_links(
    network: Topology | int,
    *,
    latency: float | str | None = None,
    cost: str | None = None,
    latency_unit: str | None = None,
    round_trip: bool | None = None,
    bandwidth: str | None = None,
    bandwidth_unit: str | None = None,
    bandwidth_column: str | None = None,
    sites: PathLike | Mapping[str, Fields] | None = None,
    no_route: Iterable[str | Sequence[str | int]] | None = None,
    egress: float | None = None,
    gpu_memory: float | str | None = None,
) -> Links:
    """Read the latencies and bandwidths of a network, and note what was assumed.

    Parameters
    ----------
    network
        A file, such as `probe` writes, or any other topology; a list of files, which are joined by
        the names of their nodes; or a number of nodes, all linked.
    latency
        The same for every link, such as ``"20ms"``, in place of the network's own.
    cost, bandwidth_column
        The names of the links' latency and of their bandwidth, if the columns leave a doubt. The
        name of a file stands for its one column.
    latency_unit
        Of latencies without one: ``ms``, ``s``, ``us`` or ``km``. By default their name tells, or
        it is ms.
    round_trip
        Whether latencies are there and back. By default, only those named as in ``rtt`` are.
    bandwidth
        The uplink of each node in each direction, such as ``"100Mbit"``. The default is that of
        its fastest link, or 1 Gbit/s.
    bandwidth_unit
        Of the links' own bandwidths, such as ``Mbit``. By default their name or their size tells.
    sites
        A table with a row for each site, or a mapping from its name to a mapping, with any of
        speed, ranks, gpu_memory, uplink, egress, hourly, address, listen, latitude and longitude.
    no_route
        The pairs that cannot talk, each as two names or as ``"A,B"``.
    egress
        Dollars for each GB that a site sends, where no table gives a price.
    gpu_memory
        That of each GPU, such as ``"80GB"``, where no table gives it. A number alone is in GB.

    Examples
    --------
    >>> read_links(3, latency="40ms", round_trip=True).latencies[0]
    array([0.  , 0.02, 0.02])
    """
    table, notes = described(network if isinstance(network, Mapping) and not sites else sites)
    sources = joined(sources_of(network), table)
    name, names = " + ".join(it.name for it in sources), sources[0].listing.names
    n, fields = len(names), _fields_of_sites(sources, table)
    notes += [note for source in sources for note in source.notes]

    named_latency = measures.named(sources, cost)
    named_bandwidth = measures.named(sources, bandwidth_column)
    of_bandwidth = measures.picked(sources, named_bandwidth, named_latency, "bandwidth")
    capacities, on_bandwidths = measures.bandwidths(of_bandwidth, bandwidth_unit, n)
    of_latency, km = [], np.full((n, n), np.nan)
    if latency is None:
        of_latency = measures.picked(
            sources, named_latency, of_bandwidth, "latency", "distance", None
        )
        km = kilometres(names, fields)
    if (cost or latency_unit) and not of_latency:
        raise ValueError("cost and latency_unit describe the links' own latencies; leave them out.")

    reachable = _reachable(sources, no_route)
    linked = _marked(n, [source.listing.pairs for source in sources]) & reachable
    if of_latency or np.isfinite(km[linked]).any():
        seconds, lengths, said = measures.latencies(of_latency, latency_unit, round_trip, n)
        delays, overhead = _own_delays(seconds, lengths, km, linked, said, bool(of_latency))
        linked &= ~(np.isnan(delays) & np.isnan(capacities))
        delays = _with_detours(delays, linked, names, said)
    else:
        if latency is None:
            measures.refuse_unused_columns(sources, of_bandwidth)
        each, note = _uniform_delay(latency, round_trip)
        delays, overhead, said = np.full((n, n), each), 0.0, [note]
    for_all = {} if gpu_memory is None else {"gpu_memory": gpu_memory}
    places = tuple(map(site_of, names, (for_all | own for own in fields)))
    if any(closed := [site.dials_out for site in places]):
        linked, hidden = linked & ~np.outer(closed, closed), compress(names, closed)
        notes.append(
            f"No other site can call {' or '.join(hidden)}. Two such sites talk through one that "
            "listens, whose uplink carries that too. DDP would need a VPN."
        )
    graph = Network.from_links(n, np.argwhere(linked), names)
    if not graph.connected:
        network_of(plain(name, graph), "A plan", MAX_NODES)  # which says where
    rates, on_rates = _rates(np.where(linked, capacities, np.nan), names, fields, bandwidth)
    notes += [*said, *on_bandwidths, *on_rates]
    if not graph.complete:
        notes.append("Between nodes without a link, a message takes the path of least latency.")
    if not reachable.all():
        notes.append(f"There is no route between {_pairs(~reachable, names)}.")
    ways = ways_of(graph)
    return Links(
        name,
        graph,
        delays[ways],
        np.where(np.isnan(capacities), np.inf, capacities)[ways],
        overhead,
        rates,
        tuple(dict.fromkeys(notes)),
        places,
        reachable,
        _prices(sources, amounts(names, fields, "egress"), egress),
    )


def _fields_of_sites(sources: list[Source], table: Mapping[str, Fields]) -> list[dict[str, Any]]:
    """Return what is said of each node. The table of sites has the last word."""
    names = sources[0].listing.names
    fields: list[dict[str, Any]] = [{} for _ in names]
    for source in sources:
        for node, own in source.listing.sites.items():
            fields[node] |= own
    for name, own in table.items():
        fields[node_called(name, names)] |= own
    if all(own.get("address", DIALS_OUT) == DIALS_OUT for own in fields):  # A dash for "unknown"
        return [{key: it for key, it in own.items() if key != "address"} for own in fields]
    return fields


def _reachable(sources: list[Source], no_route: Any) -> Array:
    names = sources[0].listing.names
    given = [no_route] if isinstance(no_route, str) else list(no_route or ())
    if len(given) == 2 and all(str(name) in names for name in given):
        given = [given]
    pairs = np.array([_pair(each, names) for each in given], np.int64).reshape(-1, 2)
    return ~_marked(len(names), [pairs, *(it.listing.pairs[it.listing.blocked] for it in sources)])


def _pair(given: Any, names: Sequence[str]) -> list[int]:
    ends = list(given) if isinstance(given, Iterable) else []
    if isinstance(given, str):  # Names may have commas of their own.
        cuts = [
            [given[:i].strip(), given[i + 1 :].strip()] for i, c in enumerate(given) if c == ","
        ]
        ends = next((cut for cut in cuts if {*cut} <= {*names}), given.split(","))
    if len(ends) != 2 or len({*(nodes := [node_called(end, names) for end in ends])}) != 2:
        raise ValueError(f"{given!r} is not two sites; write a pair with no route as A,B.")
    return nodes


def _marked(n: int, pairs: list[Array]) -> Array:
    marks = np.zeros((n, n), bool)
    marks[tuple(np.concatenate(pairs).T)] = True
    return marks | marks.T


def _pairs(marks: Array, names: Sequence[str]) -> str:
    pairs = [f"{names[i]} and {names[j]}" for i, j in np.argwhere(np.triu(marks))]
    return "; ".join(pairs[:3]) + f"; and {len(pairs) - 3} more pairs" * (len(pairs) > 3)


def _uniform_delay(latency: float | str | None, round_trip: bool | None) -> tuple[float, str]:
    if latency is None and round_trip is not None:
        raise ValueError("There is no latency to call one-way or a round trip; give --latency.")
    if latency is None:
        each, remark = _USUAL_LATENCY, " (assumed; --latency sets it)"
    elif round_trip:
        each, remark = units.seconds("latency", latency) / 2, ", half of the round trip"
    else:
        each, remark = units.seconds("latency", latency), " (--round-trip halves it)"
    return each, f"Every link has a one-way latency of {1000 * each:g} ms{remark}."


def _own_delays(
    seconds: Array, lengths: Array, km: Array, linked: Array, notes: list[str], listed: bool
) -> tuple[Array, float]:
    """Return each way's seconds, from its latency, length or coordinates, and those of a path."""
    n = len(linked)
    if (linked & np.isnan(seconds) & np.isnan(lengths) & np.isfinite(km)).any():
        notes.append(
            "Coordinates give the length of each link without a latency, and "
            f"{measures.DISTANCE_RULE}; --latency sets another."
        )
    if not listed and (unplaced := linked & np.isnan(km)).any():
        km = np.where(unplaced, np.nanmedian(km[linked]), km)
        notes.append(f"{unplaced.sum() // 2} links lack coordinates, and get the median length.")
    travel = SECONDS_A_KM * first_of([lengths, km], n)
    if np.isnan(seconds[linked]).all():
        return travel, SECONDS_A_PATH
    return first_of([seconds, travel + SECONDS_A_PATH], n), 0.0


def _with_detours(delays: Array, linked: Array, names: Sequence[str], notes: list[str]) -> Array:
    """Give each link that has only a bandwidth the latency of the quickest way round."""
    if not (missing := linked & np.isnan(delays)).any():
        return delays
    quickest = shortest_path(sparse.csr_array(np.where(linked & ~missing, delays + 1e-15, 0)))
    if (lost := missing & np.isinf(quickest)).any():
        raise ValueError(
            f"The latency between {_pairs(lost, names)} is missing; give it, spell the names "
            "alike in all files, or set one for all links with --latency."
        )
    notes.append(f"Between {_pairs(missing, names)}, the latency is that of the quickest detour.")
    return np.where(missing, quickest, delays)


def _rates(
    capacities: Array, names: Sequence[str], fields: Sequence[Fields], bandwidth: str | None
) -> tuple[Array, list[str]]:
    """Return each node's uplink: its own, the one for all, as measured, or its fastest link."""
    known = np.where(np.isfinite(capacities), capacities, np.nan)
    fastest = np.fmax.reduce(np.fmax(known, known.T))
    uplink = units.bits_a_second("bandwidth", _USUAL_RATE if bandwidth is None else bandwidth)
    assumed = " (assumed; --bandwidth sets it)" if bandwidth is None else ""
    data = f"of which {_GOODPUT:.0%} carries data"
    for_all = _GOODPUT * uplink, f"an uplink of {units.rate(uplink)} each way{assumed}, {data}"
    choices: list[tuple[Any, str]] = [
        (_GOODPUT * amounts(names, fields, "uplink"), f"its uplink in the table of sites, {data}"),
        *[for_all] * (bandwidth is not None),
        (amounts(names, fields, "goodput"), "its uplink as it was measured"),
        (fastest, "the rate of its fastest link; --bandwidth sets another"),
    ]
    if len(measured := fastest[~np.isnan(fastest)]):
        choices.append((np.median(measured), "the median uplink, as none of its links has a rate"))
    rates, notes = np.full(len(names), np.nan), list[str]()
    for values, what in [*choices, for_all]:
        if (np.isnan(rates) & ~np.isnan(values)).any():
            rates = np.where(np.isnan(rates), values, rates)
            notes.append(f"{'Any other' if notes else 'A'} node's messages share {what}.")
    return rates, notes


def _prices(sources: list[Source], of_sites: Array, egress: float | None) -> Array:
    n = len(of_sites)
    listed = measures.prices(measures.picked(sources, [], [], "price"), n)
    for_all = 0.0 if egress is None else number("egress", egress)
    return first_of([listed, of_sites[:, None], listed.T, for_all], n) * (1 - np.eye(n))
