"""MATCHA (Wang et al., 2019): how often each matching is on, and one weight for all links."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.design.time_limit import Step
from eigengossip.design.weighting.interior import Programme
from eigengossip.gossip.network import laplacian
from eigengossip.spectral.link_groups import LinkGroups

_PRECISION = 1e-8
_UNUSED = 1e-6  # An interior method leaves a chance of 0 at about this.


def probabilities(n: int, links: Indices, groups: Indices, budget: float) -> Iterator[Step]:
    """Maximise the second eigenvalue of the expected Laplacian. A step's value is its inverse."""
    count, scale = groups.max() + 1, 1 / (4 * np.bincount(links.ravel()).max())
    each, total = sparse.eye_array(count, count + 1), np.append(np.ones(count), 0)[None]
    programme = Programme(
        n,
        links,
        signs=(-1,),
        rows=sparse.vstack([-each, each, sparse.csr_array(total)], "csr"),
        limits=np.concatenate([np.zeros(count), np.ones(count), [budget * count]]),
        shares=scale * sparse.eye_array(count, format="csr")[groups],
    )
    for x, (dual,), prices in programme.iterates(np.full(count, budget / 2)):
        found = np.where(x[:-1] < _UNUSED * budget, 0, x[:-1])
        second = np.linalg.eigvalsh(laplacian(n, links, found[groups]).toarray())[1]
        yield Step(1 / max(second, 1e-300), found)
        slack = x[-1] * np.eye(n) - programme.disagreement(x[:-1])
        left = np.vdot(dual, slack) + prices @ (programme.limits - programme.rows @ x)
        if left < _PRECISION * (1 - x[-1]):
            return


def weight(n: int, links: Indices, groups: Indices, on: Array, signed: bool) -> float:
    """Return the weight that minimises the largest eigenvalue of ``E[W^2]``, a convex function."""
    from scipy.optimize import minimize_scalar

    unit = LinkGroups(n, links, np.ones(len(links)), groups, on)
    mean = unit.mean.toarray()
    square, centring = 2 * mean - unit.square().toarray(), np.eye(n) - 1 / n

    def kept(weight: float) -> float:
        return np.linalg.eigvalsh(centring - 2 * weight * mean + weight**2 * square)[-1]

    most = 1.0 if signed else 1 / np.bincount(links[on[groups] > 0].ravel()).max()
    return float(minimize_scalar(kept, bounds=(0, most), options={"xatol": 1e-9}).x)
