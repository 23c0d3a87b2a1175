"""Joining the job that ``torchrun``, or its environment variables, describe."""

import os
import tempfile
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from eigengossip.core.limits import number
from eigengossip.core.tensors import require_device
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip

#: The seconds for which a rank waits for another, unless it is told otherwise.
TIMEOUT = 300.0
#: The same for the start of a job across sites, which people begin one by one.
START_TIMEOUT = 3600.0
_POLL_SECONDS = 0.02


def join(
    device: str | torch.device = "cpu", *, backend: str | None = None, timeout: float = TIMEOUT
) -> torch.device:
    """Start the default process group unless there is one, and return this rank's device.

    Unlike a plain ``init_process_group``, it cannot pick up the addresses of a dead attempt after
    ``torchrun`` has restarted the job. A process that was not launched becomes a job of one rank.

    Parameters
    ----------
    device
        ``cpu``, one GPU, or ``cuda`` for the GPU of this process's ``LOCAL_RANK``.
    backend
        The default is ``gloo`` on a CPU and ``nccl`` on a GPU.
    timeout
        The seconds to wait for the other ranks.
    """
    device = require_device(device)
    wait = timedelta(seconds=number("timeout", timeout, positive=True, most=1e7))
    if device.type == "cuda":
        if device.index is None:
            device = require_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return device
    if not _launched():
        store, rank, size = _lone_store(), 0, 1
    else:
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=wait))
            store = dist.PrefixStore(_attempt(store, rank, size, timeout), store)
        except dist.DistError as error:
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise ConnectionError(
                f"The ranks did not all meet at {address}, the host of rank 0 ({error}); "
                "check that each one was started, and can reach that port."
            ) from error
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=wait)
    return device


def join_as(
    gossip: Topology, device: str | torch.device, *, survive: bool, timeout: float
) -> torch.device:
    """Join the job that will train on some gossip."""
    if not (dist.is_initialized() or _launched()):
        require_nodes(topology(gossip), 1)  # A job of one rank would be in the way of a real one.
    return join(device, backend="gloo" if survive else None, timeout=timeout)


def require_nodes(gossip: Gossip, ranks: int, *, sites: bool = False) -> Gossip:
    """Return the gossip if it has a node for each rank, or for each of the sites."""
    if gossip.n != ranks and sites:
        raise ValueError(f"{gossip.name} has {gossip.n} nodes, so list as many sites, not {ranks}.")
    if gossip.n != ranks:
        raise ValueError(
            f"{gossip.name} has {gossip.n} nodes, and each needs a process, but the job has "
            f"{ranks}. For distant sites, set EIGENGOSSIP_SITES and EIGENGOSSIP_SITE. Within one "
            f"cluster, start it with torchrun --nproc-per-node {gossip.n}, or as many over several "
            "hosts."
        )
    return gossip


def _lone_store() -> dist.Store:
    if hasattr(dist, "HashStore"):  # which Windows lacks
        return dist.HashStore()
    descriptor, file = tempfile.mkstemp(prefix="eigengossip-")
    os.close(descriptor)
    return dist.FileStore(file, 1)


def _launched() -> bool:
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def _attempt(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """Return a new name that all ranks share, whatever earlier attempts left in the store.

    torchrun's count of restarts would not do, as its agents on different hosts can disagree.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/{rank}", "here")
        return name
    absent, deadline = list(range(1, size)), time.monotonic() + timeout
    while absent := [other for other in absent if not store.check([f"{name}/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {absent[0]} did not join within {timeout:g} s; see its log.")
        for other in absent:
            if store.check([f"asks/{other}"]):
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        time.sleep(_POLL_SECONDS)
    return name
