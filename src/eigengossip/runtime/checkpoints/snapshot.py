"""What a node adds to its optimiser's ``state_dict``, and how it loads that again."""

from collections.abc import Collection
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.rows import State
from eigengossip.core.tensors import Tensors
from eigengossip.io.fingerprints import fingerprint
from eigengossip.runtime.checkpoints import conversion
from eigengossip.runtime.network.thread import logger
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.facts import OF_THE_GOSSIP, Facts
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.version import ModelVersion
from eigengossip.runtime.row import (
    copy,
    in_memory,
    is_mapped,
    is_sharded,
    local,
    plain_name,
    refill,
)
from eigengossip.runtime.shards.placement import REMAINDER, Holding, Placement, SpreadState
from eigengossip.runtime.shards.share import Shard, Share
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.view import View

FORMAT = "eigengossip.optimizer"
VERSION = 5
_ALGORITHM, _OUTER, _ORDER = "the algorithm", "the outer rule", "the order of the tensors"


def snapshot(node: Node, rounds: int, bytes_sent: int) -> dict[str, Any]:
    """Return the node's own state."""
    unchanged, peers = node.frozen.unchanged(), node.peers
    own = {
        "format": FORMAT,
        "version": VERSION,
        "rank": node.peers.rank,
        "shard": node.shard,
        "facts": dict(node.facts),
        "rounds": rounds,
        "bytes_sent": bytes_sent,
        "algorithm": node.state,
        "model": _model_state(node),
        "parameters": list(_others(node).values()),
        "untrained": {k: local(p) for k, p in node.frozen.tensors.items() if k not in unchanged},
        "frozen": unchanged,
        "remainder": node.row.remainder,
        "layout": layout(node),
        "term": node.term,
        "nodes": peers.size,
        "ties": _ties(node),
        "positions": {data: list(lanes) for data, lanes in node.positions.items()},
    }
    if elastic := node.elastic:
        it, roster = elastic.version, elastic.roster
        own |= {
            "work": it.work,
            "company": sorted(it.members),
            "term": it.term,
            "lineage": it.lineage,
            "roster": msgspec.to_builtins(roster) if roster.earlier else None,
        }
    elif isinstance(peers, SitePeers):
        own["lineage"] = peers.lineage
    return own


def layout(node: Node) -> dict[str, Any]:
    """Return which part of the model and of the algorithm's state this rank has."""
    view, rank = node.view, node.view.ranks.rank
    owned = view.placements[rank].owned
    runs = None
    if owned and view.columns.round_robin:
        runs = [[it.start, it.start + it.size] for it in owned.shards]
    return {
        "ranks": view.ranks.size,
        "boxes": view.boxes[rank],
        "sharding": fingerprint(view.boxes) if any(view.boxes) else "",
        "columns": runs,
        "parameters": list(_others(node)),
    }


