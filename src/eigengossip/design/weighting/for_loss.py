"""A language model's `loss_gap` as a function of the link weights.

The weights reach it through two consensus errors, each of which is a sum over the eigenvalues.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.rules.dsgd import Baseline
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import whole
from eigengossip.design.descent import Point, descend
from eigengossip.design.networks import plain
from eigengossip.design.time_limit import Step
from eigengossip.design.weighting.for_algorithm import AlgorithmGoal, stable_start, sum_over_modes
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.theory.loss.model import LossModel, loss_gap
from eigengossip.theory.loss.quadratic import FLAT, SHARP, SPECTRAL_NODES, Quadratic
from eigengossip.theory.stability import resolved

_DIFFERENCE, _STALLED = 1e-4, 1e-7


@dataclass(frozen=True, eq=False)
class LossGoal:
    """A job, with what `loss_gap` knows of it under Metropolis weights on all links."""

    algorithm: Algorithm
    rounds: int
    model: LossModel
    quadratics: dict[str, Quadratic]
    notes: list[str]
    measure = "loss_gap"

    @classmethod
    def of(
        cls, given: Algorithm | str | None, network: Network, rounds: int, parameters: int
    ) -> "LossGoal":
        """Check that the algorithm's loss is a function of the eigenvalues."""
        rounds, parameters = whole("rounds", rounds), whole("parameters", parameters)
        whole("For a design by the loss, the number of nodes", network.n, 2, SPECTRAL_NODES)
        asked, gossip = one_algorithm(given or "muloco"), plain("the network", network)
        parts = Composed.of(algorithm := resolved(asked, gossip))
        curvatures = {"flat_error": FLAT, "sharp_error": SHARP}
        quadratics = {key: Quadratic.of(parts, gossip, it) for key, it in curvatures.items()}
        if isinstance(parts.rule, Baseline) or not quadratics["flat_error"].response:
            raise ValueError(
                f"The loss of {algorithm.name} does not follow from the eigenvalues of W, so it "
                "cannot be designed for; use muloco or diloco."
            )
        job = f"{algorithm.name}, {rounds:,} steps and {parameters:,} parameters"
        notes = [f"The loss gap is an estimate for {job}."]
        if parts.outer and algorithm is not asked:
            notes.append(f"The design is for outer={parts.outer.rule}, so train with that.")
        return cls(algorithm, rounds, LossModel.of(gossip, parts, parameters), quadratics, notes)

    def value(self, gossip: Gossip) -> float:
        """Return the loss gap on any gossip."""
        return loss_gap(gossip, self.algorithm, self.rounds, self.model.parameters).value

    def search(
        self, n: int, links: Indices, signed: bool, start: Array, tolerance: float
    ) -> Iterator[Step]:
        """Yield ever better weights. The objective is not convex, so there is no bound."""

        def evaluate(weights: Array) -> Point | None:
            points = {
                k: sum_over_modes(it.of_modes, n, links, weights)
                for k, it in self.quadratics.items()
            }
            return (
                self._chained({k: it for k, it in points.items() if it})
                if all(points.values())
                else None
            )

        first = stable_start(evaluate, start)
        for weights, point in descend(evaluate, Polytope(n, links, signed).step, first, _STALLED):
            yield Step(math.expm1(point.value), weights)

    def _chained(self, points: dict[str, Point]) -> Point:
        """Return the logarithm of the loss over DDP's, given the two errors."""
        errors, own = {key: it.value for key, it in points.items()}, self.model
        of_ddp = own.ddp(own.dynamics.nodes).log_loss(self.rounds)

        def gap(**changed: float) -> float:
            model = replace(own, dynamics=own.dynamics._replace(**errors | changed))
            return model.log_loss(self.rounds) - of_ddp

        value, steps = gap(), {key: _DIFFERENCE * (1 + it) for key, it in errors.items()}
        slopes = {key: (gap(**{key: errors[key] + it}) - value) / it for key, it in steps.items()}
        gradient, curvature = (
            sum(slopes[key] * it[k] for key, it in points.items()) for k in (1, 2)
        )
        return Point(value, gradient, curvature)  # type: ignore[arg-type]


def goal_of(
    objective: str,
    algorithm: Algorithm | str | None,
    network: Network,
    rounds: int,
    parameters: int,
) -> AlgorithmGoal | LossGoal:
    """Return an algorithm's noise gain, or its ``loss``."""
    if objective == "noise" and algorithm is not None:
        return AlgorithmGoal.of(algorithm, network)
    return LossGoal.of(algorithm, network, rounds, parameters)
