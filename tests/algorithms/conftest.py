import numpy as np
import pytest

import eigengossip as eg
from eigengossip.algorithms.presets import algorithms
from eigengossip.algorithms.step_schedules import step_schedule
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.recipe import Recipe


class Bowls:
    """Exact gradients of f_i(x) = h_i ||x - b_i||^2 / 2, with h_i = 1 + i/n and b_i = i."""

    def __init__(self, n, dtype="float64", start=0.0):
        self.curvatures = (1 + np.arange(n)[:, None] / n).astype(dtype)
        self.centres = np.arange(n, dtype=dtype)[:, None]
        self.minimiser = np.average(self.centres, weights=self.curvatures)
        self._start = np.full((n, 1), start, dtype)

    def start(self):
        return self._start

    def gradients(self, x, t):
        return self.curvatures * (x - self.centres)


@pytest.fixture(scope="session")
def bowls():
    return Bowls


@pytest.fixture(scope="session")
def train():
    def train(task, topology, spec, step_size, rounds, schedule="constant", stop=None, **options):
        (algorithm,) = algorithms(spec)
        gossip = algorithm.gossip(eg.topology(topology))
        recipe = Recipe(gossip, step_size, rounds, algorithm, step_schedule(schedule), **options)
        engine = StepwiseEngine(task, recipe)
        engine.advance(rounds if stop is None else stop)
        return engine

    return train


@pytest.fixture(scope="session")
def unbalanced():
    """Arcs i -> i + 1 and 0 -> 4 on 8 nodes. A sender splits equally, so only columns sum to 1."""
    arcs = np.eye(8) + np.roll(np.eye(8), 1, axis=0)
    arcs[4, 0] = 1
    return eg.topology(arcs / arcs.sum(axis=0), name="unbalanced")


@pytest.fixture(
    params=[
        *("dsgd", "momentum", "quasi-global", "adam", "tracking", "exact-diffusion", "push-sum"),
        *("choco,top-k=0.3", "choco,random-k=0.3", "choco,bits=3"),
        *("bfloat16", "overlap", "overlap-bfloat16"),
        *("all-reduce", "local-sgd,every=3", "no-communication"),
    ]
)
def spec(request):
    return request.param
