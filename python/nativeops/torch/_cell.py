"""The replacement for torch.nn.LSTMCell."""

from operator import itemgetter

import torch
from torch import Tensor, fx, nn

from nativeops._core.convert import flag
from nativeops.torch._fallback import as_fx_leaf, needs_pytorch
from nativeops.torch._inference import State, infer_frame, needs_no_operator
from nativeops.torch._layer import LstmOutputs, Weights, in_dtype_of, run_layer
from nativeops.torch._module import PYTORCHS_WAY, checked_state, pair, positive
from nativeops.torch._tensors import floats

_parameters_of = itemgetter("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_NAMES = {"weight_ih", "weight_hh", "bias_ih", "bias_hh"}


def summed_biases(
    ih: Tensor | None, hh: Tensor | None, like: Tensor | None = None
) -> Tensor | None:
    """The one bias that the kernels take, in float32. Either of the two may be None."""
    if ih is not None and hh is not None:
        if like is None and ih.dtype is hh.dtype is torch.float32:
            return ih + hh
        return floats("bias_ih", ih, 1, like) + floats("bias_hh", hh, 1, like)
    only = hh if ih is None else ih
    return None if only is None else floats("bias_hh" if ih is None else "bias_ih", only, 1, like)


class LSTMCell(nn.LSTMCell):
    """A torch.nn.LSTMCell that runs in our kernels, and in PyTorch's where `LSTM` would."""

    variant = "lstm2"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = positive("input_size", input_size), positive("hidden_size", hidden_size)
        super().__init__(*sizes, flag("bias", bias), device, dtype)

    def _infer(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> State | None:
        """The next state, unless the call needs the operator."""
        if torch.compiler.is_compiling():
            return None
        # Reading a parametrised weight here would evaluate it twice.
        if not (self._parameters.keys() >= _NAMES and _NAMES.isdisjoint(self.__dict__)):
            return None
        w_in, w, ih, hh = _parameters_of(self._parameters)
        if not (needs_no_operator(x, h, c, w_in, w, ih, hh) and w.dtype is torch.float32):
            return None
        values = {"x": x, "y0": h, "c0": c, "w.T": w, "w_in.T": w_in, "gate_order": "ifgo"}
        values["b"] = summed_biases(ih, hh)
        return infer_frame(values, self.hidden_size)

    def _frame(self, x: Tensor, y0: Tensor | None, c0: Tensor | None) -> LstmOutputs:
        """One frame as a sequence. For a few rows the kernels read the weights where they lie."""
        w_in = floats("weight_ih", self.weight_ih, 2, x)
        w = floats("weight_hh", self.weight_hh, 2, x)
        weights = Weights(w.t(), w_in.t(), summed_biases(self.bias_ih, self.bias_hh, x))
        return run_layer([weights], x, y0, c0, variant=self.variant, **PYTORCHS_WAY)

    def _run_in_pytorch(self, input: Tensor, hx: State | None) -> State:
        return super().forward(input, hx)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        """Returns `(h_1, c_1)`, as torch.nn.LSTMCell does."""
        if not isinstance(input, Tensor):
            if isinstance(input, fx.Proxy):
                return as_fx_leaf(self, LSTMCell, input, hx)
            raise TypeError(f"input must be a tensor, got {type(input).__name__}")
        h, c = (None, None) if hx is None else pair(hx)
        if (state := self._infer(input, h, c)) is not None:
            return state
        if needs_pytorch(self, input):
            return self._run_in_pytorch(input, hx)
        shape = input.shape
        if len(shape) not in (1, 2) or shape[-1] != self.input_size:
            raise ValueError(
                f"input has shape {tuple(shape)}, expected (B, input_size) or (input_size), and "
                f"input_size is {self.input_size}"
            )
        frame = (None,) * (3 - len(shape))  # the index that makes it (1, B, width)
        x, y0, c0 = floats("input", input[frame], 3), None, None
        if hx is not None:
            size = (*shape[:-1], self.hidden_size)
            h, c = checked_state(hx, (size, size), x)
            y0, c0 = h[frame], c[frame]
        _, h, c = in_dtype_of(input, self._frame(x, y0, c0))
        # A view would refuse detach_(), and changes in place.
        return (
            (h[0].clone(), c[0].clone()) if len(shape) == 2 else (h[0, 0].clone(), c[0, 0].clone())
        )
