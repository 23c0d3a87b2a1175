"""How large an algorithm's messages and state are, found by running it on two nodes."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import PREFIX
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rules.choco import Choco
from eigengossip.gossip.build import topology

_PAIR = topology("complete:2")
_WIDTH = 2**14  # of the model
_ROUNDS = 1024  # for which a user's rule is watched
# Elementwise passes, as timed on a CPU: before a fragment is sent, and for each that arrives.
_CODEC_PASSES = {None: (1, 1), "bfloat16": (2, 2), "int8": (7, 2), "int4": (7, 2)}
_SPARSE_PASSES, _OUTER_PASSES = (20, 48), 4
_FEEDBACK_PASSES = 4  # which a precise codec needs only where it sends changes


class Sizes(NamedTuple):
    """An algorithm's messages.

    Attributes
    ----------
    cycle
        The bytes for each float32 parameter that go to a neighbour, in exchange after exchange.
    early
        Whether a message leaves a round before it is needed.
    state
        The float32 numbers for each parameter that its rule, optimiser and outer step keep.
    """

    cycle: tuple[float, ...]
    early: bool
    state: float


def message_sizes(algorithm: Algorithm, local_steps: int) -> Sizes:
    """Return the sizes under gossip of so many local steps. A user's rule may skip exchanges."""
    parts = Composed.of(algorithm)
    if parts.preset:
        return _of_preset(replace(parts, timing=Timing(), options=()))
    gap = parts.timing.every * local_steps
    return _watched(replace(parts, timing=Timing(parts.timing.every)), gap, max(2, _ROUNDS // gap))


def passes(parts: Composed) -> tuple[float, float]:
    """Return a node's work on an exchange, in elementwise passes: once, and for each message."""
    own, each = _CODEC_PASSES.get(parts.codec.kind if parts.codec else None, _SPARSE_PASSES)
    if isinstance(parts.rule, Choco):
        own, each = _SPARSE_PASSES
    if parts.feeds_back and parts.codec and parts.codec.precise:
        own += _FEEDBACK_PASSES
    return own + _OUTER_PASSES * bool(parts.outer), each


@lru_cache(256)
def _of_preset(parts: Composed) -> Sizes:
    """Watch one exchange, as a built-in rule sends the same in each, whenever that is."""
    return _watched(parts, 1, 1)


def _watched(parts: Composed, gap: int, count: int) -> Sizes:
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
    kept = sum(np.size(value) for key, value in state.items() if not key.startswith(PREFIX))
    state_size = round(kept / x.size, 2) + 2 * bool(parts.outer)
    return Sizes(_cycle(sizes[gap - 1 :: gap]), parts.early_message(x) is not None, state_size)


def _cycle(sizes: list[float]) -> tuple[float, ...]:
    """Return the shortest start that repeats to give all the sizes, which may be all of them."""
    period = next((k for k in range(1, len(sizes) // 2 + 1) if sizes[k:] == sizes[:-k]), len(sizes))
    return tuple(sizes[:period])
