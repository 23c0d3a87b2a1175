"""Slow twins of the analysis, written from the definitions.

A law lists, for each round of a period, every matrix that can occur with its probability.
"""

from itertools import permutations, product

import networkx as nx
import numpy as np
from scipy.linalg import null_space

import eigengossip as eg
from eigengossip.gossip.schedules.random import RandomLinks


def dense(gossip, t=0):
    return eg.topology(gossip).matrix(t).toarray()


def gain_and_gap(matrix):
    squares = np.linalg.eigvalsh(matrix - 1 / len(matrix)) ** 2
    return np.mean(squares / (1 - squares)), 1 - squares.max()


def weighted(n, links):
    matrix = np.eye(n)
    for i, j, weight in links:
        matrix[[i, j], [j, i]] += weight
        matrix[[i, j], [i, j]] -= weight
    return matrix


def metropolis(graph):
    graph = nx.convert_node_labels_to_integers(graph, ordering="sorted")
    degree = graph.degree
    links = [(i, j, 1 / (1 + max(degree[i], degree[j]))) for i, j in graph.edges if i != j]
    return weighted(len(graph), links)


def shift(n, offset):
    return np.roll(np.eye(n), offset, axis=1)


def walk(n, offset, start=0):
    free, pairs = set(range(n)), []
    for step in range(n):
        i, j = (start + step) % n, (start + step + offset) % n
        if {i, j} <= free:
            free -= {i, j}
            pairs.append((i, j))
    return pairs


def fixed_law(gossip):
    gossip = eg.topology(gossip)
    return [[(1, dense(gossip, t))] for t in range(gossip.period)]


def groups_law(n, groups, chances):
    outcomes = []
    for on in product((False, True), repeat=len(groups)):
        links = [link for group, used in zip(groups, on, strict=True) if used for link in group]
        outcomes.append((np.where(on, chances, 1 - np.array(chances)).prod(), weighted(n, links)))
    return [outcomes]


def drops_law(spec, chance):
    matrix = dense(spec)
    links = [[(i, j, matrix[i, j])] for i, j in np.argwhere(np.triu(matrix, 1))]
    return groups_law(len(matrix), links, [1 - chance] * len(links))


def uniform_law(matrices):
    return [[(1 / len(matrices), matrix) for matrix in matrices]]


def matching_law(n):
    orders = permutations(range(n))
    return uniform_law(
        [weighted(n, [(o[i], o[i + 1], 0.5) for i in range(0, n - 1, 2)]) for o in orders]
    )


def equidyn_law(n, theta=0.5, directed=False):
    weight = theta * (1 - 1 / n)
    if directed:
        return uniform_law([(1 - weight) * np.eye(n) + weight * shift(n, u) for u in range(1, n)])
    walks = [walk(n, offset, start) for offset in range(1, n) for start in range(n)]
    return uniform_law([weighted(n, [(i, j, weight) for i, j in pairs]) for pairs in walks])


def with_local_steps(law, count):
    alone = [[(1, np.eye(len(law[0][0][1])))]] * (count - 1)
    return [phase for outcomes in law for phase in [*alone, outcomes]]


def switched(n, groups, chances):
    """Gossip whose groups of ``(i, j, weight)`` links are on with these chances."""
    rows = np.array([(*link, m) for m, group in enumerate(groups) for link in group])
    links = rows[:, :2].astype(int)
    network = eg.topology(nx.Graph(links.tolist())).network
    assert network.n == n
    schedule = RandomLinks(network, links, rows[:, 2], rows[:, 3].astype(int), np.array(chances))
    return eg.Gossip("switched", schedule)


def centred(law):
    basis = null_space(np.ones((1, len(law[0][0][1]))))
    return [[(chance, basis.T @ w @ basis) for chance, w in outcomes] for outcomes in law]


