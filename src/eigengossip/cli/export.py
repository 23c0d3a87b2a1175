"""``eigengossip export``."""

from pathlib import Path
from typing import Annotated

import typer

import eigengossip as eg
from eigengossip.cli.groups import GossipOptions, output, protect
from eigengossip.cli.output import notice


def export(
    topology: Annotated[str, typer.Argument(help="A network file or a spec.", show_default=False)],
    *,
    out: Annotated[Path, output("A .json, .graphml, .mtx or .csv file to write.", "--out", "-o")],
    gossip_options: GossipOptions,
) -> None:
    """Write a topology with its weights. JSON holds any gossip, and the others one matrix.

    Example: `eigengossip export torus:4x4 -o torus.graphml`
    """
    (gossip,) = gossip_options.load([topology])
    protect(topology, out)
    eg.save_topology(gossip, out)
    notice(str(out), "Saved")
