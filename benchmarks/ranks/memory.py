"""Models of real size: ``python -m benchmarks.ranks.memory [PART...]``, on Linux with 24 GB.

The parts are ``torchft``, ``bounds``, ``plans`` and ``arithmetic``. Sites talk on loopback. A pause
stands for the forward and backward pass, which on a GPU would leave the CPU free. Memory is the
resident set, or what PyTorch has allocated if there is a GPU, which all ranks then share.
"""

import itertools
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import eigengossip as eg
from benchmarks.support.harness import print_table, seconds
from eigengossip.runtime.sites.gateway import Gateway
from eigengossip.timing.costs import cost_of
from eigengossip.timing.rounds import machines_of
from eigengossip.torch import GossipOptimizer, load_checkpoint, save_checkpoint

CONTEXT, PORTS = multiprocessing.get_context("forkserver"), itertools.count(23000, 20)
DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")
EVERY, FRAGMENTS, DELAY, WIDTH = 16, 4, 3, 1024
STREAMED = f"every={EVERY},fragments={FRAGMENTS},delay={DELAY}"


def memory(key="VmHWM"):
    if DEVICE.type == "cuda":
        return (
            torch.cuda.max_memory_allocated() if key == "VmHWM" else torch.cuda.memory_allocated()
        )
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak():
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    Path("/proc/self/clear_refs").write_text("5")


def finished(call):
    call()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def built(size, ranks):
    """Return a model of 16 large and 16 small matrices with gradients, and SGD for it."""
    with torch.device("meta"):
        rows = [size // (16 * WIDTH) * share // 5 for share in (4, 1)] * 16
        layers = [nn.Linear(WIDTH, count, bias=False) for count in rows]
    model = nn.Sequential(*(nn.Sequential(*layers[k : k + 8]) for k in range(0, 32, 8)))
    if ranks > 1:
        fully_shard(model, mesh=init_device_mesh(DEVICE.type, (ranks,)))
    model.to_empty(device=DEVICE)
    for p in model.parameters():
        nn.init.constant_(p, 0.01)
    local = torch.optim.SGD(model.parameters(), 0.01)
    gradients = {p: torch.full_like(p, 1e-3 * (os.getpid() % 7)) for p in model.parameters()}

    def step(optimizer):
        for p, gradient in gradients.items():
            p.grad = gradient
        return seconds(partial(finished, optimizer.step))

    return model, local, step


def in_rank(work, ranks, site, rank, port):
    warnings.simplefilter("ignore"), logging.disable(logging.ERROR), torch.set_num_threads(1)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_HOSTID": f"{site}-{rank}"}
    if ranks[site] > 1:
        place = f"tcp://127.0.0.1:{port + 5 + site}"
        backend = "cpu:gloo,cuda:nccl" if DEVICE.type == "cuda" else "gloo"
        dist.init_process_group(backend, place, rank=rank, world_size=ranks[site])
    try:
        return work(ranks, site, rank, port)
    except Exception:
        traceback.print_exc()  # The others may wait for this rank for long.
        raise


def on_sites(work, ranks, sites=None, port=None):
    places = [(site, k) for site in sites or range(len(ranks)) for k in range(ranks[site])]
    port = port or next(PORTS)
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, CONTEXT)) for _ in places]
        started = [
            pool.submit(in_rank, work, ranks, *place, port)
            for pool, place in zip(pools, places, strict=True)
        ]
        return [it.result() for it in started]


def wrapped(model, local, ranks, site, port, algorithm, **options):
    sites = [f"127.0.0.1:{port + k}" for k in range(len(ranks))]
    options |= {"algorithm": algorithm, "site": site, "sites": sites, "same_batches": True}
    return GossipOptimizer(model, local, f"ring:{len(ranks)}", **options)


@contextmanager
def ours(algorithm, survive, model, local, ranks, site, rank, port):
    yield (optimizer := wrapped(model, local, ranks, site, port, algorithm, survive=survive))
    optimizer.close()


@contextmanager
def theirs(model, local, ranks, site, rank, port):
    from torchft import Manager, ProcessGroupGloo
    from torchft._torchft import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host, wait = "127.0.0.1", timedelta(seconds=120)
    server = None if site or rank else LighthouseServer(f"{host}:{port}", min_replicas=len(ranks))
    store = dist.TCPStore(host, port + 10 + site, is_master=not rank, wait_for_workers=False)
    place = {"store_addr": host, "store_port": store.port, "hostname": host}
    manager = Manager(
        *(ProcessGroupGloo(wait), model.load_state_dict, model.state_dict, len(ranks)),
        **place | {"rank": rank, "world_size": ranks[site], "replica_id": str(site)},
        lighthouse_addr=f"http://{host}:{port}",
        use_async_quorum=False,
        init_sync=False,
        timeout=wait,
    )
    outer = [torch.optim.SGD(it.parameters(), 0.7, 0.9, nesterov=True) for it in model]
    with DiLoCo(manager, list(model), local, outer, EVERY, fragment_sync_delay=DELAY):
        yield local
    time.sleep(2)  # for the slowest site to finish
    manager.shutdown()
    del server


