"""The modules of `quantize`, which hold their weight matrices only in packed form.

A row is one direction of one layer. Its matrices make up one buffer, such as `packed_l0_reverse`,
which serves any CPU. Its biases stay parameters under their own names.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nativeops._core.packing import unpack
from nativeops.torch._cell import LSTMCell, summed_biases
from nativeops.torch._inference import State, infer_frame, infer_layers, needs_no_operator
from nativeops.torch._layer import LstmOutputs, Weights, packed_buffer
from nativeops.torch._lstm_operator import PACKED_LSTM, no_gradient
from nativeops.torch._module import LSTM, pair
from nativeops.torch._place import place_of
from nativeops.torch._tensors import floats
from nativeops.torch._watchers import is_plain

# PyTorch's names for the matrices, and C's for their transposes.
_MATRICES = {"weight_ih": "w_in", "weight_hh": "w", "weight_hr": "w_proj"}


class Quantized(nn.Module):
    """What an LSTM and a cell have in common."""

    hidden_size: int
    bias: bool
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
        arrays = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        unpack(place_of(packed), packed, {_MATRICES[n]: a.T for n, a in arrays.items()}, "ifgo")
        return {name + row: torch.from_numpy(array) for name, array in arrays.items()}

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
        own, parameters = self.__dict__, self._parameters
        if "_unsettled" in own and not torch.compiler.is_compiling():
            self._settle()
        packed: Any = self._buffers["packed" + row]
        # functional_call, given a float module's parameters, sets them for the one call.
        for matrix in _MATRICES:
            if matrix + row in own or matrix + row in parameters:
                packed = self._repacked(row)
                break
        if not self.bias:
            return packed, None
        return packed, summed_biases(getattr(self, "bias_ih" + row), getattr(self, "bias_hh" + row))

    def _repacked(self, row: str) -> Tensor:
        """The buffer with the float matrices that the module has at the moment."""
        given = {n + row: getattr(self, n + row) for n in _MATRICES if hasattr(self, n + row)}
        if not all(map(is_plain, given.values())):  # as under torch.func.grad
            raise no_gradient(self.precision)
        return self._pack(row, self._unpack(row) | given)

    def _run_rows(
        self,
        rows: list[str],
        outputs: int,
        x: Tensor,
        y0: Tensor | None,
        c0: Tensor | None,
        lengths: Tensor | None = None,
    ) -> LstmOutputs:
        if not x.is_cpu:
            raise ValueError(f"a quantised module runs on the CPU only, not {x.device}")
        packed, b = self._operands(rows[0])
        given = {"y0": y0, "c0": c0, "packed": packed, "b": b}
        if len(rows) > 1:
            given["packed_reverse"], given["b_reverse"] = self._operands(rows[1])
        out = PACKED_LSTM(
            input=x, **given, lengths=lengths, cells=self.hidden_size, outputs=outputs
        )
        return out["y"], out["y_final"], out["c_final"]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # A dtype or device that cannot be served is refused before anything has changed.
        trial = floats("a weight", fn(torch.zeros(1, 4, dtype=torch.float32, device="cpu")), 2)
        packed_buffer(Weights(trial, None, None), "ifgo", self.precision)

        def sparing_the_bytes(tensor: Tensor) -> Tensor:  # Module.type casts every buffer
            changed = fn(tensor)
            return (
                changed if tensor.is_floating_point() or changed.dtype is tensor.dtype else tensor
            )

        return super()._apply(sparing_the_bytes, recurse)  # type: ignore[no-untyped-call]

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
            self._former = {name: each.detach() for name, each in self.pack_parameters().items()}
            buffers = {row: getattr(self, "packed" + row) for row in self._shapes()}
            self._unsettled = {row: (each, each.clone()) for row, each in buffers.items()}

    def _settle(self) -> None:
        """Packs those again, since torch.load of its oldest file format fills tensors in last.

        It leaves a buffer alone that has been changed since, and writes where no tracer sees it.
        """
        for row, (buffer, as_loaded) in vars(self).pop("_unsettled", {}).items():
            if np.array_equal(buffer.numpy(), as_loaded.numpy()):
                buffer.numpy()[:] = self._pack(row, self._former).numpy()

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._settle()
        super()._save_to_state_dict(*arguments)


class QuantizedLSTM(Quantized, LSTM):
    """What `quantize` makes of an LSTM."""

    def extra_repr(self) -> str:
        return f"{nn.LSTM.extra_repr(self)}, precision={self.precision!r}"

    def _rows(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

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

    def _infer(self, x: Tensor, hx: State | None) -> tuple[Tensor, State] | None:
        h, c = (None, None) if hx is None else pair(hx)
        if self.bidirectional or self.training or not (needs_no_operator(x, h, c) and x.is_cpu):
            return None
        layers = []
        for layer in range(self.num_layers):
            packed, b = self._operands(f"_l{layer}")
            if b is not None and b.requires_grad:
                return None
            layers.append({"packed": packed, "b": b, "gate_order": "ifgo"})
        sizes = self.hidden_size, self.proj_size or self.hidden_size
        if not self.batch_first or x.dim() != 3:
            return infer_layers(x, h, c, layers, *sizes)
        results = infer_layers(x.transpose(0, 1), h, c, layers, *sizes)
        return results and (results[0].transpose(0, 1), results[1])

    def _layer(self, layer: int, *tensors: Any) -> LstmOutputs:
        return self._run_rows(self._rows(layer), self.proj_size or self.hidden_size, *tensors)


class QuantizedLSTMCell(Quantized, LSTMCell):
    """What `quantize` makes of an LSTMCell."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision!r}"

    def _shapes(self) -> dict[str, dict[str, tuple[int, int]]]:
        rows = 4 * self.hidden_size
        return {"": {"weight_ih": (rows, self.input_size), "weight_hh": (rows, self.hidden_size)}}

    def _infer(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> State | None:
        packed, b = self._operands("")
        if not (x.is_cpu and needs_no_operator(x, h, c, b, packed)):
            return None
        values = {"x": x, "y0": h, "c0": c, "packed": packed, "b": b, "gate_order": "ifgo"}
        return infer_frame(values, self.hidden_size)

    def _frame(self, x: Tensor, y0: Tensor | None, c0: Tensor | None) -> LstmOutputs:
        return self._run_rows([""], self.hidden_size, x, y0, c0)

    def _run_in_pytorch(self, input: Tensor, hx: Any) -> Any:
        with torch.device("meta"):
            twin = nn.LSTMCell(self.input_size, self.hidden_size, self.bias)
        weights = self._unpack("") | dict(self.named_parameters())
        return torch.func.functional_call(twin, weights, (input, hx))
