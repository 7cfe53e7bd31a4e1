"""Views a host array of any library as a NumPy array, through DLPack."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from nativeops._core.memory import Array

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

# From dlpack.h: two type codes, and where each kind of capsule keeps its tensor's.
_UINT, _BFLOAT = 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export:
    """Another library's array. NumPy refuses bfloat16, so that is exported as uint16."""

    def __init__(self, array: Any) -> None:
        self.array, self.is_bfloat16 = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_address_in(capsule, name) + _CODE_OFFSETS[name])
        if code.value == _BFLOAT:
            code.value, self.is_bfloat16 = _UINT, True
        return capsule


def from_dlpack(array: Any) -> Array:
    """The same memory as a NumPy array."""
    export = _Export(array)
    view = np.from_dlpack(export)
    return view.view(BFLOAT16) if export.is_bfloat16 else view
