"""Random schedules: matchings that switch on independently, within a budget.

The search starts from MATCHA (Wang et al., 2019), which gives all links one weight.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import choice, number
from eigengossip.design.descent import Point, descend
from eigengossip.design.link_algebra import across, dense_laplacian, forms
from eigengossip.design.networks import (
    link_name,
    metropolis_weights,
    network_of,
    numbers_of,
    part_of,
    positions,
)
from eigengossip.design.result import Design
from eigengossip.design.schedules.colouring import matchings_of
from eigengossip.design.time_limit import Iterate, Progress, TimeLimit
from eigengossip.design.weighting import interior
from eigengossip.design.weighting.polytope import Polytope
from eigengossip.gossip.building.build import Topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network, components
from eigengossip.gossip.schedules.random import RandomLinks
from eigengossip.spectral.link_groups import DenseLinkGroups, LinkGroups
from eigengossip.spectral.moments import UnstableError

MAX_NODES = 1000
_TOLERANCE = 1e-6
_MOST_STEPS = 300
_MATCHA_PRECISION = 1e-8
_UNUSED = 1e-6  # An interior-point method leaves a probability of 0 at about this.


@dataclass(frozen=True, eq=False)
class Matchings:
    """The schedules on given matchings, each as a vector x of weights and then probabilities."""

    network: Network
    groups: Indices
    budget: float

    def gossip(self, name: str, x: Array) -> Gossip:
        """Return the schedule, on the links that it can use."""
        (weights, probabilities), links = self._split(x), self.network.links
        used = weights * probabilities[self.groups] != 0
        network = part_of(self.network, links[used])
        kept = links[used], weights[used], self.groups[used], probabilities
        return Gossip(name, RandomLinks(network, *kept))

    def even(self) -> Array:
        """Give every matching the same chance, and every link its Metropolis weight."""
        probabilities = np.full(self.groups.max() + 1, self.budget)
        return np.append(metropolis_weights(self.network.n, self.network.links), probabilities)

    def focused(self) -> Array:
        """Spend the budget on as few matchings as connect the nodes, the largest first.

        On a symmetric network equal probabilities are a stationary point, where descent stalls.
        """
        n, links, sizes = self.network.n, self.network.links, np.bincount(self.groups)
        places = np.argsort(np.argsort(-sizes, kind="stable"))
        count = math.ceil(self.budget * len(sizes))
        while components(n, links[kept := places[self.groups] < count]).any():
            count += 1
        weights = np.zeros(len(links))
        weights[kept] = metropolis_weights(n, links[kept])
        return np.append(weights, (places < count) * self.budget * len(sizes) / count)

    def matcha_probabilities(self) -> Iterator[Iterate]:
        """Maximise the second eigenvalue of the mean Laplacian, by minimising its inverse."""
        n, links, count = self.network.n, self.network.links, self.groups.max() + 1
        each, total = sparse.eye_array(count, count + 1), np.append(np.ones(count), 0)[None]
        scale = 1 / (4 * self.network.max_degree)
        program = interior.SemidefiniteProgram(
            n,
            links,
            signs=(-1,),
            rows=sparse.vstack([-each, each, sparse.csr_array(total)], "csr"),
            limits=np.concatenate([np.zeros(count), np.ones(count), [self.budget * count]]),
            shares=scale * sparse.eye_array(count, format="csr")[self.groups],
        )
        for state in program.iterates(np.full(count, self.budget / 2)):
            found = np.where(state.x < _UNUSED * self.budget, 0, state.x)[:-1]
            second = np.linalg.eigvalsh(dense_laplacian(n, links, found[self.groups]))[1]
            yield Iterate(1 / max(second, 1e-300), found)
            if state.duality_gap < _MATCHA_PRECISION * (1 - state.x[-1]):
                return

    def matcha(self, probabilities: Array, signed: bool) -> Array:
        """Give all links the one weight that minimises the largest eigenvalue of ``E[W^2]``."""
        from scipy.optimize import minimize_scalar

        n, links, used = self.network.n, self.network.links, probabilities[self.groups] > 0
        unit = LinkGroups(n, links, np.ones(len(links)), self.groups, probabilities)
        mean = unit.mean.toarray()
        square, centring = 2 * mean - unit.square().toarray(), np.eye(n) - 1 / n

        def kept(weight: float) -> float:
            return np.linalg.eigvalsh(centring - 2 * weight * mean + weight**2 * square)[-1]

        most = 1.0 if signed else 1 / np.bincount(links[used].ravel()).max()
        weight = minimize_scalar(kept, bounds=(0, most), options={"xatol": 1e-9}).x
        return np.append(weight * used, probabilities)

    def noise_gain(self, x: Array) -> Point | None:
        """Return the true Q. With ``M = I + E[A M A]``, it changes by ``<M, dE[A M A]> / n``."""
        (weights, probabilities), n, links = self._split(x), self.network.n, self.network.links
        random = LinkGroups(n, links, weights, self.groups, probabilities)
        moments = DenseLinkGroups(random)
        try:
            (steady,) = moments.steady(moments.unit)
        except UnstableError:
            return None
        if moments.gap() == 0:
            return None
        m, on = steady + moments.unit[0], probabilities[self.groups]
        rows = across(m, links)
        through_mean = np.vecdot(rows, rows - rows @ random.mean)
        through_group = np.empty(len(links))
        for group in range(len(probabilities)):
            own = self.groups == group
            through_group[own] = across(rows[own].T, links[own]) ** 2 @ weights[own]
        on_weights = 2 * on * ((1 - on) * through_group - through_mean)
        on_probabilities = weights * ((1 - 2 * on) * through_group - 2 * through_mean)

        first = forms(m, links)
        slow = 4 * first * np.vecdot(rows, rows)
        curvatures = on**2 * slow + 2 * on * (1 - on) * first**2, self._by_group(weights**2 * slow)
        gradient = np.append(on_weights, self._by_group(on_probabilities)) / n
        return Point(float(np.trace(steady)) / n, gradient, (np.concatenate(curvatures) + 1e-2) / n)

    def value(self, x: Array) -> float:
        """Return the true Q alone."""
        return point.value if (point := self.noise_gain(x)) else math.inf

    def minimise(self, starts: Iterable[Array], signed: bool) -> Iterator[Iterate]:
        """Descend from each start."""
        for start in starts:
            step = partial(self._step, Polytope(self.network.n, self.network.links, signed))
            for x, point in descend(self.noise_gain, step, start, _TOLERANCE, _MOST_STEPS):
                yield Iterate(point.value, x)

    def _step(self, allowed: Polytope, x: Array, gradient: Array, curvature: Array) -> Array:
        on_links, (probabilities, slopes, curvatures) = zip(
            *map(self._split, (x, gradient, curvature)), strict=True
        )

        def at(multiplier: float) -> Array:
            return np.clip(probabilities - (slopes + multiplier) / curvatures, 0, 1)

        low, high = 0.0, max(0.0, (probabilities * curvatures - slopes).max())
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if at(middle).mean() > self.budget else (low, middle)
        return np.append(allowed.step(*on_links), at(high))

    def _split(self, x: Array) -> tuple[Array, Array]:
        return x[: len(self.groups)], x[len(self.groups) :]

    def _by_group(self, values: Array) -> Array:
        return np.bincount(self.groups, values)


def schedule(
    network: Topology,
    *,
    budget: float = 0.5,
    objective: str = "noise",
    signed: bool | None = None,
    matchings: Iterable[Iterable[Any]] | None = None,
    time_limit: float | None = None,
    progress: Progress = None,
) -> Design:
    """Split the links into matchings, and choose how often each is on and with what weights.

    Parameters
    ----------
    network
        Anything that `topology` accepts. Only its links count.
    budget
        The expected share of the matchings that are on in a round.
    objective
        ``gap`` is MATCHA as published. ``noise`` goes on from there to a local minimum of the true
        noise gain, over the probabilities and a weight for each link.
    signed
        Whether a weight may be negative, as a self weight is when many of a node's links are on.
        By default MATCHA's may, as published, and those for ``noise`` may not.
    matchings
        Lists of pairs of nodes, which hold each link once. By default the links are coloured with
        at most one more matchings than the largest degree.
    time_limit, progress
        As for `graph`.

    Examples
    --------
    >>> ours, published = schedule("grid:4x4"), schedule("grid:4x4", objective="gap")
    >>> ours.noise_gain < published.noise_gain
    True
    """
    given = network_of(network, "A random schedule", MAX_NODES)
    n, links, kind = given.n, given.links, choice("objective", objective, ("noise", "gap"))
    interior.require_size(len(links), "A random schedule", "design a sparser graph first")
    budget = number("budget", budget, positive=True, most=1)
    signed, timer = kind == "gap" if signed is None else signed, TimeLimit(time_limit, progress)
    groups = matchings_of(n, links) if matchings is None else _groups(given, matchings)
    space = Matchings(given, groups, budget)

    even = space.even()
    probabilities = timer.best(space.matcha_probabilities(), even[len(links) :], n).solution
    x, solved = space.matcha(probabilities, signed), timer.status == "finished"
    if kind == "noise":
        starts = sorted([x, even, space.focused()], key=space.value)
        x = timer.best(space.minimise(starts, signed), starts[0], n).solution
    name = _matcha_name(signed) if kind == "gap" else "noise-optimal schedule"
    notes = [f"The links form {groups.max() + 1} matching{'s' if groups.any() else ''}."]
    if np.isin(x[len(links) :], (0, 1)).all():
        notes.append("Each is always on or always off, so this schedule is in effect one graph.")
    baselines = partial(_baselines, space, probabilities if solved else None, signed, name)
    design = Design.of(space.gossip(name, x), timer, baselines, notes=notes)
    if "non-negative" in design.analysis.violations:
        note = "Some rounds have negative weights; signed=False (--non-negative) forbids them."
        return replace(design, notes=(*design.notes, note))
    return design


def _matcha_name(signed: bool) -> str:
    return "MATCHA" if signed else "MATCHA, non-negative"


def _baselines(
    space: Matchings, probabilities: Array | None, signed: bool, name: str
) -> Iterator[Gossip]:
    for rule in dict.fromkeys([signed, True]):
        if probabilities is not None and _matcha_name(rule) != name:
            yield space.gossip(_matcha_name(rule), space.matcha(probabilities, rule))
    yield space.gossip("equal chances, Metropolis", space.even())


def _groups(network: Network, matchings: Iterable[Iterable[Any]]) -> Indices:
    groups = np.full(network.link_count, -1)
    for group, matching in enumerate(matchings):
        if np.shape(pairs := list(matching))[1:] != (2,):
            raise ValueError(f"Matching {group} must be a list of pairs, such as [(0, 1), (2, 3)].")
        ends = numbers_of(network, (node for pair in pairs for node in pair))
        at = positions(network, ends.reshape(-1, 2))
        if not 0 < len(ends) == len(set(ends)) or min(*ends, *at) < 0 or groups[at].max() >= 0:
            raise ValueError(
                f"Matching {group} must hold links of the network that share no node and are in "
                "no other matching."
            )
        groups[at] = group
    if groups.min() < 0:
        link = link_name(network, network.links[groups.argmin()])
        raise ValueError(f"No matching holds {link}; add it to one.")
    return groups
