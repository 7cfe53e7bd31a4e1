"""What an adapter has to say about a framework that traces, and the calls that follow from it."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nativeops._core import convert
from nativeops._core.calls import arguments_for
from nativeops._core.context import follow_settings
from nativeops._core.descriptions import ENTRIES, Argument, Entry
from nativeops._core.library import find_library, library_path
from nativeops._core.place import Place

Values: TypeAlias = dict[str, Any]

BOUNDS = tuple(name for name in ENTRIES["full_sum"].inputs if name.startswith("fsa.bounds."))
_WIDENED = ("float16", "bfloat16")


def shim_path(framework: str) -> Path:
    """The shared library through which a framework calls libnativeops."""
    return find_library(f"libnativeops_{framework}.so", library_path().parent)


def open_shim(framework: str) -> ctypes.CDLL:
    """A shim that follows `set_num_threads` and the checked mode."""
    shim = ctypes.CDLL(str(shim_path(framework)))
    follow_settings(shim.nops_shim_configure)
    return shim


class Node(NamedTuple):
    """A call in a graph, without its tensors."""

    entry: Entry
    options: Mapping[str, Any]
    outputs: tuple[str, ...]
    batch_major: bool = False  # the tensors described as (T, B, ...) are (B, T, ...)
    max_scratch_bytes: int = -1  # none

    def gradient(self, needed: Iterable[str]) -> "Node":
        """The call that gives the gradients of the `needed` inputs."""
        entry = ENTRIES[self.entry.gradient] if self.entry.gradient else self.entry
        outputs = [name for name, each in entry.outputs.items() if each.gradient_of in set(needed)]
        return self._replace(entry=entry, outputs=(*outputs, *entry.required))


class Framework(Place, ABC):
    """TensorFlow or JAX. Their tensors may be symbolic, with extents that are not known."""

    where: Any  # the framework's functions of these names
    equal: Any
    cast: Any
    clip: Any
    sum: Any
    stop_gradient: Any

    @abstractmethod
    def tensor(self, value: Any) -> Any:
        """A NumPy array, or what `is_tensor` accepts, as a tensor."""

    @abstractmethod
    def is_tensor(self, value: Any) -> bool:
        """Whether it is one of the framework's or a variable, or a list that holds some."""

    @abstractmethod
    def layout(self, tensor: Any) -> tuple[np.dtype[Any], int | None]:
        """The dtype, and the rank if it is known."""

    @abstractmethod
    def extent(self, tensor: Any, axis: int) -> Any:
        """An int, or a tensor of one if it is not known."""

    @abstractmethod
    def automata(self, fsa: Any) -> Values:
        """The fields `fsa.buffer` and BOUNDS for what users pass as `fsa`; perhaps `weights`."""

    @abstractmethod
    def edge_list(self, edges: Any, weights: Any, start_end_states: Any, am_scores: Any) -> Values:
        """`automata` for arrays that may be symbolic."""

    @abstractmethod
    def apply(self, node: Node, tensors: Values) -> Values:
        """Runs a call, or adds it to the graph. Gradients flow through the gradient entry point."""

    def full_sum(self, values: Values, outputs: Iterable[str]) -> Values:
        """`call` on the automata in `values`."""
        return self.call("full_sum", values, outputs, self.automata(values["fsa"]))

    def numbers(self, name: str, value: Any, holds: str, dtypes: Iterable[str] = ()) -> Any:
        """A tensor of float32 or int32, unless it has one of `dtypes`. `holds` is an Argument's."""
        if not self.is_tensor(value):
            narrow = convert.integers if holds == "integers" else convert.floats
            return self.tensor(narrow(name, value, None))
        tensor = self.tensor(value)
        dtype, _ = self.layout(tensor)
        if dtype.name in dtypes or dtype.name == ("int32" if holds == "integers" else "float32"):
            return tensor
        if holds == "mask":  # zeros stay zeros, ones stay ones, and the rest stays neither
            if dtype.kind == "b":
                return self.cast(tensor, "uint8")
            others = self.where(self.equal(tensor, 0), 0, 2)
            return self.cast(self.where(self.equal(tensor, 1), 1, others), "int32")
        if holds == "floats":
            if dtype.name in _WIDENED:
                return self.cast(tensor, "float32")
            raise TypeError(
                f"{name} has dtype {dtype}, but nativeops computes in float32 and takes float32, "
                "float16 or bfloat16: cast it to float32"
            )
        if dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integers, got dtype {dtype}")
        if dtype.itemsize >= 4:  # what int32 cannot hold stays out of range
            tensor = self.clip(tensor, max(np.iinfo(dtype).min, -(2**31)), 2**31 - 1)
        return self.cast(tensor, "int32")

    def convert(self, argument: Argument, value: Any) -> Any:
        if not self.is_tensor(value):
            return self.tensor(super().convert(argument, value))
        tensor = self.numbers(argument.name, value, argument.holds, argument.dtypes)
        if argument.rank and self.layout(tensor)[1] not in (None, argument.rank):
            raise ValueError(
                f"{argument.name} has shape {tuple(tensor.shape)}, expected ({argument.shape})"
            )
        return tensor

    def call(
        self,
        name: str,
        values: Mapping[str, Any],
        outputs: Iterable[str],
        made: Mapping[str, Any] | None = None,
        batch_major: bool = False,
    ) -> Values:
        """The outputs of an entry point for users' `values`, and fields that are `made` for C."""
        outputs = tuple(outputs)
        entry = ENTRIES[name].giving(outputs)
        tensors, options = arguments_for(entry, self, values)
        for key, value in (made or {}).items():
            (tensors if entry.inputs[key].dtypes else options).setdefault(key, value)
        if not ENTRIES[name].gradient:
            tensors = {key: self.stop_gradient(tensor) for key, tensor in tensors.items()}
        budget = values.get("max_scratch_bytes")
        if budget is not None:
            budget = min(convert.byte_count("max_scratch_bytes", budget), 2**63 - 1)
            if budget < 0:
                raise ValueError(f"max_scratch_bytes is {budget}, but must be None or a size")
        node = Node(entry, options, outputs, batch_major, -1 if budget is None else budget)
        return self.apply(node, tensors)
