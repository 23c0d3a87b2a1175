"""The gossip file: versioned JSON that holds static, periodic and random gossip exactly.

A reader ignores keys that it does not know, so other results can travel in the same file.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import MAX_SEED, number, require_memory, whole
from eigengossip.gossip.building.spec import MAX_NODES
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import TOLERANCE, Mixing
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Bulk, Circulants, Cycle, Schedule, Shifts, Uniform
from eigengossip.gossip.schedules.random import EquiDyn, RandomLinks, RandomMatching
from eigengossip.gossip.schedules.scripted import Scripted
from eigengossip.gossip.schedules.steps import MAX_STEPS, Steps
from eigengossip.gossip.topologies import graphs
from eigengossip.io.fingerprints import fingerprint

FORMAT = "eigengossip.gossip"
VERSION = 1
_LARGEST_WEIGHT = 1e6


def encode(gossip: Gossip) -> dict[str, Any]:
    """Return the document for a gossip."""
    network = gossip.network
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": gossip.name,
        "nodes": network.n,
        "names": network.names,
        "links": "all" if network.complete else network.links.tolist(),
        "costs": {name: values.tolist() for name, values in network.costs.items()},
        "schedule": _encode_schedule(gossip.schedule),
        "steps": gossip.steps.count,
        "chebyshev": gossip.steps.interval,
        "local_steps": gossip.local_steps,
        "seed": gossip.seed,
    } | ({"training": dict(gossip.training)} if gossip.training else {})


def identity(gossip: Gossip) -> str:
    """Return what decides the matrices, as the gossip file has it."""
    if isinstance(own := gossip.schedule, Scripted):
        return fingerprint(own.function, own.build, gossip.local_steps)
    document = encode(gossip)
    keys = ("nodes", "links", "schedule", "steps", "chebyshev", "local_steps", "seed")
    return json.dumps([document[key] for key in keys])


def _encode_schedule(schedule: Schedule) -> dict[str, Any]:
    match schedule:
        case Uniform():
            return {"kind": "uniform", "weight": schedule.weight}
        case Cycle():
            return {"kind": "cycle", "matrices": [_encode_mixing(m) for m in schedule.mixings]}
        case Circulants():
            shifts = [{"offsets": u.tolist(), "weights": w.tolist()} for u, w in schedule.shifts]
            return {"kind": "circulants", "shifts": shifts}
        case Bulk():
            rates = {"slowest_rate": schedule.slowest_rate, "bulk_rate": schedule.bulk_rate}
            return {"kind": "bulk", **rates, "mode": schedule.mode.tolist()}
        case RandomLinks():
            fields = ("links", "weights", "groups", "probabilities")
            return {"kind": "random-links"} | {
                key: getattr(schedule, key).tolist() for key in fields
            }
        case RandomMatching():
            return {"kind": "random-matching"}
        case EquiDyn():
            return {"kind": "equidyn", "weight": schedule.weight, "directed": schedule.directed}
    raise ValueError("A gossip file cannot hold a function of the round; give that a period.")


def _encode_mixing(mixing: Mixing) -> dict[str, Any]:
    entries = mixing.direct.tocoo()
    parts = {"rows": entries.row, "columns": entries.col, "values": entries.data}
    if mixing.rank:
        parts |= {"left": mixing.left, "right": mixing.right}
    return {key: array.tolist() for key, array in parts.items()}


def decode(document: dict[str, Any], path: Path) -> Gossip:
    """Return the gossip in a document, having checked it as any other input."""
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise ValueError(
            f"{path} is a gossip file of version {version}, and this release reads version "
            f"{VERSION}; upgrade eigengossip."
        )
    try:
        whole("version", version)
        schedule = _decode_schedule(document["schedule"], _decode_network(document))
        interval = None
        if document["chebyshev"] is not None:
            low, high = (number("chebyshev", end, positive=True) for end in document["chebyshev"])
            interval = low, high
        steps = Steps(whole("steps", document["steps"], 1, MAX_STEPS), interval)
        _check(
            steps.single or (schedule.period == 1 and schedule.symmetric),
            "steps need a static symmetric matrix",
        )
        local_steps = whole("local_steps", document["local_steps"])
        seed = whole("seed", document["seed"], 0, 2 * MAX_SEED)
        training = document["training"] if isinstance(document.get("training"), dict) else {}
        return Gossip(str(document["name"]), schedule, steps, local_steps, seed, training=training)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} is a damaged gossip file ({reason}); write it again.") from error


def _decode_network(document: dict[str, Any]) -> Network:
    n = whole("nodes", document["nodes"], 1, MAX_NODES)
    require_memory(50 * n, f"A network of {n:,} nodes", "use a smaller one")
    names = document["names"] and tuple(map(str, document["names"]))
    _check(names is None or len(names) == n, "each node needs one name")
    costs = {name: np.array(values, float) for name, values in document["costs"].items()}
    links = None if document["links"] == "all" else _pairs(document["links"], n)
    count = n * (n - 1) // 2 if links is None else len(links)
    _check(all(values.shape == (count,) for values in costs.values()), "each link needs one cost")
    if links is None:
        return replace(graphs.complete(n), names=names, costs=costs)
    return Network.from_links(n, links, names, costs)


def _decode_schedule(entry: dict[str, Any], network: Network) -> Schedule:
    n = network.n
    match entry["kind"]:
        case "uniform":
            return Uniform(network, number("weight", entry["weight"], positive=True, most=1))
        case "cycle":
            _check(len(entry["matrices"]) > 0, "it has no matrix")
            mixings = tuple(_decode_mixing(matrix, n) for matrix in entry["matrices"])
            used = np.concatenate([np.column_stack(m.direct.nonzero()) for m in mixings])
            _check_links(network, used)
            return Cycle(network, mixings)
        case "circulants":
            shifts = [
                Shifts(_indices(s["offsets"], n), _finite(s["weights"])) for s in entry["shifts"]
            ]
            paired = all(w.shape == np.unique(u[u > 0]).shape == u.shape for u, w in shifts)
            _check(bool(shifts) and paired, "each distinct offset needs one weight")
            return Circulants(network, tuple(shifts))
        case "bulk":
            rates = (number(key, entry[key], most=2) for key in ("slowest_rate", "bulk_rate"))
            mode = _finite(entry["mode"])
            _check(network.complete and n > 2, "bulk links all pairs of three or more nodes")
            unit = mode.shape == (n,) and np.allclose([mode.sum(), mode @ mode], [0, 1], 0, 1e-9)
            _check(unit, "the mode needs a number for each node, a sum of 0 and a length of 1")
            return Bulk(network, next(rates), next(rates), mode)
        case "random-links":
            links, weights = _pairs(entry["links"], n), _finite(entry["weights"])
            probabilities = _finite(entry["probabilities"])
            groups = _indices(entry["groups"], len(probabilities))
            paired = weights.shape == groups.shape == (len(links),) and probabilities.ndim == 1
            _check(paired, "each link needs a weight and a group")
            _check(Network.from_links(n, links).link_count == len(links), "a link is repeated")
            _check(
                bool(np.all((probabilities >= 0) & (probabilities <= 1))),
                "a probability is outside 0 to 1",
            )
            _check_links(network, links)
            return RandomLinks(network, links, weights, groups, probabilities)
        case "random-matching":
            return RandomMatching(network)
        case "equidyn":
            whole("nodes", n, 2)
            weight = number("weight", entry["weight"], positive=True, most=1)
            return EquiDyn(network, weight, bool(entry["directed"]))
    raise ValueError(f"{entry['kind']!r} is not a kind of schedule")


def _decode_mixing(entry: dict[str, Any], n: int) -> Mixing:
    at = _indices(entry["rows"], n), _indices(entry["columns"], n)
    mixing = Mixing.of(sparse.csr_array((_finite(entry["values"]), at), shape=(n, n)))
    if "left" in entry:
        left, right = (_finite(entry[side]).reshape(n, -1) for side in ("left", "right"))
        mixing = Mixing(mixing.direct, left, right)
    error = np.abs(mixing.transposed() @ np.ones(n) - 1).max()
    _check(error <= 1000 * TOLERANCE, "a column of a matrix does not sum to 1")
    return mixing


def _indices(values: Any, bound: int) -> Indices:
    array = np.array(values, np.int64)
    _check(
        bool(np.all((array >= 0) & (array < bound) & (array == values))), "an index is out of range"
    )
    return array


def _pairs(values: Any, n: int) -> Indices:
    pairs = _indices(values, n)
    _check(pairs.shape == (0,) or pairs.shape[1:] == (2,), "each link needs two nodes")
    return pairs.reshape(-1, 2)


def _finite(values: Any) -> Array:
    array = np.array(values, float)
    _check(bool(np.all(np.abs(array) < _LARGEST_WEIGHT)), "a weight is huge or not a number")
    return array


def _check_links(network: Network, pairs: Indices) -> None:
    if not network.complete:
        joined = Network.from_links(network.n, np.concatenate([network.links, pairs]))
        _check(joined.link_count == network.link_count, "a pair with a weight is not a link")


def _check(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
