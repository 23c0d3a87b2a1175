"""What travels: compressors of rows, and the sizes of their messages."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eigengossip.algorithms.options import value_of
from eigengossip.algorithms.rows import BLOCK, Rows, cast, empty, namespace, zeros
from eigengossip.core.limits import choice, number

_MOST_SHORT = 2**31  # entries whose positions fit 32 bits


class Packing(NamedTuple):
    """How one row's parts of a message shrink to their stated size, when they are really sent.

    ``pack(*parts)`` returns tensors. ``unpack(uniform, *tensors)`` returns the parts, given the
    sender's `Round.uniform`. If ``narrowed``, the one part is the message in a smaller number type.
    If ``scaled``, the message is its first part in whole blocks, each times an entry of the second.
    """

    pack: Callable[..., tuple[Rows, ...]] = lambda *parts: parts
    unpack: Callable[..., tuple[Rows, ...]] = lambda uniform, *parts: parts
    narrowed: bool = False
    scaled: bool = False


class Encoded(NamedTuple):
    """A compressed message: its arrays, its size for one node, and how a receiver expands it."""

    parts: tuple[Rows, ...]
    bytes_each: float
    decode: Callable[..., Rows]
    packing: Packing = Packing()

    def decoded(self) -> Rows:
        """Return the message as its receivers see it."""
        return self.decode(*self.parts)


@dataclass(frozen=True)
class Codec:
    """A compressor, from `codec`. Called with rows, it returns the message that stands for them."""

    kind: str
    share: float | None = None

    def __call__(self, v: Rows) -> Encoded:
        """Encode each row."""
        if self.share is not None:
            return top_k(v, self.share)
        return (
            bfloat16(v) if self.kind == "bfloat16" else integers(v, 4 if self.kind == "int4" else 8)
        )

    @property
    def precise(self) -> bool:
        """Whether it can send a model as it is, if that is exchanged in every step."""
        return self.kind == "bfloat16"

    def __str__(self) -> str:
        return self.kind if self.share is None else f"{self.kind}:{self.share}"


def codec(name: str | Codec) -> Codec:
    """Return ``bfloat16``, ``int8``, ``int4`` or ``top-k:SHARE``, for an algorithm of your own.

    Pass its message to `Round.mix`, `Round.correction` or `Round.swap`, which count its bytes.

    Examples
    --------
    >>> message = codec("top-k:0.5")(np.array([[1.0, -4.0, 2.0, 3.0]]))
    >>> message.decoded(), message.bytes_each
    (array([[ 0., -4.,  0.,  3.]]), 24)
    """
    word, _, given = str(name).partition(":")
    kind = choice("codec", word, ("bfloat16", "int8", "int4", "top-k"))
    if kind == "top-k":
        share = value_of(given.strip() or "0.01")
        return Codec(kind, number("The share of top-k", share, positive=True, most=1))
    if given:
        raise ValueError(f"The codec {kind} takes no number; write just {kind}.")
    return Codec(kind)


def decoded(message: Rows | Encoded) -> Rows:
    """Return a message as its receivers see it."""
    return message.decoded() if isinstance(message, Encoded) else message


def integers(v: Rows, bits: int) -> Encoded:
    """Round to the nearest of ``2^bits - 1`` levels, which span each block of 64 entries."""
    (rows, width), top, xp, dtype = v.shape, 2 ** (bits - 1) - 1, namespace(v), v.dtype
    count, size = -(-width // BLOCK), math.ceil(width * bits / 8)
    if width % BLOCK:
        padded = xp.zeros((rows, count * BLOCK), dtype=xp.float32, device=v.device)
        padded[:, :width], v = v, padded
    blocks = cast(v, xp.float32).reshape(rows, count, BLOCK)
    levels = xp.abs(blocks, out=empty(blocks, xp.float32))
    scales = bfloat16(xp.amax(levels, 2) / top).decoded()
    xp.divide(blocks, (scales + (scales == 0))[:, :, None], out=levels)
    xp.clip(xp.round(levels, out=levels), -top, top, out=levels)

    def decode(levels: Rows, scales: Rows) -> Rows:
        (values := empty(levels, xp.float32))[:] = levels
        blocks = values.reshape(*scales.shape, BLOCK)
        blocks *= scales[:, :, None]
        return cast(values[:, :width], dtype)

    def pack(levels: Rows, scales: Rows) -> tuple[Rows, Rows]:
        """Put the second half of the levels in the high bits. Neighbours would be far slower."""
        if bits == 4:
            levels = (levels[:, :size] & 15).add_(levels[:, size : 2 * size], alpha=16)
        return levels[:, :size], scales.bfloat16()

    def unpack(_: object, packed: Rows, scales: Rows) -> tuple[Rows, Rows]:
        if bits == 8:
            return xp.nn.functional.pad(packed, (0, count * BLOCK - size)), scales.float()
        levels = packed.new_zeros(len(packed), count * BLOCK)
        xp.mul(packed, 16, out=levels[:, :size]).bitwise_right_shift_(4)
        xp.bitwise_right_shift(packed, 4, out=levels[:, size : 2 * size])
        return levels, scales.float()

    parts = cast(levels, xp.int8).reshape(rows, count * BLOCK), scales
    return Encoded(parts, size + 2 * count, decode, Packing(pack, unpack, scaled=not width % BLOCK))


def top_k(v: Rows, share: float) -> Encoded:
    """Keep the largest entries, and send their positions with them."""
    short = v.shape[1] <= _MOST_SHORT
    packing = Packing(
        lambda values, positions: (values, positions.int() if short else positions),
        lambda _, values, positions: (values, positions.long()),
    )
    return _sparse(v, abs(v), share, 4 if short else 8, packing)


def random_k(v: Rows, share: float, uniform: Callable[[], Rows]) -> Encoded:
    """Keep random entries. A receiver can draw their positions, so those cost nothing."""
    packing = Packing(
        lambda values, positions: (values.gather(1, positions.argsort()),),
        lambda theirs, values: (values, _largest(theirs(), values.shape[1]).sort().values),
    )
    return _sparse(v, uniform(), share, 0, packing)


def bfloat16(v: Rows) -> Encoded:
    """Round each entry to the nearest number of 8 significant bits, with ties to even."""
    size, dtype = 2 * v.shape[1], v.dtype
    if hasattr(v, "rounded_to_bfloat16"):  # The simulator is tracing the step.
        return Encoded((v.rounded_to_bfloat16(),), size, lambda rounded: rounded.copy())
    if not isinstance(v, np.ndarray):
        return narrowed(v, namespace(v).bfloat16)
    bits = v.astype(np.float32).view(np.uint32)
    bits += 0x7FFF + (bits >> 16 & 1)
    return Encoded((bits & 0xFFFF0000,), size, lambda top: top.view(np.float32).astype(dtype))


def narrowed(v: Rows, dtype: Any) -> Encoded:
    """Send a tensor in a smaller number type."""
    short, wide = v.to(dtype, copy=True), v.dtype  # A message must outlast changes to v.
    size = dtype.itemsize * v.shape[1]
    return Encoded((short,), size, lambda short: short.to(wide), Packing(narrowed=True))


def sparse_delta(width: int, share: float) -> float:
    """Return delta for `top_k` and `random_k`: the share of whole entries that they keep."""
    return _count(width, share) / width


def _count(width: int, share: float) -> int:
    return min(width, max(1, round(share * width)))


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
    full = zeros((len(values), width), values)
    if not isinstance(values, np.ndarray):
        return full.scatter_(1, positions, values)
    np.put_along_axis(full, positions, values, axis=1)
    return full
