"""The curvature of a linear problem, and its minimiser if it has one."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.problems.linear.model import LinearModel

MAX_FEATURES = 8192
_BLOCK_NUMBERS = 2**19
_NULL = 1e-12  # of the largest eigenvalue: below this, no example has a part in a direction
_DISTINCT = 1e-6  # a variance that is surely real, once every feature has a mean square of 1
_MOST_ITERATIONS = 500
_SOFTNESS = 0.01  # of cross-entropy's curvature near its minimum, beside that of least squares
_Model = TypeVar("_Model", bound=LinearModel)
_Result = TypeVar("_Result")


class Axes(NamedTuple):
    """The eigenvalues of ``E[a a']`` above zero, ascending, and their eigenvectors as columns."""

    variances: Array
    basis: Array


class Optimum(NamedTuple):
    """The minimiser of least norm, of shape ``(outputs, features)``, and the loss there."""

    model: Array
    loss: float
    converged: bool = True


class NoMinimiser(NamedTuple):
    """Why the loss has no minimiser, as a clause."""

    reason: str


def once(compute: Callable[[_Model], _Result]) -> Callable[[_Model], _Result]:
    """Keep a result for as long as its problem lives."""
    results: WeakKeyDictionary[_Model, _Result] = WeakKeyDictionary()

    @wraps(compute)
    def recall(problem: _Model) -> _Result:
        if problem not in results:
            results[problem] = compute(problem)
        return results[problem]

    return recall


def blocks(problem: LinearModel, examples: Indices | None = None) -> Iterator[tuple[Array, Array]]:
    """Yield the features, with a last one of 1, and the targets of training examples."""
    train, features = problem.dataset.train, problem.shape[1]
    if features > MAX_FEATURES:
        raise ValueError(
            f"Measuring a problem is limited to {MAX_FEATURES:,} features, and "
            f"{problem.dataset.name} has {features:,}; use fewer."
        )
    stored, size = train.stored.reshape(len(train), -1), max(512, _BLOCK_NUMBERS // features)
    for start in range(0, len(train if examples is None else examples), size):
        which = slice(start, start + size) if examples is None else examples[start : start + size]
        targets = problem.targets(which, np.dtype(float))
        rows = np.empty((len(targets), features))
        rows[:, :-1], rows[:, -1] = stored[which], train.scale
        yield np.multiply(rows, 1 / train.scale, out=rows), targets


def _weighted(problem: LinearModel) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the `blocks` of all examples, with a column of their weights in the loss."""
    start, weights = 0, problem.weights
    for rows, targets in blocks(problem):
        own = np.ones(len(rows)) if weights is None else weights[start : start + len(rows)]
        yield rows, targets, own[:, None]
        start += len(rows)


@once
def axes(problem: LinearModel) -> Axes:
    """Return the principal axes of the features, about the origin."""
    scaled = (rows * np.sqrt(weights) for rows, _, weights in _weighted(problem))
    moment: Any = sum(rows.T @ rows for rows in scaled) / len(problem.dataset.train)
    variances, basis = np.linalg.eigh(moment)
    used = variances > _NULL * variances[-1]
    sizes = np.sqrt(np.diagonal(moment))
    sizes[sizes == 0] = 1
    if np.sum(np.linalg.eigvalsh(moment / np.outer(sizes, sizes)) > _DISTINCT) > used.sum():
        raise ValueError(
            f"The features of {problem.dataset.name} differ so much in scale that rounding hides "
            "the small ones; standardise them."
        )
    return Axes(variances[used], basis[:, used])


def loss_and_gradient(problem: LinearModel, model: Array) -> tuple[float, Array]:
    """Return both over the whole training set, in double precision."""
    loss, gradient = 0.0, np.zeros_like(model)
    for rows, targets, weights in _weighted(problem):
        outputs = rows @ model.T
        if problem.model == "ridge":
            loss += np.vdot(weights, problem.potential(outputs - targets, 1))
        else:
            loss += np.vdot(weights, problem.potential(outputs, 1) - np.vecdot(outputs, targets))
        gradient += (weights * (problem.predictions(outputs) - targets)).T @ rows
    count, l2 = len(problem.dataset.train), problem.l2
    return float(loss / count + l2 / 2 * np.vdot(model, model)), gradient / count + l2 * model


@once
def loss_at_zero(problem: LinearModel) -> float:
    """Return the loss at the start of training."""
    return loss_and_gradient(problem, np.zeros(problem.shape))[0]


@once
def least_squares(problem: LinearModel) -> Optimum:
    """Solve ridge regression: one Newton step from zero."""
    (variances, basis), start = axes(problem), np.zeros(problem.shape)
    model = -(loss_and_gradient(problem, start)[1] @ basis / (variances + problem.l2)) @ basis.T
    return Optimum(model, loss_and_gradient(problem, model)[0])


@once
def optimum(problem: LinearModel) -> Optimum | NoMinimiser:
    """Minimise the loss, or say why it falls for ever."""
    if problem.model == "ridge":
        return least_squares(problem)
    if problem.l2 > 0:
        return _descend(problem, np.zeros(problem.shape))
    if reason := _separating_feature(problem):
        return NoMinimiser(reason)
    penalised = _descend(problem, np.zeros(problem.shape), penalty=1e-6)
    if all(
        np.array_equal((x @ penalised.model.T).argmax(1), y.argmax(1)) for x, y in blocks(problem)
    ):
        return NoMinimiser("a linear model separates the classes")
    # A minimiser would not feel so weak a penalty. Weights that grow without bound do.
    relaxed = _descend(problem, penalised.model, penalty=1e-8)
    variances, basis = axes(problem)
    before, after = (np.sum((each.model @ basis) ** 2 @ variances) for each in (penalised, relaxed))
    if after > 1.1 * before or not relaxed.converged:
        return NoMinimiser("the weights keep growing as the loss falls, so a class seems separable")
    return relaxed


def _separating_feature(problem: LinearModel) -> str | None:
    """Find a feature of one sign that a class never has. Its weight there can fall for ever."""
    positive, negative = np.zeros((2, *problem.shape), bool)
    for rows, targets in blocks(problem):
        positive |= targets.T @ (rows > 0) > 0
        negative |= targets.T @ (rows < 0) > 0
    one_signed = positive.any(axis=0) != negative.any(axis=0)
    found = np.argwhere(one_signed & ~(positive | negative)).tolist()
    if not found or not problem.dataset.classes:
        return None
    label, feature = problem.dataset.classes[found[0][0]], found[0][1]
    return f"the classes are partly separable (feature {feature} never occurs in class {label})"


def _descend(problem: LinearModel, start: Array, penalty: float = 0.0) -> Optimum:
    """Run L-BFGS in coordinates in which the curvature is about the same along every axis.

    ``penalty`` adds so many times half the mean squared output to the loss.
    """
    from scipy.optimize import minimize

    variances, basis = axes(problem)
    scales = 1 / np.sqrt(_SOFTNESS * variances + problem.l2)
    frame, stiffness = basis * scales, penalty * variances * scales**2

    def objective(flat: Array) -> tuple[float, Array]:
        point = flat.reshape(len(start), -1)
        loss, gradient = loss_and_gradient(problem, point @ frame.T)
        restoring = stiffness * point
        return loss + np.vdot(point, restoring) / 2, (gradient @ frame + restoring).ravel()

    tolerance = penalty / 10 or 1e-6
    options = {"gtol": tolerance, "ftol": 0, "maxiter": _MOST_ITERATIONS, "maxcor": 20}
    origin = (start @ basis / scales).ravel()
    found = minimize(objective, origin, jac=True, method="L-BFGS-B", options=options)
    model = found.x.reshape(len(start), -1) @ frame.T
    return Optimum(model, loss_and_gradient(problem, model)[0], found.nit < _MOST_ITERATIONS)
