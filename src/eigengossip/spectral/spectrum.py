"""Spectra, in closed form for graphs that have one and by dense algebra for the rest.

A spectrum is that of a Laplacian, such as ``I - W``, without the constant vector's zero. We call
its eigenvalues ``1 - lambda`` rates, as each is the rate at which its mode decays. Rates keep the
digits of the slow modes: on a ring of 10^8 nodes, ``lambda_2`` is within 12 ulps of 1.
"""

from collections.abc import Callable, Iterator
from math import comb
from typing import NamedTuple, TypeAlias

import numpy as np

from eigengossip.core.arrays import Array, Indices

_SIDE = 256
_CHUNK = _SIDE**2


class Spectrum(NamedTuple):
    """Eigenvalues of a Laplacian, each with the number of times it occurs."""

    rates: Array
    counts: Array


#: A spectrum that yields its pieces on demand, so that memory does not grow with the graph.
ClosedForm: TypeAlias = Callable[[], Iterator[Spectrum]]


def circulant(n: int, offsets: Indices, weights: Array) -> Iterator[Spectrum]:
    """Yield the spectrum of ``sum_u w_u (I - S_u)``, where ``S_u`` shifts by ``u``.

    The rates are complex, and each stands for its conjugate too.
    """
    offsets = np.asarray(offsets, np.int64)
    fine = _turns(np.arange(_SIDE), offsets, n)
    fine = np.exp(2j * np.pi * fine).T * weights[:, None]
    for start in range(1, n // 2 + 1, _CHUNK):
        frequencies = np.arange(start, min(start + _CHUNK, n // 2 + 1))
        # A frequency is a coarse one plus a fine one, so one product replaces most of the sines.
        coarse = np.exp(2j * np.pi * _turns(frequencies[::_SIDE], offsets, n))
        rates = weights.sum() - (coarse @ fine).ravel()[: len(frequencies)]
        slow = np.abs(rates.real) < 1e-3 * np.abs(weights).sum()
        half = np.pi * _turns(frequencies[slow], offsets, n)
        rates[slow] = (2 * np.sin(half) ** 2 - 1j * np.sin(2 * half)) @ weights
        yield Spectrum(rates, np.where(2 * frequencies == n, 1.0, 2.0))


def _turns(frequencies: Indices, offsets: Indices, n: int) -> Array:
    """Return each product as a fraction of a turn in [-1/2, 1/2], reduced in exact arithmetic."""
    return ((np.outer(frequencies, offsets) + n // 2) % n - n // 2) / n


def symmetric_circulant(n: int, offsets: Indices) -> Iterator[Spectrum]:
    """Yield the Laplacian spectrum of the graph that links ``i`` to ``i + u`` for each offset."""
    for rates, counts in circulant(n, offsets, np.where(2 * offsets == n, 1.0, 2.0)):
        yield Spectrum(rates.real, counts)


def path(n: int) -> Iterator[Spectrum]:
    """Yield the Laplacian spectrum of a line."""
    for start in range(1, n, _CHUNK):
        angles = np.arange(start, min(start + _CHUNK, n)) * (np.pi / (2 * n))
        yield Spectrum(4 * np.sin(angles) ** 2, np.ones(len(angles)))


def hypercube(dimension: int) -> Iterator[Spectrum]:
    """Yield the Laplacian spectrum of a hypercube."""
    return listed({2 * j: comb(dimension, j) for j in range(1, dimension + 1)})


def listed(counts: dict[int, int]) -> Iterator[Spectrum]:
    """Yield a spectrum of few distinct values, given how often each occurs."""
    if present := {rate: count for rate, count in counts.items() if count > 0}:
        yield Spectrum(np.array(list(present), float), np.array(list(present.values()), float))


def product(first: ClosedForm, second: ClosedForm) -> Iterator[Spectrum]:
    """Yield the Laplacian spectrum of a Cartesian product: every sum of one rate from each."""
    yield from first()
    for b in second():
        yield b
        rows = max(1, _CHUNK // len(b.rates))
        for a in first():
            for start in range(0, len(a.rates), rows):
                part = slice(start, start + rows)
                yield Spectrum(
                    np.add.outer(a.rates[part], b.rates).ravel(),
                    np.outer(a.counts[part], b.counts).ravel(),
                )


def dense(laplacian: Array) -> Spectrum:
    """Return the spectrum of a symmetric matrix whose rows sum to zero."""
    rates = np.linalg.eigvalsh(laplacian)
    rates = np.delete(rates, np.argmin(np.abs(rates)))
    return Spectrum(rates, np.ones(len(rates)))
