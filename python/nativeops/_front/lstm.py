"""The three LSTMs: one layer and one direction each, in RETURNN's layouts."""

from __future__ import annotations

from abc import abstractmethod
from typing import Generic, TypeVar

from nativeops._core import convert
from nativeops._core.calls import Values
from nativeops._core.descriptions import ENTRIES
from nativeops._front.adapter import Adapter, Tensor

FORWARD, BACKWARD = ENTRIES["lstm_forward"], ENTRIES["lstm_backward"]
PACK = ENTRIES["lstm_pack"]
WEIGHTS = tuple(name for name, argument in PACK.inputs.items() if argument.rank)
PRECISIONS = PACK.inputs["precision"].choices

Outputs = TypeVar("Outputs")


class Packed:
    """The base of the results of `pack_lstm_weights`."""

    _package: str  # of the adapter that packed them
    _gate_order: str
    _precision: str
    _values: Values  # what a call takes in place of the weights

    @property
    def gate_order(self) -> str:
        """The gate order of the weights, and so of every call that uses them."""
        return self._gate_order

    @property
    def precision(self) -> str:
        """How the packed weights are held: "float32", "float16" or "int8"."""
        return self._precision


def check_bias(w_in: Tensor, b: Tensor) -> None:
    """Refuses a bias that no input projection would add."""
    if b is not None and w_in is None:
        raise ValueError("b is the bias of w_in, so b goes with it: otherwise add b to z")


