"""Decentralized SGD in both orders, and the baselines."""

from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm, require_one_step
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.core.limits import whole
from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip


@dataclass(frozen=True)
class DSGD(Algorithm):
    """The paper's Eq. 2, ``x <- W (x - eta g)``: descend, then average."""

    label = "dsgd"
    elementwise = True

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        return now.mix(now.descend(x, gradient)), state


@dataclass(frozen=True)
class Overlap(Algorithm):
    """Average the parameters at which the gradient is taken: ``x <- W x - eta g``.

    A node's message does not depend on its gradient, so the two can be under way together.
    """

    label = "overlap"
    elementwise = True
    refuses = dict.fromkeys(
        ("delay", "fragments", "outer"), "it sends the model from before its step (dsgd takes them)"
    )

    def gossip(self, given: Gossip) -> Gossip:
        """Accept one gossip step a round."""
        return require_one_step(self, super().gossip(given), "send a later step's message ahead")

    def early_message(self, x: Rows) -> Rows:
        """Return the parameters."""
        return x

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        return now.add_correction(now.descend(x, gradient), x), state


class Baseline(Algorithm):
    """A rule on gossip of its own, which takes only its size and local steps from a topology."""


class Reducing(Baseline):
    """A rule whose exchanges are all-reduces."""

    def messages_per_round(self, gossip: Gossip) -> float:
        """Count what a ring all-reduce sends, which is far less than a model to every node."""
        return 2 * (gossip.n - 1) / gossip.n / gossip.local_steps


@dataclass(frozen=True)
class DDP(Reducing):
    """Average the gradients exactly, and then descend. All nodes hold one model."""

    label = "ddp"
    needs_every_node = elementwise = True
    refuses = dict.fromkeys(
        ("every", "outer", "compress", "fragments", "delay"),
        "it averages the gradients of each step (all-reduce averages models, and takes them all)",
    )

    def gossip(self, given: Gossip) -> Gossip:
        """Return the complete graph."""
        return topology(f"complete:{given.n}")

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        return now.descend(x, now.mix(gradient)), state


@dataclass(frozen=True)
class AllReduce(DSGD, Reducing):
    """Average all nodes exactly."""

    label = "all-reduce"

    def gossip(self, given: Gossip) -> Gossip:
        """Return the complete graph."""
        every = given.local_steps
        return topology(f"complete:{given.n}", local_steps=every if every > 1 else None)


@dataclass(frozen=True)
class LocalSGD(AllReduce):
    """All-reduce whose local steps are those of its gossip, so that its noise gain counts them."""

    label = "local-sgd"
    every: int = 10

    def __post_init__(self) -> None:
        whole("every", self.every, 1, 10**6)

    def gossip(self, given: Gossip) -> Gossip:
        """Return the complete graph with local steps."""
        return topology(f"complete:{given.n}", local_steps=self.every)


@dataclass(frozen=True)
class NoCommunication(DSGD, Baseline):
    """Let every node train alone."""

    label = "no-communication"

    def gossip(self, given: Gossip) -> Gossip:
        """Return the graph without links."""
        return topology(f"isolated:{given.n}")
