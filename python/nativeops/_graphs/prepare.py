"""Turns edge lists into the form that the operations read."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.calls import Values
from nativeops._core.descriptions import ENTRIES
from nativeops._core.library import check, ffi, lib
from nativeops._core.memory import Array, aligned_bytes
from nativeops._core.place import Place
from nativeops._core.structs import StructType

FIELDS = ("edges", "weights", "start_end_states", "final_states", "final_weights")
# C's names for the bounds in a call, and in nops_fsa_bounds.
BOUNDS = {
    name: name.removeprefix("fsa.bounds.")
    for name in ENTRIES["full_sum"].inputs
    if name.startswith("fsa.bounds.")
}
_PREPARE = StructType("nops_fsa_prepare_args")


def convert_arrays(
    edges: ArrayLike,
    weights: ArrayLike,
    start_end_states: ArrayLike,
    final_states: ArrayLike | None = None,
    final_weights: ArrayLike | None = None,
) -> dict[str, Array | None]:
    """The arrays of a batch in C's dtypes, by the names in FIELDS."""
    states, costs = final_states, final_weights
    return {
        "edges": convert.integers("edges", edges, 2),
        "weights": convert.floats("weights", weights, 1),
        "start_end_states": convert.integers("start_end_states", start_end_states, 2),
        "final_states": None if states is None else convert.integers("final_states", states, 1),
        "final_weights": None if costs is None else convert.floats("final_weights", costs, 1),
    }


def prepare(arrays: Mapping[str, Array | None], **pad_to: int) -> Values:
    """A call's values for `convert_arrays`' result, on the host and with at least these bounds."""
    args = _PREPARE.fill({f"arrays.{name}": arrays[name] for name in FIELDS}, {"pad_to": pad_to})
    sizes, fsa = ffi.new("nops_sizes*"), ffi.new("nops_fsa*")
    check(lib.nops_fsa_prepare_sizes(args, sizes))
    buffer, scratch = aligned_bytes(sizes.result_bytes), aligned_bytes(sizes.scratch_bytes)
    _PREPARE.put(args, {"buffer": buffer, "scratch": scratch})
    check(lib.nops_fsa_prepare(args, fsa))
    bounds = {name: getattr(fsa.bounds, field) for name, field in BOUNDS.items()}
    sources = {f"fsa.{name}": array for name, array in arrays.items()}
    return {"fsa.buffer": buffer, **bounds, "sources": sources}


def moved(prepared: Values, place: Place) -> Values:
    """The result of `prepare`, for calls in another place."""
    return prepared | {"fsa.buffer": place.from_numpy(prepared["fsa.buffer"])}


def prepare_scaled(place: Place, values: Values) -> Values:
    """The automata of `fast_baum_welch`. Only finite weights are scaled, so dead edges stay so."""
    costs, scale = convert.floats("weights", values["weights"], 1), values["tdp_scale"]
    if scale != 1:
        with np.errstate(over="ignore"):
            costs = np.multiply(costs, scale, out=costs.copy(), where=np.isfinite(costs))
    arrays = convert_arrays(values["edges"], costs, values["start_end_states"])
    return moved(prepare(arrays), place) | {"weights": None}
