"""Host buffers: aligned arrays, and the scratch that each thread reuses."""

import contextlib
import math
import mmap
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nativeops._core.library import ffi

Array: TypeAlias = NDArray[Any]

_ALIGNMENT = 64  # a cache line, and an AVX-512 vector
_HUGE_PAGE = 2 << 20
_SMALL_BYTES = 16 << 10  # below this, aligning costs more than it gains

# NumPy's ABI has the data pointer right behind the object's header. Reading it there is five times
# quicker than any way through Python. This is indexed by the object's address in words.
_DATA_POINTERS = ffi.cast("uint64_t*", object.__basicsize__)


def addresses_of(arrays: Sequence[Array]) -> list[int]:
    """`address_of` each, for a caller that knows them to be arrays."""
    return [_DATA_POINTERS[id(each) >> 3] for each in arrays]


def address_of(array: Array) -> int:
    """Where an array's first element lives."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a NumPy array, got {type(array).__name__}")
    return addresses_of([array])[0]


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


def allocator(shape: Sequence[int], dtype: np.dtype[Any]) -> Callable[[], Array]:
    """`empty`, for many calls."""
    is_small = math.prod(shape) * dtype.itemsize < _SMALL_BYTES
    return partial(np.empty, shape, dtype) if is_small else partial(empty, shape, dtype)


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
