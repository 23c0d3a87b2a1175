"""Finding the quickest option while simulating few of them.

Theory gives each option one number, the disagreement that it lets build up. The rounds that the
options tried so far have needed, against that number, predict those of the rest. The most promising
is tried next, until none promises to win or several in a row have lost. Then the best few run
again on fresh seeds.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from eigengossip.algorithms.parts.optimizers import SGD
from eigengossip.planning.options import DDP, DILOCO, Option
from eigengossip.planning.trials import Trial, TrialRunner, grid_index
from eigengossip.problems.constants import Constants
from eigengossip.spectral.estimate import Estimate, mean_of

_PATIENCE = 10  # By default, a run is stopped after so many times the rounds of all-reduce.
_SCREENED = 16  # the most options that are tried beside the baselines
_STALE = 6  # of those in a row that bring no new leader, after which screening ends
_FINALISTS, _TIED = 5, 1.01  # entries, and the ratio of two prices that are the same
_MARGIN = 1.4  # by which a prediction, or one seed, may overstate a price
_total = attrgetter("total")


@dataclass(eq=False)
class Entry:
    """An option at one step size, with the trial that it was tuned on and those on fresh seeds."""

    option: Option
    index: int
    first: Trial
    finals: list[Trial] = field(default_factory=list)

    @property
    def trials(self) -> list[Trial]:
        """Those that count. The one that it was chosen for would flatter it."""
        return self.finals or [self.first]

    @property
    def rounds(self) -> Estimate:
        """The rounds to the target, which are infinite if any trial missed it."""
        return mean_of(np.array([trial.reached for trial in self.trials], float))

    @property
    def total(self) -> float:
        """The price of reaching the target."""
        rounds = self.rounds.value
        return rounds * self.option.price if math.isfinite(rounds) else math.inf


@dataclass
class Comparison:
    """The entries so far, of which the first is all-reduce's."""

    runner: TrialRunner
    constants: Constants
    seed: int
    max_rounds: int | None = None
    progress: Callable[[str], None] | None = None
    entries: list[Entry] = field(default_factory=list)
    tried: dict[Option, Entry] = field(default_factory=dict)
    _ddp: Entry | None = None

    @property
    def leader(self) -> Entry:
        """The cheapest entry, of those that can be run if there are any."""
        return min(self.entries, key=_rank)

    @property
    def most_rounds(self) -> float:
        """After how many a run is stopped."""
        first = self.entries[0].first.reached if self.entries else math.inf
        usual = 2 * self.runner.rounds if math.isinf(first) else max(first, 10)
        return self.max_rounds or _PATIENCE * usual

    def start(self, references: list[Option]) -> Option:
        """Tune all-reduce with each optimiser, and return the best. Set any missing target."""
        runner, indices = self.runner, {it: self._likely_index(it) for it in references}
        if math.isnan(runner.target.value):
            self._announce("all-reduce, to find a target")
            indices = dict([runner.settle_target(indices, self.seed)])
        tuned = [self._tuned(option, index, self.most_rounds) for option, index in indices.items()]
        self.entries = min(tuned, key=lambda it: (it[0].first.reached, runner.level(it[0].first)))
        best, first = self.entries[0], self.entries[0].first
        if runner.sign * (first.values[0] - runner.target.value) <= 0:
            raise ValueError(f"The model has {runner.target} before any training; ask for more.")
        if math.isinf(first.reached):
            raise ValueError(
                f"Even all-reduce does not reach {runner.target} in {first.rounds[-1]:,} rounds, "
                f"but ends at {first.values[-1]:.3g}; set an easier target, or raise --max-rounds."
            )
        runner.rounds, self.tried[best.option] = int(first.reached), best
        return best.option

    def run(self, options: list[Option], seeds: int) -> None:
        """Tune the baselines and the options that promise most, and judge the best afresh."""
        waiting = [it for it in options if it not in self.tried and it.baseline != DDP]
        self._baselines(waiting)
        self._screen([it for it in waiting if not it.baseline])
        self._finals(seeds)
        for option in (it for it in options if it.baseline == DDP):
            if not option.parts.optimizer.linear:
                self._ddp = self._tuned(option, self.entries[0].index, self.most_rounds)[0]
                self._final(self._ddp, seeds)

    def results(self, options: list[Option]) -> list[Entry]:
        """Return the best entry of each option that was tried, the cheapest first.

        With a linear optimiser DDP is all-reduce, so it needs no runs of its own.
        """
        ranked = sorted(self.entries, key=_total)
        judged = [entry for entry in ranked if entry.finals and math.isfinite(entry.total)]
        best = {entry.option: entry for entry in reversed(judged + ranked)}
        exact = best[self.entries[0].option]
        ddp = [self._ddp or replace(exact, option=it) for it in options if it.baseline == DDP]
        return sorted([*(it for it in ranked if best[it.option] is it), *ddp], key=_rank)

    def _tuned(self, option: Option, index: int, most: float) -> list[Entry]:
        self._announce(option.name)
        trials = self.runner.tune(option, index, self.seed, most)
        ranked = sorted(trials, key=lambda it: (trials[it].reached, self.runner.level(trials[it])))
        return [Entry(option, index, trials[index]) for index in ranked]

    def _enter(self, option: Option, to_beat: float) -> None:
        """Tune an option. Its runs stop when they are far behind a price."""
        most = min(self.most_rounds, _MARGIN * to_beat / option.price)
        entries = self._tuned(option, self._likely_index(option), most)
        self.tried[option] = entries[0]
        self.entries += entries

    def _baselines(self, options: list[Option]) -> None:
        """Each DiLoCo has only the others to beat. Plain gossip goes all the way under SGD."""
        for option in sorted(options, key=lambda it: it.price * math.sqrt(it.local_steps)):
            if option.baseline == DILOCO:
                self._enter(option, min(map(_total, self._diloco), default=math.inf))
        for option in options:
            if option.baseline and option not in self.tried:
                self._enter(option, math.inf if option.parts.optimizer == SGD() else self._to_beat)

    def _screen(self, options: list[Option]) -> None:
        for option in sorted(options, key=lambda it: it.price * (1 + it.noise_gain)):
            # What SGD has needed says nothing of another optimiser.
            unlike_sgd = option.parts.outer or option.parts.optimizer != SGD()
            if unlike_sgd and not self._similar(option):
                self._enter(option, self._to_beat)
        leaders = deque([self.leader], maxlen=_STALE + 1)
        for _ in range(_SCREENED):
            predicted = {it: self._predicted_price(it) for it in options if it not in self.tried}
            if not predicted or min(predicted.values()) > _MARGIN * self._to_beat:
                break
            self._enter(min(predicted, key=predicted.__getitem__), self._to_beat)
            leaders.append(self.leader)
            if leaders.count(self.leader) > _STALE:
                break

    def _finals(self, seeds: int) -> None:
        """Run the best entries, all-reduce and DiLoCo on fresh seeds, until the leader has been."""
        ranked = sorted(self.entries, key=_rank)
        # Rounds come in whole periods, so several entries may tie for the last place.
        last = max(map(_total, ranked[:_FINALISTS]))
        most = min(_TIED * last, _MARGIN * ranked[0].total)
        close = [it for it in ranked[: 2 * _FINALISTS] if it.total <= most]
        diloco = sorted(self._diloco, key=_total)[:1]
        for entry in dict.fromkeys([*close, self.entries[0], *diloco]):
            self._final(entry, seeds)
        while waiting := [
            entry
            for entry in (self.leader, *sorted(self._diloco, key=_total)[:1])
            if not entry.finals and math.isfinite(entry.total)
        ]:
            self._final(waiting[0], seeds)

    def _final(self, entry: Entry, seeds: int) -> None:
        self._announce(f"{entry.option.name}, on fresh seeds")
        for seed in range(self.seed + 1, self.seed + 1 + seeds):
            if math.isfinite(entry.total):
                entry.finals += [self.runner.run(entry.option, entry.index, seed, self.most_rounds)]

    @property
    def _diloco(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.option.baseline == DILOCO]

    @property
    def _to_beat(self) -> float:
        return self.leader.total if self.leader.option.runnable else math.inf

    def _announce(self, text: str) -> None:
        if self.progress:
            self.progress(text)

    def _spread(self, option: Option) -> float:
        return math.sqrt(option.disagreement(self.constants))

    def _similar(self, option: Option) -> list[Entry]:
        """Return what has been tried with the same kind of step."""
        return [it for it in self.tried.values() if it.option.kind == option.kind]

    def _likely_index(self, option: Option) -> int:
        exact = [it for it in self.entries[:1] if it.option.optimizer == option.optimizer]
        if similar := self._similar(option) or exact:
            spread = self._spread(option)
            return min(similar, key=lambda it: abs(self._spread(it.option) - spread)).index
        grid = option.algorithm.step_sizes(self.runner.problem.step_sizes())
        return grid_index(grid[len(grid) // 2])

    def _needed(self, trial: Trial) -> float:
        """Return a run's rounds. One that was stopped is taken to keep its pace to all-reduce's."""
        usual, runner = self.entries[0].first, self.runner
        if math.isfinite(trial.reached):
            return trial.reached
        levels = np.minimum.accumulate(runner.sign * usual.values)
        level = (runner.sign * trial.values[1:][-2:]).min()
        matched = np.clip(np.interp(level, levels[::-1], usual.rounds[::-1]), 1, usual.reached)
        return float(trial.rounds[-1] * usual.reached / matched)

    def _predicted_price(self, option: Option) -> float:
        """Return an optimistic price, from the rounds that similar options have needed."""
        similar = self._similar(option) or self.tried.values()
        known = sorted((self._spread(it.option), self._needed(it.first)) for it in similar)
        spreads, rounds = np.transpose([(0.0, self.entries[0].first.reached), *known])
        # An option needs no more rounds than one with more disagreement was seen to.
        rounds, spread = np.minimum.accumulate(rounds[::-1])[::-1], self._spread(option)
        needed = math.exp(np.interp(spread, spreads, np.log(rounds)))
        if spread > spreads[-1] > 0:  # Theory has them grow linearly.
            needed = rounds[0] + (rounds[-1] - rounds[0]) * spread / spreads[-1]
        needed = option.local_steps * math.ceil(needed / option.local_steps)
        return needed * option.price if needed <= self.most_rounds else math.inf


def _rank(entry: Entry) -> tuple[bool, bool, float]:
    return math.isinf(entry.total), not entry.option.runnable, entry.total
