"""How large an algorithm's messages are, found by running its own definition on two nodes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.round import Round
from eigengossip.gossip.build import topology

_PAIR = topology("complete:2")
_WIDTH = 2**14  # of the model
_ROUNDS = 1024  # for which a user's rule is watched


class Sizes(NamedTuple):
    """An algorithm's messages.

    Attributes
    ----------
    cycle
        The bytes for each float32 parameter that go to a neighbour, in exchange after exchange.
    ahead
        Whether a message leaves a round before it is needed.
    """

    cycle: tuple[float, ...]
    ahead: bool


def message_sizes(algorithm: Algorithm, local_steps: int) -> Sizes:
    """Return the sizes under gossip of so many local steps. A user's rule may skip exchanges."""
    parts = Composed.of(algorithm)
    if parts.preset:  # A built-in rule sends the same in each exchange, whenever that is.
        parts, gap, count = replace(parts, timing=Timing()), 1, 1
    else:
        parts, gap = (
            replace(parts, timing=Timing(parts.timing.every)),
            parts.timing.every * local_steps,
        )
        count = max(2, _ROUNDS // gap)
    traffic = replace(
        parts.traffic(_PAIR), gossip=replace(_PAIR, local_steps=gap // parts.timing.every)
    )
    x = np.linspace(0.1, 0.9, 2 * _WIDTH, dtype=np.float32).reshape(2, -1)
    state, sizes = parts.start(x), []
    with np.errstate(all="ignore"):
        for t in range(count * gap):
            now = Round(0.1, 0.0, lambda rows: rows, lambda: x, 0.0, t, traffic)
            state = parts.step(x, x, state, now)[1]
            sizes.append(now.sent / _WIDTH)
    return Sizes(_cycle(sizes[gap - 1 :: gap]), parts.ahead(x) is not None)


def _cycle(sizes: list[float]) -> tuple[float, ...]:
    """Return the shortest start that repeats to give all the sizes, which may be all of them."""
    period = next((k for k in range(1, len(sizes) // 2 + 1) if sizes[k:] == sizes[:-k]), len(sizes))
    return tuple(sizes[:period])
