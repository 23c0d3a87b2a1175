"""The share of a training step that `GossipOptimizer`'s checks take, on one core.

Each check is timed where it is called, in a job of one site that exchanges in every step.
"""

import time
from collections import Counter
from functools import wraps

import torch
from torch import nn

from benchmarks.support.harness import print_table, use_one_core
from eigengossip.runtime.guards import batches, bypass, effect, growth
from eigengossip.torch import GossipOptimizer

STEPS = 5000
SPENT = Counter()


def time_calls(owner, name):
    usual = getattr(owner, name)

    @wraps(usual)
    def timed(*arguments, **options):
        start = time.perf_counter()
        try:
            return usual(*arguments, **options)
        finally:
            SPENT["checks"] += time.perf_counter() - start

    setattr(owner, name, timed)


def transformer(width, layers):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True)
    blocks = nn.TransformerEncoder(layer, layers)
    return nn.Sequential(nn.Embedding(256, width), blocks, nn.Linear(width, 256))


def row(name, model, shape, **options):
    sites = {"site": 0, "sites": "127.0.0.1:29400"}
    optimizer = GossipOptimizer(
        model, torch.optim.AdamW(model.parameters()), "isolated:1", **sites, **options
    )
    optimizer._rounds._batches = batches.Batches(model, optimizer.peers)  # as if it had neighbours
    SPENT.clear()
    start = time.perf_counter()
    for _ in range(STEPS):
        tokens = torch.randint(256, shape)
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start
    optimizer.close()
    return name, f"{1000 * seconds / STEPS:.2f}", f"{SPENT['checks'] / seconds:.2%}"


if __name__ == "__main__":
    use_one_core()
    time_calls(effect, "sample"), time_calls(effect.Effect, "_judge")
    time_calls(batches.Batches, "stepped"), time_calls(bypass.Bypass, "check")
    time_calls(growth.Growth, "allows")
    jobs = {
        "Two layers, 16 thousand parameters": lambda: (
            nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256)),
            (4, 16),
        ),
        "Transformer, 0.2 million": lambda: (transformer(48, 6), (4, 16)),
    }
    policies = {
        "": {},
        ", `survive`": {"survive": True},
        ", `survive`, `diloco`": {"survive": True, "algorithm": "diloco"},
    }
    rows = (
        row(name + text, *build(), **options)
        for name, build in jobs.items()
        for text, options in policies.items()
    )
    print_table(["Job", "ms a step", "In checks"], rows)
