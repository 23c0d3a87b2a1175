"""What a network's numbers mean in seconds and bits, and which way its messages go."""

import re
from dataclasses import replace

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice, whole
from eigengossip.design.graphs.costs import RATES, cost_name
from eigengossip.design.networks import link_name, network_of
from eigengossip.gossip import graphs
from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.network import Network
from eigengossip.io.tables import folded
from eigengossip.timing import units
from eigengossip.timing.routes import Links
from eigengossip.timing.sites import Site

__all__ = ["MAX_NODES", "Links", "Site", "read_links"]

MAX_NODES = 200
# Marfoq et al.'s (2020) fit of latency to the length of a path.
_SECONDS_A_KM, _SECONDS_A_PATH = 8.5e-6, 0.004
_GOODPUT = 0.93  # of a line's rate, beside the headers and acknowledgements of TCP over Ethernet
_USUAL_RATE, _USUAL_LATENCY = "1Gbit", 1e-3
_ROUND_TRIP = r"\b(avg|mean|min|max|s)?(rtt|ping|round ?trip)"
# The unit that a word in a column's name stands for. The last such word counts.
_SPELT = {
    **{unit: unit for unit in units.TIMES},
    **{"sec": "s", "seconds": "s", "usec": "us", "microseconds": "us"},
    **dict.fromkeys(("km", "distance", "dist", "length"), "km"),
}


def read_links(
    network: Topology | int,
    *,
    latency: float | str | None = None,
    cost: str | None = None,
    latency_unit: str | None = None,
    round_trip: bool | None = None,
    bandwidth: str | None = None,
    bandwidth_unit: str | None = None,
) -> Links:
    """Read the latencies and bandwidths of a network, and note what was assumed.

    Parameters
    ----------
    network
        A file, such as `probe` writes, or any other topology; or a number of nodes, all linked.
    latency
        The same for every link, such as ``"20ms"``, in place of the network's own.
    cost
        The name of the links' latency, if they have several numbers.
    latency_unit
        Of that number: ``ms``, ``s``, ``us`` or ``km``. By default its name tells, or it is ms.
    round_trip
        Whether latencies are there and back. By default, only those named as in ``rtt`` are.
    bandwidth
        The line rate of each node in each direction, such as ``"100Mbit"``. The default is that of
        its fastest link, or 1 Gbit/s.
    bandwidth_unit
        Of the links' own bandwidths, such as ``Mbit``. By default their name or their size tells.

    Examples
    --------
    >>> read_links(3, latency="40ms", round_trip=True).latencies[0]
    array([0.  , 0.02, 0.02])
    """
    if isinstance(network, int) or (isinstance(network, str) and network.strip().isdecimal()):
        n = whole("The number of nodes", int(network), 2, MAX_NODES)
        name, graph, notes = f"{n} nodes", graphs.complete(n), []
    else:
        gossip = topology(network)
        name, graph = gossip.name, network_of(gossip, "A plan", MAX_NODES)
        notes = [f"{name}: {note}" for note in gossip.notes if "as link costs" not in note]
    if latency is None and (cost or any(not re.search(RATES, folded(key)) for key in graph.costs)):
        found = _own_delays(graph, cost_name(graph, cost), latency_unit, round_trip)
    elif cost or latency_unit:
        raise ValueError("cost and latency_unit describe the links' own latencies; leave them out.")
    else:
        found = _uniform_delays(graph, latency, round_trip)
    delays, overhead, on_latency = found
    bandwidths, on_bandwidths = _bandwidths(graph, bandwidth_unit)
    rates, on_rates = _rates(graph, bandwidths, bandwidth)
    notes += [on_latency, *on_bandwidths, on_rates]
    if not graph.complete:
        notes.append("Between nodes without a link, a message takes the path of least latency.")
    n, ways = graph.n, (np.repeat(delays, 2), np.repeat(bandwidths, 2))
    sites = tuple(Site(graph.name_of(node)) for node in range(n))
    pairs = np.ones((n, n), bool), np.zeros((n, n))
    return Links(
        name, replace(graph, costs={}), *ways, overhead, rates, tuple(notes), sites, *pairs
    )


