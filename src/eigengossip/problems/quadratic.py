"""Synthetic quadratics, on which every constant of the theory is known."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from eigengossip.core import draws
from eigengossip.core.arrays import Array
from eigengossip.core.draws import Purpose
from eigengossip.core.grids import grid_around
from eigengossip.core.limits import moderate, number, whole
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.task import DIVERGED


@dataclass(frozen=True)
class Quadratic:
    """See `quadratic`."""

    dimension: int
    smoothness: float
    strong_convexity: float
    noise: float
    heterogeneity: float
    squared_distance: float

    notes = ()
    side_by_side = True  # The arithmetic releases the GIL.

    def curvatures(self) -> Array:
        """Return the diagonal of H."""
        return np.linspace(self.smoothness, self.strong_convexity, self.dimension)

    def minimiser(self) -> Array:
        """Return x*."""
        return np.full(self.dimension, math.sqrt(self.squared_distance / self.dimension))

    def pulls(self, n: int, seed: int) -> Array:
        """Return the nodes' ``c_i``, which sum to zero and have the mean square ``zeta^2``."""
        pulls = draws.normal(seed, Purpose.HETEROGENEITY, *np.ogrid[:n, : self.dimension])
        pulls -= pulls.mean(axis=0)
        return pulls * (self.heterogeneity * math.sqrt(n) / (np.linalg.norm(pulls) or 1))

    def identity(self) -> Any:
        """Return the constants."""
        return self.settings()

    def settings(self) -> dict[str, Any]:
        """Return the constants."""
        return {"model": "quadratic", **asdict(self)}

    def step_sizes(self) -> list[float]:
        """Return a grid below ``1/L``."""
        return grid_around(1 / self.smoothness, (0.003, 0.01, 0.03, 0.1, 0.3))

    def evaluation_cost(self) -> int:
        """There is a formula, and no data."""
        return 1

    def footprint(self, n: int, batch_size: int) -> tuple[int, int]:
        """Count the parameters, and the pulls and noise, which are drawn in double precision."""
        return n * self.dimension, 10 * n * self.dimension

    def task(self, n: int, seed: int, batch_size: int, dtype: np.dtype[Any]) -> "QuadraticTask":
        """Draw the nodes' ``c_i``."""
        return QuadraticTask(self, self.pulls(n, seed), seed, batch_size, dtype)


class QuadraticTask:
    """A `Quadratic` on given nodes."""

    def __init__(
        self, problem: Quadratic, pulls: Array, seed: int, batch_size: int, dtype: np.dtype[Any]
    ) -> None:
        self._problem, self._pulls, self._seed, self._dtype = problem, pulls, seed, dtype
        self._curvatures, self._minimiser = problem.curvatures(), problem.minimiser()
        self._deviation = problem.noise / math.sqrt(problem.dimension * batch_size)
        self._entries = np.ix_(*map(np.arange, pulls.shape))

    def start(self) -> Array:
        """Start at zero."""
        return np.zeros(self._pulls.shape, self._dtype)

    def gradients(self, x: Array, t: int) -> Array:
        """Add Gaussian noise to the true gradients."""
        noise = draws.normal(self._seed, Purpose.GRADIENT_NOISE, t, *self._entries)
        exact = self._curvatures * (x - self._minimiser) + self._pulls
        return (exact + self._deviation * noise).astype(self._dtype, copy=False)

    def evaluate(self, x: Array) -> Metrics:
        """Measure everything exactly. There is no accuracy, and new examples have the same loss."""
        errors = x - self._minimiser
        spread = errors.var(axis=0)
        train_loss = float(self._curvatures @ errors.mean(axis=0) ** 2) / 2
        node_loss = train_loss + float(self._curvatures @ spread) / 2
        return Metrics(train_loss, node_loss, float(spread.sum()), math.nan, train_loss)

    def gradient_norm(self, state: dict[str, Array]) -> float:
        """Return the norm of the loss's gradient at the mean model."""
        return float(np.linalg.norm(self._curvatures * (state["x"] - self._minimiser).mean(axis=0)))

    def distance_to_optimum(self, state: dict[str, Array]) -> float:
        """Return the distance of the mean model from the minimiser."""
        return float(np.linalg.norm((state["x"] - self._minimiser).mean(axis=0)))

    def loss_ceiling(self) -> float:
        """Scale the ceiling to the start, and to how far noise and pulls can move a node."""
        problem, least = self._problem, self._curvatures[self._curvatures > 0].min()
        moved = (problem.noise**2 + problem.heterogeneity**2) / least
        return DIVERGED * (problem.smoothness * problem.squared_distance + moved)


def quadratic(
    dimension: int = 10,
    *,
    smoothness: float = 1.0,
    strong_convexity: float | None = None,
    noise: float = 1.0,
    heterogeneity: float = 0.0,
    squared_distance: float = 1.0,
) -> Quadratic:
    """Return the problem ``f_i(x) = (x - x*)' H (x - x*) / 2 + c_i' (x - x*)``, whose minimum is 0.

    Parameters
    ----------
    smoothness, strong_convexity
        L and mu. The eigenvalues of H are evenly spaced between them. The default mu is ``L / 10``,
        or L in one dimension.
    noise
        sigma: one sample adds Gaussian noise of total variance ``sigma^2`` to the gradient.
    heterogeneity
        zeta: the ``c_i`` sum to zero, and their mean squared norm is ``zeta^2``.
    squared_distance
        r0, the squared distance from the start, 0, to x*.

    Examples
    --------
    >>> quadratic(3, smoothness=2, strong_convexity=1).curvatures()
    array([2. , 1.5, 1. ])
    """
    dimension = whole("dimension", dimension)
    smoothness = moderate("smoothness", smoothness, positive=True)
    if strong_convexity is None:
        strong_convexity = smoothness / 10 if dimension > 1 else smoothness
    if dimension == 1 and strong_convexity != smoothness:
        raise ValueError("One dimension has one curvature; leave strong_convexity out.")
    return Quadratic(
        dimension,
        smoothness,
        number("strong_convexity", moderate("strong_convexity", strong_convexity), most=smoothness),
        moderate("noise", noise),
        moderate("heterogeneity", heterogeneity),
        moderate("squared_distance", squared_distance),
    )
