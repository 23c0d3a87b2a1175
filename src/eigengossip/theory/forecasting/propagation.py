"""An algorithm's modes under a gradient ``h x + pull + noise``, for each rate and curvature h."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.spectral.recurrences import Span
from eigengossip.theory.response import Response

_FOR_EVER = 2**40  # cycles


class Propagator:
    """The recurrences, in arrays of shape ``(rates, curvatures)``. A last entry holds the pull."""

    def __init__(self, response: Response, rates: Array, curvatures: Array) -> None:
        self._shape, self._size = (len(rates), len(curvatures)), response.size + 1
        self._steps = []
        for index, steps in enumerate(response.maps):
            self._steps += [_closed(step, curvatures) for step in steps[:-1, 0]]
            self._steps += [_closed(response.exchange(index, rates)[:, None], curvatures)]
        self._powers = [reduce(Span.then, self._steps)]

    def mean_variance(self) -> Array:
        """Return the steady variance under unit noise, averaged over steps, or infinity."""
        return self._powers[0].steady()

    @np.errstate(over="ignore", invalid="ignore")
    def follow(
        self, stops: Sequence[float], noise: Array | float = 1.0, pull: Array | float = 1.0
    ) -> tuple[Array, Array]:
        """Return the variance and the mean at each stop, of which the last may be infinite.

        The variance of the ``noise`` and the size of the ``pull`` may be given up to each stop.
        """
        covariance = np.zeros((*self._shape, self._size, self._size))
        mean, done = np.zeros((*self._shape, self._size, 1)), 0
        variances, means = np.empty((2, len(stops), *self._shape))
        for k, (stop, variance, size) in enumerate(
            np.broadcast(np.array(stops, object), noise, pull)
        ):
            end = _FOR_EVER * len(self._steps) if stop == math.inf else stop
            mean[..., -1, 0] = size
            for span in self._between(done, end):
                covariance = span.carry @ covariance @ span.carry.mT + variance * span.noise
                mean = span.carry @ mean
            variances[k], means[k], done = covariance[..., 0, 0], mean[..., 0, 0], end
        return variances, means

    def _between(self, start: int, stop: int) -> Iterator[Span]:
        length = len(self._steps)
        first = min(stop, start + -start % length)
        cycles, rest = divmod(stop - first, length)
        yield from (self._steps[t % length] for t in range(start, first))
        while len(self._powers) < cycles.bit_length():
            self._powers.append(self._powers[-1].then(self._powers[-1]))
        yield from (span for bit, span in enumerate(self._powers) if cycles >> bit & 1)
        yield from self._steps[:rest]


def _closed(step: Array, curvatures: Array) -> Span:
    """Feed the model back into the gradient."""
    size, gain = step.shape[-2], step[..., -1]
    fed = gain * curvatures[:, None]
    matrix = np.zeros((*fed.shape[:-1], size + 1, size + 2))
    matrix[..., :size, :-1], matrix[..., :size, -1], matrix[..., size, size] = step, gain, 1
    matrix[..., :size, 0] += fed
    return Span.step(matrix)
