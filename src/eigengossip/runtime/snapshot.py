"""What a node adds to its optimiser's ``state_dict``, and how it takes that up again."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn import Parameter

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.rows import State
from eigengossip.core.tensors import Tensors
from eigengossip.io.fingerprints import fingerprint
from eigengossip.runtime import conversion
from eigengossip.runtime.network.thread import logger
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.facts import OF_THE_GOSSIP, Facts
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.standing import Standing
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
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.collectives import share

FORMAT = "eigengossip.optimizer"
VERSION = 5
_ALGORITHM, _OUTER, _ORDER = "the algorithm", "the outer rule", "the order of the tensors"


class Position(NamedTuple):
    """How far a rank has come, with the state of its algorithm."""

    rounds: int
    bytes_sent: int
    algorithm: State


def snapshot(node: Node, position: Position) -> dict[str, Any]:
    """Return the node's own state."""
    unchanged, peers = node.frozen.unchanged(), node.peers
    own = {
        "format": FORMAT,
        "version": VERSION,
        "rank": node.peers.rank,
        "shard": node.shard,
        "facts": dict(node.facts),
        **position._asdict(),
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
    if isinstance(peers, ElasticPeers):
        it = peers.standing
        own |= {
            "work": it.work,
            "company": sorted(it.members),
            "term": it.term,
            "lineage": it.lineage,
            "roster": msgspec.to_builtins(peers.roster) if peers.roster.earlier else None,
        }
    elif isinstance(peers, SitePeers):
        own["lineage"] = peers.lineage
    return own


def layout(node: Node) -> dict[str, Any]:
    """Return which part of the model and of the algorithm's state this rank has."""
    view, rank = node.view, node.view.ranks.rank
    owned = view.placements[rank].owned
    shards = owned.shards if owned and view.columns.dealt else None
    runs = None if shards is None else [[it.start, it.start + it.size] for it in shards]
    return {
        "ranks": view.ranks.size,
        "boxes": view.boxes[rank],
        "sharding": fingerprint(view.boxes) if any(view.boxes) else "",
        "columns": runs,
        "parameters": list(_others(node)),
    }


def check(node: Node, own: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """Raise ValueError unless a node's state fits, and the optimiser's groups beside it."""
    kind, rank = node.peers.kind, node.peers.rank
    if own.get("format") != FORMAT:
        raise ValueError(
            "This is not the state of a GossipOptimizer; load it into the plain optimiser."
        )
    if own["version"] > VERSION:
        raise ValueError("This state is from a later release; upgrade eigengossip.")
    if own["rank"] != rank and not node.peers.elastic:
        raise ValueError(
            f"{kind.title()} {rank} was given the state of {kind} {own['rank']}; each {kind} has "
            "its own model, so each must save and load its own state."
        )
    view = node.view
    boxes = own["layout"]["boxes"] if "layout" in own else view.boxes[view.ranks.rank]
    if boxes != view.boxes[view.ranks.rank] or not _is_own_shard(node, own):
        raise ValueError(
            "This state is of another shard of the model; let each rank save and load its own. A "
            "site that is now sharded otherwise can go on by load_checkpoint."
        )
    require_same_job(node, own)
    digests = node.frozen.digests()
    for name, digest in own.get("frozen", {}).items():
        if digests.get(name) != digest:
            raise ValueError(
                f"The frozen parameter {name} has other values than when this state was saved, "
                "which does not hold them; load the same weights first."
            )
    now, then = (
        [len(group["params"]) for group in each] for each in (node.optimizer.param_groups, groups)
    )
    if now != then:
        raise ValueError(
            f"The optimiser's groups hold {now} parameters, and the saved ones {then}; "
            "build it as it was."
        )


def require_same_job(node: Node, own: dict[str, Any]) -> None:
    """Raise ValueError if a state is of a job that this one cannot go on from."""
    if found := _difference(node, own):
        raise ValueError(f"The saved state is of another job: {found}.")


def _is_own_shard(node: Node, own: dict[str, Any]) -> bool:
    if own.get("shard") is None:  # It has the state of the whole model.
        return bool(node.peers.local) or node.shard is None
    return "shards" in own or (
        bool(_sharded(node)) and own["shard"] == torch.distributed.get_rank()
    )


def _difference(node: Node, own: dict[str, Any]) -> str | None:
    """Describe the first fact of a saved state that this job cannot go on from."""
    now, saved = node.facts, own["facts"]
    free = {"survive", _OUTER, _ORDER, *(OF_THE_GOSSIP if node.peers.elastic else ())}
    free |= {"the job's name"} - saved.keys()  # which older states lack
    if own["version"] < 4:  # These also list the buffers that are not saved.
        free |= {key for key in saved.keys() - now.keys() if key.startswith("the buffer ")}
    if _changed(node, own, _ALGORITHM):
        free |= conversion.free_facts(saved[_ALGORITHM][0], now[_ALGORITHM][0])
    here, there = ({k: v for k, v in it.items() if k not in free} for it in (now, saved))
    orders = [[key for key in it if key.startswith("the parameter ")] for it in (here, there)]
    reordered = (
        "the model lists its parameters in another order" if orders[0] != orders[1] else None
    )
    return Facts(here).difference(there, "now", "in the saved state") or reordered


def _changed(node: Node, own: dict[str, Any], subject: str) -> bool:
    now, saved = node.facts.get(subject), own["facts"].get(subject)
    return bool(now and saved and now[0] != saved[0])


def standing(own: dict[str, Any], nodes: int) -> Standing:
    """Return where a saved model stands. Unless it says otherwise, all nodes were with it."""
    rounds = own["rounds"]
    work, members = own.get("work", rounds * nodes), frozenset(own.get("company", range(nodes)))
    return Standing(
        rounds, work, own["rank"], members, own.get("term", 0), lineage=own.get("lineage", "")
    )


@torch.no_grad()
def restore(node: Node, own: dict[str, Any], parts: Composed, *, with_optimizer: bool) -> Position:
    """Load the model, and return a position from which some algorithm can go on.

    The wrapped optimiser has been loaded, from the same file if it was saved ``with_optimizer``.
    """
    names = {plain_name(name): name for name in node.model.state_dict()}
    model = {names[plain_name(name)]: values for name, values in own["model"].items()}
    for name, buffer in node.buffers.items():  # It may have grown.
        if names.get(name) in model:
            refill(buffer, model[names[name]])
    for name, it in node.model.state_dict(keep_vars=True).items():
        if (
            isinstance(it, Parameter)
            and is_mapped(model.get(name))
            and it.shape == model[name].shape
        ):
            model[name] = copy(it, model[name])
    node.model.load_state_dict(in_memory(model), strict=False)
    for tensor, values in zip(_others(node).values(), own["parameters"], strict=True):
        copy(tensor, values)
    restore_untrained(node, own, node.frozen.tensors.keys() - node.view.local)
    view, name = node.view, own["facts"][_ALGORITHM][0]
    if with_optimizer:
        view.row.find_iterates()
    else:
        view.row.restart()
    view.row.remainder = None
    saved = _saved_state(node, own, parts)
    remainder = saved.entries(REMAINDER, view.placements, view.allocate, 1).get(REMAINDER)
    view.row.take_remainder(remainder)
    saved = saved.without(REMAINDER)
    other = _changed(node, own, _ALGORITHM) or _changed(node, own, _OUTER)
    recoded = _changed(node, own, "survive") and Composed.of(node.algorithm).codec
    if other or recoded or not saved.cut_as(view.placements):
        state = conversion.converted(saved, name, parts, view)
    else:
        state = saved.moved(view.placements, view.allocate)
    if _changed(node, own, _ALGORITHM):
        node.saved_with = name
        logger.warning("The job goes on with %s, in place of %s.", node.algorithm.name, name)
    return Position(own["rounds"], own["bytes_sent"], state)


def _saved_state(node: Node, own: dict[str, Any], parts: Composed) -> SpreadState:
    """Return the algorithm's state of the whole site, as it was kept."""
    view, fragments = node.view, conversion.keys_of(own["facts"][_ALGORITHM][0])["fragments"]

    def state(saved: dict[str, Any]) -> State:
        found = parts.migrated(saved["algorithm"]) if saved["version"] == 1 else saved["algorithm"]
        return found | ({} if (it := saved.get("remainder")) is None else {REMAINDER: it})

    def kept(saved: dict[str, Any], boxes: dict[str, Any]) -> list[Any]:
        """Return the boxes, the state's columns if it was dealt, and whether it was by shard."""
        found = saved.get("layout", {"boxes": boxes, "columns": None})
        return [found["boxes"], found["columns"], saved.get("shard") is not None]

    def placement(boxes: dict[str, Any], runs: Any, apart: bool) -> Placement:
        (held,), whole = view.shares(view.distinct, [boxes]), Share.whole(view.width(view.distinct))
        if own["version"] < 4 and view.weights.shape != view.row.shape:
            return Placement(view.with_ties(), None)  # Tied parameters each had their columns.
        if runs is not None:
            return Placement(held, Share.of_runs(runs))
        if apart or not node.peers.local:
            return Placement(held, None)
        return Placement(held if own["version"] > 4 else whole, whole)

    if "shards" in own:  # Each rank has read the files of all that the site then had.
        holdings = [
            Holding(rank, placement(*kept(it, {})), state(it))
            for it in own["shards"]
            for rank in range(view.ranks.size)
        ]
        return SpreadState(view.ranks, holdings, view.width(view.distinct), fragments)
    mine = kept(own, view.boxes[view.ranks.rank])
    said = share(view.ranks, "the shards", mine).values() if mine[0] else [mine] * view.ranks.size
    return view.spread_state(state(own), [placement(*it) for it in said], fragments)


def restore_shared(node: Node, *saved: dict[str, Any]) -> None:
    """Take up what a job has in common: who has joined it, and how far it has read its data."""
    elastic = node.peers if isinstance(node.peers, ElasticPeers) else None
    for own in saved:
        if elastic and own.get("roster"):
            elastic.recall(msgspec.convert(own["roster"], Roster))
        for data, lanes in own.get("positions", {}).items():
            known = node.positions.setdefault(data, list(lanes))
            known[:] = map(max, known, lanes) if elastic else lanes
            if elastic:
                elastic.drawn(data, dict(enumerate(known)))


def restore_untrained(node: Node, own: dict[str, Any], names: Collection[str]) -> None:
    """Load some of the parameters that are not gossiped, if they were saved."""
    tensors = node.frozen.tensors
    for name, values in own.get("untrained", {}).items():
        if name in names:
            copy(tensors[name], values)


def key(node: Node) -> str:
    """Return a key of its own for each rank whose state is not that of its site's other ranks."""
    return f"gossip-{torch.distributed.get_rank()}" if _sharded(node) else "gossip"


def _sharded(node: Node) -> list[Tensor]:
    return [p for p in node.view.weights.parameters if is_sharded(p)]


def _model_state(node: Node) -> dict[str, Any]:
    """Return the model's state, without untrained and sharded parameters."""
    unsaved = set(map(id, node.frozen.tensors.values()))
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in node.model.state_dict(keep_vars=True).items()
        if id(value) not in unsaved and not is_sharded(value)
    }


def _ties(node: Node) -> dict[str, str]:
    """Return each further name of a parameter, with its first."""
    first: dict[Tensor, str] = {}
    named = ((plain_name(k), p) for k, p in node.model.named_parameters(remove_duplicate=False))
    return {name: first[p] for name, p in named if first.setdefault(p, name) != name}


def _others(node: Node) -> Tensors:
    """Return this rank's part of the trained parameters that are sharded or outside the model."""
    known = set(node.model.parameters())
    return {k: local(p) for k, p in node.view.trained.items() if is_sharded(p) or p not in known}
