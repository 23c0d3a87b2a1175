"""The spanning tree along which all nodes agree on something."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tree:
    """The parent of each node but the root."""

    parents: dict[int, int]

    @classmethod
    def binomial(cls, n: int) -> "Tree":
        """Return the tree in which the nodes that have a value double at each step."""
        return cls({node: node - 2 ** (node.bit_length() - 1) for node in range(1, n)})

    def above(self, node: int) -> list[int]:
        """Return a node's parent in a list, which is empty for the root."""
        return [self.parents[node]] if node in self.parents else []

    def children(self, node: int) -> list[int]:
        """Return the nodes whose parent it is."""
        return sorted(child for child, parent in self.parents.items() if parent == node)

    def below(self, node: int) -> list[int]:
        """Return a node and all its descendants."""
        return [node, *(each for child in self.children(node) for each in self.below(child))]
