"""Fills the C API's argument structs. Offsets and field names come from the header."""

import functools
import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nativeops._core.library import ffi

if TYPE_CHECKING:
    from nativeops._core.place import Place

# One nops_tensor per rank. A single pack_into is several times quicker than cffi's field access.
_TENSORS = [
    struct.Struct(f"=Qiii4x{rank}q{32 - 8 * rank}x{rank}q{32 - 8 * rank}x") for rank in range(5)
]
if _TENSORS[0].size != ffi.sizeof("nops_tensor"):
    raise ImportError("nativeops needs a 64-bit Python")
PACK_TENSOR = [layout.pack_into for layout in _TENSORS]


def _tensor_offsets(ctype: Any, base: int = 0, prefix: str = "") -> dict[str, int]:
    """The offset of every nops_tensor in a struct; nested ones are named like "fsa.buffer"."""
    offsets = {}
    for name, field in ctype.fields:
        if field.type.cname == "nops_tensor":
            offsets[prefix + name] = base + field.offset
        elif field.type.kind == "struct":
            offsets |= _tensor_offsets(field.type, base + field.offset, f"{prefix}{name}.")
    return offsets


class StructType:
    """One struct of the header."""

    def __init__(self, name: str) -> None:
        ctype = ffi.typeof(name)
        self.pointer = ffi.typeof(name + "*")
        self.offset_of = functools.partial(ffi.offsetof, ctype)
        self.offsets = _tensor_offsets(ctype)
        self.struct_size = ffi.sizeof(ctype) if ctype.fields[0][0] == "struct_size" else 0

    def fill(
        self, place: "Place", tensors: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        """A new struct and its bytes. The caller keeps the tensors alive; None is absent."""
        args = ffi.new(self.pointer)
        if self.struct_size:
            args.struct_size = self.struct_size
        for name, value in options.items():
            if not value:  # as the struct has it already
                continue
            try:
                setattr(args, name, value)
            except OverflowError:
                raise ValueError(f"{name} is out of range: {value}") from None
            except TypeError:
                raise TypeError(f"{name} has the wrong type: {value!r}") from None
        raw = ffi.buffer(args)
        self.put(raw, place, tensors)
        return args, raw

    def put(self, raw: Any, place: "Place", tensors: Mapping[str, Any]) -> None:
        """Writes tensors into a struct's bytes."""
        describe, offsets = place.describe, self.offsets
        for name, array in tensors.items():
            if array is None:
                continue
            try:
                address, dtype, memory, shape, strides = describe(array)
            except KeyError:
                raise TypeError(f"{name} has the unsupported dtype {array.dtype}") from None
            rank = len(shape)
            if rank > 4:
                raise ValueError(f"{name} has shape {tuple(shape)}: too many dimensions")
            PACK_TENSOR[rank](raw, offsets[name], address, dtype, memory, rank, *shape, *strides)
