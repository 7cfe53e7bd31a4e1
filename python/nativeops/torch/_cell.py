"""The replacement for torch.nn.LSTMCell."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from nativeops._core.convert import flag
from nativeops.torch._fallback import as_fx_leaf, needs_pytorch
from nativeops.torch._lstm import LstmOutputs, Weights, in_dtype_of, run_layer
from nativeops.torch._module import PYTORCHS_WAY, State, checked_state, positive
from nativeops.torch._tensors import floats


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

    def _bias(self) -> Tensor | None:
        """The sum of the two, of which either may be None."""
        ih, hh = self.bias_ih, self.bias_hh
        if ih is not None and hh is not None and ih.dtype is hh.dtype is torch.float32:
            return ih + hh  # the usual case, for which the checks would slow a small call
        named = ("bias_ih", ih), ("bias_hh", hh)
        present = [floats(name, bias, 1) for name, bias in named if bias is not None]
        return sum(present[1:], present[0]) if present else None

    def _frame(self, **given: Any) -> LstmOutputs:
        """One frame as a sequence. For a few rows the kernels read the weights where they lie."""
        x, b = given["input"], self._bias()
        w_in, w = (
            floats("weight_ih", self.weight_ih, 2, x),
            floats("weight_hh", self.weight_hh, 2, x),
        )
        weights = Weights(w.t(), w_in.t(), None if b is None else floats("bias_ih", b, 1, x))
        return run_layer([weights], **given, variant=self.variant, **PYTORCHS_WAY)

    def _run_in_pytorch(self, input: Tensor, hx: State | None) -> State:
        return super().forward(input, hx)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        """Returns `(h_1, c_1)`, as torch.nn.LSTMCell does."""
        if not isinstance(input, Tensor):
            if isinstance(input, fx.Proxy):
                return as_fx_leaf(self, LSTMCell, input, hx)
            raise TypeError(f"input must be a tensor, got {type(input).__name__}")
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
        _, h, c = in_dtype_of(input, self._frame(input=x, y0=y0, c0=c0))
        # A view would refuse detach_(), and changes in place.
        return (
            (h[0].clone(), c[0].clone()) if len(shape) == 2 else (h[0, 0].clone(), c[0, 0].clone())
        )
