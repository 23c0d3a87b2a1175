"""The options that apply to a topology wherever it came from."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Sparse
from eigengossip.core.limits import choice, number, whole
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import TOLERANCE, Mixing
from eigengossip.gossip.schedules.periodic import Bulk, Cycle
from eigengossip.gossip.schedules.random import RandomLinks
from eigengossip.gossip.schedules.steps import MAX_STEPS, Steps
from eigengossip.gossip.topologies import graphs
from eigengossip.gossip.topologies.weights import RULES
from eigengossip.spectral import fill
from eigengossip.spectral.extremes import extreme_rates, mode_of, range_of

MAX_BULK_NODES = 10**6


def with_options(gossip: Gossip, options: Mapping[str, Any]) -> Gossip:
    """Apply those options of `topology` that change the gossip, each to the result of the last."""
    if options.get("largest_component"):
        gossip = _largest_component(gossip)
    if "weights" in options:
        _require_plain(gossip, "weights")
        rule = RULES[choice("weights", options["weights"], RULES)]
        gossip = replace(gossip, schedule=rule(gossip.network))
    if "bulk" in options:
        gossip = _with_bulk(gossip, options["bulk"])
    if "steps" in options:
        gossip = _with_steps(gossip, options["steps"], options.get("chebyshev", False))
    elif options.get("chebyshev"):
        raise ValueError("chebyshev needs a number of gossip steps; add steps, as in steps=4.")
    if "drop" in options:
        gossip = _with_drops(gossip, options["drop"])
    if "local_steps" in options:
        gossip = replace(gossip, local_steps=whole("local_steps", options["local_steps"], 1, 10**6))
    return gossip.reseeded(options["seed"]) if "seed" in options else gossip


def _largest_component(gossip: Gossip) -> Gossip:
    """Keep the largest connected part of the network, with its weights."""
    if gossip.connected:
        return gossip
    _require_plain(gossip, "largest_component")
    keep = gossip.components() == 0
    network = gossip.network.restricted(keep)
    schedule = Cycle(network, (Mixing.of(gossip.matrix()[keep][:, keep]),))
    note = f"Kept the largest component: {network.n:,} of {gossip.n:,} nodes."
    return replace(gossip, schedule=schedule, notes=(*gossip.notes, note))


def _with_bulk(gossip: Gossip, bulk: float) -> Gossip:
    """Keep the second eigenvalue and its eigenvector, and set all later eigenvalues to ``bulk``."""
    rate = slowest_rate(gossip)
    second = round(abs(1 - rate), 14)
    if isinstance(bulk, bool) or not (isinstance(bulk, Real) and abs(bulk) <= second + TOLERANCE):
        raise ValueError(
            f"To keep the spectral gap of {gossip.name}, bulk must be a number from "
            f"{0 - second:.12g} to {second:.12g}, not {bulk!r}."
        )
    schedule, n = gossip.schedule, gossip.n
    mode = schedule.mode if isinstance(schedule, Bulk) else mode_of(_laplacian(gossip), rate)
    network = replace(graphs.complete(n), names=gossip.network.names)
    flat = Bulk(network, rate, 1 - float(bulk), mode)
    signs = ", some with negative weights" if flat.lowest_entry() < -TOLERANCE else ""
    note = f"With bulk, all pairs of nodes are linked{signs}."
    return replace(gossip, schedule=flat, notes=(*gossip.notes, note))


def slowest_rate(gossip: Gossip) -> float:
    """Return ``1 - lambda_2``, for the eigenvalue of the second largest modulus that bulk keeps."""
    _require_plain(gossip, "bulk")
    whole("With bulk, the node count", gossip.n, 3, MAX_BULK_NODES)
    if not isinstance(gossip.schedule, Bulk) and fill.front(_laplacian(gossip)) > fill.MAX_FRONT:
        raise ValueError(
            f"bulk needs an eigenvector, and {gossip.name} is too large and too well linked to "
            f"factorise; use a base of up to {fill.MAX_FRONT:,} nodes, or a ring, line or mesh."
        )
    low, high = _extreme_rates(gossip) if gossip.connected else (0.0, 0.0)
    if low <= 0 or high > 2 - TOLERANCE:
        raise ValueError(
            f"bulk keeps a spectral gap, and that of {gossip.name} is 0; use a connected base "
            "with Metropolis weights."
        )
    return low if low <= 2 - high + TOLERANCE else high


def _with_drops(gossip: Gossip, chance: float) -> Gossip:
    """Let each link fail with this probability, independently in every round."""
    _require_plain(gossip, "drop")
    if number("drop", chance, most=1) == 0:
        return gossip
    upper = sparse.triu(gossip.matrix(), k=1).tocoo()
    links = np.column_stack([upper.row, upper.col]).astype(np.int64)
    up = np.full(upper.nnz, 1 - chance)
    schedule = RandomLinks(gossip.network, links, upper.data, np.arange(upper.nnz), up)
    return replace(gossip, schedule=schedule)


def _with_steps(gossip: Gossip, count: int, chebyshev: bool) -> Gossip:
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
    return replace(gossip, steps=Steps(count, _extreme_rates(gossip)))


def _laplacian(gossip: Gossip) -> Sparse:
    return sparse.eye_array(gossip.n, format="csr") - gossip.matrix()


def _extreme_rates(gossip: Gossip) -> tuple[float, float]:
    closed_form = gossip.schedule.closed_form
    return range_of(closed_form()) if closed_form else extreme_rates(_laplacian(gossip))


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
