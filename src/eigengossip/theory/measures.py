"""Other measures of a topology: for gradient tracking, and those of two earlier analyses."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.core.limits import MAX_SEED, choice, number, whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.spectral import gains
from eigengossip.spectral.estimate import Estimate, mean_of
from eigengossip.spectral.factorisation import NotPositiveDefiniteError, Resolvent
from eigengossip.spectral.moments import Moments
from eigengossip.theory.assumption import is_periodic, violations
from eigengossip.theory.gains import exact, gain, monte_carlo
from eigengossip.theory.gains.algorithm_gain import algorithm_gain

_NO_MEMORY = 1e-8  # A smaller decay changes a gain by less than dividing by it would round away.
_LONG_MEMORY = 0.99


def tracking_noise_gain(
    gossip: Topology, *, method: str = "auto", seed: int = 0
) -> Estimate | None:
    """Compute the noise gain of gradient tracking, to set beside D-SGD's.

    It is the steady consensus error under unit gradient noise and a unit step, when both the
    parameters and the tracker are mixed. For static symmetric gossip it is::

        (1/n) sum_{i>=2} 2 lambda_i^2 / ((1 - lambda_i) (1 + lambda_i)^3)

    Slow modes cost half of what they cost D-SGD, and negative ones far more.

    Parameters
    ----------
    gossip, method, seed
        As for `analyze`.

    Returns
    -------
    Estimate or None
        Infinite if the nodes never agree, and None unless the gossip is doubly stochastic.

    Examples
    --------
    >>> [round(tracking_noise_gain(name).value, 2) for name in ("ring:64", "hypercube:64")]
    [3.89, 0.67]
    """
    gossip = _checked(gossip, method, seed)
    if not gossip.doubly_stochastic:
        return None
    if not gossip.connected:
        return Estimate(math.inf)
    method = gain.choose_method(gossip, method)
    if method not in gain.EXACT_MOMENTS:
        return algorithm_gain(Composed.of(one_algorithm("tracking")), gossip, method, seed)
    tracking = partial(gains.tracking, local_steps=gossip.local_steps)
    return Estimate(_exact_total(gossip, method, tracking) / gossip.n)


def effective_neighbours(
    gossip: Topology, decay: float = 0.9, *, method: str = "auto", seed: int = 0
) -> Estimate | None:
    """Compute the effective number of neighbours of Vogels, Hendrikx and Jaggi (2022).

    It is the factor by which gossip lowers the steady variance of ``x <- W (sqrt(gamma) x +
    noise)``, averaged over nodes and rounds: 1 without links, and n on a complete graph. For static
    symmetric gossip it is::

        n / ((1 - gamma) sum_{i>=1} lambda_i^2 / (1 - gamma lambda_i^2))

    Parameters
    ----------
    gossip, method, seed
        As for `analyze`.
    decay
        gamma, from 0 to below 1: the share of its variance that a node keeps over a round.

    Returns
    -------
    Estimate or None
        0 if the variance grows for ever, and None unless the gossip is doubly stochastic.

    Examples
    --------
    >>> [round(effective_neighbours(name).value, 2) for name in ("ring:32", "complete:32")]
    [6.63, 32.0]
    """
    gossip = _checked(gossip, method, seed)
    if (decay := number("decay", decay, most=1)) == 1:
        raise ValueError("decay must be below 1, or no variance is steady; use 0.999, say.")
    if not gossip.doubly_stochastic:
        return None
    n, k = gossip.n, gossip.local_steps
    total = _damped_total(gossip, decay**k, gain.choose_method(gossip, method), seed)
    # A step receives k rounds' noise, and what it leaves then decays while new noise piles up.
    weight = (1 - decay**k) ** 2 / (k * (1 - decay))
    piling = 1 - (1 - decay**k) / (k * (1 - decay))
    variance = 1 + weight * total.value + piling * (n - 1)
    return Estimate(n / variance, n * weight * total.error / variance**2)


def _damped_total(gossip: Gossip, decay: float, method: str, seed: int) -> Estimate:
    """Return the steady disagreement of ``x <- W (sqrt(decay) x + noise)``, local steps aside."""
    gossip = replace(gossip, local_steps=1)
    if method in gain.EXACT_MOMENTS:
        return Estimate(_exact_total(gossip, method, partial(gains.dsgd, decay=decay)))
    at_hand = gossip.period == 1 and (gossip.steps.single or method == "factorisation")
    if decay < _NO_MEMORY and at_hand:
        return Estimate(max(0.0, float(np.square(gossip.matrix().data).sum()) - 1))
    if not exact.is_plain(gossip):
        gap = gain.gap_alone(gossip, method).value if decay > _LONG_MEMORY else 0
        return monte_carlo.total_gain(gossip, decay, gap, seed)
    if method == "stochastic":
        return gain.by_quadrature(gossip, decay, seed)
    try:
        return Estimate(Resolvent(exact.round_laplacian(gossip), decay).total_gain())
    except NotPositiveDefiniteError:
        return Estimate(math.inf)


def neglia_alpha(
    gossip: Topology, gradients: Iterable[ArrayLike] | None = None, *, seed: int = 0
) -> Estimate | None:
    """Compute the alpha of Neglia et al. (2020), which the paper's Appendix A restates.

    It compares what a round leaves of the differences between the nodes' gradients G with what it
    leaves in the worst case. It is at most 1, and lower means that the gap is more pessimistic::

        alpha^2 = E||(W - J) G||^2 / ((1 - p) E||(I - J) G||^2),    alpha = 1 if p = 1

    Parameters
    ----------
    gossip, seed
        As for `analyze`.
    gradients
        Independent samples of the nodes' gradients, each of shape ``(n, d)``. Without them, every
        mode is taken to hold an equal share, as it does if all nodes sample the same data.

    Returns
    -------
    Estimate or None
        None for periodic gossip, local steps included; for gossip that is not doubly stochastic, or
        is signed and has no gap; and if the gradients never differ. The error of a single sample is
        NaN.

    Examples
    --------
    >>> round(neglia_alpha("ring:64").value, 3)
    0.57
    """
    gossip = _checked(gossip, "auto", seed)
    if not gossip.doubly_stochastic or is_periodic(gossip):
        return None
    method = gain.choose_method(gossip)
    gap = gain.gap_alone(gossip, method)
    if gap.value == 1:
        return Estimate(1.0)
    if gap.value == 0 and "non-negative" in violations(gossip, 0.0):
        return None  # W may expand, and then 1 - p understates the worst case.
    if gradients is None:
        total = _damped_total(gossip, 0.0, method, seed)
        kept = Estimate(total.value / (gossip.n - 1), total.error / (gossip.n - 1))
    elif (measured := _share_kept(gossip, gradients, seed)) is None:
        return None
    else:
        kept = measured
    worst = 1 - gap.value
    alpha = math.sqrt(kept.value / worst)
    relative = math.hypot(kept.error / (kept.value or 1), gap.error / worst)
    return Estimate(alpha, alpha * relative / 2)


def _share_kept(gossip: Gossip, gradients: Iterable[ArrayLike], seed: int) -> Estimate | None:
    """Estimate the share of the gradients' disagreement that survives a round."""
    gossip, energies = monte_carlo.redrawn(gossip, seed), []
    for t, sample in enumerate(gradients):
        stacked = np.asarray(sample, float)
        if stacked.ndim != 2 or len(stacked) != gossip.n:
            raise ValueError(
                f"Each sample of gradients needs shape ({gossip.n}, d), not {stacked.shape}; "
                "give a list of arrays with one row for each node."
            )
        if not np.isfinite(stacked).all():
            raise ValueError(f"Sample {t} of the gradients is not finite; leave it out.")
        spread = stacked - stacked[0]  # Equal rows then centre to 0 exactly.
        spread -= spread.mean(axis=0)
        mixed = gossip.mixing(t) @ spread
        energies.append((np.vdot(spread, spread), np.vdot(mixed, mixed)))
    if not energies:
        raise ValueError("gradients is empty; give some samples, or None for equal shares.")
    before, after = np.array(energies).T
    if not before.any():
        return None
    share = float(after.sum() / before.sum())
    return Estimate(share, mean_of((after - share * before) / before.mean()).error)


def _checked(gossip: Topology, method: str, seed: int) -> Gossip:
    choice("method", method, gain.METHODS)
    whole("seed", seed, 0, MAX_SEED)
    return topology(gossip)


def _exact_total(gossip: Gossip, method: str, of: Callable[[Moments], float]) -> float:
    pieces = exact.moments(gossip, dense=method == "dense")
    return math.fsum(gain.or_infinite(of, piece) for piece in pieces)
