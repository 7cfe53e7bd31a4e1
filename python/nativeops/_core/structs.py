"""Fills the C API's argument structs through cffi, for the calls that bypass the extension."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from nativeops._core.library import ffi
from nativeops._core.place import HOST, Description

# One nops_tensor per rank. A single pack_into is several times quicker than cffi's field access.
_TENSORS = [
    struct.Struct(f"=Qiii4x{rank}q{32 - 8 * rank}x{rank}q{32 - 8 * rank}x") for rank in range(5)
]


def put_tensor(pointer: Any, offset: int, description: Description) -> None:
    """Writes a nops_tensor into the memory behind a cffi pointer."""
    address, dtype, memory, shape, strides = description
    fields = address, dtype, memory, len(shape), *shape, *strides
    _TENSORS[len(shape)].pack_into(ffi.buffer(pointer), offset, *fields)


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
    """One struct of the header. The caller keeps its tensors alive; None is an absent one."""

    def __init__(
        self, name: str, describe: Callable[[Any], Description | None] = HOST.describe
    ) -> None:
        self._ctype, self._pointer = ffi.typeof(name), ffi.typeof(name + "*")
        self._describe = describe
        self.offsets = _tensor_offsets(self._ctype)

    def fill(self, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        """A pointer to a new argument struct."""
        args = ffi.new(self._pointer)
        args.struct_size = ffi.sizeof(self._ctype)
        for name, value in options.items():
            try:
                setattr(args, name, value)
            except OverflowError:
                raise ValueError(f"{name} is out of range: {value}") from None
        self.put(args, tensors)
        return args

    def put(self, args: Any, tensors: Mapping[str, Any]) -> None:
        """Writes tensors into a struct."""
        for name, array in tensors.items():
            if array is not None:
                description = self._describe(array)
                if description is None:
                    raise ValueError(f"{name} has shape {array.shape}: too many dimensions")
                put_tensor(args, self.offsets[name], description)
