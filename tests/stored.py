"""Jobs whose files stand for those that users keep, written on the public interface alone.

``python tests/stored.py ARCHIVE.tar.xz`` writes them with the installed release. Do that once for
each new version of a format, and never write an archive again.
"""

import json
import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cloudpickle
import numpy as np
from jobs import results

import eigengossip as eg

ROUNDS, STOP = 24, 13
NAMES = [
    *("dsgd", "momentum", "quasi-global", "adam", "tracking", "exact-diffusion", "push-sum"),
    *("choco", "bfloat16", "overlap", "overlap-bfloat16"),
    *("all-reduce", "local-sgd", "no-communication"),
    *("momentum,beta=0.5", "quasi-global,beta=0.5", "adam,beta1=0.5,beta2=0.9,epsilon=0.001"),
    *("choco,random-k=0.5", "choco,bits=4,gamma=0.5", "local-sgd,every=3"),
]
#: Those in the archive of version 2.
PARTS = [
    "diloco,every=4",
    "diloco,every=4,outer=local,compress=int4,fragments=2,delay=3",
    "all-reduce,optimizer=nesterov,every=3,compress=top-k:0.5,delay=2",
    "tracking,optimizer=adam,compress=int8",
    "relaysum",
    "adam",
]


@dataclass(frozen=True)
class Own(eg.Algorithm):
    beta: float = 0.5

    def start(self, x):
        return {"m": 0 * x}

    def step(self, x, gradient, state, now):
        m = self.beta * state["m"] + gradient
        x, m = now.mix(now.descend(x, m), m)
        return x, {"m": m}


def algorithm(name):
    return Own() if name == "own" else name


def problem(engine):
    features = np.sin(np.arange(1.0, 121) ** 2).reshape(40, 3)
    linear = eg.logistic((features, np.arange(40) % 2), l2=0.25, partition="iid")
    if engine == "numpy":
        return linear
    from eigengossip.torch import on_device

    return on_device(linear, "cpu")


def settings(name):
    return {
        "algorithm": algorithm(name),
        "rounds": ROUNDS,
        "step_size": 0.1,
        "weight_decay": 0.01,
        "dtype": "float64",
        "evaluations": 3,
    }


def simulate(engine, name, **more):
    return eg.simulate("line:3", problem(engine), threads=1, **settings(name), **more)


def train(name, folder):
    from eigengossip.torch import train

    return train("line:3", problem("numpy"), out=folder, checkpoint_rounds=STOP, **settings(name))


def own_loop(rank, name, folder, stop):
    """Go on from the folder's checkpoint, save at ``stop``, and return the rounds and the model."""
    import torch

    import eigengossip.torch as egt

    model = torch.nn.ParameterList([torch.arange(3.0).double(), torch.ones(2).double()])
    local = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = egt.GossipOptimizer(model, local, "line:3", algorithm=algorithm(name), timeout=60)
    for t in range(first := egt.load_checkpoint(folder, optimizer), stop):
        for part in model:
            part.grad = (part.detach() * (t + rank + 1)).cos()
        optimizer.step()
    egt.save_checkpoint(folder, optimizer)
    return first, torch.cat(list(model)).tolist()


def interrupt_after(calls, owner, name):
    """Return a patch under which a function raises KeyboardInterrupt after so many calls."""
    original, left = getattr(owner, name), iter(range(calls - 1))

    def call(*arguments, **options):
        result = original(*arguments, **options)
        if next(left, None) is None:
            raise KeyboardInterrupt
        return result

    return mock.patch.object(owner, name, call)


def _write_ranks(rank, name, folder):
    from eigengossip.torch import GossipOptimizer

    own_loop(rank, name, folder / "loop" / name, STOP)
    with interrupt_after(STOP + 1, GossipOptimizer, "step"), suppress(KeyboardInterrupt):
        train(name, folder / "train" / name)
    with tempfile.TemporaryDirectory() as scratch:
        ending = own_loop(rank, name, scratch, ROUNDS)[1]
    return {"loop": ending, "train": np.array(train(name, None).curve).tolist()}


def write(folder, names):
    """Leave finished sweeps, half-finished runs, checkpoints of ranks, and how each would end."""
    for engine in ("numpy", "torch"):
        for name in names:
            simulate(engine, name, out=folder / "finished" / engine / name)
            out = folder / "stopped" / engine / name
            with interrupt_after(3, os, "replace"), suppress(KeyboardInterrupt):
                simulate(engine, name, out=out, checkpoint_seconds=0)
    endings = results(lambda rank: {name: _write_ranks(rank, name, folder) for name in names}, 3)
    (folder / "endings.json").write_text(json.dumps(endings))


def archive(name, fill):
    """Pack what a function writes into an empty folder."""
    with tempfile.TemporaryDirectory() as made, tarfile.open(name, "x:xz") as packed:
        fill(Path(made))
        for path in sorted(Path(made).rglob("*")):
            if path.is_file() and not path.name.endswith(".lock"):
                info = tarfile.TarInfo(path.relative_to(made).as_posix())
                info.size = path.stat().st_size
                with path.open("rb") as file:
                    packed.addfile(info, file)


if __name__ == "__main__":
    import stored

    cloudpickle.register_pickle_by_value(stored)
    names = PARTS if hasattr(eg, "algorithm") else [*NAMES, "own"]
    archive(sys.argv[1], lambda folder: stored.write(folder, names))