def race(way, size, ranks, site, rank, port):
    """Return the memory that a way adds, in the rank's shards, and the seconds of each step."""
    model, local, step = built(size, ranks[site])
    pause = 0.05 + 2.4e-9 * size
    step(local), forget_peak()
    before, laps = memory("VmRSS"), []
    with way(model, local, ranks, site, rank, port) if way else nullcontext(local) as optimizer:
        for _ in range(2 * EVERY + DELAY):
            time.sleep(pause if way else 0.01)
            laps.append(step(optimizer))
    return (memory() - before) / (4 * size / ranks[site]), mean(laps[-EVERY:])


def torchft(sizes=(10, 100, 500)):
    ways = {
        "torchft": theirs,
        "eigengossip": partial(ours, f"diloco,{STREAMED}", False),
        "with `survive`": partial(ours, f"diloco,{STREAMED}", True),
        "and `int4`": partial(ours, f"diloco,{STREAMED},compress=int4", True),
    }

    def row(millions, ranks):
        found = {
            name: list(zip(*on_sites(partial(race, way, millions * 10**6), ranks), strict=True))
            for name, way in ({"bare": None} | ways).items()
            if name != "and `int4`" or millions < 500  # Two such sites do not fit 24 GB.
        }
        bare = mean(found.pop("bare")[1])
        cells = [f"{1000 * (mean(t) - bare):.1f} ms, {max(m):.2f}" for m, t in found.values()]
        return [f"{millions}M", "FSDP2" if ranks[0] > 1 else "Plain", *cells, ""][: 2 + len(ways)]

    rows = (row(millions, [n, n]) for millions in sizes for n in (1, 2))
    print_table(["Parameters", "Sites", *ways], rows)


def phases(algorithm, survive, size, folder, ranks, site, rank, port):
    """Return the peak of each phase beyond the bare optimiser's, in bytes."""
    model, local, step = built(size, ranks[site])
    step(local)
    before, peaks = memory("VmRSS"), {}

    @contextmanager
    def phase(name):
        forget_peak()
        yield
        peaks[name] = memory() - before

    options = {"survive": True, "min_sites": len(ranks) - 1} if survive else {}
    while survive and site == 0 and not Path(folder, "running").exists():
        time.sleep(0.1)
    with phase("Starting"):
        optimizer = wrapped(model, local, ranks, site, port, algorithm, **options)
    with phase("Steps"):
        if site == 0:  # It may have joined, so it says when all stop.
            Path(folder, f"end-{optimizer.rounds // 16 * 16 + 32 + 16 * survive}").touch()
        while not any(optimizer.rounds >= int(it.name[4:]) for it in Path(folder).glob("end-*")):
            step(optimizer), time.sleep(0.05)
            if optimizer.rounds == 16:
                Path(folder, "running").touch()
    with phase("Saving"):
        save_checkpoint(folder, optimizer)
    with phase("Loading"):
        load_checkpoint(folder, optimizer)
    with phase("`consensus_error()`"):
        optimizer.consensus_error()
    with phase("`averaged()`"), optimizer.averaged():
        pass
    optimizer.close()
    return peaks


def bounds(size=100_000_000):
    int4 = "diloco,every=8,compress=int4"
    cases = [
        ("diloco,every=8", False, [1, 1, 1], 2),
        ("diloco,every=8", True, [1, 1, 1], 2),
        (int4, False, [1, 1, 1], 4),
        (int4, True, [1, 1, 1], 4),
        (f"{int4},fragments=4,delay=2", True, [1, 1, 1], 4.25),
        ("diloco,every=8", False, [2, 2], 2),
        ("diloco,every=8", True, [2, 2], 2),
        (int4, False, [2, 1], 4),
        ("all-reduce,every=8,outer=auto", True, [1, 1, 1], 2),
    ]

    def row(algorithm, survive, ranks, state):
        with tempfile.TemporaryDirectory() as folder:
            found = on_sites(partial(phases, algorithm, survive, size, folder), ranks)
        held = [4 * size / n for n in ranks for _ in range(n)]
        peaks = [
            max(it[name] / own for it, own in zip(found, held, strict=True)) for name in found[0]
        ]
        name = f"`{algorithm}`" + ", `survive`" * survive
        bound = state + 0.25 + 2**27 / min(held)
        return (
            name,
            "+".join(map(str, ranks)),
            state,
            f"{bound:.2f}",
            *(f"{it:.2f}" for it in peaks),
        )

    names = "Starting", "Steps", "Saving", "Loading", "`consensus_error()`", "`averaged()`"
    print_table(["", "Ranks", "State", "Bound", *names], itertools.starmap(row, cases))


