"""Gradient tracking."""

from dataclasses import dataclass
from typing import ClassVar

from scipy import sparse

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.gossip.core import Gossip
from eigengossip.spectral.extremes import oscillates


@dataclass(frozen=True)
class Tracking(Algorithm):
    """Descend along a running estimate of the mean gradient, which heterogeneity cannot bias.

    The corrections always sum to zero. A round sends two vectors.
    """

    label = "tracking"
    elementwise = True
    needs_every_node = corrects_drift = True
    refuses: ClassVar = {"outer": "its estimate of the gradient knows nothing of an outer step"}

    def gossip(self, given: Gossip) -> Gossip:
        """Refuse the eigenvalue -1, along which every step size diverges."""
        steps = super().gossip(given).steps
        if given.period == 1 and given.symmetric and given.connected and not steps.interval:
            mixing, identity = given.schedule.mixing(0, 0), sparse.eye_array(given.n, format="csr")
            if steps.count % 2 and not mixing.rank and oscillates(identity - mixing.direct):
                raise ValueError(
                    f"{self.name} diverges on {given.name}, which has the eigenvalue -1; "
                    "use weights=metropolis or weights=lazy."
                )
        return given

    def start(self, x: Rows) -> State:
        """Start with each node's own gradient as its estimate."""
        return {"correction": 0 * x}

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        estimate = state["correction"] + gradient
        x, estimate = now.mix(now.descend(x, estimate), estimate)
        return x, {"correction": estimate - gradient}
