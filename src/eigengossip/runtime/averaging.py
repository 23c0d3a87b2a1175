"""The mean of the nodes' models, and their distance from it."""

from collections.abc import Callable
from functools import partial

import torch

from eigengossip.runtime.node import Node
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers

PURPOSE = "the averaging of the model"


@torch.no_grad()
def take_mean(node: Node, present: Peers) -> Callable[[], None]:
    """Give a node the mean parameters and floating-point buffers, and return what undoes that."""
    mean_of, model = partial(collectives.mean, present, PURPOSE), node.model
    own, kept = node.row.clone(), [buffer.clone() for buffer in model.buffers()]
    mean = mean_of(own)
    if buffers := [buffer for buffer in model.buffers() if buffer.is_floating_point()]:
        flat = torch.cat([buffer.flatten().to(own.device) for buffer in buffers])
        means = torch.where(flat.isfinite(), mean_of(flat), flat)  # Masks hold -inf.
        for buffer, part in zip(buffers, means.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(part.view(buffer.shape))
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
    x = node.row.clone()
    own = float(collectives.mean(present, PURPOSE, x).sub_(x).abs().double().square().sum())
    nodes = collectives.share(present, "the consensus error", own)
    if node.peers.local and node.row.shards:
        return sum(collectives.share_by_name(node.peers, "its sum", own).values()) / len(nodes)
    return sum(nodes.values()) / len(nodes)
