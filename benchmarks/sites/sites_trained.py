"""Seconds to a test loss for ``gpt`` on four distant sites, beside torchft. It needs root.

The sites are AWS regions, with lines of 10 Mbit/s. All contestants start from the same weights,
read the same windows and have the same optimisers. Each site keeps a copy of its model every few
steps, and the loss is that of their mean, measured afterwards.
"""

import math
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn

import eigengossip as eg
from benchmarks.support.harness import print_table, real_networks
from benchmarks.support.systems import lighthouse, ours, torchft
from benchmarks.support.wan import on_sites
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch import gpt
from eigengossip.torch.engine.rank import local_optimizers

REGIONS = (
    *("N_Virginia", "N_California", "Frankfurt", "Tokyo"),
    *("Oregon", "Ireland", "Seoul", "Canada"),
)
SHAPE, TARGET, BATCH, LOOK, MBIT, MTU = {"width": 96, "context": 32}, 2.1, 4, 12, 10, 1500
#: The learning rate, the outer rate and momentum, and the steps of a run.
TUNED = {"adamw": (0.0012, 1, 0.5, 960), "muon": (0.003, 1, 0.5, 672)}


def contestants():
    """Yield the optimiser, the name and the way of each."""
    for optimizer, (_, rate, momentum, _) in TUNED.items():
        for every, delay in (48, 24), (96, 24), (96, 48), (192, 24), (192, 48), (384, 24):
            keys = f"every={every},delay={delay}"
            theirs = partial(torchft, every=every, delay=delay, rate=rate, momentum=momentum)
            yield optimizer, f"torchft, `{keys}`", theirs
        for every in 24, 48, 96:
            keys = f"every={every},delay={every // 4},fragments=4,compress=int2"
            yield (
                optimizer,
                f"ours, `{keys}`",
                partial(ours, gossip="ring", algorithm=f"muloco,{keys}"),
            )


def latencies(count):
    """Return the milliseconds between the first regions, one way."""
    (path,) = real_networks("aws-latencies.csv") or sys.exit()
    links = eg.read_links(path)
    own = [links.network.names.index(region) for region in REGIONS[:count]]
    return 1000 * links.latencies[np.ix_(own, own)]


def loss(module, split, rows):
    logits, targets = module(torch.tensor(split.held[rows])), torch.tensor(split.targets[rows])
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())


def fresh(shape):
    problem = gpt(**shape)
    return problem.factory.build(0, torch.empty(0)), problem.data


def train(way, optimizer, shape, n, steps, looks, site):
    """Return the seconds from the first step to each of some, and this site's model then."""
    warnings.simplefilter("ignore")
    (model, data), method, found = fresh(shape), eg.algorithm("dsgd", optimizer=optimizer), []
    decay = method.optimizer.weight_decay
    local = local_optimizers(
        model, Recipe(None, TUNED[optimizer][0], 1, method, weight_decay=decay)
    )
    draws = np.random.default_rng(site).integers(len(data.train), size=(steps, BATCH))
    serving = lighthouse(29400, n) if way.func is torchft and not site else nullcontext()
    with serving, way(site, n, model, local, 29400) as (module, stepping):
        for step, rows in enumerate(draws, 1):
            loss(module, data.train, rows).backward()
            stepping.step()
            model.zero_grad()
            if step == 1 or step in looks:
                weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
                found.append((time.perf_counter(), weights))
    return [(moment - found[0][0], weights) for moment, weights in found[1:]]


def timed_steps(way, optimizer, shape, milliseconds, first, last):
    """Return the mean seconds of some steps, at the slowest site."""
    run = partial(train, way, optimizer, shape, len(milliseconds), last, (first, last))
    found = on_sites(run, milliseconds, MBIT, 1e6, MTU)
    return max(end - start for (start, _), (end, _) in found) / (last - first)


@torch.no_grad()
def measure(optimizer, name, way):
    """Return the row of a contestant."""
    (model, data), steps = fresh(SHAPE), TUNED[optimizer][-1]
    looks = range(LOOK, steps + 1, LOOK)
    sites = on_sites(
        partial(train, way, optimizer, SHAPE, 4, steps, looks), latencies(4), MBIT, 1e6, MTU
    )
    for step, *found in zip(looks, *sites, strict=True):
        times, weights = zip(*found, strict=True)
        nn.utils.vector_to_parameters(torch.tensor(np.mean(weights, axis=0)), model.parameters())
        if loss(model, data.test, slice(0, None, 200)) <= TARGET:
            return optimizer, name, step, f"{max(times):.1f}"
    return optimizer, name, math.inf, f"over {max(times):.1f}"


if __name__ == "__main__":
    header = "Optimiser", "", f"Steps to a loss of {TARGET}", "Seconds"
    print_table(header, (measure(*it) for it in contestants()))