def _uniform_delays(
    network: Network, latency: float | str | None, round_trip: bool | None
) -> tuple[Array, float, str]:
    if latency is None and round_trip is not None:
        raise ValueError("There is no latency to call one-way or a round trip; give --latency.")
    if latency is None:
        each, remark = _USUAL_LATENCY, " (assumed; --latency sets it)"
    elif round_trip:
        each, remark = units.seconds("latency", latency) / 2, ", half of the round trip"
    else:
        each, remark = units.seconds("latency", latency), " (--round-trip halves it)"
    said = f"Every link has a one-way latency of {1000 * each:g} ms{remark}."
    return np.full(network.link_count, each), 0.0, said


def _own_delays(
    network: Network, name: str, unit: str | None, round_trip: bool | None
) -> tuple[Array, float, str]:
    values, named = network.costs[name], [folded(word) for word in units.words(name)]
    subject = "The table's latencies" if name == "cost" else f"The links' {name!r} values"
    unit = unit or next((_SPELT[word] for word in named[::-1] if word in _SPELT), "ms")
    if (unit := choice("latency unit", folded(unit), [*units.TIMES, "km"])) == "km":
        said = (
            f"{subject} are taken as kilometres, and a path as 4 ms plus 8.5 ms for each 1,000 km, "
            "one way; --latency-unit ms changes that."
        )
        return values * _SECONDS_A_KM, _SECONDS_A_PATH, said
    if round_trip is None:
        round_trip = bool(re.search(_ROUND_TRIP, " ".join(named)))
    way, flag = ("round trips, and halved", "one-way") if round_trip else ("one-way", "round-trip")
    said = f"{subject} are taken as {unit}, {way}; --latency-unit and --{flag} change that."
    return values * units.TIMES[unit] / (2 if round_trip else 1), 0.0, said


def _bandwidths(network: Network, unit: str | None) -> tuple[Array, list[str]]:
    names = [name for name in network.costs if re.search(RATES, folded(name))]
    # Topology Zoo has a speed in a unit of each link's own, and the same in bit/s.
    raw = [name for name in names if np.nanmax(network.costs[name], initial=0) >= 1e6]
    if len(names := raw or names) != 1:
        if unit is not None and not names:
            raise ValueError("The links have no bandwidths, so leave bandwidth_unit out.")
        said = f"The links have several bandwidths ({', '.join(names)}), so none is used."
        return np.full(network.link_count, np.inf), [said] * bool(names)
    values = network.costs[name := names[0]]
    if (bad := values <= 0).any():
        raise ValueError(
            f"The {name} of {link_name(network, network.links[bad][0])} is {values[bad][0]:g}; "
            "give a number above 0, or leave it empty."
        )
    if unit is None:
        guess = "bit/s" if raw else "Mbit/s"
        unit = next((word for word in units.words(name) if units.rate_unit(word)), guess)
    size = units.bits_a_second("bandwidth unit", f"1 {unit}")
    said = f"The links' {name!r} values are taken as {unit}; --bandwidth-unit changes that."
    return np.nan_to_num(values * size, nan=np.inf, posinf=np.inf), [said]


def _rates(network: Network, bandwidths: Array, bandwidth: str | None) -> tuple[Array, str]:
    if bandwidth is None and np.isfinite(bandwidths).all():
        fastest = np.zeros(network.n)
        np.maximum.at(fastest, network.links, bandwidths[:, None])
        return (
            fastest,
            "A node's messages share the rate of its fastest link; --bandwidth sets another.",
        )
    line = units.bits_a_second("bandwidth", _USUAL_RATE if bandwidth is None else bandwidth)
    assumed = " (assumed; --bandwidth sets it)" if bandwidth is None else ""
    said = (
        f"A node's messages share a line of {units.rate(line)} each way{assumed}, "
        f"of which {_GOODPUT:.0%} carries data."
    )
    return np.full(network.n, _GOODPUT * line), said
