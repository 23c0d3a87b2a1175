"""One row of a plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from eigengossip.algorithms.base import Algorithm
from eigengossip.core.arrays import Array
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import duration, figure, money, volume
from eigengossip.planning.options import Option
from eigengossip.planning.trials import Trial
from eigengossip.spectral.estimate import Estimate

_DAY = 86400
_UNKNOWN = Estimate(math.nan, math.nan)


class Outlook(NamedTuple):
    """For jobs of several lengths: the estimated loss over the target less 1, and its error."""

    seconds: Array
    excess: Array
    error: Array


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
        The mean over ``seeds`` simulated runs. With none, they are an estimate by `loss_gap`, or
        theory's order of magnitude. They are infinite if the target was not reached.
    seconds_to_target_stderr
        The standard error over those runs, or that which follows from `loss_gap`.
    loss_gap, loss_gap_error
        For a language model, `loss_gap` after the plan's rounds. A site that trains alone takes as
        many steps as DDP, and so sees fewer tokens.
    outlook
        Without a simulation, its loss against its time.
    gossip, definition, trials
        The gossip and the `Algorithm` themselves, and the runs' curves.
    algorithm_noise_gain, algorithm_noise_gain_error
        As in `Analysis`, but without the rounding of ``int8`` or ``int4``. None if an estimate
        would take long.
    compute_share, bytes_per_day, dollars_per_day, memory_bytes
        Estimates: the share of its time in which a site computes, what all sites send and cost,
        and the peak on the fullest GPU without activations, if a site's ranks shard the model.
    baseline
        Which baseline it is, if any.
    runnable, obstacle
        Whether it can be run, and if not, why: ``by a detour`` for one that needs a missing route,
        ``does not fit`` or ``cannot survive``.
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
    option: Option = field(repr=False)
    outlook: Outlook | None = field(default=None, repr=False)
    loss_gap: float = math.nan
    loss_gap_error: float = math.nan
    algorithm_noise_gain: float | None = None
    algorithm_noise_gain_error: float | None = None
    compute_share: float = math.nan
    bytes_per_day: float = math.nan
    dollars_per_day: float = math.nan
    dollars_to_target: float = math.nan
    memory_bytes: float = math.nan
    baseline: str | None = None
    runnable: bool = True
    obstacle: str | None = None

    @classmethod
    def of(
        cls,
        option: Option,
        size: float = math.nan,
        rounds: Estimate = _UNKNOWN,
        trials: Sequence[Trial] = (),
        gap_at: int | None = None,
    ) -> "Candidate":
        """Join an option with its step size and the rounds that it needs.

        For a language model, ``gap_at`` is the rounds after which to estimate its loss.
        """
        gap = option.loss.gap(gap_at, option.machines.links.n) if gap_at else _UNKNOWN
        speedup = option.machines.speedup_of_fastest  # whose steps a job counts
        cost, gain, reached = option.cost, option.algorithm_gain, math.isfinite(rounds.value)
        return cls(
            name=option.name,
            topology=option.topology,
            weights=option.graph.weights,
            algorithm=option.definition.name,
            local_steps=option.local_steps,
            step_size=size,
            noise_gain=option.noise_gain,
            seconds_per_round=cost.seconds / speedup,
            rounds_to_target=rounds.value * speedup,
            seconds_to_target=rounds.value * cost.seconds,
            seconds_to_target_stderr=rounds.error * cost.seconds if reached else math.nan,
            seeds=len(trials),
            gossip=option.gossip,
            definition=option.definition,
            option=option,
            loss_gap=gap.value,
            loss_gap_error=gap.error,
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
            obstacle=option.obstacle,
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
        first = {
            "candidate": self.name + (f" ({self.obstacle})" if self.obstacle else ""),
            "time to target": duration(self.seconds_to_target, self.seconds_to_target_stderr),
            **({"dollars": money(self.dollars_to_target)} if priced else {}),
        }
        reached, whose = math.isfinite(self.rounds_to_target), "stand-in's " * stand_in
        if self.outlook:
            known = math.isfinite(self.loss_gap)
            return first | {
                "loss gap": f"{self.loss_gap:.1%} ± {self.loss_gap_error:.1%}" if known else "-",
                "a step": duration(self.seconds_per_round),
                "steps": f"{self.rounds_to_target:,.0f}" if reached else "-",
                "sent a day": volume(self.bytes_per_day),
                "a GPU": volume(self.memory_bytes),
            }
        gain = self.algorithm_noise_gain and round(self.algorithm_noise_gain, 12)
        stopped = f"over {self.trials[-1].rounds[-1]:,}" if self.trials else "-"
        return first | {
            "a step": duration(self.seconds_per_round),
            f"{whose}steps": figure(self.rounds_to_target, digits=3) if reached else stopped,
            "Q": figure(round(self.noise_gain, 12), digits=3),
            "algorithm's gain": figure(gain, self.algorithm_noise_gain_error, 3),
            f"{whose}lr": figure(self.step_size) if reached else "-",
            "seeds": str(self.seeds),
        }
