"""Probe, plan, then train ``gpt`` on emulated networks: plans_trained.py FOLDER [STAGE], as root.

It resumes from the folder, and ends after a stage if one is named: ``probe`` or ``plan``. A step is
padded to a fixed time, as on an accelerator. Each site keeps copies of its model, whose losses are
measured afterwards, as the plan measures them.
"""

import math
import pickle
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from harness import print_table
from systems import ddp
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from wan import addresses, on_sites

import eigengossip as eg
from eigengossip.torch import gpt, probe, train

N, COMPUTE, BATCH, ROUNDS, SEEDS, TIMED_DDP_STEPS = 4, 0.025, 4, 150, (11, 12), 16
MTU = 1500
ACROSS = np.arange(N)[:, None] // 2 != np.arange(N) // 2


class Network(NamedTuple):
    milliseconds: Any
    mbit: Any
    pair_mbit: Any = 1e6
    speeds: Any = (1,) * N
    no_route: Any = ()

    def run(self, work, *, detours=False):
        """With ``detours``, a third site's router carries what has no route, at no cost to it."""
        milliseconds = np.full((N, N), self.milliseconds)
        for a, b in self.no_route:
            milliseconds[[a, b], [b, a]] *= 2
        missing = () if detours else self.no_route
        return on_sites(work, milliseconds, self.mbit, self.pair_mbit, MTU, no_route=missing)


NETWORKS = {
    "even": Network(30, 50),
    "continents": Network(np.where(ACROSS, 70, 5), 100, np.where(ACROSS, 2, 1e6)),
    "slow-site": Network(30, [50, 50, 50, 3], speeds=(1, 1, 1, 0.8), no_route=[(0, 2)]),
}


def problem():
    return gpt(layers=1, width=48, context=32)


