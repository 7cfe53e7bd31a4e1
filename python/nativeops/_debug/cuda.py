"""CUDA memory without a framework, through the driver, for `replay` and `selftest`."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cffi
import numpy as np

from nativeops._core.descriptions import Argument
from nativeops._core.library import DeviceError
from nativeops._core.memory import Array
from nativeops._core.place import Place
from nativeops._debug.info import describe_context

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

    // DLPack's DLManagedTensor, with its nested structs laid out flat.
    struct exported {
        unsigned long long data; int32_t device_type, device, rank; uint8_t code, bits;
        uint16_t lanes; int64_t *shape, *strides; uint64_t byte_offset; void *owner, *deleter;
    };
""")
_DLPACK_CUDA, _DLPACK_CODES = 2, {"i": 0, "u": 1, "f": 2, "V": 4}  # NumPy's kind of bfloat16 is V
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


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
        weakref.finalize(self, _free, ordinal, self.address)
        axes = _ffi.new(
            "int64_t[]", [*like.shape, *(each // like.itemsize for each in like.strides)]
        )
        kind = _DLPACK_CODES[like.dtype.kind], 8 * like.itemsize, 1
        fields = self.address, _DLPACK_CUDA, ordinal, like.ndim, *kind, axes, axes + like.ndim
        self._exported = _ffi.new("struct exported*", fields), axes

    def __dlpack__(self, stream: int | None = None) -> Any:
        """A capsule that is good while the array lives. Its copies are done, so no stream waits."""
        return _new_capsule(int(_ffi.cast("uintptr_t", self._exported[0])), b"dltensor", None)


class CudaPlace(Place):
    """One GPU, on its default stream unless the settings name another."""

    library = "driver"

    def __init__(self, gpu: int, **settings: int) -> None:
        super().__init__(gpu=gpu, **settings)
        self.quick_empty = {}
        self._scratch: DeviceArray | None = None
        describe_context(self)  # says why, where there is no such GPU

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, DeviceError):  # the C call then names the cause
                stack.enter_context(_on(self.gpu))
            yield

    def fitted(self, argument: Argument, value: DeviceArray) -> DeviceArray:
        return value  # C says why, if it does not fit

    def export(self, array: Any) -> Any:
        return (
            array.__dlpack__(stream=self.settings.stream or None)
            if hasattr(array, "__dlpack__")
            else None
        )

    def empty(self, argument: Argument, shape: Sequence[int], like: Any) -> DeviceArray:
        return DeviceArray(self.gpu, np.empty(shape, argument.dtype))  # its pages are never touched

    def scratch(self, count: int) -> DeviceArray:
        if self._scratch is None or self._scratch.nbytes < count:
            self._scratch = None
            self._scratch = DeviceArray(self.gpu, np.empty(count, np.uint8))
        return self._scratch

    def from_numpy(self, array: Array) -> DeviceArray:
        dense = array.copy("K")
        copy = DeviceArray(self.gpu, dense)
        if dense.nbytes:
            with _on(self.gpu):
                source = _ffi.cast("void*", dense.ctypes.data)
                _call("cuMemcpyHtoD_v2", copy.address, source, dense.nbytes)
        return copy

    def to_numpy(self, array: DeviceArray) -> Array:
        self.synchronize()
        raw = np.empty(array.nbytes, np.uint8)
        if not array.nbytes:
            return np.empty(array.shape, array.dtype)
        with _on(self.gpu):
            _call("cuMemcpyDtoH_v2", _ffi.from_buffer(raw), array.address, array.nbytes)
        return np.ndarray(array.shape, array.dtype, raw, strides=array.byte_strides)

    def synchronize(self) -> None:
        with _on(self.gpu):
            _call("cuCtxSynchronize")
