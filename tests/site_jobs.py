"""A small job for three sites, and the same in the simulator."""

import numpy as np
import pytest
from sweeps import wait_until

import eigengossip as eg
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.recipe import Recipe

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, dist = torch.nn, torch.distributed

ROUNDS, SHAPES = 7, [(7, 30), (5,), (1, 85)]


def task(n=3):
    return eg.quadratic(300, heterogeneity=2).task(n, 0, 1, np.dtype(float))


class Pieces(nn.Module):
    """Its loss is linear, with the gradient that it is given."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(shape, dtype=torch.float64) for shape in SHAPES)

    def forward(self, gradient):
        return torch.cat([part.flatten() for part in self.parts]) @ gradient


def flat(model):
    parts = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([part.detach().flatten() for part in parts]).double().numpy()


def built(kind, gossip="line:3", algorithm="dsgd", **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = Pieces()
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    local = torch.optim.SGD(model.parameters(), 0.1)
    return model, egt.GossipOptimizer(
        model, local, gossip, algorithm=algorithm, **{"timeout": 60} | options
    )


def advance(model, optimizer, site, rounds):
    """Give each rank another gradient, whose mean is the node's."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for _ in range(rounds):
        gradient = task().gradients(np.tile(flat(model), (3, 1)), optimizer.rounds)[site]
        model(torch.tensor(gradient * (1 + (rank - (size - 1) / 2) / 4))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return flat(model)


def meet(folder, name, site, count):
    """Return what tells whether so many sites have come to some point."""
    (folder / f"{name}-{site}").touch()
    return lambda: len(list(folder.glob(f"{name}-*"))) == count


def set_clock(clock):
    """Let a job by the clock count its periods and its speed by a clock of the test's."""
    from eigengossip.runtime.sites import exchange
    from eigengossip.runtime.stepping import rounds

    exchange.monotonic = rounds.monotonic = clock


class SharedClock:
    """Ticks that sites count for themselves, and in which none gets far ahead of another."""

    def __init__(self, folder, sites, seconds, slack):
        self._path, self._seconds, self._slack = folder / "ticks", seconds, slack
        np.zeros(sites, int).tofile(self._path)

    def start(self, site):
        self._site, self._ticks = site, np.memmap(self._path, int)
        set_clock(lambda: 1 + self._seconds * int(self._ticks[site]))

    def reach(self, tick):
        self._ticks[self._site] = tick
        wait_until(lambda: self._ticks.min() >= tick - self._slack)


def simulated(gossip, algorithm, rounds=ROUNDS, faults=None):
    algorithm = eg.algorithm(algorithm)
    recipe = Recipe(algorithm.gossip(eg.topology(gossip)), 0.1, rounds, algorithm, faults=faults)
    engine = StepwiseEngine(task(), recipe)
    return recipe.bytes_per_round(engine.advance(rounds), rounds) * rounds, engine.parameters()
