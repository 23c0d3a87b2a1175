"""The paper's Assumption 1 part by part, and the gossip that bounds and forecasts still cover."""

import numpy as np

from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import TOLERANCE
from eigengossip.gossip.network import strengths
from eigengossip.gossip.schedules.periodic import Bulk, Circulants, Cycle, Uniform
from eigengossip.gossip.schedules.random import RandomLinks
from eigengossip.theory.gains.exact import is_plain
from eigengossip.theory.gains.gain import choose_method, gap_alone, require_known

_MOST_NODES_MULTIPLIED_OUT = 2000
_MOST_NODES_NAMED = 10**6
_NAMED = 4


def violations(gossip: Gossip, gap: float | None) -> dict[str, str]:
    """Return the parts that fail, each with what was found."""
    found = {}
    if gossip.period != 1:
        found["static"] = "W changes from round to round"
    if not gossip.symmetric:
        found["symmetric"] = "W is not symmetric"
    if not gossip.doubly_stochastic:
        found["doubly-stochastic"] = "the rows of W do not sum to 1, so it suits push-sum only"
    if negative := _negative_entries(gossip):
        found["non-negative"] = negative
    if not gossip.connected:
        found["connected"] = f"the network is disconnected{_components(gossip)}"
    elif gap == 0 and is_plain(gossip):
        found["aperiodic"] = (
            "W has an eigenvalue of -1, or one outside (-1, 1], so nodes never agree"
        )
    return found


def is_periodic(gossip: Gossip) -> bool:
    """Return whether several matrices take turns, as they do with local steps."""
    return gossip.local_steps > 1 or gossip.period not in (1, None)


def require_covered(gossip: Gossip) -> None:
    """Refuse gossip that may move the mean, or push nodes apart."""
    if not gossip.doubly_stochastic:
        raise ValueError(
            f"The theory is for D-SGD, which needs rows that sum to 1, and in {gossip.name} only "
            "the columns do; balance the weights, or make the links two-way (--undirected)."
        )
    require_known(gossip)
    # Weights that are not negative make a single round contract, by Jensen. So does a gap.
    if _negative_entries(gossip) and (
        is_periodic(gossip) or not gap_alone(gossip, choose_method(gossip)).value
    ):
        raise ValueError(
            f"{gossip.name} has negative weights and may push nodes apart in a round, which no "
            "bound or forecast covers; use weights that are not negative, or simulate."
        )


def _negative_entries(gossip: Gossip) -> str | None:
    lowest, schedule = 0.0, gossip.schedule
    match schedule:
        case Uniform():
            lowest = 1 - schedule.weight * gossip.network.max_degree
        case Circulants():
            lowest = min(w.min(initial=1 - w.sum()) for _, w in schedule.shifts)
        case Bulk():
            lowest = schedule.lowest_entry()
        case Cycle():
            lowest = min(mixing.matrix().min() for mixing in schedule.mixings)
        case RandomLinks():
            weights = np.where(schedule.probabilities[schedule.groups] > 0, schedule.weights, 0)
            given_away = strengths(gossip.n, schedule.links, np.maximum(weights, 0))
            lowest = weights.min(initial=1 - given_away.max())
    if gossip.steps.interval or (gossip.steps.count > 1 and lowest < -TOLERANCE):
        if gossip.n > _MOST_NODES_MULTIPLIED_OUT:
            return "W may have negative entries (too large to check)"
        lowest = gossip.matrix(gossip.local_steps - 1).min()
    return f"W has negative entries, down to {lowest:.3g}" if lowest < -TOLERANCE else None


def _components(gossip: Gossip) -> str:
    """Describe the largest components by their sizes and their first nodes."""
    if gossip.n > _MOST_NODES_NAMED:
        return ""
    labels = gossip.components()
    count = int(labels.max()) + 1
    parts = []
    for label in range(min(count, _NAMED)):
        (nodes,) = (labels == label).nonzero()
        names = ", ".join(gossip.network.name_of(node) for node in nodes[:3].tolist())
        parts.append(f"{len(nodes):,} nodes ({names}, ...)" if len(nodes) > 3 else f"({names})")
    more = [f"{count - _NAMED:,} more"] if count > _NAMED else []
    return f", in {count:,} components: {'; '.join(parts + more)}"
