"""A wide-area network on one machine: real TCP, with a latency and a rate for each pair of sites.

Each site is a network namespace whose packets ``relay.c`` carries, so it needs root, iproute2 and a
C compiler, but not netem. A line drops packets beyond 50 ms of backlog, and TCP is CUBIC.
"""

import fcntl
import os
import pickle
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

_TUNSETIFF, _BARE_PACKETS, _QUEUE_SECONDS = 0x400454CA, 0x1001, 0.05


def addresses(n: int, port: int = 29400) -> list[str]:
    return [f"10.77.0.{site + 1}:{port}" for site in range(n)]


def on_sites(work: Callable[[int], Any], milliseconds: Any, mbit: float) -> list[Any]:
    """Return each site's ``work(site)``, given one-way latencies and each line's rate."""
    n, rate = len(milliseconds), mbit * 1e6 / 8
    with ExitStack() as undo:

        def started(command: list[Any], **options: Any) -> subprocess.Popen:
            process = undo.enter_context(subprocess.Popen(command, **options))
            undo.callback(process.kill)
            return process

        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        source = Path(__file__).with_name("relay.c")
        subprocess.run(["cc", "-O2", source, "-lm", "-o", folder / "relay"], check=True)
        names = [f"eg{os.getpid()}-{site}" for site in range(n)]
        devices = [_namespace(name, site, undo) for site, name in enumerate(names)]
        relay = started(
            ["nice", "-n", "-10", folder / "relay"],
            stdin=subprocess.PIPE,
            pass_fds=devices,
            text=True,
        )
        lines = [number for device in devices for number in (device, rate)]
        paths = [number for ms in np.ravel(milliseconds) for number in (ms / 1000, rate)]
        print(n, _QUEUE_SECONDS, *lines, *paths, file=relay.stdin, flush=True)
        (folder / "work").write_bytes(cloudpickle.dumps(work))
        settings = {
            "GLOO_SOCKET_IFNAME": "wan",
            "OMP_NUM_THREADS": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        sites = [
            started(
                ["ip", "netns", "exec", name, sys.executable, __file__, folder, str(site)],
                env=os.environ | settings,
            )
            for site, name in enumerate(names)
        ]
        if any(site.wait() for site in sites):
            sys.exit("A site failed.")
        return [pickle.loads((folder / str(site)).read_bytes()) for site in range(n)]


def _namespace(name: str, site: int, undo: ExitStack) -> int:
    """Make a site, and return the descriptor on which its packets come and go."""
    _ip(f"netns add {name}")
    undo.callback(_ip, f"netns delete {name}")
    undo.callback(os.close, device := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _BARE_PACKETS))
    _ip(f"link set {name} netns {name}")
    _ip(f"-n {name} link set {name} name wan mtu 9000 txqueuelen 5000 up")
    _ip(f"-n {name} link set lo up")
    _ip(f"-n {name} address add 10.77.0.{site + 1}/24 dev wan")
    _ip(f"-n {name} route replace 10.77.0.0/24 dev wan congctl cubic")
    return device


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


if __name__ == "__main__":
    result = pickle.loads(Path(sys.argv[1], "work").read_bytes())(int(sys.argv[2]))
    Path(sys.argv[1], sys.argv[2]).write_bytes(pickle.dumps(result))
