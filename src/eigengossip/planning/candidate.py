"""One row of a plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from eigengossip.algorithms.base import Algorithm
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import duration, figure, money, volume
from eigengossip.planning.options import Option
from eigengossip.planning.trials import Trial
from eigengossip.spectral.estimate import Estimate

_DAY = 86400
_UNKNOWN = Estimate(math.nan, math.nan)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to train, at its best learning rate. What a plan has not found out is NaN.

    Attributes
    ----------
    topology, weights, algorithm, local_steps, step_size
        What to run. Nodes exchange models once in ``local_steps`` rounds.
    noise_gain
        Q, exactly. With local steps it is the mean over the rounds between two exchanges.
    seconds_per_round
        An estimate by `seconds_per_round`.
    rounds_to_target, seconds_to_target, dollars_to_target
        The mean over ``seeds`` simulated runs, or theory's order of magnitude if there are none.
        They are infinite if a run was stopped short of the target.
    seconds_to_target_stderr
        The standard error over those runs, or NaN if there are fewer than two.
    gossip, definition, trials
        The gossip and the `Algorithm` themselves, and the runs' curves.
    algorithm_noise_gain, algorithm_noise_gain_error
        As in `Analysis`, but without the rounding of ``int8`` or ``int4``. None if an estimate
        would take long.
    compute_share, bytes_per_day, dollars_per_day, memory_bytes
        Estimates: the share of its time in which a site computes, what all sites send and cost,
        and the peak on one GPU without activations, if a site's ranks shard a float32 model.
    baseline
        Which baseline it is, if any.
    runnable
        False for a baseline that needs a route which is missing. It is timed with a detour.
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
    compute_share: float = math.nan
    bytes_per_day: float = math.nan
    dollars_per_day: float = math.nan
    dollars_to_target: float = math.nan
    memory_bytes: float = math.nan
    baseline: str | None = None
    runnable: bool = True

    @classmethod
    def of(
        cls,
        option: Option,
        size: float = math.nan,
        rounds: Estimate = _UNKNOWN,
        trials: Sequence[Trial] = (),
    ) -> "Candidate":
        """Join an option with its step size and the rounds that it needs."""
        cost, gain, reached = option.cost, option.algorithm_gain, math.isfinite(rounds.value)
        return cls(
            name=option.name,
            topology=option.topology,
            weights=option.weights,
            algorithm=option.algorithm.name,
            local_steps=option.gap,
            step_size=size,
            noise_gain=option.noise_gain,
            seconds_per_round=cost.seconds,
            rounds_to_target=rounds.value,
            seconds_to_target=rounds.value * cost.seconds,
            seconds_to_target_stderr=rounds.error * cost.seconds if reached else math.nan,
            seeds=len(trials),
            gossip=option.gossip,
            definition=option.algorithm,
            trials=tuple(trials),
            algorithm_noise_gain=gain and gain.value,
            algorithm_noise_gain_error=gain and gain.error,
            compute_share=cost.compute_share,
            bytes_per_day=cost.sent * _DAY / cost.seconds,
            dollars_per_day=cost.dollars * _DAY / cost.seconds,
            dollars_to_target=rounds.value * cost.dollars if reached else rounds.value,
            memory_bytes=cost.memory,
            baseline=option.baseline,
            runnable=option.runnable,
        )

    @property
    def dollars_per_round(self) -> float:
        """An estimate, for all sites."""
        return self.dollars_per_day * self.seconds_per_round / _DAY

    def summary(self) -> dict[str, Any]:
        """Return its numbers and words."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def cells(self, *, priced: bool = False, stand_in: bool = False) -> dict[str, str]:
        """Return its row of a table."""
        gain = self.algorithm_noise_gain and round(self.algorithm_noise_gain, 12)
        gains = {"algorithm's gain": figure(gain, self.algorithm_noise_gain_error, 3)}
        name = {"candidate": self.name + ("" if self.runnable else " (by a detour)")}
        if math.isnan(self.rounds_to_target):
            return {
                **name,
                "a step": duration(self.seconds_per_round),
                **gains,
                "computing": f"{self.compute_share:.0%}",
                "sent a day": volume(self.bytes_per_day),
                **({"a day": money(self.dollars_per_day)} if priced else {}),
                **({"1,000 steps": money(1000 * self.dollars_per_round)} if priced else {}),
                "memory a GPU": volume(self.memory_bytes),
            }
        reached, whose = math.isfinite(self.rounds_to_target), "stand-in's " * stand_in
        stopped = f"over {self.trials[-1].rounds[-1]:,}" if self.trials else "-"
        return {
            **name,
            "time to target": duration(self.seconds_to_target, self.seconds_to_target_stderr),
            **({"dollars": money(self.dollars_to_target)} if priced else {}),
            "a step": duration(self.seconds_per_round),
            f"{whose}steps": figure(self.rounds_to_target, digits=3) if reached else stopped,
            "Q": figure(round(self.noise_gain, 12), digits=3),
            **gains,
            f"{whose}lr": figure(self.step_size) if reached else "-",
            "seeds": str(self.seeds),
        }
