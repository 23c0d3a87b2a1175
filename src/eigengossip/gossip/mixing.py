"""One round's mixing matrix, with its structure kept."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.core.limits import require_memory
from eigengossip.gossip.network import strengths, symmetric_matrix

#: How far a sum of weights may be from 1, or a weight from its mirror image, through rounding.
TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Mixing:
    """The matrix ``W = direct + left @ right.T``.

    The low-rank part lets a complete graph mix in ``O(n d)``. Its factors have shape
    ``(n, rank)``, and most matrices have rank 0.
    """

    direct: Sparse
    left: Array
    right: Array

    @classmethod
    def of(cls, matrix: Sparse) -> "Mixing":
        """Wrap a sparse matrix."""
        none = np.empty((matrix.shape[0], 0))
        return cls(matrix, none, none)

    @classmethod
    def from_links(cls, n: int, links: Indices, weights: ArrayLike) -> "Mixing":
        """Give each link a weight, and each node the rest of its row."""
        weights = np.broadcast_to(np.asarray(weights, float), len(links))
        own = 1 - strengths(n, links, weights)
        return cls.of(symmetric_matrix(links, weights, np.where(np.abs(own) < TOLERANCE, 0, own)))

    @classmethod
    def averaging(cls, n: int, share: float) -> "Mixing":
        """Move every node a share of the way to the mean of all."""
        kept = 0.0 if abs(1 - share) < TOLERANCE else 1 - share
        require_memory(50 * n, f"Mixing {n:,} nodes", "use a smaller topology")
        direct = kept * sparse.eye_array(n, format="csr")
        direct.eliminate_zeros()
        return cls(direct, np.ones((n, 1)), np.full((n, 1), (1 - kept) / n))

    @property
    def n(self) -> int:
        """The number of nodes."""
        return self.direct.shape[0]

    @property
    def rank(self) -> int:
        """The rank of the low-rank part."""
        return self.left.shape[1]

    def __matmul__(self, x: Array) -> Array:
        mixed = self.direct @ x
        if self.rank:
            mixed += self.left @ (self.right.T @ x)
        return mixed

    def transposed(self) -> "Mixing":
        """Return ``W'``."""
        return Mixing(self.direct.T.tocsr(), self.right, self.left)

    def astype(self, dtype: np.dtype[np.floating]) -> "Mixing":
        """Return the matrix in another precision."""
        return Mixing(self.direct.astype(dtype), self.left.astype(dtype), self.right.astype(dtype))

    def matrix(self) -> Sparse:
        """Return a new sparse array that holds every entry."""
        if not self.rank:
            return self.direct.copy()
        job = f"Writing out a full matrix on {self.n:,} nodes"
        require_memory(50 * self.n**2, job, "use a smaller topology")
        return sparse.csr_array(self.direct + self.left @ self.right.T)

    @cached_property
    def symmetric(self) -> bool:
        """Whether ``W = W'``."""
        if self.rank:
            probe = np.sin(np.arange(1.0, self.n + 1) ** 2)
            return bool(np.abs(self @ probe - self.transposed() @ probe).max() <= TOLERANCE)
        return bool(np.abs((self.direct - self.direct.T).data).max(initial=0) <= TOLERANCE)

    @cached_property
    def doubly_stochastic(self) -> bool:
        """Whether rows sum to 1. Columns always do."""
        return bool(np.abs(self @ np.ones(self.n) - 1).max() <= 1000 * TOLERANCE)

    def entries(self) -> tuple[Indices, Indices, Array]:
        """Return the receiver, the sender and the weight of each entry. A low rank links all."""
        if self.rank:
            receivers, senders = np.divmod(np.arange(self.n**2), self.n)
            return receivers, senders, self.matrix().toarray().ravel()
        listed = self.direct.sorted_indices().tocoo()
        used = listed.data != 0
        return (
            listed.row[used].astype(np.int64),
            listed.col[used].astype(np.int64),
            listed.data[used],
        )

    def degrees(self) -> tuple[int, int]:
        """Return the number of messages in all, and the most that one node sends or receives."""
        if self.rank:
            linked = int(self.left.any(axis=1).sum())
            return linked * (linked - 1), linked - 1
        receivers, senders = self.direct.nonzero()
        away = receivers != senders
        busiest = (np.bincount(ends[away], minlength=1).max() for ends in (receivers, senders))
        return int(away.sum()), int(max(busiest))
