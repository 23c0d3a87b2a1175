"""Random rounding to levels of a row's norm, shrunk so that it contracts, as CHOCO needs."""

import math
from collections.abc import Callable

from eigengossip.algorithms.parts.codecs import Encoded, Packing
from eigengossip.algorithms.rows import Rows, cast, namespace


def quantised(v: Rows, bits: int, uniform: Callable[[], Rows]) -> Encoded:
    """Round at random to signed levels of the row's norm (QSGD), shrunk so as to contract."""
    width, top = v.shape[1], 2 ** (bits - 1) - 1
    unit = (v * v).sum(1)[:, None] ** 0.5 / top
    levels = (v / (unit + (unit == 0)) + uniform()).clip(-top, top)
    levels = cast(namespace(v).floor(levels), namespace(v).int8)
    size, delta = math.ceil(width * bits / 8) + v.itemsize, quantised_delta(width, bits)
    packing = Packing(
        lambda levels, unit: (_squeezed(levels.long() + top, bits), unit),
        lambda _, packed, unit: (_spread(packed, bits)[:, :width] - top, unit),
    )
    return Encoded((levels, unit), size, lambda levels, unit: levels * (delta * unit), packing)


def quantised_delta(width: int, bits: int) -> float:
    """Return delta for `quantised`, which is also the factor by which it shrinks."""
    top = 2 ** (bits - 1) - 1
    return 1 / (1 + min(width / top**2, math.sqrt(width) / top))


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
