"""Probe, plan, then train ``gpt`` on emulated networks.

``python -m benchmarks.planning.plans_trained FOLDER [STAGE]``, as root.

It resumes from the folder, and ends after a stage if one is named: ``plan`` or ``simulate``. A plan
takes the model's size alone. The simulator, which real sites follow, tunes each way's learning rate
and finds the steps that it needs. Real sites then run the script that the plan prints: all of it
for the recommendation, and enough to time each baseline. A gradient is padded to a fixed time, as
on an accelerator.
"""

import math
import multiprocessing
import os
import pickle
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from hashlib import sha1
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch.nn.functional import cross_entropy

import eigengossip as eg
from benchmarks.loss.train import final_loss, problem, tuned
from benchmarks.support.harness import print_table
from benchmarks.support.wan import addresses, on_sites
from eigengossip.planning.options import ALIKE, ALONE, DDP, DILOCO
from eigengossip.torch import layout, probe

N, PAD, MTU, SEED = 4, 0.05, 1500, 11
MODEL = 1, 48, 32, 4  # layers, width, context and batch, of which no run went into `loss_gap`
JOBS = {"short": 240, "long": 1200}
ACROSS = np.arange(N)[:, None] // 2 != np.arange(N) // 2
_TIMED, _TIMED_DDP = 128, 12  # steps, after half as many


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


