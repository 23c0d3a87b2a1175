"""Sites on links of long latency: ``python benchmarks/sites.py [exchange] [hidden]``, as root."""

import sys
import time
import warnings
from functools import partial
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from harness import print_table, seconds
from torch import nn
from wan import addresses, on_sites

from eigengossip.torch import GossipOptimizer

PARAMETERS, LAPS, PAUSE = 12_000_000, 7, 2


def wrapped(site, n, size, port, algorithm="dsgd"):
    warnings.simplefilter("ignore")
    model = nn.ParameterList([torch.zeros(size)])
    local = torch.optim.SGD(model.parameters(), 0.1)
    return GossipOptimizer(
        model, local, f"ring:{n}", algorithm=algorithm, site=site, sites=addresses(n, port)
    )


def exchanges(site):
    """Return the seconds of each contestant's exchanges. They take turns, each after a pause."""
    from eigengossip.runtime.transport import streams

    dist.init_process_group("gloo", f"tcp://{addresses(1, 29500)[0]}", rank=site, world_size=2)
    outbox, inbox = torch.zeros(2, PARAMETERS)

    def plain():
        for work in [dist.irecv(inbox, 1 - site), dist.isend(outbox, 1 - site)]:
            work.wait()

    ours = wrapped(site, 2, PARAMETERS, 29400)
    streams.can_stay_warm = lambda: False
    cubic = wrapped(site, 2, PARAMETERS, 29401)
    calls = {
        "One Gloo send and receive": plain,
        "eigengossip": ours.step,
        "eigengossip, without BBR": cubic.step,
    }
    laps = {name: [] for name in calls}
    for _ in range(LAPS + 1):
        for name, call in calls.items():
            dist.barrier()
            time.sleep(PAUSE - time.time() % 1 + 1)  # Both sites have this machine's clock.
            laps[name].append(seconds(call))
    ours.close(), cubic.close()
    return {name: own[1:] for name, own in laps.items()}


def exchange():
    found = on_sites(exchanges, np.full((2, 2), 50), 1000)
    laps = {name: np.max([site[name] for site in found], axis=0) for name in found[0]}
    line, first = 32 * PARAMETERS / 1e9, median(next(iter(laps.values())))
    rows = (
        [
            name,
            f"{median(t):.2f} ({min(t):.2f} to {max(t):.2f})",
            f"{first / median(t):.2f}x",
            f"{line / median(t):.0%}",
        ]
        for name, t in laps.items()
    )
    print_table(["48 MB each way", "Seconds", "Against Gloo", "Of the line"], rows)


def paces(specs, site):
    """Return the steps a second under each algorithm, where a gradient is a sleep of 50 ms."""
    found = {}
    for number, spec in enumerate([None, *specs]):
        optimizer = wrapped(site, 3, 2_000_000, 29400 + number, spec or "dsgd")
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
    parts = {"exchange": exchange, "hidden": hidden}
    for part in sys.argv[1:] or parts:
        parts[part]()
