"""Topologies that are to be compared."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse

from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip


def several(topologies: Topology | list[Topology]) -> list[Gossip]:
    """Build one topology, or a list of them, or a dictionary of them by name.

    Those that share a name are numbered.

    >>> [gossip.name for gossip in several(["ring:4", "ring:4", [[1.0]]])]
    ['ring:4', 'ring:4 (2)', 'matrix']
    """
    if isinstance(topologies, Mapping) and not sparse.issparse(topologies):
        topologies = [topology(source, name=str(name)) for name, source in topologies.items()]
    elif isinstance(topologies, Iterator):
        topologies = list(topologies)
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
