"""How much of the theory covers a kind of gossip."""

from enum import Enum, auto

from eigengossip.gossip.core import Gossip
from eigengossip.theory.analysis import Analysis


class Scope(Enum):
    """The kinds of gossip that bounds and forecasts tell apart."""

    PAPER = auto()  # one symmetric matrix
    BEYOND = auto()  # one directed matrix, or independent draws from one distribution
    PERIODIC = auto()  # several in turn, which includes local steps


def scope_of(gossip: Gossip, analysis: Analysis) -> Scope:
    """Return the scope, or refuse gossip that may move the mean or push nodes apart."""
    if not gossip.doubly_stochastic:
        raise ValueError(
            f"The theory is for D-SGD, which needs rows that sum to 1, and in {gossip.name} only "
            "the columns do; balance the weights, or make the links two-way (--undirected)."
        )
    # A gap shows that a single round contracts. So do weights that are not negative, by Jensen.
    periodic = gossip.local_steps > 1 or gossip.period not in (1, None)
    if "non-negative" in analysis.violations and (periodic or not analysis.spectral_gap):
        raise ValueError(
            f"{gossip.name} has negative weights and may push nodes apart in a round, which no "
            "bound or forecast covers; use weights that are not negative, or simulate."
        )
    if periodic:
        return Scope.PERIODIC
    return Scope.PAPER if gossip.period == 1 and gossip.symmetric else Scope.BEYOND
