"""Seconds to a test loss for ``gpt`` on four distant sites, beside DDP and torchft. It needs root.

The sites are AWS regions, with lines of 1 Gbit/s. All contestants start from the same weights, read
the same windows and use AdamW. Each site keeps a copy of its model every few steps, and the loss is
that of their mean, measured afterwards.
"""

import math
import time
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from harness import print_table, real_networks
from systems import ddp, lighthouse, ours, torchft
from torch import nn
from wan import on_sites

import eigengossip as eg
from eigengossip.torch import gpt

REGIONS = "N_Virginia", "N_California", "Frankfurt", "Tokyo"
TARGET, BATCH, LOOK, STEPS, TIMED_DDP_STEPS = 2.1, 4, 24, 2304, 24
SETTINGS = [
    *((every, every // 2, 0.7, 0.7) for every in (48, 96, 192)),
    *((every, 12, 0.7, 0.7) for every in (96, 192, 384)),
    *((192, 3, 0.7, 0.7), (96, 48, 1, 0.5), (96, 48, 0.7, 0.9)),
]


#: Each contestant, with its learning rate. Both kinds of DiLoCo try the same settings.
CONTESTANTS = {"DDP, float16 hook": (ddp, 0.01)}
for every, delay, rate, momentum in SETTINGS:
    keys = f"every={every},delay={delay},outer-lr={rate:g},outer-momentum={momentum}"
    theirs = partial(torchft, every=every, delay=delay, rate=rate, momentum=momentum)
    CONTESTANTS[f"torchft, `{keys}`"] = theirs, 0.006
    CONTESTANTS[f"ours, `{keys}`"] = partial(ours, algorithm=f"diloco,{keys}"), 0.006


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
    serving = lighthouse(port, 4) if name.startswith("torchft") and not site else nullcontext()
    with serving, contestant(site, 4, model, local, port) as (module, optimizer):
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
