"""Tensors as payloads, and payloads as tensors."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from eigengossip.core.arrays import Array
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.network.payloads import Payload
from eigengossip.runtime.row import is_mapped, mapped
from eigengossip.runtime.transport.peers import Forms, TensorsByNode, as_bytes


def payload_of(tensors: Iterable[Tensor]) -> Payload:
    """Return the memory of contiguous tensors on the host."""
    return [as_bytes(it).numpy().view(np.memmap if is_mapped(it) else np.ndarray) for it in tensors]


def payloads_of(outboxes: TensorsByNode) -> dict[int, Payload]:
    """Return each site's payload. Sites that get the same tensors get the same arrays."""
    distinct = {id(own): payload_of(own) for own in outboxes.values()}
    return {site: distinct[id(own)] for site, own in outboxes.items()}


def tensors_of(payload: Payload, forms: Forms) -> list[Tensor]:
    """Return a payload as tensors of some types and shapes, without a copy."""
    return [_tensor(part, *form) for part, form in zip(payload, forms, strict=True)]


def received(payload: Payload, forms: Forms, purpose: str, kind: str, site: int) -> list[Tensor]:
    """Return the tensors that a site has sent, or raise `PeerError` if their sizes are wrong."""
    if list(map(len, payload)) != [dtype.itemsize * prod(shape) for dtype, shape in forms]:
        raise PeerError(
            f"In {purpose}, {kind} {site} has sent tensors of other sizes than this one expects; "
            "check that both run the same program, and cast and tie their models alike.",
            [site],
        )
    return tensors_of(payload, forms)


def _tensor(part: Array, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not len(part):
        return torch.empty(shape, dtype=dtype)
    tensor = torch.from_numpy(part).view(dtype).view(shape)
    return mapped(tensor) if isinstance(part, np.memmap) else tensor