def kept(folder, make, *key):
    if not (path := folder / sha1(repr(key).encode()).hexdigest()[:12]).exists():
        path.write_bytes(cloudpickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def new_model():
    return problem(*MODEL[:3]).factory.build(SEED, torch.empty(0))


def probed(network, table, site):
    probe(None if site else table, site=site, sites=addresses(N), no_route=network.no_route)


def planned(folder, name, rounds):
    network = NETWORKS[name]
    if not (table := folder / f"{name}.csv").exists():
        network.run(partial(probed, network, table))
    sites = {str(site): {"speed": speed} for site, speed in enumerate(network.speeds)}
    size = {"parameters": layout(new_model()), "compute": f"{PAD + 0.001}s"}  # with AdamW's step
    return eg.plan(eg.read_links(table, sites=sites), rounds=rounds, simulate=False, **size)


def contestants(plan):
    return list(dict.fromkeys([plan.best, *map(plan.baselines.get, (DILOCO, ALIKE, DDP, ALONE))]))


def simulated(folder, gossip, algorithm, steps, target=None):
    """Return the best learning rate, the loss after some steps, and the steps to a target."""

    @cache
    def loss(steps, rate):
        key = [gossip.matrix(t).toarray().round(6).tolist() for t in range(gossip.period)]
        run = partial(final_loss, MODEL, gossip, algorithm, steps, rate, SEED)
        return kept(folder, run, key, algorithm.name, steps, rate)

    losses = tuned(partial(loss, steps), 0.024 if "muon" in algorithm.name else 0.012)
    rate, period = min(losses, key=losses.get), algorithm.timing.every
    found = {steps: losses[rate]}
    while target:  # The loss is nearly a power of the steps.
        near = sorted(found, key=lambda it: abs(found[it] - target))[:2]
        slope = (
            np.diff(np.log([[it, found[it]] for it in near]), axis=0) if near[1:] else [[1, -0.1]]
        )
        needed = near[0] * (target / found[near[0]]) ** (
            1 / np.clip(slope[0][1] / slope[0][0], -0.2, -0.05)
        )
        if abs(needed / near[0] - 1) < 0.06 or len(found) > 3:
            return rate, losses[rate], needed
        if (length := period * math.ceil(min(needed, 2 * near[0]) / period)) in found:
            return rate, losses[rate], needed
        found[length] = loss(length, rate)
    return rate, losses[rate], steps


def trained(network, jobs, site):
    """Run some scripts, and return each one's seconds for a step, and its final mean model."""
    warnings.simplefilter("ignore")
    windows, found = torch.tensor(problem(*MODEL[:3]).data.train.held).long(), []
    draws = torch.Generator().manual_seed(site)
    for port, (script, ring, first, last) in enumerate(jobs, 29401):
        host, _ = addresses(N)[ring[0]].split(":")
        own = {"RANK": ring.index(site), "WORLD_SIZE": N, "MASTER_ADDR": host, "MASTER_PORT": port}
        if "GossipOptimizer" in script:
            own = {"EIGENGOSSIP_SITE": site, "EIGENGOSSIP_SITES": ",".join(addresses(N, port))}
        os.environ.update({key: str(it) for key, it in own.items()})
        exec(script, scope := {"model": new_model()})
        model, gossips, step, began = scope["model"], scope.get("optimizer"), 0, None
        optimizers = [gossips] if gossips else scope["local"]
        while step < last:
            start, batch = (
                time.perf_counter(),
                windows[torch.randint(len(windows), MODEL[3:], generator=draws)],
            )
            began = began or (step >= first and (start, step))
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            waits = "DistributedDataParallel" in script  # Its one bucket leaves at the end.
            if not waits:
                loss.backward()
            time.sleep(
                max(0, start + PAD / network.speeds[site] - 0.002 * waits - time.perf_counter())
            )
            if waits:
                loss.backward()
            for each in *optimizers, *scope.get("schedules", [scope.get("schedule")]):
                each.step()
            model.zero_grad()
            step = gossips.rounds if gossips else step + 1
        pace = (time.perf_counter() - began[0]) / (step - began[1])
        if gossips:
            gossips.close(average=True)
        elif waits:
            torch.distributed.destroy_process_group()
        found.append(
            (pace, torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
        )
        for key in own:
            del os.environ[key]
    return found


def real(folder, network, plan, rates):
    """Return each way's seconds for a step, and its test loss at the end."""
    jobs, found = {}, {}
    for number, (each, rate) in enumerate(rates.items()):
        own, path = replace(plan, candidates=(each,)), folder / f"plan-{number}.json"
        eg.save_topology(own.gossip, path)
        script = re.sub(r"(?m)^lr = .*", f"lr = {rate}", own.script(str(path)))
        timed = _TIMED_DDP if each.baseline == DDP else max(_TIMED, 2 * each.local_steps)
        span = (0, each.rounds_to_target) if each is plan.best else (timed // 2, timed // 2 + timed)
        jobs[each] = script, list(plan.ring), *span
    task = problem(*MODEL[:3]).task(1, SEED, MODEL[3], np.dtype(np.float32))
    for detours in {not each.runnable for each in jobs}:
        ways = [each for each in jobs if each.runnable != detours]
        sites = network.run(partial(trained, network, [jobs[it] for it in ways]), detours=detours)
        for each, own in zip(ways, zip(*sites, strict=True), strict=True):
            pace = (min if each.baseline == ALONE else max)(it for it, _ in own)
            found[each.name] = pace, task.measure(torch.tensor(own[0][1])[None], {}).test_loss
    return found


def rows(folder, name, job, plan, target, runs):
    rates = {each: rate for each, (rate, *_) in runs.items()}
    ways = [(it.name, it.rounds_to_target, rate) for it, rate in rates.items()]
    timed, ours = kept(folder, partial(real, folder, NETWORKS[name], plan, rates), name, ways), None
    for each, (_, loss, steps) in runs.items():
        pace, ended = timed[each.name]
        seconds = steps * each.option.machines.speedup_of_fastest * pace
        yield [
            f"{name}, {job}" * (ours is None),
            each.name + f" ({each.obstacle})" * (not each.runnable),
            f"{target:.3f}, {ended if each is plan.best else loss:.3f}",
            f"{each.seconds_to_target:.1f}, {each.rounds_to_target * pace:.1f}",
            f"{seconds:.1f}",
            f"{seconds / (ours := ours or seconds):.2f}",
        ]


def main(folder, stage=None):
    folder.mkdir(parents=True, exist_ok=True)
    plans = {(name, job): planned(folder, name, JOBS[job]) for name, job in product(NETWORKS, JOBS)}
    if stage == "plan":
        for key, plan in plans.items():
            print(
                key,
                *(f"{it.name}: {it.seconds_to_target:.1f}" for it in contestants(plan)),
                sep="\n  ",
            )
        return
    ddp = eg.topology(f"complete:{N}"), eg.algorithm("ddp,optimizer=adamw")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        run = partial(pool.submit, simulated, folder)
        targets = {job: run(*ddp, rounds) for job, rounds in JOBS.items()}
        targets, runs = {job: it.result()[1] for job, it in targets.items()}, {}
        for (name, job), plan in plans.items():
            for each in contestants(plan):
                option = each.option
                steps = round(each.rounds_to_target / option.machines.speedup_of_fastest)
                gossip = (
                    eg.topology(option.gossip.matrix())
                    if option.gossip.period == 1
                    else option.gossip
                )
                runs.setdefault((name, job), {})[each] = run(
                    gossip, option.algorithm, steps, targets[job]
                )
        runs = {key: {each: it.result() for each, it in own.items()} for key, own in runs.items()}
    if stage != "simulate":
        header = [
            "Job",
            "Way",
            "Loss: promised, real",
            "Seconds: promised, real",
            "To the target",
            "Against the plan",
        ]
        print_table(
            header,
            (
                row
                for key, plan in plans.items()
                for row in rows(folder, *key, plan, targets[key[1]], runs[key])
            ),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
