"""The model of a round's time beside real ranks, each under its own torchrun behind a slow link.

It needs root and iproute2.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from harness import print_table
from hosts import on_ranks
from ranks import minibatches, sgd, stepper, timed
from torch import nn

import eigengossip as eg
from eigengossip.torch import GossipOptimizer, join, probe

# Ranks, the rate of each one's line, TCP's congestion control, and the width of a hidden layer.
SETTINGS = [
    (8, "100Mbit", "cubic", 5000),
    (8, "100Mbit", "bbr", 5000),
    (5, "200Mbit", "cubic", 2000),
    (8, "10Mbit", "cubic", 80),
]
WAYS = {
    "ring": ("ring:{}", "dsgd"),
    "one-peer": ("one-peer-exp:{}", "dsgd"),
    "all-reduce": ("complete:{}", "all-reduce"),
    "one-peer, overlap-bfloat16": ("one-peer-exp:{}", "overlap-bfloat16"),
    "ring, every 4": ("ring:{},local-steps=4", "dsgd"),
}
ROUNDS = 12


def network(width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


def measure(width: int, table: Path) -> tuple[float, dict[str, float]]:
    """Probe the links, and return the seconds of a round without messages and of each way."""
    join()
    probe(table)
    batches = minibatches(0)

    def pace(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
        timed(step := stepper(model, optimizer), batches, 4)
        return timed(step, batches, ROUNDS) / ROUNDS

    compute, paces = pace(model := network(width), sgd(model.parameters())), {}
    for name, (spec, algorithm) in WAYS.items():
        model, gossip = network(width), spec.format(dist.get_world_size())
        local = sgd(model.parameters())
        paces[name] = pace(model, GossipOptimizer(model, local, gossip, algorithm=algorithm))
    return compute, paces


def rows(table: Path) -> Iterator[list[str]]:
    for ranks, rate, tcp, width in SETTINGS:
        compute, paces = on_ranks(partial(measure, width, table), ranks, rate.lower(), tcp)
        parameters = sum(p.numel() for p in network(width).parameters())
        sources = eg.read_links(ranks, latency=0, bandwidth=rate), eg.read_links(table)
        for name, (spec, algorithm) in WAYS.items():
            size = {"parameters": parameters, "compute": f"{compute}s", "algorithm": algorithm}
            models = (eg.seconds_per_round(spec.format(ranks), it, **size) for it in sources)
            errors = (f"{model / paces[name] - 1:+.0%}" for model in models)
            yield [
                str(ranks),
                f"{rate}, {tcp}",
                f"{parameters:,}",
                name,
                f"{paces[name]:.3f}",
                *errors,
            ]


if __name__ == "__main__":
    header = ["Ranks", "Line", "Parameters", "Gossip", "Real, s", "From the rate", "From a probe"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, rows(Path(folder, "links.csv")))
