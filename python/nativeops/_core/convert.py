"""Turns what users pass into arrays that C takes. An array that already fits is not copied."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core.descriptions import DTYPES, Argument
from nativeops._core.dlpack import BFLOAT16, from_dlpack
from nativeops._core.memory import Array

NUMPY_DTYPES = {name: np.dtype(name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach") and hasattr(value, "cpu"):  # a PyTorch tensor, on any device
        value = value.detach().cpu()
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):  # which may fetch from a device too, but may lack bfloat16
        with contextlib.suppress(TypeError):
            return np.asarray(value)
    return from_dlpack(value)


def numbers(name: str, value: ArrayLike, rank: int | None) -> Array:
    """An array of any real dtype, and of any rank if `rank` is None."""
    if type(value) is not np.ndarray:
        if value is None:
            raise TypeError(f"{name} must be {'a number' if rank == 0 else 'an array'}, got None")
        try:
            value = _as_array(value)
        except (ValueError, TypeError, RuntimeError, BufferError) as error:
            raise TypeError(f"{name} cannot be read as an array: {error}") from None
    if value.dtype.kind not in "fiub" and value.dtype != BFLOAT16:
        if value.dtype.kind == "O" and all(isinstance(item, int) for item in value.flat):
            raise ValueError(f"{name} holds an integer that does not fit int32")
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    if rank is not None and value.ndim != rank:
        plural = "" if rank == 1 else "s"
        raise ValueError(f"{name} must have {rank} dimension{plural}, got shape {value.shape}")
    return value


def array_for(argument: Argument, value: ArrayLike) -> Array:
    """A NumPy array of a rank, dtype and layout that an entry point takes for its argument."""
    is_ready = type(value) is np.ndarray and value.ndim == argument.rank
    array: Array = value  # type: ignore[assignment]
    if not (is_ready and array.dtype in DTYPE_NAMES):
        array = numbers(argument.name, value, argument.rank)
    if DTYPE_NAMES.get(array.dtype) in argument.dtypes:
        fits = array.flags.aligned and argument.fits(array.shape, array.strides, array.itemsize)
        return array if fits else array.copy()
    if argument.holds == "integers":
        return integers(argument.name, array, None)
    if argument.holds == "floats":
        return floats(argument.name, array, None)
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    # In a mask zeros stay zeros, ones stay ones, and the rest stays neither.
    return np.where(array == 1, 1, 2 * (array != 0)).astype(np.int32)


def floats(name: str, value: ArrayLike, rank: int | None) -> Array:
    """Row-major float32."""
    with np.errstate(over="ignore"):  # a float64 beyond float32 is as good as infinite
        return np.require(numbers(name, value, rank), np.float32, ("C", "A"))


def integers(name: str, value: ArrayLike, rank: int | None) -> Array:
    """int32. A value that would change is an error."""
    array = numbers(name, value, rank)
    if array.dtype == np.int32 and array.flags.aligned:
        return array
    if array.dtype.kind == "b":
        raise TypeError(f"{name} must hold integers, got dtype bool")
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int32)
    changed = converted != array
    if changed.any():
        index = tuple(int(i) for i in np.argwhere(changed)[0])
        item = array[index]
        where = f"{name}[{', '.join(map(str, index))}]" if index else name
        cause = "does not fit int32" if item == np.floor(item) else "is not an integer"
        raise ValueError(f"{where} = {item} {cause}")
    return converted


def label_rows(
    name: str, value: Any, lens_name: str, lens: ArrayLike | None
) -> tuple[Array, Array | None]:
    """(B, L) labels and their lengths. A list of rows of unequal length is padded."""
    counts = None if lens is None else integers(lens_name, lens, 1)
    if not isinstance(value, list | tuple):
        return integers(name, value, 2), counts
    rows = [integers(f"{name}[{b}]", row, 1) for b, row in enumerate(value)]
    given = np.array([len(row) for row in rows], np.int32)
    padded = np.zeros((len(rows), given.max(initial=0)), np.int32)
    for b, row in enumerate(rows):
        padded[b, : len(row)] = row
    if counts is None:
        return padded, given
    if counts.shape == given.shape and (counts > given).any():
        b = int(np.argmax(counts > given))
        raise ValueError(f"{lens_name}[{b}] = {counts[b]}, but {name}[{b}] has {given[b]} labels")
    return padded, counts


def choice(name: str, value: object, table: Mapping[str, int]) -> int:
    """The C constant for an option that is given by name."""
    if isinstance(value, str) and value in table:
        return table[value]
    raise ValueError(f"{name} must be one of {', '.join(map(repr, table))}, got {value!r}")


def integer(name: str, value: Any) -> int:
    """A Python int, from any integer type."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def byte_count(name: str, value: Any) -> int:
    """`integer`, or a float that is whole, such as 256e6."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return int(value)
    return integer(name, value)


def flag(name: str, value: Any) -> bool:
    """The truth of anything but text, where "False" would be true."""
    if isinstance(value, bool):
        return value
    is_text_array = isinstance(value, np.ndarray) and value.dtype.kind in "SU"
    if isinstance(value, str | bytes) or is_text_array:
        raise TypeError(f"{name} must be True or False, got the string {value!r}")
    return bool(value)


def constant(name: str, value: Any, advice: str = "") -> Any:
    """A value that is copied out of its framework, and so must not be one that is being learned."""
    for each in value if isinstance(value, list | tuple) else (value,):
        # A PyTorch tensor's clone tells whether gradients are on.
        is_tracked = getattr(each, "requires_grad", False) and each.clone().requires_grad
        if is_tracked or getattr(each, "trainable", False):
            raise ValueError(
                f"{name} needs a gradient, but would be copied and get none. {advice}If it is not "
                "to be learned, detach it first, with .detach() or .numpy()"
            )
    return value


def real(name: str, value: Any) -> float:
    """A Python float, from any real number."""
    return float(numbers(name, constant(name, value), 0))
