"""The output of ``iperf3 -J``, from the client or the server. Nothing here contacts a host."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from eigengossip.gossip.building.raw import Pairs, Record
from eigengossip.gossip.listings.listing import Hosts


def read(tests: list[Mapping[str, Any]]) -> Pairs:
    """Return the rate that the receiver saw in each test, and the least round trip."""
    failed = [test for test in tests if not _succeeded(test)]
    done = [test for test in tests if _succeeded(test)]
    cause = failed and failed[0].get("error", "no connection")
    if not done:
        raise ValueError(f"every test failed: {cause}")
    names = {}
    for start in (test["start"] for test in done):
        if host := start.get("connecting_to", {}).get("host"):
            names[start["connected"][0]["remote_host"]] = host
    ends = [_ends(test["start"], names) for test in done]
    # Machines behind different NATs may have the same private address.
    machines = Counter(local for local, _ in {end[:2] for end in ends if end[1]})
    ends = [(host if host and machines[at] > 1 else at, host, far) for at, host, far in ends]
    records = [
        record
        for test, (local, _, remote) in zip(done, ends, strict=True)
        for record in _records(test, local, remote)
    ]
    hosts = Hosts({local: host for local, host, _ in ends}, frozenset(end[2] for end in ends))
    addresses = {name: address for address, name in names.items()}
    pairs = Pairs.of_records(records).measured_by(hosts, addresses)
    note = f"{len(failed)} of iperf3's {len(tests)} tests failed ({cause}) and were left out."
    return replace(pairs, notes=(note,)) if failed else pairs


def _succeeded(test: Mapping[str, Any]) -> bool:
    return "error" not in test and bool(test["start"].get("connected"))


def _ends(start: Mapping[str, Any], names: Mapping[str, str]) -> tuple[str, str, str]:
    """Return the end that wrote a test, its host name as ``uname`` has it, and the other end."""
    hosts = [start["connected"][0][key] for key in ("local_host", "remote_host")]
    local, remote = (names.get(host, host).removeprefix("::ffff:") for host in hosts)
    return local, "".join(start.get("system_info", "").split()[1:2]), remote


def _records(test: Mapping[str, Any], sender: str, receiver: str) -> Iterator[Record]:
    start, end = test["start"], test["end"]
    if ("accepted_connection" in start) != bool(start.get("test_start", {}).get("reverse")):
        sender, receiver = receiver, sender
    # The mean round trip is that of a full queue. A side that only receives reports none.
    trips = [stream.get("sender", {}).get("min_rtt") for stream in end.get("streams", [])]
    least = {"min_rtt_us": min(filter(None, trips))} if any(trips) else {}
    # A server that only sends does not learn what arrived.
    sums = (
        end[key]["bits_per_second"] for key in ("sum_received", "sum", "sum_sent") if key in end
    )
    yield Record(sender, receiver, {"bits_per_second": next(filter(None, sums), 0), **least})
    if back := end.get("sum_received_bidir_reverse", {}).get("bits_per_second"):
        yield Record(receiver, sender, {"bits_per_second": back})
