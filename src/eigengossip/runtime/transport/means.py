"""The mean of all nodes' rows, in slices that each take the shortest paths to another node.

A node sends about twice its row, where all are placed alike. On a complete graph this is the usual
reduce-scatter and all-gather. If a node is lost, those behind it keep the mean of their own part.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch import Tensor

from eigengossip.core.tensors import empty
from eigengossip.runtime.protocol.directory import shortest_paths
from eigengossip.runtime.transport.collectives import batches, share
from eigengossip.runtime.transport.peers import Peers

#: For each distance from a slice's owner, the slices that pass between this node and each other.
Hops: TypeAlias = dict[int, dict[int, list[int]]]


class Means:
    """The nodes that take part, and the ways between them. All build it together."""

    def __init__(self, peers: Peers, purpose: str) -> None:
        self._peers, self._purpose, self._congestion = peers, purpose, 1.0
        self._parents: Hops = defaultdict(lambda: defaultdict(list))
        self._children: Hops = defaultdict(lambda: defaultdict(list))
        if peers.all_connected:
            self._size, self._depth = peers.size, 1
            self._parents[1] |= {node: [node] for node in peers.others}
            self._children[1] |= {node: [peers.rank] for node in peers.others}
            return
        said = share(peers, purpose, peers.neighbours)
        links = {a: [b for b in own if a in said.get(b, ())] for a, own in said.items()}
        self._size, self._depth = len(links), 0
        # Nodes that a loss has told different things must not take each other's messages.
        self._purpose += f" ({zlib.crc32(repr(links).encode()):x})" * peers.elastic
        self._route(links)

    def batches(self, width: int, itemsize: int) -> list[slice]:
        """Cut a row in the runs that are averaged at once."""
        return batches(width, round(itemsize * self._congestion))

    def __call__(self, x: Tensor) -> Tensor:
        """Return the mean of a row over the living nodes, with the same bits on each."""
        peers, purpose = self._peers, self._purpose
        total = empty(x.shape, x.dtype, peers.device).copy_(x)
        parts, counts = total.view(-1).tensor_split(self._size), [1] * self._size
        for depth in range(self._depth, 0, -1):
            outboxes = {
                node: [*(parts[k] for k in own), total.new_tensor([counts[k] for k in own])]
                for node, own in self._parents[depth].items()
            }
            inboxes = {
                node: [
                    *(empty(parts[k].shape, x.dtype, peers.device) for k in own),
                    total.new_empty(len(own)),
                ]
                for node, own in self._children[depth].items()
            }
            peers.swap(purpose, outboxes, inboxes)
            for node in sorted(inboxes.keys() - peers.lost):
                *means, below = inboxes[node]
                for k, mean, count in zip(
                    self._children[depth][node], means, below.real.tolist(), strict=True
                ):
                    counts[k] += count
                    parts[k].lerp_(mean, count / counts[k])
        for depth in range(1, self._depth + 1):
            peers.swap(
                purpose,
                *(
                    {node: [parts[k] for k in own] for node, own in hops[depth].items()}
                    for hops in (self._children, self._parents)
                ),
            )
        return total.to(x.device)

    def _route(self, links: Mapping[int, Sequence[int]]) -> None:
        me, loads = self._peers.rank, Counter[tuple[int, int]]()
        for k, owner in enumerate(links):
            # Each owner breaks ties in another order, or the lowest nodes would carry the most.
            onward = {a: sorted(own, key=lambda b: (b < owner, b)) for a, own in links.items()}
            depths = {owner: 0}
            for node, parent in shortest_paths(owner, onward.__getitem__).items():
                depths[node] = depth = depths[parent] + 1
                loads[parent, depth] += 1
                if me == node:
                    self._parents[depth][parent].append(k)
                elif me == parent:
                    self._children[depth][node].append(k)
            self._depth = max(self._depth, *depths.values())
        self._congestion = max(1, max(loads.values(), default=0) / self._size)
