"""The modules of `quantize`, which run on weights that are packed in a smaller precision."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from nativeops.torch._cell import LSTMCell
from nativeops.torch._lstm import Weights, packed_buffer
from nativeops.torch._lstm_operator import no_gradient
from nativeops.torch._module import LSTM
from nativeops.torch._operator import is_unwatched
from nativeops.torch._tensors import floats


def _state_of(weight: Tensor) -> tuple[int, int]:
    """What changes when a weight is replaced, or is updated in place other than through .data."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class _Quantized(nn.Module):
    """Keeps the packed weights in step with the parameters, which stay what is saved and loaded."""

    variant: str  # a precision, as the operator takes it
    _rows: list[Tensor]  # a packed buffer for each direction of each layer
    # The weights that they were made from, held so that no others get their addresses.
    _made_from: tuple[list[tuple[int, int]], list[Tensor]] = ([], [])

    @property
    def precision(self) -> str:
        """How the packed weights are held: "float32", "float16" or "int8"."""
        return self.variant

    def _weight_names(self) -> list[str]:
        raise NotImplementedError

    def _plain_rows(self) -> list[Weights]:
        raise NotImplementedError

    def _pack(self) -> None:
        with torch.no_grad():
            self._rows = [packed_buffer(row, "ifgo", self.variant) for row in self._plain_rows()]
        # The next call packs again: some loaders fill in the values of tensors afterwards.
        self._made_from = [], []

    def _pack_from(self, weights: list[Tensor]) -> None:
        self._pack()
        self._made_from = list(map(_state_of, weights)), [each.detach() for each in weights]

    def _current_rows(self) -> list[Tensor]:
        if torch.compiler.is_compiling():
            return self._rows
        weights = [w for name in self._weight_names() if (w := getattr(self, name)) is not None]
        if not all(map(torch._C._has_storage, weights)):  # torch.func is transforming them
            raise no_gradient(self.variant)
        if list(map(_state_of, weights)) != self._made_from[0]:
            if is_unwatched(weights):
                self._pack_from(weights)
            else:  # a tracer would record the empty buffer. It sees only its own thread
                with ThreadPoolExecutor(1) as elsewhere:
                    elsewhere.submit(self._pack_from, weights).result()
        return self._rows

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # A dtype or device that cannot be packed is refused before anything has changed.
        trial = floats("a weight", fn(torch.zeros(1, 4, dtype=torch.float32, device="cpu")), 2)
        packed_buffer(Weights(trial, None, None), "ifgo", self.variant)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._pack()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._pack()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: each for name, each in state.items() if name not in ("_rows", "_made_from")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._pack()


class QuantizedLSTM(_Quantized, LSTM):
    """What `quantize` makes of an LSTM."""

    def extra_repr(self) -> str:
        return f"{nn.LSTM.extra_repr(self)}, precision={self.variant!r}"

    def _weight_names(self) -> list[str]:
        return self._flat_weights_names

    def _plain_rows(self) -> list[Weights]:
        return [row for k in range(self.num_layers) for row in LSTM._weights(self, k, None)]

    def _can_pack(self) -> bool:
        return False  # packed_weights() has nothing to add

    def _weights(self, layer: int, like: Tensor | None) -> list[Weights]:
        rows = self._rows if layer else self._current_rows()
        both = super()._weights(layer, like)
        return [Weights(*row[:-1], rows[layer * len(both) + k]) for k, row in enumerate(both)]


class QuantizedLSTMCell(_Quantized, LSTMCell):
    """What `quantize` makes of an LSTMCell."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.variant!r}"

    def _weight_names(self) -> list[str]:
        return ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]

    def _plain_rows(self) -> list[Weights]:
        w_in, w = floats("weight_ih", self.weight_ih, 2), floats("weight_hh", self.weight_hh, 2)
        return [Weights(w.t(), w_in.t(), self._bias())]

    def _packed_buffer(self) -> Tensor:
        return self._current_rows()[0]
