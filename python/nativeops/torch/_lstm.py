"""The LSTM functions, in RETURNN's layouts, and weights that are packed for many calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from nativeops._ops.packed import PACK, WEIGHTS, pack
from nativeops.torch._lstm_operator import FORWARD, LSTM, PROJECTED_LSTM
from nativeops.torch._operator import in_transform
from nativeops.torch._place import TorchPlace
from nativeops.torch._tensors import Integers, admit, scalar

LstmOutputs: TypeAlias = tuple[Tensor, Tensor, Tensor]


class Weights(NamedTuple):
    """The float32 weights of one direction, and on the CPU perhaps their packed form."""

    w: Tensor
    w_in: Tensor | None
    b: Tensor | None
    w_proj: Tensor | None = None
    packed: Tensor | None = None


_NAMES_BY_DIRECTION = Weights._fields, tuple(name + "_reverse" for name in Weights._fields)


def checked_weights(
    w: Tensor, w_in: Tensor | None, b: Tensor | None, w_proj: Tensor | None
) -> Weights:
    """Weights in float32, on one device."""
    weights = Weights(**admit(PACK, w=w, w_in=w_in, b=b, w_proj=w_proj))
    if w_proj is None:
        if w.shape[1] != 4 * w.shape[0]:
            raise ValueError(f"w has shape {tuple(w.shape)}, expected (H, 4H)")
    elif w.shape != (w_proj.shape[1], 4 * w_proj.shape[0]):
        raise ValueError(
            f"w has shape {tuple(w.shape)}, expected (P, 4H) for a w_proj of (H, P) = "
            f"{tuple(w_proj.shape)}"
        )
    return weights


def packed_buffer(weights: Weights, gate_order: str, precision: str) -> Tensor:
    """The weights as the CPU's kernels take them."""
    if not weights.w.is_cpu:
        raise ValueError(
            f"weights that are packed as {precision} run on the CPU only, but these are on "
            f"{weights.w.device}: move them with .cpu()"
        )
    arrays = {name: getattr(weights, name) for name in WEIGHTS}
    return pack(TorchPlace(weights.w.device), arrays, gate_order, precision)  # type: ignore[no-any-return]


def packed_copy(weights: Weights, gate_order: str, precision: str = "float32") -> Weights:
    """A copy that later changes to the weights do not reach, and that gradients pass through."""
    plain: list[Any] = [None if each is None else each.clone() for each in weights[:-1]]
    copy = Weights(*plain)
    if in_transform() and precision != "float32":
        raise RuntimeError(f"pack weights as {precision} outside the transforms of torch.func")
    if precision == "float32" and (not copy.w.is_cpu or in_transform()):
        return copy  # a transform's tensors have no memory for C to read
    return copy._replace(packed=packed_buffer(copy, gate_order, precision))


def run_layer(directions: Sequence[Weights], **given: Any) -> LstmOutputs:
    """One layer on float32 tensors, with the operator's other arguments."""
    for names, weights in zip(_NAMES_BY_DIRECTION, directions):  # noqa: B905
        for index, name in enumerate(names):
            if weights[index] is not None:
                given[name] = weights[index]
    if torch.compiler.is_compiling():  # the compiler must see the upload, to keep it out of a graph
        for name in ("mask", "lengths"):
            if given.get(name) is not None:
                given[name] = given[name].to(given["input"].device)
    out = LSTM(**given) if directions[0].w_proj is None else PROJECTED_LSTM(**given)
    return out["y"], out["y_final"], out["c_final"]


def in_dtype_of(given: Tensor, outputs: LstmOutputs) -> LstmOutputs:
    """Outputs have the input's dtype, so that a half model runs; under autocast, float32."""
    if given.dtype is torch.float32 or torch.is_autocast_enabled(given.device.type):
        return outputs
    y, y_final, c_final = outputs
    return y.to(given.dtype), y_final.to(given.dtype), c_final.to(given.dtype)


class PackedLstmWeights:
    """What `pack_lstm_weights` returns. It pickles as the weights, and packs them on loading."""

    def __init__(self, weights: Weights, gate_order: str, precision: str = "float32") -> None:
        self.gate_order = scalar(PACK.inputs["gate_order"], gate_order)
        self.precision = scalar(PACK.inputs["precision"], precision)
        self._weights = packed_copy(weights, gate_order, precision)

    def __reduce__(self) -> tuple[Any, ...]:
        *plain, w_proj = (None if each is None else each.detach() for each in self._weights[:-1])
        later: tuple[Any, ...] = (w_proj, self.precision)
        if self.precision == "float32":  # without the later arguments, release 1.0 opens this too
            later = () if w_proj is None else (w_proj,)
        return _unpickle_packed, (*plain, self.gate_order, *later)

    def __repr__(self) -> str:
        w, w_in, _, w_proj, _ = self._weights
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


def pack_lstm_weights(
    w: Tensor,
    *,
    w_in: Tensor | None = None,
    b: Tensor | None = None,
    w_proj: Tensor | None = None,
    gate_order: str = "gifo",
    precision: str = "float32",
) -> PackedLstmWeights:
    """Packs weights once, for a decoder that calls `lstm2` frame by frame.

    The result stands in for all of these arguments. It holds the weights as they are now, so pack
    again after an optimiser step; gradients flow through it to the originals. On a GPU it is a
    plain copy. Call this outside torch.compile, and use the result anywhere.

    With a `precision` of "float16" or "int8" it is faster and less exact. It then serves the CPU
    only, and a backward pass through it is an error.
    """
    return PackedLstmWeights(checked_weights(w, w_in, b, w_proj), gate_order, precision)


