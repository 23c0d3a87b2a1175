"""Who is there. Each node floods a record of its own links, as routers do."""

from collections.abc import Iterable
from functools import cached_property
from time import time
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from eigengossip.gossip import repair
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import components
from eigengossip.gossip.repair import Pair, pair
from eigengossip.runtime.transport.tree import Tree


class Record(NamedTuple):
    """What a node tells all others of itself.

    Attributes
    ----------
    life, parent
        A name for its model, which changes whenever that is replaced, and the life it came from.
    connected, accepted
        The nodes to which it has a channel, and the lives of those whose models it mixes with.
    stage, running
        How far its start has come, and whether it has taken a step since.
    meeting, purpose, tree
        The number of its latest collective call, what that is for while it lasts, and the pairs of
        child and parent among those who take part, once they are known.
    """

    node: int
    version: int
    life: str
    parent: str
    connected: list[int]
    accepted: list[str]
    stage: int = 0
    running: bool = False
    meeting: int = 0
    purpose: str = ""
    tree: list[list[int]] | None = None

    @property
    def waits(self) -> bool:
        """Whether it is waiting for the others to come to a collective call."""
        return bool(self.purpose) and self.tree is None


class Layout:
    """The links that a job wants: those of its gossip, and some that reach any separate parts."""

    def __init__(self, gossip: Gossip) -> None:
        self.n, weighted = gossip.n, repair.weighted_pairs(gossip)
        self.parts = components(self.n, links := repair.as_links(weighted))
        joining = repair.bridges(self.n, links, [(0, node) for node in range(1, self.n)])
        self.links = weighted | frozenset(joining)

    def around(self, node: int, present: Iterable[int] | None = None) -> set[int]:
        """Return a node's neighbours, and all that it could reach through those not present."""
        found = {sum(link) - node for link in self.links if node in link}
        if absent := set() if present is None else set(range(self.n)) - set(present):
            inside = [link for link in self.links if absent | {node} >= set(link)]
            found |= _reached(self.n, inside, node) - {node}
        return found


class View:
    """What some records say, to one node."""

    def __init__(self, records: dict[int, Record], own: int, layout: Layout) -> None:
        self.records, self._own, self._layout = records, own, layout

    @cached_property
    def reachable(self) -> set[int]:
        """The nodes to which channels lead."""
        return _reached(self._layout.n, self._channels, self._own)

    @cached_property
    def present(self) -> set[int]:
        """The nodes whose models mix with this one's, sooner or later."""
        return _reached(self._layout.n, self._accepted, self._own)

    @cached_property
    def links(self) -> frozenset[Pair]:
        """Those of the layout that are in use."""
        return self._layout.links & self._accepted

    @cached_property
    def bridges(self) -> list[Pair]:
        """The further links without which the nodes would split."""
        kept = repair.as_links(self.links)
        return repair.bridges(self._layout.n, kept, self._accepted - self.links)

    def tree(self, nodes: set[int]) -> Tree:
        """Return the shortest paths from those of some nodes that can reach this one, to it."""
        parents, layer = dict[int, int](), {self._own}
        while layer:
            found = {
                far: near
                for link in sorted([*self.links, *self.bridges], reverse=True)
                for near, far in (link, link[::-1])
                if near in layer and far in nodes and far not in parents and far != self._own
            }
            parents, layer = parents | found, set(found)
        return Tree(parents)

    @cached_property
    def _channels(self) -> set[Pair]:
        listed = {(it.node, other) for it in self.records.values() for other in it.connected}
        return {pair(a, b) for a, b in listed if (b, a) in listed}

    @cached_property
    def _accepted(self) -> frozenset[Pair]:
        ends = [(self.records[a], self.records[b]) for a, b in self._channels]
        return frozenset(
            (a.node, b.node) for a, b in ends if a.life in b.accepted and b.life in a.accepted
        )


class Roster:
    """The latest record of each node."""

    def __init__(self, node: int, layout: Layout) -> None:
        self.layout = layout
        self.own = Record(node, int(1000 * time()), uuid4().hex, "", [], [])
        self.view = View({node: self.own}, node, layout)

    def change(self, **fields: Any) -> bool:
        """Change this node's record, and return whether that is news."""
        if (changed := self.own._replace(**fields)) == self.own:
            return False
        self.own = changed._replace(version=changed.version + 1)
        self._keep(self.own)
        return True

    def learn(self, record: Record) -> Record | None:
        """Take another's record, and return any that is news to the others.

        One that an earlier process of this node has left is outdone, whatever the clocks say.
        """
        known = self.view.records.get(record.node)
        if record.node == self.own.node:
            if record.version < self.own.version or record == self.own:
                return None
            record = self.own = self.own._replace(version=record.version + 1)
        elif known and record.version <= known.version:
            return None
        self._keep(record)
        return record

    def _keep(self, record: Record) -> None:
        self.view = View(self.view.records | {record.node: record}, self.own.node, self.layout)


def _reached(n: int, links: Iterable[Pair], node: int) -> set[int]:
    labels = components(n, repair.as_links(links))
    return set(np.flatnonzero(labels == labels[node]).tolist())
