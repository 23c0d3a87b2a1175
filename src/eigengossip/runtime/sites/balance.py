"""How sites of unequal speed make their data count equally.

If a link moves its slower end by ``s_slow / s_quick`` of what it moves the other, gossip keeps the
mean that weighs each site by ``1 / s``. A site's s steps a second then move that mean as far as any
other site's do. But the job advances at the harmonic mean of the speeds, which gains nothing if all
sites' data are alike. So it is done only as far as their gradients differ.
"""

import statistics
from collections import deque
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from eigengossip.core.arrays import Array
from eigengossip.runtime.guards.sampling import model_sample

_SAMPLES, _SPEEDS = 8, 9  # gradients that are read in a period, and periods that give a speed
_DECAY, _LEAST_EXCHANGES = 1 - 1 / 32, 4
#: The lasting shares of a difference between gradients at which balancing begins, and is full.
_ALIKE, _UNLIKE = 0.05, 0.1


class Difference:
    """Running means of the difference between two sites' gradients, and of its square."""

    def __init__(self) -> None:
        self._count, self._weight, self._squared_weight = 0, 0.0, 0.0
        self._sum: Array | float = 0.0
        self._squares: Array | float = 0.0

    def add(self, difference: Array) -> None:
        """Take in that of one exchange."""
        self._count, self._weight = self._count + 1, _DECAY * self._weight + 1
        self._squared_weight = _DECAY**2 * self._squared_weight + 1
        self._sum = _DECAY * self._sum + difference
        self._squares = _DECAY * self._squares + difference**2

    @property
    def lasting(self) -> float:
        """An estimate of the share of its square that is not noise, as a mean over the entries."""
        total, squares = np.atleast_1d(self._sum, self._squares)
        if self._count < _LEAST_EXCHANGES or not (seen := squares > 0).any():
            return 0.0
        chance = self._squared_weight / self._weight**2
        share = np.mean(total[seen] ** 2 / squares[seen]) / self._weight
        return float((share - chance) / (1 - chance))


class Balance:
    """Measures a site's speed and its gradients, and compares those with its neighbours'.

    Attributes
    ----------
    speed, gradient
        Its usual steps a second, or 0 if that is not known, and a sample of its latest gradients.
    """

    def __init__(self, period: float) -> None:
        self._gap = period / _SAMPLES
        self._began, self._due, self._steps = 0.0, 0.0, 0
        self._speeds, self._samples = deque[float](maxlen=_SPEEDS), list[Array]()
        self._differences: dict[int, Difference] = {}
        self.speed, self.gradient = 0.0, tuple[float, ...]()

    @property
    def unlike(self) -> float:
        """How far this site's gradients differ from a neighbour's: from 0 to 1, in quarters."""
        most = max((it.lasting for it in self._differences.values()), default=0.0)
        return round(4 * min(1, max(0, (most - _ALIKE) / (_UNLIKE - _ALIKE)))) / 4

    def stepped(self, parameters: Sequence[Tensor], now: float) -> None:
        """Note a step, while its gradients are still there."""
        self._steps += 1
        if now >= self._due:
            self._due = now + self._gap
            self._samples.append(model_sample(parameters, gradients=True))

    def turn(self, now: float) -> None:
        """End a period. The median leaves out one in which the site has evaluated or saved."""
        if self._began and self._steps and now > self._began:
            self._speeds.append(self._steps / (now - self._began))
            self.speed = statistics.median(self._speeds)
        self.gradient = tuple(np.mean(self._samples, 0).tolist()) if self._samples else ()
        self._began, self._steps, self._samples = now, 0, []

    def compare(self, site: int, own: Sequence[float], theirs: Sequence[float]) -> None:
        """Take in the gradients that the two ends of an exchange have sent."""
        if len(own) == len(theirs) > 0:
            self._differences.setdefault(site, Difference()).add(np.subtract(own, theirs))

    def share(self, speed: float, unlike: float) -> float:
        """Return the share of an exchange that this site takes, given the other's speed."""
        return min(1, self.speed / speed) ** unlike if self.speed and speed else 1.0
