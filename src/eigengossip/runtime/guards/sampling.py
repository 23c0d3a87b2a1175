"""A few numbers that stand for a tensor, so that a check costs next to nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eigengossip.core.arrays import Array
from eigengossip.runtime.row import local
from eigengossip.runtime.transport.peers import as_bytes

#: How many entries of a tensor are read.
ENTRIES = 16
_TENSORS, _MOST_SHARDS = 16, 64


def sample(parameters: Sequence[Tensor], *, gradients: bool = False) -> Array:
    """Return a row of entries for each parameter or its gradient, with zeros where there are none.

    They lie near the tensor's start, so a site's first rank holds them however it is sharded.
    """
    device = parameters[0].device
    rows = torch.zeros(len(parameters), ENTRIES, dtype=torch.float64, device=device)
    for row, parameter in zip(rows, parameters, strict=True):
        tensor = parameter.grad if gradients else parameter
        if tensor is not None and not tensor.is_sparse:
            stride = parameter.numel() // (ENTRIES * _MOST_SHARDS) | 1
            entries = local(tensor).flatten()[: ENTRIES * stride : stride].real
            row[: len(entries)] = entries
    return rows.cpu().numpy()


def model_sample(parameters: Sequence[Tensor], *, gradients: bool = False) -> Array:
    """Return entries of a few parameters, or of their gradients, from the first to the last."""
    places = np.linspace(0, len(parameters) - 1, min(len(parameters), _TENSORS), dtype=int)
    found = sample([parameters[k] for k in places], gradients=gradients).ravel()
    return np.nan_to_num(found, False, 0, 0, 0)


def checksum(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor's words, on its device. Changes that cancel go unseen."""
    data = as_bytes(local(tensor).contiguous().as_strided([local(tensor).numel()], [1]))
    aligned = len(data) and not (len(data) % 8 or data.storage_offset() % 8)
    return (data.view(torch.int64) if aligned else data).sum()
