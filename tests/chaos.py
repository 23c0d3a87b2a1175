"""A job of real sites that are killed, frozen, restarted and cut off, as a seed decides."""

import faulthandler
import gc
import os
import random
import signal
import time
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from jobs import CONTEXT, free_port

TOPOLOGIES = "ring:{}", "line:{}", "star:{}", "complete:{}", "base:{}", "random-matching:{}"
ALGORITHMS = (
    "dsgd,every=4",
    "overlap-bfloat16,every=3",
    "dsgd,every=8,outer=local,outer-lr=0.5,outer-momentum=0.5,fragments=2,delay=3",
    "dsgd,every=6,compress=int4,delay=2",
    "dsgd,every=0.1s",
)
JOBS = 30  # the seeds after which sizes, topologies and algorithms repeat
TRAPS = "save", "export", "adopt"  # calls in the middle of which a site may be struck
STEP_SECONDS, TIMEOUT, SAVE_ROUNDS = 0.02, 1.0, 20


@dataclass
class Case:
    """A job, and the length of time for which it is disturbed."""

    seed: int
    folder: Path
    seconds: float
    addresses: list = field(default_factory=list)

    def __post_init__(self):
        self.n = 4 + self.seed % 2
        self.gossip = TOPOLOGIES[self.seed % len(TOPOLOGIES)].format(self.n)
        self.algorithm = ALGORITHMS[self.seed % len(ALGORITHMS)]
        self.rounds = round((self.seconds + 5) / STEP_SECONDS)
        self.addresses = self.addresses or [f"127.0.0.1:{free_port()}" for _ in range(self.n)]
        self.cuts, self.traps, self.saved, self.steps = (
            CONTEXT.RawArray("i", size) for size in (self.n**2, self.n, self.n, self.n)
        )
        self.losses = CONTEXT.RawArray("d", self.n)

    def enter(self, site):
        """In a site's process, make cut links silent."""
        silence_links(lambda other: self.cuts[site * self.n + other])

    def cut(self, a, b, *, down):
        self.cuts[a * self.n + b] = self.cuts[b * self.n + a] = down


def silence_links(is_cut):
    """Let nothing pass from this process to a site, for as long as a function says so.

    ZeroMQ's own heartbeats cannot be held back, so a link is ended when they would have failed.
    """
    from eigengossip.runtime.network.thread import NetworkThread
    from eigengossip.runtime.protocol import events

    turn, since = NetworkThread._turn, {}

    def turn_with_cuts(own):
        state, switch = own.protocol.state, own._switch
        if "act" not in vars(switch):
            act = switch.act

            def act_unless_cut(action):
                link = state.links.get(action.link)
                if link and link.site >= 0 and is_cut(link.site):
                    since.setdefault(link.id, time.monotonic())
                if not (action.link in since and isinstance(action, events.Send)):
                    act(action)

            switch.act = act_unless_cut
        for link in [
            it for it, when in since.items() if time.monotonic() > when + state.job.timeout
        ]:
            del since[link]
            switch.act(events.Close(link))
            switch._events.append(events.Ended(link, events.CLOSED))
        turn(own)

    NetworkThread._turn = turn_with_cuts


@cache
def digits():
    import torch
    from sklearn.datasets import load_digits

    features, labels = load_digits(return_X_y=True)
    return torch.tensor(features / 16, dtype=torch.float32), torch.tensor(labels)


