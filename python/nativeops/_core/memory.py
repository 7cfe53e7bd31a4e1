"""Host memory: NumPy arrays that start on a cache line, and each thread's scratch."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nativeops._core.library import extension

Array: TypeAlias = NDArray[Any]

_ALIGNMENT = 64  # a cache line, and an AVX-512 vector
_SMALL_BYTES = 16 << 10  # below this, aligning costs more than it gains


def aligned_bytes(count: int) -> Array:
    """An uninitialised uint8 vector that starts on a cache line."""
    raw = np.empty(count + _ALIGNMENT, np.uint8)
    first = -raw.ctypes.data % _ALIGNMENT
    return raw[first : first + count]


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An uninitialised array, aligned if it is large."""
    count = math.prod(shape) * dtype.itemsize
    if count < _SMALL_BYTES:
        return np.empty(shape, dtype)
    return aligned_bytes(count).view(dtype).reshape(shape)


def release_scratch() -> None:
    """Frees the scratch that the calling thread keeps between calls."""
    extension.release_scratch()
