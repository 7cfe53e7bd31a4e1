"""The C API itself, for adapters to other frameworks.

`ffi` and `lib` are cffi's view of the header and of the library that this package has loaded.
"""

from pathlib import Path
from typing import Any

from nativeops._core.convert import NUMPY_DTYPES
from nativeops._core.library import check, ffi, header_path, lib, library_path
from nativeops._core.memory import Array
from nativeops._core.place import HOST
from nativeops._core.structs import put_tensor

__all__ = ["check", "ffi", "include_dir", "lib", "library_path", "tensor"]


def include_dir() -> Path:
    """The folder to give a compiler for `#include <nativeops/nativeops.h>`."""
    return header_path().parents[1]


def tensor(array: Array) -> Any:
    """A nops_tensor that views a NumPy array of one of C's dtypes. Keep the array alive."""
    if array.dtype not in NUMPY_DTYPES.values():
        raise TypeError(f"array must be one of {', '.join(NUMPY_DTYPES)}, got {array.dtype}")
    description, view = HOST.describe(array), ffi.new("nops_tensor*")
    if description is None:
        raise ValueError(f"array must be aligned and of rank 4 at most, got shape {array.shape}")
    put_tensor(view, 0, description)
    return view[0]
