"""The best weights on a given network."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from eigengossip.algorithms.base import Algorithm
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import MAX_SEED, choice, number, whole
from eigengossip.design.networks import (
    metropolis_weights,
    network_of,
    numbers_of,
    plain,
    positions,
    weighted,
)
from eigengossip.design.result import Design
from eigengossip.design.time_limit import Iterate, Progress, TimeLimit
from eigengossip.design.weighting import interior
from eigengossip.design.weighting.for_algorithm import AlgorithmGoal
from eigengossip.design.weighting.goals import DENSE_NODES, NAMES, Goal
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.gossip.topologies.weights import best_constant, max_degree
from eigengossip.problems.constants import Constants
from eigengossip.problems.task import Problem
from eigengossip.theory.analysis import eigenvalues
from eigengossip.theory.loss.formula import PARAMETERS, ROUNDS

MAX_NODES = 200_000
MAX_LINKS = 3_000_000
_SMALL = 500  # nodes, up to which the default proof is tight and other optima are baselines
_BASELINE_LINKS = 2000
_USUAL_SHARE = 0.02  # the share of Metropolis weights in a start, which keeps every link in use


def weights(
    network: Topology,
    *,
    objective: str | None = None,
    algorithm: Algorithm | str | None = None,
    rounds: int = ROUNDS,
    parameters: int = PARAMETERS,
    problem: Problem | Constants | None = None,
    batch_size: int = 1,
    damping: float = 1.0,
    signed: bool = False,
    start: Topology | None = None,
    tolerance: float | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    progress: Progress = None,
) -> Design:
    """Find the best symmetric weights on a network's links, with a proof of how close they are.

    The problem is convex (Xiao, Boyd and Kim, 2007). Above 4,000 nodes there is no proof.

    Parameters
    ----------
    network
        Anything that `topology` accepts. Only its links count.
    objective
        ``noise`` is Q, and ``gap`` is ``(1 - p) / p``, which gives the fastest mixing. ``blend`` is
        the paper's ``sigma^2 Q + zeta^2 (1 - p) / p^2``. The default is ``noise``, or ``blend`` if
        there is a problem. ``loss`` is `loss_gap`, on up to 1,000 nodes and without a proof.
    algorithm
        Minimise this algorithm's noise gain in place of Q, on up to 2,000 nodes. For ``loss``, it
        is the one that trains, by default ``muloco``.
    rounds, parameters
        For ``loss``, as for `loss_gap`.
    problem, batch_size
        The source of sigma and zeta: `Constants`, or a problem to measure them on.
    damping
        A gamma below 1 puts ``(1/n) sum lambda^2 / (1 - gamma lambda^2)`` for Q. At a step size eta
        and a curvature h, training itself damps disagreement by ``gamma = (1 - eta h)^2``.
    signed
        Allow negative weights, on links and on the nodes themselves.
    start
        Weights to start from, such as a design for an earlier state of the network. Nodes are
        matched by name.
    tolerance
        The `Design.optimality_gap` to stop at. The default is 1e-4 up to 500 nodes, and then 0.01.
    time_limit
        Seconds after which the search ends with its best result, as it does on Ctrl-C.
    seed
        For the partition of a problem, and for the probes above 4,000 nodes.
    progress
        Called now and then with the objective's lowest value so far.

    Examples
    --------
    >>> star = weights("star:8")
    >>> round(star.noise_gain, 3), star.optimality_gap < 1e-4
    (2.08, True)
    >>> round(weights("star:8", signed=True).noise_gain, 3)
    1.336
    """
    kind = choice(
        "objective", objective or ("noise" if problem is None else "blend"), [*NAMES, "loss"]
    )
    given = network_of(network, "A design of weights", MAX_NODES)
    n, links, seed = given.n, given.links, whole("seed", seed, 0, MAX_SEED)
    tolerance = (1e-4 if n <= _SMALL else 1e-2) if tolerance is None else tolerance
    number("tolerance", tolerance, positive=True)
    timer = TimeLimit(time_limit, progress)
    if algorithm is not None or kind == "loss":
        if kind not in ("noise", "loss") or problem is not None or damping != 1:
            raise ValueError(
                "An algorithm's gain or loss is the whole objective; leave the others out."
            )
        _require_size(given, "noise", signed)
        own = AlgorithmGoal.of(kind, algorithm, given, rounds, parameters)
        first = _first_weights(given, start, signed)
        best = timer.best(own.search(n, links, signed, first, tolerance), first, n)
        gossip = weighted(f"optimal for {own.name}", given, links, best.solution)
        baselines = partial(_baselines, given, "algorithm", signed)
        design = Design.of(gossip, timer, baselines, notes=own.notes, measures=own.measures)
        return _proved(design, best.gap, tolerance) if best.gap < math.inf else design

    if not given.complete:
        _require_size(given, kind, signed)
    goal, notes = Goal.of(kind, damping, problem, n, batch_size, seed)
    measures = {"objective": goal.value} if kind == "blend" or damping < 1 else {}
    baselines = partial(_baselines, given, kind, signed)
    if given.complete:
        notes.append("All pairs are linked, so equal weights average exactly; try design graph.")
        gossip = plain(NAMES[kind], given)
        return Design.of(gossip, timer, baselines, optimality_gap=0, notes=notes, measures=measures)

    first = _first_weights(given, start, signed)
    best = timer.best(goal.search(n, links, signed, first, tolerance, seed), first, n)
    gossip = weighted(NAMES[kind], given, links, best.solution)
    if damping < 1 and n <= DENSE_NODES and not _mixes(gossip):
        gossip, share = _with_metropolis(gossip.name, given, best.solution)
        notes.append(
            f"The damped optimum would never reach consensus, so {share:.0%} of the Metropolis "
            "weights were mixed in; a damping nearer to 1 avoids this."
        )
    design = Design.of(gossip, timer, baselines, notes=notes, measures=measures)
    if n > DENSE_NODES:
        remark = f"Above {DENSE_NODES:,} nodes there is no certificate of how good the weights are."
        return replace(design, notes=(*design.notes, remark))
    value, bound = goal.value(gossip, design.analysis), max(best.bound, goal.lower_bound(given))
    return _proved(design, Iterate(value, None, bound).gap, tolerance)


def _proved(design: Design, gap: float, tolerance: float) -> Design:
    short = gap > 1.01 * tolerance and design.status == "finished"
    remark = [f"The proof reached {gap:.1e}, and not {tolerance:g}."] if short else []
    return replace(design, optimality_gap=gap, notes=(*design.notes, *remark))


def optimum(gossip: Gossip, objective: str = "noise", signed: bool = False) -> Design:
    """Find optimal weights as a part of another job, to which Ctrl-C is passed on."""
    design = weights(gossip, objective=objective, signed=signed)
    if design.status == "interrupted":
        raise KeyboardInterrupt
    return design


def _require_size(network: Network, kind: str, signed: bool) -> None:
    if kind != "noise":
        interior.require_size(network.link_count, f"The {kind} objective", "use noise")
    if network.n > DENSE_NODES and (signed or kind != "noise"):
        raise ValueError(
            f"Above {DENSE_NODES:,} nodes, only non-negative weights for the noise objective can "
            "be designed; use those, or a smaller network."
        )
    if network.link_count > MAX_LINKS:
        raise ValueError(
            f"A design of weights takes up to {MAX_LINKS:,} links, not {network.link_count:,}; "
            "use a sparser network."
        )


def _first_weights(network: Network, start: Topology | None, signed: bool) -> Array:
    """Return Metropolis weights, or mostly those of a start on the links that it still has."""
    usual = metropolis_weights(network.n, network.links)
    if start is None:
        return usual
    old = topology(start)
    if old.period != 1 or not old.symmetric:
        raise ValueError(f"A start must be static and symmetric, and {old.name} is not.")
    nodes: Indices = np.arange(old.n)
    if (old.n, old.network.names) != (network.n, network.names):
        nodes = numbers_of(network, map(old.network.name_of, range(old.n)), strict=False)
    entries = sparse.triu(old.matrix(), 1, format="coo")
    pairs = nodes[np.column_stack(entries.coords)]
    at = np.where(pairs.min(axis=1) < 0, -1, positions(network, pairs))
    if not (at >= 0).any():
        raise ValueError(f"{old.name} shares no link with the network; check the nodes' names.")
    carried = usual.copy()
    carried[at[at >= 0]] = entries.data[at >= 0]
    for loose in (signed, False):
        allowed = Polytope(network.n, network.links, loose).repaired(carried)
        first = (1 - _USUAL_SHARE) * allowed + _USUAL_SHARE * usual
        if not loose or _mixes(weighted("", network, network.links, first)):
            break
    return first


def _mixes(gossip: Gossip) -> bool:
    return bool(np.abs(eigenvalues(gossip)[1:]).max() < 1 - 1e-9)


def _with_metropolis(name: str, network: Network, found: Array) -> tuple[Gossip, float]:
    usual = metropolis_weights(network.n, network.links)
    for share in (0.01, 0.1, 0.3, 1):
        gossip = weighted(name, network, network.links, found + share * (usual - found))
        if _mixes(gossip):
            break
    return gossip, share


def _baselines(network: Network, kind: str, signed: bool) -> Iterator[Gossip]:
    yield plain("Metropolis", network)
    if network.n > DENSE_NODES or network.complete:
        return
    yield Gossip("max-degree", max_degree(network))
    if signed:
        yield Gossip("best-constant", best_constant(network))
    if network.n <= _SMALL and network.link_count <= _BASELINE_LINKS:
        for other in ("noise", "gap"):
            if other != kind:
                yield optimum(plain("", network), other, signed).gossip
