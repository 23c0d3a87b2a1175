"""What changes from round to round, uploaded ahead and then read from fixed addresses.

A CUDA graph replays kernels on the addresses that it recorded. So the arrays of a round travel as
one row of bytes, which a single copy on the device puts where the graph looks.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from eigengossip.core.arrays import Array
from eigengossip.core.tensors import precision

_ALIGNMENT = 64


class Field(NamedTuple):
    """Where an array lies in a row of bytes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int


Form: TypeAlias = tuple[Field, ...]


class Packet(NamedTuple):
    """Named arrays, as bytes on a device."""

    form: Form
    content: Tensor

    def opened(self) -> dict[str, Tensor]:
        """Return the arrays, as views."""
        return {
            name: self.content[start:stop].view(dtype).view(shape)
            for name, dtype, shape, start, stop in self.form
        }


def upload(arrays: dict[str, Array], device: torch.device) -> list[Packet]:
    """Return a packet for each index of the arrays' first axis, without waiting for the device."""
    (count,) = {len(array) for array in arrays.values()}
    fields, width = [], 0
    for name, array in arrays.items():
        size = array.nbytes // count
        fields.append(Field(name, precision(array.dtype), array.shape[1:], width, width + size))
        width += size + -size % _ALIGNMENT
    rows = torch.empty(count, width, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for field, array in zip(fields, arrays.values(), strict=True):
        flat = np.ascontiguousarray(array).reshape(count, -1)
        rows.numpy()[:, field.start : field.stop] = flat.view(np.uint8)
    form = tuple(fields)
    return [Packet(form, row) for row in rows.to(device, non_blocking=True)]


class Inbox:
    """One fixed place on the device for each form of packet."""

    def __init__(self) -> None:
        self._places: dict[Form, tuple[Tensor, dict[str, Tensor]]] = {}
        self._last: Packet | None = None

    def receive(self, packet: Packet) -> dict[str, Tensor]:
        """Return the packet's arrays, in the same tensors as for all packets of its form."""
        if packet.form not in self._places:
            place = Packet(packet.form, torch.empty_like(packet.content))
            self._places[packet.form] = place.content, place.opened()
        content, arrays = self._places[packet.form]
        if packet is not self._last:
            content.copy_(packet.content)
            self._last = packet
        return arrays
