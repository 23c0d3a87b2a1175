import numpy as np
import pytest

import eigengossip as eg
from eigengossip.algorithms.presets import algorithms
from eigengossip.algorithms.step_schedules import step_schedule
from eigengossip.simulation.recipe import Recipe


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Let these short runs use the kernels of long ones."""
    monkeypatch.setattr("eigengossip.torch.engine.choice._KERNEL_NUMBERS", 0)


@pytest.fixture(scope="session")
def images():
    """A few of the digits."""
    train = eg.load_data("digits").train
    return eg.load_data((train.stored[:100] / 16, train.targets[:100]))


@pytest.fixture(scope="session")
def recipe():
    def make(gossip="ring:4", algorithm="dsgd", schedule="constant", decay=0.0, seed=0):
        (method,) = algorithms(algorithm)
        gossip = method.gossip(gossip if isinstance(gossip, eg.Gossip) else eg.topology(gossip))
        return Recipe(gossip, 0.05, 12, method, step_schedule(schedule), decay, seed)

    return make


@pytest.fixture(scope="session")
def start(recipe):
    """Return an engine at round 0."""

    def make(problem, *args, batch_size=3, dtype=np.float64, **options):
        how = recipe(*args, **options)
        return problem.task(how.gossip.n, how.seed, batch_size, np.dtype(dtype)).engine(how, 1)

    return make
