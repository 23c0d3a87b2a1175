"""The lines that start a plan's job at each site."""

import re
import shlex
import unicodedata
from collections.abc import Sequence

from eigengossip.timing.links import Links, Site

_PORT = 29400


def commands(
    links: Links, job: Sequence[str] | None, order: Sequence[int] | None, *, ddp: bool = False
) -> list[tuple[str, str]]:
    """Return where to run what.

    ``job`` has the arguments of ``eigengossip``, or is None for the user's own script. With an
    ``order``, the sites take those ranks in one process group, in which only ``ddp`` has
    several for a site.
    """
    places = list(map(_address, links.sites))
    program = shlex.join(["-m", "eigengossip", *job]) if job else "train.py"
    if order is not None:
        host, _, port = places[order[0]].rpartition(":")
        start = f"torchrun --nnodes {links.n} --master-addr {shlex.quote(host.strip('[]'))}"
        start += f" --master-port {port} --nproc-per-node"
        return [
            (site.name, f"{start} {site.ranks if ddp else 1} --node-rank {rank} {program}")
            for rank, site in enumerate(links.sites[node] for node in order)
        ]
    lines = [("Every site", "export EIGENGOSSIP_SITES=" + shlex.quote(",".join(places)))]
    for number, site in enumerate(links.sites):
        own = f"eigengossip launch --ranks {site.ranks}" if site.ranks > 1 else "python"
        line = shlex.join(["eigengossip", *job]) if job else f"{own} {program}"
        listen = f" EIGENGOSSIP_LISTEN={shlex.quote(site.listen)}" if site.listen else ""
        lines.append((site.name, f"EIGENGOSSIP_SITE={number}{listen} {line}"))
    return lines


def advice(links: Links, *, group: bool) -> list[str]:
    """Return what must be done before the `commands` are run."""
    key = (
        "Give all sites one key: run `eigengossip key` at one, and at the others set "
        "EIGENGOSSIP_KEY to what it prints."
    )
    trust = "These commands open ports that are not encrypted, so use them inside a VPN."
    unknown = not all(site.address for site in links.sites)
    return [trust if group else key, *["Put each site's address in place of its name."] * unknown]


def _address(site: Site) -> str:
    """Return a site's address, or else its name in the form of one."""
    if not (host := site.address):
        plain = unicodedata.normalize("NFKD", site.name).encode("ascii", "ignore").decode()
        host = re.sub(r"[^a-z0-9.]+", "-", plain.lower()).strip("-.")
        host = host if host and not host.isdecimal() else f"site{host}"
    if site.dials_out or re.fullmatch(r"(\[.*\]|[^:]*):\d+", host):
        return host
    return f"[{host.strip('[]')}]:{_PORT}" if ":" in host else f"{host}:{_PORT}"
