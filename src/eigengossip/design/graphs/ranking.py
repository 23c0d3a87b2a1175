"""Which single link to add or remove."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import whole
from eigengossip.design.networks import metropolis_weights, network_of, plain, positions
from eigengossip.design.time_limit import Iterate, Progress, TimeLimit
from eigengossip.design.weighting.optimal import optimum
from eigengossip.gossip.building.build import Topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.io.display import html_table
from eigengossip.theory.analysis import analyze

MAX_NODES = 3000
_MOST_WORK = 2e11  # cubes of the numbers of links that change
_STRETCH_WORK = 2e8
_REWEIGHED_NODES = 500


class Edit(NamedTuple):
    """One link, added or removed.

    Attributes
    ----------
    ends
        The names of its nodes.
    noise_gain
        Exact, after the change, with Metropolis weights.
    optimal_noise_gain
        The same with optimal weights, to 1e-4, or None above 500 nodes or if time ran out.
    gossip
        The changed network, with Metropolis weights.
    """

    ends: tuple[str, str]
    noise_gain: float
    optimal_noise_gain: float | None
    gossip: Gossip


@dataclass(frozen=True, eq=False)
class Ranking:
    """The links whose addition or removal leaves the lowest noise gain, best first.

    Attributes
    ----------
    before
        The network as it is, with no ends.
    seconds, status, notes
        As in a `Design`.
    """

    before: Edit
    additions: tuple[Edit, ...]
    removals: tuple[Edit, ...]
    seconds: float
    status: str
    notes: tuple[str, ...]

    def compare(self) -> list[dict[str, Any]]:
        """Return a row of numbers for the network as it is, and one for each edit."""
        kinds = {"none": (self.before,), "add": self.additions, "remove": self.removals}
        return [
            {
                "edit": kind,
                "from": edit.ends[0],
                "to": edit.ends[1],
                "noise_gain": edit.noise_gain,
                "optimal_noise_gain": edit.optimal_noise_gain,
            }
            for kind, edits in kinds.items()
            for edit in edits
        ]

    def _repr_html_(self) -> str:
        return html_table(self.compare(), *self.notes)

    def __repr__(self) -> str:
        return f"Ranking({len(self.additions)} additions, {len(self.removals)} removals)"


def links(
    network: Topology, *, count: int = 5, time_limit: float | None = None, progress: Progress = None
) -> Ranking:
    """Rank every link that could be added, and every one that could go, by the exact Q it leaves.

    The ranking uses Metropolis weights, so a change also reweighs the links beside it. A link whose
    removal would disconnect the network is left out.

    Parameters
    ----------
    count
        How many of each kind to return.
    time_limit, progress
        As for `graph`. A ranking that is cut short covers the links tried until then.

    Examples
    --------
    >>> best = links("line:9", count=1).additions[0]
    >>> best.ends, round(best.noise_gain, 3)
    (('0', '8'), 0.627)
    """
    given, count = network_of(network, "A ranking of links", MAX_NODES), whole("count", count)
    n, timer = given.n, TimeLimit(time_limit, progress)
    pairs = np.column_stack(np.triu_indices(n, 1))
    present = positions(given, pairs) >= 0
    pairs = pairs[np.argsort(~present, kind="stable")]
    unchanged = plain("as it is", given)
    before = [Edit(("", ""), analyze(unchanged).noise_gain or 0.0, None, unchanged)]
    gains = _gains(given, pairs, before[0].noise_gain, timer)

    def best(start: int, stop: int) -> list[Edit]:
        order = start + np.argsort(gains[start:stop].round(11), kind="stable")[:count]
        return [_edit(given, pairs[at], float(gains[at])) for at in order if gains[at] < math.inf]

    additions, removals = best(given.link_count, len(pairs)), best(0, given.link_count)
    if n <= _REWEIGHED_NODES:
        timer.best(chain(*map(_reweigh, (before, additions, removals))), None, n)
    edits = before[0], tuple(additions), tuple(removals)
    return Ranking(*edits, timer.seconds, timer.status, timer.notes)


def _gains(network: Network, pairs: Indices, before: float, timer: TimeLimit) -> Array:
    from eigengossip.design.graphs.updates import Inverses, metropolis_changes

    n, gains = network.n, np.full(len(pairs), math.inf)
    work = np.cumsum(200 + (1.0 + network.degrees()[pairs].sum(axis=1)) ** 3)
    if work[-1] > _MOST_WORK:
        raise ValueError(
            f"Ranking all pairs of {n:,} nodes with up to {network.max_degree:,} links each would "
            "take too long; use a smaller or sparser network."
        )
    state = Inverses.of(n, network.links, metropolis_weights(n, network.links), None)
    assert state is not None
    adjacency = plain("", network).matrix()
    rows = adjacency.indptr.astype(np.int64), adjacency.indices.astype(np.int64)

    def steps() -> Iterator[Iterate]:
        cuts = np.flatnonzero(np.diff(work // _STRETCH_WORK)) + 1
        for at in np.split(np.arange(len(pairs)), cuts):
            gains[at] = before + metropolis_changes(state, *rows, pairs[at]) / n
            yield Iterate(gains[at].min(), None)

    timer.best(steps(), None, n)
    return gains


def _edit(network: Network, pair: Indices, gain: float) -> Edit:
    ends = network.name_of(pair[0]), network.name_of(pair[1])
    (at,) = positions(network, pair[None])
    listed = np.vstack([network.links, pair]) if at < 0 else np.delete(network.links, at, 0)
    costs = {
        key: np.append(values, math.nan) if at < 0 else np.delete(values, at)
        for key, values in network.costs.items()
    }
    name = f"{'with' if at < 0 else 'without'} {ends[0]} to {ends[1]}"
    changed = Network.from_links(network.n, listed, network.names, costs)
    return Edit(ends, 0.0 if changed.complete else gain, None, plain(name, changed))


def _reweigh(edits: list[Edit]) -> Iterator[Iterate]:
    """Fill in the optimal noise gains, one at a time."""
    for k, edit in enumerate(edits):
        edits[k] = edit._replace(optimal_noise_gain=(gain := optimum(edit.gossip).noise_gain))
        yield Iterate(gain, None)
