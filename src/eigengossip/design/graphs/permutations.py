"""One-way graphs, as weighted means of permutations.

Each permutation has every node send one message and receive one, and any such mean is doubly
stochastic. So a better permutation can be sought by solving an assignment problem.
"""

import math
from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.time_limit import Iterate
from eigengossip.gossip.building import matrices
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network

MAX_NODES = 1000
_WORK = 5e9  # moves, times the cube of the number of nodes
_MOVES_PER_NODE = 50
_STAGES = 4
_DOUBLINGS = 30
_UNUSED = 1e-9


class Mixture(NamedTuple):
    """Node i gives the weight ``weights[k]`` to ``senders[k, i]``. Row 0 is the node itself."""

    senders: Indices
    weights: Array

    @classmethod
    def random(cls, n: int, degree: int, generator: Generator) -> "Mixture":
        """Return a ring, which connects the nodes, and random permutations, weighted equally."""
        nodes, others = np.arange(n), [generator.permutation(n) for _ in range(degree - 1)]
        senders = np.array([nodes, np.roll(nodes, 1), *others])
        return cls(senders, np.full(degree + 1, 1 / (degree + 1)))

    def matrix(self) -> Array:
        """Return W."""
        n = self.senders.shape[1]
        mixing = np.zeros((n, n))
        np.add.at(mixing, (np.arange(n), self.senders), self.weights[:, None])
        return mixing

    def gossip(self, name: str, network: Network) -> Gossip:
        """Return the gossip, with the network's names."""
        mixing = matrices.square(self.matrix())
        return Gossip(
            name, matrices.from_weights([mixing], network.names, signed=False, repair=False)
        )


def stl_fw(shares: Array, degree: int, spread: float = 0.1) -> Mixture:
    """Return the topology of Le Bars et al. (2023).

    Frank-Wolfe steps from the identity lower ``|(W - J) shares|^2 + spread |W - J|^2``, and each
    mixes in one permutation.
    """
    from scipy.optimize import linear_sum_assignment

    n = len(shares)
    found, gram = Mixture(np.arange(n)[None], np.ones(1)), shares @ shares.T + spread * np.eye(n)
    for _ in range(degree):
        slope = ((mixing := found.matrix()) - 1 / n) @ gram
        senders = linear_sum_assignment(slope)[1]
        move = np.eye(n)[senders] - mixing
        curvature = np.vdot(move @ gram, move)
        share = np.clip(-np.vdot(slope, move) / curvature, 0, 1) if curvature > 0 else 0.0
        weights = np.append((1 - share) * found.weights, share)
        found = Mixture(np.vstack([found.senders, senders]), weights)
    return found


def evaluate(mixing: Array, drift: Array | None) -> tuple[float, Array]:
    """Return what `Noise` does, for any doubly stochastic W, and its derivative by each entry.

    With S and T the sums over t of ``A^t A^t'`` and ``A^t' A^t``, Q is ``tr(S) / n - 1`` and its
    derivative is ``2 T A S / n``. Squaring A doubles the number of terms that are summed.
    """
    n = len(mixing)
    spread = power = mixing - 1 / n
    right, left = np.eye(n) + power @ power.T, np.eye(n) + power.T @ power
    for _ in range(_DOUBLINGS):
        power = power @ power
        if np.vdot(power, power) < 1e-12:
            break
        right += power @ right @ power.T
        left += power.T @ left @ power
    else:
        return math.inf, np.zeros((n, n))
    value, gradient = np.trace(right) - n, 2 * left @ spread @ right
    if drift is not None:
        bias = np.linalg.solve(np.eye(n) - spread, drift) - drift
        value += np.vdot(bias, bias)
        gradient += 2 * np.linalg.solve(np.eye(n) - spread.T, bias) @ (bias + drift).T
    return float(value) / n, gradient / n


def improve(
    starts: list[Mixture], drift: Array | None, effort: float, generator: Generator
) -> Iterator[Iterate]:
    """From the best start, reassign senders and reweigh in turns, keeping whatever helps."""

    def evaluated(mixture: Mixture) -> Iterate:
        return Iterate(evaluate(mixture.matrix(), drift)[0], mixture)

    best = min(map(evaluated, starts), key=lambda step: step.value)
    count, n = best.solution.senders.shape
    yield best
    yield (
        best := best.merged(evaluated(best.solution._replace(weights=np.full(count, 1 / count))))
    )
    moves, turns = effort * min(_WORK / n**3, _MOVES_PER_NODE * n), cycle(range(1, count))
    for stage in range(_STAGES):
        for k in islice(turns, math.ceil(moves / _STAGES)):
            # Large groups gain the most at first, and small ones are evaluated more exactly.
            size = max(2, round(n ** (1 - generator.random() * stage / (_STAGES - 1))))
            group = generator.choice(n, size, replace=False)
            yield (best := best.merged(evaluated(_reassigned(best.solution, k, group, drift))))
        yield (best := best.merged(evaluated(_reweighed(best.solution, drift))))


def _reassigned(mixture: Mixture, k: int, group: Indices, drift: Array | None) -> Mixture:
    """Assign the group's k-th senders anew, by the slope at the mean of all assignments."""
    from scipy.optimize import linear_sum_assignment

    mixing, senders, weight = mixture.matrix(), mixture.senders.copy(), mixture.weights[k]
    block = np.ix_(group, offered := senders[k, group])
    mixing[block] += weight * (1 / len(group) - np.eye(len(group)))
    senders[k, group] = offered[linear_sum_assignment(evaluate(mixing, drift)[1][block])[1]]
    return Mixture(senders, mixture.weights)


def _reweighed(mixture: Mixture, drift: Array | None) -> Mixture:
    from scipy.optimize import LinearConstraint, minimize

    senders, (count, n) = mixture.senders, mixture.senders.shape

    def objective(weights: Array) -> tuple[float, Array]:
        value, gradient = evaluate(Mixture(senders, weights).matrix(), drift)
        return min(value, 1e12), gradient[np.arange(n), senders].sum(axis=1)

    weights = minimize(
        objective,
        mixture.weights,
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * count,
        constraints=LinearConstraint(np.ones(count), 1, 1),
        options={"maxiter": 10},
    ).x
    weights[weights < _UNUSED] = 0
    return Mixture(senders, weights / weights.sum())
