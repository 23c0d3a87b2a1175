"""Using the global random generators and PyTorch's settings, and then restoring them."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from eigengossip.core import draws
from eigengossip.core.draws import Purpose

_GLOBAL_STATE = threading.RLock()


@contextmanager
def forked_state(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """Like `torch.random.fork_rng`, for all the generators and settings that a model may use.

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
