"""Memory-mapped arrays, of which only the part in use takes memory."""

import ctypes
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from eigengossip.core.arrays import LINE_BYTES, Array


def spooled(sizes: Sequence[int], *, reserve: bool = True) -> list[Array]:
    """Return arrays of so many bytes in a temporary file, or in memory if no disk has room.

    Writing to a mapped file on a full disk kills the process. ``reserve`` allocates the space
    first, which rules that out but can be slow.
    """
    starts = list(accumulate((size + -size % LINE_BYTES for size in sizes), initial=0))
    try:
        with tempfile.TemporaryFile() as file:
            if reserve and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, starts[-1] + 1)
            elif shutil.disk_usage(tempfile.gettempdir()).free < 2 * starts[-1]:
                raise OSError
            memory: Array = np.memmap(file, np.uint8, "w+", shape=starts[-1] + 1)
    except OSError:
        memory = np.empty(starts[-1], np.uint8)
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def page_out(address: int, size: int) -> None:
    """Release the pages of part of a mapped file. On any other memory, this erases the data."""
    if size and hasattr(mmap, "MADV_DONTNEED"):
        first = address - address % mmap.PAGESIZE
        size += address - first
        _libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def done_with(array: Any, offset: int, size: int) -> None:
    """Release the pages of part of an array, if it is memory-mapped."""
    if isinstance(array, np.memmap):
        page_out(array.ctypes.data + offset, size)


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)
