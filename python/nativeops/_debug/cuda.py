"""CUDA memory without a framework, through the driver, for `replay` and `selftest`."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import cffi
import numpy as np

from nativeops._core.context import context_for
from nativeops._core.library import DeviceError
from nativeops._core.memory import Array, address_of
from nativeops._core.place import CUDA, CUDA_MEMORY, HOST, Description, Place

_ffi: Any = cffi.FFI()
_ffi.cdef("""
    int cuInit(unsigned flags);
    int cuGetErrorString(int error, const char** text);
    int cuDeviceGet(int* device, int ordinal);
    int cuDevicePrimaryCtxRetain(void** context, int device);
    int cuCtxPushCurrent_v2(void* context);
    int cuCtxPopCurrent_v2(void** context);
    int cuCtxSynchronize(void);
    int cuMemAlloc_v2(unsigned long long* address, size_t bytes);
    int cuMemFree_v2(unsigned long long address);
    int cuMemcpyHtoD_v2(unsigned long long to, const void* source, size_t bytes);
    int cuMemcpyDtoH_v2(void* to, unsigned long long source, size_t bytes);
""")


@functools.cache
def _driver() -> Any:
    return _ffi.dlopen("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status:
        text = _ffi.new("const char**")
        _driver().cuGetErrorString(status, text)
        cause = _ffi.string(text[0]).decode() if text[0] else f"error {status}"
        raise DeviceError(f"{name}: {cause}")


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """The context that the CUDA runtime inside libnativeops uses too."""
    _call("cuInit", 0)
    device, context = _ffi.new("int*"), _ffi.new("void**")
    _call("cuDeviceGet", device, ordinal)
    _call("cuDevicePrimaryCtxRetain", context, device[0])
    return context[0]


@contextlib.contextmanager
def _on(ordinal: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", _ffi.new("void**"))


def _free(ordinal: int, address: int) -> None:
    with contextlib.suppress(DeviceError), _on(ordinal):  # a failed device was reported already
        _call("cuCtxSynchronize")
        _call("cuMemFree_v2", address)


class DeviceArray:
    """Device memory with the dtype, shape and axis order of a dense host array."""

    def __init__(self, ordinal: int, like: Array) -> None:
        self.dtype, self.shape, self.nbytes = like.dtype, like.shape, like.nbytes
        self.byte_strides = like.strides
        address = _ffi.new("unsigned long long*")
        with _on(ordinal):
            _call("cuMemAlloc_v2", address, max(like.nbytes, 1))
        self.address = int(address[0])
        self.description: Description = (
            self.address,
            HOST.describe(like)[1],
            CUDA_MEMORY,
            *HOST.describe(like)[3:],
        )
        weakref.finalize(self, _free, ordinal, self.address)


class CudaPlace(Place):
    """One GPU and its default stream."""

    library = "driver"
    backend = CUDA

    def __init__(self, device: int) -> None:
        self.device = device
        self._scratch: DeviceArray | None = None
        context_for(self)  # says why, where there is no such GPU

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, DeviceError):  # the C call then names the cause
                stack.enter_context(_on(self.device))
            yield

    def describe(self, array: DeviceArray) -> Description:
        return array.description

    def allocate(self, count: int) -> DeviceArray:
        return DeviceArray(self.device, np.empty(count, np.uint8))  # its pages are never touched

    def scratch(self, count: int) -> tuple[object, int]:
        if self._scratch is None or self._scratch.nbytes < count:
            self._scratch = None
            self._scratch = self.allocate(count)
        return self._scratch, self._scratch.address

    def from_numpy(self, array: Array) -> DeviceArray:
        dense = array.copy("K")
        copy = DeviceArray(self.device, dense)
        if dense.nbytes:
            with _on(self.device):
                source = _ffi.cast("void*", address_of(dense))
                _call("cuMemcpyHtoD_v2", copy.address, source, dense.nbytes)
        return copy

    def to_numpy(self, array: DeviceArray) -> Array:
        self.synchronize()
        raw = np.empty(array.nbytes, np.uint8)
        if not array.nbytes:
            return np.empty(array.shape, array.dtype)
        with _on(self.device):
            _call("cuMemcpyDtoH_v2", _ffi.from_buffer(raw), array.address, array.nbytes)
        return np.ndarray(array.shape, array.dtype, raw, strides=array.byte_strides)

    def synchronize(self) -> None:
        with _on(self.device):
            _call("cuCtxSynchronize")
