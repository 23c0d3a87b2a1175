"""The choice for a language model that is not trained: the lowest price of the loss of DDP.

That price is the price of a step, times the steps that the model of `loss_gap` says are needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from eigengossip.algorithms.parts.blocks import OddLevels
from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.planning.candidate import Candidate, Outlook
from eigengossip.planning.graphs import Graph
from eigengossip.planning.options import ALIKE, ALONE, BASELINES, DDP, DILOCO, Option
from eigengossip.planning.search import CODECS, Keys, Search, timing_keys
from eigengossip.planning.trials import local_search
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.loss.model import LossModel
from eigengossip.theory.stability import is_unstable

#: The outer rates and momenta to try, in the order of how far they carry.
_OUTER = (1, 0.1), (1, 0.3), (1, 0.5), (1, 0.6), (1, 0.7), (1, 0.8), (0.7, 0.9)
_FIRST_OUTER = 2
_CODECS = *CODECS, "int2"
_USUAL_EVERY = 4
_WITHIN = 1.5  # times the lowest price, beyond which an option is not listed
_LEAST_EXCHANGES = 6  # in a job, as in the shortest that were measured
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
        by_diloco = {}
        for search in (it for it in searches if not it.machines.by_clock):
            if _as_baselines_run(search):
                self._add(search.all_reduce, search.ddp, *search.alone())
            found = [self._diloco(search, every) for every in self._rare(search)]
            by_diloco[search] = min((not it.cost.fits, self.total(it)) for it in found)
        optimizer = min(by_diloco, key=by_diloco.__getitem__).optimizer
        for search in searches:
            if search.machines.offload and not any(it.short_of_memory for it in searches):
                continue
            if search.algorithms and search.optimizer == self.reference.optimizer:
                self._add(*search.gossiping())
            elif not search.algorithms and search.optimizer == optimizer:
                for graph in search.graphs.all_reduce, *search.graphs.gossip:
                    self._explore(search, graph)
        for best in self.ranked():
            if best.runnable and best.baseline not in (DDP, ALONE):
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

    def _lowest(self, counts: Callable[[Option], object]) -> float:
        """Return the lowest price of some of the options that can be run."""
        options = (it for it in self.needed if it.runnable and counts(it))
        return min(map(self.total, options), default=math.inf)

    def _steps(self, model: LossModel) -> float:
        return model.rounds_to(self._target, self.rounds)

    def _add(self, *options: Option) -> None:
        for option in options:
            steps, every = self._steps(option.loss), option.local_steps
            self.needed[option] = float(every * np.ceil(steps / every - 1e-6))

    def _local_steps(self, search: Search) -> list[int]:
        fitting = [it for it in search.local_steps if _LEAST_EXCHANGES * it <= self.rounds]
        return fitting or [min(search.local_steps)]

    def _rare(self, search: Search) -> list[int]:
        return [it for it in self._local_steps(search) if it > 1] or [_USUAL_EVERY]

    def _diloco(self, search: Search, every: int) -> Option:
        """Add all-reduce with its best outer step. With the target's optimiser, that is DiLoCo."""
        usual = search.optimizer == self.reference.optimizer and _as_baselines_run(search)
        return self._add_tuned(
            search, search.graphs.all_reduce, every, {}, DILOCO if usual else None
        )

    def _alike(self, best: Option, searches: list[Search]) -> None:
        """Add DiLoCo with an option's parts, and its delay in steps or as a share of a period."""
        search = next(it for it in searches if it.optimizer == best.optimizer)
        search, graph = search.on(offload=best.machines.offload), search.graphs.all_reduce
        timing, codec = best.parts.timing, {"compress": best.parts.codec or "none"}
        for every in self._rare(search):
            fewest = self._tuned(search, graph, every, {})[0]
            if search.floor * fewest > self._lowest(lambda it: it.baseline == ALIKE):
                return
            scaled = math.ceil(timing.delay * every / best.local_steps)
            for delay in sorted({min(timing.delay, every), scaled}):
                keys = codec | timing_keys(min(timing.fragments, every), delay)
                self._add_tuned(search, graph, every, keys, ALIKE)

    def _explore(self, search: Search, graph: Graph) -> None:
        """Add those options that could be the best on a graph, and be listed."""
        gossips = graph is not search.graphs.all_reduce
        if gossips and graph.gossip.name in BASELINES and _as_baselines_run(search):
            self._add(search.composed(graph, 1, graph.gossip.name))
        for every in self._local_steps(search) if search.allows(graph) else ():
            listed = _WITHIN * self._lowest(lambda it: it.baseline != ALONE)
            to_beat = min(listed, self._lowest(lambda it: it.graph is graph and not it.baseline))
            fewest = self._tuned(search, graph, every, {})[0]  # Codecs and delays only add steps.
            if search.floor * fewest > to_beat:
                return  # Even free exchanges would not do, and rarer ones need more steps.
            for keys, cost in search.cheaper_exchanges(graph, every, _CODECS, to_beat / fewest):
                if cost.fits:
                    self._add_tuned(search, graph, every, keys)

    def _add_tuned(
        self, search: Search, graph: Graph, every: int, keys: Keys, baseline: str | None = None
    ) -> Option:
        outer = self._tuned(search, graph, every, keys)[1]
        self._add(option := search.composed(graph, every, baseline, **keys, **outer))
        return option

    def _tuned(self, search: Search, graph: Graph, every: int, keys: Keys) -> tuple[float, Keys]:
        """Return the fewest steps, and the keys of the outer step that takes them."""
        reduces = graph is search.graphs.all_reduce
        coarse = isinstance(search.algorithm(graph, every, **keys).codec, OddLevels)
        found: list[tuple[float, Keys]] = []

        def steps(rule: str, index: int) -> tuple[float]:
            if not 0 <= index < len(_OUTER):
                return (math.inf,)
            rate, momentum = _OUTER[index]
            outer = {"outer": rule, "outer_lr": rate, "outer_momentum": momentum}
            outer = outer | {"outer_anneal": "true"} if every > 1 else {}
            parts = search.algorithm(graph, every, **keys, **outer)
            model = LossModel.of(graph.gossip, parts, search.machines.parameters)
            found.append((self._steps(model), outer))
            return found[-1][:1]

        for rule in ["mixed"] if reduces else ["local"] if coarse else ["local", "mixed"]:
            local_search(_FIRST_OUTER, partial(steps, rule))
        # A job refuses an outer step that is unstable, which the loss hardly shows at its edge.
        for fewest, outer in sorted(found, key=lambda it: it[0]):
            method = search.algorithm(graph, every, **keys, **outer)
            if not is_unstable(method, graph.gossip, elastic=search.machines.elastic):
                return fewest, outer
        return math.inf, {}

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


def _as_baselines_run(search: Search) -> bool:
    """Return whether the sites run in step, and with all their state on the GPU."""
    return not (search.machines.by_clock or search.machines.offload)
