"""Second moments of gossip whose links switch on and off at random."""

from functools import cached_property

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.spectral import lanczos
from eigengossip.spectral.moments import ROUNDING, DenseMoments, UnstableError, per_step


class LinkGroups:
    """``W = I - sum_m z_m L_m``, where group m of links is on, ``z_m = 1``, independently.

    Attributes
    ----------
    mean
        ``I - E[W]``.
    """

    def __init__(
        self, n: int, links: Indices, weights: Array, groups: Indices, probabilities: Array
    ) -> None:
        count, on = len(links), probabilities[groups]
        signs, starts = np.tile([1.0, -1.0], count), np.arange(0, 2 * count + 1, 2)
        self._links = links
        self._incidence = sparse.csr_array(
            (signs, links.ravel(), starts), shape=(count, n), copy=True
        )
        # The covariance of the links' weights is `spread @ spread.T`.
        deviations = weights * np.sqrt(on * (1 - on))
        at = np.arange(count), groups
        self._spread = sparse.csr_array((deviations, at), shape=(count, len(probabilities)))
        self.mean = self._around(sparse.diags_array(weights * on))

    def _around(self, between_links: Sparse) -> Sparse:
        return sparse.csr_array(self._incidence.T @ between_links @ self._incidence)

    def square(self) -> Sparse:
        """Return ``I - E[W^2]``, whose lowest rate is the gap."""
        overlaps = (self._incidence @ self._incidence.T).tocoo()
        together = (self._spread[overlaps.row] * self._spread[overlaps.col]).sum(axis=1)
        overlaps.data *= together
        return 2 * self.mean - self.mean @ self.mean - self._around(overlaps)

    @cached_property
    def _covariance(self) -> Sparse:
        return (self._spread @ self._spread.T).tocoo()

    def scatter(self, covariance: Array) -> Sparse:
        """Return ``E[(W - E[W]) S (W - E[W])]``."""
        pairs = self._covariance.copy()
        (i, j), (k, m) = self._links[pairs.row].T, self._links[pairs.col].T
        pairs.data *= covariance[i, k] - covariance[i, m] - covariance[j, k] + covariance[j, m]
        return self._around(pairs)


class DenseLinkGroups(DenseMoments):
    """The exact moments of `LinkGroups`."""

    def __init__(self, groups: LinkGroups) -> None:
        n = groups.mean.shape[0]
        super().__init__(n, 1)
        self._groups = groups
        self._mean = sparse.eye_array(n, format="csr") - groups.mean
        self._eigenvalues, self._basis = np.linalg.eigh(self._mean @ self._centring)

    def laplacian_moments(self) -> tuple[Array, Array]:
        """Return ``2 E[L]`` and ``E[L^2]``."""
        twice = 2 * self._groups.mean
        return twice.toarray()[None], (twice - self._groups.square()).toarray()[None]

    def _step(self, covariance: Array) -> Array:
        covariance = covariance - covariance.mean(axis=0)
        return self._mean @ (self._mean @ covariance).T + self._groups.scatter(covariance)

    def steady(self, before: Array, after: Array | float = 0.0, decay: float = 1.0) -> Array:
        """Solve by conjugate gradients, preconditioned by the steady state of the mean matrix."""
        basis, removed = self._basis, 1 - decay * np.outer(self._eigenvalues, self._eigenvalues)
        if removed.min() < ROUNDING:
            raise UnstableError

        def under_mean(source: Array) -> Array:
            return basis @ (basis.T @ source @ basis / removed) @ basis.T

        @np.errstate(all="ignore")
        def solve(source: Array) -> Array:
            found, converged = lanczos.solve(
                lambda s: s - decay * self._step(s.T), source, 1e-11, 200, under_mean
            )
            if not (converged and np.abs(found).max() < 1 / ROUNDING):
                raise UnstableError
            return found

        # Without a gap, the system may have a solution that is no covariance.
        if self.gap() == 0 and np.linalg.eigvalsh(solve(self._centring))[0] < -1e-6:
            raise UnstableError
        return solve((self._step(before[0])[None] + after)[0])[None]

    @cached_property
    def _gap(self) -> float:
        removed = np.linalg.eigvalsh(self._groups.square().toarray() + 1 / len(self._basis))[0]
        return per_step(removed if removed > ROUNDING else 0, 1)

    def gap(self) -> float:
        """Return one less the largest eigenvalue of ``E[W^2]``."""
        return self._gap
