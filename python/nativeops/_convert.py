"""Turns what users pass into arrays that C takes. An array that already fits is not copied."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nativeops._memory import Array

_FLOAT32 = np.dtype(np.float32)
_INT32 = np.dtype(np.int32)
_UINT8 = np.dtype(np.uint8)


def _on_host(value: Any) -> Any:
    """A PyTorch tensor as one that NumPy can read, wherever it lives. Others pass through."""
    return value.detach().cpu() if hasattr(value, "detach") and hasattr(value, "cpu") else value


def numbers(name: str, value: ArrayLike, rank: int | None) -> Array:
    """An array of any real dtype, and of any rank if `rank` is None."""
    if type(value) is not np.ndarray:
        if value is None:
            raise TypeError(f"{name} must be an array, got None")
        try:
            value = np.asarray(_on_host(value))
        except (ValueError, TypeError, RuntimeError) as error:
            raise TypeError(f"{name} cannot be read as an array: {error}") from None
    if value.dtype.kind not in "fiub":
        if value.dtype.kind == "O" and all(isinstance(item, int) for item in value.flat):
            raise ValueError(f"{name} holds an integer that does not fit int32")
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    if rank is not None and value.ndim != rank:
        plural = "" if rank == 1 else "s"
        raise ValueError(f"{name} must have {rank} dimension{plural}, got shape {value.shape}")
    return value


def floats(name: str, value: ArrayLike, rank: int, *, either_major: bool = False) -> Array:
    """float32 with a dense last axis or, with `either_major`, a row- or column-major matrix."""
    array = numbers(name, value, rank)
    if array.dtype == _FLOAT32 and array.flags.aligned:
        strides = array.strides
        if either_major:
            rows, columns = array.shape
            if (strides[1] == 4 and strides[0] >= 4 * columns) or (
                strides[0] == 4 and strides[1] >= 4 * rows
            ):
                return array
        elif strides[-1] == 4:
            return array
    with np.errstate(over="ignore"):  # a float64 beyond float32 is as good as infinite
        return np.array(array, np.float32, order="C")


def optional_floats(name: str, value: ArrayLike | None, rank: int) -> Array | None:
    """`floats`, or None."""
    return None if value is None else floats(name, value, rank)


def integers(name: str, value: ArrayLike, rank: int | None) -> Array:
    """int32. A value that would change is an error."""
    array = numbers(name, value, rank)
    if array.dtype == _INT32 and array.flags.aligned:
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


def optional_integers(name: str, value: ArrayLike | None, rank: int) -> Array | None:
    """`integers`, or None."""
    return None if value is None else integers(name, value, rank)


def label_rows(
    name: str, value: Any, lens_name: str, lens: ArrayLike | None
) -> tuple[Array, Array | None]:
    """(B, L) labels and their lengths. A list of rows of unequal length is padded."""
    counts = optional_integers(lens_name, lens, 1)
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


def mask_of(name: str, value: ArrayLike | None) -> Array | None:
    """A (T, B) mask in one of C's dtypes. Zeros stay zeros and ones stay ones."""
    if value is None:
        return None
    array = numbers(name, value, 2)
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    if array.dtype in (_FLOAT32, _INT32, _UINT8) and array.flags.aligned:
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(np.float32)
    converted[(converted == 0) & (array != 0)] = np.finfo(np.float32).tiny
    return converted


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
    is_text_array = isinstance(value, np.ndarray) and value.dtype.kind in "SU"
    if isinstance(value, str | bytes) or is_text_array:
        raise TypeError(f"{name} must be True or False, got the string {value!r}")
    return bool(value)


def real(name: str, value: Any) -> float:
    """A Python float, from any real number."""
    return float(numbers(name, value, 0))
