"""An algorithm's noise gain, or a language model's `loss_gap`, as a function of the link weights.

The gain is ``sum_i g(r_i) / n`` over the eigenvalues r of ``I - W``, where g is the gain of one
mode. So it is convex in the weights if g is, and its derivative along a link is
``a' g'(I - W) a / n``. The loss depends on the weights through two such sums.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.rules.dsgd import Baseline
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import whole
from eigengossip.design.descent import Point
from eigengossip.design.link_algebra import dense_laplacian, forms
from eigengossip.design.networks import plain
from eigengossip.design.result import Measures
from eigengossip.design.time_limit import Iterate
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.theory.gains.algorithm_gain import algorithm_gain, mode_gains
from eigengossip.theory.loss.model import LossModel, loss_gap
from eigengossip.theory.loss.quadratic import FLAT, SHARP, SPECTRAL_NODES, Quadratic
from eigengossip.theory.response import Response, as_analysed
from eigengossip.theory.stability import resolved

MAX_NODES = 2000
_DIFFERENCE = 1e-4  # the relative step of a finite difference
_SHRINKINGS = 0.8 ** np.arange(40)


class _Objective(NamedTuple):
    """A function of the sums over modes of some functions, with its convexity if that is known."""

    of_modes: list[Callable[[Array], Array]]
    combine: Callable[..., Point]
    convexity: float | None = None

    def at(self, n: int, links: Indices, weights: Array) -> Point | None:
        """Return the value and its derivatives, or None if it is infinite."""
        rates, modes = np.linalg.eigh(dense_laplacian(n, links, weights))
        rates, modes, sums = rates[1:], modes[:, 1:], []
        step = _DIFFERENCE * rates
        for of in self.of_modes:
            below, at, above = values = of(np.array([rates - step, rates, rates + step]))
            if rates[0] < 1e-10 or not np.isfinite(values).all():
                return None
            first, second = (above - below) / (2 * step), np.abs(above + below - 2 * at) / step**2
            gradient, root = (forms(modes * it @ modes.T, links) for it in (first, np.sqrt(second)))
            sums.append(Point(float(at.sum()) / n, gradient / n, (root**2 + 1e-9) / n))
        return self.combine(*sums)


@dataclass(frozen=True, eq=False)
class AlgorithmGoal:
    """What to minimise for an algorithm. With ``outer=auto``, each rule has its own objective."""

    name: str
    objectives: list[_Objective]
    measures: Measures
    notes: list[str]

    @staticmethod
    def of(
        kind: str, algorithm: Algorithm | str | None, network: Network, rounds: int, parameters: int
    ) -> "AlgorithmGoal":
        """Return the goal of an algorithm's ``noise`` gain, or of its ``loss``."""
        if kind == "noise" and algorithm is not None:
            return _noise_gain(one_algorithm(algorithm), network)
        rounds, parameters = whole("rounds", rounds), whole("parameters", parameters)
        return _loss(one_algorithm(algorithm or "muloco"), network, rounds, parameters)

    def search(
        self, n: int, links: Indices, signed: bool, start: Array, tolerance: float
    ) -> Iterator[Iterate]:
        """Yield ever better weights. The last has a bound, if there is one for every objective."""
        ends = []
        for objective in self.objectives:
            evaluate = partial(objective.at, n, links)
            # Lower weights make an unstable start stable.
            first = next((it * start for it in _SHRINKINGS if evaluate(it * start)), start)
            convexity = None if signed or not objective.convexity else objective.convexity / n
            last = Iterate(math.inf, start, math.inf)
            for last in Polytope(n, links, signed).minimise(evaluate, first, tolerance, convexity):
                yield Iterate(last.value, last.solution)
            ends.append(last)
        if (best := min(ends, key=lambda it: it.value)).value == math.inf:
            raise ValueError(f"No weights were found under which {self.name} is stable; change it.")
        yield best._replace(bound=min(it.bound for it in ends))