def check(node: Node, saved: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """Raise ValueError unless a saved state and its optimiser's groups fit this node."""
    kind, rank = node.peers.kind, node.peers.rank
    if saved.get("format") != FORMAT:
        raise ValueError(
            "This is not the state of a GossipOptimizer; load it into the plain optimiser."
        )
    if saved["version"] > VERSION:
        raise ValueError("This state is from a later release; upgrade eigengossip.")
    if saved["rank"] != rank and not node.peers.elastic:
        raise ValueError(
            f"{kind.title()} {rank} was given the state of {kind} {saved['rank']}; each {kind} has "
            "its own model, so each must save and load its own state."
        )
    view = node.view
    boxes = saved["layout"]["boxes"] if "layout" in saved else view.boxes[view.ranks.rank]
    if boxes != view.boxes[view.ranks.rank] or not _is_own_shard(node, saved):
        raise ValueError(
            "This state is of another shard of the model; let each rank save and load its own. A "
            "site that is now sharded otherwise can go on by load_checkpoint."
        )
    require_same_job(node, saved)
    digests = node.frozen.digests()
    for name, digest in saved.get("frozen", {}).items():
        if digests.get(name) != digest:
            raise ValueError(
                f"The frozen parameter {name} has other values than when this state was saved, "
                "which does not hold them; load the same weights first."
            )
    now = [len(group["params"]) for group in node.optimizer.param_groups]
    then = [len(group["params"]) for group in groups]
    if now != then:
        raise ValueError(
            f"The optimiser's groups hold {now} parameters, and the saved ones {then}; "
            "build it as it was."
        )


def require_same_job(node: Node, saved: dict[str, Any]) -> None:
    """Raise ValueError if a state is of a job that this one cannot go on from."""
    now, then = node.facts, saved["facts"]
    free = {"survive", _OUTER, _ORDER, *(OF_THE_GOSSIP if node.peers.elastic else ())}
    free |= {"the job's name"} - then.keys()  # which older states lack
    if saved["version"] < 4:  # These also list the buffers that are not saved.
        free |= {key for key in then.keys() - now.keys() if key.startswith("the buffer ")}
    if _changed(node, saved, _ALGORITHM):
        free |= conversion.free_facts(then[_ALGORITHM][0], now[_ALGORITHM][0])
    here, there = ({k: v for k, v in it.items() if k not in free} for it in (now, then))
    orders = [[key for key in it if key.startswith("the parameter ")] for it in (here, there)]
    found = Facts(here).difference(there, "now", "in the saved state")
    if not found and orders[0] != orders[1]:
        found = "the model lists its parameters in another order"
    if found:
        raise ValueError(f"The saved state is of another job: {found}.")


def _is_own_shard(node: Node, saved: dict[str, Any]) -> bool:
    if saved.get("shard") is None:  # It has the state of the full model.
        return bool(node.peers.local) or node.shard is None
    return "shards" in saved or (_is_sharded(node) and saved["shard"] == dist.get_rank())


def _changed(node: Node, saved: dict[str, Any], subject: str) -> bool:
    now, then = node.facts.get(subject), saved["facts"].get(subject)
    return bool(now and then and now[0] != then[0])


def version(saved: dict[str, Any], nodes: int) -> ModelVersion:
    """Return where a saved model stands. Unless it says otherwise, all nodes were with it."""
    rounds = saved["rounds"]
    work, members = saved.get("work", rounds * nodes), frozenset(saved.get("company", range(nodes)))
    return ModelVersion(
        rounds, work, saved["rank"], members, saved.get("term", 0), lineage=saved.get("lineage", "")
    )


@torch.no_grad()
def restore(node: Node, saved: dict[str, Any], parts: Composed, *, with_optimizer: bool) -> None:
    """Load the model and the algorithm's state, which is converted if the algorithm is another.

    The wrapped optimiser has been loaded, from the same file if it was saved ``with_optimizer``.
    """
    view, name, node.state = node.view, saved["facts"][_ALGORITHM][0], {}
    _restore_model(node, saved)
    if with_optimizer:
        view.row.find_iterates()
    else:
        view.row.restart()
    view.row.remainder = None
    state = _saved_state(node, saved, parts)
    remainder = state.entries(REMAINDER, view.placements, view.allocate, 1).get(REMAINDER)
    view.row.take_remainder(remainder)
    other = _changed(node, saved, _ALGORITHM) or _changed(node, saved, _OUTER)
    recoded = _changed(node, saved, "survive") and Composed.of(node.algorithm).codec
    if other or recoded or not state.same_fragments(view.placements):
        node.state = conversion.converted(state, name, parts, view)
    else:
        node.state = state.moved(view.placements, view.allocate)
    node.resumed, node.term = saved["rounds"] > 0, saved.get("term", 0)
    if _changed(node, saved, _ALGORITHM):
        node.saved_with = name
        logger.warning("The job goes on with %s, in place of %s.", node.algorithm.name, name)


def _restore_model(node: Node, saved: dict[str, Any]) -> None:
    live = node.model.state_dict(keep_vars=True)
    names = {plain_name(name): name for name in live}
    model = {names[plain_name(name)]: values for name, values in saved["model"].items()}
    for name, buffer in node.buffers.items():  # It may have grown.
        if names.get(name) in model:
            refill(buffer, model[names[name]])
    for name, values in model.items():  # A chunk at a time, so that the file's pages are released
        it = live[name]
        if isinstance(it, Parameter) and is_mapped(values) and it.shape == values.shape:
            model[name] = copy(it, values)
    node.model.load_state_dict(in_memory(model), strict=False)
    for tensor, values in zip(_others(node).values(), saved["parameters"], strict=True):
        copy(tensor, values)
    restore_untrained(node, saved, node.frozen.tensors.keys() - node.view.local)


def _saved_state(node: Node, saved: dict[str, Any], parts: Composed) -> SpreadState:
    """Return the algorithm's state of the whole site, as it was sharded then."""
    view, fragments = node.view, conversion.keys_of(saved["facts"][_ALGORITHM][0])["fragments"]
    full = Share.full(view.width(view.distinct))

    def state(own: dict[str, Any]) -> State:
        found = parts.migrated(own["algorithm"]) if own["version"] == 1 else own["algorithm"]
        return found | ({} if (it := own.get("remainder")) is None else {REMAINDER: it})

    def sharding(own: dict[str, Any], boxes: dict[str, Any]) -> list[Any]:
        """Return the arguments of `placement`, as plain values."""
        found = own.get("layout", {"boxes": boxes, "columns": None})
        return [found["boxes"], found["columns"], own.get("shard") is not None]

    def placement(boxes: dict[str, Any], runs: Any, by_shard: bool) -> Placement:
        if saved["version"] < 4 and len(view.trained) > len(view.distinct):
            return Placement(_with_ties(view), None)
        (held,) = view.shares(view.distinct, [boxes])
        if runs is not None:
            return Placement(held, Share.of_runs(runs))
        if by_shard or not node.peers.local:
            return Placement(held, None)
        return Placement(held if saved["version"] > 4 else full, full)

    if "shards" in saved:  # Each rank has read the files of all that the site then had.
        files = [(placement(*sharding(it, {})), state(it)) for it in saved["shards"]]
        holdings = [Holding(rank, *it) for it in files for rank in range(view.ranks.size)]
        return SpreadState(view.ranks, holdings, full.width, fragments)
    mine = sharding(saved, view.boxes[view.ranks.rank])
    said = share(view.ranks, "the shards", mine).values() if mine[0] else [mine] * view.ranks.size
    return view.spread_state(state(saved), [placement(*it) for it in said], fragments)


def _with_ties(view: View) -> Share:
    """Return the columns of a state before version 4, in which tied parameters each had theirs."""
    shards, start, offset = [], 0, 0
    for name, parameter in view.trained.items():
        size = local(parameter).numel()
        if name in view.distinct:
            shards.append(Shard.run(start, offset, size))
            start += size
        offset += size
    return Share(tuple(shards), offset)


def restore_shared(node: Node, *states: dict[str, Any]) -> None:
    """Load what a job has in common: who has joined it, and how far it has read its data."""
    elastic = node.elastic
    for saved in states:
        if elastic and saved.get("roster"):
            elastic.restore_roster(msgspec.convert(saved["roster"], Roster))
        for data, lanes in saved.get("positions", {}).items():
            known = node.positions.setdefault(data, list(lanes))
            known[:] = map(max, known, lanes) if elastic else lanes
            if elastic:
                elastic.drawn(data, dict(enumerate(known)))


def restore_untrained(node: Node, saved: dict[str, Any], names: Collection[str]) -> None:
    """Load some of the parameters that are not gossiped, if they were saved."""
    tensors = node.frozen.tensors
    for name, values in saved.get("untrained", {}).items():
        if name in names:
            copy(tensors[name], values)


def key(node: Node) -> str:
    """Return a key of its own for each rank whose state is not that of its site's other ranks."""
    return f"gossip-{dist.get_rank()}" if _is_sharded(node) else "gossip"


def _is_sharded(node: Node) -> bool:
    return any(map(is_sharded, node.view.trained.values()))


def _model_state(node: Node) -> dict[str, Any]:
    """Return the model's state, without untrained and sharded parameters."""
    unsaved = set(map(id, node.frozen.tensors.values()))
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in node.model.state_dict(keep_vars=True).items()
        if id(value) not in unsaved and not is_sharded(value)
    }


def _ties(node: Node) -> dict[str, str]:
    """Return the first name of each tied parameter, by its other names."""
    first: dict[Tensor, str] = {}
    named = ((plain_name(k), p) for k, p in node.model.named_parameters(remove_duplicate=False))
    return {name: first[p] for name, p in named if first.setdefault(p, name) != name}


def _others(node: Node) -> Tensors:
    """Return this rank's part of the trained parameters that are sharded or outside the model."""
    known = set(node.model.parameters())
    return {k: local(p) for k, p in node.view.trained.items() if is_sharded(p) or p not in known}
