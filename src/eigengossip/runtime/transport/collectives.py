"""Collective calls, built of point-to-point transfers so that an error can name the rank at fault.

Nodes that are not all connected pass values up a spanning tree and then down. If a node is lost
meanwhile, each of the parts that it leaves ends with a result of its own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from eigengossip.algorithms.rows import chunk_size, slices
from eigengossip.core.arrays import Array
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.transport.peers import Peers, Tree

_MOST_BYTES = 2**26  # of a value that is shared
_BATCH_CHUNKS = 2


def share(peers: Peers, purpose: str, value: Any = None) -> dict[int, Any]:
    """Return each living node's value, in order: an all-gather of plain data."""
    return {node: values[0] for node, values in _all_gather(peers, purpose, value).items()}


def share_by_name(peers: Peers, purpose: str, value: Any) -> dict[str, Any]:
    """Return the value of every rank of every node, by names such as "rank 1 of site 0"."""
    return {
        (f"rank {rank} of " if len(values) > 1 else "") + f"{peers.kind} {node}": each
        for node, values in _all_gather(peers, purpose, value).items()
        for rank, each in enumerate(values)
    }


def batches(width: int, bytes_each: int) -> list[slice]:
    """Cut a row in the slices that a collective call takes at once."""
    most = max(1, (_BATCH_CHUNKS * chunk_size(width) + width // 128) * 4 // bytes_each)
    return slices(width, max(1, -(-width // most)))


def broadcast(peers: Peers, purpose: str, row: Any) -> None:
    """Give all nodes the values that a `Spread` has on the first rank of node 0."""
    above, below = peers.tree.above(peers.rank), peers.tree.children(peers.rank)
    for columns in batches(row.width, max(4, row.dtype.itemsize)):
        values = _sendable(peers, row[columns])
        if peers.local and not above:
            ranks, on_host = peers.local, [values.cpu()]
            if ranks.rank:
                ranks.swap(purpose, {}, {0: on_host})
            else:
                ranks.swap(purpose, dict.fromkeys(ranks.others, on_host), {})
            values.copy_(on_host[0])
        # Each asks for the next part, or a quick link would pile the model up before a slow one.
        asked = {node: [values.new_empty(1)] for node in below}
        peers.swap(purpose, {node: [values.new_zeros(1)] for node in above}, asked)
        peers.swap(purpose, {}, dict.fromkeys(above, (values,)))
        peers.swap(purpose, dict.fromkeys(below, (values,)), {})
        row[columns] = values


def gather(peers: Peers, purpose: str, rows: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the living nodes' rows, stacked, on the lowest of them, and None on the others."""
    held = {peers.rank: [_sendable(peers, row) for row in rows]}
    tree = Tree(dict.fromkeys(range(1, peers.size), 0)) if peers.all_connected else peers.tree
    inboxes = {}
    for child in tree.children(peers.rank):
        held |= {node: list(map(torch.clone, held[peers.rank])) for node in tree.below(child)}
        inboxes[child] = [row for node in tree.below(child) for row in held[node]]
    peers.swap(purpose, {}, inboxes)
    if (parent := tree.parents.get(peers.rank)) is not None and parent not in peers.lost:
        outbox = [row for node in tree.below(peers.rank) for row in held[node]]
        peers.swap(purpose, {parent: outbox}, {})
        return None
    missing = {node for child in peers.lost & inboxes.keys() for node in tree.below(child)}
    stacks = zip(*(held[node] for node in sorted(held.keys() - missing)), strict=True)
    return [torch.cat(stack).to(row.device) for stack, row in zip(stacks, rows, strict=True)]


def swap_values(
    peers: Peers, purpose: str, value: Any, receivers: Sequence[int], senders: Sequence[int]
) -> dict[int, Any]:
    """Send a value to some nodes, and return the values of the senders that are not lost.

    Values travel as MessagePack, and are never pickled. Between the ranks of a site they may hold
    arrays of bytes, which follow without a copy.
    """
    text = torch.frombuffer(bytearray((sent := _Packer()).encode(value)), dtype=torch.uint8)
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
    packers = {node: _Packer() for node in texts if node not in peers.lost}
    values = {node: it.decode(texts[node][0].cpu().numpy().data) for node, it in packers.items()}
    if peers.all_connected:
        inboxes = {node: it.tensors for node, it in packers.items()}
        peers.swap(purpose, dict.fromkeys(receivers, sent.tensors), inboxes)
    return values


class _Packer:
    """Encodes or decodes one value, and keeps the arrays in it apart."""

    def __init__(self) -> None:
        self._arrays: dict[int, Array] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return list(map(torch.from_numpy, self._arrays.values()))

    def encode(self, value: Any) -> bytes:
        return msgpack.encode(value, enc_hook=self._set_apart)

    def decode(self, data: bytes | memoryview) -> Any:
        return msgpack.decode(data, ext_hook=self._allocate)

    def _set_apart(self, array: Array | np.generic) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        self._arrays[id(array)] = array
        return msgpack.Ext(0, msgpack.encode([id(array), len(array)]))

    def _allocate(self, code: int, data: memoryview) -> Array:
        name, size = msgpack.decode(data)
        return self._arrays.setdefault(name, np.empty(size, np.uint8))


def _all_gather(peers: Peers, purpose: str, value: Any) -> dict[int, list[Any]]:
    """Return the values of each node's ranks."""
    own = list(share(peers.local, purpose, value).values()) if peers.local else [value]
    known = {peers.rank: msgpack.decode(_Packer().encode(own))}  # as the others will see it
    with peers.collective(purpose) as present:
        if present.all_connected:
            known |= swap_values(present, purpose, own, present.others, present.others)
        else:
            children, parent = present.tree.children(peers.rank), present.tree.above(peers.rank)
            for below in swap_values(present, purpose, None, [], children).values():
                known |= below
            swap_values(present, purpose, known, parent, [])
            known = next(iter(swap_values(present, purpose, None, [], parent).values()), known)
            swap_values(present, purpose, known, children, [])
    return dict(sorted(known.items()))


def _sendable(peers: Peers, tensor: Tensor) -> Tensor:
    return tensor.detach().to(peers.device).contiguous()
