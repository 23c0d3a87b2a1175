"""Devices, and borrowing PyTorch's global state without leaving a trace in it."""

import math
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from eigengossip import draws
from eigengossip.draws import Purpose
from eigengossip.lanes import aligned_zeros

CPU = torch.device("cpu")
_GLOBAL_STATE = threading.RLock()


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


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return zeros. On a CPU they are NumPy's, which asks for huge pages and so sweeps faster."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    room = aligned_zeros((math.prod(shape) * dtype.itemsize,), np.dtype(np.uint8))
    return (
        torch.from_numpy(room).view(dtype).view(shape)
        if len(room)
        else torch.empty(shape, dtype=dtype)
    )


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return `zeros` of a tensor's kind."""
    return zeros(tensor.shape, tensor.dtype, tensor.device)


@contextmanager
def borrowed(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """Hold the generators and settings that a model may use, and then put them back.

    They belong to the process, so its threads take turns here.
    """
    with _GLOBAL_STATE, ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        for generator in _generators(device):
            undo.callback(generator.set_state, generator.get_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for name, value in {"benchmark": False, "deterministic": True}.items():
            undo.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        if threads is not None:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        yield


def reseed(device: torch.device, seed: int, purpose: Purpose, *counters: int) -> None:
    """Make what is drawn next from PyTorch, NumPy and `random` a function of the arguments."""
    bits = int(draws.bits(seed, purpose, *counters))
    for generator in _generators(device):
        generator.manual_seed(bits)
    random.seed(bits)
    np.random.seed(bits >> 32)  # noqa: NPY002


def host_generators() -> tuple[Any, ...]:
    """Return a value that changes whenever `random` or NumPy's global generator is drawn from."""
    state: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), state[1].tobytes(), state[2:]


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device()  # This initialises CUDA, which creates the generators.
    return [torch.default_generator, torch.cuda.default_generators[index]]
