"""What travels: compressors of rows, and the sizes of their messages."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np

from eigengossip.algorithms.layout import Layout, Parameter
from eigengossip.algorithms.parts.part import Part
from eigengossip.algorithms.rows import Rows, cast, namespace, zeros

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


class Codec(Part):
    """What shrinks a message. Subclass it, and define `encode` and `decode`.

    As the ``compress`` of an algorithm it is given differences, so what one message leaves out goes
    with a later one. To use it in a rule of your own, call it with the rows and ``now.layout``.
    """

    #: About the share of a message's squared length that it keeps, or None if that is most of it.
    share: float | None = 0.1
    #: Its time, in elementwise passes over a message: to encode it, and for each that arrives.
    passes: ClassVar[tuple[float, float]] = (20, 48)
    #: Whether it can send a model as it is, if that is exchanged in every step.
    precise: ClassVar[bool] = False
    #: Whether it gives the same for whole blocks of 64 entries, however those are grouped.
    by_entry: ClassVar[bool] = False

    def encode(self, v: Rows, parameter: Parameter) -> tuple[Rows, ...]:
        """Return the arrays that travel for one tensor, which comes as ``(rows, *shape)``.

        Each has those rows too. Their shapes and types may depend on the parameter alone, and their
        bytes are the size of the message.
        """
        raise NotImplementedError(f"{self} is a Codec, and must define encode.")

    def decode(self, arrays: tuple[Rows, ...], parameter: Parameter) -> Rows:
        """Return what some arrays from `encode` stand for."""
        raise NotImplementedError(f"{self} is a Codec, and must define decode.")

    def __call__(self, v: Rows, layout: Layout | None = None) -> Encoded:
        """Return the message that stands for some rows."""
        tensors, xp, dtype = (layout or Layout()).split(v), namespace(v), v.dtype
        parameters, coded = [it for it, _ in tensors], [self.encode(a, it) for it, a in tensors]
        if not all(isinstance(it, tuple) and {len(a) for a in it} == {len(v)} for it in coded):
            raise ValueError(f"{self}.encode must return a tuple of arrays, each with v's rows.")
        # A message must outlast changes to v, of which an array may be a view.
        parts, counts = tuple(_copy(a) for own in coded for a in own), list(map(len, coded))

        def decode(*parts: Rows) -> Rows:
            arrays, rows = iter(parts), len(parts[0])
            found = [
                self.decode(tuple(islice(arrays, count)), it).reshape(rows, it.size)
                for it, count in zip(parameters, counts, strict=True)
            ]
            return cast(xp.hstack(found), dtype)

        return Encoded(parts, sum(math.prod(a.shape[1:]) * a.itemsize for a in parts), decode)


@dataclass(frozen=True)
class Bfloat16(Codec):
    """Each entry, rounded to 8 significant bits."""

    share, passes, precise, by_entry = None, (2, 2), True, True

    def __call__(self, v: Rows, layout: Layout | None = None) -> Encoded:
        """Encode each row."""
        return bfloat16(v)

    def __str__(self) -> str:
        return "bfloat16"


@dataclass(frozen=True)
class TopK(Codec):
    """A share of the entries, the largest."""

    share: float

    def __call__(self, v: Rows, layout: Layout | None = None) -> Encoded:
        """Encode each row."""
        return top_k(v, self.share)

    def __str__(self) -> str:
        return f"top-k:{self.share}"


def decoded(message: Rows | Encoded) -> Rows:
    """Return a message as its receivers see it."""
    return message.decoded() if isinstance(message, Encoded) else message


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


def _copy(array: Rows) -> Rows:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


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
