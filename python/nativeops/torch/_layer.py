"""One LSTM layer's weights, packed or not, and a call on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from nativeops._core.convert import option
from nativeops._core.packing import pack
from nativeops._front.lstm import PACK, WEIGHTS, Packed
from nativeops.torch._inference import infer, needs_no_operator
from nativeops.torch._lstm_operator import LSTM, PROJECTED_LSTM
from nativeops.torch._place import place_of
from nativeops.torch._watchers import is_plain

LstmOutputs: TypeAlias = tuple[Tensor, Tensor, Tensor]


class Weights(NamedTuple):
    """The float32 weights of one direction, and on the CPU perhaps their packed form."""

    w: Tensor
    w_in: Tensor | None
    b: Tensor | None
    w_proj: Tensor | None = None
    packed: Tensor | None = None


_NAMES_BY_DIRECTION = Weights._fields, tuple(name + "_reverse" for name in Weights._fields)


def packed_buffer(weights: Weights, gate_order: str, precision: str) -> Tensor:
    """The weights as the CPU's kernels take them."""
    if not weights.w.is_cpu:
        raise ValueError(
            f"weights that are packed as {precision} run on the CPU only, but these are on "
            f"{weights.w.device}: move them with .cpu()"
        )
    arrays = {name: getattr(weights, name) for name in WEIGHTS}
    return pack(place_of(weights.w), arrays, gate_order, precision)  # type: ignore[no-any-return]


def packed_copy(weights: Weights, gate_order: str, precision: str = "float32") -> Weights:
    """A copy that later changes to the weights do not reach, and that gradients pass through."""
    plain: list[Any] = [None if each is None else each.clone() for each in weights[:-1]]
    copy = Weights(*plain)
    # A transform's tensors have no memory for C to read.
    is_readable = all(is_plain(each) for each in plain if each is not None)
    if precision == "float32" and not (copy.w.is_cpu and is_readable):
        return copy
    if copy.w.is_cpu and not is_readable:
        raise RuntimeError(f"pack weights as {precision} outside the transforms of torch.func")
    return copy._replace(packed=packed_buffer(copy, gate_order, precision))


def run_layer(
    directions: Sequence[Weights], x: Tensor, y0: Tensor | None, c0: Tensor | None, **given: Any
) -> LstmOutputs:
    """One layer on float32 tensors, with the operator's other arguments."""
    w, w_in, b, w_proj, packed = directions[0]
    is_simple = len(directions) == 1 and given.get("lengths") is None and given.get("mask") is None
    if is_simple and needs_no_operator(x, y0, c0, w, w_in, b, w_proj):
        values = {**given, "z" if w_in is None else "x": x, "y0": y0, "c0": c0}
        if packed is None:
            values.update({"w": w, "w_in": w_in, "b": b, "w_proj": w_proj})
        else:
            values.update({"packed": packed, "variant": "lstm2"})
        outputs, gates = w.shape
        return infer(x, values, gates // 4, outputs)

    for names, weights in zip(_NAMES_BY_DIRECTION, directions):  # noqa: B905
        for index, name in enumerate(names):
            if weights[index] is not None:
                given[name] = weights[index]
    if torch.compiler.is_compiling():  # the compiler must see the upload, to keep it out of a graph
        for name in ("mask", "lengths"):
            if given.get(name) is not None:
                given[name] = given[name].to(x.device)
    out = (LSTM if w_proj is None else PROJECTED_LSTM)(input=x, y0=y0, c0=c0, **given)
    return out["y"], out["y_final"], out["c_final"]


def in_dtype_of(given: Tensor, outputs: LstmOutputs) -> LstmOutputs:
    """Outputs have the input's dtype, so that a half model runs; under autocast, float32."""
    if given.dtype is torch.float32 or torch.is_autocast_enabled(given.device.type):
        return outputs
    y, y_final, c_final = outputs
    return y.to(given.dtype), y_final.to(given.dtype), c_final.to(given.dtype)


class PackedLstmWeights(Packed):
    """What `pack_lstm_weights` returns. It pickles as the weights, and packs them on loading."""

    _package = "nativeops.torch"

    def __init__(self, weights: Weights, gate_order: str, precision: str = "float32") -> None:
        self._gate_order = option(PACK.inputs["gate_order"], gate_order)
        self._precision = option(PACK.inputs["precision"], precision)
        self._values = {
            "packed": packed_copy(weights, gate_order, precision),
            "gate_order": gate_order,
            "variant": "lstm2" if precision == "float32" else precision,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        w, w_in, b, w_proj = (t if t is None else t.detach() for t in self._values["packed"][:-1])
        return _unpickle_packed, (w, w_in, b, self.gate_order, w_proj, self.precision)

    def __repr__(self) -> str:
        w, w_in, _, w_proj, _ = self._values["packed"]
        sizes = f"H={w.shape[1] // 4}" + ("" if w_in is None else f" I={w_in.shape[0]}")
        sizes += "" if w_proj is None else f" P={w.shape[0]}"
        return f"<PackedLstmWeights {sizes} {self.gate_order} {self.precision} on {w.device}>"


def _unpickle_packed(
    w: Tensor,
    w_in: Tensor | None,
    b: Tensor | None,
    gate_order: str,
    w_proj: Tensor | None = None,
    precision: str = "float32",
) -> PackedLstmWeights:
    return PackedLstmWeights(Weights(w, w_in, b, w_proj), gate_order, precision)
