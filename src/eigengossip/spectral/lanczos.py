"""Krylov methods, for matrices too large to decompose. They need only products with vectors.

Lanczos acts on the vectors that sum to zero, so the constant mode never appears.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.linalg import eigh_tridiagonal

from eigengossip.core import draws
from eigengossip.core.arrays import Array, Sparse
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import require_memory
from eigengossip.spectral.estimate import Estimate, sample_mean
from eigengossip.spectral.spectrum import Spectrum

Operator: TypeAlias = Callable[[Array], Array]

MAX_ITERATIONS = 3000
#: The relative error at which an estimate of a gap stops.
GAP_PRECISION = 0.005
_BLOCK = 16
_PROBE_BUDGET = 10**10  # multiplications, beyond the first 32 probes
_MOST_PROBES = 1024


class Ends(NamedTuple):
    """The extreme Ritz values: inside the spectrum, each within its error of an eigenvalue."""

    low: float
    high: float
    low_error: float
    high_error: float


def probes(n: int, count: int, seed: int, batch: int) -> Array:
    """Return ``count`` columns of random signs, less their means."""
    require_memory(64 * n * count, f"Probing {n:,} nodes", "use a smaller topology")
    words = draws.bits(seed, Purpose.PROBE, batch, np.arange(-(-n * count // 64)))
    signs = 2.0 * np.unpackbits(words.view(np.uint8), count=n * count).reshape(n, count) - 1
    return signs - signs.mean(axis=0)


def solve(
    apply: Operator, right: Array, rtol: float, most: int, preconditioner: Operator = np.asarray
) -> tuple[Array, bool]:
    """Solve by conjugate gradients for an array of any shape, and say whether that converged."""
    from scipy.sparse.linalg import LinearOperator, cg

    def flat(act: Operator) -> LinearOperator:
        shape = right.size, right.size
        return LinearOperator(shape, lambda x: act(x.reshape(right.shape)).ravel(), dtype=float)

    found, failed = cg(flat(apply), right.ravel(), rtol=rtol, maxiter=most, M=flat(preconditioner))
    return found.reshape(right.shape), not failed


def _tridiagonals(apply: Operator, start: Array) -> Iterator[tuple[Array, Array]]:
    """Run Lanczos on each column apart, and yield its coefficients at growing intervals."""
    alphas, betas = [], []
    beta = np.sqrt(np.einsum("ij,ij->j", start, start))
    before, following, report = np.zeros_like(start), start, 8
    for k in range(1, MAX_ITERATIONS + 1):
        # A column whose space is exhausted goes on as zeros.
        current = following / np.where(beta > 1e-10, beta, math.inf)
        following = apply(current)
        before *= beta
        following -= before
        alpha = np.einsum("ij,ij->j", current, following)
        following -= np.multiply(current, alpha, out=before)
        following -= np.einsum("ij->j", following) / len(following)
        beta = np.sqrt(np.einsum("ij,ij->j", following, following))
        alphas.append(alpha)
        betas.append(np.where(beta > 1e-10, beta, 0))
        before = current
        if k >= report or k == MAX_ITERATIONS:
            yield np.array(alphas).T, np.array(betas).T
            report = k + max(4, k // 4)


def _ritz(alphas: Array, betas: Array) -> tuple[Array, Array, Array]:
    """Return the Ritz values, the start vector's part in each, and their signed residuals."""
    size = min(len(betas), int(np.argmin(np.append(betas, 0) > 0)) + 1)
    matrix = alphas[:size], betas[: size - 1]
    try:
        values, vectors = eigh_tridiagonal(*matrix)
    except np.linalg.LinAlgError:  # SciPy 1.15's default, MRRR, can fail on repeated Ritz values.
        values, vectors = eigh_tridiagonal(*matrix, lapack_driver="stev")
    return values, vectors[0], betas[size - 1] * vectors[-1]


def ends(apply: Operator, n: int, enough: Callable[[Ends], bool], least: int = 64) -> Ends:
    """Estimate the ends of a symmetric operator's spectrum, until they are good ``enough``.

    A mode outside the bulk starts with a share of 1/n, and needs ``least`` iterations to show.
    """
    start = draws.uniform(0, Purpose.PROBE, np.arange(n))[:, None]
    for alphas, betas in _tridiagonals(apply, start - start.mean()):
        values, _, residuals = _ritz(alphas[0], betas[0])
        found = Ends(*values[[0, -1]].tolist(), *np.abs(residuals[[0, -1]]).tolist())
        if (alphas.shape[1] >= least or not betas[0].all()) and enough(found):
            break
    return found


def trace(
    laplacian: Sparse,
    total: Callable[[Spectrum], float],
    seed: int = 0,
    poles: Ends | None = None,
    beside: float = 0.0,
) -> Estimate:
    """Estimate a sum over the spectrum by stochastic Lanczos quadrature (Ubaru et al., 2017).

    Each probe gives a small spectrum whose ``total`` is, once converged, unbiased for the true one.

    Parameters
    ----------
    poles
        The spectrum's ends, if the terms blow up at rates 0 and 2. They bound what a probe has yet
        to find, so that one slow mode cannot hide behind a plateau.
    beside
        A known term that the caller will add, and against which errors are judged too.
    """
    n = laplacian.shape[0]
    iterations = 1

    def draw(batch: int) -> Array:
        nonlocal iterations
        start = probes(n, _BLOCK, seed, batch)
        norms = np.einsum("ij,ij->j", start, start)
        earlier = np.full(_BLOCK, math.inf)
        for alphas, betas in _tridiagonals(laplacian.__matmul__, start):
            iterations = alphas.shape[1]
            rules = [_ritz(*column) for column in zip(alphas, betas, strict=True)]
            sums = np.array(
                [
                    total(Spectrum(rates, norm * parts**2)) if norm else 0.0
                    for (rates, parts, _), norm in zip(rules, norms, strict=True)
                ]
            )
            if not np.isfinite(sums).all():
                return sums
            unfound = np.abs(sums - earlier)
            if poles:
                unfound += norms * [_unfound(*rule, poles) for rule in rules]
            if unfound.mean() <= 1e-5 * abs(sums.mean() + beside) + 1e-12:
                return sums
            earlier = sums
        raise ValueError(
            f"This matrix mixes too slowly to estimate in {MAX_ITERATIONS:,} iterations; "
            "use method='factorisation' or 'dense' (--method), or a smaller topology."
        )

    first = draw(0)
    affordable = min(_MOST_PROBES, _PROBE_BUDGET // (iterations * (laplacian.nnz + 10 * n)))
    return sample_mean(lambda batch: draw(batch) if batch else first, affordable, beside)


def _unfound(rates: Array, parts: Array, residuals: Array, poles: Ends) -> float:
    """Bound the quadrature's error on ``1/r + 1/(2 - r)`` by conjugate gradients' residuals."""
    if not residuals.any():
        return 0.0
    shares = parts * residuals
    return (shares @ (1 / rates)) ** 2 / poles.low + (shares @ (1 / (2 - rates))) ** 2 / (
        2 - poles.high
    )
