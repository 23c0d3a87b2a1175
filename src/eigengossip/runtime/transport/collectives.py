"""What all ranks do together, made of transfers, so that a fault names its rank.

Nodes that are not all connected pass values up their tree and then down. If one is lost meanwhile,
the parts that it leaves each end with a result of their own.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eigengossip.algorithms.rows import chunk_size, slices
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.transport.peers import Parcels, Peers
from eigengossip.runtime.transport.tree import Tree

_MOST_BYTES = 2**26  # of a value that is shared
_BATCH_CHUNKS = 2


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


def batches(width: int, bytes_each: int) -> list[slice]:
    """Cut a row in the runs that a collective call takes at once."""
    most = max(1, (_BATCH_CHUNKS * chunk_size(width) + width // 128) * 4 // bytes_each)
    return slices(width, max(1, -(-width // most)))


def broadcast(peers: Peers, purpose: str, row: Any) -> None:
    """Give all nodes the values of node 0's `Spread`, which are those of its first rank."""
    above, below = peers.tree.above(peers.rank), peers.tree.children(peers.rank)
    for columns in batches(row.width, max(4, row.dtype.itemsize)):
        values = [_travelling(peers, row[columns])]
        if (ranks := peers.local) and not above:
            on_host = [values[0].cpu()]
            ranks.swap(purpose, *from_first(ranks, on_host))
            values[0].copy_(on_host[0])
        # Each asks for the next part, or a quick link would pile the model up before a slow one.
        asked = {node: [values[0].new_empty(1)] for node in below}
        peers.swap(purpose, {node: [values[0].new_zeros(1)] for node in above}, asked)
        peers.swap(purpose, {}, dict.fromkeys(above, values))
        peers.swap(purpose, dict.fromkeys(below, values), {})
        row[columns] = values[0]


def from_first(ranks: Peers, tensors: list[Tensor]) -> tuple[Parcels, Parcels]:
    """Return the outboxes and inboxes by which the first rank gives some tensors to all."""
    return ({}, {0: tensors}) if ranks.rank else (dict.fromkeys(ranks.others, tensors), {})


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
