"""The mean of the nodes' models, and their distance from it."""

import math
from collections.abc import Callable
from typing import Literal

import torch

from eigengossip.algorithms.rows import widened
from eigengossip.core.tensors import CPU, norm, pieces
from eigengossip.runtime.node import Node
from eigengossip.runtime.row import local, refill
from eigengossip.runtime.shards.spread import Spread
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.means import Means
from eigengossip.runtime.transport.peers import Peers

PURPOSE = "the averaging of the model"


@torch.no_grad()
def backup(node: Node) -> Callable[[], None]:
    """Copy the parameters and buffers to the host, and return what puts them back."""
    buffers = {name: it.to(CPU, copy=True) for name, it in node.buffers.items()}
    parameters = [(p, local(p).to(CPU, copy=True)) for p in node.row.parameters]

    @torch.no_grad()
    def restore() -> None:
        node.view.reshard()
        for parameter, values in parameters:
            local(parameter).copy_(values)
        for name, buffer in node.buffers.items():
            if name in buffers:
                refill(buffer, buffers[name])

    return restore


def average(row: Spread, means: Means, *, keep: bool = True) -> float:
    """Return a row's squared distance from the nodes' mean, which it takes if it is to ``keep``."""
    squares = 0.0
    for columns in means.batches(row.width, max(4, row.dtype.itemsize)):
        mean = means(x := widened(row[columns]))
        squares += norm(map(torch.sub, pieces([x]), pieces([mean])), exact=True) ** 2
        if keep:
            row[columns] = mean
    return squares


@torch.no_grad()
def all_reduce(node: Node, present: Peers, wanted: Literal["mean", "error"]) -> float:
    """Give a node the mean model, or return the consensus error.

    Nodes that lag may meet with different wishes, and then all take part in both. The mean includes
    floating-point buffers, if they have one shape on all nodes.
    """
    floating = {name: it for name, it in node.buffers.items() if it.is_floating_point()}
    shapes = {name: list(it.shape) for name, it in floating.items()}
    said = collectives.share(present, PURPOSE, [wanted, shapes]).values()
    asked, means = {it for it, _ in said}, Means(present, PURPOSE)
    own = average(node.view.spread(node.view.distinct), means, keep=wanted == "mean")
    buffers = [floating[k] for k in shapes if all(it.get(k) == shapes[k] for _, it in said)]
    if "mean" in asked and buffers:
        flat = widened(torch.cat([buffer.flatten().to(node.row.device) for buffer in buffers]))
        found = torch.where(flat.isfinite(), means(flat), flat)  # Masks hold -inf.
        if wanted == "mean":
            sizes = [buffer.numel() for buffer in buffers]
            for buffer, values in zip(buffers, found.split(sizes), strict=True):
                buffer.copy_(values.view(buffer.shape))
    if "error" not in asked:
        return math.nan
    nodes = collectives.share(present, "the consensus error", own)
    return sum(nodes.values()) / len(nodes)
