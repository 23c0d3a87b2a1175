"""How the noise gain changes when a few links do, without inverting anything again.

With ``A = W - 11'/n``, ``n Q`` is half the trace of ``(I - A)^-1 + (I + A)^-1``, less n. A link's
weight changes each by a term of rank one. So Woodbury's identity gives the new trace from a few
entries of the inverses and their squares.
"""

from typing import NamedTuple

import numba
import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.link_algebra import dense_mixing, inverse

_LEAST_PIVOT = 1e-7


class Inverses(NamedTuple):
    """What `change` reads, and `commit` keeps up to date.

    Attributes
    ----------
    powers
        ``[side, k]`` is the inverse of ``I - A`` or of ``I + A``, to the power ``k + 1``.
    drifts
        The drift d of `Noise`, then ``h = (I - A)^-1 d``, and then ``(I - A)^-1 (h - d)``.
    """

    powers: Array
    drifts: Array

    @classmethod
    def of(cls, n: int, links: Indices, weights: Array, drift: Array | None) -> "Inverses | None":
        """Invert afresh, or return None if the gossip does not mix."""
        a = dense_mixing(n, links, weights) - 1 / n
        powers = np.empty((2, 2, n, n))
        for side, sign in enumerate((-1, 1)):
            if (half := inverse(np.eye(n) + sign * a)) is None:
                return None
            powers[side] = half, half @ half
        drift = np.empty((n, 0)) if drift is None else drift
        held = powers[0, 0] @ drift
        return cls(powers, np.array([drift, held, powers[0, 0] @ (held - drift)]))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def change(state: Inverses, links: Indices, deltas: Array) -> float:
    """Return n times the change of the objective, or infinity if the gossip would not mix."""
    count, total = len(deltas), 0.0
    gram, order = np.empty((2, count, count)), np.argsort(-deltas)
    for side in range(2):
        for power in range(2):
            matrix = state.powers[side, power]
            for e in range(count):
                a, b = links[e, 0], links[e, 1]
                for f in range(e + 1):
                    c, d = links[f, 0], links[f, 1]
                    entry = matrix[a, c] - matrix[a, d] - matrix[b, c] + matrix[b, d]
                    gram[power, e, f] = gram[power, f, e] = entry
        core, sign = gram[0], 1 - 2 * side
        for e in range(count):
            core[e, e] += sign / deltas[e]
        # Terms that add to the matrix go first, so that a bad pivot means an indefinite result.
        for e in order[::-1] if side else order:
            if sign * deltas[e] * core[e, e] < _LEAST_PIVOT:
                return np.inf
            _sweep(core, e)
        for e in range(count):
            for f in range(count):
                total += core[e, f] * gram[1, e, f] / 2
        if side == 0 and state.drifts.size:
            total += _change_of_bias(state.drifts, links, core, gram[1])
    return total


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _sweep(matrix: Array, at: int) -> None:
    """Eliminate on one pivot. After all of them, a symmetric matrix holds minus its inverse."""
    pivot = 1 / matrix[at, at]
    for e in range(len(matrix)):
        if e != at:
            factor = matrix[e, at] * pivot
            for f in range(len(matrix)):
                matrix[e, f] -= factor * matrix[at, f]
            matrix[e, at] = factor
    for f in range(len(matrix)):
        matrix[at, f] *= pivot
    matrix[at, at] = -pivot


@numba.njit(cache=True, nogil=True)
def _change_of_bias(drifts: Array, links: Indices, core: Array, squares: Array) -> float:
    count, total = len(links), 0.0
    shifts = np.empty(count)
    for k in range(drifts.shape[2]):
        for e in range(count):
            shifts[e] = 0
            for f in range(count):
                shifts[e] += core[e, f] * (drifts[1, links[f, 0], k] - drifts[1, links[f, 1], k])
        for e in range(count):
            total += 2 * shifts[e] * (drifts[2, links[e, 0], k] - drifts[2, links[e, 1], k])
            for f in range(count):
                total += shifts[e] * squares[e, f] * shifts[f]
    return total


@numba.njit(cache=True, nogil=True)
def commit(state: Inverses, links: Indices, deltas: Array) -> None:
    """Make a change for which `change` was finite."""
    order = np.argsort(-deltas)
    for side in range(2):
        first, second = state.powers[side, 0], state.powers[side, 1]
        for e in order[::-1] if side else order:
            a, b = links[e, 0], links[e, 1]
            u, v = first[a] - first[b], second[a] - second[b]
            scale = 1 / ((1 - 2 * side) / deltas[e] + u[a] - u[b])
            v = scale * (v - scale * (v[a] - v[b]) / 2 * u)
            for i in range(len(u)):
                upper, lower, by, ui, vi = first[i], second[i], scale * u[i], u[i], v[i]
                for j in range(len(u)):
                    upper[j] -= by * u[j]
                    lower[j] -= ui * v[j] + vi * u[j]
    if state.drifts.size:
        slow, drifts = state.powers[0, 0], state.drifts
        drifts[1] = slow @ drifts[0]
        drifts[2] = slow @ (drifts[1] - drifts[0])


@numba.njit(cache=True, nogil=True)
def metropolis_changes(state: Inverses, starts: Indices, others: Indices, pairs: Indices) -> Array:
    """Return the `change` from toggling each pair alone, with Metropolis weights before and after.

    ``others[starts[i] : starts[i + 1]]`` lists node i and its neighbours.
    """
    sizes, found = np.diff(starts), np.empty(len(pairs))
    links, deltas = np.empty((2 * sizes.max(), 2), np.int64), np.empty(2 * sizes.max())
    for index in range(len(pairs)):
        a, b = pairs[index, 0], pairs[index, 1]
        more = -1 if b in others[starts[a] : starts[a + 1]] else 1
        links[0], count = pairs[index], 1
        deltas[0] = more / (max(sizes[a], sizes[b]) + max(more, 0))
        for end in (a, b):
            for other in others[starts[end] : starts[end + 1]]:
                old, new = max(sizes[end], sizes[other]), max(sizes[end] + more, sizes[other])
                if other not in (a, b) and new != old:
                    links[count, 0], links[count, 1], deltas[count] = end, other, 1 / new - 1 / old
                    count += 1
        found[index] = change(state, links[:count], deltas[:count])
    return found
