"""The output of ``iperf3 -J``, from the client or the server. Nothing here contacts a host."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from eigengossip.gossip.formats.records import Record, listed
from eigengossip.gossip.raw import Pairs


def is_test(document: Any) -> bool:
    """Return whether a JSON document is the result of one test."""
    return isinstance(document, dict) and {"start", "intervals", "end"} <= document.keys()


def read(tests: list[Mapping[str, Any]]) -> Pairs:
    """Return the rate that the receiver saw in each test, and the least round trip."""
    failed = [test for test in tests if "error" in test or not test["start"].get("connected")]
    done = [test for test in tests if test not in failed]
    cause = failed and failed[0].get("error", "no connection")
    if not done:
        raise ValueError(f"every test failed: {cause}")
    names = {}
    for start in (test["start"] for test in done):
        if host := start.get("connecting_to", {}).get("host"):
            names[start["connected"][0]["remote_host"]] = host
    records = [record for test in done for record in _records(test, names)]
    pairs = listed(records, addresses={name: address for address, name in names.items()})
    note = f"{len(failed)} of iperf3's {len(tests)} tests failed ({cause}) and were left out."
    return replace(pairs, notes=(note,)) if failed else pairs


def _records(test: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[Record]:
    start, end = test["start"], test["end"]
    hosts = [start["connected"][0][key] for key in ("local_host", "remote_host")]
    sender, receiver = (names.get(host, host).removeprefix("::ffff:") for host in hosts)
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
