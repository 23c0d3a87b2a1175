"""What a node adds to its optimiser's ``state_dict``, and how it takes that up again."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.rows import State
from eigengossip.runtime import conversion
from eigengossip.runtime.network.thread import logger
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.protocol.standing import Standing
from eigengossip.runtime.row import is_sharded, local, plain_name, refill
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.peers import SitePeers

FORMAT = "eigengossip.optimizer"
VERSION = 4
_OF_THE_GOSSIP = "the topology", "the seed of the gossip"  # Any elastic node can use any state.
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
        "parameters": _others(node),
        "untrained": {k: local(p) for k, p in node.frozen.tensors.items() if k not in unchanged},
        "frozen": unchanged,
        "remainder": node.row.remainder,
    }
    if isinstance(peers, ElasticPeers):
        it = peers.standing
        own |= {
            "work": it.work,
            "company": sorted(it.members),
            "term": it.term,
            "lineage": it.lineage,
        }
    elif isinstance(peers, SitePeers):
        own["lineage"] = peers.lineage
    return own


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
    if own.get("shard") != node.shard:
        raise ValueError(
            "This state is of another shard of the model; shard it as it was on all nodes, and let "
            "each rank save its own state, as save_checkpoint and torch.distributed.checkpoint do."
        )
    if found := _difference(node, own):
        raise ValueError(f"The saved state is of another job: {found}.")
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


def _difference(node: Node, own: dict[str, Any]) -> str | None:
    """Describe the first fact of a saved state that this job cannot go on from."""
    now, saved = node.facts, own["facts"]
    free = {"survive", _OUTER, _ORDER, *(_OF_THE_GOSSIP if node.peers.elastic else ())}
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
    node.model.load_state_dict(model, strict=False)
    for tensor, values in zip(_others(node), own["parameters"], strict=True):
        tensor.copy_(values)
    restore_untrained(node, own, node.frozen.tensors.keys() - node.view.local)
    row, name = node.row, own["facts"][_ALGORITHM][0]
    if with_optimizer:
        row.find_iterates()
    else:
        row.restart()
    row.take_remainder(None if own.get("remainder") is None else own["remainder"].clone())
    state = {key: rows.to(row.device, copy=True) for key, rows in own["algorithm"].items()}
    state = parts.migrated(state) if own["version"] == 1 else state
    # Before version 4, parameters that share their memory each had their columns.
    then = node.view.weights if own["version"] < 4 and node.view.weights.shape != row.shape else row
    other = _changed(node, own, _ALGORITHM) or _changed(node, own, _OUTER)
    recoded = _changed(node, own, "survive") and Composed.of(node.algorithm).codec
    if other or recoded or then is not row:
        state = conversion.converted(state, name, parts, then, row)
    if _changed(node, own, _ALGORITHM):
        node.saved_with = name
        logger.warning("The job goes on with %s, in place of %s.", node.algorithm.name, name)
    return Position(own["rounds"], own["bytes_sent"], state)


def restore_untrained(node: Node, own: dict[str, Any], names: Collection[str]) -> None:
    """Load some of the parameters that are not gossiped, if they were saved."""
    tensors = node.frozen.tensors
    for name, values in own.get("untrained", {}).items():
        if name in names:
            local(tensors[name]).copy_(values)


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


def _others(node: Node) -> list[Tensor]:
    """Return this rank's part of the trained parameters that are sharded or outside the model."""
    known = set(node.model.parameters())
    return [local(p) for p in node.view.weights.parameters if is_sharded(p) or p not in known]
