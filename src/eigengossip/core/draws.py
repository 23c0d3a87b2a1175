"""Random numbers as a pure function of a seed, a purpose and counters such as round and node.

Nothing is consumed, so processes agree without talking, any round can be replayed alone, and every
topology meets the same minibatches. Each counter picks one output of a SplitMix64 generator
(Steele, Lea and Flood, 2014), which seeds the generator of the next counter. Stored random gossip
replays through these bits, so they must never change.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from eigengossip.core.arrays import Array, Indices

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_TURNS = 6


class Purpose(IntEnum):
    """What a stream is for. Streams of different purposes are independent."""

    MINIBATCH = 1
    GRADIENT_NOISE = 2
    PARTITION = 3
    GOSSIP = 4
    NETWORK = 5
    TEST_SPLIT = 6
    EVALUATION = 7
    HETEROGENEITY = 8
    PROBE = 9
    ALGORITHM = 10
    INITIALISATION = 11
    DROPOUT = 12
    FAULTS = 13


def splitmix(state: ArrayLike, position: ArrayLike) -> Array:
    """Return output number ``position``, from 0, of SplitMix64 started at ``state``."""
    with np.errstate(over="ignore"):
        z = np.asarray(state, np.uint64) + (np.asarray(position, np.uint64) + 1) * _GOLDEN
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        return z ^ (z >> 31)


def bits(seed: int, purpose: Purpose, *counters: ArrayLike) -> Array:
    """Return 64 random bits for each combination of the counters, which broadcast."""
    state = splitmix(seed, purpose)
    for counter in counters:
        state = splitmix(state, counter)
    return state


def uniform(seed: int, purpose: Purpose, *counters: ArrayLike) -> Array:
    """Return numbers that are uniform on the open interval (0, 1)."""
    return ((bits(seed, purpose, *counters) >> 12) + 0.5) * 2.0**-52


def integers(bound: ArrayLike, seed: int, purpose: Purpose, *counters: ArrayLike) -> Indices:
    """Return integers that are uniform on ``0 .. bound - 1``."""
    return (uniform(seed, purpose, *counters) * np.asarray(bound)).astype(np.int64)


def normal(seed: int, purpose: Purpose, *counters: ArrayLike) -> Array:
    """Return standard normal numbers."""
    from scipy.special import ndtri

    return ndtri(uniform(seed, purpose, *counters))


def permutation(n: int, seed: int, purpose: Purpose, *counters: int) -> Indices:
    """Return a uniformly random order of ``0 .. n - 1``."""
    return np.argsort(bits(seed, purpose, *counters, np.arange(n)))


def shuffled(
    places: ArrayLike, size: ArrayLike, seed: int, purpose: Purpose, *counters: ArrayLike
) -> Indices:
    """Return what stands at some places in a random order of ``0 .. size - 1``, without listing it.

    A Feistel network permutes the numbers of as many bits, and is applied until one is in range.
    """
    keys = bits(seed, purpose, *counters)
    places, sizes, keys = np.broadcast_arrays(
        *(np.asarray(it, np.uint64) for it in (places, size)), keys
    )
    found, sizes, keys = places.flatten(), sizes.ravel(), keys.ravel()
    halves = np.maximum(np.ceil(np.log2(sizes) / 2), 2).astype(np.uint64)
    pending = np.arange(len(found))
    while len(pending):
        half, key = halves[pending], keys[pending]
        mask = (1 << half) - 1
        left, right = found[pending] >> half, found[pending] & mask
        for turn in range(_FEISTEL_TURNS):
            left, right = right, (left + splitmix(key, right * _FEISTEL_TURNS + turn)) & mask
        found[pending] = left << half | right
        pending = pending[found[pending] >= sizes[pending]]
    return found.astype(np.int64).reshape(places.shape)
