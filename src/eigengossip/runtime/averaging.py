"""The mean of the nodes' models, and their distance from it."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eigengossip.runtime.node import Node
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers

PURPOSE = "the averaging of the model"


@torch.no_grad()
def take_mean(node: Node, present: Peers) -> Callable[[], None]:
    """Give a node the mean parameters and floating-point buffers, and return what undoes that."""
    model, own = node.model, node.row.clone()
    kept = [buffer.clone() for buffer in model.buffers()]
    mean, buffers, _ = _met(node, present, own, "mean")
    for buffer, values in buffers:
        buffer.copy_(values.view(buffer.shape))
    node.set_parameters(mean)

    @torch.no_grad()
    def undo() -> None:
        node.set_parameters(own)
        for buffer, values in zip(model.buffers(), kept, strict=True):
            buffer.copy_(values)

    return undo


@torch.no_grad()
def consensus_error(node: Node, present: Peers) -> float:
    """Return the mean over nodes of the squared distance from their mean."""
    return _met(node, present, node.row.clone(), "error")[2]


def _met(
    node: Node, present: Peers, x: Tensor, wanted: str
) -> tuple[Tensor, list[tuple[Tensor, Tensor]], float]:
    """Return the mean, and as far as any node wants them, each buffer's and the consensus error.

    Nodes that lag may meet in different calls, and must then all take the same part.
    """
    asked = (
        {*collectives.share(present, PURPOSE, wanted).values()} if node.peers.elastic else {wanted}
    )
    mean_of = partial(collectives.mean, present, PURPOSE)
    mean, pairs, error = mean_of(x), [], math.nan
    if "mean" in asked and (
        buffers := [it for it in node.model.buffers() if it.is_floating_point()]
    ):
        flat = torch.cat([buffer.flatten().to(x.device) for buffer in buffers])
        means = torch.where(flat.isfinite(), mean_of(flat), flat)  # Masks hold -inf.
        pairs = list(zip(buffers, means.split([it.numel() for it in buffers]), strict=True))
    if "error" in asked:
        difference = mean.sub_(x) if wanted == "error" else mean - x  # It spares a copy.
        own = float(difference.abs().double().square_().sum())
        nodes = collectives.share(present, "the consensus error", own)
        sharded = node.peers.local and node.row.shards
        parts = collectives.share_by_name(node.peers, "its sum", own) if sharded else nodes
        error = sum(parts.values()) / len(nodes)
    return mean, pairs, error
