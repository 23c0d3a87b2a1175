"""The spanning tree along which all nodes agree on something."""

from dataclasses import dataclass

from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from eigengossip.gossip.network import Network


@dataclass(frozen=True)
class Tree:
    """The parent of each node but the root."""

    parents: dict[int, int]

    @classmethod
    def binomial(cls, n: int) -> "Tree":
        """Return the tree in which the nodes that have a value double at each step."""
        return cls({node: node - 2 ** (node.bit_length() - 1) for node in range(1, n)})

    @classmethod
    def within(cls, network: Network) -> "Tree":
        """Return the shortest paths to node 0. A part that has none is linked to it."""
        links = coo_array(
            ([1] * network.link_count, network.links.T), (network.n, network.n)
        ).tocsr()
        parents: dict[int, int] = {}
        for root in range(network.n):
            if root not in parents:
                order, before = breadth_first_order(links, root, directed=False)
                parents |= {int(node): max(0, int(before[node])) for node in order}
        del parents[0]
        return cls(parents)

    def above(self, node: int) -> list[int]:
        """Return a node's parent in a list, which is empty for the root."""
        return [self.parents[node]] if node in self.parents else []

    def children(self, node: int) -> list[int]:
        """Return the nodes whose parent it is."""
        return sorted(child for child, parent in self.parents.items() if parent == node)

    def below(self, node: int) -> list[int]:
        """Return a node and all its descendants."""
        return [node, *(each for child in self.children(node) for each in self.below(child))]
