"""The learning rates of a node whose round has jumped, or that resumes with other ones."""

import math
import operator
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from eigengossip.runtime.introspection import instances
from eigengossip.runtime.network.thread import logger
from eigengossip.runtime.protocol.messages import Rates

_SETTINGS = "momentum", "betas", "eps", "weight_decay"
_RATES = "lr", "initial_lr", "max_lr", "min_lr"
_TOLERANCE, _HISTORY = 0.05, 2**12


class Schedule:
    """Keeps the user's schedule at the job's round.

    A site that joins or lags skips rounds, which a schedule that counts its own steps does not.
    PyTorch's schedulers are stepped on to the job's round. Under any other schedule, the site takes
    the rates of the neighbour that has skipped fewest, for as long as its own differ from those.

    Attributes
    ----------
    steps
        How many the user's loop has taken.
    built
        The settings with which each group was built.
    following
        The neighbour's rates that are in use, as factors of those that it was built with.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self.steps, self._rescaled = optimizer, 0, False
        self._skipped = 0  # the rounds by which the schedulers have been stepped on
        self.built = [
            {key: group[key] for key in _SETTINGS if key in group}
            | {"lr": float(group.get("initial_lr", group.get("lr")) or 0)}
            for group in optimizer.param_groups
        ]
        self.following: Sequence[float] | None = None
        self._history = deque[tuple[int, list[float]]](maxlen=_HISTORY)
        self._epochs = deque[list[int]](maxlen=3)

    def resumed(self, groups: list[dict[str, Any]], saved: dict[str, Any]) -> list[dict[str, Any]]:
        """Return saved groups, with the settings that this optimiser was built with in their place.

        A learning rate keeps its place in the schedule. ``saved`` is what `state_dict` gave.
        """
        self.steps, self.following = saved["steps"], None
        self._skipped, self._rescaled = saved.get("skipped", 0), saved.get("rescaled", False)
        self._history.clear()
        self._epochs.clear()
        groups = [dict(group) for group in groups]
        built = saved.get("built") or [{}] * len(groups)
        for group, then, now, live in zip(
            groups, built, self.built, self._optimizer.param_groups, strict=False
        ):
            # Without a record, the saved settings are those of the start, unless they cycle.
            before = then or (now if "max_momentum" in group else group)
            group |= {key: it for key, it in now.items() if key != "lr" and before.get(key) != it}
            new = now["lr"]
            if "initial_lr" in group:
                old, new = float(group["initial_lr"]), float(live.get("initial_lr", new))
                old = old if "initial_lr" in live else then.get("lr", old)
            else:  # Without a record, a lower saved rate may be the work of a plateau scheduler.
                old = then.get("lr", max(new, float(group.get("lr") or 0)))
            if old and new and old != new:
                group |= {key: group[key] / old * new for key in _RATES if key in group}
                self._rescaled = True
                logger.warning("The job goes on with a learning rate of %g, not %g.", new, old)
        return groups

    def state_dict(self) -> dict[str, Any]:
        """Return plain values."""
        return {
            "steps": self.steps,
            "skipped": self._skipped,
            "built": self.built,
            "rescaled": self._rescaled,
        }

    def caught_up(self, rounds: int) -> None:
        """Note that the user's own schedule has been brought to the job's round."""
        self.steps, self._skipped = rounds, 0

    def start(self) -> None:
        """Before the first step, tell the schedulers of new rates, as they have loaded the old."""
        groups = self._optimizer.param_groups
        for scheduler in self._all_schedulers() if self._rescaled else ():
            if not all(old := getattr(scheduler, "base_lrs", [0])):
                continue
            scheduler.base_lrs = new = [group["initial_lr"] for group in groups]
            ratios = [now / then for now, then in zip(new, old, strict=True)]
            if hasattr(scheduler, "max_lrs"):
                scheduler.max_lrs = list(map(operator.mul, scheduler.max_lrs, ratios))
            if hasattr(scheduler, "eta_min"):
                scheduler.eta_min *= min(ratios)
        self._rescaled = False

    @contextmanager
    def at(self, rounds: int, heard: Rates | None) -> Iterator[Rates]:
        """Set the job's rates for a step, given a neighbour's, and yield what others may follow."""
        skipped = self._skipped
        if rounds > self.steps:
            self._step_schedulers(rounds)
        groups, lag = self._optimizer.param_groups, abs(rounds - self.steps)
        own = [group.get("lr") for group in groups]
        bases = [it["lr"] or 1.0 for it in self.built]
        factors = [float(rate or 0) / base for rate, base in zip(own, bases, strict=False)]
        if skipped != self._skipped or (self._history and self._history[-1][0] >= rounds):
            self._history.clear()
        if skipped == self._skipped:  # The user's next call may undo a skip.
            self._history.append((rounds, factors))
        self._follow(lag, factors, heard)
        if self.following is None:
            yield Rates(rounds, lag, tuple(factors))
            return
        try:
            for group, base, factor in zip(groups, bases, self.following, strict=False):
                group["lr"] = base * factor
            yield Rates(rounds, lag, tuple(self.following))
        finally:
            for group, rate in zip(groups, own, strict=True):
                group["lr"] = rate

    def _follow(self, lag: int, own: list[float], heard: Rates | None) -> None:
        """Choose whose rates to use. A lost neighbour's stay until the own ones meet them."""
        if heard and heard.lag < lag:
            same_groups = len(heard.factors) == len(own)
            theirs = heard.factors if same_groups else heard.factors[:1] * len(own)
            k = bisect_left(self._history, heard.round, key=lambda it: it[0])
            then = self._history[min(k, len(self._history) - 1)][1] if self._history else own
            self.following = None if _near(then, theirs) or _near(own, theirs) else theirs
        elif not lag or (self.following and _near(own, self.following)):
            self.following = None

    def _step_schedulers(self, rounds: int) -> None:
        """Step the schedulers on to a round, if they advance evenly. One by epochs does not."""
        self._epochs.append(epochs := [it.last_epoch for it in self._counting])
        if (lag := rounds - self.steps - self._skipped) <= 0 or len(self._epochs) < 3:
            return
        for scheduler, *(first, second, last) in zip(self._counting, *self._epochs, strict=True):
            if (pace := last - second) == second - first > 0:
                for _ in range(min(pace * lag, pace * rounds - last)):
                    scheduler.step()
                self._skipped = rounds - self.steps
        skipped = [it.last_epoch - was for it, was in zip(self._counting, epochs, strict=True)]
        for earlier in self._epochs:
            earlier[:] = map(sum, zip(earlier, skipped, strict=True))

    @cached_property
    def _counting(self) -> list[Any]:
        """The schedulers that count steps, and are not stepped by another that does."""
        found = [it for it in self._all_schedulers() if hasattr(it, "last_epoch")]
        inner = [it for each in found for it in _within(each)]
        return [it for it in found if it not in inner and not isinstance(it, ReduceLROnPlateau)]

    def _all_schedulers(self) -> list[Any]:
        first = self._optimizer.param_groups[0]
        return [
            it
            for it in instances(LRScheduler)
            if hasattr(it, "optimizer")
            if any(group is first for group in it.optimizer.param_groups)
        ]


def _within(scheduler: Any) -> Iterator[Any]:
    for each in getattr(scheduler, "_schedulers", ()):
        yield each
        yield from _within(each)


def _near(own: Sequence[float], theirs: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(own, theirs, strict=True))