class Lstms(Adapter, Generic[Outputs]):
    """An adapter adds `run_lstm`."""

    @abstractmethod
    def run_lstm(self, given: Tensor, values: Values) -> Outputs:
        """The outputs for the input, which is x or z, and for the other values under C's names."""

    def split_rows(self, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """A matrix's first rows, and the others."""
        return matrix[:count], matrix[count:]

    def _lstm(self, given: Tensor, values: Values) -> Outputs:
        step = values["step"]
        if not (step if type(step) is int else convert.integer("step", step)):
            raise ValueError("step must not be 0")
        return self.run_lstm(given, values)

    def lstm2(
        self,
        z: Tensor,
        w: Tensor | Packed,
        *,
        w_in: Tensor = None,
        b: Tensor = None,
        w_proj: Tensor = None,
        y0: Tensor = None,
        c0: Tensor = None,
        mask: Tensor = None,
        lengths: Tensor = None,
        start: int = 0,
        step: int = 1,
        gate_order: str | None = None,
        training: bool = True,
    ) -> Outputs:
        """The fastest LSTM. For backward it keeps five floats per cell and frame.

        On a frame that is masked or not visited, y is 0 and the state carries over.

        Args:
            z: (T, B, 4H), the projected input; with `w_in`, the input x (T, B, I) itself.
            w: (P, 4H) recurrent weights, or the result of `pack_lstm_weights`.
            w_in: (I, 4H), the input projection.
            b: (4H), its bias.
            w_proj: (H, P), which projects each output to width P. Without it, P is H.
            y0: (B, P), the first output state; zero by default.
            c0: (B, H), the first cell state; zero by default.
            mask: (T, B), non-zero on real frames.
            lengths: (B), in place of `mask`.
            start: The first frame, counted from the end if `step` is negative.
            step: The distance between the frames visited; -1 runs each sequence backward.
            gate_order: "gifo" (RETURNN) or "ifgo" (PyTorch, Keras). By default that of packed
                weights, or else "gifo".
            training: False keeps nothing for backward. PyTorch and JAX know that by themselves.

        Returns:
            y (T, B, P), y_final (B, P) and c_final (B, H): for NumPy in an `LstmResult`, and
            otherwise as a tuple in the dtype of `z`.
        """
        values = {
            "y0": y0,
            "c0": c0,
            "mask": mask,
            "lengths": lengths,
            "start": start,
            "step": step,
            "training": training,
            "variant": "lstm2",
        }
        if not isinstance(w, Packed):
            check_bias(w_in, b)
            values["gate_order"] = "gifo" if gate_order is None else gate_order
            return self._lstm(z, {**values, "w": w, "w_in": w_in, "b": b, "w_proj": w_proj})
        if w._package != self.package:
            raise TypeError(f"w was packed by {w._package}, so {self.package} cannot take it")
        if w_in is not None or b is not None or w_proj is not None:
            given = "w_in and b" if w_proj is None else "w_proj"
            raise ValueError(f"w is packed, so give {given} to pack_lstm_weights instead")
        if gate_order is not None and gate_order != w.gate_order:
            raise ValueError(f"gate_order is {gate_order!r}, but w was packed as {w.gate_order!r}")
        values.update(w._values)
        return self._lstm(z, values)

    def lstm_generic(
        self,
        z: Tensor,
        w: Tensor,
        *,
        w_proj: Tensor = None,
        y0: Tensor = None,
        c0: Tensor = None,
        mask: Tensor = None,
        lengths: Tensor = None,
        start: int = 0,
        step: int = 1,
        gate_order: str = "gifo",
        training: bool = True,
    ) -> Outputs:
        """`lstm2` on a projected input, which keeps four floats per cell and frame."""
        values = {"y0": y0, "c0": c0, "mask": mask, "lengths": lengths, "gate_order": gate_order}
        values.update({"start": start, "step": step, "training": training, "variant": "generic"})
        return self._lstm(z, {**values, "w": w, "w_in": None, "b": None, "w_proj": w_proj})

    def lstm_lowmem(
        self,
        x: Tensor,
        w: Tensor,
        b: Tensor,
        *,
        w_proj: Tensor = None,
        y0: Tensor = None,
        c0: Tensor = None,
        mask: Tensor = None,
        lengths: Tensor = None,
        start: int = 0,
        step: int = 1,
        gate_order: str = "gifo",
        training: bool = True,
    ) -> Outputs:
        """`lstm2` with an input projection, which keeps next to nothing: backward recomputes.

        `x` is (T, B, I), `b` is (4H) or None, and `w` (I+P, 4H) holds the input projection above
        the recurrent weights. Its gradient is stacked alike.
        """
        width = self.extent(self.tensor_for(FORWARD.inputs["x"], x), 2)
        w = self.tensor_for(PACK.inputs["w"], w)
        rows, columns = self.extent(w, 0), self.extent(w, 1)
        letter, outputs = "H", columns // 4
        if w_proj is not None:
            letter, outputs = "P", self.extent(self.tensor_for(PACK.inputs["w_proj"], w_proj), 1)
        if isinstance(surplus := rows - width - outputs, int) and surplus:
            raise ValueError(
                f"w has shape {(rows, columns)}, expected (I+{letter}, 4H) = "
                f"{(width + outputs, columns)} with I = {width}"
            )
        w_in, w = self.split_rows(w, width)
        values = {"y0": y0, "c0": c0, "mask": mask, "lengths": lengths, "gate_order": gate_order}
        values.update({"start": start, "step": step, "training": training, "variant": "lowmem"})
        return self._lstm(x, {**values, "w": w, "w_in": w_in, "b": b, "w_proj": w_proj})


Weights = TypeVar("Weights", bound=Packed)


class Packing(Adapter, Generic[Weights]):
    """For the frameworks that run eagerly, and so can read the weights ahead of the calls."""

    @abstractmethod
    def pack(self, weights: Values, gate_order: str, precision: str) -> Weights:
        """Packs the weights, which are under C's names."""

    def pack_lstm_weights(
        self,
        w: Tensor,
        *,
        w_in: Tensor = None,
        b: Tensor = None,
        w_proj: Tensor = None,
        gate_order: str = "gifo",
        precision: str = "float32",
    ) -> Weights:
        """Packs weights once, for streaming and for decoders that go frame by frame.

        Pass the result to `lstm2` as `w`. It stands in for all of these arguments, in training
        too. It holds the weights as they are now, so pack again after an optimiser step. In
        PyTorch, gradients flow through it to the originals; call this outside torch.compile.

        With a `precision` of "float16" or "int8" it is faster and less exact. It then serves only
        inference on the CPU.
        """
        check_bias(w_in, b)
        return self.pack({"w": w, "w_in": w_in, "b": b, "w_proj": w_proj}, gate_order, precision)
