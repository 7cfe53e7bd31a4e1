"""The replacement for torch.nn.LSTMCell."""

import torch
from torch import Tensor, fx, nn

from nativeops._core.convert import flag
from nativeops.torch._fallback import as_fx_leaf, needs_pytorch
from nativeops.torch._lstm import Weights, in_dtype_of, run_layer
from nativeops.torch._module import PYTORCHS_WAY, State, checked_state, positive
from nativeops.torch._tensors import floats


class LSTMCell(nn.LSTMCell):
    """A torch.nn.LSTMCell that runs in our kernels, and in PyTorch's where `LSTM` would."""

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

    def _weights(self, like: Tensor) -> Weights:
        w_in = floats("weight_ih", self.weight_ih, 2, like)
        w = floats("weight_hh", self.weight_hh, 2, like)
        b = None
        for name in ("bias_ih", "bias_hh"):  # either may be None
            if (bias := getattr(self, name)) is not None:
                b = floats(name, bias, 1, like) if b is None else b + floats(name, bias, 1, like)
        return Weights(w.t(), w_in.t(), b)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        """Returns `(h_1, c_1)`, as torch.nn.LSTMCell does."""
        if not isinstance(input, Tensor):
            if isinstance(input, fx.Proxy):
                return as_fx_leaf(self, LSTMCell, input, hx)
            raise TypeError(f"input must be a tensor, got {type(input).__name__}")
        if needs_pytorch(self, input):
            return super().forward(input, hx)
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
        weights = [self._weights(x)]
        outputs = run_layer(weights, input=x, y0=y0, c0=c0, variant="lstm2", **PYTORCHS_WAY)
        _, h, c = in_dtype_of(input, outputs)
        return (h[0], c[0]) if len(shape) == 2 else (h[0, 0], c[0, 0])
