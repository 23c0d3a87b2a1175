"""Compiling work, recording it as a CUDA graph, and telling whether those would be faithful."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from eigengossip.torch.generators import host_generators

Work: TypeAlias = Callable[[], object]

_WARM_UPS = 3
_MASKS = torch.bool, torch.uint8
_INDEXING = "aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"


@contextmanager
def restoring(written: Iterable[Tensor]) -> Iterator[None]:
    """Put the values of some tensors back, as work runs a few times while it is prepared."""
    saved = [(tensor, tensor.clone()) for tensor in written]
    yield
    for tensor, values in saved:
        tensor.copy_(values)


def compiled(work: Work) -> Work:
    """Return the work's operations, backward passes among them, through `torch.compile`."""

    def returning_nothing() -> None:
        work()

    traced = torch.compile(make_fx(returning_nothing)(), fullgraph=True, dynamic=False)
    traced()
    return traced


def recorder(device: torch.device) -> Callable[[Work], Work] | None:
    """Return what turns work into its replay, if the device has such a thing.

    Its replays share their temporary memory, so they must not run at the same time.
    """
    return partial(_cuda_graph, torch.cuda.graph_pool_handle()) if device.type == "cuda" else None


def _cuda_graph(pool: Any, work: Work) -> Work:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):  # in which libraries set themselves up
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        work()
    return graph.replay


def host_work(work: Work, device: torch.device) -> list[str]:
    """Run the work, and return what it leaves to the host, which a replay would skip."""
    before = host_generators()
    with _HostOperations(device) as operations, _HostReads(operations.found):
        work()
    draws = ["random numbers on the host"] if host_generators() != before else []
    return sorted(operations.found) + draws


class _HostReads(TorchFunctionMode):
    """Notes the calls that read a tensor's values, which on a CPU reach no dispatcher."""

    def __init__(self, found: set[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._found.add(func.__name__)
        return func(*args, **(kwargs or {}))


class _HostOperations(TorchDispatchMode):
    """Notes operations that wait for a value on the device, or use a tensor off it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind = device.type
        self.found: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.name().partition(".")[0]
        if name in _INDEXING:
            waits = any(index is not None and index.dtype in _MASKS for index in args[1])
        else:
            waits = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
            )
        values = [
            v for arg in (*args, result) for v in (arg if isinstance(arg, list | tuple) else [arg])
        ]
        on_host = [v for v in values if isinstance(v, torch.Tensor) and v.device.type != self._kind]
        # Kernels take a number on the host as an argument, but a copy of it is a transfer.
        moves = on_host and ("copy" in name or torch.Tag.nondeterministic_seeded in func.tags)
        fresh = name == "aten::lift_fresh" and result.device.type == self._kind != "cpu"
        if waits or moves or fresh or any(v.ndim and v.numel() for v in on_host):
            self.found.add(name)
        return result
