"""The three LSTMs on NumPy arrays.

Their parameters have C's names, so each function hands over its `locals()`.
"""

from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core.calls import arguments_for, is_recording, outputs_for, run
from nativeops._core.descriptions import ENTRIES
from nativeops._core.memory import Array, empty
from nativeops._core.place import HOST
from nativeops._core.plans import planned
from nativeops._ops.packed import PackedLstmWeights, convert_weights

_FORWARD, _BACKWARD = ENTRIES["lstm_forward"], ENTRIES["lstm_backward"]
_OTHER_ARRAYS = itemgetter("y0", "c0", "mask", "lengths")
_OUTPUTS = attrgetter("y", "y_final", "c_final")


@dataclass(eq=False, slots=True)
class LstmGradients:
    """One gradient per input, in its shape; None for weights that the call did not have.

    `d_z` and `d_x` are the same array where the call projected its input. `d_y0` and `d_c0` are
    given for an absent, zero state too.
    """

    d_z: Array
    d_x: Array | None
    d_w: Array
    d_w_in: Array | None
    d_b: Array | None
    d_y0: Array
    d_c0: Array
    d_w_proj: Array | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in ({"d_w_proj": None} | state[1]).items():  # older pickles lack it
            setattr(self, name, value)


@dataclass(eq=False, slots=True)
class _Tape:
    """What backward needs of a forward call."""

    tensors: dict[str, Any]
    options: dict[str, float]
    sources: dict[str, Any] | None
    stacked: bool


@dataclass(eq=False, slots=True)
class LstmResult:
    """The outputs of an LSTM call. P is H unless the call has `w_proj`.

    Attributes:
        y: (T, B, P), 0 on skipped frames. Read-only in training, since backward reads it.
        y_final: (B, P), h after each sequence's last visited frame.
        c_final: (B, H), likewise.
        saved_bytes: what the call keeps for backward, beside `y` and copies of its inputs.
    """

    y: Array
    y_final: Array
    c_final: Array
    saved_bytes: int
    _tape: _Tape | None = field(default=None, repr=False)

    def backward(
        self,
        d_y: ArrayLike | None = None,
        d_y_final: ArrayLike | None = None,
        d_c_final: ArrayLike | None = None,
    ) -> LstmGradients:
        """The inputs' gradients from the outputs', each zero when absent. It can be repeated."""
        tape = self._tape
        if tape is None:
            raise ValueError("backward needs a forward call with training=True")
        tensors = tape.tensors | arguments_for(_BACKWARD, HOST, locals())[0]
        d_input = "d_x" if "x" in tensors else "d_z"
        inputs = {name for name, tensor in tensors.items() if tensor is not None} | {"y0", "c0"}
        wanted = {name for name, each in _BACKWARD.outputs.items() if each.gradient_of in inputs}
        out = outputs_for(_BACKWARD, HOST, wanted | {d_input}, tensors)
        if tape.stacked:
            w, width = tensors["w"], len(tensors["w_in"])
            stacked = empty((width + len(w), w.shape[1]), w.dtype)
            out.update(d_w_in=stacked[:width], d_w=stacked[width:])
        run(_BACKWARD, HOST, tensors | out, tape.options, sources=tape.sources)
        if tape.stacked:
            out.update(d_w=stacked, d_w_in=None)
        out["d_z"] = out[d_input]
        return LstmGradients(**{name: out.get(name) for name in _BACKWARD.outputs})  # type: ignore[arg-type]


def _forward(
    variant: str, values: dict[str, Any], packed: PackedLstmWeights | None = None
) -> LstmResult:
    if values["training"] is not False:
        return _call(variant, values, packed)
    arrays = _OTHER_ARRAYS(values) + (
        (values["w"], values.get("w_in"), values.get("b"), values["w_proj"])
        if packed is None
        else (packed._buffer,)
    )
    y, y_final, c_final = planned(
        lambda: _OUTPUTS(_call(variant, values, packed)),
        HOST,
        (values["x" if variant == "lowmem" else "z"], *arrays),
        (variant, values["start"], values["step"], values["gate_order"], packed and packed._shapes),
    )
    return LstmResult(y, y_final, c_final, 0)


