"""Real ranks for the tests, forked from a process that has imported PyTorch."""

import gc
import itertools
import multiprocessing
import os
import socket
import sys
import time
import traceback
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec

import cloudpickle

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "eigengossip.torch.ranks",
        "eigengossip.torch.training",
        "eigengossip.torch.frameworks.trainer",
        "eigengossip.torch.frameworks.lightning",
        "torch._dynamo",
        "sklearn.datasets",
        "pytest",
    ]
)

#: FSDP2 cannot run on a CPU in the oldest PyTorch, where such sites use DDP instead.
FSDP = "ddp" if find_spec("torch") and version("torch").startswith("2.6.") else "fsdp"


@cache
def _own_ports():
    """Claim a block of ports from other test runs, by holding its first for as long as this one."""
    claim = socket.socket()
    for first in range(12_000, 29_000, 500):
        with suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return claim, itertools.cycle(range(first + 1, first + 500))
    raise OSError("No block of ports is free.")


def free_port():
    """Return a port below those that the system hands out, which Gloo might take meanwhile."""
    for port in itertools.islice(_own_ports()[1], 500):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


def environment(rank, size, port):
    values = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {key: str(value) for key, value in values.items()} | {"GLOO_SOCKET_IFNAME": "lo"}


def in_chunks_of(size):
    """Let a small model travel as a large one does, and be handed over through files."""
    from eigengossip.algorithms import rows
    from eigengossip.runtime.network import payloads

    rows.CHUNK = size
    payloads.SPOOLED_BYTES = 0


def _rank(work, settings, pipe):
    import torch

    gc.freeze()  # so that the search for DDP need not look at all of PyTorch again and again
    os.environ.update(settings)
    torch.set_num_threads(1)
    if chunk := os.environ.get("EIGENGOSSIP_TEST_CHUNK"):
        in_chunks_of(int(chunk))
    try:
        result = cloudpickle.loads(work)(int(settings["RANK"]))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        traceback.print_exc()  # in case it leaves another rank hanging
        result = error
    pipe.send_bytes(cloudpickle.dumps(result))
    if not isinstance(result, BaseException):
        pipe.poll(600)  # Stay connected until all have answered.


def outcomes(work, size, *, frozen=(), seconds=600):
    """Return each rank's result or error from ``work(rank)``, or None if it died or is frozen."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("tests.ranks.", "tests.network.")):
            cloudpickle.register_pickle_by_value(module)
    port, started, found = free_port(), [], []
    try:
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            arguments = cloudpickle.dumps(work), environment(rank, size, port), theirs
            (process := CONTEXT.Process(target=_rank, args=arguments)).start()
            theirs.close()
            started.append((process, ours))
        deadline = time.monotonic() + seconds
        for rank, (_, pipe) in enumerate(started):
            try:
                assert rank in frozen or pipe.poll(deadline - time.monotonic()), (
                    f"rank {rank} hangs"
                )
                found.append(None if rank in frozen else cloudpickle.loads(pipe.recv_bytes()))
            except EOFError:
                found.append(None)
        return found
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def results(work, size, **options):
    """Return each rank's result, or raise the first error."""
    found = outcomes(work, size, **options)
    for result in found:
        if isinstance(result, BaseException):
            raise result
    return found


def on_sites(work, ranks, run=results, **options):
    """Return each process's ``work(site, rank, sites)``, where a site is a job of so many ranks."""
    places = [(site, rank) for site, count in enumerate(ranks) for rank in range(count)]
    ports = [free_port() for _ in 2 * ranks]
    sites = [f"127.0.0.1:{port}" for port in ports[: len(ranks)]]

    def process(index):
        import torch.distributed as dist

        site, rank = places[index]
        for key in "RANK", "WORLD_SIZE":
            del os.environ[key]
        if ranks[site] > 1:
            place = f"tcp://127.0.0.1:{ports[len(ranks) + site]}"
            dist.init_process_group("gloo", place, rank=rank, world_size=ranks[site])
        return work(site, rank, sites)

    return run(process, len(places), **options)
