"""An objective of the user's own, from NumPy functions."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eigengossip.core.arrays import Array
from eigengossip.core.draws import Purpose
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import DIVERGED

_MEASURED_NODES = 256  # beyond which the node loss is that of so many, evenly spaced


@dataclass(frozen=True, eq=False)
class Objective:
    """See `objective`."""

    loss: Callable[[Array], ArrayLike]
    gradient: Callable[..., ArrayLike]
    start: Array
    optimum: Array | None
    name: str

    notes = ()
    side_by_side = False  # Python holds the GIL, and the functions may not expect threads.

    def settings(self) -> dict[str, Any]:
        """Return the name and the dimension."""
        return {"model": self.name, "dimension": len(self.start)}

    def identity(self) -> Any:
        """Return the functions, with all that they refer to."""
        return self.loss, self.gradient, self.start, self.optimum

    def step_sizes(self) -> list[float]:
        """Return a wide grid, as nothing is known of the scale."""
        return [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1]

    def evaluation_cost(self) -> int:
        """Count it as about six rounds."""
        return 1000

    def footprint(self, n: int, batch_size: int) -> tuple[int, int]:
        """Count the parameters."""
        return n * len(self.start), 0

    def task(self, n: int, seed: int, batch_size: int, dtype: np.dtype[Any]) -> "ObjectiveTask":
        """Put the start on each of ``n`` nodes."""
        return ObjectiveTask(self, np.tile(self.start.astype(dtype), (n, 1)), seed)


class ObjectiveTask:
    """An `Objective` on given nodes."""

    def __init__(self, problem: Objective, start: Array, seed: int) -> None:
        self._problem, self._start, self._seed = problem, start, seed
        self._is_random = False
        with suppress(ValueError):  # A compiled function may have no signature.
            self._is_random = "rng" in inspect.signature(problem.gradient).parameters

    def start(self) -> Array:
        """Return the user's start on every node."""
        return self._start.copy()

    def gradients(self, x: Array, t: int) -> Array:
        """Call the user's function, with a generator that depends on the seed and the round."""
        key = [self._seed, Purpose.GRADIENT_NOISE, t]
        options = {"rng": np.random.default_rng(key)} if self._is_random else {}
        return self._called("gradient", x, x.shape, **options).astype(x.dtype)

    def evaluate(self, x: Array) -> Metrics:
        """Measure the parameters. There is no test set."""
        mean, spread = x.mean(axis=0, dtype=float), float(x.var(axis=0, dtype=float).sum())
        node_loss = np.mean([self._loss(own) for own in x[:: -(-len(x) // _MEASURED_NODES)]])
        return Metrics(self._loss(mean), float(node_loss), spread, math.nan)

    def gradient_norm(self, state: dict[str, Array]) -> float:
        """Return the norm of the mean of the nodes' gradients, at the mean model."""
        if self._is_random:
            raise ValueError("the objective's gradient is random")
        x = np.broadcast_to(state["x"].mean(axis=0), self._start.shape)
        return float(np.linalg.norm(self.gradients(x, 0).mean(axis=0)))

    def distance_to_optimum(self, state: dict[str, Array]) -> float:
        """Return the distance of the mean model from the given optimum."""
        if self._problem.optimum is None:
            raise ValueError("the objective was given no optimum")
        return float(np.linalg.norm(state["x"].mean(axis=0, dtype=float) - self._problem.optimum))

    def loss_ceiling(self) -> float:
        """Scale the ceiling to the loss at the start."""
        return DIVERGED * max(1.0, abs(self._loss(self._start[0])))

    def _loss(self, model: Array) -> float:
        x = np.broadcast_to(model, self._start.shape)
        return float(self._called("loss", x, x.shape[:1]).mean())

    def _called(self, name: str, x: Array, shape: tuple[int, ...], **options: Any) -> Array:
        (x := x.view()).flags.writeable = False
        if (found := np.asarray(getattr(self._problem, name)(x, **options))).shape != shape:
            raise ValueError(
                f"The objective's {name} has the shape {found.shape}, for parameters of shape "
                f"{x.shape}; return one for each node, in the shape {shape}."
            )
        return found


def objective(
    loss: Callable[[Array], ArrayLike],
    gradient: Callable[..., ArrayLike],
    start: ArrayLike,
    *,
    optimum: ArrayLike | None = None,
    name: str = "objective",
) -> Objective:
    """Return the problem of minimising the mean of the nodes' own losses.

    Parameters
    ----------
    loss, gradient
        Given the parameters of all nodes, of shape ``(n, d)``, they return each node's loss and
        gradient at its own row, of shapes ``(n,)`` and ``(n, d)``. If ``gradient`` has an argument
        ``rng``, it gets a NumPy generator that the seed and the round decide.
    start, optimum
        Where all nodes start, and the minimiser for ``distance_to_optimum``, of shape ``(d,)``.

    Examples
    --------
    >>> centres = np.array([[0.0], [2.0]])
    >>> objective(lambda x: ((x - centres) ** 2).sum(1) / 2, lambda x: x - centres, [5]).settings()
    {'model': 'objective', 'dimension': 1}
    """
    if not (callable(loss) and callable(gradient)):
        raise ValueError(
            "objective takes a function for the loss, one for its gradient, and a start."
        )
    first, best = np.array(start, float), None if optimum is None else np.array(optimum, float)
    if first.ndim != 1 or not first.size or not np.isfinite(first).all():
        raise ValueError(
            f"The start must be one vector of finite numbers, such as np.zeros(10), not {start!r}."
        )
    if best is not None and best.shape != first.shape:
        raise ValueError(f"The optimum has the shape {best.shape}; give it that of the start.")
    return Objective(loss, gradient, first, best, str(name))
