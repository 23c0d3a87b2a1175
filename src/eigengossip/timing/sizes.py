"""How large an algorithm's messages and state are, found by running it on two nodes."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import PREFIX
from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.parts.codecs import TopK
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import chunks
from eigengossip.algorithms.rules.choco import Choco
from eigengossip.gossip.building.build import topology

_PAIR = topology("complete:2")
_WIDTH, _CHUNKS = 2**14, 8  # of a model of which nothing is known, and of a large one
_ROW = 64
_ROUNDS = 1024  # for which a user's rule is run
_OUTER_PASSES = 4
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


def message_sizes(algorithm: Algorithm, local_steps: int, layout: Layout | None = None) -> Sizes:
    """Return the sizes under gossip of so many local steps. A user's rule may skip exchanges."""
    parts, layout = Composed.of(algorithm), layout or Layout()
    layout = _miniature(layout) if parts.built_in else _sample(layout)
    if parts.preset:
        return _of_preset(replace(parts, timing=Timing(), options=()), layout)
    gap = parts.timing.every * local_steps
    parts = replace(parts, timing=Timing(parts.timing.every))
    rounds = _ROUNDS * _WIDTH // max(_WIDTH, layout.width)
    return _measured(parts, gap, max(2, rounds // gap), layout)


def passes(parts: Composed) -> tuple[float, float]:
    """Return a node's work on an exchange, in elementwise passes: once, and for each message."""
    own, each = parts.codec.passes if parts.codec else (1, 1)
    if isinstance(parts.rule, Choco):
        own, each = TopK.passes
    if parts.feeds_back and parts.codec and parts.codec.precise:
        own += _FEEDBACK_PASSES
    return own + _OUTER_PASSES * bool(parts.outer), each


@lru_cache(256)
def _of_preset(parts: Composed, layout: Layout) -> Sizes:
    """Measure one exchange, as a built-in rule sends the same in each, whenever that is."""
    return _measured(parts, 1, 1, layout)


@lru_cache(8)
def _miniature(layout: Layout) -> Layout:
    """Return a small layout with the same share of hidden matrices, which is all that Muon sees."""
    hidden = sum(it.size for it in layout.parameters if it.hidden) / (layout.width or 1)
    rows = round(hidden * _WIDTH / _ROW)
    return Layout.of({"hidden": (rows, _ROW), "other": (_WIDTH - rows * _ROW,)}, {"hidden"})


@lru_cache(8)
def _sample(layout: Layout) -> Layout:
    """Return a model's layout, or that of some chunks of a large one, at even distances."""
    cuts = chunks(slice(0, layout.width), layout.width)
    if len(cuts) == 1:
        return layout
    chosen = cuts[len(cuts) // (2 * _CHUNKS) :: -(-len(cuts) // _CHUNKS)]
    return Layout.joined([it for cut in chosen for it in layout.cut(cut).parameters])


def _measured(parts: Composed, gap: int, count: int, layout: Layout) -> Sizes:
    """Run so many exchanges, ``gap`` rounds apart."""
    traffic = parts.traffic(replace(_PAIR, local_steps=gap // parts.timing.every))
    width = layout.width or _WIDTH
    x = np.linspace(0.1, 0.9, 2 * width, dtype=np.float32).reshape(2, width)
    state, sizes = parts.start(x), []
    with np.errstate(all="ignore"):
        for t in range(count * gap):
            now = Round(0.1, 0.0, lambda rows: rows, lambda: x, 0.0, t, traffic, layout)
            state = parts.step(x, x, state, now)[1]
            sizes.append(now.sent / width)
    outer = f"{PREFIX}0.0.anchor", f"{PREFIX}0.0.momentum", f"{PREFIX}0.0.outer."
    kept = sum(
        np.size(value)
        for key, value in state.items()
        if not key.startswith(PREFIX) or (parts.outer and key.startswith(outer))
    )
    early = parts.early_message(x) is not None
    return Sizes(_cycle(sizes[gap - 1 :: gap]), early, round(kept / x.size, 2))


def _cycle(sizes: list[float]) -> tuple[float, ...]:
    """Return the shortest start that repeats to give all the sizes, which may be all of them."""
    period = next((k for k in range(1, len(sizes) // 2 + 1) if sizes[k:] == sizes[:-k]), len(sizes))
    return tuple(sizes[:period])
