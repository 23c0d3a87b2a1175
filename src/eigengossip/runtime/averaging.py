"""The mean of the nodes' models, and their distance from it."""

import math
from collections.abc import Callable
from functools import partial

import torch

from eigengossip.algorithms.rows import widened
from eigengossip.core.tensors import CPU
from eigengossip.runtime.node import Node
from eigengossip.runtime.row import refill
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers

PURPOSE = "the averaging of the model"


@torch.no_grad()
def take_mean(node: Node, present: Peers) -> Callable[[], None]:
    """Give a node the mean parameters and floating-point buffers, and return what undoes that."""
    weights, kept = node.view.weights, {k: it.to(CPU, copy=True) for k, it in node.buffers.items()}
    own = torch.empty(weights.shape, dtype=weights.dtype)
    for columns in weights.chunks():
        own[:, columns] = weights[:, columns]

    @torch.no_grad()
    def undo() -> None:
        node.view.reshard()
        for columns in weights.chunks():
            weights[:, columns] = own[:, columns]
        for name, buffer in node.buffers.items():
            if name in kept:
                refill(buffer, kept[name])

    try:
        _meet(node, present, "mean")
    except BaseException:
        undo()
        raise
    return undo


@torch.no_grad()
def consensus_error(node: Node, present: Peers) -> float:
    """Return the mean over nodes of the squared distance from their mean."""
    return _meet(node, present, "error")


def _meet(node: Node, present: Peers, wanted: str) -> float:
    """Take the mean or return the consensus error, a chunk at a time.

    Nodes that lag may meet in different calls, and must then all take the same part. A buffer whose
    shape differs between the nodes has no mean.
    """
    floating = {name: it for name, it in node.buffers.items() if it.is_floating_point()}
    shapes = {name: list(it.shape) for name, it in floating.items()}
    said = collectives.share(present, PURPOSE, [wanted, shapes]).values()
    asked, mean_of = {it for it, _ in said}, partial(collectives.mean, present, PURPOSE)
    row, own = node.view.plain_row(), 0.0
    for columns in row.chunks():
        mean = mean_of(x := widened(row[:, columns]))
        if "error" in asked:
            own += float(x.sub_(mean).abs().double().square_().sum())
        if wanted == "mean":
            row[:, columns] = mean
    buffers = [floating[k] for k in shapes if all(it.get(k) == shapes[k] for _, it in said)]
    if "mean" in asked and buffers:
        flat = widened(torch.cat([buffer.flatten().to(row.device) for buffer in buffers]))
        means = torch.where(flat.isfinite(), mean_of(flat), flat)  # Masks hold -inf.
        if wanted == "mean":
            sizes = [buffer.numel() for buffer in buffers]
            for buffer, values in zip(buffers, means.split(sizes), strict=True):
                buffer.copy_(values.view(buffer.shape))
    if "error" not in asked:
        return math.nan
    nodes = collectives.share(present, "the consensus error", own)
    sharded = node.peers.local and row.shards
    parts = collectives.share_by_name(node.peers, "its sum", own) if sharded else nodes
    return sum(parts.values()) / len(nodes)
