"""The network between sites.

``python -m benchmarks.sites.sites [PART...]``, as root, in a git clone.

The parts are ``exchange``, ``loopback``, ``start`` and ``hidden``.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.support.harness import print_table, seconds
from benchmarks.support.wan import ENVIRONMENT, addresses, enter, network, on_sites
from eigengossip.torch import GossipOptimizer

PARAMETERS, LAPS, PAUSE = 12_000_000, 7, 2
#: The last commit that sent over Gloo, without encryption.
GLOO_RELEASE = "bee6d8e"


def wrapped(site, sites, size, algorithm="dsgd", graph="ring", **options):
    warnings.simplefilter("ignore")
    model = nn.ParameterList([torch.zeros(size)])
    local = torch.optim.SGD(model.parameters(), 0.1)
    options |= {"algorithm": algorithm, "site": site, "sites": sites}
    return GossipOptimizer(model, local, f"{graph}:{len(sites)}", **options)


def forbid_bbr():
    with suppress(ImportError):
        from eigengossip.runtime.network import descriptors

        descriptors.can_use_bbr = lambda: False
    with suppress(ImportError):
        from eigengossip.runtime.transport import streams

        streams.can_stay_warm = lambda: False


def spin():
    while True:
        pass


def serve(way, site, sites):
    """Make one exchange at each moment that is read, and print its seconds."""
    site, sites = int(site), sites.split(",")
    if "cubic" in way:
        forbid_bbr()
    if way == "bare":
        dist.init_process_group("gloo", f"tcp://{sites[0]}", rank=site, world_size=2)
        outbox, inbox = torch.zeros(2, PARAMETERS)

        def call():
            for work in [dist.irecv(inbox, 1 - site), dist.isend(outbox, 1 - site)]:
                work.wait()
    elif "busy" in way:
        optimizer = wrapped(site, sites, 4 * PARAMETERS)
        peers, outbox, inbox = optimizer.peers, *torch.zeros(2, 1, 4 * PARAMETERS)
        threading.Thread(target=spin, daemon=True).start()
        call = partial(peers.swap, "a test", {1 - site: [*outbox]}, {1 - site: [*inbox]})
    else:
        call = wrapped(site, sites, PARAMETERS, survive="survive" in way).step
    print("ready", flush=True)
    for line in sys.stdin:
        time.sleep(max(0, float(line) - time.time()))
        print(seconds(call), flush=True)
    os._exit(0)


@contextmanager
def pair(way, sites, namespaces, source):
    """Yield what times an exchange at the slower of two sites, which import from some folder."""
    settings = os.environ | ENVIRONMENT | ({"PYTHONPATH": source} if "release" in way else {})
    settings |= {} if namespaces else {"GLOO_SOCKET_IFNAME": "lo"}
    started = [
        subprocess.Popen(
            [
                *(["ip", "netns", "exec", namespaces[site]] if namespaces else []),
                *(sys.executable, "-m", __spec__.name),
                "serve",
                way,
                str(site),
                ",".join(sites),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=settings,
        )
        for site in range(2)
    ]

    def lap():
        moment = time.time() + PAUSE
        for process in started:
            print(moment, file=process.stdin, flush=True)
        return max(float(process.stdout.readline()) for process in started)

    try:
        assert all(process.stdout.readline() for process in started), "a site has failed"
        yield lap
    finally:
        for process in started:
            process.kill()
            process.wait()


@contextmanager
def release():
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "-C", Path(__file__).parents[2], "archive", GLOO_RELEASE, "src"]
        subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(command), check=True)
        yield f"{folder}/src"


def exchange():
    ways = {
        "One Gloo send and receive": "bare",
        "On Gloo, not encrypted": "release",
        "eigengossip": "ours",
        "On Gloo, with `survive`": "release survive",
        "eigengossip, with `survive`": "survive",
        "On Gloo, without BBR": "release cubic",
        "eigengossip, without BBR": "cubic",
    }
    with release() as source, network(np.full((2, 2), 50), 1000) as names, ExitStack() as stack:
        calls = {
            name: stack.enter_context(pair(way, addresses(2, 29400 + k), names, source))
            for k, (name, way) in enumerate(ways.items())
        }
        laps = np.array([[call() for call in calls.values()] for _ in range(LAPS + 1)]).T
    line = 32 * PARAMETERS / 1e9
    rows = (
        [
            name,
            f"{median(t):.2f} ({min(t):.2f} to {max(t):.2f})",
            f"{line / median(t):.0%}",
            f"{first:.2f}",
        ]
        for name, (first, *t) in zip(ways, laps, strict=True)
    )
    print_table(["48 MB each way", "Seconds", "Of the line", "The first, s"], rows)


def loopback():
    """Time 192 MB each way, while a thread at each site runs Python without a pause."""
    rows = []
    with release() as source:
        for k, (name, way) in enumerate({"On Gloo": "release busy", "eigengossip": "busy"}.items()):
            with pair(way, [f"127.0.0.1:{29400 + 2 * k + j}" for j in (0, 1)], None, source) as lap:
                rates = [256 * PARAMETERS / lap() / 1e9 for _ in range(LAPS + 1)][1:]
            rows.append([name, f"{median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"])
    print_table(["Beside a busy thread", "Gbit/s, both ways together"], rows)


def started(sites, names, graph, survive, cubic, barrier, results, site):
    """Report the seconds from when all begin until a first step, and the descriptors."""
    if names:
        enter(names[site])
    if cubic:
        forbid_bbr()
    torch.set_num_threads(1)
    barrier.wait()
    began = time.monotonic()
    optimizer = wrapped(site, sites, 100_000, graph=graph, survive=survive)
    optimizer.step()
    results.put((time.monotonic() - began, psutil.Process().num_fds()))
    barrier.wait()
    optimizer.close()


def start():
    torch.optim.SGD([torch.zeros(1)], 1)  # which imports the rest of PyTorch
    fork, rows = multiprocessing.get_context("fork"), []
    cases = [("ring", 32, survive, False) for survive in (False, True)]
    cases += [("star", 8, True, cubic) for cubic in (False, True)]
    for k, (graph, n, survive, cubic) in enumerate(cases):
        with network(np.full((n, n), 150), 1000) if graph == "star" else nullcontext() as names:
            sites = addresses(n) if names else [f"127.0.0.1:{28000 + 40 * k + j}" for j in range(n)]
            shared = sites, names, graph, survive, cubic, fork.Barrier(n), (results := fork.Queue())
            processes = [fork.Process(target=started, args=(*shared, site)) for site in range(n)]
            for process in processes:
                process.start()
            taken, descriptors = np.max([results.get(timeout=120) for _ in processes], axis=0)
            for process in processes:
                process.join()
        name = f"`{graph}:{n}`" + (", 150 ms" if names else ", loopback")
        name += ", `survive`" * survive + ", without BBR" * cubic
        rows.append([name, f"{taken:.1f}", f"{descriptors:.0f}"])
    print_table(["Job", "Seconds to the first step", "Most descriptors"], rows)


def paces(specs, site):
    """Return the steps a second under each algorithm, where a gradient is a sleep of 50 ms."""
    found = {}
    for number, spec in enumerate([None, *specs]):
        optimizer = wrapped(site, addresses(3, 29400 + number), 2_000_000, spec or "dsgd")
        stepper, (x,) = optimizer if spec else optimizer.optimizer, optimizer.model
        x.grad = torch.randn(len(x))

        def train(steps, stepper=stepper):
            for _ in range(steps):
                time.sleep(0.05)
                stepper.step()

        train(64)
        found[spec or "A site alone"] = 192 / seconds(partial(train, 192))
        optimizer.close()
    return found


def hidden():
    specs = [
        f"diloco,every=32{keys}"
        for keys in ("", ",fragments=4,delay=8", ",compress=int4,fragments=4,delay=5")
    ]
    found = on_sites(partial(paces, specs), np.full((3, 3), 50), 200)
    slowest = {name: min(site[name] for site in found) for name in found[0]}
    rows = (
        [name, f"{pace:.1f}", f"{pace / slowest['A site alone']:.0%}"]
        for name, pace in slowest.items()
    )
    print_table(["3 sites, 2M parameters", "Steps a second", "Of a site alone"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    parts = {"exchange": exchange, "loopback": loopback, "start": start, "hidden": hidden}
    for part in sys.argv[1:] or parts:
        parts[part]()
