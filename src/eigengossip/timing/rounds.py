"""How long a round takes on real ranks, found by following each node's clock."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import whole
from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.timing import units
from eigengossip.timing.links import Links
from eigengossip.timing.sizes import Sizes, message_sizes

_SECONDS_A_MESSAGE = 1e-4  # of a node's own time, in Python and Gloo
_CONTENTION = 1.15  # by which TCP streams that share a line fall short of its rate; a fit
_TURNS = 48  # of gossip that are timed, after as many to settle
_MOST_TURNS = 4096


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

    def finish(self, ready: Array, opened: Array) -> tuple[Array, Array]:
        """Return when each node has sent all, and is done. Senders wait to hear of inboxes."""
        departures = np.maximum(ready[self.senders], opened[self.receivers] + self.latencies)
        sent = ready.copy()
        np.maximum.at(sent, self.senders, departures + self.durations)
        done = sent.copy()
        np.maximum.at(done, self.receivers, departures + self.durations + self.latencies)
        return sent, done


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
        traffic, sizes = (
            Composed.of(algorithm).traffic(gossip),
            message_sizes(algorithm, gossip.local_steps),
        )
        period = min(math.lcm(gossip.schedule.period or 4 * _TURNS, len(sizes.cycle)), _MOST_TURNS)
        turns = period * math.ceil(_TURNS / period)
        settled, last = islice(self._clocks(traffic, sizes), turns, 2 * turns + 1, turns)
        return float((last - settled).max()) / turns / traffic.gap

    def _clocks(self, traffic: Traffic, sizes: Sizes) -> Iterator[Array]:
        """Yield the time at each node, whenever all fragments have had one more exchange."""
        n, timing = traffic.gossip.n, traffic.timing
        numbers = self.parameters / timing.fragments / (n if traffic.reduces else 1)

        @lru_cache(traffic.gossip.schedule.period or 1)
        def step_of(turn: int, size: float) -> _Step | None:
            receivers, senders, _ = traffic.hop(turn).entries()
            away = receivers != senders
            sends = size and away.any()
            return _Step.of(self.links, receivers[away], senders[away], 8 * size) if sends else None

        clock = free = np.zeros(n)  # the time, and when each node's line has sent all
        now, t, due = -1, -1, deque[tuple[int, Array]]()  # the last round done, and waits by round
        ends = deque([clock], maxlen=traffic.inboxes(numbers * max(sizes.cycle)))

        def reach(stop: int) -> None:
            nonlocal clock, now
            while due and due[0][0] <= stop:
                then, done = due.popleft()
                clock, now = np.maximum(clock + (then - now) * self.compute, done), then
                ends.append(clock)
            clock, now = clock + (stop - now) * self.compute, stop

        for size in cycle(sizes.cycle):
            for _ in range(timing.fragments):
                t = traffic.next_exchange(t + 1)
                reach(t - sizes.ahead)
                done = ready = np.maximum(clock, free)
                if step := step_of(traffic.turn(t), numbers * size):
                    free, done = step.finish(ready, ends[0])
                    if traffic.reduces:  # Each node hands out the slice that it has averaged.
                        free, done = step.finish(done, ready)
                    for _ in range(traffic.gossip.steps.count - 1):
                        free, done = step.finish(done, done)
                due.append((t + timing.delay, done))
            reach(t)
            yield clock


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
    machines = machines_of(links, parameters, compute)
    return machines.seconds_per_round(topology(gossip), one_algorithm(algorithm))


def machines_of(links: Links, parameters: int, compute: float | str) -> Machines:
    """Check a user's arguments."""
    if not isinstance(links, Links):
        raise ValueError("The links must come from read_links, which gives their numbers units.")
    return Machines(links, whole("parameters", parameters), units.compute_seconds(compute))
