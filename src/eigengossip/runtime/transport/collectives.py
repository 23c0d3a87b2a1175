"""What all ranks do together, made of transfers, so that a fault names its rank."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from eigengossip.runtime.transport.peers import PeerError, Peers, Transfer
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
    held, tree = {peers.rank: [_travelling(peers, row) for row in rows]}, peers.tree
    if peers.kind == "rank":  # All are neighbours, and some may be lost.
        living = list(share(peers, purpose))
        tree = Tree(dict.fromkeys(living[1:], living[0]))
    inboxes = {}
    for child in tree.children(peers.rank):
        held |= {node: list(map(torch.empty_like, held[peers.rank])) for node in tree.below(child)}
        inboxes[child] = [row for node in tree.below(child) for row in held[node]]
    peers.swap(purpose, {}, inboxes)
    if (parent := tree.parents.get(peers.rank)) is not None:
        peers.swap(
            purpose, {parent: [row for node in tree.below(peers.rank) for row in held[node]]}, {}
        )
        return None
    stacks = zip(*(held[node] for node in sorted(held.keys() - peers.lost)), strict=True)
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


def mean(peers: Peers, purpose: str, x: Tensor, *, survive: bool) -> Tensor:
    """Return the mean of a flat tensor over the living nodes.

    To ``survive``, no rank may answer for a slice, so each collects the others' tensors in turn.
    """
    total = _travelling(peers, x).clone()
    if survive:
        own, inbox, count = total.clone(), torch.empty_like(total), 1
        for shift in range(1, peers.size):
            receiver, sender = (peers.rank + shift) % peers.size, (peers.rank - shift) % peers.size
            peers.swap(purpose, {receiver: [own]}, {sender: [inbox]})
            if sender in peers.lost:
                inbox = torch.empty_like(total)  # A frozen rank may yet write to the old one.
            else:
                total.lerp_(inbox, 1 / (count := count + 1))
    elif peers.kind == "rank":
        (part,) = sliced(peers, [total])[peers.rank]
        inboxes = {rank: [torch.empty_like(part)] for rank in peers.others}
        all_reduce(peers, [total], peers.expect(purpose, inboxes))
    else:
        tree, count = peers.tree, 1
        peers.swap(
            purpose, {}, means := {k: [torch.empty_like(total)] for k in tree.children(peers.rank)}
        )
        for child, (theirs,) in means.items():
            count += (below := len(tree.below(child)))
            total.lerp_(theirs, below / count)
        if peers.rank:
            peers.swap(purpose, {tree.parents[peers.rank]: [total]}, {})
        _down(peers, purpose, [total])
    return total.to(x.device)


def _down(peers: Peers, purpose: str, tensors: list[Tensor]) -> None:
    if peers.rank:
        peers.swap(purpose, {}, {peers.tree.parents[peers.rank]: tensors})
    peers.swap(purpose, dict.fromkeys(peers.tree.children(peers.rank), tensors), {})


def _shared(peers: Peers, purpose: str, value: Any) -> dict[int, list[Any]]:
    """Return the values of each node's ranks. Sites pass them up their tree, and then down."""
    own = list(share(peers.local, purpose, value).values()) if peers.local else [value]
    if peers.kind == "rank":
        found = _swap_values(peers, purpose, own, peers.others, peers.others)
        return dict(sorted((found | {peers.rank: json.loads(json.dumps(own))}).items()))
    children, known = peers.tree.children(peers.rank), [[peers.rank, own]]
    for below in _swap_values(peers, purpose, None, [], children).values():
        known += below
    if peers.rank:
        parent = [peers.tree.parents[peers.rank]]
        _swap_values(peers, purpose, known, parent, [])
        (known,) = _swap_values(peers, purpose, None, [], parent).values()
    _swap_values(peers, purpose, known, children, [])
    return dict(sorted(known))  # type: ignore[arg-type]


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
