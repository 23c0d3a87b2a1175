"""Rounds to a target by theory alone: the paper's convex rate, with every constant set to 1.

After R rounds at a step size eta of at most 1/L, the excess loss is about
``r0 / (eta R) + eta sigma^2 / n + L eta^2 D``, where D is an option's disagreement.
"""

import numpy as np

from eigengossip.arrays import Array
from eigengossip.planning.options import Option
from eigengossip.problems.constants import Constants

_SHARES = np.geomspace(1e-12, 1, 2401)  # of 1/L


def _floors(option: Option, constants: Constants) -> tuple[Array, Array]:
    """Return step sizes, and the excess loss that no number of rounds removes at each."""
    sizes = _SHARES / constants.smoothness
    noise = sizes * constants.noise**2 / option.gossip.n
    return sizes, noise + constants.smoothness * sizes**2 * option.disagreement(constants)


def loss_after(option: Option, constants: Constants, rounds: int) -> float:
    """Return the excess loss at the best step size."""
    sizes, floors = _floors(option, constants)
    return float((constants.squared_distance / (sizes * rounds) + floors).min())


def rounds_until(option: Option, constants: Constants, target: float) -> tuple[float, float]:
    """Return the fewest rounds to an excess loss, which may be infinite, and their step size."""
    sizes, floors = _floors(option, constants)
    progress = sizes * (target - floors)
    if progress[best := progress.argmax()] <= 0:
        return np.inf, np.nan
    every = option.gossip.local_steps
    turns = np.ceil(constants.squared_distance / progress[best] / every)
    return float(every * max(1, turns)), float(f"{sizes[best]:.2g}")
