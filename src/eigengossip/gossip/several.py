"""Topologies that are to be compared."""

from collections import Counter
from dataclasses import replace

import numpy as np

from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.core import Gossip


def several(topologies: Topology | list[Topology]) -> list[Gossip]:
    """Build one topology or a list of them, and number those that share a name.

    >>> [gossip.name for gossip in several(["ring:4", "ring:4", [[1.0]]])]
    ['ring:4', 'ring:4 (2)', 'matrix']
    """
    listed = isinstance(topologies, list | tuple) and not _is_matrix(topologies)
    gossips, seen = [], Counter[str]()
    for gossip in map(topology, topologies if listed else [topologies]):
        seen[gossip.name] += 1
        count = seen[gossip.name]
        gossips.append(gossip if count == 1 else replace(gossip, name=f"{gossip.name} ({count})"))
    if not gossips:
        raise ValueError("The list of topologies is empty; give at least one, such as ring:64.")
    return gossips


def _is_matrix(rows: list[Topology] | tuple[Topology, ...]) -> bool:
    return bool(rows) and isinstance(rows[0], list | tuple) and np.ndim(rows[0]) == 1
