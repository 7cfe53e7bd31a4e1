"""The pickled state of objects that are made of arrays.

Arrays are stored as little-endian bytes, so that a pickle depends on neither NumPy's version nor
the machine. Prepared and packed buffers are never stored.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nativeops._core.memory import Array


def state_of(arrays: Mapping[str, Array | None], version: int = 1) -> dict[str, Any]:
    """The state for `__getstate__`. Give the oldest version that holds it."""
    stored = {}
    for name, array in arrays.items():
        if array is not None:
            little = array.astype(array.dtype.newbyteorder("<"), copy=False)
            stored[name] = (little.dtype.str, little.shape, little.tobytes())
    return {"version": version, "arrays": stored}


def arrays_of(what: str, state: Mapping[str, Any], newest: int = 1) -> dict[str, Array]:
    """The read-only arrays in a state."""
    if state.get("version") not in range(1, newest + 1):
        raise ValueError(
            f"this {what} was pickled in format {state.get('version')}, but this release of "
            f"nativeops reads up to format {newest}: upgrade it"
        )
    return {
        name: np.frombuffer(data, dtype).reshape(shape)
        for name, (dtype, shape, data) in state["arrays"].items()
    }