def least_loss():
    """Return the minimum of what the sites minimise, by another solver."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    features, labels = (tensor.numpy() for tensor in digits())
    rows = np.column_stack([features, np.ones(len(labels))])
    fit = LogisticRegression(C=100 / len(labels), fit_intercept=False).fit(rows, labels)
    return log_loss(labels, fit.predict_proba(rows)) + 0.005 * np.square(fit.coef_).sum()


def train(case, site):
    import torch

    import eigengossip.torch as egt
    from eigengossip.runtime.node import Node

    def trapped(owner, name):
        call = getattr(owner, name)

        def struck(*arguments, **options):
            result, (kind, how) = call(*arguments, **options), divmod(case.traps[site], 64)
            if how and TRAPS[kind] == name:
                case.traps[site] = 0
                os.kill(os.getpid(), how)
            return result

        setattr(owner, name, struck)

    gc.freeze(), torch.set_num_threads(1), case.enter(site)
    warnings.simplefilter("always" if os.environ.get("CHAOS_LOG") else "ignore")
    trapped(torch, "save"), trapped(Node, "export"), trapped(Node, "adopt")
    model, (features, labels) = torch.nn.Linear(64, 10), digits()
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    optimizer = egt.GossipOptimizer(
        *(model, torch.optim.SGD(model.parameters(), 1, weight_decay=0.01), case.gossip),
        algorithm=case.algorithm,
        site=site,
        sites=case.addresses,
        survive=True,
        min_sites=1,
        timeout=TIMEOUT,
    )
    egt.load_checkpoint(case.folder / str(site), optimizer)
    assert optimizer.peers.version.work >= case.saved[site], "saved work has been lost"
    while (t := optimizer.rounds) < case.rounds:
        rows = np.random.default_rng([site, t]).integers(len(labels), size=32)
        optimizer.param_groups[0]["lr"] = 0.5 * (1 - t / case.rounds)
        torch.nn.functional.cross_entropy(model(features[rows]), labels[rows]).backward()
        time.sleep(STEP_SECONDS)
        optimizer.step()
        optimizer.zero_grad()
        case.steps[site] += 1
        if optimizer.rounds % SAVE_ROUNDS == 0:
            egt.save_checkpoint(case.folder / str(site), optimizer)
            case.saved[site] = optimizer.peers.version.work
    with optimizer.averaged(), torch.no_grad():
        decay = 0.005 * sum(p.square().sum() for p in model.parameters())
        case.losses[site] = torch.nn.functional.cross_entropy(model(features), labels) + decay
    faulthandler.dump_traceback_later(15)  # which tells where, if it hangs
    optimizer.close()


def run(case, *, disturbed=True):
    """Return the sites' final losses and the faults. It fails on a hang or a lost checkpoint."""
    from eigengossip.runtime.checkpoints import file

    chance, faults, undo = random.Random(case.seed), [], []

    def start(site):
        (process := CONTEXT.Process(target=train, args=(case, site))).start()
        return process

    def send(site, how):
        if sites[site].is_alive():
            os.kill(sites[site].pid, how)

    def strike(now):
        site, end = chance.randrange(case.n), now + chance.uniform(0.2, 3)
        kind = chance.choice(["kill", "kill", "freeze", "cut", "isolate", "trap", "trap", "term"])
        faults.append(f"{kind} {site}")
        if kind in ("cut", "isolate"):
            others = [other for other in range(case.n) if other != site]
            for other in others if kind == "isolate" else [chance.choice(others)]:
                case.cut(site, other, down=True)
                undo.append((end, lambda other=other: case.cut(site, other, down=False)))
        elif kind == "trap":  # A neighbour's restart brings about the handing over of a model.
            trap, how = chance.randrange(3), chance.choice([signal.SIGKILL, signal.SIGSTOP])
            case.traps[site] = 64 * trap + how
            if trap:
                send(site if TRAPS[trap] == "adopt" else (site + 1) % case.n, signal.SIGKILL)
        else:
            hows = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "term": signal.SIGTERM}
            send(site, hows[kind])
        undo.append((end + 1, lambda: send(site, signal.SIGCONT)))

    sites, down = [start(site) for site in range(case.n)], {}
    try:
        while not all(case.steps):
            assert all(it.is_alive() for it in sites), "a site failed to start"
            time.sleep(0.05)
        began, due, moved = time.monotonic(), 0.5, (0.0, 0)
        pauses = random.Random(case.seed)
        while not all(case.losses):
            now = time.monotonic() - began
            moved = moved if moved[1] == sum(case.steps) else (now, sum(case.steps))
            assert now < moved[0] + 120, f"a hang at {list(case.steps)}, after {faults}"
            if disturbed and due < min(now, case.seconds):
                strike(now)
                due += pauses.expovariate(1.2)
            if now > case.seconds + 1:
                case.traps[:] = [0] * case.n
                for site in range(case.n):
                    send(site, signal.SIGCONT)
            for entry in [it for it in undo if it[0] < now or now > case.seconds + 1]:
                undo.remove(entry), entry[1]()
            for site in [k for k, it in enumerate(sites) if not (it.is_alive() or case.losses[k])]:
                if site not in down:
                    status = sites[site].exitcode
                    assert status in (0, -9, -15, 143), f"site {site} failed, after {faults}"
                    kept = [file.read(it) for it in (case.folder / str(site)).glob("*/*/round-*")]
                    assert kept or not case.saved[site], f"site {site} lost its checkpoint"
                    down[site] = now + chance.uniform(0, 1.5)
                elif now > down[site]:
                    sites[site], _ = start(site), down.pop(site)
            time.sleep(0.02)
        for process in sites:
            process.join(120)
        ends = [it.exitcode for it in sites]
        assert ends == [0] * case.n, f"the exits {ends}, after {faults}"
        return list(case.losses), faults
    finally:
        for process in sites:
            process.kill()