def _noise_gain(algorithm: Algorithm, network: Network) -> AlgorithmGoal:
    parts, gossip = as_analysed(Composed.of(algorithm)), plain("the network", network)
    notes = [f"The design and its gains leave {parts.codec} aside."] if parts.codec else []
    parts, outer = replace(parts, codec=None, gamma=None), parts.outer
    variants = [parts]
    if outer and outer.rule == "auto":
        variants = [replace(parts, outer=replace(outer, rule=it)) for it in ("mixed", "local")]
    gains = [partial(mode_gains, it) for each in variants if (it := Response.of(each, gossip))]
    if isinstance(parts.rule, Baseline) or not gains:
        raise ValueError(
            f"The noise gain of {algorithm.name} does not follow from the eigenvalues of W, so "
            "it cannot be designed for; leave the algorithm out."
        )
    if network.n > MAX_NODES:
        raise ValueError(
            f"A design for an algorithm takes up to {MAX_NODES:,} nodes, not {network.n:,}; "
            "leave the algorithm out."
        )

    objectives = [_Objective([it], lambda point: point, _convexity(it)) for it in gains]
    measures = {"algorithm_noise_gain": partial(_gain_on, parts)}
    return AlgorithmGoal(parts.name, objectives, measures, notes)


def _gain_on(algorithm: Algorithm, gossip: Gossip) -> float:
    return algorithm_gain(Composed.of(resolved(algorithm, gossip)), gossip).value


def _convexity(gain: Callable[[Array], Array]) -> float | None:
    """Return nearly half the least second derivative on a fine grid, if that is positive."""
    rates = np.linspace(0, 2, 2001)[1:]
    values = gain(rates)
    stable = values[np.isfinite(values)]
    if len(stable) < 3 or not np.isfinite(values[: len(stable)]).all():
        return None
    least = float(np.diff(stable, 2).min() / rates[0] ** 2)
    return 0.45 * least if least > 0 else None


def _loss(asked: Algorithm, network: Network, rounds: int, parameters: int) -> AlgorithmGoal:
    whole("For a design by the loss, the number of nodes", network.n, 2, SPECTRAL_NODES)
    gossip = plain("the network", network)
    parts = Composed.of(algorithm := resolved(asked, gossip))
    flat, sharp = (Quadratic.of(parts, gossip, it) for it in (FLAT, SHARP))
    if isinstance(parts.rule, Baseline) or not flat.response:
        raise ValueError(
            f"The loss of {algorithm.name} does not follow from the eigenvalues of W, so it "
            "cannot be designed for; use muloco or diloco."
        )
    job = f"{algorithm.name}, {rounds:,} steps and {parameters:,} parameters"
    notes = [f"The loss gap is an estimate for {job}."]
    if parts.outer and algorithm is not asked:
        notes.append(f"The design is for outer={parts.outer.rule}, so train with that.")
    model = LossModel.of(gossip, parts, parameters)
    of_ddp = model.ddp(network.n).log_loss(rounds)

    def gap(flat_error: float, sharp_error: float) -> float:
        dynamics = model.dynamics._replace(flat_error=flat_error, sharp_error=sharp_error)
        return math.expm1(replace(model, dynamics=dynamics).log_loss(rounds) - of_ddp)

    def chain_rule(*errors: Point) -> Point:
        values, gradients, curvatures = map(np.array, zip(*errors, strict=True))
        value, steps = gap(*values), _DIFFERENCE * (1 + values)
        slopes = np.array([gap(*it) - value for it in values + np.diag(steps)]) / steps
        return Point(value, slopes @ gradients, slopes @ curvatures)

    objective = _Objective([flat.of_modes, sharp.of_modes], chain_rule)
    measures = {"loss_gap": partial(_loss_on, algorithm, rounds, parameters)}
    return AlgorithmGoal(algorithm.name, [objective], measures, notes)


def _loss_on(algorithm: Algorithm, rounds: int, parameters: int, gossip: Gossip) -> float:
    return loss_gap(gossip, algorithm, rounds, parameters).value
