"""What changes from round to round, uploaded ahead and then read from fixed addresses.

A CUDA graph replays kernels on the addresses that it recorded. So the arrays of a round travel as
one row of bytes, which a single copy on the device puts where the graph looks.
"""

from typing import NamedTuple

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


class Packet(NamedTuple):
    """Named arrays, as bytes on a device."""

    form: tuple[Field, ...]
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