def _one_direction(
    variant: str,
    given: Tensor,
    weights: Weights,
    y0: Tensor | None,
    c0: Tensor | None,
    mask: Integers | None,
    lengths: Integers | None,
    start: int,
    step: int,
    gate_order: str,
) -> LstmOutputs:
    values = admit(FORWARD, z=given, y0=y0, c0=c0, mask=mask, lengths=lengths)
    values.update(admit(FORWARD, start=start, step=step, gate_order=gate_order))
    if values["step"] == 0:
        raise ValueError("step must not be 0")
    if weights.w.device != given.device:
        raise ValueError(f"w is on {weights.w.device}, but the input is on {given.device}")
    for name in ("y0", "c0"):
        values[name] = None if values[name] is None else values[name].unsqueeze(0)
    y, y_final, c_final = run_layer([weights], input=values.pop("z"), variant=variant, **values)
    return in_dtype_of(given, (y, y_final.squeeze(0), c_final.squeeze(0)))


def lstm2(
    z: Tensor,
    w: Tensor | PackedLstmWeights,
    *,
    w_in: Tensor | None = None,
    b: Tensor | None = None,
    w_proj: Tensor | None = None,
    y0: Tensor | None = None,
    c0: Tensor | None = None,
    mask: Integers | None = None,
    lengths: Integers | None = None,
    start: int = 0,
    step: int = 1,
    gate_order: str | None = None,
) -> LstmOutputs:
    """The fastest LSTM. For backward it keeps five floats per cell and frame.

    On a frame that is masked or not visited, y is 0 and the state carries over.

    Args:
        z: (T, B, 4H), the projected input; with `w_in` it is x, (T, B, I).
        w: (P, 4H), row-major or transposed; or the result of `pack_lstm_weights`.
        w_in: (I, 4H).
        b: (4H), with `w_in`.
        w_proj: (H, P), which projects each output to width P. Without it, P is H.
        y0: (B, P), the first output state; zero by default.
        c0: (B, H), the first cell state; zero by default.
        mask: (T, B), non-zero on real frames.
        lengths: (B), in place of `mask`.
        start: The first frame, counted from the end if `step` is negative.
        step: The distance between the frames visited.
        gate_order: "gifo" (RETURNN) or "ifgo" (PyTorch). By default that of packed weights, or
            else "gifo".

    Returns:
        y (T, B, P), y_final (B, P) and c_final (B, H).
    """
    if isinstance(w, PackedLstmWeights):
        if w_proj is not None or w_in is not None or b is not None:
            raise ValueError("w is packed, so w_proj, w_in and b go to pack_lstm_weights, not here")
        if gate_order not in (None, w.gate_order):
            raise ValueError(f"gate_order is {gate_order!r}, but w was packed for {w.gate_order!r}")
        weights, gate_order = w._weights, w.gate_order
        variant = "lstm2" if w.precision == "float32" else w.precision
    else:
        weights, variant = checked_weights(w, w_in, b, w_proj), "lstm2"
    order = "gifo" if gate_order is None else gate_order
    return _one_direction(variant, z, weights, y0, c0, mask, lengths, start, step, order)


def lstm_generic(
    z: Tensor,
    w: Tensor,
    *,
    w_proj: Tensor | None = None,
    y0: Tensor | None = None,
    c0: Tensor | None = None,
    mask: Integers | None = None,
    lengths: Integers | None = None,
    start: int = 0,
    step: int = 1,
    gate_order: str = "gifo",
) -> LstmOutputs:
    """As `lstm2` on a projected input, but it keeps four floats per cell and frame."""
    weights = checked_weights(w, None, None, w_proj)
    return _one_direction("generic", z, weights, y0, c0, mask, lengths, start, step, gate_order)


def lstm_lowmem(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    *,
    w_proj: Tensor | None = None,
    y0: Tensor | None = None,
    c0: Tensor | None = None,
    mask: Integers | None = None,
    lengths: Integers | None = None,
    start: int = 0,
    step: int = 1,
    gate_order: str = "gifo",
) -> LstmOutputs:
    """As `lstm2`, but backward recomputes the gates, so that next to nothing is kept.

    `x` is (T, B, I), and `w` is (I+P, 4H): the input weights above the recurrent ones.
    """
    width, stacked = admit(FORWARD, x=x)["x"].shape[-1], admit(PACK, w=w)["w"]
    cells = stacked.shape[1] // 4
    rows = cells if w_proj is None else admit(PACK, w_proj=w_proj)["w_proj"].shape[1]
    if stacked.shape != (width + rows, 4 * cells):
        expected = "(I+H, 4H) with" if w_proj is None else f"(I+P, 4H) with P = {rows} and"
        raise ValueError(f"w has shape {tuple(w.shape)}, expected {expected} I = {width}")
    w_in, recurrent = torch.split(stacked, [width, rows])
    weights = checked_weights(recurrent, w_in, b, w_proj)
    return _one_direction("lowmem", x, weights, y0, c0, mask, lengths, start, step, gate_order)
