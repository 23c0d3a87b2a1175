"""`Gossip`: the topology that analysis, simulation and training all take."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Indices, Sparse
from eigengossip.core.limits import MAX_SEED, whole
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Bulk, Schedule, Uniform
from eigengossip.gossip.schedules.scripted import Scripted
from eigengossip.gossip.schedules.steps import Steps


@dataclass(frozen=True, eq=False, repr=False)
class Gossip:
    """Who averages with whom, with what weights, in every round.

    Nodes are rows, a round is ``W @ x``, and ``W[i, j]`` weighs what ``i`` receives from ``j``.
    Columns always sum to 1. Build one with `eigengossip.topology`.

    Attributes
    ----------
    name
        What tables and figures call it.
    schedule
        The matrix of each gossip step.
    steps
        How many gossip steps a round takes, and how it combines them.
    local_steps
        Nodes gossip in the last of every ``local_steps`` rounds, and work alone in the others.
    seed
        Selects the draws of a random schedule.
    notes
        What was assumed in building it, in sentences for the user.
    training
        If it comes from a plan, the algorithm, step size and other settings that go with it.

    Examples
    --------
    >>> import eigengossip as eg
    >>> gossip = eg.topology("line:3")
    >>> gossip.n, gossip.period
    (3, 1)
    >>> gossip.matrix().toarray().round(2)
    array([[0.67, 0.33, 0.  ],
           [0.33, 0.33, 0.33],
           [0.  , 0.33, 0.67]])
    """

    name: str
    schedule: Schedule
    steps: Steps = field(default_factory=Steps)
    local_steps: int = 1
    seed: int = 0
    notes: tuple[str, ...] = ()
    training: Mapping[str, Any] = field(default_factory=dict)

    @property
    def network(self) -> Network:
        """The physical links, with the nodes' names and the links' costs."""
        return self.schedule.network

    @property
    def n(self) -> int:
        """The number of nodes."""
        return self.network.n

    @property
    def period(self) -> int | None:
        """The number of rounds after which the matrices repeat: 1 if static, None if random."""
        return None if self.schedule.period is None else self.schedule.period * self.local_steps

    @property
    def symmetric(self) -> bool:
        """Whether every round's matrix is symmetric."""
        return self.schedule.symmetric

    @property
    def doubly_stochastic(self) -> bool:
        """Whether rows sum to 1 too. If not, the gossip is valid for push-sum only."""
        return self.schedule.doubly_stochastic

    @property
    def connected(self) -> bool:
        """Whether every node hears from every other, sooner or later."""
        return self.schedule.connected

    def training_for(self, model: str | None, data: str | None) -> Mapping[str, Any]:
        """Return `training`, or only its algorithm if it was tuned on a stand-in for this model."""
        own, asked = self.training, {"model": model, "data": data}
        if own.get("stand_in") and any(it not in (None, own.get(key)) for key, it in asked.items()):
            return {key: own[key] for key in own.keys() & {"algorithm"}}
        return own

    def matrix(self, t: int = 0) -> Sparse:
        """Return W for round ``t``, counted from 0, as a SciPy sparse array."""
        return self.mixing(whole("t", t, 0)).matrix()

    def mixing(self, t: int = 0) -> Mixing:
        """Return W for round ``t`` with its structure kept, to be applied as ``W @ x``."""
        turn, phase = divmod(t, self.local_steps)
        if phase < self.local_steps - 1:
            return self.identity
        return self.schedule.mixing(turn, self.seed) if self.steps.single else self._polynomial

    def components(self) -> Indices:
        """Return the component of each node, numbered from the largest down.

        Nodes share a component if each hears from the other, sooner or later.
        """
        if self.connected:
            return np.zeros(self.n, np.int64)
        labels = self.schedule.components()
        return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]

    def reseeded(self, seed: int) -> "Gossip":
        """Return the same gossip with other draws, if it is random."""
        return self if self.period else replace(self, seed=whole("seed", seed, 0, 2 * MAX_SEED))

    @cached_property
    def identity(self) -> Mixing:
        """The matrix of a round in which nodes work alone."""
        return Mixing.of(sparse.eye_array(self.n, format="csr"))

    @cached_property
    def _polynomial(self) -> Mixing:
        if isinstance(self.schedule, Uniform) and self.network.complete:
            share = self.steps.rates(np.array([self.n * self.schedule.weight]))
            return Mixing.averaging(self.n, float(share[0]))
        if isinstance(flat := self.schedule, Bulk):
            slowest, bulk = self.steps.rates(np.array([flat.slowest_rate, flat.bulk_rate]))
            return replace(flat, slowest_rate=slowest, bulk_rate=bulk).mixing(0, 0)
        return Mixing.of(self.steps.matrix(self.schedule.mixing(0, self.seed).matrix()))

    def __repr__(self) -> str:
        scripted = isinstance(self.schedule, Scripted)
        timing = {None: "no period" if scripted else "random", 1: "static"}.get(
            self.period, f"period {self.period}"
        )
        direction = "" if self.symmetric else ", directed"
        size = f"{self.n} nodes, {self.network.link_count} links"
        return f"Gossip({self.name!r}: {size}, {timing}{direction})"
