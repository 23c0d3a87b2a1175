"""What all ranks do together, made of transfers, so that a fault names its rank."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from eigengossip.runtime.transport.peers import Peers, Transfer


def share(peers: Peers, purpose: str, value: Any = None) -> dict[int, Any]:
    """Return each living rank's value, in order of rank. Values travel as JSON, never pickled."""
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    text, length = text.to(peers.device), torch.tensor([len(text)], device=peers.device)
    lengths = {rank: [torch.empty_like(length)] for rank in peers.others}
    peers.swap(purpose, {rank: [length] for rank in peers.others}, lengths)
    texts = {rank: [text.new_empty(int(lengths[rank][0]))] for rank in peers.others}
    peers.swap(purpose, {rank: [text] for rank in peers.others}, texts)
    texts[peers.rank] = [text]
    living = sorted([peers.rank, *peers.others])
    return {rank: json.loads(texts[rank][0].cpu().numpy().tobytes()) for rank in living}


def broadcast(peers: Peers, purpose: str, tensors: Iterable[Tensor]) -> None:
    """Give all ranks the values of rank 0. The ranks that have them double at each step."""
    tensors = list(tensors)
    travelling = [_travelling(peers, tensor) for tensor in tensors]
    for span in (2**step for step in range((peers.size - 1).bit_length())):
        if peers.rank < span and peers.rank + span < peers.size:
            peers.swap(purpose, {peers.rank + span: travelling}, {})
        elif span <= peers.rank < 2 * span:
            peers.swap(purpose, {}, {peers.rank - span: travelling})
    for tensor, values in zip(tensors, travelling, strict=True):
        tensor.copy_(values)


def gather(peers: Peers, purpose: str, rows: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the living ranks' rows, stacked, on the lowest of them, and None on the others."""
    own = [_travelling(peers, row) for row in rows]
    if (lowest := min(share(peers, purpose))) != peers.rank:
        peers.swap(purpose, {lowest: own}, {})
        return None
    inboxes = {rank: [torch.empty_like(row) for row in own] for rank in peers.others}
    peers.swap(purpose, {}, inboxes)
    return [
        torch.cat([own[k], *(inboxes[rank][k] for rank in peers.others)]).to(row.device)
        for k, row in enumerate(rows)
    ]


def own_slice(peers: Peers, x: Tensor) -> Tensor:
    """Return the part of ``x`` that this rank averages in `all_reduce`."""
    return x.view(-1).tensor_split(peers.size)[peers.rank]


def all_reduce(peers: Peers, x: Tensor, first: Transfer) -> None:
    """Set ``x`` to its mean over all ranks, with the same bits on each.

    Each rank averages one slice and hands it out. That is a ring all-reduce's bytes, in two steps
    rather than ``2 (n - 1)``. ``first`` expects a tensor like `own_slice` from every other rank.
    """
    travelling = _travelling(peers, x)
    slices = travelling.view(-1).tensor_split(peers.size)
    own, theirs = slices[peers.rank], {rank: [slices[rank]] for rank in peers.others}
    # No rank can return a slice before it has received it whole, so these receives may wait.
    second = peers.expect(first.purpose, theirs, first.tag)
    peers.finish(peers.send(first, theirs))
    for count, rank in enumerate(peers.others, start=2):
        own.lerp_(first.inboxes[rank][0], 1 / count)
    peers.finish(peers.send(second, {rank: [own] for rank in peers.others}))
    x.copy_(travelling)


def mean(peers: Peers, purpose: str, x: Tensor, *, survive: bool) -> Tensor:
    """Return the mean of a flat tensor over the living ranks.

    To ``survive``, no rank may answer for a slice, so each collects the others' tensors in turn.
    """
    total = _travelling(peers, x).clone()
    if not survive:
        inboxes = {rank: [torch.empty_like(own_slice(peers, total))] for rank in peers.others}
        all_reduce(peers, total, peers.expect(purpose, inboxes))
        return total.to(x.device)
    own, inbox, count = total.clone(), torch.empty_like(total), 1
    for shift in range(1, peers.size):
        receiver, sender = (peers.rank + shift) % peers.size, (peers.rank - shift) % peers.size
        peers.swap(purpose, {receiver: [own]}, {sender: [inbox]})
        if sender in peers.lost:
            inbox = torch.empty_like(total)  # A frozen rank may yet write to the old one.
        else:
            total.lerp_(inbox, 1 / (count := count + 1))
    return total.to(x.device)


def _travelling(peers: Peers, tensor: Tensor) -> Tensor:
    return tensor.detach().to(peers.device).contiguous()
