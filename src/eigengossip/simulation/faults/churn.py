"""Who is present in each round of a run, and how those mix."""

from dataclasses import dataclass, field

import numpy as np

from eigengossip.algorithms.traffic import Traffic
from eigengossip.core import draws
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.gossip import repair
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.simulation.faults.settings import Faults


class Churn:
    """The faults of one run, replayed from its seed. Going back a round replays it from 0."""

    def __init__(self, faults: Faults, gossip: Gossip, seed: int) -> None:
        self._faults, self._gossip, self._seed = faults, gossip, seed
        self._stragglers = draws.permutation(gossip.n, seed, Purpose.FAULTS)[: faults.stragglers]
        dense = gossip.network.complete or gossip.schedule.mixing(0, gossip.seed).rank
        self._links = repair.as_links(() if dense else repair.weighted_pairs(gossip))
        self._restart()

    def _restart(self) -> None:
        n = self._gossip.n
        self._present, self._since, self._until = np.ones(n, bool), 0, np.zeros(n)
        self._mixings: dict[int, Mixing] = {}
        self._bridges: list[repair.Pair] | None = None
        self._draw(np.arange(n))

    def present(self, t: int) -> Array:
        """Return whether each node is there in round ``t``. The last to be left stays on."""
        if t < self._since:
            self._restart()
        while (due := self._until.min()) <= t:
            nodes, before = np.flatnonzero(self._until == due), self._present
            self._present = before ^ (self._until == due)
            self._present[nodes[0]] |= not self._present.any()
            self._since, self._mixings, self._bridges = due, {}, None
            self._draw(nodes)
        return self._present

    def idle(self, t: int) -> Indices:
        """Return the nodes that take no step in round ``t``."""
        idle, slowdown = ~self.present(t), self._faults.slowdown
        idle[self._stragglers] |= t // slowdown == (t + 1) // slowdown
        return np.flatnonzero(idle)

    def nearest(self, present: Array) -> Indices:
        """Return each node's nearest present one: the lowest in a tie, or if none is linked."""
        n, (here, there) = len(present), np.vstack([self._links, self._links[:, ::-1]]).T
        found = np.where(present, np.arange(n), n)
        while (next_to := (found[here] == n) & (found[there] < n)).any():
            np.minimum.at(found, here[next_to], found[there[next_to]])
        return np.where(found < n, found, present.argmax())

    def hop(self, t: int, turn: int) -> Mixing:
        """Return the matrix of a turn's physical links, among those present in round ``t``."""
        gossip, present = self._gossip, self.present(t)
        if self._bridges is None:
            kept = self._links[present[self._links].all(axis=1)]
            self._bridges = repair.bridges(gossip.n, kept, repair.across_gaps(self._links, present))
        if turn not in self._mixings:
            left = repair.among(gossip.schedule.mixing(turn, gossip.seed), present)
            self._mixings = self._mixings if gossip.period else {}
            self._mixings[turn] = repair.bridged(left, self._bridges)
        return self._mixings[turn]

    def _draw(self, nodes: Indices) -> None:
        """Decide how long some nodes stay as they now are."""
        up, down = self._faults.uptime or np.inf, self._faults.downtime or np.inf
        chance = 1 / np.where(self._present[nodes], up, down)
        drawn = draws.uniform(self._seed, Purpose.FAULTS, int(self._since), nodes)
        with np.errstate(divide="ignore"):
            self._until[nodes] += 1 + np.floor(np.log(drawn) / np.log1p(-chance))


@dataclass(frozen=True, eq=False)
class ChurnTraffic(Traffic):
    """Traffic among those who are present."""

    churn: Churn = field(kw_only=True)

    def mixing(self, t: int) -> Mixing:
        """Return W for round ``t``, in which an absent node keeps its own row."""
        if (turn := self.turn(t)) is None:
            return self.gossip.identity
        hop, steps = self.churn.hop(t, turn), self.gossip.steps
        return hop if steps.single else Mixing.of(steps.matrix(hop.matrix()))
