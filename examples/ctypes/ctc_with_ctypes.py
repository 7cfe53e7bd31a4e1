"""An adapter in plain ctypes: no package, not even NumPy. It shows the CTC loss and its gradient.

It declares no argument struct and knows no output's shape: the library's descriptions tell it.
Run `python examples/ctypes/ctc_with_ctypes.py [PATH/TO/libnativeops.so]`. Without the path it uses
the installed library.
"""

import ctypes
import itertools
import math
import re
import sys
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_void_p
from typing import Any

FLOAT32, INT32, UINT8 = 1, 2, 3  # dtypes
TENSOR, BUFFER, INT64, FLOAT = 1, 2, 5, 7  # types of argument
ELEMENTS: dict[int, Any] = {FLOAT32: c_float, INT32: c_int32, UINT8: ctypes.c_uint8}


class Tensor(ctypes.Structure):
    """nops_tensor."""

    _fields_ = (
        ("data", c_void_p),
        *((name, c_int32) for name in ("dtype", "memory", "rank", "reserved")),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 4),
    )
    values: Any


class Sizes(ctypes.Structure):
    """nops_sizes."""

    _fields_ = (
        *((f"{name}_bytes", c_int64) for name in ("scratch", "min_scratch", "saved", "result")),
        ("reserved", c_int64 * 4),
    )


class EntryPoint(ctypes.Structure):
    """nops_entry_point."""

    _fields_ = (
        *((name, c_char_p) for name in ("name", "struct_name")),
        ("struct_size", c_int64),
        *((name, c_char_p) for name in ("gradient", "saved_bytes")),
        ("sizes", CFUNCTYPE(c_int32, c_void_p, c_void_p, POINTER(Sizes))),
        ("run", CFUNCTYPE(c_int32, c_void_p, c_void_p)),
    )


class Argument(ctypes.Structure):
    """nops_argument."""

    _fields_ = (
        *((name, c_char_p) for name in ("name", "shape", "gradient_of", "choices")),
        ("offset", c_int64),
        *((name, c_int32) for name in ("type", "dtypes", "layout", "is_output", "is_optional")),
    )

    def axes(self) -> list[tuple[int, str, int]]:
        """Each axis as factor, letter and addend: "4H, L+1" has (4, "H", 0) and (1, "L", 1)."""
        found = re.findall(r"(?=\w)(\d*)([A-Z]?)(\+\d+)?", self.shape.decode())
        return [(int(factor or 1), letter, int(addend or 0)) for factor, letter, addend in found]


def tensor(dtype: int, shape: Sequence[int], values: Sequence[float] = ()) -> Tensor:
    """A dense row-major tensor, zero where no value is given."""
    # Above 16 bytes ctypes takes memory from an allocator, which aligns it as buffers must be.
    data = (ELEMENTS[dtype] * max(math.prod(shape), 32))(*values)
    view = Tensor(data=ctypes.addressof(data), dtype=dtype, rank=len(shape))
    view.values = data
    for axis, extent in enumerate(shape):
        view.shape[axis], view.strides[axis] = extent, math.prod(shape[axis + 1 :])
    return view


