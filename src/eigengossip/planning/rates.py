"""Rounds to a target by theory alone: the paper's convex rate, with every constant set to 1.

After R rounds at a step size eta of at most 1/L, the excess loss is about
``r0 / (eta R) + eta sigma^2 / n + L eta^2 D``, where D is an option's disagreement.
"""

import math

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.graphs import ALL_REDUCE
from eigengossip.planning.options import Option
from eigengossip.problems.constants import Constants
from eigengossip.spectral.estimate import Estimate

_SHARES = np.geomspace(1e-12, 1, 2401)  # of 1/L
_LISTED = 8  # of the best options, beside the baselines


def _floors(option: Option, constants: Constants) -> tuple[Array, Array]:
    """Return step sizes, and the excess loss that no number of rounds removes at each."""
    sizes = _SHARES / constants.smoothness
    noise = sizes * constants.noise**2 / option.gossip.n
    return sizes, noise + constants.smoothness * sizes**2 * option.disagreement(constants)


def loss_after(option: Option, constants: Constants, rounds: int) -> float:
    """Return the excess loss at the best step size."""
    sizes, floors = _floors(option, constants)
    return float((constants.squared_distance / (sizes * rounds) + floors).min())


def shortlist(options: list[Option], constants: Constants, target: float) -> list[Candidate]:
    """Return the cheapest options to an excess loss, with the baselines and the best local SGD."""
    found = {option: _best(option, constants, target) for option in options}
    ranked = sorted(options, key=lambda it: (not it.runnable, found[it][1] * it.price))
    if math.isinf(found[ranked[0]][1]):
        raise ValueError(f"No step size reaches a loss of {target:g}; set an easier target.")
    local = [each for each in ranked if each.topology == ALL_REDUCE and each.local_steps > 1]
    kept = [*ranked[:_LISTED], *local[:1]]
    return [
        Candidate.of(each, found[each][0], Estimate(found[each][1], math.nan))
        for each in ranked
        if each in kept or each.baseline
    ]


def _best(option: Option, constants: Constants, target: float) -> tuple[float, float]:
    """Return the best step size, and its rounds."""
    sizes, floors = _floors(option, constants)
    progress, every = sizes * (target - floors), option.local_steps
    size, rounds = math.nan, math.inf
    if progress[best := progress.argmax()] > 0:
        size = float(f"{sizes[best]:.2g}")
        rounds = every * math.ceil(constants.squared_distance / progress[best] / every)
    return size, float(rounds)
