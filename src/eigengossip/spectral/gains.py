"""The steady disagreement that unit white noise sustains, summed over nodes.

Each function is linear in the trace, so it adds up over the pieces of a spectrum. With
``local_steps = k``, nodes gossip in every k-th round, and the result averages over all rounds.
"""

from eigengossip.spectral.moments import Moments


def with_local_steps(gain: float, modes: float, k: int) -> float:
    """Return D-SGD's gain with k rounds to each gossip step, given its gain with one.

    A step receives k rounds' noise, and between steps the noise of each mode piles up untouched.
    """
    return k * gain + (k - 1) / 2 * modes


def dsgd(moments: Moments, decay: float = 1.0) -> float:
    """Return the steady ``E||x||^2`` of ``x <- W (sqrt(decay) x + noise)``."""
    return moments.trace(moments.steady(moments.unit, decay=decay))


def tracking(moments: Moments, local_steps: int = 1) -> float:
    """Return it for gradient tracking: ``y = c + noise; x <- W (x - y); c <- W y - noise``."""
    k, unit, (first, second) = local_steps, moments.unit, moments.laplacian_moments()
    # E[c c'], E[x c' + c x'] and E[x x'] just after a step. Each is driven by those before it.
    correction = moments.steady(0 * unit, second)
    cross = moments.steady(-2 * k * correction, first - 2 * second)
    own = moments.steady(k * (k * correction - cross + unit))
    between = (k - 1) / 2 * (unit - cross + (2 * k - 1) / 3 * correction)
    return moments.trace(own + between)
