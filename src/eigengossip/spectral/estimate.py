"""A number with its error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array

_LEAST_SAMPLES = 32
#: The standard error that an estimate of Q aims for, as a share of its value.
TARGET = 0.002


class Estimate(NamedTuple):
    """A value and its standard error, which is 0 if the value is exact up to rounding."""

    value: float
    error: float = 0.0


def mean_of(samples: Array) -> Estimate:
    """Return the mean of independent samples. One sample has an error of NaN."""
    if not np.isfinite(samples).all():
        return Estimate(math.inf)
    if len(samples) == 1:
        return Estimate(float(samples[0]), math.nan)
    return Estimate(float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(len(samples)))


def half_width(stderr: float, samples: int) -> float:
    """Return that of Student's 95% interval for a mean of so many samples.

    >>> round(half_width(1.0, 3), 2)
    4.3
    """
    from scipy.special import stdtrit

    return float(stderr * stdtrit(samples - 1, 0.975))


def sample_mean(draw: Callable[[int], Array], most: int, beside: float = 0.0) -> Estimate:
    """Average ``draw(0), draw(1), ...`` until the error is 0.2% or ``most`` samples are spent.

    ``beside`` is a known term that the caller will add, and counts toward that 0.2%. The number of
    samples is fixed once, after the first 32: stopping as soon as the error looks small would
    favour runs that understate it.
    """
    batches = [draw(0)]

    def extend(count: float) -> Estimate:
        while len(batches) * len(batches[0]) < count and np.isfinite(batches[-1]).all():
            batches.append(draw(len(batches)))
        return mean_of(np.concatenate(batches))

    value, error = extend(_LEAST_SAMPLES)
    wanted = (error / (TARGET * abs(value + beside) or 1)) ** 2
    return extend(min(most, _LEAST_SAMPLES * wanted))
