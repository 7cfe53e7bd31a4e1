"""Loads libnativeops, with cffi declarations read from its C header, and maps its errors."""

import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

import cffi

_PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT = _PACKAGE.parents[1]
_WHEEL_LIBRARIES = ".nativeops.mesonpy.libs"


def header_path() -> Path:
    """The C header that this package was built with."""
    installed = _PACKAGE / "include" / "nativeops" / "nativeops.h"
    return installed if installed.is_file() else _CHECKOUT / "include/nativeops/nativeops.h"


def find_library(name: str, *first: Path) -> Path:
    """A shared library in one of the `first` folders, the wheel, or a checkout's ./build."""
    folders = [*first, _PACKAGE.parent / _WHEEL_LIBRARIES, _CHECKOUT / "build"]
    # Some systems keep a wheel's binaries (lib64) apart from its Python (lib).
    folders += [Path(entry, _WHEEL_LIBRARIES) for entry in sys.path if entry]
    for folder in folders:
        for path in sorted(folder.glob(name + "*")):
            if path.is_file():
                return path
    raise ImportError(
        f"{name} is in neither {folders[0]} nor {folders[1]}. Install the package with pip (not "
        "editable), or set NATIVEOPS_LIBRARY to the path of libnativeops.so in a build folder."
    )


@functools.cache
def library_path() -> Path:
    """The shared library: $NATIVEOPS_LIBRARY, the wheel's own, or a checkout's ./build."""
    chosen = os.environ.get("NATIVEOPS_LIBRARY")
    return Path(chosen).absolute() if chosen else find_library("libnativeops.so")


def _declarations(header: str) -> str:
    """The header as cffi takes it: without preprocessor lines, and as C, not C++."""
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
    return re.sub(r"^#.*$|\bNOPS_API\b", "", text, flags=re.MULTILINE)


ffi: Any = cffi.FFI()
ffi.cdef(_declarations(header_path().read_text(encoding="utf-8")))
try:
    # cffi releases the GIL around every call into the library.
    lib: Any = ffi.dlopen(str(library_path()))
except OSError as error:
    raise ImportError(f"cannot load libnativeops: {error}") from None


class NotFiniteError(FloatingPointError, ValueError):
    """The checked mode found a NaN, or an infinity where none is allowed."""


class DeviceError(RuntimeError):
    """There is no usable GPU, or CUDA reported a failure."""


_EXCEPTIONS: dict[int, type[Exception]] = {
    lib.NOPS_ERROR_DTYPE: TypeError,
    lib.NOPS_ERROR_UNSUPPORTED: NotImplementedError,
    lib.NOPS_ERROR_NO_DEVICE: DeviceError,
    lib.NOPS_ERROR_DEVICE: DeviceError,
    lib.NOPS_ERROR_NOT_FINITE: NotFiniteError,
    lib.NOPS_ERROR_OUT_OF_MEMORY: MemoryError,
    lib.NOPS_ERROR_INTERNAL: RuntimeError,
}


def text_of(pointer: Any) -> str:
    """A C string as str."""
    return str(ffi.string(pointer), "utf-8", "replace") if pointer else ""


def check(status: int) -> None:
    """Raises the exception for a failed call, with the library's message."""
    if status:
        raise _EXCEPTIONS.get(status, ValueError)(text_of(lib.nops_last_error()))


VERSION = text_of(lib.nops_version())
