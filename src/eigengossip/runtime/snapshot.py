"""What a node adds to its optimiser's ``state_dict``, and how it takes that up again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eigengossip.algorithms.rows import State
from eigengossip.runtime.membership.admission import plain_name
from eigengossip.runtime.node import Node
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.protocol.standing import Standing
from eigengossip.runtime.row import is_sharded, local
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.sites.peers import SitePeers

FORMAT = "eigengossip.optimizer"
VERSION = 3
_OF_THE_GOSSIP = "the topology", "the seed of the gossip"  # Any elastic node can use any state.


class Position(NamedTuple):
    """How far a rank has come, with the state of its algorithm."""

    rounds: int
    bytes_sent: int
    algorithm: State


def snapshot(node: Node, position: Position) -> dict[str, Any]:
    """Return the wrapped optimiser's ``state_dict`` with the node's own under ``gossip``.

    ``torch.distributed.checkpoint`` keeps the groups and nothing beside them, so the first group
    refers to the same. There it is in a tuple, which is stored whole, whatever its shapes.
    """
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
    plain = node.optimizer.state_dict()
    first, *groups = plain["param_groups"]
    return plain | {"param_groups": [first | {_key(node): (own,)}, *groups], "gossip": own}


def checked(node: Node, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return the node's own part of a state, or raise ValueError if that does not fit."""
    first: dict[str, Any] = next(iter(state_dict.get("param_groups", ())), {})
    own = state_dict.get("gossip") or first.get(_key(node), [{}])[0]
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
    free = {"survive", *(_OF_THE_GOSSIP if node.peers.elastic else ())}
    free |= {"the outer rule", "the job's name"} - own["facts"].keys()  # which older states lack
    facts, saved = (
        {k: v for k, v in it.items() if k not in free} for it in (node.facts, own["facts"])
    )
    if found := Facts(facts).difference(saved, "now", "in the saved state"):
        raise ValueError(f"The saved state is of another job: {found}.")
    digests = node.frozen.digests()
    for name, digest in own.get("frozen", {}).items():
        if digests.get(name) != digest:
            raise ValueError(
                f"The frozen parameter {name} has other values than when this state was saved, "
                "which does not hold them; load the same weights first."
            )
    now, then = (
        [len(group["params"]) for group in groups]
        for groups in (node.optimizer.param_groups, state_dict["param_groups"])
    )
    if now != then:
        raise ValueError(
            f"The optimiser's groups hold {now} parameters, and the saved ones {then}; "
            "build it as it was."
        )
    return own


def standing(own: dict[str, Any], nodes: int) -> Standing:
    """Return where a saved model stands. Unless it says otherwise, all nodes were with it."""
    rounds = own["rounds"]
    work, members = own.get("work", rounds * nodes), frozenset(own.get("company", range(nodes)))
    return Standing(
        rounds, work, own["rank"], members, own.get("term", 0), lineage=own.get("lineage", "")
    )


def restore_optimizer(node: Node, state_dict: dict[str, Any]) -> None:
    """Load the wrapped optimiser from a `checked` state."""
    groups = [
        {key: value for key, value in group.items() if key.partition("-")[0] != "gossip"}
        for group in state_dict["param_groups"]
    ]
    plain = {key: value for key, value in state_dict.items() if key != "gossip"}
    node.optimizer.load_state_dict(plain | {"param_groups": groups})


@torch.no_grad()
def restore_model(node: Node, own: dict[str, Any]) -> Position:
    """Load the model from the node's own part of a state."""
    names = {plain_name(name): name for name in node.model.state_dict()}
    model = {names[plain_name(name)]: values for name, values in own["model"].items()}
    node.model.load_state_dict(model, strict=False)
    for tensor, values in zip(_others(node), own["parameters"], strict=True):
        tensor.copy_(values)
    untrained = node.frozen.tensors
    for name, values in own.get("untrained", {}).items():
        local(untrained[name]).copy_(values)
    state = {key: rows.to(node.row.device, copy=True) for key, rows in own["algorithm"].items()}
    return Position(own["rounds"], own["bytes_sent"], state)


def _key(node: Node) -> str:
    """Return a key of its own for each rank whose state is not that of its site's other ranks."""
    return f"gossip-{torch.distributed.get_rank()}" if _sharded(node) else "gossip"


def _sharded(node: Node) -> list[Tensor]:
    return [p for p in node.row.parameters if is_sharded(p)]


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
    return [local(p) for p in node.row.parameters if is_sharded(p) or p not in known]
