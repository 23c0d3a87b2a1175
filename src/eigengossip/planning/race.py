"""Finding the quickest option while simulating few of them.

Theory gives each option one number, the disagreement that it lets build up. The rounds that the
options tried so far have needed, against that number, predict those of the rest. The most promising
is tried next, until none promises to win. Then the best few run again on fresh seeds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from eigengossip.algorithms.parts.optimizers import SGD
from eigengossip.planning.options import BASELINES, Option
from eigengossip.planning.trials import Track, Trial, rung_of
from eigengossip.problems.constants import Constants
from eigengossip.spectral.estimate import Estimate, mean_of

_PATIENCE = 10  # By default, a run is given up after so many times the rounds of all-reduce.
_HEATS = 16  # the most options that are tried beside the baselines
_FINALISTS = 5
_MARGIN = 1.4  # by which a prediction, or one seed, may overstate a time


@dataclass(eq=False)
class Entry:
    """An option at one step size, with its first trial and those of the final."""

    option: Option
    rung: int
    heat: Trial
    finals: list[Trial] = field(default_factory=list)

    @property
    def trials(self) -> list[Trial]:
        """Those that count. The one that got it into the final would flatter it."""
        return self.finals or [self.heat]

    @property
    def rounds(self) -> Estimate:
        """The rounds to the target, which are infinite if any trial missed it."""
        return mean_of(np.array([trial.reached for trial in self.trials], float))

    @property
    def seconds(self) -> float:
        """The time to the target."""
        return self.rounds.value * self.option.seconds_per_round


@dataclass
class Race:
    """The entries so far, of which the first is all-reduce's."""

    track: Track
    constants: Constants
    seed: int
    max_rounds: int | None = None
    progress: Callable[[str], None] | None = None
    entries: list[Entry] = field(default_factory=list)
    tried: dict[Option, Entry] = field(default_factory=dict)

    @property
    def leader(self) -> Entry:
        """The entry of the least time."""
        return min(self.entries, key=lambda entry: entry.seconds)

    @property
    def most_rounds(self) -> float:
        """After how many a run is given up."""
        first = self.entries[0].heat.reached if self.entries else math.inf
        usual = 2 * self.track.rounds if math.isinf(first) else max(first, 10)
        return self.max_rounds or _PATIENCE * usual

    def run(self, options: list[Option], seeds: int) -> list[Entry]:
        """Return the best entry of each option that was tried, the quickest first.

        The first option must be all-reduce. If the track has no target, this sets one.
        """
        track, rung = self.track, self._likely_rung(options[0])
        if math.isnan(track.target.value):
            self._announce("all-reduce, to find a target")
            rung = track.settle_target(options[0], rung, self.seed)
        first = self._enter(options[0], rung, whole=True).heat
        if track.sign * (first.values[0] - track.target.value) <= 0:
            raise ValueError(f"The model has {track.target} before any training; ask for more.")
        if math.isinf(first.reached):
            raise ValueError(
                f"Even all-reduce does not reach {track.target} in {first.rounds[-1]:,} rounds, "
                f"but ends at {first.values[-1]:.3g}; set an easier target, or raise --max-rounds."
            )
        track.rounds = int(first.reached)
        self._heats(options)
        self._finals(seeds)
        if math.isinf(self.leader.seconds):
            raise ValueError(f"Nothing reaches {track.target} on every seed; set an easier target.")
        ranked = sorted(self.entries, key=lambda entry: entry.seconds)
        judged = [entry for entry in ranked if entry.finals and math.isfinite(entry.seconds)]
        best = {entry.option: entry for entry in reversed(judged + ranked)}
        return [entry for entry in ranked if best[entry.option] is entry]

    def _enter(self, option: Option, rung: int, *, whole: bool) -> Entry:
        """Tune an option. Unless it runs the ``whole`` way, it stops when it is far behind."""
        self._announce(option.name)
        most = self.most_rounds
        if not whole:
            most = min(most, _MARGIN * self.leader.seconds / option.seconds_per_round)
        trials = self.track.tune(option, rung, self.seed, most)
        ranked = sorted(trials, key=lambda it: (trials[it].reached, self.track.level(trials[it])))
        self.entries += [Entry(option, rung, trials[rung]) for rung in ranked]
        self.tried[option] = self.entries[-len(ranked)]
        return self.tried[option]

    def _heats(self, options: list[Option]) -> None:
        """Try the baselines, and then the options that promise most."""
        for option in options:
            if option.name in BASELINES and option not in self.tried:
                self._enter(option, self._likely_rung(option), whole=True)
        for option in sorted(options, key=lambda it: it.seconds_per_round * (1 + it.noise_gain)):
            # What SGD has needed says nothing of another optimiser.
            if (option.parts.outer or option.parts.optimizer != SGD()) and not self._kin(option):
                self._enter(option, self._likely_rung(option), whole=False)
        for _ in range(_HEATS):
            promises = {it: self._promise(it) for it in options if it not in self.tried}
            if min(promises.values(), default=math.inf) > _MARGIN * self.leader.seconds:
                break
            option = min(promises, key=promises.__getitem__)
            self._enter(option, self._likely_rung(option), whole=False)

    def _finals(self, seeds: int) -> None:
        """Run all-reduce and the best entries on fresh seeds, until the leader has been."""
        ranked = sorted(self.entries, key=lambda entry: entry.seconds)
        close = [it for it in ranked[:_FINALISTS] if it.seconds <= _MARGIN * ranked[0].seconds]
        for entry in dict.fromkeys([self.entries[0], *close]):
            self._final(entry, seeds)
        while not self.leader.finals and math.isfinite(self.leader.seconds):
            self._final(self.leader, seeds)

    def _announce(self, text: str) -> None:
        if self.progress:
            self.progress(text)

    def _final(self, entry: Entry, seeds: int) -> None:
        self._announce(f"{entry.option.name}, on fresh seeds")
        for seed in range(self.seed + 1, self.seed + 1 + seeds):
            entry.finals.append(self.track.run(entry.option, entry.rung, seed, self.most_rounds))
            if math.isinf(entry.finals[-1].reached):
                break

    def _spread(self, option: Option) -> float:
        return math.sqrt(option.disagreement(self.constants))

    def _kin(self, option: Option) -> list[Entry]:
        """Return what has been tried with the same kind of step, least disagreement first."""
        kin = [it for it in self.tried.values() if it.option.kind == option.kind]
        return sorted(kin, key=lambda entry: self._spread(entry.option))

    def _likely_rung(self, option: Option) -> int:
        if kin := self._kin(option):
            return min(kin, key=lambda it: abs(self._spread(it.option) - self._spread(option))).rung
        grid = option.algorithm.step_sizes(self.track.problem.step_sizes())
        return rung_of(grid[len(grid) // 2])

    def _needed(self, trial: Trial) -> float:
        """Return a run's rounds. One that was stopped is taken to keep its pace to all-reduce's."""
        usual, track = self.entries[0].heat, self.track
        if math.isfinite(trial.reached):
            return trial.reached
        levels = np.minimum.accumulate(track.sign * usual.values)
        level = np.median(track.sign * trial.values[1:][-3:])
        matched = np.clip(np.interp(level, levels[::-1], usual.rounds[::-1]), 1, usual.reached)
        return float(trial.rounds[-1] * usual.reached / matched)

    def _promise(self, option: Option) -> float:
        """Predict an option's seconds, hopefully: between known rounds, they grow geometrically."""
        least, spread = self.entries[0].heat.reached, self._spread(option)
        kin = self._kin(option) or sorted(
            self.tried.values(), key=lambda it: self._spread(it.option)
        )
        known = [(0.0, least), *((self._spread(it.option), self._needed(it.heat)) for it in kin)]
        spreads, rounds = np.transpose(known)
        # An option needs no more rounds than one with more disagreement was seen to.
        rounds = np.minimum.accumulate(np.maximum(rounds, least)[::-1])[::-1]
        needed = math.exp(np.interp(spread, spreads, np.log(rounds)))
        if spread > spreads[-1] > 0:  # Theory has them grow in a line.
            needed = least + (rounds[-1] - least) * spread / spreads[-1]
        needed = option.gap * math.ceil(needed / option.gap)
        return needed * option.seconds_per_round if needed <= self.most_rounds else math.inf
