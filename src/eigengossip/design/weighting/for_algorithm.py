"""An algorithm's noise gain as a function of the link weights.

It is ``sum_i g(r_i) / n`` over the eigenvalues r of ``I - W``, where g is the gain of one mode. So
it is convex in the weights if g is, and its derivative along a link is ``a' g'(I - W) a / n``.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.rules.dsgd import Baseline
from eigengossip.core.arrays import Array, Indices
from eigengossip.design.descent import Point, descend
from eigengossip.design.networks import plain
from eigengossip.design.time_limit import Step
from eigengossip.design.weighting.objective import forms
from eigengossip.design.weighting.polytope import Polytope, dense_matrix
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network, strengths
from eigengossip.theory.gains.algorithm_gain import algorithm_gain, mode_gains
from eigengossip.theory.response import Response, as_analysed
from eigengossip.theory.stability import resolved

MAX_NODES = 2000
_DIFFERENCE = 1e-4  # of a rate
_SHRINKINGS = 0.8 ** np.arange(40)
_STALLED = 1e-12


@dataclass(frozen=True, eq=False)
class AlgorithmGoal:
    """An algorithm without its codec, and a mode's gain under each outer rule that it allows."""

    algorithm: Algorithm
    rules: list["_ModeGain"]
    notes: list[str]
    measure = "algorithm_noise_gain"

    @classmethod
    def of(cls, given: Algorithm | str, network: Network) -> "AlgorithmGoal":
        """Check that the algorithm's gain is a function of the eigenvalues."""
        algorithm = one_algorithm(given)
        parts, gossip = as_analysed(Composed.of(algorithm)), plain("the network", network)
        notes = [f"The design and its gains leave {parts.codec} aside."] if parts.codec else []
        parts, outer = replace(parts, codec=None, gamma=None), parts.outer
        variants = [parts]
        if outer and outer.rule == "auto":
            variants = [replace(parts, outer=replace(outer, rule=it)) for it in ("mixed", "local")]
        responses = [it for each in variants if (it := Response.of(each, gossip))]
        if isinstance(parts.rule, Baseline) or not responses:
            raise ValueError(
                f"The noise gain of {algorithm.name} does not follow from the eigenvalues of W, so "
                "it cannot be designed for; leave the algorithm out."
            )
        if network.n > MAX_NODES:
            raise ValueError(
                f"A design for an algorithm takes up to {MAX_NODES:,} nodes, not {network.n:,}; "
                "leave the algorithm out."
            )
        return cls(parts, [_ModeGain(partial(mode_gains, it)) for it in responses], notes)

    def value(self, gossip: Gossip) -> float:
        """Return the gain on any gossip."""
        return algorithm_gain(Composed.of(resolved(self.algorithm, gossip)), gossip).value

    def search(
        self, n: int, links: Indices, signed: bool, start: Array, tolerance: float
    ) -> Iterator[Step]:
        """Yield ever better weights. The last step has a bound, if there is one for every rule."""
        ends = []
        for rule in self.rules:
            best = Step(math.inf, start, math.inf)
            for best in rule.minimise(Polytope(n, links, signed), start, tolerance):
                yield best._replace(bound=0.0)
            ends.append(best)
        if (best := min(ends, key=lambda it: it.value)).value == math.inf:
            raise ValueError(
                f"No weights were found under which {self.algorithm.name} is stable; change it."
            )
        yield best._replace(bound=min(it.bound for it in ends))


@dataclass(frozen=True, eq=False)
class _ModeGain:
    of: Callable[[Array], Array]

    def minimise(self, allowed: Polytope, start: Array, tolerance: float) -> Iterator[Step]:
        """Descend from the start."""
        evaluate = partial(sum_over_modes, self.of, allowed.n, allowed.links)
        first = stable_start(evaluate, start)
        best, bend = Step(math.inf, start), None if allowed.signed else self._least_bend
        for weights, point in descend(evaluate, allowed.step, first, _STALLED):
            fall = point.value
            if bend is not None:
                fall = allowed.most_decrease(
                    weights, point.gradient, bend / allowed.n, allowed.prices
                )
            yield (best := best.merged(Step(point.value, weights, point.value - fall)))
            if best.gap <= tolerance:
                return

    @cached_property
    def _least_bend(self) -> float | None:
        """Half the least second derivative on a fine grid, or None if it is not convex there."""
        rates = np.linspace(0, 2, 2001)[1:]
        values = self.of(rates)
        stable = values[np.isfinite(values)]
        if len(stable) < 3 or not np.isfinite(values[: len(stable)]).all():
            return None
        least = float(np.diff(stable, 2).min() / rates[0] ** 2)
        return 0.45 * least if least > 0 else None


def stable_start(evaluate: Callable[[Array], Point | None], start: Array) -> Array:
    """Return some weights, made as much lazier as it takes to be stable."""
    return next((share * start for share in _SHRINKINGS if evaluate(share * start)), start)


def sum_over_modes(
    of: Callable[[Array], Array], n: int, links: Indices, weights: Array
) -> Point | None:
    """Return the sum of a function over the rates of ``I - W``, over n, unless it is infinite."""
    rates, modes = np.linalg.eigh(dense_matrix(links, -weights, strengths(n, links, weights)))
    rates, modes = rates[1:], modes[:, 1:]
    below, at, above = values = of(np.outer(1 + _DIFFERENCE * np.arange(-1, 2), rates))
    if rates[0] < 1e-10 or not np.isfinite(values).all():
        return None
    step = _DIFFERENCE * rates
    slopes, bends = (above - below) / (2 * step), np.abs(above + below - 2 * at) / step**2
    gradient, root = (forms(modes * it @ modes.T, links) for it in (slopes, np.sqrt(bends)))
    return Point(float(at.sum()) / n, gradient / n, (root**2 + 1e-9) / n)
