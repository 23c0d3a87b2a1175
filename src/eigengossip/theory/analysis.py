"""The numbers that describe a topology."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.core.arrays import Array
from eigengossip.core.limits import MAX_SEED, choice, whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import html_table, picked
from eigengossip.spectral import gains
from eigengossip.spectral.moments import per_step
from eigengossip.theory.assumption import is_periodic, violations
from eigengossip.theory.gains import exact, gain
from eigengossip.theory.gains.algorithm_gain import algorithm_gain
from eigengossip.theory.stability import max_outer_lr, resolved


@dataclass(frozen=True)
class Analysis:
    """What `analyze` found. A number that is not defined for this gossip is None.

    Attributes
    ----------
    topology
        The gossip's name.
    nodes, edges
        How many nodes there are, and how many pairs of them ever talk.
    max_degree
        The most messages that a node sends, or receives, in one gossip step.
    connected
        Whether every node hears from every other, sooner or later.
    period
        1 if static, None if random.
    spectral_gap
        ``p = 1 - max_{i>=2} lambda_i^2``: the least share of disagreement that a round removes. For
        periodic gossip it is the rate per round over a period, and for random gossip the mean.
    spectral_gap_error
        0 if the gap is exact. Otherwise the true gap is lower, by about this much at most.
    gap_bound
        ``(1 - p) / p``, which older analyses put in place of the noise gain.
    noise_gain
        ``Q = (1/n) sum_{i>=2} lambda_i^2 / (1 - lambda_i^2)``: the steady consensus error under
        unit noise, which defines it for any other gossip too.
    noise_gain_error
        Its standard error, 0 if it is exact.
    method
        ``closed-form``, ``dense``, ``factorisation`` or ``stochastic``; ``connectivity`` if the
        graph alone decides, and ``none`` if the numbers are not defined.
    messages_per_round
        The mean number of messages that a node sends in a round.
    violations
        The parts of the paper's Assumption 1 that fail, each with what was found: ``static``,
        ``symmetric``, ``doubly-stochastic``, ``non-negative``, ``connected``, ``aperiodic``.
    algorithm, outer
        The algorithm that the rest is about, and its outer rule if it has one, never ``auto``.
    algorithm_noise_gain, algorithm_noise_gain_error
        Its steady consensus error under unit noise at a step size of 1, averaged over steps. It is
        Q for ``dsgd``, and infinite if the algorithm is unstable. Adam counts as SGD.
    max_outer_lr
        It is stable for outer rates below this. None for random gossip and for coarse codecs.
    """

    topology: str
    nodes: int
    edges: int
    max_degree: int
    connected: bool
    period: int | None
    spectral_gap: float | None
    spectral_gap_error: float | None
    gap_bound: float | None
    noise_gain: float | None
    noise_gain_error: float | None
    method: str
    messages_per_round: float
    violations: dict[str, str]
    algorithm: str = "dsgd"
    outer: str | None = None
    algorithm_noise_gain: float | None = None
    algorithm_noise_gain_error: float | None = None
    max_outer_lr: float | None = None

    def _repr_html_(self) -> str:
        numbers = "spectral_gap spectral_gap_error gap_bound noise_gain noise_gain_error"
        if self.algorithm != "dsgd":
            numbers += " algorithm algorithm_noise_gain algorithm_noise_gain_error"
            numbers += " outer max_outer_lr" if self.outer else ""
        row = picked(self, f"topology nodes edges max_degree {numbers} method")
        return html_table([row], *self.violations.values())

    def bytes_per_round(self, parameters: int, bytes_each: int = 4) -> float:
        """Return the mean number of bytes that a node sends in a round of D-SGD."""
        return self.messages_per_round * parameters * bytes_each


def analyze(
    gossip: Topology,
    *,
    algorithm: Algorithm | str | None = None,
    method: str = "auto",
    seed: int = 0,
) -> Analysis:
    """Compute the noise gain and the spectral gap, and check the paper's Assumption 1.

    Parameters
    ----------
    gossip
        A `Gossip`, or anything that `topology` accepts.
    algorithm
        A name with any options, or an `Algorithm`, whose own noise gain is wanted too.
    method
        ``auto`` picks an exact method if one is affordable. Or name one; see `Analysis`.
    seed
        For the probes of a stochastic estimate.

    Examples
    --------
    >>> ring = analyze("ring:64")
    >>> round(ring.noise_gain, 3), round(ring.gap_bound, 3), ring.method
    (7.443, 155.005, 'closed-form')
    >>> round(analyze("ring:16", algorithm="diloco,every=1").algorithm_noise_gain, 3)
    7.438
    >>> analyze("isolated:2").violations
    {'connected': 'the network is disconnected, in 2 components: (0); (1)'}
    """
    gossip = topology(gossip)
    choice("method", method, gain.METHODS)
    whole("seed", seed, 0, MAX_SEED)
    own = {} if algorithm is None else _of_algorithm(algorithm, gossip, method, seed)
    n, k = gossip.n, gossip.local_steps
    gap = gap_error = noise = noise_error = bound = None
    if not gossip.doubly_stochastic:
        method = "none"
    elif not gossip.connected:
        method, gap, gap_error, noise, noise_error = "connectivity", 0.0, 0.0, math.inf, 0.0
    else:
        method = gain.choose_method(gossip, method)
        step_gap, total = gain.gap_and_gain(gossip, method, seed)
        gap = per_step(step_gap.value, k)
        gap_error = gap - per_step(step_gap.value - step_gap.error, k)
        noise, noise_error = gains.with_local_steps(total.value, n - 1, k) / n, k * total.error / n
    if gap is not None and not is_periodic(gossip):
        bound = (1 - gap) / gap if gap else math.inf
    traffic = gossip.schedule.degrees()
    return Analysis(
        topology=gossip.name,
        nodes=n,
        edges=gossip.network.link_count,
        max_degree=traffic.max_degree,
        connected=gossip.connected,
        period=gossip.period,
        spectral_gap=gap,
        spectral_gap_error=gap_error,
        gap_bound=bound,
        noise_gain=noise,
        noise_gain_error=noise_error,
        method=method,
        messages_per_round=traffic.messages * gossip.steps.count / k,
        violations=violations(gossip, gap),
        **own or {"algorithm_noise_gain": noise, "algorithm_noise_gain_error": noise_error},
    )


def _of_algorithm(given: Algorithm | str, gossip: Gossip, method: str, seed: int) -> dict[str, Any]:
    algorithm = one_algorithm(given)
    own = algorithm.gossip(gossip)
    parts = Composed.of(resolved(algorithm, own))
    value, error = algorithm_gain(parts, own, method if own is gossip else "auto", seed)
    return {
        "algorithm": algorithm.name,
        "outer": parts.outer and parts.outer.rule,
        "algorithm_noise_gain": value,
        "algorithm_noise_gain_error": error,
        "max_outer_lr": max_outer_lr(parts, own),
    }


def eigenvalues(gossip: Topology) -> Array:
    """Return all eigenvalues of static symmetric gossip, largest first.

    They are exact. Without a closed form they take ``O(n^3)`` time, up to 20,000 nodes.

    Examples
    --------
    >>> eigenvalues("hypercube:8").round(2)
    array([ 1. ,  0.5,  0.5,  0.5,  0. ,  0. ,  0. , -0.5])
    """
    exact.require_spectrum(gossip := topology(gossip))
    pieces = [np.repeat(it.rates, it.counts.astype(int)) for it in exact.round_spectrum(gossip)]
    return 1 - np.sort(np.concatenate([[0.0], *pieces]))
