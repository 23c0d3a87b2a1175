"""Exact diffusion."""

from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm, require_static
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class ExactDiffusion(Algorithm):
    """Add back what gossip did in the last round, which removes the bias of heterogeneity.

    It sends one vector. Mixing with ``(I + W) / 2`` keeps it stable for negative eigenvalues.
    """

    label = "exact-diffusion"
    elementwise = True
    needs_every_node = corrects_drift = True
    refuses = dict.fromkeys(
        ("every", "delay", "fragments", "outer"),
        "its correction undoes the last round's gossip (tracking does not need that)",
    )

    def gossip(self, given: Gossip) -> Gossip:
        """Accept static symmetric gossip."""
        require_static(self, super().gossip(given), "its correction assumes the last round's")
        if not given.symmetric:
            raise ValueError(
                f"{self.name} can diverge unless W is symmetric, and {given.name} is directed; "
                "use the algorithm tracking, or make the links two-way (--undirected)."
            )
        return given

    def start(self, x: Rows) -> State:
        """Start without a correction."""
        return {"correction": 0 * x}

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        adapted = now.descend(x, gradient)
        # Taken as x - adapted, the corrections would gather rounding errors and carry the mean off.
        correction = state["correction"] + now.correction(adapted + state["correction"]) / 2
        return adapted + correction, {"correction": correction}
