"""`seconds_per_round` beside sites on emulated links: round_times.py [fitted] [other] [ddp].

It needs root. The model reads the links that `probe` has measured. A gradient is a sleep, as on an
accelerator.
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from harness import print_table, seconds
from systems import ddp
from torch import nn
from wan import addresses, on_sites

import eigengossip as eg
from eigengossip.runtime import probing
from eigengossip.runtime.network import descriptors
from eigengossip.timing.rounds import Machines
from eigengossip.torch import GossipOptimizer, probe

COMPUTE, WARM_UP, TIMED = 0.05, 24, 10  # The last two count exchanges, or half as many rare ones.
WAYS = {
    "Ring": ("ring", "dsgd"),
    "One-peer": ("one-peer-exp", "dsgd"),
    "All-reduce": ("complete", "all-reduce"),
    "DiLoCo, int4": ("complete", "all-reduce,every=8,outer=local,compress=int4"),
    "Line, streamed": ("line", "dsgd,every=8,outer=local,compress=bfloat16,fragments=2,delay=3"),
}


class Setting(NamedTuple):
    sites: int
    milliseconds: int
    mbit: int
    parameters: int
    transport: str = "sites"
    bbr: bool = True

    @property
    def name(self):
        return f"{self.sites}, {self.milliseconds} ms, {self.mbit:,} Mbit/s"


#: The model's constants were fitted on the first kind, and on bare transfers.
SETTINGS = {
    "fitted": [
        Setting(3, 5, 100, 600_000),
        Setting(3, 60, 20, 100_000),
        Setting(3, 75, 1000, 4_000_000),
        Setting(3, 40, 200, 1_000_000, bbr=False),
        Setting(3, 75, 1000, 8_000_000, "group"),
    ],
    "other": [
        Setting(4, 1, 1000, 2_000_000),
        Setting(4, 1, 20, 100_000),
        Setting(4, 25, 300, 1_500_000),
        Setting(3, 100, 50, 250_000),
        Setting(3, 150, 20, 60_000),
        Setting(3, 150, 1000, 3_000_000),
        Setting(4, 30, 100, 500_000, bbr=False),
        Setting(4, 50, 500, 3_000_000, "group"),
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


def measured(setting, how):
    """Return the probed links, and what each site has timed."""
    n = setting.sites
    with tempfile.TemporaryDirectory() as folder:
        work = partial(how, setting, table := Path(folder, "0.csv"))
        paces = on_sites(work, np.full((n, n), setting.milliseconds), setting.mbit)
        print(setting, table.read_text(), paces, file=sys.stderr)
        return eg.read_links(table), paces


def ddp_row(setting):
    links, paces = measured(setting, measure_ddp)
    real = np.mean(paces)
    model = Machines(links, setting.parameters, COMPUTE).ddp_seconds(np.arange(links.n))
    return [setting.name, f"{setting.parameters:,}", f"{real:.3f}, {model / real - 1:+.0%}"]


def compare(setting):
    """Return the real and the modelled seconds of each way, and the real ones while warming up."""
    n, (links, paces) = setting.sites, measured(setting, measure)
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


def report(settings):
    found = [compare(setting) for setting in settings]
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
    for kind in sys.argv[1:] or [*SETTINGS, "ddp"]:
        if kind == "ddp":
            print_table(["Sites and links", "Parameters", "DDP"], map(ddp_row, SETTINGS["other"]))
        else:
            report(SETTINGS[kind])