def planned_memory(size, gossip, algorithm, ranks, layout=None):
    """Return what a plan gives for one way to train."""
    gossip = eg.topology(gossip)
    sites = {str(site): {"ranks": ranks} for site in range(gossip.n)}
    links = eg.read_links(gossip.n, latency="1ms", bandwidth="1Gbit", sites=sites)
    machines = replace(machines_of(links, size, "1s"), layout=layout or eg.Layout())
    return cost_of(machines, gossip, eg.algorithm(algorithm)).memory


def whole_peak(algorithm, survive, size, ranks, site, rank, port):
    """Return the peak of a rank that trains with AdamW, with its model."""
    before = memory("VmRSS")
    model, _, step = built(size, ranks[site])
    local = torch.optim.AdamW(model.parameters())
    optimizer = wrapped(model, local, ranks, site, port, algorithm, survive=survive)
    for _ in range(18):
        step(optimizer)
    optimizer.close()
    return memory() - before


def plans(size=100_000_000):
    int4 = "diloco,every=8,compress=int4,fragments=4,delay=2"
    cases = [
        ("dsgd,optimizer=adamw", False, [1, 1, 1]),
        ("diloco,every=8", False, [1, 1, 1]),
        (int4, False, [1, 1, 1]),
        (int4, True, [1, 1, 1]),
        (int4, True, [2, 2, 2]),
        ("all-reduce,optimizer=adamw,every=8,outer=auto", False, [2, 2]),
    ]

    def row(algorithm, survive, ranks):
        due = planned_memory(size, f"ring:{len(ranks)}", algorithm, ranks[0])
        peak = max(on_sites(partial(whole_peak, algorithm, survive, size), ranks))
        name, sites = f"`{algorithm}`" + ", `survive`" * survive, "+".join(map(str, ranks))
        return name, sites, f"{peak / 1e9:.2f}", f"{due / peak - 1:+.0%}"

    print_table(["", "Ranks", "Peak, GB", "Error of the plan"], itertools.starmap(row, cases))


def passes(algorithm, survive, echo, size, ranks, site, rank, port):
    """Return the CPU time of the thread that makes an exchange, in copies of the model.

    With ``echo`` one site runs alone, and gets its own messages back as its neighbours'.
    """
    model, local, _ = built(size, 1)
    model.zero_grad()
    optimizer = wrapped(model, local, ranks, site, port, algorithm, survive=survive)
    optimizer.step(), optimizer.step()
    posted, carrying, real = {}, [0.0], Gateway.fetch

    def spent(call):
        start = time.thread_time() - carrying[0]
        call()
        return time.thread_time() - carrying[0] - start

    def fetch(self, tag, sizes, purpose):
        if tag not in posted:
            return real(self, tag, sizes, purpose)
        start = time.thread_time()
        found = {k: [part.copy() for part in own] for k, own in posted.pop(tag).items()}
        carrying[0] += time.thread_time() - start
        return found

    if echo and site:
        time.sleep(10)
        return optimizer.close()
    if echo:
        Gateway.post, Gateway.fetch = lambda _, tag, own, held: posted.update({tag: own}), fetch
    source, target = torch.ones(2, size)
    laps = [(spent(optimizer.step), spent(lambda: target.copy_(source))) for _ in range(8)][2:]
    optimizer.close()
    return median(step for step, _ in laps) / median(copy for _, copy in laps)


def arithmetic(size=50_000_000):
    def row(algorithm):
        ways = (False, True), (False, False), (True, False)
        found = (on_sites(partial(passes, algorithm, *it, size), [1] * 3) for it in ways)
        return f"`{algorithm}`", *(f"{mean(filter(None, it)):.1f}" for it in found)

    names = "dsgd", "diloco,every=1", "diloco,every=1,compress=int4"
    header = "Two neighbours", "Alone", "Three sites on two cores", "The same with `survive`"
    print_table(header, map(row, names))


if __name__ == "__main__":
    CONTEXT.set_forkserver_preload(["__main__", "torch._dynamo", "torchft"])
    parts = {"torchft": torchft, "bounds": bounds, "plans": plans, "arithmetic": arithmetic}
    for part in sys.argv[1:] or parts:
        parts[part]()
