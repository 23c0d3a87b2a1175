"""`seconds_per_round` beside sites on emulated links.

``python -m benchmarks.planning.round_times FOLDER [fitted] [other] [ddp]``.

It needs root, and keeps what it measures in the folder. The model reads the links that `probe` has
measured. A gradient is a sleep, as on an accelerator.
"""

import math
import pickle
import sys
import time
import warnings
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from scipy.spatial.distance import squareform
from torch import nn

import eigengossip as eg
from benchmarks.support.harness import print_table, seconds
from benchmarks.support.systems import ddp
from benchmarks.support.wan import addresses, on_sites
from eigengossip.runtime import probing
from eigengossip.runtime.network import descriptors
from eigengossip.timing.rounds import Machines
from eigengossip.torch import GossipOptimizer, probe

COMPUTE, WARM_UP, TIMED = 0.05, 16, 12  # The last two count exchanges, or half as many rare ones.
WAYS = {
    "Ring": ("ring", "dsgd"),
    "One-peer": ("one-peer-exp", "dsgd"),
    "All-reduce": ("complete", "all-reduce"),
    "DiLoCo, int4": ("complete", "all-reduce,every=8,outer=local,compress=int4"),
    "Line, streamed": ("line", "dsgd,every=8,outer=local,compress=bfloat16,fragments=2,delay=3"),
}


class Setting(NamedTuple):
    """The one-way latency may be given for each pair, and the rate for each site."""

    sites: int
    milliseconds: Any
    mbit: Any
    parameters: int
    transport: str = "sites"
    bbr: bool = True
    mtu: int = 9000

    @property
    def latencies(self):
        return squareform(np.broadcast_to(self.milliseconds, math.comb(self.sites, 2)))

    @property
    def name(self):
        spans = (
            " to ".join(f"{v:,}" for v in sorted({np.min(it), np.max(it)})) for it in self[1:3]
        )
        return "{}, {} ms, {} Mbit/s".format(self.sites, *spans)


#: The model's constants were fitted on the first kind, on other runs with equal links, and on bare
#: transfers.
SETTINGS = {
    "fitted": [
        Setting(4, (10, 70, 90, 60, 100, 30), 100, 400_000),
        Setting(3, 150, 20, 60_000),
        Setting(3, 150, 1000, 3_000_000),
        Setting(4, 25, 300, 1_500_000),
        Setting(4, 1, 20, 100_000),
        Setting(4, 30, (50, 50, 50, 10), 54_000, mtu=1500),
        Setting(3, (20, 80, 90), (200, 50, 100), 400_000, mtu=1500),
        Setting(4, 50, 500, 2_000_000, "group"),
    ],
    "other": [
        Setting(4, 2, 1000, 2_000_000),
        Setting(4, (5, 40, 75, 45, 70, 110), 200, 800_000),
        Setting(3, 100, 50, 250_000),
        Setting(3, (40, 120, 140), 10, 40_000, mtu=1500),
        Setting(4, 20, (100, 100, 30, 300), 200_000, mtu=1500),
        Setting(3, (60, 90, 130), (1000, 500, 1000), 2_000_000),
        Setting(4, (15, 30, 50, 25, 40, 20), 100, 400_000, bbr=False),
        Setting(3, (20, 40, 50), 300, 1_500_000, "group"),
    ],
}


