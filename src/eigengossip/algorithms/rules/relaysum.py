"""RelaySum, which uses nothing that an algorithm of your own could not."""

from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class RelaySum(Algorithm):
    """On a tree, relay to each neighbour the sum of what the others sent (Vogels et al., 2021).

    Every model so reaches every node undiluted, one hop a round. The weights of W play no part.
    """

    label = "relaysum"
    needs_every_node = corrects_drift = True
    refuses = dict.fromkeys(
        ("compress", "delay", "fragments", "outer"), "it relays sums, and mixes no model"
    )

    def gossip(self, given: Gossip) -> Gossip:
        """Accept a static tree."""
        fixed = given.period == given.local_steps and given.symmetric and given.connected
        if not (fixed and given.steps.single and given.network.link_count == given.n - 1):
            raise ValueError(
                f"{self.name} needs a fixed tree, as a sum would go round a cycle for ever, and "
                f"{given.name} is none; use line, star or tree, without steps or drop."
            )
        return given

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        x = now.descend(x, gradient)
        if not now.exchanges:
            return x, state
        edges, heard, totals = now.edges, {}, []
        for key, own in ("models", x), ("counts", 0 * x[:, :1] + 1):
            before = state[key] if state else edges.gather(0 * own)
            heard[key] = now.swap(edges.gather(own + edges.sum(before)) - before)
            totals.append(own + edges.sum(heard[key]))
        return totals[0] / totals[1], heard
