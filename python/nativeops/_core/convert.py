"""Turns what users pass into arrays and options that C takes. What fits already is not copied."""

import contextlib
import operator
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core.descriptions import DTYPES, Argument
from nativeops._core.library import extension
from nativeops._core.memory import Array

NUMPY_DTYPES = {name: np.dtype(name) for name in DTYPES}
_DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
_BFLOAT16 = NUMPY_DTYPES["bfloat16"]

# An adapter may add a function that tells whether a value of its framework needs a gradient.
gradient_tests: list[Callable[[Any], bool]] = [lambda value: getattr(value, "trainable", False)]


class NotInt32Error(ValueError):
    """A length or a label would change in int32."""


def _from_dlpack(value: Any) -> Array:
    """The same memory as a NumPy array. NumPy itself refuses bfloat16."""
    capsule = value.__dlpack__()
    found = extension.describe(None, capsule)
    if found is None or found[1:3] != (DTYPES["bfloat16"], 0):
        return np.from_dlpack(value)
    address, _, _, shape, strides = found
    interface = {"data": (address, True), "typestr": "=u2", "shape": shape, "version": 3}
    interface["strides"] = tuple(2 * stride for stride in strides)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule)).view(_BFLOAT16)


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach") and hasattr(value, "cpu"):  # a PyTorch tensor, on any device
        value = value.detach().cpu()
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):  # which may fetch from a device too, but may lack bfloat16
        with contextlib.suppress(TypeError):
            return np.asarray(value)
    return _from_dlpack(value)


def numbers(name: str, value: ArrayLike, rank: int | None) -> Array:
    """An array of any real dtype, and of any rank if `rank` is None."""
    if type(value) is not np.ndarray:
        if value is None:
            raise TypeError(f"{name} must be {'a number' if rank == 0 else 'an array'}, got None")
        try:
            value = _as_array(value)
        except (ValueError, TypeError, RuntimeError, BufferError) as error:
            raise TypeError(f"{name} cannot be read as an array: {error}") from None
    if value.dtype.kind not in "fiub" and value.dtype != _BFLOAT16:
        if value.dtype.kind == "O" and all(isinstance(item, int) for item in value.flat):
            raise ValueError(f"{name} holds an integer that does not fit int32")
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    if rank is not None and value.ndim != rank:
        plural = "" if rank == 1 else "s"
        raise ValueError(f"{name} must have {rank} dimension{plural}, got shape {value.shape}")
    return value


def has_layout(argument: Argument, shape: Sequence[int], strides: Sequence[int], unit: int) -> bool:
    """Whether C takes these strides, of which `unit` is one element's."""
    if not argument.is_matrix:
        return argument.is_strided or strides[-1] == unit
    (rows, columns), (down, across) = shape, strides
    is_row_major = across == unit and down >= unit * columns
    return is_row_major or (down == unit and across >= unit * rows)


def is_column_major(matrix: Any) -> bool:
    """Whether it is a NumPy array that lies in memory as a transpose does."""
    return isinstance(matrix, np.ndarray) and matrix.strides[-1] != matrix.itemsize


def array_for(argument: Argument, value: ArrayLike) -> Array:
    """A NumPy array of a rank, dtype and layout that an entry point takes for its argument."""
    array = numbers(argument.name, value, argument.rank)
    if _DTYPE_NAMES.get(array.dtype) in argument.dtypes:
        fits = has_layout(argument, array.shape, array.strides, array.itemsize)
        return array if fits and array.flags.aligned else array.copy()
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
        raise NotInt32Error(f"{where} = {item} {cause}")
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


# ---- Options. torch.compile traces these functions -----------------------------------------------


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """One of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def integer(name: str, value: Any) -> int:
    """A Python int that fits int64, from any integer type."""
    number = _whole(name, value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} is out of range: {number}")
    return number


def _whole(name: str, value: Any) -> int:
    if isinstance(value, int):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def byte_count(name: str, value: Any) -> int:
    """A size, which may be a float that is whole, such as 256e6."""
    is_float = not isinstance(value, int) and isinstance(value, (float, np.floating))
    count = int(value) if is_float and float(value).is_integer() else _whole(name, value)
    if count < 0:
        raise ValueError(f"{name} must not be negative, got {count}")
    return min(count, 2**63 - 1)


def budget(max_scratch_bytes: Any) -> int | None:
    """The optional limit on scratch."""
    return None if max_scratch_bytes is None else byte_count("max_scratch_bytes", max_scratch_bytes)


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
        if is_tracked or any(needs_gradient(each) for needs_gradient in gradient_tests):
            raise ValueError(
                f"{name} needs a gradient, but would be copied and get none. {advice}If it is not "
                "to be learned, detach it first, with .detach() or .numpy()"
            )
    return value


def real(name: str, value: Any) -> float:
    """A Python float, from any real number."""
    if isinstance(value, (int, float)):
        return float(value)
    return float(numbers(name, constant(name, value), 0))


def option(argument: Argument, value: Any) -> Any:
    """An option of an entry point, checked. A choice stays a name."""
    if argument.choices:
        return choice(argument.name, value, argument.choices)
    if argument.holds == "real":
        return real(argument.name, value)
    return flag(argument.name, value) if argument.holds == "flag" else integer(argument.name, value)


def number(argument: Argument, value: Any) -> float:
    """An option as C takes it."""
    checked: Any = option(argument, value)
    return argument.choices.get(checked, checked)
