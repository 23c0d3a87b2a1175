"""The three ways to rank a search: by the models of cost and loss, by theory and by simulation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from eigengossip.algorithms.presets import algorithms
from eigengossip.core.limits import number
from eigengossip.design.time_limit import TimeLimit
from eigengossip.io.display import duration, volume
from eigengossip.planning import rates
from eigengossip.planning.by_loss import LossSearch
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.comparison import Comparison
from eigengossip.planning.options import NO_MEMORY, Option
from eigengossip.planning.search import Search
from eigengossip.planning.trials import Target, step_size
from eigengossip.problems.constants import Constants

_NON_IID = 0.3  # the zeta, as a share of sigma, from which tracking may pay
_UNEVEN = 1.05  # the ratio of two speeds from which exchanges by the clock may pay
_CPU_RATE = 5e10  # bytes a second, which every GPU exceeds


@dataclass
class Ranking:
    """The options of a search, and the shortlist that was made of them."""

    constants: Constants | None = None
    target: Target | None = None
    options: list[Option] = field(default_factory=list)
    needed: dict[Option, float] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timer: TimeLimit = field(default_factory=TimeLimit)

    def list_options(self, search: Search) -> None:
        """List them up to Ctrl-C."""
        known = self.constants
        drifts = known and known.heterogeneity > _NON_IID * known.noise
        tracks = drifts and search.optimizer == {"optimizer": "sgd"}
        with self.timer.stoppable():
            for option in search.options(algorithms("tracking") if tracks else []):
                self.options.append(option)

    def require_any(self, options: list[Option]) -> None:
        """Raise if nothing can be recommended. If Ctrl-C is the cause, pass that on."""
        if any(it.runnable for it in options):
            return
        if self.timer.status == "interrupted":
            raise KeyboardInterrupt
        if sizes := [it.cost.memory for it in options if it.obstacle == NO_MEMORY]:
            raise ValueError(
                f"Nothing fits the GPUs: the least is {volume(min(sizes))} on each, without "
                "activations; give the sites more ranks (--site-table), or train a smaller model."
            )
        if options:
            raise ValueError("No algorithm suits gossip on these links; name another, or none.")

    def set_target(self, target: Target, *, picked_at: int | None) -> None:
        """Note the target, and the rounds of all-reduce that gave it if the user did not."""
        self.target = target
        if picked_at:
            self.notes.append(
                f"No target was given, so it is {target}, about what all-reduce reaches in "
                f"{picked_at:,} rounds; --target-loss, --target-accuracy or --rounds set another."
            )


def by_costs(searches: list[Search], rounds: int) -> Ranking:
    """Rank by the price of the loss that DDP has after so many rounds of the first optimiser."""
    found = _ranked_by_costs(searches, rounds)
    found.notes += _on_losses(found.candidates[0], searches, rounds)
    return found


def _ranked_by_costs(searches: list[Search], rounds: int) -> Ranking:
    found, usual = Ranking(target=Target("rounds_of_ddp", rounds)), searches[0]
    speeds = [site.speed for site in usual.machines.links.sites]
    if max(speeds) > _UNEVEN * min(speeds) and not usual.algorithms:
        searches = [*searches, *(it.on(by_clock=True) for it in searches)]
    if any(site.gpu_memory for site in usual.machines.links.sites):
        searches = [*searches, *(it.on(offload=True) for it in searches)]
    search = LossSearch(usual.ddp, rounds)
    with found.timer.stoppable():
        search.run(searches)
    found.options, found.needed = list(search.needed), search.needed
    found.require_any(found.options)
    found.candidates = search.shortlist()
    return found


def _on_losses(best: Candidate, searches: list[Search], rounds: int) -> Iterator[str]:
    """Say what a plan that has trained nothing rests on."""
    machines, sites = searches[0].machines, searches[0].machines.links.sites
    yield "Nothing was trained: losses are estimates for a language model that starts from scratch."
    if beyond := best.option.loss.extrapolated(rounds):
        yield f"They are an extrapolation, as no run with {' or '.join(beyond)} was measured here."
    if not machines.has_gpus:
        return
    if not any(site.gpu_memory for site in sites):
        size = volume(best.memory_bytes)
        yield f"Each GPU is assumed to hold {size} and the activations; --gpu-memory checks that."
    if slow := [it.name for it in sites if (it.memory_rate or math.inf) < _CPU_RATE]:
        gpus = tuple(replace(it, memory_rate=None) if it.name in slow else it for it in sites)
        on_gpus = [it.on(links=replace(machines.links, sites=gpus)) for it in searches]
        other = _ranked_by_costs(on_gpus, rounds).candidates[0]
        if other.name != best.name or best.seconds_to_target > 1.05 * other.seconds_to_target:
            yield (
                f"The memory_rate of {slow[0]} is that of a CPU, and decides this plan. At a GPU's "
                f"rate, it would be {other.name}, in {duration(other.seconds_to_target)}; "
                "probe with --device cuda."
            )


def by_theory(search: Search, constants: Constants, target: Target, rounds: int) -> Ranking:
    """Rank by the paper's rate. A target of NaN is all-reduce's loss after so many rounds."""
    number("squared_distance", constants.squared_distance, positive=True)
    found = Ranking(constants)
    found.list_options(search)
    found.require_any(found.options)
    if picked := math.isnan(target.value):
        loss = rates.loss_after(search.all_reduce, constants, rounds)
        target = target._replace(value=float(f"{loss:.2g}"))
    found.set_target(target, picked_at=rounds if picked else None)
    found.candidates = rates.shortlist(found.options, constants, target.value)
    found.notes.append(
        "This ranking is theory, not a simulation: its rounds and step sizes are orders of "
        "magnitude, and its zeta is a worst case. Give data (--data) to simulate the candidates."
    )
    return found


def by_simulation(searches: list[Search], comparison: Comparison, seeds: int) -> Ranking:
    """Train the options of the search whose optimiser does best under all-reduce."""
    runner = comparison.runner
    picked_at = runner.rounds if math.isnan(runner.target.value) else None
    winner = comparison.start([it.all_reduce for it in searches])
    found = Ranking(comparison.constants)
    found.list_options(next(it for it in searches if it.all_reduce is winner))
    found.require_any(found.options if found.timer.status == "finished" else [winner])
    found.set_target(runner.target, picked_at=picked_at)
    if found.timer.status == "finished":
        with found.timer.stoppable():
            comparison.run(found.options, seeds)
    found.require_any([it.option for it in comparison.entries if math.isfinite(it.total)])

    best, *_ = entries = comparison.results(found.options)
    if math.isinf(best.total) or not best.option.runnable:
        raise ValueError(f"Nothing reaches {runner.target} on every seed; set an easier target.")
    stopped = [it.option.price for it in entries if math.isinf(it.total)]
    if 2 * comparison.most_rounds * min(stopped, default=math.inf) < best.total:
        found.notes.append(
            f"Some candidates were stopped after {comparison.most_rounds:,.0f} rounds, with time "
            "in hand; --max-rounds gives them more."
        )
    rounds = picked_at or runner.rounds if "context" in runner.problem.settings() else None
    found.candidates = [
        Candidate.of(it.option, step_size(it.index), it.rounds, it.trials, rounds) for it in entries
    ]
    return found
