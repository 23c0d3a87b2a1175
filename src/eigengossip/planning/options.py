"""One way to train, with its cost and what theory says of it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.options import changed, keys_of
from eigengossip.algorithms.parts.names import OPTIMIZERS
from eigengossip.algorithms.parts.optimizers import Momentum
from eigengossip.algorithms.presets import algorithm
from eigengossip.algorithms.rules.choco import Choco
from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.gossip.core import Gossip
from eigengossip.planning.graphs import ALL_REDUCE, METROPOLIS, RING, TREE, Graph
from eigengossip.problems.constants import Constants
from eigengossip.spectral.estimate import Estimate
from eigengossip.spectral.gains import with_local_steps
from eigengossip.theory.loss.model import LossModel
from eigengossip.theory.stability import affordable_gain
from eigengossip.timing.costs import Cost
from eigengossip.timing.rounds import Machines

DDP, DILOCO = "DDP", "DiLoCo"
#: DiLoCo with the optimiser, the codec and the delay of a plan, and the best site on its own.
ALIKE, ALONE = "DiLoCo with the same parts", "one site"
#: What people use without a plan. The last four average the models at every step.
BASELINES = DILOCO, DDP, ALIKE, ALONE, ALL_REDUCE, RING, TREE, METROPOLIS
#: Why an option cannot be run.
NO_ROUTE, NO_MEMORY, NO_SURVIVAL = "by a detour", "does not fit", "cannot survive"
_WIDTH = 10**6  # of a model, for a compressor's share


@dataclass(frozen=True, eq=False)
class Option:
    """Gossip with an algorithm.

    Attributes
    ----------
    gossip
        The graph's, with the option's name and any local steps.
    price
        Of a step, in what the plan minimises: seconds or dollars.
    baseline
        Which of the `BASELINES` it is, if any.
    machines
        Those that it was priced on.
    obstacle
        Why it cannot be run, if so. Sites that have no route are priced with a detour, to compare.
    site
        The one that trains alone, if any.
    """

    graph: Graph
    gossip: Gossip
    algorithm: Algorithm
    cost: Cost
    price: float
    baseline: str | None
    machines: Machines
    obstacle: str | None = None
    site: int | None = None

    @property
    def name(self) -> str:
        """What a plan calls it."""
        return self.gossip.name

    @property
    def topology(self) -> str:
        """What a plan calls its links."""
        name = self.graph.gossip.name
        return "all links" if name == METROPOLIS else name

    @property
    def runnable(self) -> bool:
        """Whether it has no obstacle."""
        return self.obstacle is None

    @property
    def definition(self) -> Algorithm:
        """The algorithm as real sites take it."""
        if not self.machines.by_clock:
            return self.algorithm
        seconds = np.format_float_positional(
            self.local_steps * self.cost.seconds, 3, fractional=False, trim="-"
        )
        return algorithm(self.algorithm, every=f"{seconds}s", delay=0)

    @property
    def optimizer(self) -> dict[str, Any]:
        """The keys of its optimiser."""
        return optimizer_of(self.algorithm)

    @cached_property
    def loss(self) -> LossModel:
        """What it would do to a language model."""
        return LossModel.of(
            self.algorithm.gossip(self.gossip), self.parts, self.machines.parameters
        )

    @property
    def parts(self) -> Composed:
        """The parts of its algorithm."""
        return Composed.of(self.algorithm)

    @property
    def local_steps(self) -> int:
        """The rounds from one exchange to the next."""
        return self.gossip.local_steps * self.parts.timing.every

    @property
    def kind(self) -> object:
        """What is equal for options whose best step sizes tell of each other's."""
        parts = self.parts
        rule = DSGD if isinstance(parts.rule, DSGD) else type(parts.rule)
        outer = parts.outer and replace(parts.outer, rule="local")
        return rule, parts.optimizer, parts.codec and parts.codec.share, outer

    @cached_property
    def noise_gain(self) -> float:
        """Q, averaged over the rounds between two exchanges."""
        n, gain = self.gossip.n, self.graph.analysis.noise_gain or 0
        return with_local_steps(n * gain, n - 1, self.local_steps) / n

    @cached_property
    def algorithm_gain(self) -> Estimate | None:
        """The algorithm's noise gain, without a dense codec's rounding, if it is quick to find."""
        return lossless_gain(self.parts, self.algorithm.gossip(self.gossip))

    @cached_property
    def drift_gain(self) -> float:
        """The most by which a steady pull of length 1 can part the nodes, in step sizes."""
        if (rule := self.parts.rule).corrects_drift:
            return 0.0
        if isinstance(rule, Choco):
            gamma = rule.consensus_step(_WIDTH)
        else:
            gamma = self.parts.consensus_step(self.gossip)
        kept = math.sqrt(max(0, 1 - (self.graph.analysis.spectral_gap or 0)))
        kept = 1 - gamma * (1 - kept)
        # Gossip that averages exactly within a period holds a pull for half of that, on average.
        exchanges = max(kept / (1 - kept), ((self.gossip.schedule.period or 1) - 1) / 2)
        return (self.local_steps - 1) / 2 + self.local_steps * exchanges + self.parts.timing.delay

    def disagreement(self, constants: Constants) -> float:
        """Return theory's consensus error for a step size of 1: ``sigma^2 G + (zeta g)^2``."""
        # A momentum's factor belongs to the step size.
        gain = None if isinstance(self.parts.optimizer, Momentum) else self.algorithm_gain
        noise = constants.noise**2 * (gain.value if gain else self.noise_gain)
        return noise + (constants.heterogeneity * self.drift_gain) ** 2


def lossless_gain(parts: Composed, gossip: Gossip) -> Estimate | None:
    """Return an algorithm's gain, counting a codec only if it leaves entries out."""
    sparse = parts.codec and parts.codec.share
    return affordable_gain(parts if sparse else replace(parts, codec=None), gossip)


def optimizer_of(method: Algorithm) -> dict[str, Any]:
    """Return the keys that give another rule an algorithm's optimiser."""
    if not (own := Composed.of(method).optimizer).built_in:
        return {"optimizer": own}
    name = next(key for key, kind in reversed(OPTIMIZERS.items()) if isinstance(own, kind))
    options = {key: it for key, it in changed(own).items() if key in keys_of(OPTIMIZERS[name])}
    return {"optimizer": name} | options
