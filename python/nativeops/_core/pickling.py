"""The pickled state of objects that are made of arrays.

Arrays are stored as little-endian bytes, so that a pickle depends on neither NumPy's version nor
the machine. Prepared and packed buffers are never stored.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from nativeops._core.memory import Array

_VERSION = 2

Result = TypeVar("Result")


def state_of(arrays: Mapping[str, Array | None]) -> dict[str, Any]:
    """The state for `__getstate__`."""
    stored = {}
    for name, array in arrays.items():
        if array is not None:
            little = array.astype(array.dtype.newbyteorder("<"), copy=False)
            stored[name] = (little.dtype.str, little.shape, little.tobytes())
    return {"version": _VERSION, "arrays": stored}


def arrays_of(what: str, state: Mapping[str, Any]) -> dict[str, Array]:
    """The read-only arrays in a state."""
    if state.get("version") not in range(1, _VERSION + 1):
        raise ValueError(
            f"this {what} was pickled in format {state.get('version')}, but this release of "
            f"nativeops reads up to format {_VERSION}: upgrade it"
        )
    return {
        name: np.frombuffer(data, dtype).reshape(shape)
        for name, (dtype, shape, data) in state["arrays"].items()
    }


def answers_to(module: str, former_modules: str) -> None:
    """Lets old pickles find a module's classes and functions in former modules of the package."""
    for name in former_modules.split():
        sys.modules[f"nativeops.{name}"] = sys.modules[module]


def stored_as_dataclass(cls: type[Result]) -> type[Result]:
    """Lets a named tuple of arrays open the pickles that hold it as a dataclass with slots.

    Pickle makes those without arguments and then sets their state. A tuple cannot change by then,
    but an array in it can.
    """
    result: Any = cls
    make = result.__new__

    def new(_: type, /, *fields: Any, **named: Any) -> Any:
        blanks = () if fields or named else (np.empty(0) for _ in result._fields)
        return make(result, *fields, *blanks, **named)

    def set_state(self: Any, state: tuple[None, Mapping[str, Any]]) -> None:
        for name, array in state[1].items():
            getattr(self, name).__setstate__(array.__reduce__()[2])

    result.__new__, result.__setstate__ = functools.wraps(make)(new), set_state
    return cls
