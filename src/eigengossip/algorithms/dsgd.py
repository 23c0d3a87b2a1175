"""Decentralized SGD, the paper's Eq. 2."""

from collections.abc import Callable
from dataclasses import dataclass

from eigengossip.arrays import Array
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class DSGD:
    """``x <- W (x - eta g)``: descend, then average."""

    name = "dsgd"

    def check(self, gossip: Gossip) -> None:
        """Refuse gossip under which nodes would not approach the minimiser of the mean loss."""
        if not gossip.doubly_stochastic:
            raise ValueError(
                f"D-SGD needs rows that sum to 1, and in {gossip.name} only the columns do, which "
                "suits push-sum; balance the weights, or make the links two-way (--undirected)."
            )

    def step(
        self,
        x: Array,
        gradient: Array,
        descend: Callable[[Array, Array], Array],
        mix: Callable[[Array], Array],
    ) -> Array:
        """Advance one round. ``descend(x, direction)`` is the local update."""
        return mix(descend(x, gradient))
