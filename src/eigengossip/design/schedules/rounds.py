"""Periodic schedules of two-way exchanges on a given network.

With X the covariance that enters a round and Y the cost of what leaves it, the round adds
``tr(Y W X W)`` to Q. That gives the gradient in its weights, and a model to pick its links by.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.descent import Point, descend
from eigengossip.design.link_algebra import across, dense_mixing, forms
from eigengossip.design.time_limit import Iterate
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.network import strengths
from eigengossip.spectral.moments import DenseCycle, UnstableError

_TOLERANCE = 1e-5
_MOST_STEPS = 40
_MOST_SWEEPS = 12
_WORTHWHILE = 1e-3


@dataclass(frozen=True, eq=False)
class Rounds:
    """The schedules with at most so many peers, each as a row of weights for each round."""

    n: int
    links: Indices
    peers: int

    def improve(self, weights: Array) -> Iterator[Iterate]:
        """Tune the weights, choose the links of each round afresh, and repeat while that helps."""
        best, before = Iterate(math.inf, weights), math.inf
        for _ in range(_MOST_SWEEPS):
            for step in self._tuned(best.solution):
                yield (best := best.merged(step))
            if not best.value < (1 - _WORTHWHILE) * before:
                return
            before = best.value
            for step in self._rechosen(best.solution):
                yield (best := best.merged(step))

    def noise_gain(self, used: Array, x: Array) -> Point | None:
        """Return Q and its derivatives in the weights x, which stand at the mask ``used``."""
        if (found := self._moments(_spread(used, x))) is None:
            return None
        value, matrices, entering, leaving = found
        slopes, curvatures = [], []
        for on, w, inward, outward in zip(used, matrices, entering, leaving, strict=True):
            links = self.links[on]
            slopes.append(-np.vecdot(across(outward, links) @ w, across(inward, links)))
            curvatures.append(forms(inward, links) * forms(outward, links))
        scale = 2 / (self.n * len(used))
        return Point(value, scale * np.concatenate(slopes), scale * np.concatenate(curvatures))

    def _moments(self, weights: Array) -> tuple[float, list[Array], Array, Array] | None:
        n, matrices = self.n, [dense_mixing(self.n, self.links, row) for row in weights]
        forward, backward = DenseCycle(n, matrices), DenseCycle(n, matrices[::-1])
        try:
            entering, leaving = forward.steady(forward.unit), backward.steady(backward.unit)[::-1]
        except UnstableError:
            return None
        value = forward.trace(entering) / n
        return value, matrices, entering + forward.unit, leaving + forward.unit

    def _tuned(self, weights: Array) -> Iterator[Iterate]:
        turns, at = np.nonzero(used := weights > 0)
        allowed = Polytope(self.n * len(used), self.links[at] + self.n * turns[:, None])
        evaluate = partial(self.noise_gain, used)
        for x, point in descend(evaluate, allowed.step, weights[used], _TOLERANCE, _MOST_STEPS):
            yield Iterate(point.value, _spread(used, x))

    def _rechosen(self, weights: Array) -> Iterator[Iterate]:
        if (now := self._moments(weights)) is None:
            return
        for t in range(len(weights)):
            for kept in (0 * weights[t], weights[t]):  # If a new round is no better, fill the old.
                trial = weights.copy()
                trial[t] = self._greedy(kept, now[2][t], now[3][t])
                changed = not np.array_equal(trial[t], weights[t])
                if changed and (found := self._moments(trial)) and found[0] < now[0]:
                    weights, now = trial, found
                    break
            yield Iterate(now[0], weights)

    def _greedy(self, weights: Array, entering: Array, leaving: Array) -> Array:
        """Add the link that lowers ``tr(Y W X W)`` most, while nodes have room for one."""
        n, links, weights = self.n, self.links, weights.copy()
        room = self.peers - strengths(n, links, weights > 0)
        spare = 1 - strengths(n, links, weights)
        slopes = forms(leaving @ dense_mixing(n, links, weights) @ entering, links)
        curvatures, (unused,) = (
            forms(entering, links) * forms(leaving, links),
            np.nonzero(weights == 0),
        )
        while len(unused := unused[room[links[unused]].min(axis=1) > 0]):
            ends = links[unused]
            fair = (spare / (room + 1))[ends].min(axis=1)
            best = np.clip(slopes[unused] / curvatures[unused], 0, fair)
            gains = best * (2 * slopes[unused] - best * curvatures[unused])
            if gains[at := gains.argmax()] <= 1e-12:
                break
            (a, b), weights[unused[at]] = ends[at], best[at]
            room[[a, b]] -= 1
            spare[[a, b]] -= best[at]
            inward, outward = (across(it[a] - it[b], ends) for it in (entering, leaving))
            slopes[unused] -= best[at] * (inward * outward)
            unused = np.delete(unused, at)
        return weights


def _spread(used: Array, x: Array) -> Array:
    weights = np.zeros(used.shape)
    weights[used] = x
    return weights
