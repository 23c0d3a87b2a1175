"""Whether an algorithm is stable on some gossip, and under which outer rule and outer rate."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.blocks import OddLevels
from eigengossip.algorithms.parts.codecs import Codec
from eigengossip.algorithms.parts.outer import OuterStep
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rules.dsgd import DSGD, AllReduce
from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.gains.algorithm_gain import algorithm_gain, stability_test
from eigengossip.theory.response import Response, as_analysed

_QUICK_STEPS = 1024  # of an estimate that a job waits for
_ANY_RATE = 1024.0
_TRIAL_NODES, _TRIAL_WIDTH, _TRIAL_STEPS = 3, 1024, 400  # of the run that tries a codec
_DIVERGED = 1000  # times the squared error of the same run without the codec


def affordable_gain(parts: Composed, gossip: Gossip, steps: int = _QUICK_STEPS) -> Estimate | None:
    """Return the gain, unless it is past a limit or an estimate would take more than some steps."""
    try:
        return algorithm_gain(parts, gossip, most_steps=steps)
    except (ValueError, MemoryError):
        return None


def resolved(algorithm: Algorithm, gossip: Gossip) -> Algorithm:
    """Replace ``outer=auto`` by the rule of the lower gain, leaving any codec aside.

    A tie goes to ``mixed``. If a gain is not known, the rule is ``local``, which never amplifies.
    So it is for ``top-k`` on changing gossip, and for ``int2`` and ``sign`` on any, where what is
    left out can make ``mixed`` diverge.
    """
    parts = Composed.of(algorithm)
    if not parts.outer or parts.outer.rule != "auto":
        return algorithm
    local, mixed = (_with_outer(parts, rule=rule) for rule in ("local", "mixed"))
    if parts.codec and parts.codec.share and gossip.schedule.period != 1:
        return local
    if isinstance(parts.codec, OddLevels) and not parts.reduces:
        return local
    first, second = (_quick_gain(replace(it, codec=None), gossip) for it in (local, mixed))
    return mixed if second <= first * (1 + 1e-9) + 1e-12 else local


def max_outer_lr(parts: Composed, gossip: Gossip) -> float | None:
    """Return the outer rate below which the gain is finite, or None if that is not known."""
    if not (parts.outer and gossip.connected and gossip.n > 1):
        return None
    if parts.reduces:  # All nodes hold the same bits.
        return math.inf
    parts, gossip = _untimed(as_analysed(parts), gossip)
    test = stability_test(parts, gossip)

    def stable(lr: float) -> bool | None:
        response = Response.of(_with_outer(parts, lr=lr), gossip)
        return test(response) if response else None

    low, high = 1e-6, _ANY_RATE
    if (always := stable(high)) is not False:
        return always and math.inf
    if not stable(low):
        return 0.0
    while high > low * (1 + 1e-7):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if stable(middle) else (low, middle)
    return float(f"{low:.6g}")


def is_unstable(
    algorithm: Algorithm, gossip: Gossip, gain: float | None = None, *, elastic: bool = False
) -> bool:
    """Return whether an algorithm diverges where plain gossip would not. Jobs refuse those.

    Unless the ``gain`` is given, this is kept quick, and misses most of what a codec causes on
    gossip. Nodes that may come and go are ``elastic``.
    """
    parts = as_analysed(Composed.of(algorithm))
    if parts.reduces and elastic:
        return is_unstable(_by_link(parts), gossip)
    if parts.reduces:  # All nodes then hold the same bits, so only their mean can diverge.
        return _feedback_diverges(parts, gossip.n)
    if parts.is_dsgd or not gossip.connected:
        return False
    if gain is None:
        gain = _gain_for_stability(*_untimed(parts, gossip))
    return gain == math.inf and _quick_gain(Composed(DSGD()), gossip) != math.inf


def instability(
    algorithm: Algorithm, gossip: Gossip, gain: float | None = None, *, elastic: bool = False
) -> str | None:
    """Say so if an algorithm `is_unstable`, and what to do instead."""
    if not is_unstable(algorithm, gossip, gain, elastic=elastic):
        return None
    parts = Composed.of(algorithm)
    if parts.reduces and elastic:
        parts = _by_link(parts)
    elif parts.reduces:
        return (
            f"{algorithm.name} is unstable: what {parts.codec} leaves out arrives late, and the "
            "outer step then overshoots ever further; use int4, a lower outer-momentum, or gossip "
            "(muloco) in place of the all-reduce."
        )
    cure = "use other gossip, or another algorithm"
    if parts.outer and parts.outer.rule == "mixed":
        limit = max_outer_lr(parts, gossip)
        lower = f"an outer-lr below {limit:.3g}" if limit else "a lower outer-lr"
        other = "a finer codec" if isinstance(parts.codec, OddLevels) else lower
        cure = f"use outer=local, or {other}"
    elif parts.gamma or getattr(parts.rule, "gamma", None):
        cure = "use a lower gamma"
    return (
        f"{algorithm.name} is unstable on {gossip.name}: noise drives the nodes ever further "
        f"apart, however small the step size; {cure}."
    )


def _by_link(parts: Composed) -> Composed:
    """Return what an all-reduce is among elastic nodes: gossip, whose codec keeps the mean."""
    return replace(parts, rule=DSGD(), codec=None)


def _gossips_models(parts: Composed) -> bool:
    return parts.built_in and isinstance(parts.rule, DSGD) and not parts.reduces


def _untimed(parts: Composed, gossip: Gossip) -> tuple[Composed, Gossip]:
    """Exchange in every step, if that is as stable: under D-SGD, local steps only add noise."""
    if not _gossips_models(parts):
        return parts, gossip
    return replace(parts, timing=Timing()), replace(gossip, local_steps=1)


def _gain_for_stability(parts: Composed, gossip: Gossip) -> float:
    """Return a number that is infinite if the gain is quickly seen to be."""
    mixed = parts.outer and parts.outer.rule == "mixed"
    if _gossips_models(parts) and not mixed:  # The nodes' differences then enter only the gossip.
        return math.nan
    gain = _quick_gain(replace(parts, codec=None), gossip, _QUICK_STEPS if parts.outer else 0)
    suspect = mixed and isinstance(parts.codec, OddLevels)
    return _quick_gain(parts, gossip) if parts.codec and (gain == math.inf or suspect) else gain


def _feedback_diverges(parts: Composed, nodes: int) -> bool:
    """Return whether a coarse codec makes the outer step of an all-reduce diverge.

    All nodes restart from one model, which lacks what their messages left out. Along a curved
    direction they then make that progress again, and it is sent twice. No noise gain shows this,
    since the nodes agree, so the algorithm is run with and without the codec.
    """
    codec, outer = parts.codec, parts.outer
    coarse = codec and codec.built_in and (codec.share or isinstance(codec, OddLevels))
    if not (coarse and outer and nodes > 1):
        return False
    coded, exact = (_final_error(it, outer, min(nodes, _TRIAL_NODES)) for it in (codec, None))
    return math.isfinite(exact) and not coded < _DIVERGED * exact


@lru_cache(64)
@np.errstate(all="ignore")
def _final_error(codec: Codec | None, outer: OuterStep, nodes: int) -> float:
    """Run an all-reduce on a quadratic with heavy-tailed noise. A step stands for a period."""
    parts = Composed(AllReduce(), codec=codec, outer=replace(outer, rule="mixed"))
    traffic, generator = parts.traffic(topology(f"complete:{nodes}")), np.random.default_rng(0)
    noise, curvatures = generator.lognormal(size=_TRIAL_WIDTH), generator.random(_TRIAL_WIDTH) ** 2
    x = np.zeros((nodes, _TRIAL_WIDTH))
    state, uniform = parts.start(x), partial(generator.random, x.shape)
    for t in range(_TRIAL_STEPS):
        now = Round(1.0, 0.0, traffic.mixing(t).__matmul__, uniform, index=t, traffic=traffic)
        gradient = curvatures * x + noise * generator.standard_normal(x.shape)
        x, state = parts.step(x, gradient, state, now)
    return float(np.square(x).mean())


def _with_outer(parts: Composed, **changes: Any) -> Composed:
    assert parts.outer
    return replace(parts, outer=replace(parts.outer, **changes))


def _quick_gain(parts: Composed, gossip: Gossip, steps: int = _QUICK_STEPS) -> float:
    found = affordable_gain(parts, gossip, steps)
    return found.value if found else math.nan
