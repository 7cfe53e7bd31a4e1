"""Packs an LSTM's weights into the buffer that the CPU's kernels read, and unpacks them."""

from collections.abc import Mapping
from typing import Any

from nativeops._core.calls import Values, run_unobserved
from nativeops._core.descriptions import ENTRIES
from nativeops._core.place import Place


def pack(
    place: Place, weights: Mapping[str, Any], gate_order: str, precision: str = "float32"
) -> Any:
    """The `packed` buffer, as an array of a place on the CPU."""
    values = {**weights, "gate_order": gate_order, "precision": precision}
    return run_unobserved(ENTRIES["lstm_pack"], place, values, {})["packed"]


def unpack(place: Place, packed: Any, weights: Values, gate_order: str) -> None:
    """Writes the rounded weights of a buffer into `weights`."""
    values = {"packed": packed, "gate_order": gate_order}
    run_unobserved(ENTRIES["lstm_unpack"], place, values, weights)
