"""The nodes' mixes of classes, and what gossip leaves of the differences between them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import MAX_SEED, whole
from eigengossip.design.networks import numbers_of
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.network import Network
from eigengossip.io.files import unguarded
from eigengossip.io.tables import Table, folded, is_number
from eigengossip.problems.linear.problem import LinearProblem
from eigengossip.problems.task import Problem

_NODE_COLUMNS = ("", "node", "nodes", "name", "id", "rank", "client", "worker")


def label_shares(problem: Problem, nodes: int, *, seed: int = 0) -> Array:
    """Return each node's share of each class, as `simulate` partitions them with this seed.

    The problem must be logistic or ridge regression on classes. A neural network on the same data
    and partition gets the same examples.

    Examples
    --------
    >>> import eigengossip as eg
    >>> label_shares(eg.logistic("digits", partition="sorted"), 2).round(1)
    array([[0.2, 0.2, 0.2, 0.2, 0.2, 0. , 0. , 0. , 0. , 0. ],
           [0. , 0. , 0. , 0. , 0. , 0.2, 0.2, 0.2, 0.2, 0.2]])
    """
    if not isinstance(problem, LinearProblem) or problem.dataset.classes is None:
        raise ValueError("Label shares need classes; give logistic(data, partition=...).")
    targets, classes = problem.dataset.train.targets, len(problem.dataset.classes)
    held = problem.partition.split(targets, whole("nodes", nodes), whole("seed", seed, 0, MAX_SEED))
    counts = [np.bincount(targets[held.of(node)], minlength=classes) for node in range(nodes)]
    return np.array(counts) / held.sizes[:, None]


def shares_of(labels: Any, network: Network) -> Array:
    """Return rows that sum to 1, from counts or shares in an array or a table."""
    if isinstance(labels, str | os.PathLike):
        counts = _read(Path(labels).expanduser(), network)
    elif isinstance(labels, Mapping):
        raise ValueError("Give the labels as an array with a row for each node, or as a file.")
    else:
        counts = np.asarray(labels, float)
    if counts.ndim != 2 or len(counts) != network.n:
        raise ValueError(
            f"The labels need a row for each of {network.n} nodes and a column for each class, not "
            f"the shape {counts.shape}."
        )
    sound = (np.isfinite(counts) & (counts >= 0)).all(axis=1) & counts.any(axis=1)
    if not sound.all():
        raise ValueError(
            f"The labels of node {network.name_of(int(sound.argmin()))} must be numbers of at "
            "least 0, and not all 0."
        )
    return counts / counts.sum(axis=1, keepdims=True)


def _read(path: Path, network: Network) -> Array:
    """Read a row for each node, which starts with its name or else stands in its place."""
    table = Table.open(path)
    rows, header = list(table.body()), table.head[-1].cells if table.head else []
    counting = [[str(k + start) for k in range(table.width - 1)] for start in (0, 1, 2)]
    if len(rows) == network.n + 1 and rows[0].cells[1:] in counting:  # classes that are numbers
        header = rows.pop(0).cells
    titled = [k for k, cell in enumerate(header) if folded(cell) in _NODE_COLUMNS]
    width = max(table.width, len(header)) if titled else table.width
    for row in rows:
        if len(row.cells) != width:
            raise table.error(row, f"it has {len(row.cells)} cells, not {width}; fill it in")
    if named := bool(titled) and len(header) == width:
        for row in rows:
            row.cells.insert(0, row.cells.pop(titled[0]))
    named = named or not all(is_number(row.cells[0]) for row in rows)
    if not (named or len(header) == width) and table.numbered and len(rows) > 2:
        raise ValueError(
            f"The first column of {path} could be nodes or a class; add a header that calls it "
            "node, or names the class."
        )
    counts = np.array([[table.number(cell, row) for cell in row.cells[named:]] for row in rows])
    firsts = [unguarded(row.cells[0]) for row in rows]
    if not named or len(rows) != network.n:
        return counts
    nodes = numbers_of(network, firsts)
    if network.names is None and (nodes < 0).all():
        return counts  # The network has no names to match.
    if network.names is None and set(firsts) == {str(k + 1) for k in range(network.n)}:
        nodes = np.array(firsts, int) - 1
    for row, first, node, times in zip(
        rows, firsts, nodes, np.bincount(nodes + 1)[nodes + 1], strict=True
    ):
        if node < 0 or times > 1:
            fault = "is not a node of the network" if node < 0 else "has more than one row"
            raise table.error(row, f"{first or 'an empty name'} {fault}; give each node one row")
    return counts[np.argsort(nodes)]


def label_bias(gossip: Topology, labels: Any) -> float:
    """Return the steady consensus error if each class pulls with a unit vector of its own.

    That is ``|A (I - A)^-1 H|^2 / n``, where H holds the nodes' shares of the classes less
    their mean. The gossip must be static, and the labels are as for `graph`.

    Examples
    --------
    >>> [round(label_bias("ring:4", np.eye(2)[order]), 3) for order in ([0, 0, 1, 1], [0, 1, 0, 1])]
    [0.125, 0.031]
    """
    gossip = topology(gossip)
    if gossip.period != 1 or not gossip.doubly_stochastic:
        raise ValueError(
            f"The label bias is for static, doubly stochastic gossip, not {gossip.name}."
        )
    if not gossip.connected:
        return np.inf
    shares = shares_of(labels, gossip.network)
    n, drift = gossip.n, shares - shares.mean(axis=0)
    bias = np.linalg.solve(np.eye(n) + 1 / n - gossip.matrix().toarray(), drift) - drift
    return float(np.vdot(bias, bias)) / n