def _call(variant: str, values: dict[str, Any], packed: PackedLstmWeights | None) -> LstmResult:
    weights = convert_weights(values) if packed is None else packed._weights
    values["w"] = None
    if values["start"] == 0 and values["step"] == 1:  # C's defaults
        del values["start"], values["step"]
    values["variant"] = variant
    tensors, options = arguments_for(_FORWARD, HOST, values)
    if options.get("step") == 0:
        raise ValueError("step must not be 0")
    if "z" in tensors and "w_in" in weights:
        tensors["x"] = tensors.pop("z")
    elif "z" not in tensors and "x" not in tensors:
        raise TypeError("z must be an array, got None")
    # Without c0, so that a wrong one is not taken for H.
    out = outputs_for(_FORWARD, HOST, ("y", "y_final", "c_final"), tensors | weights | {"c0": None})
    tensors |= out | (weights if packed is None else {"packed": packed._buffer})
    behind = None if packed is None else weights | {"precision": packed.precision}
    run(_FORWARD, HOST, tensors, options, sources=behind)
    if not options["training"]:
        return LstmResult(**out, saved_bytes=0)

    # Backward does not read z, the largest input, so it is kept only while recording.
    sources: dict[str, Any] | None = None
    if is_recording():
        sources = {k: tensors[k].copy("K") if k in tensors else None for k in ("z", "c0")}
    out["y"].flags.writeable = False
    kept = {name: array for name, array in tensors.items() if name in _BACKWARD.inputs}
    # The caller may reuse its arrays before backward. Packed weights are copies already.
    for name in kept.keys() - {"y", "saved"}:
        kept[name] = kept[name].copy(
            "F" if name.startswith("w") and np.isfortran(kept[name]) else "C"
        )
    tape = _Tape(weights | kept, options, sources, stacked=variant == "lowmem")
    return LstmResult(**out, saved_bytes=tensors["saved"].nbytes, _tape=tape)


class _Unset(str):
    """A default that can be told from the same value given explicitly."""


_GIFO = _Unset("gifo")


def lstm2(
    z: ArrayLike,
    w: ArrayLike | PackedLstmWeights,
    *,
    w_in: ArrayLike | None = None,
    b: ArrayLike | None = None,
    w_proj: ArrayLike | None = None,
    y0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    start: int = 0,
    step: int = 1,
    gate_order: str = _GIFO,
    training: bool = True,
) -> LstmResult:
    """The fastest LSTM. In training it saves 5 floats per cell and frame.

    Args:
        z: (T, B, 4H), the projected input; with `w_in`, the input x (T, B, I) itself.
        w: (P, 4H) recurrent weights, or the result of `pack_lstm_weights`.
        w_in: (I, 4H), the input projection.
        b: (4H), its bias.
        w_proj: (H, P), which makes h = (o tanh(c)) w_proj. Without it, P is H.
        y0: (B, P), the first h; zero when absent.
        c0: (B, H), the first c; zero when absent.
        mask: (T, B), non-zero on real frames. The state carries over the others.
        lengths: (B), in place of `mask`.
        start: the first visited frame, counted from the end for a negative step.
        step: the distance between visited frames; -1 runs each sequence backward.
        gate_order: "gifo" (RETURNN) or "ifgo" (PyTorch, Keras).
        training: False keeps nothing for backward.
    """
    if not isinstance(w, PackedLstmWeights):
        return _forward("lstm2", locals())
    if w_in is not None or b is not None:
        raise ValueError("with packed weights, give w_in and b to pack_lstm_weights instead")
    if w_proj is not None:
        raise ValueError("with packed weights, give w_proj to pack_lstm_weights instead")
    if gate_order is not _GIFO and gate_order != w.gate_order:
        raise ValueError(f"gate_order is {gate_order!r}, but w was packed as {w.gate_order!r}")
    gate_order = w._gate_order
    return _forward("lstm2", locals(), w)


def lstm_generic(
    z: ArrayLike,
    w: ArrayLike,
    *,
    w_proj: ArrayLike | None = None,
    y0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    start: int = 0,
    step: int = 1,
    gate_order: str = "gifo",
    training: bool = True,
) -> LstmResult:
    """`lstm2` on a projected input, saving 4 floats per cell and frame."""
    return _forward("generic", locals())


def lstm_lowmem(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None,
    *,
    w_proj: ArrayLike | None = None,
    y0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    start: int = 0,
    step: int = 1,
    gate_order: str = "gifo",
    training: bool = True,
) -> LstmResult:
    """`lstm2` with its input projection, saving nothing per frame: backward recomputes the gates.

    `x` is (T, B, I), `b` is (4H), and `w` (I+H, 4H) holds the input projection above the
    recurrent weights. Its gradient `d_w` is stacked alike. With `w_proj`, `w` is (I+P, 4H).
    """
    x, w = HOST.convert(_FORWARD.inputs["x"], x), HOST.convert(_FORWARD.inputs["w"], w)
    width = x.shape[-1]
    if w_proj is not None:
        w_proj = HOST.convert(_FORWARD.inputs["w_proj"], w_proj)
        cells, outputs = w_proj.shape
        if w.shape != (expected := (width + outputs, 4 * cells)):
            raise ValueError(f"w has shape {w.shape}, expected (I+P, 4H) = {expected}")
    elif w.shape[1] != 4 * (len(w) - width):
        raise ValueError(f"w has shape {w.shape}, expected (I+H, 4H) with I = {width}")
    return _forward("lowmem", locals() | {"w_in": w[:width], "w": w[width:]})
