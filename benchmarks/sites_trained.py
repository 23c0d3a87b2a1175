"""Seconds to a test loss for ``gpt`` on four distant sites, beside DDP and torchft. It needs root.

The sites are AWS regions, with lines of 1 Gbit/s. All contestants start from the same weights, read
the same windows and use AdamW. Each site keeps a copy of its model every few steps, and the loss is
the mean over the sites' own models, measured afterwards.
"""

import copy
import logging
import math
import time
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from harness import print_table, real_networks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from wan import addresses, on_sites

import eigengossip as eg
from eigengossip.torch import GossipOptimizer, gpt

REGIONS = "N_Virginia", "N_California", "Frankfurt", "Tokyo"
TARGET, BATCH, LOOK, STEPS, TIMED_DDP_STEPS = 2.1, 4, 24, 960, 24
OUTER_LR, OUTER_MOMENTUM = 1.0, 0.7


@contextmanager
def ddp(site, model, local, port):
    dist.init_process_group("gloo", f"tcp://{addresses(1, port)[0]}", rank=site, world_size=4)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    yield wrapped, local
    dist.barrier()
    dist.destroy_process_group()


@contextmanager
def ours(gossip, spec, site, model, local, port):
    algorithm = eg.algorithm(spec, outer_lr=OUTER_LR, outer_momentum=OUTER_MOMENTUM)
    optimizer = GossipOptimizer(
        model, local, gossip, algorithm=algorithm, site=site, sites=addresses(4, port)
    )
    yield model, optimizer
    optimizer.close()


@contextmanager
def torchft(every, fragments, delay, site, model, local, port):
    from torchft import Manager, ProcessGroupGloo
    from torchft._torchft import LighthouseServer
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.local_sgd import DiLoCo

    logging.disable(logging.INFO)
    host, wait = addresses(4)[site].partition(":")[0], timedelta(seconds=60)
    lighthouse = LighthouseServer(f"{host}:{port}", min_replicas=4) if site == 0 else None
    store = dist.TCPStore(host, port + 100, is_master=True, wait_for_workers=False)
    group = ProcessGroupGloo(wait)
    manager = Manager(
        *(group, None, None, 4, False),
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{addresses(1, port)[0]}",
        replica_id=str(site),
        hostname=host,
        checkpoint_transport=PGTransport(group, wait, torch.device("cpu")),
        init_sync=False,
    )
    parts = [nn.ParameterList(list(model.parameters())[k::fragments]) for k in range(fragments)]
    outer = [
        torch.optim.SGD(it.parameters(), OUTER_LR, OUTER_MOMENTUM, nesterov=True) for it in parts
    ]
    options = {"fragment_sync_delay": delay, "use_bucketization": True, "pin_memory": False}
    with DiLoCo(manager, parts, local, outer, every, **options):
        yield model, local
    time.sleep(2)  # for the slowest site to finish
    manager.shutdown()
    if lighthouse:
        lighthouse.shutdown()


#: Each contestant, with its learning rate.
CONTESTANTS = {
    "DDP, float16 hook": (ddp, 0.01),
    **{
        f"torchft, every {every}, delay {delay}": (partial(torchft, every, 1, delay), 0.006)
        for every, delay in ((24, 12), (48, 24), (96, 48))
    },
    "torchft, every 48, 2 fragments, delay 12": (partial(torchft, 48, 2, 12), 0.006),
    **{
        f"`{gossip}`, `{spec}`": (partial(ours, gossip, spec), 0.006)
        for gossip, spec in (
            ("complete:4", "diloco,every=12,delay=8"),
            ("complete:4", "diloco,every=24,delay=8"),
            ("ring:4", "diloco,every=24,delay=8"),
        )
    },
}


def train(name, steps, port, site):
    """Return the seconds at each look, and the test loss of this site's model then."""
    warnings.simplefilter("ignore")
    problem, (contestant, rate) = gpt(width=48, context=32), CONTESTANTS[name]
    model, data = problem.factory.build(0, torch.empty(0)), problem.data
    local, looks = torch.optim.AdamW(model.parameters(), rate, fused=True), []
    draws = np.random.default_rng(site).integers(len(data.train), size=(steps, BATCH))

    def loss(module, split, rows):
        logits, targets = module(torch.tensor(split.held[rows])), torch.tensor(split.targets[rows])
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())

    with contestant(site, model, local, port) as (module, optimizer):
        for step, rows in enumerate(draws, 1):
            loss(module, data.train, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 1 or step % LOOK == 0:
                looks.append((time.perf_counter(), copy.deepcopy(model.state_dict())))
    time.sleep(3)  # So measuring takes no core from a site that still trains.
    found = []
    with torch.no_grad():
        for moment, weights in looks[1:]:
            model.load_state_dict(weights)
            found.append((moment - looks[0][0], float(loss(model, data.test, slice(0, None, 200)))))
    return found


def measure(name, number, milliseconds):
    """Return the steps and the seconds to the target. DDP's steps are counted without latency."""
    run = partial(train, name, STEPS, 29400 + number)
    found = np.array(on_sites(run, milliseconds * (name != "DDP, float16 hook"), 1000))
    times, losses = found[:, :, 0].max(axis=0), found[:, :, 1].mean(axis=0)
    if losses.min() > TARGET:
        return math.inf, math.inf
    steps = LOOK * (1 + (first := int(np.argmax(losses <= TARGET))))
    if name == "DDP, float16 hook":
        timed = on_sites(partial(train, name, TIMED_DDP_STEPS, 29399), milliseconds, 1000)
        return steps, steps * max(site[-1][0] for site in timed) / (TIMED_DDP_STEPS - 1)
    return steps, times[first]


if __name__ == "__main__":
    for path in real_networks("aws-latencies.csv"):
        links = eg.read_links(path)
        own = [links.network.names.index(region) for region in REGIONS]
        milliseconds = 1000 * links.latencies[np.ix_(own, own)]
        print(milliseconds.round(), end="\n\n")
        results = ((name, *measure(name, k, milliseconds)) for k, name in enumerate(CONTESTANTS))
        rows = ([name, steps, f"{taken:.1f}"] for name, steps, taken in results)
        print_table(["", f"Steps to a loss of {TARGET}", "Seconds"], rows)
