"""Quick measurements of a problem: its noise, its size and the time of a step."""

import math
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any, Protocol, runtime_checkable

import numpy as np

from eigengossip.problems import variants
from eigengossip.problems.constants import Constants, sample_gradients
from eigengossip.problems.task import Problem

_GRADIENTS = 12
_TIMED_SECONDS, _TIMED_STEPS = 1.0, 30


@runtime_checkable
class _RunsAlone(Protocol):
    def lone_step(self) -> Callable[[], None]:
        """Return a function that does one real rank's work for a round."""


def measure_spread(problem: Problem, nodes: int, batch_size: int, seed: int) -> Constants:
    """Estimate sigma and zeta at the start of training, from a few minibatches on each node."""
    total: Any = 0.0
    squares = 0.0
    for gradients in sample_gradients(
        problem, nodes, batch_size=batch_size, seed=seed, count=_GRADIENTS
    ):
        total, squares = total + gradients, squares + float(np.vdot(gradients, gradients))
    means = total / _GRADIENTS
    deviations = max(0, squares - _GRADIENTS * float(np.vdot(means, means)))
    variance = deviations / (nodes * (_GRADIENTS - 1))
    apart = float(means.var(axis=0).sum()) - variance / _GRADIENTS * (1 - 1 / nodes)
    if not math.isfinite(variance + apart):
        raise ValueError("The gradients at the start are not finite; check the model and the data.")
    shared = problem.settings().get("partition") == "shared"
    return Constants(
        noise=math.sqrt(variance),
        heterogeneity=0.0 if shared else math.sqrt(max(0, apart)),
        basis=dict.fromkeys(("noise", "heterogeneity"), "local estimate"),
    )


def size_and_pace(problem: Problem, batch_size: int) -> tuple[int, float]:
    """Return a model's parameters, and the median seconds of one node's step on this machine."""
    if "partition" in variants.options_of(problem):  # It may list the examples of many nodes.
        problem = variants.varied(problem, {"partition": "shared"})
    task = problem.task(1, 0, batch_size, np.dtype(np.float32))
    x = task.start()
    step: Callable[[], Any] = (
        task.lone_step() if isinstance(task, _RunsAlone) else lambda: x - task.gradients(x, 0)
    )
    laps: list[float] = []
    while len(laps) < 3 or (len(laps) < _TIMED_STEPS and sum(laps) < _TIMED_SECONDS):
        start = perf_counter()
        step()
        laps.append(perf_counter() - start)
    return x.shape[1], median(laps)
