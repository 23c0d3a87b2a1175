"""What algorithms compute on, and the few operations that NumPy and PyTorch spell differently."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

#: A NumPy array or a PyTorch tensor of shape ``(rows, ...)``, with one row for each node held.
Rows: TypeAlias = Any
#: What an algorithm keeps between rounds. It is saved in checkpoints, so it holds arrays alone.
State: TypeAlias = dict[str, Rows]

#: The most entries in a chunk. A large model has larger ones, as each costs some Python.
CHUNK = 2**19
#: The entries that share a codec's scale.
BLOCK = 64
_DOUBLINGS = 64, 2048, 4096  # the sizes of a model, in chunks, at which those grow
_WINDOW = 64  # the bytes that are under way, for each entry of `CHUNK`


def namespace(like: Rows) -> Any:
    """Return ``numpy`` or ``torch``."""
    if hasattr(like, "__array_ufunc__"):
        return np

    import torch

    return torch


def cast(rows: Rows, dtype: Any) -> Rows:
    """Return the rows in another number type. They are not copied if they have it."""
    return rows.astype(dtype, copy=False) if namespace(rows) is np else rows.to(dtype)


def widened(rows: Rows) -> Rows:
    """Return the rows in float32 at least, in which small updates to a state are not lost."""
    return rows if rows.itemsize >= 4 else cast(rows, namespace(rows).float32)


def zeros(shape: Sequence[int], like: Rows) -> Rows:
    """Return zeros of another array's number type, on its device."""
    return namespace(like).zeros(shape, dtype=like.dtype, device=like.device)


def empty(like: Rows, dtype: Any) -> Rows:
    """Return memory of another array's shape, on its device."""
    if namespace(like) is np:
        return np.empty(like.shape, dtype)

    from eigengossip.core import tensors

    return tensors.empty(like.shape, dtype, like.device)


def slices(width: int, count: int) -> list[slice]:
    """Cut columns into runs of nearly equal length, the longer ones first.

    >>> slices(5, 2)
    [slice(0, 3, None), slice(3, 5, None)]
    """
    lengths = (width // count + (k < width % count) for k in range(count))
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def chunk_size(width: int) -> int:
    """Return the most columns in a chunk of a model."""
    return CHUNK << sum(width >= count * CHUNK for count in _DOUBLINGS)


def window(width: int, bytes_each: float, ranks: int = 1) -> int:
    """Return how many chunks each of a site's ranks has under way, given what a column takes."""
    count = (_WINDOW * CHUNK + width / 8) / (chunk_size(width) * bytes_each)
    return max(1, int(max(2, count)) // ranks)


def chunks(columns: slice, width: int) -> list[slice]:
    """Cut some of a model's columns into the runs that are exchanged one by one.

    >>> [it.stop for it in chunks(slice(0, 1_200_000), 1_200_000)]
    [400000, 800000, 1200000]
    """
    start, stop = columns.start, columns.stop
    count = -(-(stop - start) // chunk_size(width))
    if count <= 1:
        return [columns]
    size = BLOCK * -(-(stop - start) // (BLOCK * count))
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def shifted(columns: slice, origin: int) -> slice:
    """Return some columns, as they are numbered from another."""
    return slice(columns.start - origin, columns.stop - origin)


def within(state: State, prefix: str) -> State:
    """Return the entries of a state whose keys have a prefix, without it."""
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def prefixed(state: State, prefix: str) -> State:
    """Undo `within`."""
    return {prefix + key: value for key, value in state.items()}
