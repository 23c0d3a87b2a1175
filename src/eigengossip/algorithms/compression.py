"""Compressors that contract: ``E||C(v) - v||^2 <= (1 - delta) ||v||^2`` for each row v."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from eigengossip.algorithms.base import Encoded, Rows

_INDEX_BYTES = 4


def top_k(v: Rows, share: float) -> Encoded:
    """Keep the largest entries, and send their positions with them."""
    return _sparse(v, abs(v), share, _INDEX_BYTES)


def random_k(v: Rows, share: float, uniform: Callable[[], Rows]) -> Encoded:
    """Keep random entries. A receiver can draw their positions, so those cost nothing."""
    return _sparse(v, uniform(), share, 0)


def quantised(v: Rows, bits: int, uniform: Callable[[], Rows]) -> Encoded:
    """Round at random to signed levels of the row's norm (QSGD), shrunk so as to contract."""
    width, top = v.shape[1], 2 ** (bits - 1) - 1
    unit = (v * v).sum(1)[:, None] ** 0.5 / top
    levels = (v / (unit + (unit == 0)) + uniform()).clip(-top, top)
    levels = (
        np.floor(levels).astype(np.int8) if isinstance(v, np.ndarray) else levels.floor().char()
    )
    size, delta = math.ceil(width * bits / 8) + v.itemsize, quantised_delta(width, bits)
    return Encoded((levels, unit), size, lambda levels, unit: levels * (delta * unit))


def sparse_delta(width: int, share: float) -> float:
    """Return delta for `top_k` and `random_k`: the share of whole entries that they keep."""
    return _count(width, share) / width


def quantised_delta(width: int, bits: int) -> float:
    """Return delta for `quantised`, which is also the factor by which it shrinks."""
    top = 2 ** (bits - 1) - 1
    return 1 / (1 + min(width / top**2, math.sqrt(width) / top))


def _count(width: int, share: float) -> int:
    return max(1, round(share * width))


def _sparse(v: Rows, priority: Rows, share: float, index_bytes: int) -> Encoded:
    count = _count(v.shape[1], share)
    if isinstance(v, np.ndarray):
        positions = np.argpartition(priority, -count, axis=1)[:, -count:]
        values = np.take_along_axis(v, positions, axis=1)
    else:
        positions = priority.topk(count, dim=1, sorted=False).indices
        values = v.gather(1, positions)
    size = count * (v.itemsize + index_bytes)
    return Encoded((values, positions), size, partial(_scattered, v.shape[1]))


def _scattered(width: int, values: Rows, positions: Rows) -> Rows:
    if not isinstance(values, np.ndarray):
        return values.new_zeros(len(values), width).scatter_(1, positions, values)
    full = np.zeros((len(values), width), values.dtype)
    np.put_along_axis(full, positions, values, axis=1)
    return full
