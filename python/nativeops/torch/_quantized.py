"""The modules of `quantize`, which hold their weight matrices only in packed form.

A row is one direction of one layer. Its matrices make up one buffer, such as `packed_l0_reverse`,
which serves any CPU. Its biases stay parameters under their own names.
"""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nativeops._ops.packed import unpack
from nativeops.torch._cell import LSTMCell
from nativeops.torch._lstm import LstmOutputs, Weights, packed_buffer
from nativeops.torch._lstm_operator import PACKED_LSTM, no_gradient
from nativeops.torch._module import LSTM
from nativeops.torch._operator import in_transform
from nativeops.torch._place import is_plain
from nativeops.torch._tensors import floats

# PyTorch's names for the matrices, and C's for their transposes.
_MATRICES = {"weight_ih": "w_in", "weight_hh": "w", "weight_hr": "w_proj"}


class Quantized(nn.Module):
    """What an LSTM and a cell have in common."""

    hidden_size: int
    precision: str
    """How the weights are held: "float32", "float16" or "int8"."""

    def _shapes(self) -> dict[str, dict[str, tuple[int, int]]]:
        """For each row's suffix, such as "_l0", the shapes of its matrices in PyTorch's module."""
        raise NotImplementedError

    def _pack(self, row: str, weights: Mapping[str, Tensor]) -> Tensor:
        transposed: dict[str, Any] = {}
        for name, shape in self._shapes()[row].items():
            weight = floats(name + row, weights[name + row], 2).detach()
            if weight.shape != shape:
                raise ValueError(f"{name + row} has shape {tuple(weight.shape)}, expected {shape}")
            transposed[_MATRICES[name]] = weight.t()
        return packed_buffer(Weights(**transposed, b=None), "ifgo", self.precision)

    def _unpack(self, row: str) -> dict[str, Tensor]:
        packed, shapes = getattr(self, "packed" + row), self._shapes()[row]
        if not is_plain(packed):
            raise RuntimeError(
                "a quantised module has no float weights to trace: give this exporter "
                "nativeops.torch.restore(model), or the original"
            )
        in_c = {_MATRICES[name]: shape[::-1] for name, shape in shapes.items()}
        memory = (ctypes.c_uint8 * len(packed)).from_address(packed.contiguous().data_ptr())
        arrays = unpack(np.asarray(memory), in_c, "ifgo")
        return {name + row: torch.from_numpy(arrays[_MATRICES[name]].T) for name in shapes}

    def pack_parameters(self) -> dict[str, Tensor]:
        """Replaces the float matrices with buffers, and gives the former."""
        weights: Any = self._parameters.copy()
        for row, shapes in self._shapes().items():
            self.register_buffer("packed" + row, self._pack(row, weights))
            for name in shapes:
                del self._parameters[name + row]
        self.requires_grad_(False)
        return {name: each for name, each in weights.items() if name not in self._parameters}

    def unpack_parameters(self) -> None:
        """The reverse, with the rounded weights."""
        self._settle()
        former, rest = vars(self).pop("_former", {}), self._parameters.copy()
        self._parameters.clear()
        for row, shapes in self._shapes().items():
            weights = self._unpack(row)
            if former and torch.equal(self._pack(row, former), getattr(self, "packed" + row)):
                weights = former
            del self._buffers["packed" + row]
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"):
                if name in shapes:
                    self._parameters[name + row] = nn.Parameter(weights[name + row].detach())
                elif name + row in rest:
                    self._parameters[name + row] = rest.pop(name + row)
        self._parameters.update(rest)
        self.requires_grad_()
        del self.precision

    def _operands(self, row: str) -> tuple[Tensor, Tensor | None]:
        """A row's packed matrices, and the sum of its biases."""
        if "_unsettled" in vars(self) and not torch.compiler.is_compiling():
            self._settle()
        packed = getattr(self, "packed" + row)
        # functional_call, given a float module's parameters, sets them for the one call.
        names = [name + row for name in _MATRICES]
        if given := {
            n: getattr(self, n) for n in names if n in vars(self) or n in self._parameters
        }:
            if in_transform():
                raise no_gradient(self.precision)
            packed = self._pack(row, self._unpack(row) | given)
        names = ["bias_ih" + row, "bias_hh" + row]
        biases = [floats(n, b, 1) for n in names if (b := getattr(self, n, None)) is not None]
        return packed, sum(biases[1:], biases[0]) if biases else None

    def _run_rows(self, rows: list[str], outputs: int, **given: Any) -> LstmOutputs:
        if not given["input"].is_cpu:
            raise ValueError(
                f"a quantised module runs on the CPU only, not {given['input'].device}"
            )
        for direction, row in zip(("", "_reverse"), rows):  # noqa: B905
            given["packed" + direction], given["b" + direction] = self._operands(row)
        out = PACKED_LSTM(**given, cells=self.hidden_size, outputs=outputs)
        return out["y"], out["y_final"], out["c_final"]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # A dtype or device that cannot be served is refused before anything has changed.
        trial = floats("a weight", fn(torch.zeros(1, 4, dtype=torch.float32, device="cpu")), 2)
        packed_buffer(Weights(trial, None, None), "ifgo", self.precision)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Packs a float module's matrices. `state` is the loader's own copy."""
        self._settle()
        for row, shapes in self._shapes().items():
            names = [name + row for name in shapes if prefix + name + row in state]
            if names:
                given = {name: state.pop(prefix + name).cpu() for name in names}
                state[f"{prefix}packed{row}"] = self._pack(row, self._unpack(row) | given)
        super()._load_from_state_dict(state, prefix, *others)

    # ---- Modules that were saved with float parameters -------------------------------------------
    # They keep those as `_former`, for `restore`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "precision" not in state:
            self.precision = vars(self).pop("variant")
            vars(self).update(_former=self.pack_parameters(), _unsettled=True)

    def _settle(self) -> None:
        """Packs those again, since torch.load of its oldest file format fills tensors in last."""
        if vars(self).pop("_unsettled", False):
            for row in self._shapes():
                self._buffers["packed" + row].data.copy_(self._pack(row, vars(self)["_former"]))  # type: ignore[union-attr]

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._settle()
        super()._save_to_state_dict(*arguments)


class QuantizedLSTM(Quantized, LSTM):
    """What `quantize` makes of an LSTM."""

    def extra_repr(self) -> str:
        return f"{nn.LSTM.extra_repr(self)}, precision={self.precision!r}"

    def _rows(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _shapes(self) -> dict[str, dict[str, tuple[int, int]]]:
        cells, outputs = self.hidden_size, self.proj_size or self.hidden_size
        shapes: dict[str, dict[str, tuple[int, int]]] = {}
        for layer in range(self.num_layers):
            width = outputs * (1 + self.bidirectional) if layer else self.input_size
            own = {"weight_ih": (4 * cells, width), "weight_hh": (4 * cells, outputs)}
            own |= {"weight_hr": (outputs, cells)} if self.proj_size else {}
            shapes |= dict.fromkeys(self._rows(layer), own)
        return shapes

    def _weights_for_pytorch(self) -> list[Any]:
        rounded = {name: w for row in self._shapes() for name, w in self._unpack(row).items()}
        return [getattr(self, name, rounded.get(name)) for name in self._flat_weights_names]

    def _can_pack(self) -> bool:
        return False  # packed_weights() has nothing to add

    def _layer(self, layer: int, **given: Any) -> LstmOutputs:
        return self._run_rows(self._rows(layer), self.proj_size or self.hidden_size, **given)


class QuantizedLSTMCell(Quantized, LSTMCell):
    """What `quantize` makes of an LSTMCell."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision!r}"

    def _shapes(self) -> dict[str, dict[str, tuple[int, int]]]:
        rows = 4 * self.hidden_size
        return {"": {"weight_ih": (rows, self.input_size), "weight_hh": (rows, self.hidden_size)}}

    def _frame(self, **given: Any) -> LstmOutputs:
        return self._run_rows([""], self.hidden_size, **given)

    def _run_in_pytorch(self, input: Tensor, hx: Any) -> Any:
        with torch.device("meta"):
            twin = nn.LSTMCell(self.input_size, self.hidden_size, self.bias)
        weights = self._unpack("") | dict(self.named_parameters())
        return torch.func.functional_call(twin, weights, (input, hx))
