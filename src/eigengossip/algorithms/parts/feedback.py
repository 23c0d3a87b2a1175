"""Compressed exchanges that keep the nodes' mean, and whose errors do not build up.

A coarse codec cannot send a model, so it sends the difference from something that the receiver
has. What it leaves out stays in that difference, and goes with a later message. Each function
starts an exchange, and updates the state that it is given. That holds ``initial``, a model that
all nodes share, until the first.
"""

from collections.abc import Callable
from functools import lru_cache

from eigengossip.algorithms.parts.blocks import OddLevels
from eigengossip.algorithms.parts.codecs import Codec, Encoded
from eigengossip.algorithms.parts.outer import OuterStep
from eigengossip.algorithms.round import Handle, Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.schedules.periodic import Schedule

#: By the bits of a codec: the weight that a node can give to its neighbours' copies, on symmetric
#: and on directed gossip. Under more, nodes that keep little of their own can drift apart.
#: A message carries only 3/16 or 1/64 of an entry that is far the largest of its block. A directed
#: ring is stable under such a lag only while the weight is below half of that share.
_MOST_WEIGHT = {2: (1.0, 0.09), 1: (0.6, 0.0075)}
#: After an all-reduce, nodes restart from a model that lacks their error, and so make some of that
#: progress again. With one or two bits, outer momentum diverges if all the error is sent as well.
_ERROR_DECAY = 0.5


def possible(gossip: Gossip) -> bool:
    """Return whether a sender and its receivers can keep something in common."""
    return gossip.period is not None or gossip.symmetric


def scheme(
    codec: Codec, gossip: Gossip, outer: OuterStep | None
) -> tuple[Callable[..., Handle], float]:
    """Return the way to use a coarse codec on some gossip, and the default for its gamma.

    Copies take the least memory. But coarse codecs leave them stale, and then need a small gamma.
    """
    if not possible(gossip):
        return against_nothing, 1.0
    if gossip.symmetric and (gossip.period is None or codec.share):
        return against_links, 1.0
    gain = max(1, outer.gain) if outer and outer.rule == "mixed" else 1
    if isinstance(codec, OddLevels):
        most = _MOST_WEIGHT[codec.bits][not gossip.symmetric]
        return against_copies, most / max(most, _weight_of_others(gossip.schedule))
    return against_copies, min(1, 2 * codec.share / gain) if codec.share else 1.0


def against_nothing(y: Rows, codec: Codec, gamma: float, state: State, now: Round) -> Handle:
    """Give ``gamma (W - I) y``, with y encoded as it is, which only a precise codec can do."""
    correction = now.start_correction(codec(y, now.layout))
    return lambda: gamma * correction()


def against_copies(y: Rows, codec: Codec, gamma: float, state: State, now: Round) -> Handle:
    """Give ``gamma (W - I) c``, where c is the copy of y that a node's receivers keep (CHOCO).

    Receivers keep only the weighted sum of their copies. So each matrix of a period needs a copy
    and a sum of its own, however many neighbours it has.
    """
    assert now.traffic
    if (period := now.traffic.gossip.schedule.period) and "copy.0" not in state:
        initial = state.pop("initial", 0 * y)
        for turn in range(period):
            state |= {f"copy.{turn}": 1 * initial, f"sum.{turn}": 0 * y}
    keys = [f"{key}.{now.traffic.turn(now.index)}" for key in ("copy", "sum")]
    if now.code_change(y, codec, state[keys[0]], total := state[keys[1]]):
        return lambda: total if gamma == 1 else gamma * total
    return choco(y, lambda change: codec(change, now.layout), gamma, state, keys, now)


def choco(
    y: Rows,
    encode: Callable[[Rows], Encoded],
    gamma: float,
    state: State,
    keys: list[str],
    now: Round,
) -> Handle:
    """Do that for one matrix, given the state's keys of the copy and of the sum."""
    copy, total = keys
    message = encode(now.plus(y, state[copy], -1, into=None))
    state[copy] = now.plus(state[copy], message, into=state[copy])
    add = now.start_adding(state[total], message)

    def finish() -> Rows:
        state[total] = add()
        return state[total] if gamma == 1 else gamma * state[total]

    return finish


def against_links(y: Rows, codec: Codec, gamma: float, state: State, now: Round) -> Handle:
    """Give ``gamma (W - I) y``, with both ends of a link coding y against a shared model.

    That model then moves to the midpoint of the two. A link needs no other, so it may be used at
    any time, but it must be two-way.
    """
    edges = now.edges
    if "shared" not in state:
        state["shared"] = state.pop("initial", 0 * y)[[0] * edges.capacity]
    message = codec(edges.gather(y) - state["shared"][edges.places], now.layout)
    swap = now.start_swap(message)

    def finish() -> Rows:
        own, theirs = message.decoded(), swap()
        state["shared"][edges.places] += (own + theirs) / 2  # A copy would cost all unused links.
        return gamma * edges.sum(theirs - own, weighted=True)

    return finish


def against_mean(
    y: Rows, codec: Codec, outer: OuterStep | None, state: State, now: Round
) -> Handle:
    """Give the mean of y, by an all-reduce of the progress from an anchor that all share."""
    anchor, error = state["anchor"], state.get("error", 0)
    if outer and isinstance(codec, OddLevels):
        error = _ERROR_DECAY * error
    reduce = now.start_mean(y - anchor + error, codec)

    def finish() -> Rows:
        mean, state["error"] = reduce()
        return anchor + mean

    return finish


@lru_cache(16)
def _weight_of_others(schedule: Schedule) -> float:
    mixings = (schedule.mixing(turn, 0) for turn in range(schedule.period or 1))
    return 1 - min(float(min(it.direct.diagonal() + (it.left * it.right).sum(1))) for it in mixings)


def copies(codec: Codec, gossip: Gossip, outer: OuterStep | None) -> int:
    """Return about how many models a node keeps for a coarse codec on some gossip."""
    if not possible(gossip):
        return 1
    if scheme(codec, gossip, outer)[0] is against_copies:
        return 2 * (gossip.schedule.period or 1)
    return -(-2 * gossip.network.link_count // gossip.n)
