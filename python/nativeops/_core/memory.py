"""Host buffers: aligned arrays, and the scratch that each thread reuses."""

import contextlib
import ctypes
import math
import mmap
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_ALIGNMENT = 64  # a cache line, and an AVX-512 vector
_HUGE_PAGE = 2 << 20
_SMALL_BYTES = 16 << 10  # below this, aligning costs more than it gains

_first_byte = ctypes.c_char.from_buffer


def address_of(array: Array) -> int:
    """Where an array's first element lives."""
    if array.flags.carray and array.size and array.dtype.kind != "V":  # the quicker way
        return ctypes.addressof(_first_byte(array))
    return int(array.__array_interface__["data"][0])


def aligned_bytes(count: int) -> Array:
    """An uninitialised uint8 vector that starts on a cache line."""
    raw = np.empty(count + _ALIGNMENT, np.uint8)
    first = -address_of(raw) % _ALIGNMENT
    return raw[first : first + count]


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An uninitialised array, aligned if it is large."""
    count = math.prod(shape) * dtype.itemsize
    if count < _SMALL_BYTES:
        return np.empty(shape, dtype)
    return aligned_bytes(count).view(dtype).reshape(shape)


class _Scratch(threading.local):
    held: tuple[object, int] = (None, 0)
    capacity = 0


_scratch = _Scratch()


def host_scratch(count: int) -> tuple[object, int]:
    """This thread's scratch of at least `count` bytes, as (owner, address)."""
    if count > _scratch.capacity:
        release_scratch()
        # Untouched pages cost nothing, and the headroom spares slowly growing calls new faults.
        capacity = (count + count // 4) // _HUGE_PAGE * _HUGE_PAGE + _HUGE_PAGE
        try:
            pages = mmap.mmap(-1, capacity + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {count} bytes of scratch") from None
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        owner = np.frombuffer(pages, np.uint8)
        _scratch.held = (owner, -(-address_of(owner) // _HUGE_PAGE) * _HUGE_PAGE)
        _scratch.capacity = capacity
    return _scratch.held


def release_scratch() -> None:
    """Frees the scratch that the calling thread keeps between calls."""
    _scratch.held = (None, 0)
    _scratch.capacity = 0