def steady_energy(law, system):
    """Mean ``E||x||^2`` of ``state <- A state + B noise``, where x leads the state."""
    size, rounds = len(law[0][0][1]), []
    for outcomes in law:
        parts = [(chance, *system(w)) for chance, w in outcomes]
        carried = sum(chance * np.kron(a, a) for chance, a, _ in parts)
        rounds.append((carried, sum(chance * (b @ b.T).ravel() for chance, _, b in parts)))
    identity = np.eye(len(rounds[0][1]))
    whole, source = identity, 0 * rounds[0][1]
    for carried, added in rounds:
        whole, source = carried @ whole, carried @ source + added
    covariance, total = np.linalg.solve(identity - whole, source), 0
    for carried, added in rounds:
        covariance = carried @ covariance + added
        total += covariance[:: round(len(covariance) ** 0.5) + 1][:size].sum()
    return total / len(rounds)


def noise_gain(law):
    return steady_energy(centred(law), lambda w: (w, w)) / len(law[0][0][1])


def tracking_gain(law):
    def system(w):  # y = c + noise;  x <- W (x - y);  c <- W y - noise
        return np.block([[w, -w], [0 * w, w]]), np.vstack([-w, w - np.eye(len(w))])

    return steady_energy(centred(law), system) / len(law[0][0][1])


def neighbours(law, decay):
    variance = steady_energy(law, lambda w: (decay**0.5 * w, w)) / len(law[0][0][1])
    return 1 / ((1 - decay) * variance)


def gap(law):
    law = centred(law)
    kept = np.eye(len(law[0][0][1]))
    for outcomes in reversed(law):
        kept = sum(chance * w.T @ kept @ w for chance, w in outcomes)
    worst = np.linalg.eigvalsh(kept)[-1]
    return 1.0 if worst < 1e-14 else 1 - worst ** (1 / len(law))


def _lopsided(seed):
    rng = np.random.default_rng(seed)
    return 0.3 * shift(5, 1) + sum(w * rng.permutation(np.eye(5)) for w in (0.4, 0.2, 0.1))


_GROUPS = [[(0, 1, 0.5), (2, 3, 0.4)], [(1, 2, 0.3), (3, 4, 0.5)], [(0, 4, 0.2), (0, 2, 0.25)]]
_FIXED = [
    "ring:7",
    "star:5",
    "tree:6",
    "complete:5,weights=lazy",
    "grid:2x3,steps=3",
    "line:6,steps=3,chebyshev",
    "ring:6,directed",
    "exponential:7",
    "equistatic:7,degree=2,directed",
    "one-peer-exp:6",
    "one-peer-exp:8,directed=false",
    "base:5",
    "base:7,degree=2",
]

#: One small example of every kind of gossip: how to build it, and its law.
KINDS = {spec: (lambda s=spec: eg.topology(s), lambda s=spec: fixed_law(s)) for spec in _FIXED} | {
    "not normal": (lambda: eg.topology(_lopsided(0)), lambda: fixed_law(_lopsided(0))),
    "not normal, in turn": (
        lambda: eg.topology([_lopsided(seed) for seed in range(3)]),
        lambda: [[(1, _lopsided(seed))] for seed in range(3)],
    ),
    "drops": (lambda: eg.topology("grid:2x3,drop=0.3"), lambda: drops_law("grid:2x3", 0.3)),
    "drops, complete": (
        lambda: eg.topology("complete:4,drop=0.5"),
        lambda: drops_law("complete:4", 0.5),
    ),
    "groups": (
        lambda: switched(5, _GROUPS, [0.6, 0.9, 0.4]),
        lambda: groups_law(5, _GROUPS, [0.6, 0.9, 0.4]),
    ),
    "matching, even": (lambda: eg.topology("random-matching:4"), lambda: matching_law(4)),
    "matching, odd": (lambda: eg.topology("random-matching:5"), lambda: matching_law(5)),
    "equidyn, even": (lambda: eg.topology("equidyn:6"), lambda: equidyn_law(6)),
    "equidyn, odd": (lambda: eg.topology("equidyn:7,theta=0.8"), lambda: equidyn_law(7, 0.8)),
    "equidyn, directed": (
        lambda: eg.topology("equidyn:6,directed"),
        lambda: equidyn_law(6, directed=True),
    ),
}


def example(kind, local_steps=1):
    build, law = KINDS[kind]
    return eg.topology(build(), local_steps=local_steps), with_local_steps(law(), local_steps)
