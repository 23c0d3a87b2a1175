"""The constants that convergence bounds are stated in, given or measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import MAX_SEED, moderate, number, require_memory, whole
from eigengossip.problems.linear import optimum
from eigengossip.problems.linear.problem import LinearProblem
from eigengossip.problems.quadratic import Quadratic
from eigengossip.problems.task import Problem, require_problem

#: The constants that each case is stated in, with their symbols.
CONVEX = {
    "smoothness": "L",
    "strong_convexity": "mu",
    "noise": "sigma*",
    "heterogeneity": "zeta*",
    "squared_distance": "r0",
}
NON_CONVEX = {
    "node_smoothness": "L",
    "peak_noise": "sigma",
    "peak_heterogeneity": "zeta",
    "initial_excess": "F0",
}


@dataclass(frozen=True, kw_only=True)
class Constants:
    """What the bounds need to know of a problem. Give them, or `measure_constants` them.

    The first five serve the convex cases and the next four the non-convex one. One of those that
    is left out stays NaN, and stands for what the first five imply if they hold at every x.

    Attributes
    ----------
    smoothness
        L of each sampled loss, which must be convex.
    strong_convexity
        mu of each node's loss.
    noise, heterogeneity
        sigma and zeta at the minimiser: the standard deviation of a node's minibatch gradient, and
        the root mean square of the nodes' gradients. Both sum over all coordinates.
    squared_distance
        r0, from the start to the minimiser. It is infinite if there is none.
    node_smoothness
        L of each node's loss, which can be far below that of a sample.
    peak_noise, peak_heterogeneity
        sigma and zeta at the worst x. A zeta of 0 says that all nodes have the same loss.
    initial_excess
        F0, the loss at the start less its infimum.
    basis
        For each measured constant: ``exact``, ``upper bound``, ``numerical`` (at a
        minimiser found by L-BFGS) or ``local estimate``.
    notes
        What was assumed, in sentences for the user.
    iid
        Whether the nodes hold samples of one distribution, so that they differ by chance alone.
    """

    smoothness: float = 1.0
    strong_convexity: float = 0.0
    noise: float = 1.0
    heterogeneity: float = 0.0
    squared_distance: float = 1.0
    node_smoothness: float = math.nan
    peak_noise: float = math.nan
    peak_heterogeneity: float = math.nan
    initial_excess: float = math.nan
    basis: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    iid: bool = False

    def __post_init__(self) -> None:
        for name in CONVEX | NON_CONVEX:
            value = getattr(self, name)
            left_out = name in NON_CONVEX and value != value
            if not left_out and (name, value) != ("squared_distance", math.inf):
                moderate(name, value, positive=name.endswith("smoothness"))
        number("strong_convexity", self.strong_convexity, most=self.smoothness)
        for name in ("noise", "heterogeneity"):
            if getattr(self, f"peak_{name}") < getattr(self, name):
                raise ValueError(f"peak_{name} is below {name}; raise it, or leave it out.")

    def completed(self) -> "Constants":
        """Return the constants with those that were left out filled in."""
        implied: dict[str, Any] = {
            "node_smoothness": self.smoothness,
            "peak_noise": self.noise,
            "peak_heterogeneity": self.heterogeneity,
            "initial_excess": self.smoothness * self.squared_distance / 2,
        }
        missing = {key: value for key, value in implied.items() if math.isnan(getattr(self, key))}
        if missing.get("initial_excess") == math.inf:
            raise ValueError(
                "Without a minimiser, F0 does not follow from r0; give initial_excess."
            )
        return replace(self, **missing, basis=self.basis | dict.fromkeys(missing, "implied"))


def measure_constants(
    problem: Problem, nodes: int, *, batch_size: int = 1, seed: int = 0
) -> Constants:
    """Measure L, mu, sigma, zeta, r0 and F0 for a problem partitioned among so many nodes.

    This takes a few passes over the data and ``O(features^3)`` time, up to 8,192 features. Logistic
    regression also has to be solved.

    Examples
    --------
    >>> import eigengossip as eg
    >>> shared = measure_constants(eg.ridge("digits", l2=0.01), nodes=16)
    >>> round(shared.noise, 2), shared.heterogeneity, shared.basis["peak_noise"]
    (2.26, 0.0, 'local estimate')
    """
    nodes, batch_size = whole("nodes", nodes), whole("batch_size", batch_size)
    whole("seed", seed, 0, MAX_SEED)
    problem = require_problem(problem)
    if isinstance(problem, LinearProblem):
        return _of_data(problem, nodes, batch_size, seed)
    if not isinstance(problem, Quadratic):
        raise ValueError(
            "Constants can be measured for logistic, ridge and quadratic problems on the CPU; "
            "for others, state them with Constants (--smoothness, --noise and so on)."
        )
    return Constants(
        smoothness=problem.smoothness,
        strong_convexity=problem.strong_convexity,
        noise=problem.noise / math.sqrt(batch_size),
        heterogeneity=problem.heterogeneity if nodes > 1 else 0.0,
        squared_distance=problem.squared_distance,
        initial_excess=float(problem.curvatures() @ problem.minimiser() ** 2) / 2,
        basis=dict.fromkeys([*CONVEX, "initial_excess"], "exact"),
    )


def sample_gradients(
    problem: Problem, nodes: int, *, batch_size: int = 1, seed: int = 0, count: int = 32
) -> Iterator[Array]:
    """Yield the nodes' stochastic gradients at the start, each time of shape ``(nodes, d)``."""
    nodes, batch_size = whole("nodes", nodes), whole("batch_size", batch_size)
    size = 32 * sum(require_problem(problem).footprint(nodes, batch_size))
    require_memory(size, f"Sampling gradients on {nodes:,} nodes", "use fewer nodes")
    task = problem.task(nodes, whole("seed", seed, 0, MAX_SEED), batch_size, np.dtype(float))
    start = task.start()
    found = (task.gradients(start, t) for t in range(whole("count", count)))
    return (rows if isinstance(rows, np.ndarray) else rows.numpy(force=True) for rows in found)