def measure(setting, table, site):
    """Probe the links, and return the seconds of a step alone and in each way."""
    warnings.simplefilter("ignore")
    if not setting.bbr:
        descriptors.can_use_bbr = probing.can_use_bbr = lambda: False
    n, paces = setting.sites, {}
    probe(table.with_stem(str(site)), seconds=0.3, site=site, sites=addresses(n))
    if setting.transport == "group":
        dist.init_process_group("gloo", f"tcp://{addresses(1, 29500)[0]}", rank=site, world_size=n)

    def train(optimizer, steps):
        for _ in range(steps):
            time.sleep(COMPUTE)
            optimizer.step()

    for port, (name, (family, algorithm)) in enumerate(WAYS.items(), 29401):
        (x,) = model = nn.ParameterList([torch.zeros(setting.parameters)])
        x.grad, local = torch.randn(len(x)), torch.optim.SGD(model.parameters(), 0.1)
        paces.setdefault(None, seconds(partial(train, local, 4)) / 4)
        place = {"site": site, "sites": addresses(n, port)} if setting.transport == "sites" else {}
        optimizer = GossipOptimizer(model, local, f"{family}:{n}", algorithm=algorithm, **place)
        every = eg.algorithm(algorithm).timing.every
        warm_up, timed = (it if every == 1 else it // 2 * every for it in (WARM_UP, TIMED))
        paces[name, "cold"] = seconds(partial(train, optimizer, warm_up)) / warm_up
        paces[name] = seconds(partial(train, optimizer, timed)) / timed
        optimizer.close()
    return paces


def measure_ddp(setting, table, site):
    """Probe the links, and return the seconds of a step of DDP with its float16 hook."""
    probe(table.with_stem(str(site)), seconds=0.3, site=site, sites=addresses(setting.sites))
    model, inputs = nn.Linear(setting.parameters, 1, bias=False), torch.ones(setting.parameters)

    def train(module, steps):
        for _ in range(steps):
            module(inputs).backward()
            time.sleep(COMPUTE)

    with ddp(site, setting.sites, model, None, 29500) as (module, _):
        train(module, 4)
        return seconds(partial(train, module, TIMED)) / TIMED


def measured(folder, setting, how):
    """Return the probed links, and what each site has timed."""
    folder /= f"{how.__name__} {setting.name} {setting.parameters}".replace("/s", "")
    table, path = folder / "0.csv", folder / "paces.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        work = partial(how, setting, table)
        path.write_bytes(
            pickle.dumps(on_sites(work, setting.latencies, setting.mbit, 1e6, setting.mtu))
        )
    return eg.read_links(table), pickle.loads(path.read_bytes())


def ddp_row(folder, setting):
    links, paces = measured(folder, setting, measure_ddp)
    real = np.mean(paces)
    model = Machines(links, setting.parameters, COMPUTE).ddp_seconds(np.arange(links.n))
    return [setting.name, f"{setting.parameters:,}", f"{real:.3f}, {model / real - 1:+.0%}"]


def compare(folder, setting):
    """Return the real and the modelled seconds of each way, and the real ones while warming up."""
    n, (links, paces) = setting.sites, measured(folder, setting, measure)
    size = {"parameters": setting.parameters, "transport": setting.transport}
    size["compute"] = f"{np.mean([site[None] for site in paces])}s"
    return [
        (
            np.mean([site[name] for site in paces]),
            eg.seconds_per_round(f"{family}:{n}", links, algorithm=algorithm, **size),
            np.mean([site[name, "cold"] for site in paces]),
        )
        for name, (family, algorithm) in WAYS.items()
    ]


def report(folder, settings):
    found = [compare(folder, setting) for setting in settings]
    rows = (
        [
            it.name,
            "One stream" if it.transport == "group" else "BBR" if it.bbr else "CUBIC",
            f"{it.parameters:,}",
            *(f"{real:.3f}, {model / real - 1:+.0%}" for real, model, _ in own),
        ]
        for it, own in zip(settings, found, strict=True)
    )
    print_table(["Sites and links", "TCP", "Parameters", *WAYS], rows)
    errors = np.array([abs(model / real - 1) for own in found for real, model, _ in own])
    colder = [cold / real for own in found for real, _, cold in own]
    pairs = [(a, b) for own in found for a, b in combinations(sorted(own), 2) if b[0] > 1.2 * a[0]]
    print(
        f"{(errors <= 0.2).sum()} of {len(errors)} are within 20%, with a median error of "
        f"{np.median(errors):.0%}. Of {len(pairs)} pairs that differ by more, "
        f"{sum(a[1] < b[1] for a, b in pairs)} are in the right order. While warming up, a step "
        f"takes a median of {np.median(colder):.2f} times as long, and at most {max(colder):.2f}.\n"
    )


if __name__ == "__main__":
    out = Path(sys.argv[1])
    for kind in sys.argv[2:] or [*SETTINGS, "ddp"]:
        if kind == "ddp":
            rows = (ddp_row(out, setting) for setting in SETTINGS["other"])
            print_table(["Sites and links", "Parameters", "DDP"], rows)
        else:
            report(out, SETTINGS[kind])
