"""Compressors that contract: ``E||C(v) - v||^2 <= (1 - delta) ||v||^2`` for each row v."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from eigengossip.algorithms.base import Encoded, Packing, Rows

_INDEX_BYTES = 4


def top_k(v: Rows, share: float) -> Encoded:
    """Keep the largest entries, and send their positions with them."""
    packing = Packing(
        lambda values, positions: (values, positions.int()),
        lambda _, values, positions: (values, positions.long()),
    )
    return _sparse(v, abs(v), share, _INDEX_BYTES, packing)


def random_k(v: Rows, share: float, uniform: Callable[[], Rows]) -> Encoded:
    """Keep random entries. A receiver can draw their positions, so those cost nothing."""
    packing = Packing(
        lambda values, positions: (values.gather(1, positions.argsort()),),
        lambda theirs, values: (values, _largest(theirs(), values.shape[1]).sort().values),
    )
    return _sparse(v, uniform(), share, 0, packing)


def quantised(v: Rows, bits: int, uniform: Callable[[], Rows]) -> Encoded:
    """Round at random to signed levels of the row's norm (QSGD), shrunk so as to contract."""
    width, top = v.shape[1], 2 ** (bits - 1) - 1
    unit = (v * v).sum(1)[:, None] ** 0.5 / top
    levels = (v / (unit + (unit == 0)) + uniform()).clip(-top, top)
    levels = (
        np.floor(levels).astype(np.int8) if isinstance(v, np.ndarray) else levels.floor().char()
    )
    size, delta = math.ceil(width * bits / 8) + v.itemsize, quantised_delta(width, bits)
    packing = Packing(
        lambda levels, unit: (_squeezed(levels.long() + top, bits), unit),
        lambda _, packed, unit: (_spread(packed, bits)[:, :width] - top, unit),
    )
    return Encoded((levels, unit), size, lambda levels, unit: levels * (delta * unit), packing)


def bfloat16(v: Rows) -> Encoded:
    """Round each entry to the nearest number of 8 significant bits, with ties to even."""
    size = 2 * v.shape[1]
    if not isinstance(v, np.ndarray):
        return Encoded(
            (v.bfloat16(),), size, lambda short: short.to(v.dtype), Packing(narrowed=True)
        )
    bits = v.astype(np.float32).view(np.uint32)
    bits += 0x7FFF + (bits >> 16 & 1)
    return Encoded((bits & 0xFFFF0000,), size, lambda top: top.view(np.float32).astype(v.dtype))


def sparse_delta(width: int, share: float) -> float:
    """Return delta for `top_k` and `random_k`: the share of whole entries that they keep."""
    return _count(width, share) / width


def quantised_delta(width: int, bits: int) -> float:
    """Return delta for `quantised`, which is also the factor by which it shrinks."""
    top = 2 ** (bits - 1) - 1
    return 1 / (1 + min(width / top**2, math.sqrt(width) / top))


def _count(width: int, share: float) -> int:
    return max(1, round(share * width))


def _sparse(v: Rows, priority: Rows, share: float, index_bytes: int, packing: Packing) -> Encoded:
    count = _count(v.shape[1], share)
    positions = _largest(priority, count)
    if isinstance(v, np.ndarray):
        values = np.take_along_axis(v, positions, axis=1)
    else:
        values = v.gather(1, positions)
    size = count * (v.itemsize + index_bytes)
    return Encoded((values, positions), size, partial(_scattered, v.shape[1]), packing)


def _largest(priority: Rows, count: int) -> Rows:
    if isinstance(priority, np.ndarray):
        return np.argpartition(priority, -count, axis=1)[:, -count:]
    return priority.topk(count, dim=1, sorted=False).indices


def _scattered(width: int, values: Rows, positions: Rows) -> Rows:
    if not isinstance(values, np.ndarray):
        return values.new_zeros(len(values), width).scatter_(1, positions, values)
    full = np.zeros((len(values), width), values.dtype)
    np.put_along_axis(full, positions, values, axis=1)
    return full


def _squeezed(numbers: Rows, bits: int) -> Rows:
    """Return a tensor's row of small whole numbers as bytes: each eight of them take ``bits``."""
    eights = numbers.new_zeros(-(-numbers.numel() // 8), 8)
    eights.view(-1)[: numbers.numel()] = numbers[0]
    words = (eights << numbers.new_tensor(range(0, 8 * bits, bits))).sum(1, keepdim=True)
    return (words >> numbers.new_tensor(range(0, 8 * bits, 8)) & 255).byte()


def _spread(packed: Rows, bits: int) -> Rows:
    """Undo `_squeezed`, but for its padding."""
    packed = packed.long()
    words = (packed << packed.new_tensor(range(0, 8 * bits, 8))).sum(1, keepdim=True)
    return (words >> packed.new_tensor(range(0, 8 * bits, bits)) & 2**bits - 1).view(1, -1)