class _Spread(NamedTuple):
    noise: float
    heterogeneity: float


def _of_data(problem: LinearProblem, nodes: int, batch_size: int, seed: int) -> Constants:
    if problem.partition.given and problem.partition.weigh == "examples":
        raise ValueError("The constants are those of a loss that weighs nodes; use weigh='nodes'.")
    holdings: list[Indices | None] = [None]
    if problem.partition.kind != "shared":
        shares = problem.partition.split(problem.dataset.train.targets, nodes, seed)
        holdings = [shares.of(node) for node in range(nodes)]
    ridge, l2, start = problem.model == "ridge", problem.l2, np.zeros(problem.shape)
    curvature = 1.0 if ridge else 0.5  # the most that the loss curves in its outputs
    longest = max(float(np.vecdot(rows, rows).max()) for rows, _ in optimum.blocks(problem))
    flattest, steepest = np.transpose([_curvature_range(problem, held) for held in holdings])

    first = last = _spread(problem, start, holdings, batch_size)
    excess, distance, notes = optimum.loss_and_gradient(problem, start)[0], math.inf, problem.notes
    best, solved = optimum.optimum(problem), "exact" if ridge else "numerical"
    basis = dict.fromkeys(CONVEX | NON_CONVEX, solved)
    if isinstance(best, optimum.Optimum):
        last = _spread(problem, best.model, holdings, batch_size)
        excess, distance = max(0.0, excess - best.loss), float(np.vdot(best.model, best.model))
        if not best.converged:
            notes += ("The search for the minimiser ran out of iterations, so r0 may be too low.",)
    else:
        basis |= {"noise": "local estimate", "heterogeneity": "local estimate"}
        basis |= {"squared_distance": "no minimiser", "initial_excess": "upper bound"}
        notes += (
            f"The loss has no minimiser: {best.reason}. So sigma and zeta are measured at the "
            "start, and the convex bounds do not apply; add l2 (--l2) to get them.",
        )
    basis |= {"peak_noise": "local estimate", "peak_heterogeneity": "local estimate"}
    if not ridge:
        basis |= {"smoothness": "upper bound", "node_smoothness": "upper bound"}
        basis["strong_convexity"] = "exact"  # Adding the same to every output changes nothing.
    if len(holdings) == 1:
        basis |= {"heterogeneity": "exact", "peak_heterogeneity": "exact"}
    return Constants(
        smoothness=curvature * longest + l2,
        strong_convexity=(float(flattest.min()) if ridge else 0.0) + l2,
        noise=last.noise,
        heterogeneity=last.heterogeneity,
        squared_distance=distance,
        node_smoothness=curvature * float(steepest.max()) + l2,
        peak_noise=max(first.noise, last.noise),
        peak_heterogeneity=max(first.heterogeneity, last.heterogeneity),
        initial_excess=excess,
        basis=basis,
        notes=notes,
        iid=problem.partition.kind == "iid",
    )


def _curvature_range(problem: LinearProblem, examples: Indices | None) -> tuple[float, float]:
    """Return the extreme eigenvalues of ``E[a a']`` over one node's examples."""
    features = problem.shape[1]
    if examples is None:
        values = optimum.axes(problem).variances
    elif len(examples) < features:  # The Gram matrix is smaller, and has the same top eigenvalue.
        rows = np.vstack([rows for rows, _ in optimum.blocks(problem, examples)])
        values = np.linalg.eigvalsh(rows @ rows.T / len(examples))
    else:
        moment = sum(rows.T @ rows for rows, _ in optimum.blocks(problem, examples))
        values = np.linalg.eigvalsh(moment / len(examples))
    full = len(values) == features and values[0] > 1e-12 * values[-1]
    return float(values[0]) if full else 0.0, float(values[-1])


def _spread(
    problem: LinearProblem, model: Array, holdings: list[Indices | None], batch_size: int
) -> _Spread:
    """Return the noise of the noisiest node, and how far the nodes' gradients are apart."""
    variance, squares, centre = 0.0, 0.0, np.zeros_like(model)
    for seen, examples in enumerate(holdings, start=1):
        count, second, total = 0, 0.0, np.zeros_like(model)
        for rows, targets in optimum.blocks(problem, examples):
            residuals = problem.predictions(rows @ model.T) - targets
            second += np.vecdot(residuals, residuals) @ np.vecdot(rows, rows)
            count, total = count + len(rows), total + residuals.T @ rows
        gradient = total / count
        variance = max(variance, second / count - np.vdot(gradient, gradient))
        shift = gradient - centre  # Welford's update keeps one gradient in memory, not all.
        centre += shift / seen
        squares += np.vdot(shift, gradient - centre)
    return _Spread(math.sqrt(variance / batch_size), math.sqrt(max(squares, 0) / len(holdings)))
