"""The three ways to rank what a search lists: by costs, by theory and by simulation."""

import math
from dataclasses import dataclass, field

from eigengossip.algorithms.presets import algorithms
from eigengossip.core.limits import number
from eigengossip.design.time_limit import TimeLimit
from eigengossip.planning import front, rates
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.comparison import Comparison
from eigengossip.planning.options import Option
from eigengossip.planning.search import Search
from eigengossip.planning.trials import Target, step_size
from eigengossip.problems.constants import Constants

_NON_IID = 0.3  # the zeta, as a share of sigma, from which tracking may pay


@dataclass
class Ranking:
    """The options of a search, and the shortlist that was made of them."""

    search: Search
    constants: Constants | None = None
    target: Target | None = None
    options: list[Option] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timer: TimeLimit = field(default_factory=TimeLimit)

    def __post_init__(self) -> None:
        """List the options, up to Ctrl-C."""
        known = self.constants
        drifts = known and known.heterogeneity > _NON_IID * known.noise
        tracks = drifts and self.search.optimizer == {"optimizer": "sgd"}
        with self.timer.stoppable():
            for option in self.search.options(algorithms("tracking") if tracks else []):
                self.options.append(option)

    def require_any(self, options: list[Option]) -> None:
        """Pass Ctrl-C on if it has left nothing to recommend."""
        if self.timer.status == "interrupted" and not any(it.runnable for it in options):
            raise KeyboardInterrupt

    def set_target(self, target: Target, *, picked_at: int | None) -> None:
        """Note the target, and the rounds of all-reduce that gave it if the user did not."""
        self.target = target
        if picked_at:
            self.notes.append(
                f"No target was given, so it is {target}, about what all-reduce reaches in "
                f"{picked_at:,} rounds; --target-loss, --target-accuracy or --rounds set another."
            )


def by_costs(search: Search) -> Ranking:
    """Trade the price of a step against the noise gain."""
    found = Ranking(search)
    found.require_any(found.options)
    found.candidates = front.shortlist(found.options)
    found.notes.append("Nothing was trained; --simulate lets a small model stand in for this one.")
    return found


def by_theory(search: Search, constants: Constants, target: Target, rounds: int) -> Ranking:
    """Rank by the paper's rate. A target of NaN is all-reduce's loss after so many rounds."""
    number("squared_distance", constants.squared_distance, positive=True)
    found = Ranking(search, constants)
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
    found = Ranking(next(it for it in searches if it.all_reduce is winner), comparison.constants)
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
    found.candidates = [
        Candidate.of(it.option, step_size(it.index), it.rounds, it.trials) for it in entries
    ]
    return found
