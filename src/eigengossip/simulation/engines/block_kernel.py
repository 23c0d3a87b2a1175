"""The arithmetic of `coded`. It follows `Integers` and `OddLevels`."""

import numba
import numpy as np

from eigengossip.algorithms.rows import BLOCK
from eigengossip.core.arrays import Array, Indices

_compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})


@_compiled
def encode(y: Array, copy: Array, top: np.float32, odd: bool) -> Array:
    """Return ``y - copy`` as it is decoded, and add that to the copy."""
    n, width = y.shape
    changes = np.empty((n, width), np.float32)
    for node in range(n):
        change, own, kept = changes[node], y[node], copy[node]
        for k in range(width):
            change[k] = own[k] - kept[k]
        for start in range(0, width, BLOCK):
            block = change[start : start + BLOCK]
            if odd:
                _to_odd_levels(block, top, np.float32(len(block)))
            else:
                _to_integers(block, top)
        for k in range(width):
            kept[k] += change[k]
    return changes


@_compiled
def add_corrections(
    total: Array, changes: Array, starts: Indices, senders: Indices, weights: Array
) -> None:
    """Add ``(W - I) changes``, for a W whose rows sum to 1."""
    for node in range(len(total)):
        row, own = total[node], changes[node]
        for term in range(starts[node], starts[node + 1]):
            weight, theirs = weights[term], changes[senders[term]]
            for k in range(len(row) * (senders[term] != node)):
                row[k] += weight * (theirs[k] - own[k])


@_compiled
def _to_integers(block: Array, top: np.float32) -> None:
    bits, most = block.view(np.int32), np.int32(0)
    for k in range(len(block)):  # Floats without their signs are ordered as their bits are.
        most = max(most, np.int32(bits[k] & 0x7FFFFFFF))
    scale = _bfloat16(np.int32(most).view(np.float32) / top)
    divisor = scale if scale else np.float32(1)
    for k in range(len(block)):
        block[k] = min(max(np.rint(block[k] / divisor), -top), top) * scale


@_compiled
def _to_odd_levels(block: Array, top: np.float32, count: np.float32) -> None:
    size, one, two = np.float32(0), np.float32(1), np.float32(2)
    for k in range(len(block)):
        size += abs(block[k]) if top == 1 else block[k] * block[k]
    scale = _bfloat16(size / count if top == 1 else np.sqrt(size / count) / two)
    divisor = two * (scale if scale else one)
    for k in range(len(block)):
        block[k] = min(max(two * np.floor(block[k] / divisor) + one, -top), top) * scale


@_compiled
def _bfloat16(value: np.float32) -> np.float32:
    bits = np.float32(value).view(np.uint32)
    return np.uint32(bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