def kept(path, make):
    if not path.exists():
        path.write_bytes(cloudpickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def probed(network, table, site):
    probe(None if site else table, site=site, sites=addresses(N), no_route=network.no_route)


def planned(network, table):
    sites = {str(site): {"speed": speed} for site, speed in enumerate(network.speeds)}
    links, start = eg.read_links(table, sites=sites), time.process_time()
    plan = eg.plan(links, problem(), rounds=ROUNDS, batch_size=BATCH, compute=f"{COMPUTE}s")
    eg.save_plan(plan, table.parent)
    print(f"Planned in {time.process_time() - start:.0f} s of CPU time.", file=sys.stderr)
    return plan


def watched(seconds, every):
    """Pad each local step of this process, and return the list of their ends and models."""
    looks, start = [], None

    def before_forward(*_):
        nonlocal start
        start = start or time.perf_counter()

    def after_step(optimizer, *_):
        nonlocal start
        if isinstance(optimizer, torch.optim.AdamW):
            time.sleep(max(0, start + seconds - time.perf_counter()))
        else:  # The gossip is done too, and the next step begins.
            start = time.perf_counter()
            weights = nn.utils.parameters_to_vector(optimizer.param_groups[0]["params"])
            looks.append((start, None if (len(looks) + 1) % every else weights.detach().numpy()))

    nn.modules.module.register_module_forward_pre_hook(before_forward)
    register_optimizer_step_post_hook(after_step)
    return looks


def trained(network, plan, every, seed, site):
    warnings.simplefilter("ignore")
    model, rounds = problem(), every * math.ceil(1.4 * plan.best.rounds_to_target / every + 1)
    looks = watched(pad := COMPUTE / network.speeds[site], every)
    place = {"site": site, "sites": addresses(N)}
    train(plan.gossip, model, rounds=rounds, seed=seed, evaluations=1, **place)
    return [(moment - looks[0][0] + pad, weights) for moment, weights in looks[every - 1 :: every]]


def loss_of(seed):
    task = problem().task(N, seed, BATCH, np.dtype(np.float32))
    return lambda x: task.evaluate_quickly(
        {"x": np.broadcast_to(x, (N, x.shape[1])).copy()}, "node_loss"
    )


def crossing(losses, target):
    """Return the first of two looks in a row that are at the target."""
    there = np.array(losses) <= target
    return next(iter(np.flatnonzero(there[:-1] & there[1:])), None)


def real(network, plan, candidate, seed):
    """Return the steps and the seconds to the target."""
    every = candidate.local_steps * math.ceil(8 / candidate.local_steps)
    work = partial(trained, network, replace(plan, candidates=(candidate,)), every, seed)
    looks = list(zip(*network.run(work, detours=not candidate.runnable), strict=True))
    loss = loss_of(seed)
    k = crossing([loss(np.array([x for _, x in look])) for look in looks], plan.target.value)
    return (math.inf, math.inf) if k is None else ((k + 1) * every, max(t for t, _ in looks[k]))


def ddp_pace(network, ring, site):
    own = problem()
    model, inputs = own.factory.build(0, torch.empty(0)), torch.tensor(own.data.train.held[:BATCH])
    local, starts = torch.optim.AdamW(model.parameters()), []
    with ddp(ring.index(site), N, model, local, 29400) as (module, _):
        for _ in range(TIMED_DDP_STEPS + 5):
            starts.append(time.perf_counter())
            module(inputs).square().mean().backward()
            time.sleep(COMPUTE / network.speeds[site])  # which the one bucket could not hide
            local.step()
    return (starts[-1] - starts[4]) / TIMED_DDP_STEPS


def real_ddp(network, plan):
    """Time real steps. Their number is that of one node with all sites' batches, tuned afresh."""
    pace = max(network.run(partial(ddp_pace, network, list(plan.ring)), detours=True))
    settings = {"algorithm": "dsgd,optimizer=adamw", "batch_size": N * BATCH, "rounds": 2 * ROUNDS}

    def steps(rate, seed):
        own = {"step_size": rate, "seeds": [seed], "metrics": {"look": loss_of(seed)}}
        (run,) = eg.simulate("complete:1", problem(), evaluations=40, **settings, **own).runs
        k = crossing(run.curve.named()["look"], plan.target.value)
        return math.inf if k is None else run.curve.rounds[k]

    found = min(([steps(rate, seed) for seed in SEEDS] for rate in (0.005, 0.01, 0.02)), key=sum)
    return [(count, count * pace) for count in found]


def rows(name, folder, stage):
    folder.mkdir(parents=True, exist_ok=True)
    network, table = NETWORKS[name], folder / "links.csv"
    if not table.exists():
        network.run(partial(probed, network, table))
    if stage == "probe":
        return
    plan, ours = kept(folder / "plan.pickle", partial(planned, network, table)), None
    contestants = [plan.best, plan.baselines["DiLoCo"], plan.baselines["DDP"]]
    for number, each in enumerate([] if stage == "plan" else contestants):
        if each.baseline == "DDP":
            runs = kept(folder / "ddp.pickle", partial(real_ddp, network, plan))
        else:
            run = partial(real, network, plan, each)
            runs = [kept(folder / f"{number}-{it}.pickle", partial(run, it)) for it in SEEDS]
        (steps, seconds), ours = np.mean(runs, axis=0), ours or np.mean(runs, axis=0)[1]
        yield [
            "" if number else name,
            each.name,
            f"{each.rounds_to_target:.0f}, {steps:.0f}",
            f"{1000 * each.seconds_per_round:.0f}, {1000 * seconds / steps:.0f}",
            f"{each.seconds_to_target:.1f}, {seconds:.1f}",
            f"{seconds / ours:.2f}x",
        ]


if __name__ == "__main__":
    out, stage, *_ = *sys.argv[1:], None
    header = ["Network", "Promised, real", "Steps", "ms a step", "Seconds", "Against the plan"]
    print_table(header, (row for name in NETWORKS for row in rows(name, Path(out, name), stage)))
