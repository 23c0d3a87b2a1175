"""Decentralized SGD, and the baselines that are D-SGD on other gossip."""

from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm, Round, Rows, State
from eigengossip.core.limits import whole
from eigengossip.gossip.build import topology
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class DSGD(Algorithm):
    """The paper's Eq. 2, ``x <- W (x - eta g)``: descend, then average."""

    label = "dsgd"

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        return now.mix(now.descend(x, gradient)), state


@dataclass(frozen=True)
class AllReduce(DSGD):
    """Average all nodes exactly in every round. Of the topology, only its size is used."""

    label = "all-reduce"

    def gossip(self, given: Gossip) -> Gossip:
        """Return the complete graph."""
        return topology(f"complete:{given.n}")

    def messages_per_round(self, gossip: Gossip) -> float:
        """Count what a ring all-reduce sends, which is far less than a model to every node."""
        return 2 * (gossip.n - 1) / gossip.n / gossip.local_steps


@dataclass(frozen=True)
class LocalSGD(AllReduce):
    """Average all nodes exactly in the last of every so many rounds."""

    label = "local-sgd"
    every: int = 10

    def __post_init__(self) -> None:
        whole("every", self.every, 1, 10**6)

    def gossip(self, given: Gossip) -> Gossip:
        """Return the complete graph with local steps."""
        return topology(super().gossip(given), local_steps=self.every)


@dataclass(frozen=True)
class NoCommunication(DSGD):
    """Let every node train alone."""

    label = "no-communication"

    def gossip(self, given: Gossip) -> Gossip:
        """Return the graph without links."""
        return topology(f"isolated:{given.n}")
