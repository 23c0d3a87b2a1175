"""The ways to train that a plan chooses from, each with its pace and what theory says of it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from eigengossip import design
from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.presets import algorithm as named
from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.design.networks import adopted, plain
from eigengossip.gossip.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.problems.constants import Constants
from eigengossip.spectral.gains import with_local_steps
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.theory.stability import instability, resolved
from eigengossip.timing.rounds import Machines

ALL_REDUCE, METROPOLIS, ALL_LINKS = "all-reduce", "Metropolis", "all links"
#: What people use without a plan. Each is always raced, without local steps.
BASELINES = ALL_REDUCE, "ring", "spanning tree", METROPOLIS
_FRONT_POINTS = 5


@dataclass(frozen=True, eq=False)
class Option:
    """Gossip with an algorithm.

    Attributes
    ----------
    topology, weights
        What the links are called, and their weights: ``metropolis``, ``equal``, ``optimal``, or
        a family's ``standard`` ones.
    noise_gain
        Q, averaged over the rounds between two exchanges.
    drift_gain
        The most by which a steady pull of length 1 can part the nodes, in step sizes.
    """

    name: str
    topology: str
    weights: str
    gossip: Gossip
    algorithm: Algorithm
    seconds_per_round: float
    noise_gain: float
    drift_gain: float

    @property
    def parts(self) -> Composed:
        """The parts of its algorithm."""
        return Composed.of(self.algorithm)

    @property
    def gap(self) -> int:
        """The rounds from one exchange to the next."""
        return self.gossip.local_steps * self.parts.timing.every

    @property
    def kind(self) -> object:
        """What is equal for options whose best step sizes tell of each other's."""
        parts = self.parts
        rule = DSGD if isinstance(parts.rule, DSGD) else type(parts.rule)
        return rule, parts.optimizer, parts.codec, parts.outer

    def disagreement(self, constants: Constants) -> float:
        """Return theory's consensus error for a step size of 1: ``sigma^2 Q + (zeta g)^2``."""
        drift = 0 if self.parts.rule.needs_every_node else constants.heterogeneity * self.drift_gain
        return constants.noise**2 * self.noise_gain + drift**2


def options(
    machines: Machines, algorithms: list[Algorithm], local_steps: Iterable[int], routed: bool
) -> list[Option]:
    """Cross standard and designed gossip with local steps, and the algorithms that it suits."""
    everyone = plain(ALL_REDUCE, _allowed(machines, routed=True))
    exact, found = analyze(everyone), []
    for every in sorted({1, *local_steps}):
        method = named("local-sgd", every=every) if every > 1 else named("all-reduce")
        found += [_option(machines, everyone, "equal", exact, method, every)]
    for gossip, weights in _topologies(machines, routed):
        analysis = analyze(gossip)
        ways = [(it, every) for it in algorithms for every in _gaps(it, local_steps)]
        if gossip.name in BASELINES and ("dsgd", 1) not in [(it.name, k) for it, k in ways]:
            ways.append((named("dsgd"), 1))
        found += [
            _option(machines, gossip, weights, analysis, algorithm, every)
            for algorithm, every in ways
            if _accepts(algorithm, replace(gossip, local_steps=every))
        ]
    return found


def _gaps(algorithm: Algorithm, local_steps: Iterable[int]) -> Iterable[int]:
    """Return the local steps to try, unless the algorithm has its own timing."""
    parts = Composed.of(algorithm)
    return [1] if parts.outer or parts.timing != Timing() else local_steps


def _accepts(algorithm: Algorithm, gossip: Gossip) -> bool:
    try:
        gossip = algorithm.gossip(gossip)
    except ValueError:
        return False
    return not instability(resolved(algorithm, gossip), gossip)


def _option(
    machines: Machines,
    gossip: Gossip,
    weights: str,
    analysis: Analysis,
    algorithm: Algorithm,
    every: int,
) -> Option:
    assert analysis.noise_gain is not None
    assert analysis.spectral_gap is not None
    parts = Composed.of(algorithm)
    words = ["local SGD" if parts.reduces and every > 1 else gossip.name]
    words += [algorithm.name] * (algorithm.name != "dsgd" and not parts.reduces)
    words += [f"every {every}"] * (every > 1)
    own, n = replace(gossip, name=", ".join(words), local_steps=every), gossip.n
    every *= parts.timing.every
    kept = math.sqrt(max(0, 1 - analysis.spectral_gap))
    # Gossip that averages exactly within a period holds a pull for half of that, on average.
    delay = max(kept / (1 - kept), ((gossip.period or 1) - 1) / 2)
    return Option(
        name=own.name,
        topology=ALL_LINKS if gossip.name == METROPOLIS else gossip.name,
        weights=weights,
        gossip=own,
        algorithm=resolved(algorithm, own),
        seconds_per_round=machines.seconds_per_round(own, algorithm),
        noise_gain=with_local_steps(n * analysis.noise_gain, n - 1, every) / n,
        drift_gain=(every - 1) / 2 + every * delay,
    )


def _allowed(machines: Machines, routed: bool) -> Network:
    """Return the pairs that may talk, with the milliseconds that a message alone takes on each."""
    links, n = machines.links, machines.links.n
    pairs = np.column_stack(np.triu_indices(n, 1)) if routed else links.network.links
    slowness = links.paths[pairs @ [n, 1]].multiply(1 / np.repeat(links.bandwidths, 2))
    beyond_line = np.maximum(slowness.max(axis=1).toarray().ravel() - 1 / np.median(links.rates), 0)
    seconds = links.latencies[tuple(pairs.T)] + 32 * machines.parameters * beyond_line
    return Network.from_links(n, pairs, links.network.names, {"ms": 1000 * seconds})


def _topologies(machines: Machines, routed: bool) -> Iterator[tuple[Gossip, str]]:
    allowed, n = _allowed(machines, routed), machines.links.n
    transfer = 1000 * 32 * machines.parameters / float(np.median(machines.links.rates))
    front = design.front(plain("", allowed), transfer=transfer, points=_FRONT_POINTS)
    usual = {gossip.name: gossip for gossip in front.baselines}
    yield plain(METROPOLIS, allowed, machines.links.network.links), "metropolis"
    if allowed.complete and not machines.links.network.complete:
        yield plain("all pairs", allowed), "equal"
    yield usual["spanning tree"], "metropolis"
    if ring := usual.get("shortest ring"):
        yield replace(ring, name="ring"), "metropolis"
    if ring and n > 2:
        yield _one_way(ring), "equal"
    for name, spec in {"one-peer exponential": "one-peer-exp", "Base-2": "base"}.items():
        if n > 2 and (gossip := adopted(topology(f"{spec}:{n}"), allowed)):
            yield replace(gossip, name=name), "standard"
    seen: Counter[int] = Counter()
    for point in front.points:
        if not point.gossip.network.complete:  # Equal weights are optimal there, and are above.
            seen[count := point.analysis.edges] += 1
            version = f" {seen[count]}" * (seen[count] > 1)
            yield replace(point.gossip, name=f"design{version} of {count} links"), "optimal"


def _one_way(ring: Gossip) -> Gossip:
    """Send round a ring in one direction, where latencies add up as a mean, not as a maximum."""
    import networkx as nx

    tails, heads = np.transpose(nx.find_cycle(nx.Graph(ring.network.links.tolist())))
    matrix = np.eye(ring.n) / 2
    matrix[heads, tails] = 0.5
    schedule = replace(topology(matrix).schedule, network=ring.network)
    return Gossip("one-way ring", schedule)
