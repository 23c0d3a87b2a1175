"""A site's checkpoint, for a rank that holds another part of the model than it did then."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eigengossip.runtime.checkpoints import file, snapshot
from eigengossip.runtime.node import Node
from eigengossip.runtime.row import TensorRow, is_sharded, local, plain_name
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.shards.spread import Spread
from eigengossip.runtime.wrapped.optimizers import has_zero, parameters_of


def saved_ranks(document: dict[str, Any]) -> int | None:
    """Return how many ranks the site had that wrote a file, if that says so."""
    return document["optimizer"]["gossip"].get("layout", {}).get("ranks")


def resharded(path: Path, document: dict[str, Any], node: Node) -> dict[str, Any]:
    """Return what this rank would have saved, from the files of all that the site then had."""
    own, view = document["optimizer"]["gossip"], node.view
    if not (node.peers.local and (ranks := saved_ranks(document))):
        return document
    boxes, layout = view.boxes[view.ranks.rank], snapshot.layout(node)
    regrouped = ranks != view.ranks.size and has_zero(node.optimizer)
    if own["layout"]["sharding"] == layout["sharding"] and not regrouped:
        return document
    snapshot.require_same_job(node, own)
    saved = [file.read(_of_rank(path, rank, ranks))["optimizer"] for rank in range(ranks)]
    shards, named = [it["gossip"] for it in saved], view.named

    def assembled(name: str, tensors: Sequence[Tensor]) -> Tensor:
        """Return a tensor that is sharded as a parameter now is, from each saved rank's part."""
        like, box = named[name], boxes.get(name)
        then = [it["layout"]["boxes"].get(name) for it in shards]
        if box is None and then[0] is None:
            return tensors[0]
        source = Spread.of_boxes(like.shape, tensors, then)
        found = torch.empty_like(like, dtype=source.dtype, requires_grad=False)
        source.copy_to(TensorRow([found]), [Share.of([like.shape], [box])])
        return found

    values = [_parameters(it) for it in shards]
    found = {name: local(assembled(name, [it[name] for it in values])) for name in values[0]}
    own = shards[0] | {
        "model": _model(node, shards[0]["model"], found),
        "parameters": [found[name] for name in layout["parameters"]],
        "untrained": {name: found[name] for name in shards[0]["untrained"]},
        "frozen": {},  # These digests are of shards. The sites have compared the full tensors.
        "layout": layout,
        "shards": shards,
    }
    names, state = {p: name for name, p in named.items()}, {}
    parameters = parameters_of(node.optimizer)
    for k, first in saved[0]["state"].items():
        state[k] = dict(first)
        for key, value in first.items():
            if torch.is_tensor(value) and value.shape == parameters[k].shape:
                held = [it["state"].get(k, first)[key] for it in saved]
                state[k][key] = assembled(names[parameters[k]], held)
            elif is_sharded(value):
                raise ValueError(
                    f"The optimiser's {key} has another shape than its parameter, and cannot be "
                    f"sharded anew; resume {path.parent.parent} on {ranks} ranks."
                )
    first, *rest = saved[0]["param_groups"]
    groups = [first | {snapshot.key(node): (own,)}, *rest]
    optimizer = saved[0] | {"state": state, "param_groups": groups, "gossip": own}
    return document | {"optimizer": optimizer}


def _of_rank(path: Path, rank: int, ranks: int) -> Path:
    folder = path.parent.with_name(f"rank-{rank}")
    for found in (folder / path.with_suffix(it).name for it in (".pt", ".partial")):
        if found.exists():
            return found
    raise file.DamagedError(
        f"{path} was saved by {ranks} ranks that were sharded otherwise, so each rank needs all "
        f"their files, and {folder} lacks its own"
    )


def _parameters(own: dict[str, Any]) -> dict[str, Tensor]:
    """Return what a rank has saved of each parameter."""
    named = {plain_name(name): it for name, it in own["model"].items()}
    trained = {k: it for k, it in named.items() if f"the parameter {k}" in own["facts"]}
    others = zip(own["layout"]["parameters"], own["parameters"], strict=True)
    return trained | dict(others) | own["untrained"]


def _model(node: Node, saved: dict[str, Any], found: dict[str, Tensor]) -> dict[str, Any]:
    """Return the entries of the model's state that are not sharded now."""
    state = node.model.state_dict(keep_vars=True)
    plain = {plain_name(name) for name, it in state.items() if not is_sharded(it)}
    entries = {plain_name(name): it for name, it in saved.items()} | found
    return {name: it for name, it in entries.items() if name in plain}
