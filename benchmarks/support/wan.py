"""A wide-area network on one machine: real TCP, with a latency and a rate for each pair of sites.

Each site is a network namespace whose packets ``relay.c`` carries, so it needs root, iproute2 and a
C compiler, but not netem. A line drops packets beyond 50 ms of backlog, and TCP is CUBIC.
"""

import ctypes
import fcntl
import os
import pickle
import secrets
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle
import numpy as np

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "wan", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
os.environ.setdefault("EIGENGOSSIP_KEY", secrets.token_hex(32))  # so the user's own is left alone
_TUNSETIFF, _BARE_PACKETS, _QUEUE_SECONDS = 0x400454CA, 0x1001, 0.05


def addresses(n: int, port: int = 29400) -> list[str]:
    return [f"10.77.0.{site + 1}:{port}" for site in range(n)]


@contextmanager
def network(
    milliseconds: Any, mbit: Any, pair_mbit: Any = 1e6, mtu: int = 9000
) -> Iterator[list[str]]:
    """Yield each site's namespace, given one-way latencies and the rates of uplinks and of pairs.

    Large packets let two cores carry 1 Gbit/s. On a few Mbit/s, the queue would hold only one.
    """
    n = len(milliseconds)
    rates, thin = np.broadcast_to(mbit, n) * 125_000, np.broadcast_to(pair_mbit, (n, n)) * 125_000
    with ExitStack() as undo:
        program = Path(undo.enter_context(tempfile.TemporaryDirectory()), "relay")
        source = Path(__file__).with_name("relay.c")
        subprocess.run(["cc", "-O2", source, "-lm", "-o", program], check=True)
        names = [f"eg{uuid4().hex[:8]}-{site}" for site in range(n)]
        devices = [_namespace(name, site, mtu, undo) for site, name in enumerate(names)]
        options = {"stdin": subprocess.PIPE, "pass_fds": devices, "text": True}
        relay = _started(["nice", "-n", "-10", program], undo, **options)
        lines = [number for line in zip(devices, rates, strict=True) for number in line]
        paths = np.stack([np.divide(milliseconds, 1000), thin], axis=2).ravel()
        print(n, _QUEUE_SECONDS, *lines, *paths, file=relay.stdin, flush=True)
        yield names


def on_sites(
    work: Callable[[int], Any], milliseconds: Any, *rates: Any, no_route: Any = ()
) -> list[Any]:
    """Return each site's ``work(site)``, from a new process in such a `network`."""
    with network(milliseconds, *rates) as names, ExitStack() as undo:
        for pair in no_route:
            cut(names, *pair, down=True)
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        (folder / "work").write_bytes(cloudpickle.dumps(work))
        python = sys.executable, "-m", __spec__.name
        sites = [
            _started(
                ["ip", "netns", "exec", name, *python, folder, str(site)],
                undo,
                env=os.environ | ENVIRONMENT,
            )
            for site, name in enumerate(names)
        ]
        if any(site.wait() for site in sites):
            sys.exit("A site failed.")
        return [pickle.loads((folder / str(site)).read_bytes()) for site in range(len(names))]


def enter(name: str) -> None:
    """Move this thread into a site, with the threads that it will start."""
    with Path("/run/netns", name).open() as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
            raise OSError(f"Cannot enter {name}.")


def cut(names: list[str], a: int, b: int, *, down: bool) -> None:
    """Lose all packets between two sites, without a word to either, or carry them again."""
    for here, there in (a, b), (b, a):
        _ip(f"-n {names[here]} route replace 10.77.0.{there + 1} dev {'lo' if down else 'wan'}")


def _started(command: list[Any], undo: ExitStack, **options: Any) -> subprocess.Popen:
    process = undo.enter_context(subprocess.Popen(command, **options))
    undo.callback(process.kill)
    return process


def _namespace(name: str, site: int, mtu: int, undo: ExitStack) -> int:
    """Make a site, and return the descriptor on which its packets come and go."""
    _ip(f"netns add {name}")
    undo.callback(_ip, f"netns delete {name}")
    undo.callback(os.close, device := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _BARE_PACKETS))
    _ip(f"link set {name} netns {name}")
    _ip(f"-n {name} link set {name} name wan mtu {mtu} txqueuelen 5000 up")
    _ip(f"-n {name} link set lo up")
    _ip(f"-n {name} address add 10.77.0.{site + 1}/24 dev wan")
    _ip(f"-n {name} route replace 10.77.0.0/24 dev wan congctl cubic")
    return device


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


if __name__ == "__main__":
    result = pickle.loads(Path(sys.argv[1], "work").read_bytes())(int(sys.argv[2]))
    Path(sys.argv[1], sys.argv[2]).write_bytes(pickle.dumps(result))
