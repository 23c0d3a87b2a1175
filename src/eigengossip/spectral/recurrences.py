"""Variances of linear recurrences ``z <- A z + B noise``, for a batch of them at once."""

from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array

_MOST_DOUBLINGS = 45
_SETTLED, _GROWTH = 1e-11, 1e-6


class Span(NamedTuple):
    """Some steps of a recurrence, as one. Leading axes are those of the batch.

    A covariance S before them becomes ``carry S carry' + noise``. On the way, the variances of the
    observed coordinates add up to ``<weights, S> + fresh``.
    """

    carry: Array
    noise: Array
    weights: Array
    fresh: Array
    steps: int

    @classmethod
    def step(cls, matrix: Array, observed: int = 1) -> "Span":
        """Return one step, given ``[A B]``. Its first few coordinates are ``observed``."""
        carry, gain = np.split(matrix, [matrix.shape[-2]], axis=-1)
        seen, fresh = carry[..., :observed, :], gain[..., :observed, :]
        return cls(carry, gain @ _adjoint(gain), _adjoint(seen) @ seen, _inner(fresh, fresh), 1)

    @classmethod
    def empty(cls, size: int) -> "Span":
        """Return no step at all."""
        return cls(np.eye(size), np.zeros((size, size)), np.zeros((size, size)), np.zeros(()), 0)

    def then(self, other: "Span") -> "Span":
        """Return these steps, followed by others."""
        if not self.steps:
            return other
        return Span(
            other.carry @ self.carry,
            other.after(self.noise),
            self.weights + _adjoint(self.carry) @ other.weights @ self.carry,
            self.fresh + other.fresh + _inner(other.weights, self.noise),
            self.steps + other.steps,
        )

    def repeated(self, count: int) -> "Span":
        """Return these steps so many times over, which is at least once."""
        if count == 1:
            return self
        twice = self.then(self).repeated(count // 2)
        return twice.then(self) if count % 2 else twice

    def after(self, covariance: Array) -> Array:
        """Return what becomes of a covariance."""
        return self.carry @ covariance @ _adjoint(self.carry) + self.noise

    def copies(self, count: int) -> "Span":
        """Return independent copies of one recurrence, with coordinate k of all side by side."""
        carry, noise, weights = (np.kron(it, np.eye(count)) for it in self[:3])
        return Span(carry, noise, weights, count * self.fresh, self.steps)

    @np.errstate(over="ignore", invalid="ignore")
    def steady(self) -> Array:
        """Return the observed variance, averaged over steps, if these repeat for ever.

        Each pass adds twice as many repeats (Smith, 1968). Only what is observed need settle, since
        a state may hold sums that are conserved. Where that does not, the result is infinite.
        """
        carry, covariance = self.carry, self.noise
        total = self.fresh + _inner(self.weights, covariance)
        found, unsettled = np.full(total.shape, np.inf), np.ones(total.shape, bool)
        for k in range(_MOST_DOUBLINGS):
            added = carry @ covariance @ _adjoint(carry)
            carry, covariance, more = carry @ carry, covariance + added, _inner(self.weights, added)
            total = total + more
            unsettled &= np.abs(total) < 1e40
            if 2**k >= carry.shape[-1]:  # By now, noise has reached all that it ever will.
                settled = unsettled & (np.abs(more) <= _SETTLED * total + 1e-24)
                found, unsettled = np.where(settled, total, found), unsettled & ~settled
            if not unsettled.any():
                break
        return np.where(found > 1e-24, found / self.steps, 0.0)

    @np.errstate(over="ignore", invalid="ignore")
    def steady_under_rounding(self) -> Array:
        """Return `steady`, or infinity if a disturbance grows, even one that no noise causes."""
        carry = np.nan_to_num(self.carry, posinf=1e40, neginf=-1e40)
        radius = np.abs(np.linalg.eigvals(carry)).max(axis=-1)
        return np.where(radius > 1 + _GROWTH, np.inf, self.steady())


def _adjoint(matrix: Array) -> Array:
    return matrix.mT.conj()


def _inner(a: Array, b: Array) -> Array:
    return np.einsum("...ij,...ij->...", a.conj(), b).real
