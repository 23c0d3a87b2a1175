"""How the step size changes over a run, as a factor on the one that was given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from eigengossip.algorithms.options import keys_of, parsed, require_known, value_of
from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice, number, whole

LEAST_STEP = 1e-30  # Some algorithms divide by the step size, so a schedule never ends it.


@dataclass(frozen=True)
class StepSchedule(ABC):
    """A rise over ``warmup`` rounds, and then a decay over the rest."""

    warmup: int = 0

    def __post_init__(self) -> None:
        whole("warmup", self.warmup, 0)

    def factors(self, t: Array, rounds: int) -> Array:
        """Return the factor in each round t of so many, counted from 0."""
        later = self.decay(np.maximum(t - self.warmup, 0), max(1, rounds - self.warmup))
        return later * np.minimum(1, (t + 1) / max(1, self.warmup))

    def stretched(self, rounds: float) -> "StepSchedule":
        """Return the schedule whose counts are of epochs, of so many rounds each."""
        counts = {key: getattr(self, key, None) for key in ("warmup", "every", "scale")}
        changed: dict[str, Any] = {key: math.ceil(v * rounds) for key, v in counts.items() if v}
        if milestones := getattr(self, "milestones", ()):
            changed["milestones"] = tuple(math.ceil(each * rounds) for each in milestones)
        return replace(self, **changed)

    @abstractmethod
    def decay(self, t: Array, rounds: int) -> Array:
        """Return the factors after the warm-up, whose rounds count neither in t nor in all."""


class Constant(StepSchedule):
    """No decay."""

    def decay(self, t: Array, rounds: int) -> Array:
        """Return ones."""
        return np.ones(len(t))


class Linear(StepSchedule):
    """A straight line that would reach 0 one round after the last."""

    def decay(self, t: Array, rounds: int) -> Array:
        """Return ``1 - t / rounds``."""
        return 1 - t / rounds


class Cosine(StepSchedule):
    """Half a wave that would reach 0 one round after the last."""

    def decay(self, t: Array, rounds: int) -> Array:
        """Return ``(1 + cos(pi t / rounds)) / 2``."""
        return np.cos(np.pi / 2 * t / rounds) ** 2


@dataclass(frozen=True)
class Inverse(StepSchedule):
    """The decay of convergence proofs: ``(1 + t / scale)^-power``."""

    scale: float = 100
    power: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        number("scale", self.scale, positive=True)
        number("power", self.power)

    def decay(self, t: Array, rounds: int) -> Array:
        """Return the power law."""
        return (1 + t / self.scale) ** -self.power


@dataclass(frozen=True)
class Step(StepSchedule):
    """A drop by ``factor`` at some rounds of the run, or every so many: by default, each third."""

    every: int | None = None
    factor: float = 0.1
    milestones: Any = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        number("factor", self.factor, positive=True, most=1)
        if self.every is not None:
            whole("every", self.every)
        given = self.milestones
        listed = given if isinstance(given, tuple) else map(value_of, str(given).split("+"))
        object.__setattr__(self, "milestones", tuple(whole("A milestone", it) for it in listed))
        if self.every and self.milestones:
            raise ValueError("A step schedule has either every or milestones; keep one.")

    def decay(self, t: Array, rounds: int) -> Array:
        """Return the staircase."""
        if self.milestones:
            return float(self.factor) ** np.searchsorted(
                sorted(self.milestones), t + self.warmup, "right"
            )
        return float(self.factor) ** (t // (self.every or -(-rounds // 3)))


@dataclass(frozen=True, kw_only=True)
class Custom(StepSchedule):
    """The user's function of the round."""

    function: Callable[[int], float]

    def decay(self, t: Array, rounds: int) -> Array:
        """Call it for each round."""
        return np.array([number("A schedule's factor", self.function(k)) for k in t.tolist()])


BUILT_IN = {kind.__name__.lower(): kind for kind in (Constant, Linear, Cosine, Inverse, Step)}
#: Text such as ``cosine,warmup=100``, or a function from the round to a factor.
Schedules: TypeAlias = str | Callable[[int], float]


def step_schedule(given: Schedules) -> StepSchedule:
    """Return the schedule that text names, or wrap a function.

    >>> step_schedule("linear,warmup=2").factors(np.arange(6), 6)
    array([0.5 , 1.  , 1.  , 0.75, 0.5 , 0.25])
    """
    if callable(given):
        return Custom(function=given)
    name, options = parsed(str(given))
    kind: Any = BUILT_IN[name := choice("step-size schedule", name, BUILT_IN)]
    require_known(name, options, keys_of(kind))
    return kind(**options)
