"""Tools whose output is not read, and could be mistaken for a table of links."""

import re
from pathlib import Path

_PING = "measure with 'ping -c 10 HOST', and save its output below a line such as 'source: oslo'"
_IPERF = "measure with 'iperf3 -c HOST -J > FILE.json'"
_TOOLS = (
    (
        "mtr",
        r'^HOST: .*\bLoss%|^\W?Mtr_Version\b|^MTR\.\d|"mtr":\s*\{\s*"src"|<MTR |My traceroute ',
        _PING,
    ),
    ("traceroute", r"^[ \t]*(traceroute6? to|Tracing route to) \S+ ", _PING),
    (
        "iperf3 without -J",
        r"^(Connecting to host \S+, port|Server listening on) \d|^\[ ID\] Interval .* Bitrate"
        r'|^\{"event":\s*"start"',
        _IPERF,
    ),
    ("iperf", r"^Client connecting to \S+, \w+ port|^\[ ID\] Interval ", _IPERF),
)


def refuse(path: Path, text: str) -> None:
    """Raise ValueError with the command to run instead, if one of them wrote this text."""
    for tool, pattern, remedy in _TOOLS:
        if re.search(pattern, text, re.MULTILINE):
            raise ValueError(f"{path} holds output of {tool}, which is not read; {remedy}.")
