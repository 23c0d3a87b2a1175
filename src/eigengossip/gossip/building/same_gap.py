"""Topologies that share a spectral gap and differ in their noise gain."""

import math

from eigengossip.core.limits import number
from eigengossip.gossip.building import options
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip

_ROUNDING = 1e-9


def same_gap(base: Topology, *, noise_gain: float) -> Gossip:
    """Return gossip with the spectral gap of ``base`` and the given noise gain.

    This is the paper's Appendix F. The second eigenvalue and its eigenvector are kept, and all the
    later ones are set to the value ``bulk >= 0`` that solves
    ``n Q = (1 - p) / p + (n - 2) bulk^2 / (1 - bulk^2)``. To state that value instead, use
    ``topology(base, bulk=...)``.

    The matrix is dense and usually has negative entries. It is for experiments, and mixes in
    ``O(n d)`` time.

    Parameters
    ----------
    base
        Static symmetric gossip, or anything that `topology` turns into it.
    noise_gain
        From ``1/n`` to ``(n - 1)/n`` times the base's ``(1 - p) / p``.

    Examples
    --------
    >>> import eigengossip as eg
    >>> ring, noisier = eg.analyze("ring:64"), eg.analyze(same_gap("ring:64", noise_gain=100))
    >>> round(ring.gap_bound), round(noisier.gap_bound), round(noisier.noise_gain)
    (155, 155, 100)
    """
    base, wanted = topology(base), number("noise_gain", noise_gain)
    n, rate = base.n, options.slowest_rate(base)
    slowest = (1 - rate) ** 2 / (rate * (2 - rate))
    least, most = slowest / n, slowest * (n - 1) / n
    if not least * (1 - _ROUNDING) <= wanted <= most * (1 + _ROUNDING):
        raise ValueError(
            f"With the spectral gap of {base.name}, the noise gain lies between {least:.10g} and "
            f"{most:.10g}, and cannot be {wanted:g}; choose one in that range, or another base."
        )
    each = n * (min(wanted, most) - least) / (n - 2) if wanted > least * (1 + _ROUNDING) else 0.0
    return topology(base, bulk=round(math.sqrt(each / (1 + each)), 12))
