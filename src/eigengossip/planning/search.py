"""The ways to train that a plan chooses from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.outer import Nesterov
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.presets import algorithm
from eigengossip.design.networks import plain
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.topologies import graphs
from eigengossip.planning.graphs import METROPOLIS, Graphs
from eigengossip.planning.options import (
    ALIKE,
    ALL_LINKS,
    ALL_REDUCE,
    ALONE,
    BASELINES,
    DDP,
    DILOCO,
    NO_MEMORY,
    NO_ROUTE,
    NO_SURVIVAL,
    Option,
)
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.theory.stability import instability, resolved
from eigengossip.timing.costs import Cost, cost_alone, cost_of, ddp_cost
from eigengossip.timing.links import Links
from eigengossip.timing.rounds import Machines

_CODECS = "none", "bfloat16", "int4"  # the least lossy first
_WORTHWHILE = 1.05  # the factor that a codec, a delay or rarer exchanges must save
_DILOCO_EVERY = 50
_named = lru_cache(1024)(algorithm)


class Graph(NamedTuple):
    """Gossip, the kind of its weights, and what one exchange on it does."""

    gossip: Gossip
    weights: str
    analysis: Analysis

    @property
    def rule(self) -> str:
        """The name of the algorithm that exchanges on it."""
        return ALL_REDUCE if self.gossip.name == ALL_REDUCE else "dsgd"


@dataclass(frozen=True, eq=False)
class Search:
    """Graphs, crossed with the parts of an algorithm or else with the user's own algorithms.

    Attributes
    ----------
    optimizer
        The keys of the optimiser that the baselines and the searched parts share.
    gaps
        The steps between two exchanges to try.
    momenta
        Those of the outer step to try wherever exchanges are rare. None is no outer step.
    algorithms
        Those to try in place of the parts.
    haste
        As for an `Option`.
    """

    machines: Machines
    optimizer: Mapping[str, Any]
    gaps: Sequence[int]
    momenta: Sequence[float | None] = (None,)
    algorithms: Sequence[Algorithm] = ()
    routed: bool = False
    dollars: bool = False
    haste: float | None = None
    # Searches that are made from this one share it.
    _graphs: dict[Links, Graphs] = field(default_factory=dict)

    @property
    def by_clock(self) -> bool:
        """Whether no site waits for a slower one."""
        return self.haste is not None

    @property
    def plain(self) -> bool:
        """Whether its sites run as a baseline's do: in step, and with all state on the GPU."""
        return not (self.by_clock or self.machines.offload)

    def with_clock(self) -> "Search":
        """Return the search in which each site takes as many steps as it can."""
        links = self.machines.links
        mean = fmean(site.speed for site in links.sites)
        even = replace(links, sites=tuple(replace(site, speed=mean) for site in links.sites))
        haste = max(site.speed for site in links.sites) / mean
        return replace(self, machines=replace(self.machines, links=even), haste=haste)

    @property
    def graphs(self) -> Graphs:
        """The gossip to try. Where bytes matter, the searched parts send half a byte a number."""
        size = self.machines.parameters * (4 if self.algorithms else 0.5)
        own = Graphs(self.machines, size, self.dollars, self.routed)
        return self._graphs.setdefault(self.machines.links, own)

    @cached_property
    def all_reduce(self) -> Option:
        """The exact mean at each step."""
        return self.composed(self.everyone, 1, ALL_REDUCE)

    @cached_property
    def ddp(self) -> Option:
        """The exact mean of the gradients, as PyTorch takes it."""
        exact, method = self.all_reduce, _named("ddp", **self.optimizer)
        cost = ddp_cost(self.machines, self.graphs.ring_order, method)
        hidden = any(site.dials_out for site in self.machines.links.sites)
        obstacle = NO_ROUTE if hidden else self._obstacle(exact.gossip, method, cost)
        name, price = ", ".join([DDP, *self._words]), self.price(cost)
        changes = {"algorithm": method, "cost": cost, "price": price, "obstacle": obstacle}
        return replace(exact, name=name, baseline=DDP, **changes)  # type: ignore[arg-type]

    @property
    def alone(self) -> Iterator[Option]:
        """Each site on its own, unless that costs nothing, as when only egress has a price."""
        links, method = self.machines.links, _named("dsgd", **self.optimizer)
        for site, own in enumerate(links.sites):
            name = ", ".join(["site " * own.name.isdecimal() + f"{own.name} alone", *self._words])
            gossip = plain(name, replace(graphs.complete(1), names=(own.name,)))
            cost = cost_alone(self.machines, site, method)
            if own.hourly or not self.dollars:
                yield Option(
                    name=name,
                    topology=ALONE,
                    weights="equal",
                    gossip=gossip,
                    algorithm=method,
                    analysis=analyze(gossip),
                    cost=cost,
                    price=self.price(cost),
                    baseline=ALONE,
                    machines=self.machines,
                    obstacle=None if cost.fits else NO_MEMORY,
                    site=site,
                )

    @cached_property
    def every_graph(self) -> list[Graph]:
        """All-reduce, and then the gossip to try."""
        return [self.everyone, *(Graph(it, weights, analyze(it)) for it, weights in self.graphs)]

    def options(self, also: Sequence[Algorithm] = ()) -> Iterator[Option]:
        """Yield all-reduce, DDP, DiLoCo and the rest. Algorithms may ``also`` join the parts."""
        yield from (self.all_reduce, self.ddp)
        for every in [it for it in self.gaps if it > 1] or [_DILOCO_EVERY]:
            for momentum in filter(None, self.momenta):
                yield self.composed(self.everyone, every, DILOCO, outer_momentum=momentum)
        yield from self.gossiping(also)

    def gossiping(self, also: Sequence[Algorithm] = ()) -> Iterator[Option]:
        """Yield the user's algorithms on each graph, or else the parts and those ``also`` given."""
        seen = set()
        for option in self._others(self.algorithms or also):
            if option.obstacle != NO_ROUTE and option.name not in seen:
                seen.add(option.name)
                yield option

    def _others(self, named: Sequence[Algorithm]) -> Iterator[Option]:
        everyone = self.everyone
        if self.algorithms:
            yield from (self.composed(everyone, every) for every in self.gaps if every > 1)
        elif self.allows(everyone):
            for option in self._parts(everyone):
                if option.parts.codec or option.parts.timing.delay or self._is_local_sgd(option):
                    yield option
        for graph in self.every_graph[1:]:
            if (gossip := graph.gossip).name in BASELINES:
                yield self.composed(graph, 1, gossip.name)
            yield from () if self.algorithms else self._parts(graph)
            for given in named:
                parts = Composed.of(given)
                for every in [1] if parts.outer or parts.timing != Timing() else self.gaps:
                    if _accepts(given, replace(gossip, local_steps=every)):
                        words = [given.name] * (given.name != "dsgd")
                        yield self._option(graph, given, every, words + _every(every))

    @staticmethod
    def _is_local_sgd(option: Option) -> bool:
        return option.gap > 1 and not option.parts.outer

    @cached_property
    def everyone(self) -> Graph:
        """The complete graph of an all-reduce."""
        links = self.machines.links
        gossip = plain(ALL_REDUCE, replace(graphs.complete(links.n), names=links.network.names))
        return Graph(gossip, "equal", analyze(gossip))

    def _parts(self, graph: Graph) -> Iterator[Option]:
        """Yield ever rarer exchanges, until even plain ones cost next to nothing."""
        for every in self.gaps:
            for keys, price in self._savings(graph, every):
                for momentum in self.momenta if every > 1 else [None]:
                    option = self.composed(graph, every, outer_momentum=momentum, **keys)
                    if not (option.algorithm_gain and math.isinf(option.algorithm_gain.value)):
                        yield option
                if "delay" not in keys and price <= _WORTHWHILE * self.floor:
                    return

    def _savings(self, graph: Graph, every: int) -> Iterator[tuple[dict[str, Any], float]]:
        """Yield ever longer delays while they pay, each with the least lossy codec that does."""
        lowest, outer = math.inf, {"outer": "local"} if every > 1 and any(self.momenta) else {}
        for timing in _timings(every):
            prices = {}
            for codec in _CODECS:
                prices[codec] = self.price(
                    self.cost(graph, every, compress=codec, **outer, **timing)
                )
                if prices[codec] <= _WORTHWHILE * self.floor:
                    break
            codec = next(it for it in prices if prices[it] <= _WORTHWHILE * min(prices.values()))
            if _WORTHWHILE * prices[codec] < lowest:
                yield {"compress": codec} | timing, (lowest := prices[codec])
            if lowest <= _WORTHWHILE * self.floor:
                return

    @cached_property
    def floor(self) -> float:
        """The price of a step without any exchange."""
        seconds = float(self.machines.computing(_named("dsgd", **self.optimizer)).max())
        return seconds * self.machines.links.hourly / 3600 if self.dollars else seconds

    def price(self, cost: Cost) -> float:
        """Return what is minimised. Time breaks the ties between options that are free."""
        return cost.dollars + 1e-12 * cost.seconds if self.dollars else cost.seconds

    def allows(self, graph: Graph) -> bool:
        """Return whether the sites can exchange on a graph."""
        if self.by_clock and graph is self.everyone:  # That would be a complete graph.
            return False
        elastic = self.by_clock or self.machines.survive
        return not self.machines.unreachable(graph.gossip) and (
            graph.gossip.symmetric or not elastic
        )

    def algorithm(self, graph: Graph, every: int, **keys: Any) -> Composed:
        """Return the one that exchanges on a graph."""
        return Composed.of(_named(graph.rule, every=every, **self.optimizer, **keys))

    def cost(self, graph: Graph, every: int, **keys: Any) -> Cost:
        """Return that of a step."""
        return self._cost(graph.gossip, self.algorithm(graph, every, **keys))

    def _cost(self, gossip: Gossip, method: Algorithm) -> Cost:
        if not (parts := Composed.of(method)).built_in:
            return cost_of(self.machines, gossip, method)
        parts = replace(parts, outer=parts.outer and Nesterov(), options=())  # All cost the same.
        if (key := (gossip.schedule, gossip.local_steps, parts)) not in self._costs:
            self._costs[key] = cost_of(self.machines, gossip, parts)
        return self._costs[key]

    @cached_property
    def _costs(self) -> dict[Any, Cost]:
        return {}

    @property
    def _words(self) -> list[str]:
        muon, offload = self.optimizer.get("optimizer") == "muon", self.machines.offload
        return ["Muon"] * muon + ["offloaded"] * offload + ["by the clock"] * self.by_clock

    def _obstacle(self, gossip: Gossip, method: Algorithm, cost: Cost) -> str | None:
        if self.machines.unreachable(gossip):
            return NO_ROUTE
        if self.machines.survive and (
            Composed.of(method).rule.needs_every_node or not gossip.symmetric
        ):
            return NO_SURVIVAL
        return None if cost.fits else NO_MEMORY

    def composed(
        self, graph: Graph, every: int, baseline: str | None = None, **keys: Any
    ) -> Option:
        """Return the option of some keys. The default outer rule is that of the lower gain."""
        keys = {key: value for key, value in keys.items() if value not in ("none", None)}
        words = _every(every) + [it.format(keys[key]) for key, it in _WORDS.items() if key in keys]
        rule = graph.rule
        if keys:
            keys, every = {"every": every, **self.optimizer, **keys}, 1
            if "outer_momentum" in keys and "outer" not in keys:
                auto = _named(rule, outer="auto", **keys)
                outer = Composed.of(resolved(auto, graph.gossip)).outer
                keys["outer"] = outer and outer.rule
        elif rule == ALL_REDUCE and every > 1:
            rule, keys = "local-sgd", {"every": every}
        method = _named(rule, **{**self.optimizer, **keys})
        title = "local SGD" if rule == "local-sgd" else DILOCO if baseline == ALIKE else baseline
        return self._option(graph, method, every, words, baseline, title)

    def _option(
        self,
        graph: Graph,
        method: Algorithm,
        local_steps: int,
        words: list[str],
        baseline: str | None = None,
        title: str | None = None,
    ) -> Option:
        name = ", ".join([title or graph.gossip.name, *words, *self._words])
        gossip = replace(graph.gossip, name=name, local_steps=local_steps)
        cost = self._cost(gossip, method := resolved(method, gossip))
        return Option(
            name=name,
            topology=ALL_LINKS if graph.gossip.name == METROPOLIS else graph.gossip.name,
            weights=graph.weights,
            gossip=gossip,
            algorithm=method,
            analysis=graph.analysis,
            cost=cost,
            price=self.price(cost),
            baseline=baseline,
            machines=self.machines,
            obstacle=self._obstacle(gossip, method, cost),
            haste=self.haste,
        )


_WORDS = {
    "outer_momentum": "outer {}",
    "compress": "{}",
    "fragments": "{} fragments",
    "delay": "delay {}",
}


def _every(steps: int) -> list[str]:
    return [f"every {steps}"] * (steps > 1)


def _timings(every: int) -> list[dict[str, int]]:
    """Return no delay; fragments that keep the uplink busy; and a delay that hides latency."""
    fragments = min(8, every)
    streamed = [{"fragments": fragments, "delay": every // fragments}] * (every > 1)
    return [{}, *streamed, {"delay": max(1, every // 2)}]


def _accepts(method: Algorithm, gossip: Gossip) -> bool:
    try:
        gossip = method.gossip(gossip)
    except ValueError:
        return False
    return not instability(resolved(method, gossip), gossip)