class Library:
    """Calls any described entry point by its name."""

    def __init__(self, path: str) -> None:
        self.lib = lib = ctypes.CDLL(path)
        lib.nops_last_error.restype = c_char_p
        lib.nops_entry_point_at.restype = POINTER(EntryPoint)
        lib.nops_argument_at.restype = POINTER(Argument)
        self.entries = {}
        for entry in itertools.takewhile(bool, map(lib.nops_entry_point_at, itertools.count())):
            found = (lib.nops_argument_at(entry, index) for index in itertools.count())
            arguments = {a[0].name.decode(): a[0] for a in itertools.takewhile(bool, found)}
            self.entries[entry[0].name.decode()] = entry[0], arguments
        self.context = c_void_p()
        self.check(lib.nops_context_create(None, byref(self.context)))

    def check(self, status: int) -> None:
        if status:
            raise RuntimeError(self.lib.nops_last_error().decode())

    def call(self, name: str, inputs: dict[str, Any], wanted: Sequence[str] = ()) -> dict[str, Any]:
        """The outputs that every call has, and the `wanted` ones."""
        entry, arguments = self.entries[name]
        args = (c_int64 * (entry.struct_size // 8))(entry.struct_size)
        extents = {"": 1}  # an axis without a letter is its factor alone
        outputs = {}

        def put(argument: Argument, value: Any) -> None:
            ctypes.memmove(byref(args, argument.offset), byref(value), ctypes.sizeof(value))

        for key in inputs.keys() & arguments.keys():
            argument, value = arguments[key], inputs[key]
            if argument.type == TENSOR:
                for axis, (factor, letter, addend) in enumerate(argument.axes()):
                    extents[letter] = (value.shape[axis] - addend) // factor
            elif argument.type == FLOAT:
                value = c_float(value)
            elif argument.type != BUFFER:
                choices = dict(c.split("=") for c in (argument.choices or b"").decode().split())
                integer = c_int64 if argument.type == INT64 else c_int32
                value = integer(int(choices.get(value, value)))
            put(argument, value)
        written = {key: argument for key, argument in arguments.items() if argument.is_output}
        for key, argument in written.items():
            if argument.type == TENSOR and (key in wanted or not argument.is_optional):
                dtype = next(each for each in ELEMENTS if argument.dtypes >> each & 1)
                outputs[key] = tensor(dtype, [n * extents[x] + k for n, x, k in argument.axes()])
                put(argument, outputs[key])

        sizes = Sizes()
        self.check(entry.sizes(self.context, args, byref(sizes)))
        for key, argument in written.items():  # scratch, and an LSTM's `saved`
            if argument.type == BUFFER and (count := getattr(sizes, argument.shape.decode())):
                outputs[key] = tensor(UINT8, [count])
                put(argument, outputs[key])
        self.check(entry.run(self.context, args))
        outputs.pop("scratch", None)
        return outputs

    def gradients(
        self, name: str, inputs: dict[str, Any], outputs: dict[str, Any], incoming: dict[str, Any]
    ) -> dict[str, Any]:
        """The gradients of a call's inputs from those of its outputs, both by the values' names."""
        backward = self.entries[name][0].gradient.decode()
        arguments = self.entries[backward][1]
        of = {a.gradient_of.decode(): key for key, a in arguments.items() if a.gradient_of}
        kept = {key: v for key, v in outputs.items() if not arguments[key].is_output}
        given = inputs | kept | {of[key]: value for key, value in incoming.items()}
        wanted = {key: of[key] for key in inputs.keys() & of.keys()}
        results = self.call(backward, given, list(wanted.values()))
        return {key: results[gradient] for key, gradient in wanted.items()}


def main() -> int:
    library = Library(sys.argv[1] if len(sys.argv) > 1 else "libnativeops.so.1")

    # One sequence of three frames over {blank, a, b}, all equally likely, with the target "ab".
    frames, labels = 3, 3
    inputs = {
        "scores": tensor(FLOAT32, [frames, 1, labels]),
        "targets": tensor(INT32, [1, 2], [1, 2]),
        "kind": "logits",
    }
    outputs = library.call("ctc_loss", inputs)
    incoming = {"loss": tensor(FLOAT32, [1], [1])}
    gradient = library.gradients("ctc_loss", inputs, outputs, incoming)["scores"].values
    library.lib.nops_context_destroy(library.context)

    loss, expected = outputs["loss"].values[0], -math.log(5 / 27)  # aab, abb, -ab, a-b and ab-
    print(f"loss {loss:.5f}, expected {expected:.5f}")
    for t in range(frames):
        print(f"gradient of frame {t}:", *(f"{g:+.3f}" for g in gradient[t * labels :][:labels]))
    return 0 if math.isclose(loss, expected, abs_tol=1e-5) else 1


if __name__ == "__main__":
    sys.exit(main())
