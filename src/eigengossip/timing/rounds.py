"""How long a round takes on real ranks, found by following each node's clock."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.parts.muon import Muon
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.rows import chunks, window
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import choice, whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.timing import units
from eigengossip.timing.links import Links
from eigengossip.timing.sizes import Sizes, message_sizes, passes
from eigengossip.timing.tcp import TRANSPORTS, Messages

#: The parameters from which a site is taken to have a GPU, if no probe has told its memory's rate.
GPU_PARAMETERS = 10**8
_CORE_RATE, _GPU_RATE = 6e9, 4e11  # bytes a second
_CORE_FLOPS, _GPU_FLOPS = 5e10, 4e14  # in products of matrices
_MUON_FLOPS = 50  # for each parameter, over the cube root of their number, which is half a width
_OFFLOADED, _BUS_RATE = 4, 1e10  # models, and the bytes a second between a host and its GPUs
_BUCKET, _BACKWARD = 25 * 2**20, 2 / 3  # DDP's bytes, and the share of a step that can hide them
_TURNS = 48  # of gossip that are timed, after as many to settle, unless the pace is steady before
_MOST_TURNS = 4096


@dataclass(frozen=True)
class Machines:
    """Links, with the size of a model and a node's seconds for one gradient.

    Attributes
    ----------
    itemsize
        The bytes of one parameter.
    survive, offload
        As for `GossipOptimizer`.
    by_clock
        Whether ``every`` is a time, so that no site waits for a slower one. All sites are then
        taken to have their mean speed.
    """

    links: Links
    parameters: int
    compute: float
    transport: str = "sites"
    layout: Layout = field(default_factory=Layout)
    itemsize: int = 4
    survive: bool = False
    offload: bool = False
    by_clock: bool = False
    _known: dict[Any, Messages | None] = field(default_factory=dict, init=False, compare=False)

    @property
    def has_gpus(self) -> bool:
        """Whether the model is so large that it is taken to train on GPUs."""
        return self.parameters >= GPU_PARAMETERS

    @property
    def elastic(self) -> bool:
        """Whether sites may come, go or lag."""
        return self.survive or self.by_clock

    @property
    def speedup_of_fastest(self) -> float:
        """The steps that the fastest site takes for each step at the modelled pace."""
        speeds = [site.speed for site in self.links.sites]
        return max(speeds) / fmean(speeds) if self.by_clock else 1.0

    def computing(self, algorithm: Algorithm | None = None) -> Array:
        """Return each site's seconds for one gradient, and for Muon's products if there are any."""
        speeds, ranks = np.transpose([(site.speed, site.ranks) for site in self.links.sites])
        if self.by_clock:
            speeds = np.full_like(speeds, speeds.mean())
        if not (algorithm and isinstance(Composed.of(algorithm).optimizer, Muon)):
            return self.compute / speeds
        flops = ranks * (_GPU_FLOPS if self.has_gpus else _CORE_FLOPS)
        return (self.compute + _MUON_FLOPS * self.parameters ** (4 / 3) / flops) / speeds

    @cached_property
    def seconds_a_pass(self) -> Array:
        """Each site's seconds for one elementwise pass over the model."""
        usual = _GPU_RATE if self.has_gpus else _CORE_RATE
        return 4 * self.parameters / np.array([it.memory_rate or usual for it in self.links.sites])

    def sizes(self, algorithm: Algorithm, local_steps: int = 1) -> Sizes:
        """Return those of an algorithm's messages. Without a codec, they have the model's type."""
        found = message_sizes(algorithm, local_steps, self.layout)
        share = 1 if Composed.of(algorithm).codec else self.itemsize / 4
        return found._replace(cycle=tuple(share * it for it in found.cycle))

    def unreachable(self, gossip: Gossip) -> list[str]:
        """Return the names of two sites that must talk and have no route, if there are any."""
        pairs = gossip.network.links
        missing = pairs[~self.links.reachable[tuple(pairs.T)]][:1]
        return [self.links.names[node] for node in missing.ravel()]

    def messages(self, traffic: Traffic, turn: int) -> Messages | None:
        """Return those of one gossip step, if it has any."""
        schedule = traffic.gossip.schedule
        key = None if traffic.reduces else (schedule, traffic.gossip.seed, turn)
        if key in self._known:
            return self._known[key]
        receivers, senders, _ = traffic.hop(turn).entries()
        away, found = receivers != senders, None
        if away.any():
            found = Messages.of(self.links, receivers[away], senders[away], self.transport)
        if schedule.period:
            self._known[key] = found
        return found

    def seconds_per_round(
        self, gossip: Gossip, algorithm: Algorithm, *, detours: bool = False
    ) -> float:
        """Return the steady pace of the slowest node. Only ``detours`` join sites with no route."""
        gossip, parts = algorithm.gossip(gossip), Composed.of(algorithm)
        if gossip.n != self.links.n:
            raise ValueError(
                f"{gossip.name} has {gossip.n} nodes and the links join {self.links.n}; "
                "give both the same."
            )
        if not detours and (pair := self.unreachable(gossip)):
            raise ValueError(
                f"{algorithm.name} on {gossip.name} joins {' and '.join(pair)}, which have no "
                "route; use gossip that keeps to the links, such as a plan's."
            )
        traffic = parts.traffic(gossip)
        sizes = self.sizes(algorithm, gossip.local_steps)
        period = min(math.lcm(gossip.schedule.period or 4 * _TURNS, len(sizes.cycle)), _MOST_TURNS)
        turn = _steady(self._clocks(parts, traffic, sizes, 0.0), period)
        if self.transport == "group" or any(it.congestion == "cubic" for it in self.links.sites):
            # Slow start depends on the pauses, which are only known now.
            interval = turn * (gossip.schedule.period or 2) / traffic.timing.fragments
            turn = _steady(self._clocks(parts, traffic, sizes, interval), period)
        return turn / traffic.gap

    def seconds_of_turns(self, gossip: Gossip, algorithm: Algorithm, count: int) -> Array:
        """Return when the slowest node is done with each of the first matrices of some gossip."""
        parts = Composed.of(algorithm)
        sizes = self.sizes(algorithm, gossip.local_steps)
        clocks = self._clocks(parts, parts.traffic(gossip), sizes, 0.0)
        return np.array([clock.max() for clock in islice(clocks, count)])

    def ddp_seconds(self, ring: Indices, algorithm: Algorithm | None = None) -> float:
        """Return the pace of DistributedDataParallel, in half precision round a ring of sites."""
        n, messages = self.links.n, Messages.of(self.links, np.roll(ring, -1), ring, "group")
        buckets = 4 * self.parameters / _BUCKET
        durations = messages.ring_durations(2 * self.parameters / n, buckets)
        hidden = _BACKWARD * max(0, 1 - 1 / buckets) * self.computing()
        computing = self.computing(algorithm)

        def clocks() -> Iterator[Array]:
            clock = np.zeros(n)
            while True:
                done = clock + computing - hidden
                for _ in range(2 * (n - 1)):
                    done = messages.finish(durations, done, done)[1]
                yield (clock := np.maximum(done, clock + computing))

        return _steady(clocks(), 1)

    def _clocks(
        self, parts: Composed, traffic: Traffic, sizes: Sizes, interval: float
    ) -> Iterator[Array]:
        """Yield the time at each node, whenever all fragments have had one more exchange."""
        n, timing, computing = traffic.gossip.n, traffic.timing, self.computing(parts)
        numbers = self.parameters / timing.fragments / (n if traffic.reduces else 1)
        one_pass = self.seconds_a_pass / timing.fragments
        before, each = (count * one_pass for count in passes(parts))
        copy = one_pass * bool(timing.delay)  # to start it, and to add it
        if self.offload:  # The state goes to the GPU and back.
            before = before + 8 * self.parameters * _OFFLOADED / _BUS_RATE / timing.fragments
        count = len(chunks(slice(0, self.parameters // timing.fragments), self.parameters))
        most = window(self.parameters, 4 * parts.copies_under_way(traffic.gossip))
        # Sites whose neighbours stay the same send without waiting to hear of an inbox.
        eager = self.transport == "sites" and traffic.gossip.schedule.period == 1

        @lru_cache(traffic.gossip.schedule.period or 1)
        def step_of(turn: int, size: float) -> tuple[Messages, Array, Array] | None:
            if not (size and (messages := self.messages(traffic, turn))):
                return None
            heard = 1 if traffic.reduces else np.bincount(messages.receivers, minlength=n)
            # A chunk waits for the one that is a window ahead of it, and perhaps for its inbox.
            waits = (count / most - 1) * (messages.latencies if eager else messages.round_trips)
            return messages, np.maximum(messages.durations(size, interval), waits), each * heard

        clock = free = np.zeros(n)  # the time, and when each node's uplink has sent all
        now, t = -1, -1  # the last round that is done, and the last that had an exchange
        due = deque[tuple[int, Array, Array | float]]()  # a round, its wait, and the work after it
        ends = deque([clock], maxlen=traffic.inboxes(numbers * max(sizes.cycle)))

        def reach(stop: int) -> None:
            nonlocal clock, now
            while due and due[0][0] <= stop:
                then, done, work = due.popleft()
                clock, now = np.maximum(clock + (then - now) * computing, done) + work, then
                ends.append(clock)
            clock, now = clock + (stop - now) * computing, stop

        for size in cycle(sizes.cycle):
            for _ in range(timing.fragments):
                t = timing.next_start(t + 1)
                reach(t - sizes.early)
                if not (step := step_of(traffic.turn(t), numbers * size)):
                    due.append((t + timing.delay, clock, 0.0))
                    continue
                (messages, durations, work), clock = step, clock + copy
                ready = np.maximum(clock + before / count, free)
                free, done = messages.finish(durations, ready, None if eager else ends[0])
                if traffic.reduces:  # Each node hands out the slice that it has averaged.
                    free, done = messages.finish(durations, done, None if eager else ready)
                for _ in range(traffic.gossip.steps.count - 1):
                    ready = done + work
                    free, done = messages.finish(durations, ready, None if eager else ready)
                if count > 1:  # Chunks are worked on while others travel, and training goes on.
                    done = np.maximum(done + work / count, clock + before + work)
                    due.append((t + timing.delay, done, copy))
                else:
                    clock = clock + before
                    due.append((t + timing.delay, done, work + copy))
            reach(t)
            yield clock


def _steady(clocks: Iterator[Array], period: int) -> float:
    """Return the seconds by which the slowest of some clocks comes to advance at each tick."""
    laps, seen = math.ceil(_TURNS / period), []
    for clock in islice(clocks, 0, 2 * laps * period + 1, period):
        seen.append(clock)
        if len(seen) > 5 and np.ptp(last := np.diff(seen[-4:], axis=0)) <= 1e-4 * last.max():
            return float(last.max()) / period
    return float((seen[-1] - seen[laps]).max()) / (laps * period)


def seconds_per_round(
    gossip: Topology,
    links: Links,
    *,
    parameters: int,
    compute: float | str,
    algorithm: Algorithm | str = "dsgd",
    transport: str = "sites",
) -> float:
    """Return a model's estimate of the seconds that a step takes with `GossipOptimizer`.

    Parameters
    ----------
    links
        From `read_links`.
    parameters
        How many float32 numbers the model trains.
    compute
        The time for one minibatch, such as ``"25ms"``, of a site whose speed is 1. Muon adds to it.
    transport
        ``sites`` if the job is given its sites, which stripe messages over several TCP streams.
        ``group`` if its nodes are the ranks of one process group, with one stream a pair.

    Examples
    --------
    >>> import eigengossip as eg
    >>> links = eg.read_links(8, latency="5ms", bandwidth="100Mbit")
    >>> size = {"parameters": 4_000_000, "compute": "50ms"}
    >>> round(seconds_per_round("one-peer-exp:8", links, **size), 1)
    1.4
    >>> round(seconds_per_round("complete:8", links, **size, algorithm="all-reduce"), 1)
    2.9
    """
    machines = machines_of(links, parameters, compute, transport)
    return machines.seconds_per_round(topology(gossip), one_algorithm(algorithm))


def machines_of(
    links: Links, parameters: int, compute: float | str, transport: str = "sites"
) -> Machines:
    """Check a user's arguments."""
    if not isinstance(links, Links):
        raise ValueError("The links must come from read_links, which gives their numbers units.")
    if transport == "group" and (hidden := [it.name for it in links.sites if it.dials_out]):
        raise ValueError(f"All ranks of a group must listen, and {hidden[0]} does not; use sites.")
    size, time = whole("parameters", parameters), units.compute_seconds(compute)
    return Machines(links, size, time, choice("transport", transport, TRANSPORTS))
