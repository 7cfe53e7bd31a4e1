"""The replacement for torch.nn.LSTM."""

import numbers
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from nativeops._core.convert import flag, integer, option
from nativeops._front.lstm import FORWARD
from nativeops.torch._composed import ragged_lstm
from nativeops.torch._fallback import as_fx_leaf, needs_pytorch
from nativeops.torch._inference import State
from nativeops.torch._layer import LstmOutputs, in_dtype_of, run_layer
from nativeops.torch._module_weights import PackableLSTM
from nativeops.torch._private import allow_recurrent_module
from nativeops.torch._tensors import Integers, as_tensor, floats
from nativeops.torch._watchers import is_jit_tracing, is_onnx_export

Sequences = TypeVar("Sequences", Tensor, PackedSequence)

PYTORCHS_WAY = {"gate_order": "ifgo", "start": 0, "step": 1}


def positive(name: str, value: int) -> int:
    """A size."""
    if integer(name, value) < 1:
        raise ValueError(f"{name} must be positive, got {value}")
    return int(value)


def _probability(name: str, value: float) -> float:
    given: object = value
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a probability, from 0 to 1, got {value!r}")
    return float(value)


def _in_order(state: State, order: Tensor | None) -> State:
    if order is None:
        return state
    return state[0].index_select(1, order), state[1].index_select(1, order)


def _free_to_change(y: Tensor) -> Tensor:
    """Backward reads y, so the caller gets a copy that it may change in place."""
    return y.clone() if y.requires_grad or is_jit_tracing() else y  # a trace serves either mode


def pair(hx: State) -> State:
    """h and c."""
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        raise TypeError("hx must be a pair (h_0, c_0)")
    h, c = hx
    if isinstance(h, Tensor) and isinstance(c, Tensor):
        return h, c
    index = int(isinstance(h, Tensor))
    raise TypeError(f"hx[{index}] must be a tensor, got {type(hx[index]).__name__}")


def checked_state(hx: State, shapes: Sequence[tuple[int, ...]], like: Tensor) -> State:
    """h and c in float32, each of its shape."""
    h, c = pair(hx)
    if h.shape != shapes[0] or c.shape != shapes[1]:
        index = int(h.shape == shapes[0])
        raise ValueError(
            f"hx[{index}] has shape {tuple(hx[index].shape)}, expected {shapes[index]}"
        )
    rank = len(shapes[0])
    return floats("hx[0]", h, rank, like), floats("hx[1]", c, rank, like)


