"""Tensors as payloads, and the memory in which expected ones land."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from eigengossip.core.arrays import Array
from eigengossip.runtime.network.payloads import Payload, new_memory
from eigengossip.runtime.protocol.messages import Message, Parcel
from eigengossip.runtime.row import mapped
from eigengossip.runtime.transport.peers import Parcels, Transfer, as_bytes


def payload_of(tensors: Iterable[Tensor]) -> Payload:
    """Return the memory of contiguous tensors on the host."""
    return [as_bytes(tensor.detach()).numpy() for tensor in tensors]


def payloads_of(outboxes: Parcels) -> dict[int, Payload]:
    """Return each site's payload. Sites that get the same tensors get the same arrays."""
    distinct = {id(own): payload_of(own) for own in outboxes.values()}
    return {site: distinct[id(own)] for site, own in outboxes.items()}


def tensors_of(
    payload: Payload, forms: Iterable[tuple[torch.dtype, Sequence[int]]]
) -> list[Tensor]:
    """Return a payload as tensors of some types and shapes, without a copy."""
    return [_tensor(part, *form) for part, form in zip(payload, forms, strict=True)]


def _tensor(part: Array, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not len(part):
        return torch.empty(shape, dtype=dtype)
    tensor = torch.from_numpy(part).view(dtype).view(shape)
    return mapped(tensor) if isinstance(part, np.memmap) else tensor


class Inboxes:
    """Lets a parcel land in the tensors that expect it. An early one gets memory of its own."""

    def __init__(self) -> None:
        self._expected = weakref.WeakValueDictionary[tuple[int, int], Transfer]()
        self._unread, self._lock = Counter[tuple[int, int]](), threading.Lock()

    def expect(self, transfer: Transfer) -> None:
        """Offer a transfer's inboxes, unless an earlier parcel or transfer has its tag."""
        with self._lock:
            for site in transfer.inboxes:
                if not self._unread[site, transfer.tag]:
                    self._expected.setdefault((site, transfer.tag), transfer)

    def landing(self, site: int, message: Message, sizes: Sequence[int]) -> Payload:
        """Return the memory for a payload that is about to arrive."""
        if isinstance(message, Parcel):
            with self._lock:
                self._unread[site, message.tag] += 1
                transfer = self._expected.pop((site, message.tag), None)
            if transfer and [it.nbytes for it in transfer.inboxes[site]] == list(sizes):
                return payload_of(transfer.inboxes[site])
        return new_memory(site, message, sizes)

    def read(self, site: int, tag: int) -> None:
        """Note that a parcel has been fetched."""
        with self._lock:
            self._unread -= Counter([(site, tag)])
