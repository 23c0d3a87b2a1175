"""The mean of the nodes' models, and their distance from it."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eigengossip.algorithms.rows import widened
from eigengossip.runtime.node import Node
from eigengossip.runtime.row import refill
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers

PURPOSE = "the averaging of the model"


@torch.no_grad()
def take_mean(node: Node, present: Peers) -> Callable[[], None]:
    """Give a node the mean parameters and floating-point buffers, and return what undoes that."""
    own, kept = node.view.weights.clone(), {k: it.clone() for k, it in node.buffers.items()}
    mean, buffers, _ = _met(node, present, widened(own), "mean")
    for buffer, values in buffers:
        buffer.copy_(values.view(buffer.shape))
    node.set_parameters(mean)

    @torch.no_grad()
    def undo() -> None:
        node.set_parameters(own)
        for name, buffer in node.buffers.items():
            if name in kept:
                refill(buffer, kept[name])

    return undo


@torch.no_grad()
def consensus_error(node: Node, present: Peers) -> float:
    """Return the mean over nodes of the squared distance from their mean."""
    return _met(node, present, node.view.weights.to(node.row.dtype), "error")[2]


def _met(
    node: Node, present: Peers, x: Tensor, wanted: str
) -> tuple[Tensor, list[tuple[Tensor, Tensor]], float]:
    """Return the mean, and as far as any node wants them, each buffer's and the consensus error.

    Nodes that lag may meet in different calls, and must then all take the same part. A buffer whose
    shape differs between the nodes has no mean.
    """
    floating = {name: it for name, it in node.buffers.items() if it.is_floating_point()}
    shapes = {name: list(it.shape) for name, it in floating.items()}
    said = collectives.share(present, PURPOSE, [wanted, shapes]).values()
    asked, mean_of = {it for it, _ in said}, partial(collectives.mean, present, PURPOSE)
    buffers = [floating[k] for k in shapes if all(it.get(k) == shapes[k] for _, it in said)]
    mean, pairs, error = mean_of(x), [], math.nan
    if "mean" in asked and buffers:
        flat = widened(torch.cat([buffer.flatten().to(x.device) for buffer in buffers]))
        means = torch.where(flat.isfinite(), mean_of(flat), flat)  # Masks hold -inf.
        pairs = list(zip(buffers, means.split([it.numel() for it in buffers]), strict=True))
    if "error" in asked:
        difference = mean.sub_(x) if wanted == "error" else mean - x  # It spares a copy.
        distinct = difference[:, node.view.weights.columns_of(node.row)]
        own = float(distinct.abs().double().square_().sum())
        nodes = collectives.share(present, "the consensus error", own)
        sharded = node.peers.local and node.row.shards
        parts = collectives.share_by_name(node.peers, "its sum", own) if sharded else nodes
        error = sum(parts.values()) / len(nodes)
    return mean, pairs, error
