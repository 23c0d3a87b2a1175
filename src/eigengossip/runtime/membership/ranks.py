"""Starting a site's ranks on one machine, with nothing listening beyond its loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import torch.distributed as dist

from eigengossip.core.limits import whole

_HOST, _POLL_SECONDS = "127.0.0.1", 0.1
_PARTING_SECONDS = 30.0  # for the other ranks to end, once one has failed


def run_ranks(ranks: int, arguments: Sequence[str]) -> int:
    """Run Python with some arguments as each rank, and return the first exit status that is not 0.

    They get the variables that ``torchrun`` would give, whose store listens on all interfaces.
    """
    listener = socket.create_server((_HOST, 0))
    port, loopback = listener.getsockname()[1], "lo0" if sys.platform == "darwin" else "lo"
    store = dist.TCPStore(
        *(_HOST, port, whole("ranks", ranks), True),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )
    usual = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": 1}
    given = {"MASTER_ADDR": _HOST, "MASTER_PORT": store.port, "GROUP_RANK": 0}
    given |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": port}
    given |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}
    started: list[subprocess.Popen[bytes]] = []

    def pass_on(*_: object) -> None:
        for process in started:
            process.terminate()

    before = signal.signal(signal.SIGTERM, pass_on)
    try:
        for rank in range(ranks):
            own = usual | os.environ | given | {"RANK": rank, "LOCAL_RANK": rank}
            variables = {name: str(value) for name, value in own.items()}
            started.append(subprocess.Popen([sys.executable, *arguments], env=variables))
        while None in (ends := [process.poll() for process in started]) and not any(ends):
            time.sleep(_POLL_SECONDS)
    finally:
        pass_on()
        deadline = time.monotonic() + _PARTING_SECONDS
        while time.monotonic() < deadline and any(it.poll() is None for it in started):
            time.sleep(_POLL_SECONDS)
        for process in started:
            process.kill()
        signal.signal(signal.SIGTERM, before)
    status = next(filter(None, ends), 0)
    return status if status >= 0 else 128 - status
