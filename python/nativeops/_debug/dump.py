"""RETURNN's dump files: one array each.

Little-endian, where a string is a uint64 length and its bytes: the string "NativeOp_dump", the
dtype's name as a string, the item size, the rank, each dimension, and the data as a string.
"""

import math
import os
import stat
import struct
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.memory import Array
from nativeops._front.alignments import BaumWelchResult
from nativeops._numpy.adapter import NUMPY

_MAGIC = b"NativeOp_dump"
_MAX_RANK = 32
_MAX_NAME = 32
_NAMES = ["bool", "bfloat16", "float16", "float32", "float64"]
_NAMES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name).newbyteorder("<") for name in _NAMES}
_DTYPES |= {"float": _DTYPES["float32"], "double": _DTYPES["float64"], "int": _DTYPES["int32"]}


def _u64(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


@contextmanager
def open_regular(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, int]]:
    """A file and its size. A pipe or a device, whose size says nothing, is refused unopened."""
    info = Path(path).stat()
    if not stat.S_ISREG(info.st_mode):
        raise ValueError(f"{path}: not a regular file")
    with Path(path).open("rb") as file:
        yield file, info.st_size


def write_whole(path: Path, pieces: Iterable[Any]) -> None:
    """Writes a file so that a failure or a kill leaves what was there, and never a part."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(pieces)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _parse(file: BinaryIO, size: int) -> Array:
    def take(count: int, what: str) -> bytes:
        data = file.read(count)
        if len(data) < count:
            raise ValueError(f"truncated: it ends inside {what}, after {size} bytes")
        return data

    def number(what: str) -> int:
        return int.from_bytes(take(8, what), "little")

    magic = _u64(len(_MAGIC)) + _MAGIC
    opening = file.read(len(magic))
    if not magic.startswith(opening):
        hint = ": it is gzip-compressed, so unpack it" if opening[:2] == b"\x1f\x8b" else ""
        raise ValueError(f"not a dump file, which starts with {_MAGIC.decode()!r}{hint}")
    take(len(magic) - len(opening), "the header")

    length = number("the dtype")
    if length > _MAX_NAME:
        raise ValueError(f"its dtype's name is said to be {length} bytes long")
    name = take(length, "the dtype").decode("ascii", "replace")
    if name not in _DTYPES:
        raise ValueError(f"unknown dtype {name!r}; known are {', '.join(_DTYPES)}")
    dtype = _DTYPES[name]
    item_size = number("the item size")
    if item_size != dtype.itemsize:
        raise ValueError(f"its item size is {item_size}, but {name} has {dtype.itemsize} bytes")

    rank = number("the rank")
    if rank > _MAX_RANK:
        raise ValueError(f"its rank is {rank}, above the limit of {_MAX_RANK}")
    shape = tuple(number("the shape") for _ in range(rank))
    stated, needed = number("the data's length"), math.prod(shape) * item_size
    if stated != needed:
        raise ValueError(f"it states {stated} bytes of data, but {name} {shape} takes {needed}")
    left = size - file.tell()
    if left < needed:
        raise ValueError(f"truncated: {left} of its {needed} bytes of data are there")
    if left > needed:
        raise ValueError(f"{left - needed} unexpected bytes follow its data")
    if math.prod(filter(None, shape)) * item_size >= 2**63:
        raise ValueError(f"its shape {shape} is too large")

    raw = np.fromfile(file, np.uint8, needed)
    if len(raw) < needed:
        raise ValueError("truncated while it was read")
    values = raw != 0 if name == "bool" else raw.view(dtype)
    return values.astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def load_dump(path: str | os.PathLike[str]) -> Array:
    """Reads a dump file. A damaged one raises ValueError before anything large is allocated."""
    with open_regular(path) as (file, size):
        try:
            return _parse(file, size)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def dump_pieces(array: Array) -> tuple[bytes, Array]:
    """The header and the data of an array's dump file."""
    name = array.dtype.name
    if name not in _DTYPES:
        raise TypeError(f"array has dtype {name}, which a dump file cannot hold")
    data = np.ascontiguousarray(array, _DTYPES[name]).reshape(-1).view(np.uint8)
    spelled = b"float" if name == "float32" else name.encode()  # as RETURNN spells it
    header = _u64(len(_MAGIC)) + _MAGIC + _u64(len(spelled)) + spelled
    return header + _u64(array.itemsize, array.ndim, *array.shape, data.size), data


def save_dump(path: str | os.PathLike[str], array: ArrayLike) -> None:
    """Writes an array as a dump file, in its own dtype. The file appears whole or not at all."""
    write_whole(Path(path), dump_pieces(convert.numbers("array", array, None)))


def replay_baum_welch(prefix: str | os.PathLike[str]) -> BaumWelchResult:
    """Reruns a Baum-Welch call that RETURNN dumped.

    It reads `<prefix>{am_scores,edges,weights,start_end_states,index}.dump`. A folder stands for
    the files in it that have no prefix.
    """
    start = os.fspath(prefix)
    if Path(start).is_dir() and not Path(f"{start}am_scores.dump").exists():
        start += os.sep
    names = ("am_scores", "edges", "weights", "start_end_states", "index")
    arrays = [load_dump(f"{start}{name}.dump") for name in names]
    scores, index = arrays[0], arrays[4]
    if scores.ndim == 3 and index.shape != scores.shape[:2]:
        raise ValueError(
            f"{start}index.dump has shape {index.shape}, expected (T, B) = {scores.shape[:2]}"
        )
    try:
        return NUMPY.fast_baum_welch(*arrays)
    except ValueError as error:
        raise type(error)(f"{start}*.dump: {error}") from None
