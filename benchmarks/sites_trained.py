"""Seconds to a test loss for ``gpt`` on four distant sites, beside DDP and torchft. It needs root.

The sites are AWS regions, with lines of 1 Gbit/s. All contestants start from the same weights, read
the same windows and use AdamW. Each site keeps a copy of its model every few steps, and the loss is
that of their mean, measured afterwards.
"""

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
TARGET, BATCH, LOOK, STEPS, TIMED_DDP_STEPS = 2.1, 4, 24, 2304, 24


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
    optimizer = GossipOptimizer(
        model, local, gossip, algorithm=spec, site=site, sites=addresses(4, port)
    )
    yield model, optimizer
    optimizer.close()


@contextmanager
def torchft(every, fragments, delay, rate, momentum, site, model, local, port):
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
    outer = [torch.optim.SGD(it.parameters(), rate, momentum, nesterov=True) for it in parts]
    options = {"fragment_sync_delay": delay, "use_bucketization": True, "pin_memory": False}
    with DiLoCo(manager, parts, local, outer, every, **options):
        yield model, local
    time.sleep(2)  # for the slowest site to finish
    manager.shutdown()
    if lighthouse:
        lighthouse.shutdown()


#: Each contestant, with its learning rate. Both kinds of DiLoCo try the same settings.
CONTESTANTS = {"DDP, float16 hook": (ddp, 0.01)}
for every, delay in (24, 12), (48, 24), (96, 48):
    for rate, momentum in (0.7, 0.7), (0.7, 0.9):
        keys = f"every={every},delay={delay},outer-lr={rate:g},outer-momentum={momentum}"
        CONTESTANTS[f"torchft, `{keys}`"] = partial(torchft, every, 1, delay, rate, momentum), 0.006
        CONTESTANTS[f"ours, `{keys}`"] = partial(ours, "complete:4", f"diloco,{keys}"), 0.006


def loss(module, split, rows):
    logits, targets = module(torch.tensor(split.held[rows])), torch.tensor(split.targets[rows])
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())


def fresh():
    problem = gpt(width=48, context=32)
    return problem.factory.build(0, torch.empty(0)), problem.data


def train(name, steps, port, site):
    """Return the seconds at each look, and this site's model then."""
    warnings.simplefilter("ignore")
    (model, data), (contestant, rate) = fresh(), CONTESTANTS[name]
    local, looks = torch.optim.AdamW(model.parameters(), rate, fused=True), []
    draws = np.random.default_rng(site).integers(len(data.train), size=(steps, BATCH))
    with contestant(site, model, local, port) as (module, optimizer):
        for step, rows in enumerate(draws, 1):
            loss(module, data.train, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 1 or step % LOOK == 0:
                weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
                looks.append((time.perf_counter(), weights))
    return [(moment - looks[0][0], weights) for moment, weights in looks[1:]]


@torch.no_grad()
def measure(name, number, milliseconds):
    """Return the steps and the seconds to the target. DDP's steps are counted without latency."""
    is_ddp, (model, data) = name.startswith("DDP"), fresh()
    run = partial(train, name, STEPS // (1 + is_ddp), 29400 + number)
    for look, found in enumerate(
        zip(*on_sites(run, milliseconds * (not is_ddp), 1000), strict=True)
    ):
        times, weights = zip(*found, strict=True)
        nn.utils.vector_to_parameters(torch.tensor(np.mean(weights, axis=0)), model.parameters())
        if loss(model, data.test, slice(0, None, 200)) > TARGET:
            continue
        steps = LOOK * (look + 1)
        if not is_ddp:
            return steps, max(times)
        timed = on_sites(partial(train, name, TIMED_DDP_STEPS, 29399), milliseconds, 1000)
        return steps, steps * max(site[-1][0] for site in timed) / (TIMED_DDP_STEPS - 1)
    return math.inf, math.inf


if __name__ == "__main__":
    for path in real_networks("aws-latencies.csv"):
        links = eg.read_links(path)
        own = [links.network.names.index(region) for region in REGIONS]
        milliseconds = 1000 * links.latencies[np.ix_(own, own)]
        print(milliseconds.round(), end="\n\n")
        results = ((name, *measure(name, k, milliseconds)) for k, name in enumerate(CONTESTANTS))
        rows = ([name, steps, f"{taken:.1f}"] for name, steps, taken in results)
        print_table(["", f"Steps to a loss of {TARGET}", "Seconds"], rows)
