"""Ranks on this machine, on loopback or behind slow links. The latter need root and iproute2."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle


def _ip(*words: str) -> None:
    subprocess.run(["ip", *" ".join(words).split()], check=True)


@contextmanager
def _namespaces(ranks: int, rate: str, tcp: str) -> Iterator[list[str]]:
    """Yield a network namespace for each rank, on one switch, at this rate in each direction."""
    switch, *hosts = (f"eg{os.getpid()}-{name}" for name in ("switch", *range(ranks)))
    limit = f"root tbf rate {rate} burst 64kb latency 20ms"
    with ExitStack() as undo:
        for name in (switch, *hosts):
            _ip("netns add", name)
            undo.callback(_ip, "netns delete", name)
        _ip(f"-n {switch} link add hub up type bridge")
        for rank, host in enumerate(hosts):
            _ip(f"-n {switch} link add port{rank} up master hub type veth peer eth netns {host}")
            _ip(f"-n {host} address add 10.0.0.{rank + 1}/24 dev eth")
            _ip(f"-n {host} link set eth up")
            _ip(f"-n {host} link set lo up")
            _ip(f"-n {host} route replace 10.0.0.0/24 dev eth congctl {tcp}")
            _ip(f"netns exec {host} tc qdisc add dev eth", limit)
            _ip(f"netns exec {switch} tc qdisc add dev port{rank}", limit)
        yield hosts


def on_ranks(
    work: Callable[[], Any], ranks: int, rate: str | None = None, tcp: str = "cubic"
) -> Any:
    """Run a function in each rank, under a ``torchrun`` of its own, and return rank 0's result.

    ``tcp`` is the congestion control on slow links. CUBIC is the default of Linux.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "work").write_bytes(cloudpickle.dumps(work))
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        hosts = stack.enter_context(_namespaces(ranks, rate, tcp)) if rate else None
        settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth" if rate else "lo"}
        settings |= {"TORCH_CPP_LOG_LEVEL": "ERROR", "LOGURU_LEVEL": "WARNING"}
        agents = []
        for rank in range(ranks):
            command = ["ip", "netns", "exec", hosts[rank]] if hosts else []
            command += [sys.executable, "-m", "torch.distributed.run", f"--nnodes={ranks}"]
            command += [f"--node-rank={rank}", f"--master-port={port}"]
            command += [f"--master-addr={'10.0.0.1' if rate else '127.0.0.1'}"]
            command += ["--module", __spec__.name, folder]
            agents.append(subprocess.Popen(command, env=os.environ | settings))
            stack.callback(agents[-1].terminate)
        if any(agent.wait() for agent in agents):
            sys.exit("A rank failed.")
        return pickle.loads((folder / "result").read_bytes())


if __name__ == "__main__":
    result = pickle.loads(Path(sys.argv[1], "work").read_bytes())()
    if os.environ["RANK"] == "0":
        Path(sys.argv[1], "result").write_bytes(pickle.dumps(result))
