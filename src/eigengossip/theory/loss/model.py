"""The final loss of a language model under any gossip and any algorithm."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.on_tensors import OnEither
from eigengossip.algorithms.parts.codecs import Codec
from eigengossip.algorithms.parts.muon import Muon
from eigengossip.algorithms.parts.optimizers import Adam
from eigengossip.algorithms.parts.outer import Nesterov
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.rules.dsgd import DDP, DSGD
from eigengossip.core.limits import whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.loss import formula
from eigengossip.theory.loss.formula import PARAMETERS, ROUNDS, Dynamics
from eigengossip.theory.loss.quadratic import FLAT, SHARP, Quadratic
from eigengossip.theory.stability import is_unstable, resolved

MAX_NODES = 100_000
_LONGEST = 1000  # times a job's rounds, beyond which a loss counts as out of reach
_UNMEASURED = 2  # the factor on the error, for parts that no run had
_OF_TREND = 0.25  # of what the published trend takes off a gap, which joins its error
_MATRIX = 128, 128  # on which a codec is tried


class LossGap(Estimate):
    """An `Estimate`, whose ``extrapolated`` lists in what the job is unlike any that was run."""

    extrapolated: tuple[str, ...] = ()

    def __repr__(self) -> str:
        if math.isinf(self.value):
            return "LossGap(unstable)"
        beyond = f", extrapolated to {' and '.join(self.extrapolated)}" * bool(self.extrapolated)
        return f"LossGap({self.value:.1%} ± {self.error:.1%}{beyond})"


def loss_gap(
    gossip: Topology,
    algorithm: Algorithm | str,
    rounds: int = ROUNDS,
    parameters: int = PARAMETERS,
) -> LossGap:
    """Estimate a language model's final test loss over that of ``ddp``, less 1.

    Both have the same optimiser and tokens, a cosine schedule, their best learning rates, and IID
    data. The algorithm is run on a noisy quadratic, and a formula that was fitted to real runs
    turns that into a loss. It is infinite for an algorithm that is unstable on the gossip.

    Parameters
    ----------
    gossip, algorithm
        As for `simulate`.
    rounds
        The steps of each node.
    parameters
        The size of the model. Above 3.3M the result is an extrapolation, along a published trend.

    Returns
    -------
    LossGap
        An `Estimate`. Its error is that on runs which were left out of the fit, and grows with the
        distance from what was measured.

    Examples
    --------
    >>> ring, star = (loss_gap(it, "muloco") for it in ("ring:16", "star:16"))
    >>> 0.05 < ring.value < star.value < 0.25
    True
    >>> loss_gap("ring:8", "muloco", rounds=20_000, parameters=10**9).extrapolated
    ('over 3.3M parameters', 'over 4,000 steps')
    """
    rounds = whole("rounds", rounds, 1, 10**12)
    parameters = whole("parameters", parameters, 1, 10**15)
    method = one_algorithm(algorithm)
    accepted = method.gossip(topology(gossip))
    whole("For a loss gap, the number of nodes", accepted.n, 1, MAX_NODES)
    if is_unstable(method := resolved(method, accepted), accepted):
        return LossGap(math.inf)
    return LossModel.of(accepted, Composed.of(method), parameters).gap(rounds, accepted.n)


@dataclass(frozen=True)
class LossModel:
    """The `formula` for one way to train one model.

    Attributes
    ----------
    unmeasured
        The parts that none of the fitted runs had.
    """

    dynamics: Dynamics
    parameters: int
    unmeasured: tuple[str, ...] = ()

    @classmethod
    def of(cls, gossip: Gossip, parts: Composed, parameters: int) -> "LossModel":
        """Run an algorithm on the quadratic, with gossip that it has accepted."""
        outer, muon = parts.outer, isinstance(parts.optimizer, Muon)
        if isinstance(parts.rule, DDP):
            return cls(_of_ddp(gossip.n, muon), parameters)
        flat, sharp = (Quadratic.of(parts, gossip, it) for it in (FLAT, SHARP))
        gain = outer.gain if outer else 1.0
        dynamics = Dynamics(
            nodes=gossip.n,
            muon=muon,
            flat_error=flat.consensus_error(gossip),
            sharp_error=sharp.consensus_error(gossip),
            flat_mean=flat.mean_variance(),
            sharp_mean=sharp.mean_variance(),
            normalises=not parts.optimizer.linear,
            outer_gain=gain,
            outer_memory=flat.period * max(0, gain / outer.lr - 1) if outer else 0.0,
            anneals=isinstance(outer, Nesterov) and outer.anneal,
            codec_lag=flat.period * _lag(parts.codec) if parts.codec and gossip.n > 1 else 0.0,
        )
        unmeasured = {
            "this optimiser": not (muon or isinstance(parts.optimizer, Adam)),
            "this rule": not isinstance(parts.rule, DSGD),
            "parts of your own": not parts.built_in,
            "disconnected gossip": not gossip.connected,
        }
        return cls(dynamics, parameters, tuple(key for key, it in unmeasured.items() if it))

    def log_loss(self, rounds: float) -> float:
        """Return the logarithm of the final loss, up to a constant for each size of model."""
        constants = _constants(self.parameters, self.dynamics.muon)
        return float(formula.log_loss(constants, self.dynamics, rounds, self.parameters))

    def ddp(self, nodes: int) -> "LossModel":
        """Return DDP with the same optimiser."""
        return LossModel(_of_ddp(nodes, self.dynamics.muon), self.parameters)

    def gap(self, rounds: int, nodes: int) -> LossGap:
        """Return the loss over that of DDP on so many nodes, less 1."""
        ddp = self.ddp(nodes)
        if math.isinf(gap := self.log_loss(rounds) - ddp.log_loss(rounds)):
            return LossGap(math.inf)
        if abs(gap) < 1e-6 and not (self.dynamics.outer_memory or self.dynamics.codec_lag):
            return LossGap(0.0)  # It is DDP.
        error = self.error(rounds, ddp, rounds)
        if self.parameters > PARAMETERS:
            alike = rounds * ROUNDS / formula.usual_rounds(self.parameters)
            own, other = (replace(it, parameters=PARAMETERS).log_loss(alike) for it in (self, ddp))
            error = math.hypot(error, _OF_TREND * (own - other - gap))
        found = LossGap(math.expm1(gap), math.exp(gap) * error)
        found.extrapolated = self.extrapolated(rounds)
        return found

    def error(self, rounds: float, ddp: "LossModel", ddp_rounds: float) -> float:
        """Return the standard error of its `log_loss` less that of DDP with any optimiser."""
        level, fitted = self.ddp(ddp.dynamics.nodes).log_loss(rounds), formula.fitted()
        gap = math.hypot(self.log_loss(rounds) - level, level - ddp.log_loss(ddp_rounds))
        away = formula.distance(fitted["jobs"], self.parameters, self.dynamics.nodes, rounds)
        error = float(formula.standard_error(fitted["error"], level, gap, away))
        return error * (_UNMEASURED if self.unmeasured else 1) * (gap > 1e-9)

    def rounds_to(self, log_loss: float, near: float) -> float:
        """Return the length of the job that ends at a loss, which may be infinite."""
        from scipy.optimize import brentq

        def excess(log_rounds: float) -> float:
            return self.log_loss(math.exp(log_rounds)) - log_loss

        low, high = math.log(near / _LONGEST), math.log(near * _LONGEST)
        if not excess(high) <= 0:
            return math.inf
        return math.exp(brentq(excess, low, high, xtol=1e-10) if excess(low) > 0 else low)

    def extrapolated(self, rounds: float) -> tuple[str, ...]:
        """Return in what a job is unlike all that were trained for the fit."""
        jobs, found = np.array(formula.fitted()["jobs"]), []
        own = {"parameters": self.parameters, "nodes": self.dynamics.nodes, "steps": rounds}
        for (name, value), low, high in zip(own.items(), jobs.min(0), jobs.max(0), strict=True):
            if not low <= value <= high:
                word, end = ("over", high) if value > high else ("under", low)
                found.append(f"{word} {f'{end / 1e6:g}M' if end >= 1e6 else f'{end:,}'} {name}")
        return (*found, *self.unmeasured)


def _of_ddp(nodes: int, muon: bool) -> Dynamics:
    return Dynamics(nodes, muon, 0.0, 0.0, 1.0, 1.0, False, 1.0, 0.0, False, 0.0)


@lru_cache(64)
def _constants(parameters: int, muon: bool) -> dict[str, float]:
    found = formula.constants(formula.fitted()["weights"], formula.traits(float(parameters), muon))
    return {name: float(it) for name, it in found.items()}


@lru_cache(64)
def _lag(codec: Codec) -> float:
    """Return for how many exchanges the entries of normal noise wait, if the rest is fed back."""
    v = np.random.default_rng(0).standard_normal((1, math.prod(_MATRIX)), np.float32)
    layout = Layout.of({"weight": _MATRIX}, {"weight"})
    sent = OnEither()(lambda rows: codec(rows, layout).decoded(), v)
    lost = min(float(np.square(sent - v).sum() / np.square(v).sum()), 0.99)
    return lost / (1 - lost)
