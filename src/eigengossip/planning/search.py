"""The ways to train that a plan chooses from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.options import changed, keys_of
from eigengossip.algorithms.parts.names import OPTIMIZERS
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.presets import algorithm
from eigengossip.design.networks import plain
from eigengossip.gossip import graphs
from eigengossip.gossip.core import Gossip
from eigengossip.planning.graphs import METROPOLIS, Graphs
from eigengossip.planning.options import ALL_LINKS, ALL_REDUCE, BASELINES, DDP, DILOCO, Option
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.theory.stability import instability, resolved
from eigengossip.timing.costs import Cost, cost_of, ddp_cost
from eigengossip.timing.rounds import Machines

_CODECS = "none", "bfloat16", "int4"  # the least lossy first
_WORTHWHILE = 1.05  # the factor that a codec, a delay or rarer exchanges must save
_DILOCO_EVERY = 50
_named = lru_cache(1024)(algorithm)


class _Graph(NamedTuple):
    gossip: Gossip
    weights: str
    analysis: Analysis

    @property
    def rule(self) -> str:
        return ALL_REDUCE if self.gossip.name == ALL_REDUCE else "dsgd"


@dataclass(frozen=True)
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
    """

    machines: Machines
    optimizer: Mapping[str, Any]
    gaps: Sequence[int]
    momenta: Sequence[float | None] = (None,)
    algorithms: Sequence[Algorithm] = ()
    routed: bool = False
    dollars: bool = False

    @cached_property
    def graphs(self) -> Graphs:
        """The gossip to try. Where bytes matter, the searched parts send half a byte a number."""
        size = self.machines.parameters * (4 if self.algorithms else 0.5)
        return Graphs(self.machines, size, self.dollars, self.routed)

    @cached_property
    def all_reduce(self) -> Option:
        """The exact mean at each step."""
        return self._composed(self._everyone, 1, ALL_REDUCE)

    def options(self, also: Sequence[Algorithm] = ()) -> Iterator[Option]:
        """Yield all-reduce, DDP, DiLoCo and the rest. Algorithms may ``also`` join the parts."""
        yield (exact := self.all_reduce)
        cost = ddp_cost(self.machines, self.graphs.ring_order, exact.algorithm)
        method, price = _named("ddp", **optimizer_of(exact.algorithm)), self._price(cost)
        ddp = replace(exact, name=DDP, algorithm=method, baseline=DDP, cost=cost, price=price)
        hidden = any(site.dials_out for site in self.machines.links.sites)
        yield replace(ddp, runnable=False) if hidden else ddp
        for every in [it for it in self.gaps if it > 1] or [_DILOCO_EVERY]:
            for momentum in filter(None, self.momenta):
                yield self._composed(self._everyone, every, DILOCO, momentum)
        seen = set()
        for option in self._others(self.algorithms or also):
            if option.runnable and option.name not in seen:
                seen.add(option.name)
                yield option

    def _others(self, named: Sequence[Algorithm]) -> Iterator[Option]:
        everyone = self._everyone
        if self.algorithms:
            yield from (self._composed(everyone, every) for every in self.gaps if every > 1)
        elif self.all_reduce.runnable:
            for option in self._parts(everyone):
                if option.parts.codec or option.parts.timing.delay or self._is_local_sgd(option):
                    yield option
        for gossip, weights in self.graphs:
            graph = _Graph(gossip, weights, analyze(gossip))
            if gossip.name in BASELINES:
                yield self._composed(graph, 1, gossip.name)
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
    def _everyone(self) -> _Graph:
        links = self.machines.links
        gossip = plain(ALL_REDUCE, replace(graphs.complete(links.n), names=links.network.names))
        return _Graph(gossip, "equal", analyze(gossip))

    def _parts(self, graph: _Graph) -> Iterator[Option]:
        """Yield ever rarer exchanges, until even plain ones cost next to nothing."""
        for every in self.gaps:
            for keys, price in self._savings(graph, every):
                for momentum in self.momenta if every > 1 else [None]:
                    option = self._composed(graph, every, None, momentum, **keys)
                    if not (option.algorithm_gain and math.isinf(option.algorithm_gain.value)):
                        yield option
                if "delay" not in keys and price <= _WORTHWHILE * self._floor:
                    return

    def _savings(self, graph: _Graph, every: int) -> Iterator[tuple[dict[str, Any], float]]:
        """Yield ever longer delays while they pay, each with the least lossy codec that does."""
        lowest, outer = math.inf, {"outer": "local"} if every > 1 and any(self.momenta) else {}
        for timing in _timings(every):
            prices = {}
            for codec in _CODECS:
                method = _named(graph.rule, every=every, compress=codec, **outer, **timing)
                prices[codec] = self._price(cost_of(self.machines, graph.gossip, method))
                if prices[codec] <= _WORTHWHILE * self._floor:
                    break
            codec = next(it for it in prices if prices[it] <= _WORTHWHILE * min(prices.values()))
            if _WORTHWHILE * prices[codec] < lowest:
                yield {"compress": codec} | timing, (lowest := prices[codec])
            if lowest <= _WORTHWHILE * self._floor:
                return

    @cached_property
    def _floor(self) -> float:
        """The price of a step without any exchange."""
        seconds = float(self.machines.computing.max())
        return seconds * self.machines.links.hourly / 3600 if self.dollars else seconds

    def _price(self, cost: Cost) -> float:
        # Time breaks the ties between options that are free.
        return cost.dollars + 1e-12 * cost.seconds if self.dollars else cost.seconds

    def _composed(
        self,
        graph: _Graph,
        every: int,
        baseline: str | None = None,
        momentum: float | None = None,
        **keys: Any,
    ) -> Option:
        keys = {key: value for key, value in keys.items() if value != "none"}
        words = _every(every) + [f"outer {momentum}"] * bool(momentum)
        words += [_WORDS[key].format(value) for key, value in keys.items()]
        rule, keys = graph.rule, keys | ({"outer_momentum": momentum} if momentum else {})
        if keys:
            keys, every = {"every": every, **self.optimizer, **keys}, 1
            if momentum:
                auto = _named(rule, outer="auto", **keys)
                outer = Composed.of(resolved(auto, graph.gossip)).outer
                keys["outer"] = outer and outer.rule
        elif rule == ALL_REDUCE and every > 1:
            rule, keys = "local-sgd", {"every": every}
        method = _named(rule, **{**self.optimizer, **keys})
        title = {"local-sgd": "local SGD"}.get(rule, baseline)
        return self._option(graph, method, every, words, baseline, title)

    def _option(
        self,
        graph: _Graph,
        method: Algorithm,
        local_steps: int,
        words: list[str],
        baseline: str | None = None,
        title: str | None = None,
    ) -> Option:
        name = ", ".join([title or graph.gossip.name, *words])
        gossip = replace(graph.gossip, name=name, local_steps=local_steps)
        cost = cost_of(self.machines, gossip, method := resolved(method, gossip))
        return Option(
            name=name,
            topology=ALL_LINKS if graph.gossip.name == METROPOLIS else graph.gossip.name,
            weights=graph.weights,
            gossip=gossip,
            algorithm=method,
            analysis=graph.analysis,
            cost=cost,
            price=self._price(cost),
            baseline=baseline,
            runnable=not self.machines.unreachable(gossip),
        )


_WORDS = {"compress": "{}", "fragments": "{} fragments", "delay": "delay {}"}


def optimizer_of(method: Algorithm) -> dict[str, Any]:
    """Return the keys that give another rule an algorithm's optimiser."""
    if not (own := Composed.of(method).optimizer).built_in:
        return {"optimizer": own}
    name = next(key for key, kind in reversed(OPTIMIZERS.items()) if isinstance(own, kind))
    options = {key: it for key, it in changed(own).items() if key in keys_of(OPTIMIZERS[name])}
    return {"optimizer": name} | options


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