class LSTM(PackableLSTM):
    """A torch.nn.LSTM that runs in our kernels.

    What they cannot serve goes PyTorch's own way: float64, devices other than the CPU and CUDA,
    forward-mode differentiation and export to ONNX.

    Args:
        variant: What backward keeps, in floats per cell and frame: five with "lstm2", the
            fastest; four with "generic"; next to none with "lowmem". The results are the same.
        rec_weight_dropout: The probability of dropping a recurrent weight in training. One mask
            serves all frames and sequences of a call.
    """

    variant = "lstm2"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        variant: str = "lstm2",
        rec_weight_dropout: float = 0.0,
    ) -> None:
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"dtype is {dtype}, but must be a floating-point type")
        self.variant = option(FORWARD.inputs["variant"], variant)
        self.rec_weight_dropout = _probability("rec_weight_dropout", rec_weight_dropout)
        super().__init__(
            positive("input_size", input_size),
            positive("hidden_size", hidden_size),
            positive("num_layers", num_layers),
            flag("bias", bias),
            flag("batch_first", batch_first),
            _probability("dropout", dropout),
            flag("bidirectional", bidirectional),
            integer("proj_size", proj_size),
            device,
            dtype,
        )

    def extra_repr(self) -> str:
        changed = (
            f"{name}={getattr(self, name)!r}"
            for name in ("variant", "rec_weight_dropout")
            if getattr(self, name) != getattr(LSTM, name)
        )
        return ", ".join((super().extra_repr(), *changed))

    def _checked_state(self, hx: State, batch: tuple[int, ...], like: Tensor) -> State:
        rows = (len(self._all_weights), *batch)
        shapes = (*rows, self.proj_size or self.hidden_size), (*rows, self.hidden_size)
        return checked_state(hx, shapes, like)

    def _layer(
        self, layer: int, x: Tensor, y0: Tensor | None, c0: Tensor | None, lengths: Tensor | None
    ) -> LstmOutputs:
        weights = self._weights(layer, x)
        return run_layer(weights, x, y0, c0, lengths=lengths, variant=self.variant, **PYTORCHS_WAY)

    def _infer(self, x: Tensor, hx: State | None) -> tuple[Tensor, State] | None:
        """The results, if a subclass has a shorter way to them."""
        return None

    def _run(self, given: Tensor, hx: State | None, lengths: Tensor | None) -> tuple[Tensor, State]:
        """All layers, on time-major input and a checked state."""
        y = floats("input", given, 3)
        if y.shape[2] != self.input_size:
            raise ValueError(f"input has width {y.shape[2]}, but input_size is {self.input_size}")
        count = self.num_layers
        y0s: Sequence[Tensor | None] = [None] * count
        c0s = y0s
        if hx is not None:
            y0s, c0s = (hx[:1], hx[1:]) if count == 1 else (hx[0].chunk(count), hx[1].chunk(count))
        y_finals, c_finals = [], []
        for layer in range(count):
            if layer and self.training and self.dropout > 0:
                y = nn.functional.dropout(y, self.dropout)
            y, y_final, c_final = self._layer(layer, y, y0s[layer], c0s[layer], lengths)
            y_finals.append(y_final)
            c_finals.append(c_final)
        if count > 1:
            y_final, c_final = torch.cat(y_finals), torch.cat(c_finals)
        y, y_final, c_final = in_dtype_of(given, (y, y_final, c_final))
        return y, (y_final, c_final)

    def _run_packed(self, given: PackedSequence, hx: State | None) -> tuple[PackedSequence, State]:
        padded, lengths = pad_packed_sequence(PackedSequence(given.data, given.batch_sizes))
        if hx is not None:
            hx = _in_order(self._checked_state(hx, (len(lengths),), padded), given.sorted_indices)
        y, state = self._run(padded, hx, lengths)
        output = PackedSequence(pack_padded_sequence(y, lengths).data, *given[1:])
        return output, _in_order(state, given.unsorted_indices)

    def _run_in_pytorch(
        self, input: Tensor, hx: State | None, lengths: Tensor | None
    ) -> tuple[Tensor, State]:
        if lengths is None and not (self.proj_size and is_onnx_export()):
            return super().forward(input, hx)
        if input.dim() == 2:
            lengths = None if lengths is None else lengths.reshape(-1)
            hx = None if hx is None else (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
            batch = input.unsqueeze(0 if self.batch_first else 1)
            y, (h, c) = self._run_in_pytorch(batch, hx, lengths)
            return y.squeeze(0 if self.batch_first else 1), (h.squeeze(1), c.squeeze(1))
        if hx is None:
            self.check_input(input, None)
        else:
            self.check_forward_args(input, hx, None)
        y, state = ragged_lstm(
            self, input.transpose(0, 1) if self.batch_first else input, hx, lengths
        )
        return (y.transpose(0, 1) if self.batch_first else y), state

    def forward(
        self, input: Sequences, hx: State | None = None, lengths: Integers | None = None
    ) -> tuple[Sequences, State]:
        """Returns `output, (h_n, c_n)`, as torch.nn.LSTM does.

        With `lengths` (B), in any order and zeros allowed, padded input gives the results of a
        PackedSequence: the padding is never read, the output is 0 there, and each sequence's
        reverse direction starts at its own end.
        """
        if lengths is None and type(input) is Tensor and (results := self._infer(input, hx)):
            return results
        if not isinstance(input, (Tensor, PackedSequence)):
            if isinstance(input, fx.Proxy):
                return as_fx_leaf(self, LSTM, input, hx, lengths)
            raise TypeError(f"input must be a tensor or PackedSequence, got {type(input).__name__}")
        if self.training and self.rec_weight_dropout > 0 and not torch.compiler.is_compiling():
            self._check_recomputation()
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths is given, but input is a PackedSequence with its own")
            if needs_pytorch(self, input.data):
                return super().forward(input, hx)
            return self._run_packed(input, hx)
        lengths = as_tensor("lengths", lengths)
        if needs_pytorch(self, input):
            return self._run_in_pytorch(input, hx, lengths)
        if input.dim() == 2:
            if hx is not None:
                h, c = self._checked_state(hx, (), input)
                hx = h.unsqueeze(1), c.unsqueeze(1)
            lengths = None if lengths is None else lengths.reshape(-1)
            y, (h, c) = self._run(input.unsqueeze(1), hx, lengths)
            return _free_to_change(y).squeeze(1), (h.squeeze(1), c.squeeze(1))
        if input.dim() != 3:
            raise ValueError(f"input must have 2 or 3 dimensions, got shape {tuple(input.shape)}")
        frames = input.transpose(0, 1) if self.batch_first else input
        if hx is not None:
            hx = self._checked_state(hx, (frames.shape[1],), input)
        if (torch.is_grad_enabled() or is_jit_tracing()) and not frames.is_contiguous():
            frames = frames.clone()  # PyTorch copies these too, which allows `input += y`
        y, state = self._run(frames, hx, lengths)
        y = _free_to_change(y)
        return (y.transpose(0, 1) if self.batch_first else y), state


allow_recurrent_module(LSTM)
