"""The ways to train that a plan chooses from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.outer import Nesterov
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.presets import algorithm
from eigengossip.design.networks import plain
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.gossip.topologies.graphs import complete
from eigengossip.planning.graphs import ALL_REDUCE, Graph, Graphs
from eigengossip.planning.options import (
    ALIKE,
    ALONE,
    BASELINES,
    DDP,
    DILOCO,
    NO_MEMORY,
    NO_ROUTE,
    NO_SURVIVAL,
    Option,
)
from eigengossip.theory.stability import is_unstable, resolved
from eigengossip.timing.costs import Cost, cost_alone, cost_of, ddp_cost
from eigengossip.timing.rounds import Machines

#: Some of the keys of `eigengossip.algorithm`.
Keys: TypeAlias = dict[str, Any]

#: The codecs to try, the least lossy first.
CODECS = "none", "bfloat16", "int4"
_FRAGMENTS, _DILOCO_EVERY = 8, 50
_WORTHWHILE = 1.02  # the factor that a codec, a delay or fragments must save on a step
_FREE = 1.05  # times the price of computing alone, below which rarer exchanges cannot pay
_MARGIN = 1.25  # on the time of an exchange, that a delay leaves
_WORDS = {
    "outer_momentum": "outer {}",
    "compress": "{}",
    "fragments": "{} fragments",
    "delay": "delay {}",
}
_named = lru_cache(1024)(algorithm)


@dataclass(frozen=True, eq=False)
class Search:
    """Graphs, crossed with the parts of an algorithm or else with the user's own algorithms.

    Attributes
    ----------
    optimizer
        The keys of the optimiser that the baselines and the searched parts share.
    local_steps
        The steps between two exchanges to try.
    momenta
        Those of the outer step to try wherever there are local steps. None is no outer step.
    algorithms
        Those to try in place of the parts.
    """

    machines: Machines
    optimizer: Mapping[str, Any]
    local_steps: Sequence[int]
    momenta: Sequence[float | None] = (None,)
    algorithms: Sequence[Algorithm] = ()
    routed: bool = False
    dollars: bool = False
    # Searches that are made from this one share it.
    _graphs: dict[Network, Graphs] = field(default_factory=dict)
    _costs: dict[Any, Cost] = field(default_factory=dict, init=False)

    def on(self, **changes: Any) -> "Search":
        """Return the same search on machines with some changes."""
        return replace(self, machines=replace(self.machines, **changes))

    @property
    def graphs(self) -> Graphs:
        """The gossip to try. Where bytes matter, the searched parts send half a byte a number."""
        size = self.machines.parameters * (4 if self.algorithms else 0.5)
        own = Graphs(self.machines, size, self.dollars, self.routed)
        return self._graphs.setdefault(self.machines.links.network, own)

    @cached_property
    def all_reduce(self) -> Option:
        """The exact mean at each step."""
        return self.composed(self.graphs.all_reduce, 1, ALL_REDUCE)

    @cached_property
    def ddp(self) -> Option:
        """The exact mean of the gradients, as PyTorch takes it."""
        method = _named("ddp", **self.optimizer)
        cost = ddp_cost(self.machines, self.graphs.ring_order, method)
        option = self._option([DDP], self.graphs.all_reduce, method, baseline=DDP, cost=cost)
        hidden = any(site.dials_out for site in self.machines.links.sites)
        return replace(option, obstacle=NO_ROUTE) if hidden else option

    def alone(self) -> Iterator[Option]:
        """Yield each site on its own, unless that is free, as when only egress has a price."""
        method = _named("dsgd", **self.optimizer)
        for number, site in enumerate(self.machines.links.sites):
            if site.hourly or not self.dollars:
                title = "site " * site.name.isdecimal() + f"{site.name} alone"
                graph = Graph.of(plain(ALONE, replace(complete(1), names=(site.name,))), "equal")
                cost = cost_alone(self.machines, number, method)
                option = self._option([title], graph, method, baseline=ALONE, cost=cost)
                yield replace(option, site=number)

    def options(self, also: Sequence[Algorithm] = ()) -> Iterator[Option]:
        """Yield all-reduce, DDP, DiLoCo and the rest. Algorithms may ``also`` join the parts."""
        yield from (self.all_reduce, self.ddp)
        for every in [it for it in self.local_steps if it > 1] or [_DILOCO_EVERY]:
            for momentum in filter(None, self.momenta):
                yield self.composed(self.graphs.all_reduce, every, DILOCO, outer_momentum=momentum)
        yield from self.gossiping(also)

    def gossiping(self, also: Sequence[Algorithm] = ()) -> Iterator[Option]:
        """Yield the user's algorithms on each graph, or else the parts and those ``also`` given."""
        seen = set()
        for option in self._on_each_graph(self.algorithms or also):
            if option.obstacle != NO_ROUTE and option.name not in seen:
                seen.add(option.name)
                yield option

    def _on_each_graph(self, named: Sequence[Algorithm]) -> Iterator[Option]:
        everyone = self.graphs.all_reduce
        if self.algorithms:
            yield from (self.composed(everyone, every) for every in self.local_steps if every > 1)
        elif self.allows(everyone):
            for option in self._of_parts(everyone):
                parts = option.parts
                local_sgd = option.local_steps > 1 and not parts.outer
                if parts.codec or parts.timing.delay or local_sgd:  # The others are baselines.
                    yield option
        for graph in self.graphs.gossip:
            if (gossip := graph.gossip).name in BASELINES:
                yield self.composed(graph, 1, gossip.name)
            yield from () if self.algorithms else self._of_parts(graph)
            for given in named:
                parts = Composed.of(given)
                for every in [1] if parts.outer or parts.timing != Timing() else self.local_steps:
                    if self._accepts(given, replace(gossip, local_steps=every)):
                        words = [gossip.name, *[given.name] * (given.name != "dsgd")]
                        yield self._option(words + _every(every), graph, given, every)

    def _of_parts(self, graph: Graph) -> Iterator[Option]:
        """Yield ever rarer exchanges, until they cost next to nothing even without a delay."""
        for every in self.local_steps:
            # Theory does not tell the codecs apart, so each timing gets the coarsest that pays.
            found = self.cheaper_exchanges(graph, every, CODECS)
            for keys in {(it.get("fragments"), "delay" in it): it for it, _ in found}.values():
                for momentum in self.momenta if every > 1 else [None]:
                    option = self.composed(graph, every, outer_momentum=momentum, **keys)
                    if not (option.algorithm_gain and math.isinf(option.algorithm_gain.value)):
                        yield option
                if "delay" not in keys and option.price <= _FREE * self.floor:
                    return

    def cheaper_exchanges(
        self, graph: Graph, every: int, codecs: Sequence[str], most: float = math.inf
    ) -> Iterator[tuple[Keys, Cost]]:
        """Yield ever coarser codecs while they pay, each with the delays that hide its exchange.

        Keys are left out if a step would have a higher price than ``most``.
        """
        lowest, by_clock = math.inf, self.machines.by_clock
        outer = {"outer": "local"} if every > 1 and any(self.momenta) else {}

        def cost(keys: Keys) -> Cost:
            return self._cost(graph.gossip, self.algorithm(graph, every, **outer, **keys))

        for codec in codecs:
            waiting = cost(keys := {"compress": codec})
            if _WORTHWHILE * (price := self.price(waiting)) >= lowest and waiting.fits:
                continue
            lowest = price
            if price <= most and not by_clock:
                yield keys, waiting
            if price - self.floor > most:  # A delay hides no more than the computing.
                continue
            for fragments in sorted({1, min(_FRAGMENTS, every)}):
                # Each fragment waits for the latency, and for its share of the bytes.
                share = cost(keys | timing_keys(fragments, 0)).compute_share
                steps = (1 / share - 1) * every / fragments if share else every
                delay = min(math.ceil(_MARGIN * steps), max(1, every // 2))
                delayed = cost(own := keys | timing_keys(fragments, delay))
                hidden = delayed.compute_share >= 1 / _MARGIN
                if hidden if by_clock else _WORTHWHILE * self.price(delayed) < price:
                    price = self.price(delayed) if delayed.fits else price
                    if self.price(delayed) <= most:
                        yield own, delayed

    @cached_property
    def floor(self) -> float:
        """The price of a step without any exchange."""
        seconds = float(self.machines.computing(_named("dsgd", **self.optimizer)).max())
        return seconds * self.machines.links.hourly / 3600 if self.dollars else seconds

    @property
    def short_of_memory(self) -> bool:
        """Whether anything that was priced so far does not fit the GPUs."""
        return not all(cost.fits for cost in self._costs.values())

    def price(self, cost: Cost) -> float:
        """Return what is minimised. Time breaks the ties between options that are free."""
        return cost.dollars + 1e-12 * cost.seconds if self.dollars else cost.seconds

    def allows(self, graph: Graph) -> bool:
        """Return whether the sites can exchange on a graph."""
        machines, gossip = self.machines, graph.gossip
        if machines.by_clock and gossip.name == ALL_REDUCE:  # That would be a complete graph.
            return False
        return not machines.unreachable(gossip) and (gossip.symmetric or not machines.elastic)

    def algorithm(self, graph: Graph, every: int, **keys: Any) -> Composed:
        """Return the one that exchanges on a graph."""
        rule = ALL_REDUCE if graph.gossip.name == ALL_REDUCE else "dsgd"
        return Composed.of(_named(rule, every=every, **self.optimizer, **keys))

    def composed(
        self, graph: Graph, every: int, baseline: str | None = None, **keys: Any
    ) -> Option:
        """Return the option of some keys. The default outer rule is that of the lower gain."""
        keys = {key: value for key, value in keys.items() if value not in ("none", None)}
        title = DILOCO if baseline == ALIKE else baseline or graph.gossip.name
        words = _every(every) + [it.format(keys[key]) for key, it in _WORDS.items() if key in keys]
        if "outer_momentum" in keys and "outer" not in keys:
            auto = self.algorithm(graph, every, outer="auto", **keys)
            outer = Composed.of(resolved(auto, graph.gossip)).outer
            keys["outer"] = outer and outer.rule
        method: Algorithm
        if keys:
            method, every = self.algorithm(graph, every, **keys), 1
        elif graph.gossip.name == ALL_REDUCE and every > 1:
            title, method = "local SGD", _named("local-sgd", every=every, **self.optimizer)
        else:  # The local steps are those of the gossip.
            method = self.algorithm(graph, 1)
        return self._option([title, *words], graph, method, every, baseline)

    def _option(
        self,
        words: list[str],
        graph: Graph,
        method: Algorithm,
        local_steps: int = 1,
        baseline: str | None = None,
        cost: Cost | None = None,
    ) -> Option:
        machines, muon = self.machines, self.optimizer.get("optimizer") == "muon"
        ways = {"Muon": muon, "offloaded": machines.offload, "by the clock": machines.by_clock}
        name = ", ".join([*words, *(word for word, holds in ways.items() if holds)])
        gossip = replace(graph.gossip, name=name, local_steps=local_steps)
        method = resolved(method, gossip)
        cost = cost or self._cost(gossip, method)
        obstacle = self._obstacle(gossip, method, cost)
        return Option(graph, gossip, method, cost, self.price(cost), baseline, machines, obstacle)

    def _cost(self, gossip: Gossip, method: Algorithm) -> Cost:
        if not (parts := Composed.of(method)).built_in:
            return cost_of(self.machines, gossip, method)
        parts = replace(parts, outer=parts.outer and Nesterov(), options=())  # All cost the same.
        if (key := (gossip.schedule, gossip.local_steps, parts)) not in self._costs:
            self._costs[key] = cost_of(self.machines, gossip, parts)
        return self._costs[key]

    def _accepts(self, method: Algorithm, gossip: Gossip) -> bool:
        try:
            gossip = method.gossip(gossip)
        except ValueError:
            return False
        return not is_unstable(resolved(method, gossip), gossip, elastic=self.machines.elastic)

    def _obstacle(self, gossip: Gossip, method: Algorithm, cost: Cost) -> str | None:
        if self.machines.unreachable(gossip):
            return NO_ROUTE
        if self.machines.survive and (
            Composed.of(method).rule.needs_every_node or not gossip.symmetric
        ):
            return NO_SURVIVAL
        return None if cost.fits else NO_MEMORY


def timing_keys(fragments: int, delay: int) -> Keys:
    """Return those that differ from their defaults."""
    return ({"fragments": fragments} if fragments > 1 else {}) | ({"delay": delay} if delay else {})


def _every(steps: int) -> list[str]:
    return [f"every {steps}"] * (steps > 1)
