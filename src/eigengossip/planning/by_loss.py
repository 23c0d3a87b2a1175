"""The choice for a language model that is not trained: the lowest price of the loss of DDP.

That price is the price of a step, times the steps that the model of `loss_gap` says are needed.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from eigengossip.algorithms.parts.blocks import OddLevels
from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.planning.candidate import Candidate, Outlook
from eigengossip.planning.options import ALIKE, ALONE, BASELINES, DDP, DILOCO, Option
from eigengossip.planning.search import Graph, Search
from eigengossip.planning.trials import local_search
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.loss.model import LossModel
from eigengossip.theory.stability import instability

#: The outer rates and momenta to try, in the order of how far they carry.
_OUTER = (1, 0.1), (1, 0.3), (1, 0.5), (1, 0.6), (1, 0.7), (1, 0.8), (0.7, 0.9)
_FIRST_OUTER = 2
# Under more momentum, an all-reduce in two bits drives the mean away along sharp directions.
_MOST_FED_BACK = 0.5
_CODECS = "none", "bfloat16", "int4", "int2"  # the least lossy first
_FRAGMENTS, _USUAL_EVERY = 8, 4
_WORTHWHILE = 1.02  # the factor that a codec, a delay or fragments must save on a step
_WITHIN = 1.5  # times the lowest price, beyond which an option is not listed
_LEAST_EXCHANGES = 6  # in a job, as in the shortest that were measured
_MARGIN = 1.25  # on the time of an exchange, that a delay leaves
_LISTED = 5  # graphs, beside the baselines
_LENGTHS = np.geomspace(0.25, 4, 17)  # of an outlook, relative to the steps that are needed


@dataclass
class LossSearch:
    """Options, with the steps that each needs for the loss of ``reference`` after ``rounds``."""

    reference: Option
    rounds: int
    needed: dict[Option, float] = field(default_factory=dict)

    def run(self, searches: list[Search]) -> None:
        """Try the baselines in each search, and then gossip in those whose optimiser did best."""
        leads = {}
        for search in (it for it in searches if not it.by_clock):
            if search.plain:
                self._add(search.all_reduce, search.ddp, *search.alone)
            found = [self._diloco(search, every) for every in self._rare(search)]
            leads[search] = min((not it.cost.fits, self.total(it)) for it in found)
        optimizer = min(leads, key=leads.__getitem__).optimizer
        for search in searches:
            if search.machines.offload and self._fits_without_offload:
                continue
            if search.algorithms:
                self._add(*(search.gossiping() if search.optimizer == self.reference.keys else ()))
            elif search.optimizer == optimizer:
                self._explore(search)
        for best in self.ranked():
            if best.runnable and best.baseline not in (DDP, ALONE):
                with suppress(ValueError):  # All-reduce does not take every codec.
                    self._alike(best, searches)
                return

    def total(self, option: Option) -> float:
        """Return the price of reaching the target."""
        steps = self.needed[option]
        return steps * option.price if math.isfinite(steps) else math.inf

    def ranked(self) -> list[Option]:
        """Return the options that can be run, and then the others, the cheapest first."""
        return sorted(
            self.needed, key=lambda it: (not it.runnable, self.total(it), not it.baseline)
        )

    def shortlist(self) -> list[Candidate]:
        """Return the best of each baseline, of each rule that was named, and of a few graphs."""
        ranked, kept, graphs = self.ranked(), dict[Any, Option](), dict[str, Option]()
        for it in ranked:
            if it.baseline:
                kept.setdefault((it.baseline, it.baseline == DDP and it.parts.optimizer), it)
            elif not isinstance(it.parts.rule, DSGD):
                kept.setdefault(it.parts.rule, it)
            elif it.runnable and (not graphs or self.total(it) <= _WITHIN * self.total(ranked[0])):
                graphs.setdefault(it.topology, it)
        rest = [
            it for it in (*kept.values(), *islice(graphs.values(), _LISTED)) if it is not ranked[0]
        ]
        return [self._candidate(it) for it in (ranked[0], *sorted(rest, key=self.total))]

    @cached_property
    def _target(self) -> float:
        return self.reference.loss.log_loss(self.rounds)

    @property
    def _lowest(self) -> float:
        """The lowest price of the options that use all sites."""
        together = (it for it in self.needed if it.runnable and it.baseline != ALONE)
        return min(map(self.total, together), default=math.inf)

    @property
    def _fits_without_offload(self) -> bool:
        usual = [it for it in self.needed if it.parts.outer and not it.machines.offload]
        return all(it.cost.fits for it in usual)

    def _steps(self, model: LossModel) -> float:
        return model.rounds_to(self._target, self.rounds)

    def _add(self, *options: Option) -> None:
        for option in options:
            steps = self._steps(option.loss)
            self.needed[option] = steps if math.isinf(steps) else _whole(steps, option.gap)

    def _gaps(self, search: Search) -> list[int]:
        fitting = [it for it in search.gaps if _LEAST_EXCHANGES * it <= self.rounds]
        return fitting or [min(search.gaps)]

    def _rare(self, search: Search) -> list[int]:
        return [it for it in self._gaps(search) if it > 1] or [_USUAL_EVERY]

    def _diloco(self, search: Search, every: int) -> Option:
        """Add all-reduce with its best outer step. With the target's optimiser, that is DiLoCo."""
        baseline = DILOCO if search.optimizer == self.reference.keys and search.plain else None
        outer = self._tuned(search, search.everyone, every, {})[1]
        self._add(found := search.composed(search.everyone, every, baseline, **outer))
        return found

    def _alike(self, best: Option, searches: list[Search]) -> None:
        """Add DiLoCo with an option's parts, and its delay in steps or as a share of a period."""
        search = next(it for it in searches if it.optimizer == best.keys and not it.by_clock)
        search = replace(search, machines=replace(search.machines, offload=best.machines.offload))
        timing, codec = best.parts.timing, {"compress": best.parts.codec or "none"}
        for every in self._rare(search):
            for delay in sorted({min(timing.delay, every), -(-every * timing.delay // best.gap)}):
                keys: dict[str, Any] = codec | _timing(min(timing.fragments, every), delay)
                keys |= self._tuned(search, search.everyone, every, keys)[1]
                self._add(search.composed(search.everyone, every, ALIKE, **keys))

    def _explore(self, search: Search) -> None:
        for graph in search.every_graph:
            if search.plain and graph.gossip.name in BASELINES and graph is not search.everyone:
                self._add(search.composed(graph, 1, graph.gossip.name))
            if not search.allows(graph):
                continue
            for every in self._gaps(search):
                if search.floor * self._tuned(search, graph, every, {})[0] > _WITHIN * self._lowest:
                    break  # Even free exchanges would not do, and rarer ones need more steps.
                for keys in self._savings(search, graph, every):
                    keys |= self._tuned(search, graph, every, keys)[1]
                    self._add(search.composed(graph, every, **keys))

    def _savings(self, search: Search, graph: Graph, every: int) -> Iterator[dict[str, Any]]:
        """Yield ever coarser codecs while they pay, each with the delays that hide its exchange."""
        lowest, outer = math.inf, {"outer": "local"} if every > 1 else {}
        for codec in _CODECS:
            keys: dict[str, Any] = {"compress": codec}
            waiting = search.cost(graph, every, **outer, **keys)
            if _WORTHWHILE * (price := search.price(waiting)) >= lowest and waiting.fits:
                continue
            lowest = price
            yield from () if search.by_clock else [dict(keys)]
            for fragments in sorted({1, min(_FRAGMENTS, every)}):
                # Each fragment waits for the latency, and for its share of the bytes.
                whole = search.cost(graph, every, **outer, **keys, fragments=fragments)
                steps = (1 / whole.compute_share - 1) * every / fragments
                delay = min(math.ceil(_MARGIN * steps), max(1, every // 2))
                delayed = keys | _timing(fragments, delay)
                cost = search.cost(graph, every, **outer, **delayed)
                if search.by_clock and cost.compute_share < 1 / _MARGIN:
                    continue
                if search.by_clock or _WORTHWHILE * search.price(cost) < price:
                    price = search.price(cost) if cost.fits else price
                    yield delayed

    def _tuned(
        self, search: Search, graph: Graph, every: int, keys: dict[str, Any]
    ) -> tuple[float, dict[str, Any]]:
        """Return the fewest steps, and the keys of the outer step that takes them."""
        coarse = isinstance(search.algorithm(graph, every, **keys).codec, OddLevels)
        rules = ["mixed"] if graph is search.everyone else ["local"] + ["mixed"] * (not coarse)
        most = _MOST_FED_BACK if coarse and graph is search.everyone else 1
        found: dict[tuple[str, int], tuple[float, dict[str, Any]]] = {}

        def steps(rule: str, index: int) -> tuple[float]:
            if not 0 <= index < len(_OUTER) or _OUTER[index][1] > most:
                return (math.inf,)
            rate, momentum = _OUTER[index]
            outer = {"outer": rule, "outer_lr": rate, "outer_momentum": momentum}
            outer = outer | {"outer_anneal": "true"} if every > 1 else {}
            parts = search.algorithm(graph, every, **keys, **outer)
            model = LossModel.of(graph.gossip, parts, search.machines.parameters)
            found[rule, index] = self._steps(model), outer
            return found[rule, index][:1]

        for rule in rules:
            local_search(_FIRST_OUTER, partial(steps, rule))
        # A job refuses an outer step that is unstable, which the loss hardly shows at its edge.
        return next(
            (steps, outer)
            for steps, outer in sorted(found.values(), key=lambda it: it[0])
            if outer.get("outer") != "mixed"
            or graph is search.everyone
            or not instability(search.algorithm(graph, every, **outer), graph.gossip)
        )

    def _candidate(self, option: Option) -> Candidate:
        model, reference, steps = option.loss, self.reference.loss, self.needed[option]
        lengths = _LENGTHS * (steps if math.isfinite(steps) else self.rounds)
        losses = np.array([model.log_loss(it) for it in lengths])
        errors = np.array([model.error(it, reference, self.rounds) for it in lengths])
        middle, error = len(lengths) // 2, math.nan
        if math.isfinite(steps):
            error = -steps * errors[middle] / np.gradient(losses, np.log(lengths))[middle]
        found = Candidate.of(option, rounds=Estimate(steps, float(error)), gap_at=self.rounds)
        outlook = Outlook(lengths * option.cost.seconds, np.expm1(losses - self._target), errors)
        return replace(found, outlook=outlook)


def _timing(fragments: int, delay: int) -> dict[str, int]:
    return ({"fragments": fragments} if fragments > 1 else {}) | ({"delay": delay} if delay else {})


def _whole(steps: float, period: int) -> float:
    return float(period * math.ceil(steps / period - 1e-6))
