"""Stopping a search early, with the best that it has found."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from threadpoolctl import threadpool_limits

from eigengossip.core.limits import number

#: Is called with the lowest value of the objective so far.
Progress: TypeAlias = Callable[[float], None] | None

#: On smaller matrices, the thread pools of NumPy and SciPy hinder each other.
_THREADED_NODES = 1000


class Iterate(NamedTuple):
    """A valid solution and its value, with any known lower bound on the optimum."""

    value: float
    solution: Any
    bound: float = -math.inf

    def merged(self, later: "Iterate") -> "Iterate":
        """Keep the better solution and the better bound."""
        better = later if later.value < self.value else self
        return better._replace(bound=max(self.bound, later.bound))

    @property
    def gap(self) -> float:
        """By what share of the optimum the value can exceed it."""
        if self.value <= self.bound:
            return 0.0
        return self.value / self.bound - 1 if self.bound > 0 else math.inf


class TimeLimit:
    """Follows searches, which are generators of iterates, to their end, a time limit or Ctrl-C.

    Attributes
    ----------
    status
        ``finished``, ``time-limit`` or ``interrupted``.
    """

    def __init__(self, time_limit: float | None = None, progress: Progress = None) -> None:
        self._limit = math.inf if time_limit is None else number("time_limit", time_limit)
        self._start, self._progress, self.status = perf_counter(), progress, "finished"

    @property
    def seconds(self) -> float:
        """The time since the start."""
        return perf_counter() - self._start

    @property
    def remaining(self) -> float:
        """The seconds that are left."""
        return max(0.0, self._limit - self.seconds)

    @property
    def notes(self) -> tuple[str, ...]:
        """A sentence for the user, if the search was cut short."""
        cause = {"time-limit": "The time limit", "interrupted": "Ctrl-C"}.get(self.status)
        note = f"{cause} stopped the search; this is the best result until then."
        return (note,) if cause else ()

    def best(self, steps: Iterable[Iterate], start: Any, nodes: int) -> Iterate:
        """Return the best iterate, or the solution ``start`` if there was no time for one."""
        best = Iterate(math.inf, start)
        if self.status != "finished":
            return best
        with self.stoppable(), threadpool_limits(1 if nodes < _THREADED_NODES else None, "blas"):
            for step in steps:
                best = best.merged(step)
                if self._progress and best.value < math.inf:
                    self._progress(best.value)
                if not self.remaining:
                    self.status = "time-limit"
                    break
        return best

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Take Ctrl-C as the end of this block, and of all later searches."""
        try:
            yield
        except KeyboardInterrupt:
            self.status = "interrupted"
