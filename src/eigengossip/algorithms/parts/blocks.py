"""Codecs of a few bits an entry, with a scale for each block of 64 entries."""

import math
from dataclasses import dataclass

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.parts.codecs import Codec, Encoded, Packing, bfloat16
from eigengossip.algorithms.rows import BLOCK, Rows, cast, empty, namespace


@dataclass(frozen=True)
class Integers(Codec):
    """The nearest of ``2^bits - 1`` levels, which span the block."""

    share, passes, by_entry = None, (7, 2), True
    bits: int

    def __call__(self, v: Rows, layout: Layout | None = None) -> Encoded:
        """Encode each row."""
        (rows, width), xp, dtype = v.shape, namespace(v), v.dtype
        count, size = -(-width // BLOCK), math.ceil(width * self.bits / 8)
        if width % BLOCK:
            padded = xp.zeros((rows, count * BLOCK), dtype=xp.float32, device=v.device)
            padded[:, :width], v = v, padded
        levels, scales = self._rounded(cast(v, xp.float32).reshape(rows, count, BLOCK), width)

        def decode(levels: Rows, scales: Rows) -> Rows:
            (values := empty(levels, xp.float32))[:] = levels
            blocks = values.reshape(*scales.shape, BLOCK)
            blocks *= scales[:, :, None]
            return cast(values[:, :width], dtype)

        def planes(levels: Rows) -> Rows:
            """Give a byte entries that are far apart. Neighbours would be far slower."""
            return levels[:, : size * 8 // self.bits].unflatten(1, (8 // self.bits, size))

        def unpack(_: object, packed: Rows, scales: Rows) -> tuple[Rows, Rows]:
            levels = packed.new_zeros(len(packed), count * BLOCK)
            self._unpack(packed, planes(levels))
            return levels, scales.float()

        def pack(levels: Rows, scales: Rows) -> tuple[Rows, Rows]:
            return self._pack(planes(levels)), scales.bfloat16()

        parts = cast(levels, xp.int8).reshape(rows, count * BLOCK), scales
        packing = Packing(pack, unpack, scaled=not width % BLOCK)
        return Encoded(parts, self.size(width), decode, packing)

    @property
    def top(self) -> int:
        """The highest level."""
        return 2 ** (self.bits - 1) - 1

    def size(self, width: int) -> int:
        """Return the bytes of a row."""
        return math.ceil(width * self.bits / 8) + 2 * -(-width // BLOCK)

    def __str__(self) -> str:
        return f"int{self.bits}"

    def _rounded(self, blocks: Rows, width: int) -> tuple[Rows, Rows]:
        """Return the levels, as floats, and the scales."""
        top, xp = self.top, namespace(blocks)
        levels = xp.abs(blocks, out=empty(blocks, xp.float32))
        scales = bfloat16(xp.amax(levels, 2) / top).decoded()
        xp.divide(blocks, (scales + (scales == 0))[:, :, None], out=levels)
        return xp.clip(xp.round(levels, out=levels), -top, top, out=levels), scales

    def _pack(self, planes: Rows) -> Rows:
        return planes[:, 0] if self.bits == 8 else (planes[:, 0] & 15).add_(planes[:, 1], alpha=16)

    def _unpack(self, packed: Rows, planes: Rows) -> None:
        xp, bits = namespace(packed), self.bits
        for k, plane in enumerate(planes.unbind(1)):
            xp.mul(packed, 2 ** (8 - bits - k * bits), out=plane).bitwise_right_shift_(8 - bits)


class OddLevels(Integers):
    """Four levels or two, and no zero, at the distances that suit a normal distribution."""

    @property
    def top(self) -> int:
        """The highest level."""
        return 2**self.bits - 1

    def __str__(self) -> str:
        return "sign" if self.bits == 1 else super().__str__()

    def _rounded(self, blocks: Rows, width: int) -> tuple[Rows, Rows]:
        xp, top, levels = namespace(blocks), self.top, empty(blocks, blocks.dtype)
        sizes = xp.abs(blocks, out=levels) if top == 1 else xp.square(blocks, out=levels)
        means = sizes.mean(2)
        means[:, -1:] *= BLOCK / (width % BLOCK or BLOCK)
        scales = bfloat16(means if top == 1 else means**0.5 / 2).decoded()
        xp.divide(blocks, 2 * (scales + (scales == 0))[:, :, None], out=levels)
        xp.floor(levels, out=levels)
        levels *= 2
        levels += 1
        return xp.clip(levels, -top, top, out=levels), scales

    def _pack(self, planes: Rows) -> Rows:
        codes = (planes >> 1).bitwise_and_(2**self.bits - 1).unbind(1)
        packed = codes[0].clone()
        for k, plane in enumerate(codes[1:], start=1):
            packed.bitwise_or_(plane << k * self.bits)
        return packed

    def _unpack(self, packed: Rows, planes: Rows) -> None:
        xp, bits = namespace(packed), self.bits
        for k, plane in enumerate(planes.unbind(1)):
            xp.bitwise_left_shift(packed, 8 - bits - k * bits, out=plane)
        planes.bitwise_right_shift_(7 - bits).bitwise_or_(1)
