"""The entry points as the library describes them: arguments, dtypes, shapes and gradients.

Adapters take these facts from here and repeat none of them.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from nativeops._core.library import lib, text_of
from nativeops._core.structs import StructType


def _until_null(item_at: Callable[[int], Any], first: int = 0) -> Iterator[Any]:
    return itertools.takewhile(bool, map(item_at, itertools.count(first)))


DTYPES = {text_of(name): code for code, name in enumerate(_until_null(lib.nops_dtype_name, 1), 1)}
_AXIS = r"(\d*)([A-Z])(\+\d+)?|(\d+)"


class Argument:
    """One field of an argument struct.

    Attributes:
        holds: "floats", "integers", "mask" or "bytes" for a tensor, otherwise "flag", "real" or
            "number".
        axes: a tensor's shape. Each axis is a factor, a letter and an addend; "2" has no letter.
        dtypes: the names of those that it takes, the usual one first.
    """

    def __init__(self, described: Any) -> None:
        self.name, self.shape = text_of(described.name), text_of(described.shape)
        self.gradient_of = text_of(described.gradient_of)
        self.is_output, self.is_optional = bool(described.is_output), bool(described.is_optional)
        self.axes = tuple(
            (int(factor or 1), letter, int(addend or number or 0))
            for factor, letter, addend, number in re.findall(_AXIS, self.shape)
        )
        self.dtypes = tuple(name for name, code in DTYPES.items() if described.dtypes >> code & 1)
        choices = (choice.split("=") for choice in text_of(described.choices).split())
        self.choices = {name: int(value) for name, value in choices}
        self.rank = 1 if described.type == lib.NOPS_ARGUMENT_BUFFER else len(self.axes)
        self._is_matrix = described.layout == lib.NOPS_LAYOUT_MATRIX
        self.is_strided = described.layout == lib.NOPS_LAYOUT_STRIDED
        if described.type != lib.NOPS_ARGUMENT_TENSOR:
            others = {
                lib.NOPS_ARGUMENT_BUFFER: "bytes",
                lib.NOPS_ARGUMENT_FLAG: "flag",
                lib.NOPS_ARGUMENT_FLOAT: "real",
            }
            self.holds = others.get(described.type, "number")
        elif "int32" in self.dtypes:
            self.holds = "mask" if "float32" in self.dtypes else "integers"
        else:
            self.holds = "floats"

    def shape_from(self, extents: Mapping[str, Any]) -> list[Any]:
        """The shape, given the value of each letter."""
        return [n * extents[letter] + more if letter else more for n, letter, more in self.axes]

    def fits(self, shape: Sequence[int], strides: Sequence[int], unit: int = 1) -> bool:
        """Whether C takes these strides, of which `unit` is one element's."""
        if not self._is_matrix:
            return self.is_strided or strides[-1] == unit
        (rows, columns), (down, across) = shape, strides
        return (across == unit and down >= unit * columns) or (
            down == unit and across >= unit * rows
        )


class Entry:
    """One entry point. `inputs` has its options too, and `outputs` lacks the scratch."""

    def __init__(self, described: Any) -> None:
        self.name, self.gradient = text_of(described.name), text_of(described.gradient)
        self.struct = StructType(text_of(described.struct_name))
        self.query, self.function = described.sizes, described.run
        arguments = list(map(Argument, _until_null(partial(lib.nops_argument_at, described))))
        self.inputs = {each.name: each for each in arguments if not each.is_output}
        self.outputs = {each.name: each for each in arguments if each.is_output}
        self.needs_blas = self.name.startswith(("lstm", "joint"))
        self.scratch = self.outputs.pop("scratch", None)
        self.buffers = [each for each in self.outputs.values() if each.holds == "bytes"]
        # Every call gets a status, since a recording of failures goes by it.
        self.required = [n for n, a in self.outputs.items() if not a.is_optional or n == "status"]
        self._saved_bytes = compile(text_of(described.saved_bytes) or "0", self.name, "eval")
        # For each letter of the outputs' shapes, the inputs with it: axis, factor and addend.
        self._sources: dict[str, list[tuple[str, int, int, int]]] = {
            letter: [] for each in self.outputs.values() for _, letter, _ in each.axes if letter
        }
        for each in self.inputs.values():
            for axis, (factor, letter, addend) in enumerate(each.axes):
                self._sources.get(letter, []).append((each.name, axis, factor, addend))
        for sources in self._sources.values():
            sources.sort(key=lambda source: source[2:])  # H is read from "H" before "4H"

    def giving(self, outputs: Iterable[str]) -> "Entry":
        """This entry point if it has all the outputs, otherwise that of its gradients."""
        for name in outputs:
            if name not in self.outputs:
                return ENTRIES[self.gradient]
        return self

    def extents(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each letter in the outputs' shapes, from the first input that has it."""
        found = {}
        for letter, sources in self._sources.items():
            for name, axis, factor, addend in sources:
                value = inputs.get(name)
                if value is not None:
                    extent = value if type(value) is int else value.shape[axis]
                    found[letter] = (extent - addend) // factor
                    break
        return found

    def saved_bytes(self, known: Mapping[str, Any], maximum: Callable[..., Any] = max) -> Any:
        """The size of `saved` in training, from options and extents that may be symbolic."""
        return eval(self._saved_bytes, {**known, "max": maximum})


ENTRIES = {entry.name: entry for entry in map(Entry, _until_null(lib.nops_entry_point_at))}
