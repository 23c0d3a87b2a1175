"""An algorithm on a noisy quadratic: the variance of the nodes' mean, and that between them.

Along a direction of curvature ``a``, the gradient is ``a x`` plus noise. That closes the loop of
the algorithm's linear `Response`. The mean is its mode of rate 0, and the gossip sets the others.
"""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice

import numpy as np

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.optimizers import SGD, Momentum
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.core.arrays import Array
from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.schedules.periodic import Circulants, Schedule
from eigengossip.gossip.schedules.steps import Steps
from eigengossip.spectral.recurrences import Span
from eigengossip.theory.gains import exact, monte_carlo
from eigengossip.theory.gains.algorithm_gain import mode_gains, over_period
from eigengossip.theory.response import Response

#: The share of its distance that SGD covers in a step, along a flat and along a sharp direction.
FLAT, SHARP = 0.001, 0.1
_MOMENTUM = 0.8  # stands for that of any optimiser
_STEPS = 16  # stand for those of a longer period
_LEAST_EXCHANGES = 16
_DIVERGED = 1000  # times the variance of nodes that never exchange
#: The most nodes on which each eigenvalue is followed.
SPECTRAL_NODES = 1000
_DENSE_NODES, _SAMPLES = 32, 2000
_PAIR = topology("complete:2")


@dataclass(frozen=True)
class Quadratic:
    """An algorithm without its optimiser and its codec, at one curvature.

    Its variances are means over time, from a start at rest, for noise of variance 1 in each step.
    They are taken over ``1 / curvature`` steps, or 16 exchanges if that is longer.

    Attributes
    ----------
    parts
        The algorithm, whose period has at most 16 steps.
    period
        The real steps from one exchange to the next.
    gamma
        The share of an exchange's correction that the codec lets through.
    """

    parts: Composed
    period: int
    gamma: float
    curvature: float

    @classmethod
    def of(cls, parts: Composed, gossip: Gossip, curvature: float) -> "Quadratic":
        """Simplify an algorithm, on gossip that it has accepted."""
        period = parts.traffic(gossip).gap
        steps = min(period, _STEPS)
        timing = Timing(steps, 1, math.ceil(steps * min(1, parts.timing.delay / period)))
        rule, preset = (DSGD(), "dsgd") if parts.reduces else (copy(parts.rule), parts.preset)
        simple = Composed(rule, SGD(), timing, None, parts.outer, preset=preset)
        return cls(simple, period, parts.consensus_step(gossip), curvature)

    def __hash__(self) -> int:
        """Leave out the rule, which if it is a user's may have no hash."""
        parts = self.parts
        return hash((parts.timing, parts.outer, self.period, self.gamma, self.curvature))

    @cached_property
    def response(self) -> Response | None:
        """That of the closed loop, if the algorithm is linear."""
        return _closed_loop(self)

    @property
    def exchanges(self) -> int:
        """How many are followed."""
        return max(_LEAST_EXCHANGES, round(1 / (self.curvature * self.period)))

    def of_modes(self, rates: Array) -> Array:
        """Return the variance along eigenvectors of ``I - W``, given their eigenvalues."""
        assert self.response
        with np.errstate(all="ignore"):
            return mode_gains(self.response, rates, value=self._variance)

    def mean_variance(self) -> float:
        """Return that of the nodes' mean, as a multiple of DDP's."""
        return _mean_variance(self if self.response else self._ddp) / _mean_variance(self._ddp)

    def consensus_error(self, gossip: Gossip) -> float:
        """Return the variance between the nodes. On random or large gossip, it is an estimate."""
        if gossip.n == 1:
            return 0.0
        found = _consensus_error(self, gossip.schedule, gossip.steps, gossip.seed)
        return found if self.curvature * found < _DIVERGED else math.inf

    @property
    def _ddp(self) -> "Quadratic":
        return Quadratic(Composed(DSGD(), preset="dsgd"), 1, 1.0, self.curvature)

    @property
    def _length(self) -> float:
        """The real steps that one of its own stands for."""
        return self.period / self.parts.timing.every

    def _variance(self, span: Span) -> Array:
        steps = self.exchanges * self.parts.timing.every
        run = span.repeated(max(1, round(steps / span.steps)))
        return run.fresh / run.steps


@lru_cache(2048)
def _closed_loop(of: Quadratic) -> Response | None:
    """Feed the model back into the gradient, so that SGD keeps ``exp(-curvature)`` of it a step."""
    decay = of.curvature * of._length
    # Another rule may bring a momentum of its own.
    beta = round(_MOMENTUM**of._length, 3) if isinstance(of.parts.rule, DSGD) else 0.0
    found = Response.of(
        replace(of.parts, optimizer=Momentum(beta) if beta else SGD()), _PAIR, 1 - beta
    )
    if found is None:
        return None
    pull, noise = -math.expm1(-decay), math.sqrt(-math.expm1(-2 * decay) / (2 * of.curvature))
    maps = found.maps * of.gamma ** np.arange(found.maps.shape[2])[:, None, None]
    maps[..., 0] += pull * maps[..., -1]
    maps[..., -1] *= noise
    return Response(maps)


@lru_cache(2048)
def _mean_variance(of: Quadratic) -> float:
    """Return it in units of SGD's over the same time, which is the mean of ``1 - exp(-2 a t)``."""
    decay = 2 * of.curvature * of.period * of.exchanges
    return float(of.of_modes(np.zeros(1))[0]) / (1 + math.expm1(-decay) / decay)


@lru_cache(4096)
@np.errstate(all="ignore")
def _consensus_error(of: Quadratic, schedule: Schedule, steps: Steps, seed: int) -> float:
    gossip = Gossip("", schedule, steps, 1, seed)
    n, generator, response = gossip.n, np.random.default_rng(0), of.response
    if response and gossip.doubly_stochastic:
        if exact.is_plain(gossip) and n <= SPECTRAL_NODES:
            pieces = exact.round_spectrum(gossip)
            return float(sum(counts @ of.of_modes(rates) for rates, counts in pieces)) / n
        small = n <= (SPECTRAL_NODES if isinstance(schedule, Circulants) else _DENSE_NODES)
        if small and (total := over_period(response, gossip, of._variance)) is not None:
            return total / n
        errors = monte_carlo.by_response(response, gossip, -(-_SAMPLES // n), generator)
    else:
        pull = -math.expm1(-of.curvature * of._length)
        errors = map(
            partial(np.multiply, of._length),
            monte_carlo.by_steps(of.parts, gossip, generator, pull),
        )
    return float(np.mean(list(islice(errors, of.exchanges))))
