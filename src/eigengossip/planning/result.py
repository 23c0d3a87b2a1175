"""What a plan holds, and how it explains itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from eigengossip.algorithms.base import Algorithm
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import duration, figure, html_table
from eigengossip.planning.options import ALL_LINKS, ALL_REDUCE, BASELINES, METROPOLIS, Option
from eigengossip.planning.trials import Target, Trial
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.stability import affordable_gain
from eigengossip.timing.links import Links

_ALIKE = 0.05  # Times that differ by less are as good as each other.


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to train, at its best step size.

    Attributes
    ----------
    topology, weights, algorithm, local_steps, step_size
        What to run. Nodes exchange models once in ``local_steps`` rounds.
    noise_gain
        Q, exactly. With local steps it is the mean over the rounds between two exchanges.
    seconds_per_round
        An estimate by `seconds_per_round`.
    rounds_to_target, seconds_to_target
        The mean over ``seeds`` simulated runs, or theory's order of magnitude if there are none.
        They are infinite if a run was stopped short of the target.
    seconds_to_target_stderr
        The standard error over those runs, or NaN if there are fewer than two.
    gossip, definition, trials
        The gossip and the `Algorithm` themselves, and the runs' curves.
    algorithm_noise_gain, algorithm_noise_gain_error
        As in `Analysis`, or None if an estimate would take long.
    """

    name: str
    topology: str
    weights: str
    algorithm: str
    local_steps: int
    step_size: float
    noise_gain: float
    seconds_per_round: float
    rounds_to_target: float
    seconds_to_target: float
    seconds_to_target_stderr: float
    seeds: int
    gossip: Gossip = field(repr=False)
    definition: Algorithm = field(repr=False)
    trials: tuple[Trial, ...] = field(repr=False)
    algorithm_noise_gain: float | None = None
    algorithm_noise_gain_error: float | None = None

    @classmethod
    def of(cls, option: Option, size: float, rounds: Estimate, trials: list[Trial]) -> "Candidate":
        """Join an option with its step size and the rounds that it needs."""
        pace, reached = option.seconds_per_round, math.isfinite(rounds.value)
        gain = affordable_gain(option.parts, option.algorithm.gossip(option.gossip))
        return cls(
            name=option.name,
            topology=option.topology,
            weights=option.weights,
            algorithm=option.algorithm.name,
            local_steps=option.gap,
            step_size=size,
            noise_gain=option.noise_gain,
            seconds_per_round=pace,
            rounds_to_target=rounds.value,
            seconds_to_target=rounds.value * pace,
            seconds_to_target_stderr=rounds.error * pace if reached else math.nan,
            seeds=len(trials),
            gossip=option.gossip,
            definition=option.algorithm,
            trials=tuple(trials),
            algorithm_noise_gain=gain and gain.value,
            algorithm_noise_gain_error=gain and gain.error,
        )

    def summary(self) -> dict[str, Any]:
        """Return its numbers and words."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def cells(self) -> dict[str, str]:
        """Return its row of a table."""
        reached = math.isfinite(self.rounds_to_target)
        stopped = f"over {self.trials[-1].rounds[-1]:,}" if self.trials else "-"
        return {
            "candidate": self.name,
            "time to target": duration(self.seconds_to_target, self.seconds_to_target_stderr),
            "a round": duration(self.seconds_per_round),
            "rounds": figure(self.rounds_to_target, digits=3) if reached else stopped,
            "noise gain Q": figure(round(self.noise_gain, 12), digits=3),
            "algorithm's gain": figure(
                self.algorithm_noise_gain, self.algorithm_noise_gain_error, 3
            ),
            "step": figure(self.step_size) if reached else "-",
            "seeds": str(self.seeds),
        }


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The answer of `plan`.

    Attributes
    ----------
    candidates
        The shortlist, the quickest first.
    considered
        Each option's name, seconds a round and noise gain, on the shortlist or not.
    basis
        ``simulation`` or ``theory``.
    noise, heterogeneity
        sigma and zeta: as given, or root mean squares over the nodes, estimated at the start.
    parameters, compute_seconds
        The size of the model, and a node's seconds for one minibatch.
    workload
        The model, the data and the batch size, as a command takes them.
    notes
        What was assumed or fell short, in sentences for the user.
    """

    candidates: tuple[Candidate, ...]
    considered: tuple[tuple[str, float, float], ...]
    basis: str
    target: Target
    noise: float
    heterogeneity: float
    links: Links
    parameters: int
    compute_seconds: float
    workload: Mapping[str, Any]
    notes: tuple[str, ...]

    @property
    def best(self) -> Candidate:
        """The candidate that is recommended."""
        return self.candidates[0]

    @property
    def recommended(self) -> str:
        """Its name."""
        return self.best.name

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments with which `simulate` or `train` runs it, for its slowest seed's rounds."""
        best = self.best
        rounds = int(max([trial.reached for trial in best.trials] or [best.rounds_to_target]))
        own = {"algorithm": best.definition, "step_size": best.step_size, "rounds": rounds}
        return own | {key: self.workload[key] for key in self.workload.keys() & {"batch_size"}}

    @property
    def gossip(self) -> Gossip:
        """Its gossip, which carries the settings and the workload to a file."""
        gossip = self.best.gossip
        # The costs that it was designed for include a model's transfer, and are no latencies.
        schedule = replace(gossip.schedule, network=replace(gossip.network, costs={}))
        training = {**self.workload, **self.settings, "algorithm": self.best.algorithm}
        return replace(gossip, schedule=schedule, training=training)

    @property
    def speedups(self) -> dict[str, float]:
        """How many times as long each baseline takes: infinite if it did not reach the target."""
        times = {each.name: each.seconds_to_target for each in self.candidates}
        return {key: times[key] / self.best.seconds_to_target for key in BASELINES if key in times}

    @property
    def reason(self) -> str:
        """Why, in plain words, and whether something simpler is as good."""
        best = self.best
        time = duration(best.seconds_to_target, best.seconds_to_target_stderr)
        said = f"It reaches {self.target} in {time}"
        if self.basis == "theory":
            said = f"By theory alone, it reaches {self.target} in about {time}"
        usual = next(each for each in self.candidates if each.name == ALL_REDUCE)
        if best is usual:
            return f"{said}: on these links, no gossip saves enough time to beat all-reduce."
        if math.isfinite(usual.seconds_to_target):
            extra = best.rounds_to_target / usual.rounds_to_target
            rounds = f"needs {extra:.1f} times as many" if extra > 1.05 else "needs no more of them"
            said += (
                f", where all-reduce takes {duration(usual.seconds_to_target)}: its rounds last "
                f"{duration(best.seconds_per_round)} against {duration(usual.seconds_per_round)}, "
                f"and it {rounds}"
            )
        return " ".join([f"{said}.", *self._simpler()])

    @property
    def method(self) -> str:
        """What kind of number each one is."""
        pace = (
            f"A shortlist from {len(self.considered)} options. Q is exact, and the time of a round "
            "is a model's estimate."
        )
        if self.basis == "theory":
            return f"{pace} Rounds and step sizes are theory's orders of magnitude."
        return (
            f"{pace} Rounds are simulated until the nodes' own models reach the target on a fixed "
            "sample; ± is a standard error over seeds, without the error of that model."
        )

    def summary(self) -> dict[str, Any]:
        """Return all but the gossip and the curves, as plain values."""
        plain = (
            "basis",
            "noise",
            "heterogeneity",
            "parameters",
            "compute_seconds",
            "speedups",
            "notes",
        )
        return {
            "recommended": self.recommended,
            "reason": self.reason,
            "target": self.target._asdict(),
            "candidates": [each.summary() for each in self.candidates],
            **{key: getattr(self, key) for key in plain},
        }

    def _simpler(self) -> list[str]:
        best = self.best
        if best.topology == ALL_REDUCE:
            return ["It is all-reduce, taken less often; no gossip did better."]
        if best.topology == ALL_LINKS:
            return ["It is plain Metropolis on all links; no design did better."]
        for each in self.candidates[1:]:
            errors = best.seconds_to_target_stderr, each.seconds_to_target_stderr
            noise = 2 * math.hypot(*(0 if math.isnan(error) else error for error in errors))
            gap = each.seconds_to_target - best.seconds_to_target
            plain = each.topology in (ALL_REDUCE, ALL_LINKS)
            if plain and gap <= max(noise, _ALIKE * best.seconds_to_target):
                name = each.name.replace(METROPOLIS, "plain Metropolis on all links")
                time = duration(each.seconds_to_target, each.seconds_to_target_stderr)
                return [f"At {time}, {name} is as good, and is simpler."]
        return []

    def _repr_html_(self) -> str:
        said = f"Recommended: {self.recommended}. {self.reason}"
        return html_table(
            (each.cells() for each in self.candidates), said, self.method, *self.notes
        )

    def __repr__(self) -> str:
        return (
            f"Plan({self.recommended!r}: {duration(self.best.seconds_to_target)} by {self.basis})"
        )
