"""LSTM weights that are packed once for many calls."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core.calls import arguments_for, execute
from nativeops._core.descriptions import ENTRIES
from nativeops._core.memory import Array
from nativeops._core.place import HOST, Place
from nativeops._ops import pickling

PACK, UNPACK = ENTRIES["lstm_pack"], ENTRIES["lstm_unpack"]
WEIGHTS = tuple(name for name, argument in PACK.inputs.items() if argument.dtypes)
PRECISIONS = PACK.inputs["precision"].choices


def convert_weights(values: dict[str, Any]) -> dict[str, Any]:
    """Takes an LSTM's weights out of `values`, and gives them as C takes them."""
    weights, _ = arguments_for(PACK, HOST, {name: values.pop(name, None) for name in WEIGHTS})
    if "b" in weights and "w_in" not in weights:
        raise ValueError("b is the bias of w_in, which is absent: add it to z instead")
    return weights


def pack(
    place: Place, weights: Mapping[str, Any], gate_order: str, precision: str = "float32"
) -> Any:
    """The `packed` buffer for the weights, as an array of a place on the CPU."""
    values = {**weights, "gate_order": gate_order, "precision": precision}
    tensors, options = arguments_for(PACK, place, values)
    execute(PACK, place, tensors, options)
    return tensors["packed"]


def unpack(
    packed: Array, shapes: Mapping[str, tuple[int, int]], gate_order: str
) -> dict[str, Array]:
    """The rounded weights in a buffer, each as the transpose of a row-major array."""
    weights = {name: np.empty(shape[::-1], np.float32).T for name, shape in shapes.items()}
    tensors, options = arguments_for(UNPACK, HOST, {"packed": packed, "gate_order": gate_order})
    execute(UNPACK, HOST, tensors | weights, options)
    return weights


class PackedLstmWeights:
    """The result of `pack_lstm_weights`: a snapshot, which later changes to `w` do not reach."""

    def __init__(
        self,
        w: ArrayLike,
        *,
        w_in: ArrayLike | None = None,
        b: ArrayLike | None = None,
        w_proj: ArrayLike | None = None,
        gate_order: str = "gifo",
        precision: str = "float32",
    ) -> None:
        self._gate_order, self._precision = gate_order, precision
        # Backward, pickles and recordings need the plain weights.
        weights = convert_weights({"w": w, "w_in": w_in, "b": b, "w_proj": w_proj})
        self._weights = {name: array.copy("K") for name, array in weights.items()}
        self._buffer = pack(HOST, self._weights, gate_order, precision)
        self._shapes = tuple((name, array.shape) for name, array in weights.items())

    @property
    def gate_order(self) -> str:
        """The gate order of the weights, and so of every call that uses them."""
        return self._gate_order

    @property
    def precision(self) -> str:
        """How the packed weights are held: "float32", "float16" or "int8"."""
        return self._precision

    @property
    def cells(self) -> int:
        """H."""
        return int(self._weights["w"].shape[1]) // 4

    @property
    def inputs(self) -> int | None:
        """I, or None without an input projection."""
        return len(self._weights["w_in"]) if "w_in" in self._weights else None

    def __getstate__(self) -> dict[str, Any]:
        version = 2 if "w_proj" in self._weights or self._precision != "float32" else 1
        options = {"gate_order": self._gate_order, "precision": self._precision}
        return pickling.state_of(self._weights, version) | options

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays = pickling.arrays_of("PackedLstmWeights", state, newest=2)
        precision = state.get("precision", "float32")
        PackedLstmWeights.__init__(
            self, gate_order=state["gate_order"], precision=precision, **arrays
        )

    def __repr__(self) -> str:
        projection = f" proj_size={len(self._weights['w'])}" if "w_proj" in self._weights else ""
        return (
            f"<PackedLstmWeights cells={self.cells} inputs={self.inputs}{projection} "
            f"gate_order={self._gate_order!r} precision={self._precision!r}>"
        )


PackedLstmWeights.__module__ = "nativeops"  # the name that pickles hold


def pack_lstm_weights(
    w: ArrayLike,
    *,
    w_in: ArrayLike | None = None,
    b: ArrayLike | None = None,
    w_proj: ArrayLike | None = None,
    gate_order: str = "gifo",
    precision: str = "float32",
) -> PackedLstmWeights:
    """Packs weights once, for streaming and for decoders that go frame by frame.

    Pass the result to `lstm2` as `w`. It stands in for `w`, `w_in`, `b`, `w_proj` and
    `gate_order`, in training too. With a `precision` of "float16" or "int8" it is faster and less
    exact, and serves only calls with `training=False`.
    """
    return PackedLstmWeights(
        w, w_in=w_in, b=b, w_proj=w_proj, gate_order=gate_order, precision=precision
    )
