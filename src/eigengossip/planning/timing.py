"""How long a round takes on real ranks, found by following each node's clock."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm, Round
from eigengossip.algorithms.dsgd import AllReduce
from eigengossip.algorithms.names import one_algorithm
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import whole
from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.steps import steps_expected
from eigengossip.planning import units
from eigengossip.planning.links import Links

_SECONDS_A_MESSAGE = 1e-4  # of a node's own time, in Python and Gloo
_CONTENTION = 1.15  # by which TCP streams that share a line fall short of its rate; a fit
_SAMPLE_WIDTH = 2**14  # of the model on which an algorithm's bytes are counted
_TURNS = 48  # of gossip that are timed, after as many to settle


class _Step(NamedTuple):
    """The messages of one gossip step: the latency of each, and the time that it takes to send."""

    receivers: Indices
    senders: Indices
    latencies: Array
    durations: Array

    @classmethod
    def of(cls, links: Links, receivers: Indices, senders: Indices, bits: float) -> "_Step":
        """Messages share equally the lines at both of their ends and each link on the way."""
        n, paths = links.n, links.paths[links.n * senders + receivers]
        out, into = (np.bincount(ends, minlength=n) for ends in (senders, receivers))
        crowding = _load(paths.sum(axis=0)) / np.repeat(links.bandwidths, 2)
        on_the_way = paths.multiply(crowding).max(axis=1).toarray().ravel()
        at_ends = np.maximum(
            (_load(out) / links.rates)[senders], (_load(into) / links.rates)[receivers]
        )
        durations = bits * np.maximum(on_the_way, at_ends) + _SECONDS_A_MESSAGE * out[senders]
        return cls(receivers, senders, links.latencies[senders, receivers], durations)

    def finish(self, ready: Array, opened: Array) -> Array:
        """Return when each node is done. A sender waits until it hears of the receiver's inbox."""
        departures = np.maximum(ready[self.senders], opened[self.receivers] + self.latencies)
        done = ready.copy()
        np.maximum.at(done, self.senders, departures + self.durations)
        np.maximum.at(done, self.receivers, departures + self.durations + self.latencies)
        return done


def _load(messages: Array) -> Array:
    """Return how long so many messages take on one line at once, as a multiple of one alone."""
    return np.where(messages > 1, _CONTENTION * messages, messages)


@dataclass(frozen=True)
class Machines:
    """Links, with a model's size in float32 numbers and a node's seconds for one gradient."""

    links: Links
    parameters: int
    compute: float

    def seconds_per_round(self, gossip: Gossip, algorithm: Algorithm) -> float:
        """Return the steady pace of the slowest node."""
        gossip = algorithm.gossip(gossip)
        if gossip.n != self.links.n:
            raise ValueError(
                f"{gossip.name} has {gossip.n} nodes and the links join {self.links.n}; "
                "give both the same."
            )
        period = gossip.schedule.period or 4 * _TURNS
        turns = period * math.ceil(_TURNS / period)
        settled, last = islice(self._clocks(gossip, algorithm), turns, 2 * turns + 1, turns)
        return float((last - settled).max()) / turns / gossip.local_steps

    def _clocks(self, gossip: Gossip, algorithm: Algorithm) -> Iterator[Array]:
        """Yield when each node ends each round in which there is gossip."""
        n, reduces = gossip.n, isinstance(algorithm, AllReduce)
        size = self.parameters * _bytes_a_parameter(algorithm) / (n if reduces else 1)
        early = algorithm.ahead(np.zeros((1, 1), np.float32)) is not None

        @lru_cache(gossip.schedule.period or 1)
        def step_of(mixing: Mixing) -> _Step | None:
            receivers, senders = np.nonzero(
                (mixing.matrix().toarray() != 0) & ~np.eye(n, dtype=bool)
            )
            return _Step.of(self.links, receivers, senders, 8 * size) if len(senders) else None

        ends = deque([np.zeros(n)], maxlen=steps_expected(size, gossip.schedule.period))
        for turn in count():
            computed = done = ends[-1] + gossip.local_steps * self.compute
            if step := step_of(gossip.schedule.mixing(turn, gossip.seed)):
                done = step.finish(computed - early * self.compute, ends[0])
                if reduces:  # Each node hands out the slice that it has averaged.
                    done = step.finish(done, computed)
                for _ in range(gossip.steps.count - 1):
                    done = step.finish(done, done)
            ends.append(np.maximum(done, computed))
            yield ends[-1]


def seconds_per_round(
    gossip: Topology,
    links: Links,
    *,
    parameters: int,
    compute: float | str,
    algorithm: Algorithm | str = "dsgd",
) -> float:
    """Return a model's estimate of the seconds that a round takes with `GossipOptimizer` on Gloo.

    Parameters
    ----------
    links
        From `read_links`.
    parameters
        How many float32 numbers the model trains.
    compute
        A node's time for one minibatch, such as ``"25ms"``.

    Examples
    --------
    >>> import eigengossip as eg
    >>> links = eg.read_links(8, latency="5ms", bandwidth="100Mbit")
    >>> size = {"parameters": 4_000_000, "compute": "50ms"}
    >>> round(seconds_per_round("one-peer-exp:8", links, **size), 2)
    1.43
    >>> round(seconds_per_round("complete:8", links, **size, algorithm="all-reduce"), 2)
    2.83
    """
    if not isinstance(links, Links):
        raise ValueError("The links must come from read_links, which gives their numbers units.")
    machines = Machines(links, whole("parameters", parameters), units.compute_seconds(compute))
    return machines.seconds_per_round(topology(gossip), one_algorithm(algorithm))


def _bytes_a_parameter(algorithm: Algorithm) -> float:
    """Count what the algorithm's own definition sends to a neighbour."""
    x = np.linspace(0.1, 0.9, _SAMPLE_WIDTH, dtype=np.float32)[None]
    now = Round(0.1, 0.0, lambda rows: rows, lambda: x)
    algorithm.step(x, x, algorithm.start(x), now)
    return now.sent / _SAMPLE_WIDTH
