"""The choice for a model that is too large to simulate: a step's price against the noise gain."""

import math

from eigengossip.algorithms.rules.dsgd import DSGD
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.options import DILOCO, Option

#: The factor above the lowest price that the recommendation may cost, to mix better.
SLACK = 1.1
_APART = 1.25  # the least ratio of the prices of two points that are listed
_DEAREST = 20  # times the lowest price, up to which they are


def shortlist(options: list[Option]) -> list[Candidate]:
    """Return the recommendation, and then the front and the baselines, the cheapest first.

    DiLoCo's exchanges are as rare as it takes to match the recommendation's gain. Any other rule
    than D-SGD is listed at its cheapest.
    """
    front: list[Option] = []
    for option in sorted(options, key=lambda it: (it.price, _gain(it))):
        if option.runnable and (not front or _gain(option) < 0.99 * _gain(front[-1]) - 1e-12):
            front.append(option)
    if not front:
        raise ValueError("No algorithm suits gossip on these links; name another, or none.")
    best = [it for it in front if it.price <= SLACK * front[0].price][-1]
    listed = [best]
    for option in front:
        if _APART * listed[-1].price < option.price < _DEAREST * best.price:
            listed.append(option)
    diloco = [it for it in options if it.baseline == DILOCO]
    rare = [it for it in diloco if _gain(it) >= _gain(best)][:1] or diloco[-1:]
    others = (it for it in options if it.baseline not in (None, DILOCO))
    dearest_first = sorted(options, key=lambda it: it.price, reverse=True)
    named = {it.algorithm.name: it for it in dearest_first if not isinstance(it.parts.rule, DSGD)}
    rest = {*listed, *rare, *others, *named.values()} - {best}
    return [Candidate.of(it) for it in (best, *sorted(rest, key=lambda it: (it.price, it.name)))]


def _gain(option: Option) -> float:
    return option.algorithm_gain.value if option.algorithm_gain else math.inf
