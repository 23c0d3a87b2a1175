"""The options that apply to a topology wherever it came from."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.random import RandomLinks
from eigengossip.gossip.schedules import Cycle
from eigengossip.gossip.steps import MAX_STEPS, Steps
from eigengossip.gossip.weights import RULES
from eigengossip.limits import choice, number, whole
from eigengossip.spectral.extremes import extreme_rates, range_of


def largest_component(gossip: Gossip) -> Gossip:
    """Keep the largest connected part of the network, with its weights."""
    if gossip.connected:
        return gossip
    _require_plain(gossip, "largest_component")
    keep = gossip.components() == 0
    network = gossip.network.restricted(keep)
    schedule = Cycle(network, (Mixing.of(gossip.matrix()[keep][:, keep]),))
    note = f"Kept the largest component: {network.n:,} of {gossip.n:,} nodes."
    return replace(gossip, schedule=schedule, notes=(*gossip.notes, note))


def with_weights(gossip: Gossip, rule: str) -> Gossip:
    """Weigh the gossip's links afresh."""
    _require_plain(gossip, "weights")
    return replace(gossip, schedule=RULES[choice("weights", rule, RULES)](gossip.network))


def with_drops(gossip: Gossip, chance: float) -> Gossip:
    """Let each link fail with this probability, independently in every round."""
    _require_plain(gossip, "drop")
    if number("drop", chance, most=1) == 0:
        return gossip
    upper = sparse.triu(gossip.matrix(), k=1).tocoo()
    links = np.column_stack([upper.row, upper.col]).astype(np.int64)
    up = np.full(upper.nnz, 1 - chance)
    schedule = RandomLinks(gossip.network, links, upper.data, np.arange(upper.nnz), up)
    return replace(gossip, schedule=schedule)


def with_steps(gossip: Gossip, count: int, chebyshev: bool) -> Gossip:
    """Gossip several times in each round."""
    _require_plain(gossip, "steps")
    whole("steps", count, 1, MAX_STEPS)
    if not chebyshev or gossip.n == 1:
        return replace(gossip, steps=Steps(count))
    if not gossip.connected:
        raise ValueError(
            f"Chebyshev gossip is fitted to a spectral gap, and {gossip.name} is disconnected; "
            "use plain steps, or keep the largest component."
        )
    if closed_form := gossip.schedule.closed_form:
        interval = range_of(closed_form())
    else:
        interval = extreme_rates(sparse.eye_array(gossip.n, format="csr") - gossip.matrix())
    return replace(gossip, steps=Steps(count, interval))


def with_local_steps(gossip: Gossip, count: int) -> Gossip:
    """Gossip in the last of every ``count`` rounds only."""
    return replace(gossip, local_steps=whole("local_steps", count, 1, 10**6))


def _require_plain(gossip: Gossip, option: str) -> None:
    if gossip.period is None:
        kind = "is random"
    elif gossip.period > 1:
        kind = "is periodic"
    elif not gossip.symmetric:
        kind = "is directed"
    elif not gossip.steps.single:
        kind = "already takes several steps a round"
    else:
        return
    raise ValueError(
        f"{option} applies to one static symmetric matrix, but {gossip.name} {kind}; "
        f"leave {option} out for this topology."
    )
