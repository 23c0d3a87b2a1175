"""Devices, number types, zeros and draws, for the layers that use PyTorch."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from eigengossip.core.arrays import LINE_BYTES, aligned_zeros

Tensors: TypeAlias = dict[str, Tensor]

CPU = torch.device("cpu")
_LARGE_BYTES, _PIECE = 2**17, 2**18
# SplitMix64's constants, as the signed integers that PyTorch computes with.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_SCRAMBLES = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def require_device(given: str | torch.device) -> torch.device:
    """Return the device, if it is a CPU or a GPU that is there."""
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"Unknown device {given!r}; choose cpu, cuda or a GPU such as cuda:1.")
    if device.type == "cpu":
        return CPU
    if not torch.cuda.is_available():
        reason = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise ValueError(
            f"The device {device} is not available, as PyTorch {torch.__version__} {reason}; "
            "use the device cpu, or a CUDA build of PyTorch on a machine with a GPU."
        )
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"There is no device {device}; choose from cuda:0 to cuda:{count - 1}.")
    return device


def precision(dtype: np.dtype[Any]) -> torch.dtype:
    """Return PyTorch's name for a NumPy number type."""
    return getattr(torch, dtype.name)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor. On a CPU, NumPy allocates a large one.

    PyTorch asks glibc for aligned blocks. Once freed, those are a few bytes too short to be used
    for the same request again, so the heap grows.
    """
    if device.type != "cpu" or (size := math.prod(shape) * dtype.itemsize) < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    raw = np.empty(size + LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % LINE_BYTES
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape)


def kept(shape: Sequence[int], dtype: torch.dtype, device: torch.device, offload: bool) -> Tensor:
    """Return an uninitialised tensor on a device, or with ``offload`` in pinned host memory."""
    if offload and device.type == "cuda":
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    return empty(shape, dtype, device)


def on_host(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return tensors on the host, where those of a GPU get pinned copies."""
    found, devices = [], set()
    for it in tensors:
        found.append(it.to(CPU, non_blocking=it.is_cuda))
        devices.add(it.device)
    for device in devices - {CPU}:
        torch.cuda.current_stream(device).synchronize()
    return found


def zeros_like(tensor: Tensor) -> Tensor:
    """Return zeros. On a CPU they are NumPy's, which asks for huge pages and so is read faster."""
    if tensor.device.type != "cpu" or not tensor.numel():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    raw = aligned_zeros((tensor.numel() * tensor.dtype.itemsize,), np.uint8)
    return torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape)


def uniform(keys: Tensor, like: Tensor) -> Tensor:
    """Return what `draws.uniform` does, with each row's bits as keys and the column as counter."""
    z = keys[:, None] + torch.arange(1, like.shape[1] + 1, device=like.device) * _GOLDEN
    for shift, factor in _SCRAMBLES:
        z.bitwise_xor_(_shifted(z, shift)).mul_(factor)
    z.bitwise_xor_(_shifted(z, 31))
    numbers = _shifted(z, 12).double().add_(0.5).mul_(2.0**-52).to(like.dtype)
    return numbers.clamp_(max=1 - torch.finfo(like.dtype).eps / 2)  # Float32 may round up to 1.


def _shifted(z: Tensor, places: int) -> Tensor:
    """Shift right as if there were no sign."""
    return (z >> places).bitwise_and_(2 ** (64 - places) - 1)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether no number is NaN or infinite. It takes one pass, and no memory."""
    real = (torch.view_as_real(it) if it.is_complex() else it for it in tensors if it.numel())
    return all(
        math.isfinite(it.sum()) or all(map(math.isfinite, it.aminmax()))  # A sum may overflow.
        for it in real
        if it.is_floating_point()
    )


def pieces(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield tensors in slices that are small enough to copy."""
    for it in tensors:
        yield from it.view(-1).split(_PIECE) if it.is_contiguous() else [it]


def norm(tensors: Iterable[Tensor], *, exact: bool = False) -> float:
    """Return the length of some tensors as one vector: in float32 at least, or float64."""
    least = torch.float64 if exact else torch.float32
    norms = [
        torch.linalg.vector_norm(it, dtype=torch.promote_types(it.dtype, least))
        for it in pieces(tensors)
    ]
    return math.hypot(*map(float, norms))


def tree_map(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a function's result for a value, or for each in nested dicts, lists and tuples."""
    if isinstance(value, dict):
        found = copy(value)  # which keeps the attributes of a ``state_dict``
        for key, each in value.items():
            found[key] = tree_map(function, each)
        return found
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(tree_map(function, each) for each in value))
    if type(value) in (list, tuple):
        return type(value)(tree_map(function, each) for each in value)
    return function(value)
