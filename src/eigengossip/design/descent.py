"""Projected gradient descent, scaled by curvature, with the steps of Barzilai and Borwein."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array

_MEMORY = 8  # A step must improve on the worst of so many values, not on the last.
_BACKTRACKS = 25


class Point(NamedTuple):
    """An objective's value and gradient, and a positive guess at the diagonal of its Hessian."""

    value: float
    gradient: Array
    curvature: Array


def descend(
    evaluate: Callable[[Array], Point | None],
    step: Callable[[Array, Array, Array], Array],
    x: Array,
    tolerance: float,
    most_steps: int = 5000,
) -> Iterator[tuple[Array, Point]]:
    """Yield iterates until a few in a row predict a gain below ``tolerance`` times the value.

    Parameters
    ----------
    evaluate
        Returns None where the objective is infinite. If that is so at ``x``, nothing is yielded.
    step
        Given x, a gradient and a curvature, minimises that model over a convex set.
    """
    if (point := evaluate(x)) is None:
        return
    values, predicted = deque([point.value], _MEMORY), deque([np.inf], 3)
    scale = 1.0
    for _ in range(most_steps):
        move = step(x, point.gradient, point.curvature / scale) - x
        yield x, point
        slope = float(point.gradient @ move)
        predicted.append(-slope / min(scale, 1))
        if slope >= 0 or max(predicted) <= tolerance * abs(point.value):
            return
        for _ in range(_BACKTRACKS):
            trial = evaluate(x + move)
            if trial is not None and trial.value <= max(values) + 1e-4 * slope:
                break
            move, slope, scale = move / 3, slope / 3, scale / 3
        else:
            return
        curvature = float(move @ (trial.gradient - point.gradient))
        scale = float(
            np.clip(scale * (min(-slope / curvature, 30) if curvature > 0 else 4), 1e-6, 1e3)
        )
        x, point = x + move, trial
        values.append(point.value)
