"""Explicit SIMD for Numba: a strip of numbers as one value that lives in registers.

LLVM splits a strip of 256 bytes into whatever vectors the processor has: four on AVX-512, eight on
AVX2, sixteen on NEON. The order of every sum is fixed here, not by the optimiser, so a result does
not depend on which loop or thread computed it.

These functions exist only inside compiled code. They do not check bounds.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import DTypeLike

from eigengossip.core.arrays import LINE_BYTES

STRIP_BYTES = 256
_INT32 = ir.IntType(32)


def strip_width(dtype: DTypeLike) -> int:
    """Return how many numbers of this type a strip holds."""
    return STRIP_BYTES // np.dtype(dtype).itemsize


class _Strip(types.Type):
    def __init__(self, dtype: Any, size: int = STRIP_BYTES) -> None:
        self.dtype = dtype
        self.width = size * 8 // dtype.bitwidth
        super().__init__(name=f"Strip({self.width} x {dtype})")


@register_model(_Strip)
class _StripModel(models.PrimitiveModel):
    def __init__(self, manager: Any, strip: _Strip) -> None:
        element = manager.lookup(strip.dtype).get_value_type()
        super().__init__(manager, strip, ir.VectorType(element, strip.width))


def _address(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    """Point at ``width`` numbers from ``array[index]`` on, the first two arguments."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True)
    ]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    vector = ir.VectorType(context.get_value_type(array_type.dtype), width)
    return builder.bitcast(pointer, vector.as_pointer())


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector, mask)


def splat(builder: Any, value: Any, count: int) -> Any:
    """Write a vector that repeats a number."""
    blank = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    return _shuffle(builder, builder.insert_element(blank, value, _INT32(0)), [0] * count)


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, strip: _Strip) -> Any:
    return splat(builder, context.cast(builder, value, kind, strip.dtype), strip.width)


def horizontal_sum(builder: Any, vector: Any) -> Any:
    """Write the sum of a vector's numbers, by halves."""
    while width := vector.type.count // 2:
        halves = (_shuffle(builder, vector, list(range(k, k + width))) for k in (0, width))
        vector = builder.fadd(*halves)
    return builder.extract_element(vector, _INT32(0))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Write ``a * b + c``."""
    bits = 32 if isinstance(a.type.element, ir.FloatType) else 64
    name = f"llvm.fmuladd.v{a.type.count}f{bits}"
    declared = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), [a, b, c])


def _reader(array: Any, strip: _Strip) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_address(context, builder, signature, args, strip.width), align=1)
        if array.dtype == strip.dtype:
            return values
        return builder.uitofp(values, context.get_value_type(strip))

    return generate


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read the strip that starts at ``array[index]``."""
    strip = _Strip(array.dtype)
    return strip(array, index), _reader(array, strip)


@intrinsic
def load_like(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Read a strip of the number type of the array ``like``, widening bytes on the way."""
    strip = _Strip(like.dtype)
    return strip(array, index, like), _reader(array, strip)


@intrinsic
def load_raw(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Read what `load_like` would, without widening it."""
    strip = _Strip(array.dtype, _Strip(like.dtype).width * array.dtype.bitwidth // 8)
    return strip(array, index, like), _reader(array, strip)


@intrinsic
def load_line(_: Any, array: Any, index: Any) -> Any:
    """Read a short strip of one cache line."""
    strip = _Strip(array.dtype, LINE_BYTES)
    return strip(array, index), _reader(array, strip)


@intrinsic
def store(_: Any, array: Any, index: Any, strip: Any) -> Any:
    """Write a strip from ``array[index]`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, strip.width), align=1)

    return types.void(array, index, strip), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Start to bring into the cache what `load_like` would read."""
    size = _Strip(like.dtype).width * array.dtype.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(_address(context, builder, signature, args, 1), cgutils.voidptr_t)
        declared = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        read, keep_close, data = _INT32(0), _INT32(3), _INT32(1)
        for offset in range(0, size, LINE_BYTES):
            builder.call(hint, [builder.gep(start, [_INT32(offset)]), read, keep_close, data])

    return types.void(array, index, like), generate


@intrinsic
def scale(_: Any, factor: Any, strip: Any) -> Any:
    """Return ``factor * strip``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(_broadcast(context, builder, args[0], factor, strip), args[1])

    return strip(factor, strip), generate


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, strip: Any) -> Any:
    """Return ``total + factor * strip``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = _broadcast(context, builder, args[1], factor, strip)
        return multiply_add(builder, factors, args[2], args[0])

    return strip(total, factor, strip), generate


@intrinsic
def dot(_: Any, left: Any, right: Any) -> Any:
    """Return the inner product of two strips."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        width = left.width * LINE_BYTES // STRIP_BYTES
        lines = [
            [_shuffle(builder, strip, list(range(start, start + width))) for strip in args]
            for start in range(0, left.width, width)
        ]
        total = builder.fmul(*lines[0])
        for a, b in lines[1:]:
            total = multiply_add(builder, a, b, total)
        return horizontal_sum(builder, total)

    return left.dtype(left, right), generate


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the function at an address, whose arguments are integers of 64 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(address, arguments), generate
