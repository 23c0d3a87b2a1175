"""When nodes exchange, in what pieces, and how late it takes effect."""

from dataclasses import dataclass
from typing import Any

from eigengossip.core.limits import number, whole
from eigengossip.io.quantities import seconds_in


@dataclass(frozen=True)
class Timing:
    """Each of the ``fragments`` is exchanged once in ``every`` steps, and arrives ``delay`` later.

    The fragments take turns at even distances, and the last one's is the last of those steps.
    If there are ``seconds``, a clock says when a turn is taken, and the steps here count the turns.

    >>> [Timing(every=6, fragments=2).starting(t) for t in range(7)]
    [None, None, 0, None, None, 1, None]
    """

    every: int = 1
    fragments: int = 1
    delay: int = 0
    seconds: float | None = None

    @classmethod
    def of(cls, every: Any, fragments: int, delay: int) -> "Timing":
        """Return the timing for a number of steps, or for a time such as ``2s``."""
        if (seconds := duration(every)) is None:
            return cls(every, fragments, delay)
        return cls(fragments, fragments, max(1, whole("delay", delay, 0)), seconds)

    def __post_init__(self) -> None:
        whole("fragments", self.fragments, 1, 10**4)
        if self.seconds:
            return
        whole("every", self.every, 1, 10**6)
        if self.fragments > self.every:
            raise ValueError(
                f"{self.fragments} fragments need a step each, and every is {self.every}; "
                f"set every={self.fragments} or more."
            )
        if whole("delay", self.delay, 0) > self.every:
            raise ValueError(
                f"An exchange must take effect before the next starts, so delay={self.delay} needs "
                f"every={self.delay} or more, not {self.every}."
            )

    def require_width(self, parameters: int) -> None:
        """Refuse a model that is too small for the fragments."""
        if self.fragments > parameters:
            raise ValueError(f"{parameters} parameters cannot be cut in more fragments; use fewer.")

    def starting(self, t: int) -> int | None:
        """Return the fragment whose exchange starts at the end of round ``t``, if there is one."""
        if self.every == 1:
            return 0
        fragment = self._upcoming(t)
        return fragment if self._phase(fragment) == t % self.every else None

    def next_start(self, t: int) -> int:
        """Return the first round from ``t`` on in which an exchange starts."""
        return t - t % self.every + self._phase(self._upcoming(t))

    def arrived(self, fragment: int, t: int) -> bool:
        """Return whether the last exchange that a fragment started before round ``t`` is due."""
        return (t - self._phase(fragment) - 1) % self.every + 1 >= self.delay

    def _phase(self, fragment: int) -> int:
        return (fragment + 1) * self.every // self.fragments - 1

    def _upcoming(self, t: int) -> int:
        return ((t % self.every + 1) * self.fragments - 1) // self.every


def duration(every: Any) -> float | None:
    """Return the seconds that ``every`` stands for, or None if it is no time."""
    seconds = seconds_in(every)
    return None if seconds is None else number("every", seconds, positive=True, most=10**6)
