"""LSTM weights that are packed once for many calls on NumPy arrays."""

from typing import Any

from numpy.typing import ArrayLike

from nativeops._core import pickling
from nativeops._core.calls import arguments_for
from nativeops._core.packing import pack
from nativeops._core.place import HOST
from nativeops._front.lstm import PACK, Packed


class PackedLstmWeights(Packed):
    """The result of `pack_lstm_weights`: a snapshot, which later changes to `w` do not reach."""

    __module__ = _package = "nativeops"  # the name that pickles hold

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
        given = {"w": w, "w_in": w_in, "b": b, "w_proj": w_proj}
        # Backward, pickles and recordings need the plain weights.
        arrays, _ = arguments_for(PACK, HOST.fitted, given)
        self._weights: dict[str, Any] = given | {name: a.copy("K") for name, a in arrays.items()}
        self._values = {
            "packed": pack(HOST, self._weights, gate_order, precision),
            "gate_order": gate_order,
            "P": len(arrays["w"]),
            "sources": self._weights | {"precision": precision},
        }
        if w_in is not None:  # otherwise z tells H, and C checks that it is the buffer's
            self._values["H"] = self.cells

    @property
    def cells(self) -> int:
        """H."""
        return int(self._weights["w"].shape[1]) // 4

    @property
    def inputs(self) -> int | None:
        """I, or None without an input projection."""
        return None if self._weights["w_in"] is None else len(self._weights["w_in"])

    def __getstate__(self) -> dict[str, Any]:
        options = {"gate_order": self.gate_order, "precision": self.precision}
        return pickling.state_of(self._weights) | options

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays: dict[str, Any] = pickling.arrays_of("PackedLstmWeights", state)
        options = {
            "gate_order": state["gate_order"],
            "precision": state.get("precision", "float32"),
        }
        PackedLstmWeights.__init__(self, **arrays, **options)

    def __repr__(self) -> str:
        projection = "" if self._weights["w_proj"] is None else f" proj_size={self._values['P']}"
        return (
            f"<PackedLstmWeights cells={self.cells} inputs={self.inputs}{projection} "
            f"gate_order={self.gate_order!r} precision={self.precision!r}>"
        )
