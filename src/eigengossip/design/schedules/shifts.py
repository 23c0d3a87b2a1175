"""Periodic schedules in which every node hears from those at the same offsets round a circle.

Fourier modes diagonalise them, so a schedule is a few offsets and is judged in linear time.
"""

import math
from collections.abc import Iterator

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.time_limit import Iterate
from eigengossip.spectral.moments import Modes, UnstableError

_MOST_WORK = 2e9  # modes times rounds, over all evaluations
_TRIED = 3  # offsets for each place, from the top of the linear model


def radix(n: int, peers: int) -> Indices:
    """Return the offsets ``j (peers + 1)^t``, in rows by round: one-peer exponential for 1 peer."""
    period = next(t for t in range(1, n + 1) if (peers + 1) ** t >= n)
    return np.outer((peers + 1) ** np.arange(period), np.arange(1, peers + 1)) % n


def improve(n: int, offsets: Indices) -> Iterator[Iterate]:
    """Replace one offset at a time while that lowers Q, and then again at twice the period."""
    roots, work = np.exp(2j * np.pi * np.arange(n) / n), 0
    modes = np.arange(1, n)

    def factor(row: Indices) -> Array:
        return (1 + roots[np.outer(row, modes) % n].sum(axis=0)) / (len(row) + 1)

    for repeats in (1, 2):
        offsets = np.tile(offsets, (repeats, 1))
        factors, improved = np.array(list(map(factor, offsets))), True
        value, weights = _gain(factors)
        yield Iterate(value, offsets.copy())
        while improved and work < _MOST_WORK:
            improved = False
            for t, j in np.ndindex(offsets.shape):
                rest = factors[t] - roots[modes * offsets[t, j] % n] / (offsets.shape[1] + 1)
                # To first order, Q weighs each |rest + wave|^2. One transform tries every wave.
                scores = np.fft.fft(np.append(0, weights[t] * rest)).real
                scores[0] = scores[offsets[t, j]] = math.inf
                for u in np.argsort(scores, kind="stable")[: min(_TRIED, n - 2)]:
                    row, trial = np.append(np.delete(offsets[t], j), u), factors.copy()
                    trial[t], work = factor(row), work + 30 * factors.size
                    if (found := _gain(trial))[0] < value * (1 - 1e-7):
                        (value, weights), factors, improved = found, trial, True
                        offsets[t, j] = u
                        break
                yield Iterate(value, offsets.copy())
                if work > _MOST_WORK:
                    return


def _gain(factors: Array) -> tuple[float, Array]:
    """Return Q, and its derivative in each squared modulus, up to a constant."""
    counts = np.ones(factors.shape[1])
    forward, backward = Modes(1 - factors, counts), Modes(1 - factors[::-1], counts)
    try:
        before, after = forward.steady(forward.unit), backward.steady(backward.unit)[::-1]
    except UnstableError:
        return math.inf, factors.real
    return forward.trace(before) / (len(counts) + 1), (1 + before) * (1 + after)
