"""Who sends to whom in each round.

The simulator counts bytes by this, real ranks post their messages by it, and the planner times it.
The size of a message is for the algorithm to say, through its `Round`.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.rows import Rows, namespace, zeros
from eigengossip.core.arrays import Array, Indices
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing

_SMALL_BYTES, _QUEUED_BYTES = 2**20, 2**16


class Edges(NamedTuple):
    """The links in use, each as seen from one of its ends. An array on them has a row for each.

    Attributes
    ----------
    rows
        How many nodes are held.
    owners, neighbours, weights
        For each edge: the row that it belongs to, the node at its other end, and its entry of W.
    places, capacity
        Where each comes among all the edges that these nodes ever use, and how many those are.
    """

    rows: int
    owners: Indices
    neighbours: Indices
    weights: Array
    places: Indices
    capacity: int

    def gather(self, x: Rows) -> Rows:
        """Return, for each edge, the row of the node that it belongs to."""
        return x[self.owners]

    def sum(self, values: Rows, *, weighted: bool = False) -> Rows:
        """Return, for each node, the sum over its edges."""
        weights = self.weights if weighted else np.ones(len(self.owners))
        if isinstance(values, np.ndarray):
            places = self.owners, np.arange(len(weights))
            shape = self.rows, len(weights)
            return sparse.csr_array((weights.astype(values.dtype), places), shape) @ values
        terms = values.new_tensor(weights)[:, None] * values
        if self.rows == 1:  # A site's ranks must agree to the bit, which a GPU's atomics do not.
            return terms.sum(0)[None]
        owners = namespace(values).tensor(self.owners, device=values.device)
        return zeros((self.rows, values.shape[1]), values).index_add_(0, owners, terms)


class Route(NamedTuple):
    """A node's part in one gossip step: its own weight, those of its senders, and its receivers."""

    own: float
    senders: dict[int, float]
    receivers: list[int]


@dataclass(frozen=True, eq=False)
class Traffic:
    """Gossip under an algorithm's timing: exchange k, of each fragment, uses its matrix k.

    Attributes
    ----------
    given
        The algorithm's timing. See `timing`.
    reduces
        Whether an exchange is an all-reduce: each node averages a slice, and then hands it out.
    """

    gossip: Gossip
    given: Timing = field(default_factory=Timing)
    reduces: bool = False
    _edges: dict[tuple[int, int | None], Edges] = field(default_factory=dict, init=False)

    @cached_property
    def timing(self) -> Timing:
        """The algorithm's, in which the gossip's local steps are a factor on ``every``."""
        return replace(self.given, every=self.given.every * self.gossip.local_steps)

    @property
    def gap(self) -> int:
        """The rounds from one exchange of a fragment to its next."""
        return self.timing.every

    def turn(self, t: int) -> int | None:
        """Return which matrix of the schedule round ``t`` uses, or None if nothing is sent."""
        if self.timing.starting(t) is None:
            return None
        return t // self.gap % period if (period := self.gossip.schedule.period) else t // self.gap

    def mixing(self, t: int) -> Mixing:
        """Return W for round ``t``, which is the identity between exchanges."""
        if self.timing.starting(t) is None:
            return self.gossip.identity
        return self.gossip.mixing((t // self.gap + 1) * self.gossip.local_steps - 1)

    def hop(self, turn: int) -> Mixing:
        """Return the matrix of the physical links, which a turn applies once for each step."""
        return self.gossip.schedule.mixing(turn, self.gossip.seed)

    def inboxes(self, message_bytes: float, under_way: int = 0) -> int:
        """Return for how many coming exchanges a real rank keeps an inbox open to each sender.

        A sender must hear of the inbox before it sends. A second one hides that latency, and is
        worth its memory if the message is small. If the senders change, it also lets a later one
        crowd out the one that is awaited, so the message must fit the queue of a switch. Exchanges
        that are ``under_way`` hold inboxes too.
        """
        small = _SMALL_BYTES if self.gossip.schedule.period == 1 else _QUEUED_BYTES
        most = 2 if message_bytes <= small else 1
        return min(most, most * self.timing.fragments - under_way)

    def route(self, turn: int | None, node: int) -> Route:
        """Return a node's row and column of a turn's matrix."""
        if turn is None:
            return Route(1.0, {}, [])
        receivers, senders, weights = self.hop(turn).entries()
        row = dict(zip(*(v[receivers == node].tolist() for v in (senders, weights)), strict=True))
        return Route(
            row.pop(node, 0.0), row, receivers[(senders == node) & (receivers != node)].tolist()
        )

    def edges(self, t: int, node: int | None = None) -> Edges:
        """Return the edges of round ``t``: those of one node, or of all."""
        if not (self.gossip.symmetric and self.gossip.steps.single):
            raise ValueError(
                f"Messages on edges need two-way links and one step a round, which "
                f"{self.gossip.name} lacks; use other gossip."
            )
        key = -1 if (turn := self.turn(t)) is None else turn, node
        if key not in self._edges:
            if self.gossip.period is None:
                self._edges.clear()
            self._edges[key] = self._listed(self.mixing(t), node)
        return self._edges[key]

    def _listed(self, mixing: Mixing, node: int | None) -> Edges:
        n, (owners, neighbours, weights) = mixing.n, mixing.entries()
        first, rows = (0, n) if node is None else (node, 1)
        kept = (owners != neighbours) & (first <= owners) & (owners < first + rows)
        start, stop = np.searchsorted(self._all_edges, [n * first, n * (first + rows)]).tolist()
        places = np.searchsorted(self._all_edges, n * owners[kept] + neighbours[kept]) - start
        return Edges(
            rows, owners[kept] - first, neighbours[kept], weights[kept], places, stop - start
        )

    @cached_property
    def _all_edges(self) -> Indices:
        n, links = self.gossip.n, self.gossip.network.links
        return np.sort(np.concatenate([links @ [n, 1], links @ [1, n]]))
