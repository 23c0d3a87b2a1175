"""Gradient tracking."""

from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm, Round, Rows, State


@dataclass(frozen=True)
class Tracking(Algorithm):
    """Descend along a running estimate of the mean gradient, which heterogeneity cannot bias.

    The corrections always sum to zero. A round sends two vectors.
    """

    label = "tracking"

    def start(self, x: Rows) -> State:
        """Start with each node's own gradient as its estimate."""
        return {"correction": 0 * x}

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        estimate = state["correction"] + gradient
        x, estimate = now.mix(now.descend(x, estimate), estimate)
        return x, {"correction": estimate - gradient}
