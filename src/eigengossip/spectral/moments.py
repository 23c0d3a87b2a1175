"""How gossip acts on the covariance of the nodes' disagreement: ``S -> E[W S W']``.

Each class holds covariances in the form that is cheapest for its kind of gossip, with the phase of
the period on the first axis. `eigengossip.spectral.gains` is written once against all of them.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from eigengossip.core.arrays import Array

#: Below this, a computed gap is taken to be 0.
ROUNDING = 1e-13
_MOST_DOUBLINGS = 45


class UnstableError(ArithmeticError):
    """Disagreement does not die out, so there is no steady state."""


class Moments(Protocol):
    """Second moments on the vectors that sum to zero, or on an invariant part of them."""

    @property
    def unit(self) -> Array:
        """The covariance of unit white noise."""

    def laplacian_moments(self) -> tuple[Array, Array]:
        """Return ``E[L + L']`` and ``E[L L']`` in each phase, where ``L = I - W``."""

    def steady(self, before: Array, after: Array | float = 0.0, decay: float = 1.0) -> Array:
        """Solve ``S[t + 1] = E[W_t (decay S[t] + before[t]) W_t'] + after[t]`` for periodic S."""

    def trace(self, covariance: Array) -> float:
        """Return the trace, averaged over the period."""

    def gap(self) -> float:
        """Return the share of disagreement that a step removes in the worst case, at least 0."""


def per_step(removed: float, steps: int) -> float:
    """Return the share that each step removes, if so many of them together remove this share."""
    if removed >= 1 - ROUNDING:  # A root would blow up the rounding of an exact average.
        return 1.0
    return float(-np.expm1(np.log1p(-max(removed, 0.0)) / steps)) + 0.0


class Modes:
    """Gossip that scales each of a fixed set of orthogonal modes. Covariances are diagonal.

    Parameters
    ----------
    rates
        ``1 - E[lambda]``, real or complex, of shape ``(period, modes)``.
    counts
        How many modes each column stands for.
    variance
        The variance of ``lambda``, if it is random.
    """

    def __init__(self, rates: Array, counts: Array, variance: Array | float = 0.0) -> None:
        self._rates, self._counts = rates.real, counts
        if np.iscomplexobj(rates):
            variance = variance + rates.imag**2
        self._variance = variance
        self._kept = (1 - self._rates) ** 2 + variance
        # Not 1 - kept, which would round the slow modes away.
        self._removed = self._rates * (2 - self._rates) - variance
        self._removed[np.abs(self._removed) < ROUNDING * np.abs(self._rates)] = 0
        self.unit = np.broadcast_to(1.0, rates.shape)

    def laplacian_moments(self) -> tuple[Array, Array]:
        """Work from the rates, so that slow modes keep their digits."""
        return 2 * self._rates, self._rates**2 + self._variance

    def _removed_in_a_period(self, decay: float) -> Array:
        first, *later = self._removed if decay == 1 else 1 - decay + decay * self._removed
        for removed in later:
            first = first + (1 - first) * removed
        return first

    def steady(self, before: Array, after: Array | float = 0.0, decay: float = 1.0) -> Array:
        """Sum a geometric series for each mode."""
        removed = self._removed_in_a_period(decay)
        if removed.min() <= 0:
            raise UnstableError
        covariance = self._kept * before + after
        end = covariance[0]
        for kept, added in zip(self._kept[1:], covariance[1:], strict=True):
            end = decay * kept * end + added
        covariance = np.roll(covariance, 1, axis=0)
        covariance[0] = end / removed
        for t in range(1, len(covariance)):
            covariance[t] += decay * self._kept[t - 1] * covariance[t - 1]
        return covariance

    def trace(self, covariance: Array) -> float:
        """Weigh each mode by its count."""
        return float(np.einsum("tk,k->", covariance, self._counts)) / len(covariance)

    def gap(self) -> float:
        """Return the gap of the slowest mode."""
        return per_step(self._removed_in_a_period(1).min(), len(self._rates))


class CoupledModes:
    """Random gossip that looks the same from every node of a ring.

    A covariance stays diagonal in the Fourier basis, and a step moves ``transfer[l, k]`` of the
    variance of mode k to mode l. ``means`` are the eigenvalues of ``E[W]``.
    """

    def __init__(self, transfer: Array, means: Array) -> None:
        self._transfer, self._means = transfer, means
        self.unit = np.ones((1, len(means)))

    def laplacian_moments(self) -> tuple[Array, Array]:
        """Expand ``(I - W)(I - W)'``."""
        means = self._means[None]
        return 2 * (1 - means), 1 - 2 * means + self._transfer.sum(axis=1)

    def steady(self, before: Array, after: Array | float = 0.0, decay: float = 1.0) -> Array:
        """Solve one linear system."""
        system = np.eye(len(self._means)) - decay * self._transfer
        return np.linalg.solve(system, (before @ self._transfer.T + after)[0])[None]

    def trace(self, covariance: Array) -> float:
        """Add the modes up."""
        return float(covariance.sum())

    def gap(self) -> float:
        """Return one less the most that any mode passes on."""
        return per_step(1 - self._transfer.sum(axis=0).max(), 1)


class DenseMoments:
    """Covariances as full matrices."""

    def __init__(self, n: int, period: int) -> None:
        self._centring = np.eye(n) - 1 / n
        self.unit = np.broadcast_to(self._centring, (period, n, n))

    def trace(self, covariance: Array) -> float:
        """Return the trace, averaged over the period."""
        return float(np.einsum("tii->", covariance)) / len(covariance)


class DenseCycle(DenseMoments):
    """Any doubly stochastic matrices in turn. They need only support ``W @ x``."""

    def __init__(self, n: int, matrices: Sequence[Any]) -> None:
        super().__init__(n, len(matrices))
        self._matrices = matrices
        self._product = self._centring
        for matrix in matrices:
            self._product = matrix @ self._product

    def laplacian_moments(self) -> tuple[Array, Array]:
        """Return ``L + L'`` and ``L L'`` in each phase."""
        moves = np.array([self._centring - matrix @ self._centring for matrix in self._matrices])
        return moves + moves.swapaxes(1, 2), moves @ moves.swapaxes(1, 2)

    def steady(self, before: Array, after: Array | float = 0.0, decay: float = 1.0) -> Array:
        """Sum the effect of all earlier periods, twice as many in each pass (Smith, 1968)."""
        added = np.broadcast_to(after, before.shape)
        covariances = np.zeros(before.shape)

        def advance(t: int, covariance: Array) -> Array:
            matrix = self._matrices[t]
            return matrix @ (matrix @ (decay * covariance + before[t])).T + added[t]

        total = covariances[0]
        for t in range(len(before)):
            total = advance(t, total)
        power = self._product * decay ** (len(before) / 2)
        for _ in range(_MOST_DOUBLINGS):
            if not 1e-18 < np.vdot(power, power) < 1e30:
                break
            total = total + power @ total @ power.T
            power = power @ power
        if np.vdot(power, power) > 1e-18:
            raise UnstableError
        covariances[0] = total
        for t in range(1, len(before)):
            covariances[t] = advance(t - 1, covariances[t - 1])
        return covariances

    def gap(self) -> float:
        """Return the gap of the period's product, per step."""
        removed = 1 - np.linalg.eigvalsh(self._product.T @ self._product)[-1]
        return per_step(removed if removed > ROUNDING else 0, len(self._matrices))
