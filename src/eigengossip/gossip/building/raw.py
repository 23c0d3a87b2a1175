"""What a user hands over, links or a matrix, and how it becomes a network or a schedule."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Sparse
from eigengossip.gossip.building import matrices
from eigengossip.gossip.listings.columns import Column
from eigengossip.gossip.listings.listing import Hosts, Listing, columns_of
from eigengossip.gossip.listings.site_fields import coordinates_of
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Schedule
from eigengossip.io.tables import folded

READINGS = ("weights", "adjacency", "costs", "edges")
#: The one attribute of a link that is taken as a mixing weight without being asked.
WEIGHT_ATTRIBUTE = "mixing_weight"
_INTEGER = re.compile(r"[-+]?\d+")


@dataclass(frozen=True)
class Reading:
    """How the user wants a source to be interpreted. See `eigengossip.topology`."""

    read_as: str | None = None
    directed: bool | None = None
    signed: bool = False
    repair: bool = False


class Record(NamedTuple):
    """A link from one node to another, with whatever a file says of it."""

    source: str
    target: str
    attributes: Mapping[str, Any]


class Interpretation(NamedTuple):
    """A network still to be weighed, or a finished schedule, with what was assumed on the way."""

    result: Network | Schedule
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Pairs(Listing):
    """A listing that is still to be interpreted, and what was assumed in reading it."""

    directed: bool = False
    notes: tuple[str, ...] = ()

    @classmethod
    def of_graph(cls, graph: Any, labels: bool = False) -> "Pairs":
        """List a NetworkX graph. With ``labels``, nodes are named by their label or name."""
        nodes = in_order(graph)
        if not nodes:
            raise ValueError("The graph has no nodes; add at least one.")
        number = {node: index for index, node in enumerate(nodes)}
        shown: list[Any] = [graph.nodes[node] if labels else {} for node in nodes]
        names = [
            str(of.get("label", of.get("name", node)))
            for node, of in zip(nodes, shown, strict=True)
        ]
        pairs = np.fromiter(((number[u], number[v]) for u, v in graph.edges()), (np.int64, 2))
        attributes = (values for _, _, values in graph.edges(data=True))
        places = (coordinates_of(graph.nodes[node]) for node in nodes)
        sites = {node: place for node, place in enumerate(places) if place}
        return cls(names, pairs, *columns_of(attributes), sites, directed=graph.is_directed())

    @classmethod
    def of_records(cls, records: Sequence[Record], caption: str = "") -> "Pairs":
        """List links that are given one by one. The caption is what a title says of them all."""
        names = in_order(dict.fromkeys(name for record in records for name in record[:2]))
        number = {name: node for node, name in enumerate(names)}
        pairs = np.array([(number[record.source], number[record.target]) for record in records])
        return cls(names, pairs, *columns_of((record.attributes for record in records), caption))

    def measured_by(self, hosts: Hosts, addresses: Mapping[str, str]) -> "Pairs":
        """Add where a tool ran, and the addresses to which it resolved the names of hosts."""
        known = (node for node, name in enumerate(self.names) if name in addresses)
        sites = {node: {"address": addresses[self.names[node]]} for node in known}
        return replace(self, sites=sites, hosts=hosts)

    @cached_property
    def values(self) -> dict[str, Array]:
        """The numbers of each column that has any, in one unit."""
        costs = {name: column.costs() for name, column in self.columns.items()}
        return {name: values for name, values in costs.items() if not np.isnan(values).all()}

    def interpret(self, reading: Reading) -> Interpretation:
        """Return the simple graph, or gossip along one-way arcs, or the listed mixing weights."""
        links = self if self.closed is None else self.rows(~(self.closed | self.blocked))
        n, costs = len(self.names), links.values
        directed = self.directed if reading.directed is None else reading.directed
        if weight := _weight_column(list(costs), reading.read_as):
            return links._as_weights(weight, directed, reading)
        costs = {key: values for key, values in costs.items() if folded(key) != WEIGHT_ATTRIBUTE}
        network = replace(Network.from_links(n, links.pairs, self.names, costs), listing=self)
        notes = self.notes
        if costs:
            notes += (f"Kept as link costs, not used as mixing weights: {', '.join(costs)}.",)
        if directed:
            arcs = sparse.csr_array((np.ones(len(links.pairs), bool), tuple(links.pairs.T)), (n, n))
            if (arcs != arcs.T).nnz:
                note = (
                    "Some links are one-way, so each node splits its value equally among itself "
                    "and its receivers; use directed=False (--undirected) to make them two-way."
                )
                return Interpretation(matrices.from_arcs(arcs, network), (*notes, note))
        return Interpretation(network, notes)

    def _as_weights(self, name: str, directed: bool, reading: Reading) -> Interpretation:
        n, costs = len(self.names), dict(self.values)
        (senders, receivers), weights = self.pairs.T, costs.pop(name)
        if np.isnan(weights).any():
            ends = " and ".join(self.names[node] for node in self.pairs[np.isnan(weights)][0])
            raise ValueError(f"The link between {ends} has no {name}; give it one.")
        if not directed:
            senders, receivers = np.append(senders, receivers), np.append(receivers, senders)
            weights = np.tile(weights, 2)
        entries = np.unique(np.column_stack([receivers, senders, weights]), axis=0)
        at = entries[:, :2].astype(np.int64)
        if len(twice := at[1:][(at[1:] == at[:-1]).all(axis=1)]):
            ends = " and ".join(self.names[node] for node in twice[0])
            raise ValueError(f"The link between {ends} has two different weights; keep one.")
        matrix = matrices.square(sparse.csr_array((entries[:, 2], tuple(at.T)), (n, n)))
        unstated = ~np.isin(np.arange(n), at[at[:, 0] == at[:, 1], 0])
        matrix = matrices.square(matrix + sparse.diags_array((1 - matrix.sum(axis=0)) * unstated))
        cycle = matrices.from_weights(
            [matrix], self.names, signed=reading.signed, repair=reading.repair
        )
        network = Network.from_links(n, self.pairs, self.names, costs)
        note = f"The links' {name} was taken as mixing weights."
        return Interpretation(replace(cycle, network=network), (*self.notes, note))


@dataclass(frozen=True)
class Matrices:
    """One square matrix, or the several of a period, with the nodes' names if there are any.

    ``blank`` is a pair of nodes whose cells were empty in both directions, and now hold 0. A
    table in text also has ``cells``, the one matrix with its units and caption, and ``closed``,
    which marks the cells that say that there is no route.
    """

    arrays: Sequence[Any]
    names: Sequence[str] | None = None
    blank: tuple[int, int] | None = None
    cells: Column | None = None
    closed: Array | None = None
    notes: tuple[str, ...] = ()

    def interpret(self, reading: Reading) -> Interpretation:
        """Take the entries as the user says, or else as they look."""
        kind = reading.read_as
        if kind == "edges":
            raise ValueError("This is a matrix, not a list of edges; leave read_as out.")
        if kind == "weights" or len(self.arrays) > 1:
            kind, squares = "weights", [matrices.square(array) for array in self.arrays]
        else:
            squares = [matrices.square(self.arrays[0], gaps=True)]
            named = self.cells and self.cells.role not in (None, "other")
            kind = kind or (
                "costs" if named or self.closed is not None else _looks_like(squares[0])
            )
        meaning = {"weights": "mixing weights", "adjacency": "adjacency", "costs": "link costs"}
        note = f"The matrix was taken as {meaning[kind]}; read_as (--read-as) can say otherwise."
        notes: tuple[str, ...] = self.notes if reading.read_as else (note, *self.notes)
        if kind == "weights":
            cycle = matrices.from_weights(
                squares, self.names, signed=reading.signed, repair=reading.repair
            )
            return Interpretation(cycle, notes)

        matrix, entries = squares[0], squares[0].tocoo()
        if not reading.read_as:
            remedy = "correct this cost, write 0 for no link, or say what it is with --read-as"
            matrices.refuse_entry(matrix, matrix.data < 0, remedy, self.names)
        if reading.directed is None and ((matrix != 0) != (matrix.T != 0)).nnz:
            notes += (
                "One-way entries were made two-way; use directed=True (--directed) to keep them.",
            )
        names = self.names or [str(node) for node in range(matrix.shape[0])]
        links = self._listed(names, entries, kind == "costs")
        costs = links.values
        result, more = links.interpret(Reading(directed=reading.directed))
        if costs and isinstance(result, Network):
            result = replace(result, blank=self.blank or matrices.blank_pair(self.arrays[0]))
        return Interpretation(result, (*notes, *more[len(costs) :]))

    def _listed(self, names: Sequence[str], entries: Any, costs: bool) -> Pairs:
        pairs = np.column_stack([entries.row, entries.col]).astype(np.int64)
        closed = None
        if self.closed is not None:
            pairs = np.concatenate([pairs, np.argwhere(self.closed)])
            closed = np.arange(len(pairs)) >= entries.nnz
        column = self.cells.at(tuple(pairs.T)) if self.cells else Column("cost", entries.data)
        return Pairs(names, pairs, {column.name: column} if costs else {}, closed)


def _weight_column(names: list[str], read_as: str | None) -> str | None:
    """Return which of the links' numbers is their mixing weight, if any is."""
    by_folded = {folded(name): name for name in names}
    if read_as != "weights":
        return None if read_as else by_folded.get(WEIGHT_ATTRIBUTE)
    only = names[0] if len(names) == 1 else None
    if name := by_folded.get(WEIGHT_ATTRIBUTE) or by_folded.get("weight") or only:
        return name
    raise ValueError(f"To read links as weights, give each a number called {WEIGHT_ATTRIBUTE}.")


def _looks_like(matrix: Sparse) -> str:
    if np.all(matrix.data == 1):
        return "adjacency"
    fractions = (
        np.abs(matrix.data).max() <= 1 and 2 * np.count_nonzero(matrix.diagonal()) > matrix.shape[0]
    )
    # Broken weights must be refused as such, not quietly replaced by Metropolis weights.
    return "weights" if fractions or matrices.nearly_stochastic(matrix) else "costs"


def in_order(nodes: Iterable[Hashable]) -> list[Any]:
    """Order nodes by value if all are integers, however spelt, and leave them as given if not."""
    listed: list[Any] = list(nodes)
    if all(_INTEGER.fullmatch(str(node)) for node in listed):
        listed.sort(key=int)
    return listed
