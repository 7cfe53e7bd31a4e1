"""Where a call runs, and how the arrays of one array library are shown to C."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from nativeops._core.convert import DTYPE_NAMES, NUMPY_DTYPES, array_for, numbers
from nativeops._core.descriptions import DTYPES, Argument
from nativeops._core.library import lib
from nativeops._core.memory import (
    Array,
    address_of,
    addresses_of,
    aligned_bytes,
    allocator,
    empty,
    host_scratch,
)

CPU: int = lib.NOPS_BACKEND_CPU
CUDA: int = lib.NOPS_BACKEND_CUDA
HOST_MEMORY: int = lib.NOPS_MEMORY_HOST
CUDA_MEMORY: int = lib.NOPS_MEMORY_CUDA

# (address, dtype, memory, shape, strides in elements)
Description: TypeAlias = tuple[int, int, int, Sequence[int], Sequence[int]]

_CODES = {dtype: DTYPES[name] for dtype, name in DTYPE_NAMES.items()}
_layout = attrgetter("shape", "strides", "dtype", "flags.aligned")


class Place:
    """NumPy arrays on the CPU. An adapter overrides what differs for its arrays and device."""

    library = "numpy"  # for recordings, and to keep prepared automata of two libraries apart
    backend = CPU
    device = 0
    threads = 0  # 0 follows set_num_threads
    simd = 0  # 0 follows $NATIVEOPS_SIMD
    allow_tf32 = False
    lstm_path = 0

    def stream(self) -> int:
        """The cudaStream_t that a call is enqueued on."""
        return 0

    def current(self) -> AbstractContextManager[object]:
        """Makes the device the thread's current one, or C's switch back would initialise GPU 0."""
        return nullcontext()

    def convert(self, argument: Argument, value: Any) -> Any:
        """An input in a dtype and layout that C takes. What fits already is not copied."""
        return array_for(argument, value)

    def describe(self, array: Any) -> Description:
        """The array's memory. Raises KeyError for a dtype that C does not have."""
        size = array.itemsize
        strides = [stride // size for stride in array.strides]
        return address_of(array), _CODES[array.dtype], HOST_MEMORY, array.shape, strides

    def empty(self, argument: Argument, shape: Sequence[int], like: Any) -> Any:
        """An uninitialised output. If it is a gradient, `like` is its input."""
        dtype = NUMPY_DTYPES[argument.dtypes[0]]
        if like is not None and like.ndim == 2 and like.strides[1] != like.itemsize:
            return empty(shape[::-1], dtype).T  # as the matrix, so that an update is quick
        return empty(shape, dtype)

    def allocate(self, count: int) -> Any:
        """A new uninitialised uint8 vector, at least 16-byte aligned."""
        return aligned_bytes(count)

    def scratch(self, count: int) -> tuple[object, int]:
        """Memory for one call, as (owner, address)."""
        if self.backend == CPU:
            return host_scratch(count)
        owner = self.allocate(count)
        return owner, self.describe(owner)[0]

    # ---- For plans -------------------------------------------------------------------------------

    addresses: Callable[[Sequence[Any]], list[int]] = staticmethod(addresses_of)

    def guard(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """A test whether arrays of these types differ from these in address and values alone.

        None where the arrays are of a kind that no plan may serve.
        """
        if any(type(each) is not np.ndarray for each in arrays):
            return None
        layouts = list(map(_layout, arrays))
        return lambda *others: list(map(_layout, others)) == layouts

    def allocator(self, result: Any) -> Callable[[], Any] | None:
        """What makes uninitialised arrays like this one, or None."""
        return allocator(result.shape, result.dtype) if result.flags.c_contiguous else None

    # ---- For automata, recording and replay ------------------------------------------------------

    def from_numpy(self, array: Array) -> Any:
        """A NumPy array as one of this place. It may share the memory."""
        return array

    def to_numpy(self, array: Any) -> Array:
        """An array's values, once the work enqueued on it is done. It may share the memory."""
        return numbers("array", array, None)

    def synchronize(self) -> None:
        """Waits for the enqueued work. Only replay needs it, to take the time."""


HOST = Place()
