"""Which of a job's examples a node takes next.

The job walks through one endless order of the data, in which position p is in lane ``p % lanes``.
The lanes are dealt to the nodes that are there, and each node takes the earliest positions in its
own. Nodes tell each other how far they have come, so a lane that changes hands repeats nothing.
"""

import heapq
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from eigengossip.runtime.monitor import Monitor
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.events import Call
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.messages import READY, Record
from eigengossip.runtime.transport.collectives import share

_LANES, _NODES = 840, 420  # Up to eight nodes, and many larger counts, get equally many.
_PREFIX = "the sampler of "
_OTHER_SPEED = 0.15  # by which a site's speed must change before the lanes are dealt again


def dealt(weights: Mapping[int, float], lanes: int) -> list[int]:
    """Return the node of each lane. Each gets one or more, evenly spread, by its weight.

    >>> dealt({0: 2, 5: 1}, 6)
    [0, 5, 0, 0, 5, 0]
    """
    total = sum(weights.values())
    turns = (
        ((k + 0.5) / max(weight, total / lanes), node)
        for node, weight in weights.items()
        for k in range(math.ceil(lanes * weight / total) + 1)
    )
    return [node for _, node in sorted(turns)[:lanes]]


class Lanes:
    """A node's lanes of the data set of some name. All its ranks make the same calls.

    Attributes
    ----------
    examples
        How many each node that reads this data set takes in a step.
    """

    def __init__(self, node: Node, monitor: Monitor, name: str, examples: int) -> None:
        peers, self._monitor, self._note = node.peers, monitor, (examples, 0.0)
        self._elastic = node.elastic
        count = _LANES * math.ceil(peers.size / _NODES)
        self._name, self._node = f"{_PREFIX}{name} in {count} lanes", peers.rank
        self._next = node.positions.setdefault(self._name, list(range(count)))
        self._weights: Mapping[int, float] = {}
        if not self._elastic:
            said = share(peers, "the split of the data", [self._name, examples])
            self._deal({k: (own, 0) for k, (data, own) in said.items() if data == self._name})
            return
        self._elastic.publish(self._name, self._note)
        self._elastic.call(self._all_have_published)
        node.step_hooks[self._name] = self.refresh
        self.refresh()

    @property
    def position(self) -> int:
        """The next that this node takes."""
        return min(self._next[k] for k in self._own)

    def draw(self, count: int, earliest: int = 0) -> list[int]:
        """Return this node's next positions, in order. It passes over any before the earliest."""
        lanes, found = len(self._next), list[int]()
        heap = [max(self._next[k], earliest + (k - earliest) % lanes) for k in self._own]
        heapq.heapify(heap)
        for _ in range(count):
            found.append(heapq.heapreplace(heap, heap[0] + lanes))
        moved = {position % lanes: position + lanes for position in found}
        self._advance(moved)
        if self._elastic:
            self._elastic.drawn(self._name, moved)
        return found

    def refresh(self) -> None:
        """Hear who is there, and what the others have drawn."""
        if self._elastic:
            news, notes = self._elastic.ask(self._look)
            self._advance(dict(news))
            self._deal(dict(notes))

    def _advance(self, lanes: Mapping[int, int]) -> None:
        for lane, position in lanes.items():
            self._next[lane] = max(self._next[lane], position)

    def _deal(self, notes: Mapping[int, tuple[float, float]]) -> None:
        self.examples = {node: int(examples) for node, (examples, _) in notes.items()}
        usual = np.mean([speed for _, speed in notes.values() if speed] or [1])
        weights = {node: examples * (speed or usual) for node, (examples, speed) in notes.items()}
        if weights != self._weights:
            owners, self._weights = dealt(weights, len(self._next)), weights
            self._own = [lane for lane, node in enumerate(owners) if node == self._node]

    def _look(self, protocol: Protocol) -> list[list[Any]]:
        state, (examples, told), speed = protocol.state, self._note, self._monitor.speed
        if state.job.by_clock and abs(speed - told) > _OTHER_SPEED * told:
            self._note = examples, speed
            state.publish(notes=state.own.notes | {self._name: self._note})
        view = state.directory.view
        others = (view.records[site] for site in sorted(view.reachable))
        there = (it for it in others if it is state.own or not (it.stalled or it.left))
        notes = [(it.site, it.notes[self._name]) for it in there if self._name in it.notes]
        return [list(protocol.positions.news(self._name).items()), notes]

    def _all_have_published(self, protocol: Protocol) -> Call[None]:
        """Wait for the sites that start with this one, unless they go on without a sampler."""
        state, began = protocol.state, protocol.state.now

        def samplers(record: Record) -> int:
            return sum(subject.startswith(_PREFIX) for subject in record.notes)

        def done() -> bool:
            view, own = state.directory.view, state.own
            others = [view.records[site] for site in view.reachable]
            early = (it for it in others if not it.running and it.stage < READY)
            return (
                any(it.running for it in others)
                or all(samplers(it) >= samplers(own) or it.stage > own.stage for it in early)
                or state.now > min(began + state.stall_timeout, state.deadline)
            )

        return protocol.membership.sync_models(done)
