"""Array types for signatures, and arrays that are laid out for speed."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.integer[Any]]
#: A ``scipy.sparse.csr_array``. SciPy ships no annotations.
Sparse: TypeAlias = Any

LINE_BYTES = 64
_LARGEST_HEAP_BLOCK = 31 * 2**20


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % LINE_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


def keep_free_memory(size: int = _LARGEST_HEAP_BLOCK) -> None:
    """Have the allocator keep a round's temporaries, rather than fault them in again in the next.

    glibc keeps free memory up to twice the largest block that it has unmapped.
    """
    np.empty(min(size, _LARGEST_HEAP_BLOCK), np.uint8)
