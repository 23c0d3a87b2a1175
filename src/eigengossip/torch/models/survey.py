"""A network's curvature in the directions of its gradient noise, along a few centralised runs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from eigengossip.core.arrays import Array
from eigengossip.core.draws import Purpose
from eigengossip.gossip.building.build import topology
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.sweeps.pool import default_threads
from eigengossip.theory.forecasting.job import Job
from eigengossip.theory.forecasting.linearised import Local, Survey
from eigengossip.theory.response import as_analysed
from eigengossip.torch.generators import forked_state, reseed
from eigengossip.torch.models.nodes import NeuralTask

#: Makes the task on shared data, given the nodes, the seed, the batch size and the type.
Tasks = Callable[[int, int, int, np.dtype[Any]], NeuralTask]
_RUNS, _PROBES, _ITERATIONS, _BATCH = 4, 12, 4, 128
_DTYPE = np.dtype(np.float32)


def survey(tasks: Tasks, heterogeneity: float, job: Job, stops: list[float]) -> Survey:
    """Average over the runs, each of which has its own start.

    ``heterogeneity`` is the variance of the mean gradient of a node's data, in units of one
    example's.
    """
    runs = [list(_run(tasks, job, stops, seed)) for seed in range(_RUNS)]
    found = []
    for at_stop in zip(*runs, strict=True):
        losses, measures = zip(*at_stop, strict=True)
        curvatures, variances = np.hstack(measures)
        driving = np.outer([1 / job.batch_size, heterogeneity, 0], variances / (_RUNS * _PROBES))
        effects = np.array([curvatures / 2, np.ones_like(curvatures), 0 * curvatures])
        found.append([Local(float(np.mean(losses)), curvatures.clip(0), driving, effects)])
    return Survey(found)


def _run(tasks: Tasks, job: Job, stops: list[float], seed: int) -> Iterator[tuple[float, Array]]:
    """Yield the loss at each stop, and curvatures with the noise along them."""
    alone = topology("isolated:1", local_steps=job.gossip.local_steps)
    batch, done = job.gossip.n * job.batch_size, 0
    recipe = Recipe(alone, job.step_size, int(stops[-1]), as_analysed(job.parts), seed=seed)
    engine = tasks(1, seed, batch, _DTYPE).engine(recipe, default_threads())
    probed = tasks(1, _RUNS + seed, _BATCH, _DTYPE)
    for stop in map(int, stops):
        engine.advance(stop - done)
        done, loss, x = stop, engine.evaluate().train_loss, engine.parameters()[0]
        if not loss <= probed.loss_ceiling():
            yield math.inf, np.zeros((2, 1))
            continue
        with forked_state(probed.device), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            reseed(probed.device, seed, Purpose.DROPOUT, stop)
            measures = [_probe(probed, x, 3 * (_PROBES * stop + k)) for k in range(_PROBES)]
        yield loss, np.hstack(measures)


def _probe(task: NeuralTask, x: Array, t: int) -> Array:
    """Take the noise from two minibatches, and the Hessian from a third."""
    module = task.replicas.module.train()
    trained = [it for it in module.parameters() if it.requires_grad]
    nn.utils.vector_to_parameters(torch.tensor(x, device=task.device), trained)

    def derivative(value: Tensor, *, create_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(
            value, trained, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        return torch.cat([part.flatten() for part in parts])

    def gradient(t: int, *, create_graph: bool = False) -> Tensor:
        inputs, targets = task.train.load(task.minibatch(t))
        return derivative(
            task.loss(module(inputs[0]), targets[0]).mean(), create_graph=create_graph
        )

    noise = (gradient(t) - gradient(t + 1)) * math.sqrt(_BATCH / 2)
    third = gradient(t + 2, create_graph=True)
    return _quadrature(lambda v: derivative(third @ v) + task.l2 * v, noise)


def _quadrature(product: Callable[[Tensor], Tensor], start: Tensor) -> Array:
    """Return the Ritz values from a vector, and the squares of its parts along them."""
    basis, images, rest = list[Tensor](), list[Tensor](), start
    while len(basis) < _ITERATIONS and (not basis or rest.norm() > 1e-4 * images[-1].norm()):
        basis.append(rest / rest.norm().clamp(min=1e-30))
        images.append(product(basis[-1]))
        known = torch.stack(basis)
        rest = images[-1] - known.T @ (known @ images[-1])
    values, vectors = torch.linalg.eigh(known @ torch.stack(images).T)
    return torch.stack([values, (vectors[0] * start.norm()).square()]).double().numpy(force=True)
