"""The replacement for torch.nn.LSTM."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from nativeops._core.convert import flag
from nativeops.torch._lstm import Weights, in_dtype_of, packed_copy, run_layer
from nativeops.torch._lstm_operator import FORWARD
from nativeops.torch._tensors import Integers, as_tensor, floats, integer, scalar

Sequences = TypeVar("Sequences", Tensor, PackedSequence)
State = tuple[Tensor, Tensor]

_PYTORCHS_WAY = {"gate_order": "ifgo", "start": 0, "step": 1}
_DEFAULTS = {
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0.0,
    "bidirectional": False,
    "variant": "lstm2",
    "rec_weight_dropout": 0.0,
}


def _positive(name: str, value: int) -> int:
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


# Not a subclass of torch.nn.LSTM, which torch.compile refuses to trace.
class LSTM(nn.Module):
    """torch.nn.LSTM's arguments, state_dict, initialisation and results, without `proj_size`.

    Args:
        variant: What backward keeps, in floats per cell and frame: five with "lstm2", the
            fastest; four with "generic"; next to none with "lowmem". The results are the same.
        rec_weight_dropout: The probability of dropping a recurrent weight in training. One mask
            serves all frames and sequences of a call.
    """

    # Inside packed_weights(): each layer's packed copy, and its masks of rec_weight_dropout.
    _packed: list[list[Weights]] | None = None
    _masks: list[list[Tensor]] | None = None
    _packed_from: Sequence[Tensor | None] = ()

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
        super().__init__()
        if proj_size != 0:
            raise ValueError(f"proj_size is {proj_size}, but projections are not supported")
        if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"dtype is {dtype}, but must be float32, float16 or bfloat16")
        self.input_size = _positive("input_size", input_size)
        self.hidden_size = _positive("hidden_size", hidden_size)
        self.num_layers = _positive("num_layers", num_layers)
        self.bias = flag("bias", bias)
        self.batch_first = flag("batch_first", batch_first)
        self.dropout = _probability("dropout", dropout)
        self.bidirectional = flag("bidirectional", bidirectional)
        self.proj_size = 0
        self.variant = scalar(FORWARD.inputs["variant"], variant)
        self.rec_weight_dropout = _probability("rec_weight_dropout", rec_weight_dropout)
        if dropout > 0 and num_layers == 1:
            warnings.warn("dropout acts between layers, but num_layers is 1", stacklevel=2)

        self._suffixes = ("", "_reverse") if bidirectional else ("",)
        self._dropped_packed = False
        gates = 4 * hidden_size
        for layer in range(num_layers):
            width = len(self._suffixes) * hidden_size if layer else input_size
            shapes = ((gates, width), (gates, hidden_size), (gates,), (gates,))
            for suffix in self._suffixes:
                for name, shape in zip(self._names(layer, suffix), shapes, strict=False):
                    parameter = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                    self.register_parameter(name, parameter)
        self.reset_parameters()

    def _names(self, layer: int, suffix: str) -> list[str]:
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if self.bias else 2]
        return [f"{kind}_l{layer}{suffix}" for kind in kinds]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        return [
            [getattr(self, name) for name in self._names(layer, suffix)]
            for layer in range(self.num_layers)
            for suffix in self._suffixes
        ]

    def reset_parameters(self) -> None:
        """Draws every parameter uniformly from within 1/sqrt(H) of zero."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the parameters where they are."""

    def extra_repr(self) -> str:
        changed = (
            f"{name}={getattr(self, name)!r}"
            for name, default in _DEFAULTS.items()
            if getattr(self, name) != default
        )
        return ", ".join((str(self.input_size), str(self.hidden_size), *changed))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_packed": None, "_masks": None, "_packed_from": ()}

    @contextlib.contextmanager
    def packed_weights(self) -> Iterator[None]:
        """Packs the weights once for the calls inside the block, which may go frame by frame.

        These calls see the parameters as they were on entry, with one mask of
        `rec_weight_dropout` for all. Gradients flow to the parameters. Nothing is packed for a
        module that has a forward hook or pre-hook, or whose weights are set from outside: then
        each call reads the weights anew.
        """
        outer = self._packed, self._masks, self._packed_from
        layers = range(self.num_layers)
        try:
            if self._masks is None:
                self._masks = [self._draw_masks() for _ in layers]
            # A weight that is a plain attribute, not a parameter, is set by someone before calls.
            names = [n for k in layers for suffix in self._suffixes for n in self._names(k, suffix)]
            if not self._has_hooks() and vars(self).keys().isdisjoint(names):
                copies = [self._weights(layer, None) for layer in layers]
                self._packed = [[packed_copy(each, "ifgo") for each in both] for both in copies]
                self._packed_from = self._sources()
            yield
        finally:
            self._packed, self._masks, self._packed_from = outer

    def _has_hooks(self) -> bool:
        everywhere = nn.modules.module
        own = self._forward_pre_hooks or self._forward_hooks
        return bool(own or everywhere._global_forward_pre_hooks or everywhere._global_forward_hooks)

    def _sources(self) -> list[Tensor | None]:
        return list(self.parameters() if self._modules else self._parameters.values())

    def _current_packed(self) -> list[list[Weights]] | None:
        """None after a hook has been seen, and while functional_call replaces the parameters."""
        if self._has_hooks():
            self._packed = None
        now, then = self._sources(), self._packed_from
        same = len(now) == len(then) and all(now[k] is then[k] for k in range(len(now)))
        return self._packed if same else None

    def _draw_masks(self) -> list[Tensor]:
        """One layer's factors of rec_weight_dropout, by direction; none where it is off."""
        if not self.training or self.rec_weight_dropout == 0:
            return []
        device = next((each.device for each in self.parameters()), None)
        ones = torch.ones(4 * self.hidden_size, self.hidden_size, device=device).float()
        return [nn.functional.dropout(ones, self.rec_weight_dropout) for _ in self._suffixes]

    def _check_recomputation(self) -> None:
        """Checkpointing runs forward again, which outside the block would draw another mask."""
        packed = self._masks is not None
        if torch._C._current_graph_task_id() == -1:
            self._dropped_packed = packed
        elif self._dropped_packed and not packed:
            raise RuntimeError(
                "a checkpointed call inside packed_weights() is being recomputed outside the "
                "block, without its mask of rec_weight_dropout: call backward() inside the block"
            )

    def _weights(self, layer: int, like: Tensor | None) -> list[Weights]:
        if self._packed is not None and (packed := self._current_packed()) is not None:
            floats("weight_hh", packed[layer][0].w, 2, like)
            return packed[layer]
        directions = []
        for direction, suffix in enumerate(self._suffixes):
            w_in, w, *biases = [
                floats(name, getattr(self, name), 2 if index < 2 else 1, like)
                for index, name in enumerate(self._names(layer, suffix))
            ]
            if self._masks is not None:
                w = w * self._masks[layer][direction].to(w) if self._masks[layer] else w
            elif self.training and self.rec_weight_dropout > 0:
                w = nn.functional.dropout(w, self.rec_weight_dropout)
            directions.append(Weights(w.t(), w_in.t(), biases[0] + biases[1] if biases else None))
        return directions

    def _checked_state(self, hx: State, batch: tuple[int, ...], like: Tensor) -> State:
        if not isinstance(hx, tuple | list) or len(hx) != 2:
            raise TypeError("hx must be a pair (h_0, c_0)")
        expected = (self.num_layers * len(self._suffixes), *batch, self.hidden_size)
        for index, state in enumerate(hx):
            if not isinstance(state, Tensor):
                raise TypeError(f"hx[{index}] must be a tensor, got {type(state).__name__}")
            if state.shape != expected:
                raise ValueError(f"hx[{index}] has shape {tuple(state.shape)}, expected {expected}")
        rank = len(expected)
        return floats("hx[0]", hx[0], rank, like), floats("hx[1]", hx[1], rank, like)

    def _run(self, given: Tensor, hx: State | None, lengths: Tensor | None) -> tuple[Tensor, State]:
        """All layers, on time-major input and a checked state."""
        y = floats("input", given, 3)
        if y.shape[2] != self.input_size:
            raise ValueError(f"input has width {y.shape[2]}, but input_size is {self.input_size}")
        if self.training and self.rec_weight_dropout > 0 and not torch.compiler.is_compiling():
            self._check_recomputation()
        common = {"lengths": lengths, "variant": self.variant, **_PYTORCHS_WAY}
        y0 = c0 = None
        y_finals, c_finals = [], []
        for layer in range(self.num_layers):
            if hx is not None:
                y0, c0 = (
                    hx if self.num_layers == 1 else (s.chunk(self.num_layers)[layer] for s in hx)
                )
            if layer and self.training and self.dropout > 0:
                y = nn.functional.dropout(y, self.dropout)
            weights = self._weights(layer, y)
            y, y_final, c_final = run_layer(weights, input=y, y0=y0, c0=c0, **common)
            y_finals.append(y_final)
            c_finals.append(c_final)
        if self.num_layers > 1:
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

    def forward(
        self, input: Sequences, hx: State | None = None, lengths: Integers | None = None
    ) -> tuple[Sequences, State]:
        """Returns `output, (h_n, c_n)`, as torch.nn.LSTM does.

        With `lengths` (B), in any order and zeros allowed, padded input gives the results of a
        PackedSequence: the padding is never read, the output is 0 there, and each sequence's
        reverse direction starts at its own end.
        """
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths is given, but input is a PackedSequence with its own")
            return self._run_packed(input, hx)
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a tensor or PackedSequence, got {type(input).__name__}")
        lengths = as_tensor("lengths", lengths)
        if input.dim() == 2:
            if hx is not None:
                h, c = self._checked_state(hx, (), input)
                hx = h.unsqueeze(1), c.unsqueeze(1)
            lengths = None if lengths is None else lengths.reshape(-1)
            y, (h, c) = self._run(input.unsqueeze(1), hx, lengths)
            return y.squeeze(1), (h.squeeze(1), c.squeeze(1))
        if input.dim() != 3:
            raise ValueError(f"input must have 2 or 3 dimensions, got shape {tuple(input.shape)}")
        frames = input.transpose(0, 1) if self.batch_first else input
        if hx is not None:
            hx = self._checked_state(hx, (frames.shape[1],), input)
        y, state = self._run(frames, hx, lengths)
        return (y.transpose(0, 1) if self.batch_first else y), state
