"""Weights for networks too large for dense algebra, by gradients estimated from random probes.

For z of random signs, ``(a' M z)(a' A M z)`` is an unbiased estimate of the product in the
derivative (see `noise`), for every link at once. Only ``M z`` needs solving for.
"""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.design.link_algebra import across, blocks
from eigengossip.design.time_limit import Iterate
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.mixing import Mixing
from eigengossip.spectral import fill, lanczos
from eigengossip.spectral.factorisation import Inverse

_PROBES = 48  # fresh in each step
_FIXED_PROBES = 8  # the same in each step, so that the values of different steps can be compared
_MOST_STEPS = 20
_MOST_ITERATIONS = 300
_RESIDUAL = 0.01


def minimise(
    n: int, links: Indices, damping: float, start: Array, tolerance: float, seed: int
) -> Iterator[Iterate]:
    """Yield non-negative weights with their estimated values, until those stop falling.

    No step goes more than half way to the boundary, so every link and self weight stays positive.
    """
    generator, allowed = np.random.default_rng(seed), Polytope(n, links)
    weights, squares, values = start, np.zeros(len(links)), deque([math.inf], 3)
    fixed = generator.choice([-1.0, 1.0], (n, _FIXED_PROBES))
    factorise = fill.front(Mixing.from_links(n, links, start).direct) <= fill.MAX_FRONT
    for t in range(_MOST_STEPS):
        mixing = Mixing.from_links(n, links, weights).direct
        probes = np.hstack([fixed, generator.choice([-1.0, 1.0], (n, _PROBES))])
        probes -= probes.mean(axis=0)
        solved = _solved(mixing, damping, factorise, probes)
        mixed = mixing @ solved
        value = float(np.vdot(mixed[:, :_FIXED_PROBES], mixing @ probes[:, :_FIXED_PROBES])) / (
            n * _FIXED_PROBES
        )
        yield Iterate(value, weights)
        if values[0] - value < tolerance * value / 2:
            return
        values.append(value)

        found = np.empty((2, len(links)))
        for block in blocks(len(links), _PROBES):
            x, y = (across(it[:, _FIXED_PROBES:], links[block]) for it in (solved, mixed))
            found[:, block] = np.vecdot(x, x) / _PROBES, np.vecdot(x, y) / _PROBES
        squares += (found[0] - squares) / min(t + 1, 3)
        # A link's effective resistance, guessed from the weights at its ends.
        resistances = (1 / allowed.sums(weights))[links].sum(axis=1)
        target = allowed.step(weights, -2 * found[1] / n, 4 * resistances * squares / n)
        weights = weights + (target - weights) * 2 / (4 + t)


def _solved(mixing: Sparse, damping: float, factorise: bool, columns: Array) -> Array:
    """Apply M roughly, as the mean of ``(I - root W)^-1`` and ``(I + root W)^-1``."""
    identity, root = sparse.eye_array(mixing.shape[0], format="csr"), math.sqrt(damping)
    slow, fast = identity - root * mixing, identity + root * mixing

    def iterated(matrix: Sparse) -> Array:
        return lanczos.solve(matrix.__matmul__, columns, _RESIDUAL, _MOST_ITERATIONS)[0]

    first = Inverse(slow, singular=damping == 1)(columns) if factorise else iterated(slow)
    return (first + iterated(fast)) / 2
