"""The output of ``ping`` and ``ping6`` on Linux, macOS and Windows. No host is contacted."""

import re
from pathlib import Path
from statistics import fmean

from eigengossip.gossip.building.raw import Pairs, Record
from eigengossip.gossip.formats import other_tools
from eigengossip.gossip.listings.listing import Hosts
from eigengossip.io.files import text_of

#: Finds the line with which one run of ping starts.
START = re.compile(
    r"^[ \t]*(?:PING (?P<name>[^\s(]+) ?\((?:\S+ \()?(?P<address>[\da-fA-F.:]+)\)+"
    r"(?: from (?P<source>\S+))?|Pinging (?P<host>\S+)(?: \[(?P<at>\S+)\])? with "
    r"|PING6?\([^)\n]*\) (?P<source6>\S+) --> (?P<address6>\S+))",
    re.MULTILINE,
)
_SOURCE = re.compile(
    r"^[ \t]*(?:(?:\(\S+\) )?\[?[\w.-]+@([\w.-]+)(?=[: \]$#])"  # user@host:~$
    r"|([\w.-]+):\S* [\w.-]+[$#] "  # host:~ user$
    r"|(?:#+ *(?i:from|source):?|(?i:from|source):) *([\w.:-]*\w):?[ \t]*$)",
    re.MULTILINE,
)
_SUMMARY = re.compile(r"--- (\S+) ping6? statistics")
_NUMBER = r"(\d+(?:[.,]\d+)?)"
_MEAN = re.compile(rf"min/avg/max\S* = [\d.,]+/{_NUMBER}/|Average = {_NUMBER} ?ms")
_REPLY = re.compile(rf"time[=<]{_NUMBER} ?ms")
_LOST = re.compile(r"\b100(\.0+)?% (packet )?loss|unreachable|no route to host", re.IGNORECASE)


def read(path: Path) -> Pairs:
    """Return the mean round trip of each run, from the host in the prompt above it."""
    other_tools.refuse(path, text := text_of(path))
    starts, records, addresses = list(START.finditer(text)), [], {}
    prompts = _SOURCE.findall(text, 0, starts[0].start())
    for start, stop in zip(starts, [*(it.start() for it in starts[1:]), len(text)], strict=True):
        output, address = text[start.end() : stop], start["address"] or start["at"]
        if address6 := start["address6"]:  # Only its summary has the name.
            target, address = [*_SUMMARY.findall(output), address6][0], address6
        else:
            target = start["name"] or start["host"]
        source = "".join(prompts[-1]) if prompts else start["source"] or start["source6"]
        prompts += _SOURCE.findall(text, start.end(), stop)
        if not source:
            raise ValueError(
                f"{path} is output of ping that does not name its source; keep the prompt "
                "(user@host:~$ ping ...), or put a line such as 'source: oslo' above it."
            )
        times = ["".join(groups) for groups in _MEAN.findall(output)[:1]] or _REPLY.findall(output)
        if not (times or _LOST.search(output)):
            raise ValueError(f"In {path}, the ping of {target} has no result; run it again.")
        mean = fmean(float(time.replace(",", ".")) for time in times) if times else "no route"
        records.append(Record(source, target, {"rtt_ms": mean}))
        if address:
            addresses[target] = address
    hosts = Hosts({it.source: "" for it in records}, frozenset(it.target for it in records))
    return Pairs.of_records(records).measured_by(hosts, addresses)
