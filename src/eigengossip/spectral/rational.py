"""Sums of a rational function over a spectrum, through its partial fractions."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from eigengossip.core.arrays import Array, Sparse
from eigengossip.spectral.factorisation import Inverse, shifted_trace

_POINTS = 400
_SLOWEST_FITTED = 1e-4  # Below this rate, a function of 1 - rate has lost too many digits.
_FAR = 1e3
_TOLERANCE = 1e-8
_CIRCLE = np.exp(2j * np.pi * (np.arange(12) + 0.5) / 12)


class PartialFractions(NamedTuple):
    """``a/r + b + c r + d r^2``, plus the real and imaginary parts of each ``1 / (r - pole)``."""

    poles: Array
    coefficients: Array

    @classmethod
    def fit(cls, function: Callable[[Array], Array], low: float, high: float) -> Self | None:
        """Recover a function that is not negative on some rates, or return None if that fails.

        AAA (Nakatsukasa et al., 2018) finds the poles, and least squares the rest.
        """
        from scipy.interpolate import AAA

        first = min(max(low, _SLOWEST_FITTED), high / 2)
        even = first + (high - first) * np.sin(np.linspace(0, np.pi / 2, _POINTS)[1:-1]) ** 2
        rates = np.unique(np.concatenate([np.geomspace(first, high, _POINTS), even]))
        if not np.isfinite(values := function(rates)).all():
            return None
        with warnings.catch_warnings(action="ignore"):  # The check below is the one that counts.
            poles = AAA(rates[::2], (rates * values)[::2], rtol=1e-11, max_terms=40).poles()
        poles = _simple(poles, low, high)
        terms = _terms(poles, rates) / (values + 1)[:, None]
        sizes = np.where(terms.any(axis=0), np.linalg.norm(terms, axis=0), np.inf)
        solved = np.linalg.lstsq(terms[::2] / sizes, (values / (values + 1))[::2], rcond=1e-14)[0]
        found, rates = cls(poles, solved / sizes), np.append(rates, max(low, 1e-9))
        values = np.append(values, function(rates[-1:]))
        allowed = (_TOLERANCE + 1e-12 / rates) * (values + 1)
        return found if (np.abs(found.at(rates) - values) <= allowed).all() else None

    def at(self, rates: Array) -> Array:
        """Evaluate it."""
        return _terms(self.poles, rates) @ self.coefficients

    def trace(self, laplacian: Sparse) -> float:
        """Sum it over the spectrum of a connected Laplacian, by a factorisation for each pole."""
        powers = laplacian.shape[0] - 1, laplacian.trace(), (laplacian * laplacian).sum()
        sums = np.array([shifted_trace(laplacian, pole) + 1 / pole for pole in self.poles], complex)
        slow = Inverse(laplacian, singular=True).trace()
        return float(np.concatenate([[slow], powers, sums.real, sums.imag]) @ self.coefficients)


def _simple(poles: Array, low: float, high: float) -> Array:
    """Keep one of each conjugate pair. A multiple pole becomes a circle of simple ones round it."""
    distances, kept = np.abs(poles - poles.real.clip(low, high)), list[complex]()
    for k, (pole, distance) in enumerate(zip(poles, distances, strict=True)):
        near = np.abs(poles - pole) < distance / 100
        if 1e-6 < distance < _FAR and not near[:k].any():
            centre = pole if abs(pole.imag) > distance / 100 else pole.real
            kept += list(centre + distance / 10 * _CIRCLE) if near.sum() > 1 else [pole]
    return np.array([pole for pole in kept if pole.imag >= 0], complex)


def _terms(poles: Array, rates: Array) -> Array:
    fractions = 1 / (rates[:, None] - poles)
    return np.hstack([rates[:, None] ** np.arange(-1.0, 3), fractions.real, fractions.imag])
