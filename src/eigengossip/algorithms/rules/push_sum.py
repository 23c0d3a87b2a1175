"""Push-sum, or stochastic gradient push."""

from dataclasses import dataclass
from typing import ClassVar

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class PushSum(Algorithm):
    """Gossip a mass beside the parameters and divide by it, so that only columns need sum to 1.

    On doubly stochastic gossip the mass stays 1, and this is D-SGD.
    """

    label = "push-sum"
    refuses: ClassVar = {
        "fragments": "one mass stands for the whole model",
        "outer": "what it mixes is the model times a mass, which has no anchor",
    }

    def gossip(self, given: Gossip) -> Gossip:
        """Accept gossip under which every node keeps a positive mass."""
        if given.doubly_stochastic:
            return given
        if not given.connected:
            raise ValueError(
                f"{self.name} needs a path from every node to every other, or mass drains away, "
                f"and {given.name} lacks one; add links, or make them two-way (--undirected)."
            )
        for t in range(given.schedule.period or 1):
            matrix = given.schedule.mixing(t, given.seed).matrix()
            if matrix.min() < 0 or matrix.sum(axis=1).min() <= 0:
                raise ValueError(
                    f"{self.name} divides by each node's mass, which {given.name} may bring to 0; "
                    "give every node a self weight above 0, and no weight below."
                )
        return given

    def start(self, x: Rows) -> State:
        """Give every node a mass of 1."""
        return {"mass": 0 * x[:, :1] + 1}

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        total, mass = now.mix(now.descend(state["mass"] * x, gradient), state["mass"])
        return total / mass, {"mass": mass}
