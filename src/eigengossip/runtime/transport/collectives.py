"""What all ranks do together, made of transfers, so that a fault names its rank.

Nodes that are not all connected pass values up their tree and then down. If one is lost meanwhile,
the parts that it leaves each end with a result of their own.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.transport.peers import Peers, Transfer
from eigengossip.runtime.transport.tree import Tree

_MOST_BYTES = 2**26  # of a value that is shared


def share(peers: Peers, purpose: str, value: Any = None) -> dict[int, Any]:
    """Return each living node's value, in order. Values travel as JSON, never pickled."""
    return {node: values[0] for node, values in _shared(peers, purpose, value).items()}


def share_by_name(peers: Peers, purpose: str, value: Any) -> dict[str, Any]:
    """Return the value of every rank, even where a node has several, by what messages call it."""
    return {
        (f"rank {rank} of " if len(values) > 1 else "") + f"{peers.kind} {node}": each
        for node, values in _shared(peers, purpose, value).items()
        for rank, each in enumerate(values)
    }


def broadcast(peers: Peers, purpose: str, tensors: Iterable[Tensor]) -> None:
    """Give all nodes the values of node 0."""
    tensors = list(tensors)
    travelling = [_travelling(peers, tensor) for tensor in tensors]
    if peers.replicas:
        broadcast(peers.replicas, purpose, travelling)
    _down(peers, purpose, travelling)
    for tensor, values in zip(tensors, travelling, strict=True):
        tensor.copy_(values)


def gather(peers: Peers, purpose: str, rows: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the living nodes' rows, stacked, on the lowest of them, and None on the others."""
    held = {peers.rank: [_travelling(peers, row) for row in rows]}
    tree = Tree(dict.fromkeys(range(1, peers.size), 0)) if peers.all_connected else peers.tree
    inboxes = {}
    for child in tree.children(peers.rank):
        held |= {node: list(map(torch.clone, held[peers.rank])) for node in tree.below(child)}
        inboxes[child] = [row for node in tree.below(child) for row in held[node]]
    peers.swap(purpose, {}, inboxes)
    if (parent := tree.parents.get(peers.rank)) is not None and parent not in peers.lost:
        peers.swap(
            purpose, {parent: [row for node in tree.below(peers.rank) for row in held[node]]}, {}
        )
        return None
    missing = {node for child in peers.lost & inboxes.keys() for node in tree.below(child)}
    stacks = zip(*(held[node] for node in sorted(held.keys() - missing)), strict=True)
    return [torch.cat(stack).to(row.device) for stack, row in zip(stacks, rows, strict=True)]


def sliced(peers: Peers, tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    """Return the parts of some tensors that each node averages in `all_reduce`."""
    parts = [tensor.view(-1).tensor_split(peers.size) for tensor in tensors]
    return {node: [each[node] for each in parts] for node in range(peers.size)}


def all_reduce(peers: Peers, tensors: Sequence[Tensor], first: Transfer) -> None:
    """Set tensors to their means over all nodes, with the same bits on each.

    Each node averages one slice and hands it out. That is a ring all-reduce's bytes, in two steps
    rather than ``2 (n - 1)``. ``first`` expects this node's part of `sliced` from every other.
    """
    theirs = sliced(peers, tensors)
    own = theirs.pop(peers.rank)
    # No rank can return a slice before it has received it whole, so these receives may wait.
    second = peers.expect(first.purpose, theirs, first.tag)
    peers.finish(peers.send(first, theirs))
    for count, rank in enumerate(peers.others, start=2):
        for part, received in zip(own, first.inboxes[rank], strict=True):
            part.lerp_(received, 1 / count)
    peers.finish(peers.send(second, dict.fromkeys(peers.others, own)))


def mean(peers: Peers, purpose: str, x: Tensor) -> Tensor:
    """Return the mean of a flat tensor over the living nodes."""
    total = _travelling(peers, x).clone()
    if peers.all_connected:
        (part,) = sliced(peers, [total])[peers.rank]
        inboxes = {rank: [torch.empty_like(part)] for rank in peers.others}
        all_reduce(peers, [total], peers.expect(purpose, inboxes))
        return total.to(x.device)
    tree, count = peers.tree, 1
    means = {child: [torch.empty_like(total)] for child in tree.children(peers.rank)}
    peers.swap(purpose, {}, means)
    for child in sorted(means.keys() - peers.lost):
        count += (below := len(tree.below(child)))
        total.lerp_(means[child][0], below / count)
    peers.swap(purpose, dict.fromkeys(tree.above(peers.rank), (total,)), {})
    _down(peers, purpose, [total])
    return total.to(x.device)


def _down(peers: Peers, purpose: str, tensors: list[Tensor]) -> None:
    peers.swap(purpose, {}, dict.fromkeys(peers.tree.above(peers.rank), tensors))
    peers.swap(purpose, dict.fromkeys(peers.tree.children(peers.rank), tensors), {})


def _shared(peers: Peers, purpose: str, value: Any) -> dict[int, list[Any]]:
    """Return the values of each node's ranks."""
    own = list(share(peers.local, purpose, value).values()) if peers.local else [value]
    known = [[peers.rank, json.loads(json.dumps(own))]]
    with peers.meeting(purpose) as present:
        if present.all_connected:
            known += map(list, _swap_values(present, purpose, own, *[present.others] * 2).items())
        else:
            children, parent = present.tree.children(peers.rank), present.tree.above(peers.rank)
            for below in _swap_values(present, purpose, None, [], children).values():
                known += below
            _swap_values(present, purpose, known, parent, [])
            known = next(iter(_swap_values(present, purpose, None, [], parent).values()), known)
            _swap_values(present, purpose, known, children, [])
    return dict(sorted(known))


def _swap_values(
    peers: Peers, purpose: str, value: Any, receivers: list[int], senders: list[int]
) -> dict[int, Any]:
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    text, length = text.to(peers.device), torch.tensor([len(text)], device=peers.device)
    lengths = {node: [torch.empty_like(length)] for node in senders}
    peers.swap(purpose, {node: [length] for node in receivers}, lengths)
    sizes = {node: int(lengths[node][0]) for node in senders if node not in peers.lost}
    for node, size in sizes.items():
        if not 0 < size <= _MOST_BYTES:
            said = f"In {purpose}, {peers.kind} {node} announces {size:,} bytes"
            raise PeerError(f"{said}, which no real one would; check what runs there.", [node])
    texts = {node: [text.new_empty(size)] for node, size in sizes.items()}
    peers.swap(purpose, {node: [text] for node in receivers}, texts)
    living = [node for node in texts if node not in peers.lost]
    return {node: json.loads(texts[node][0].cpu().numpy().tobytes()) for node in living}


def _travelling(peers: Peers, tensor: Tensor) -> Tensor:
    return tensor.detach().to(peers.device).contiguous()
