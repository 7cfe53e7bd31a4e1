"""The three LSTMs on NumPy arrays."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from nativeops import _convert
from nativeops._call import GATE_ORDERS, VARIANTS, choice, is_recording, run
from nativeops._memory import Array, empty
from nativeops._packed import PackedLstmWeights, convert_weights
from nativeops._place import HOST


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


@dataclass(eq=False, slots=True)
class _Tape:
    """What backward needs of a forward call."""

    tensors: dict[str, Any]
    options: dict[str, int]
    sources: dict[str, Any] | None
    stacked: bool


def _like(matrix: Array) -> Array:
    """An uninitialised matrix in the same memory order, so that an update runs at full speed."""
    rows, columns = matrix.shape
    return empty((rows, columns)) if matrix.strides[1] == 4 else empty((columns, rows)).T


@dataclass(eq=False, slots=True)
class LstmResult:
    """The outputs of an LSTM call.

    Attributes:
        y: (T, B, H), 0 on skipped frames. Read-only in training, since backward reads it.
        y_final: (B, H), h after each sequence's last visited frame.
        c_final: (B, H), likewise.
        saved_bytes: what the call keeps for backward, beside its inputs and `y`.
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
        """The inputs' gradients from the outputs', each zero when absent. It can be repeated.

        The weights, `x`, `y0` and the padding are read again, not copied: change them only after
        the last backward.
        """
        tape = self._tape
        if tape is None:
            raise ValueError("backward needs a forward call with training=True")
        tensors = tape.tensors
        frames, batch, cells = tensors["y"].shape
        x, w, w_in = tensors.get("x"), tensors["w"], tensors["w_in"]
        d_input = empty((frames, batch, 4 * cells) if x is None else x.shape)
        stacked = empty((len(w_in) + cells, 4 * cells)) if tape.stacked else None
        out: dict[str, Any] = {
            "d_z" if x is None else "d_x": d_input,
            "d_b": None if tensors["b"] is None else empty((4 * cells,)),
            "d_y0": empty((batch, cells)),
            "d_c0": empty((batch, cells)),
        }
        if stacked is None:
            out.update(d_w=_like(w), d_w_in=None if w_in is None else _like(w_in))
        else:
            out.update(d_w=stacked[len(w_in) :], d_w_in=stacked[: len(w_in)])
        given = {
            "d_y": _convert.optional_floats("d_y", d_y, 3),
            "d_y_final": _convert.optional_floats("d_y_final", d_y_final, 2),
            "d_c_final": _convert.optional_floats("d_c_final", d_c_final, 2),
        }
        run("lstm_backward", HOST, tensors | given | out, tape.options, sources=tape.sources)
        if stacked is not None:
            out.update(d_w=stacked, d_w_in=None)
        out.update(d_z=d_input, d_x=out.get("d_x"))
        return LstmGradients(**out)


def _forward(
    variant: str,
    data: Array,
    weights: dict[str, Any],
    packed: Array | None,
    y0: ArrayLike | None,
    c0: ArrayLike | None,
    mask: ArrayLike | None,
    lengths: ArrayLike | None,
    start: int,
    step: int,
    gate_order: str,
    training: bool,
) -> LstmResult:
    options = {
        "variant": VARIANTS[variant],
        "gate_order": choice("gate_order", gate_order, GATE_ORDERS),
    }
    training = _convert.flag("training", training)
    if training:
        options["training"] = 1
    if start != 0 or step != 1:
        options["start"] = _convert.integer("start", start)
        options["step"] = _convert.integer("step", step)
        if step == 0:
            raise ValueError("step must not be 0")

    frames, batch, _ = data.shape
    cells = weights["w"].shape[0]
    name = "z" if weights["w_in"] is None else "x"
    y, y_final, c_final = (
        empty((frames, batch, cells)),
        empty((batch, cells)),
        empty((batch, cells)),
    )
    tensors: dict[str, Any] = {name: data, "y": y, "y_final": y_final, "c_final": c_final}
    if y0 is not None:
        tensors["y0"] = _convert.floats("y0", y0, 2)
    if c0 is not None:
        tensors["c0"] = _convert.floats("c0", c0, 2)
    if mask is not None:
        tensors["mask"] = _convert.mask_of("mask", mask)
    if lengths is not None:
        tensors["lengths"] = _convert.integers("lengths", lengths, 1)
    if packed is None:
        tensors.update(weights)
        run("lstm_forward", HOST, tensors, options)
    else:
        tensors["packed"] = packed
        run("lstm_forward", HOST, tensors, options, sources=weights)
    if not training:
        return LstmResult(y, y_final, c_final, 0)

    # z, the largest input, is let go unless a recording of backward will need it.
    sources: dict[str, Any] | None = None
    if is_recording():
        sources = {k: tensors[k].copy("K") if k in tensors else None for k in ("z", "c0")}
    for key in ("z", "c0", "packed", "y_final", "c_final"):
        tensors.pop(key, None)
    y.flags.writeable = False
    tape = _Tape(tensors | weights, options, sources, stacked=variant == "lowmem")
    return LstmResult(y, y_final, c_final, tensors["saved"].nbytes, tape)


class _Unset(str):
    """A default that can be told from the same value given explicitly."""


_GIFO = _Unset("gifo")


def lstm2(
    z: ArrayLike,
    w: ArrayLike | PackedLstmWeights,
    *,
    w_in: ArrayLike | None = None,
    b: ArrayLike | None = None,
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
        w: (H, 4H) recurrent weights, or the result of `pack_lstm_weights`.
        w_in: (I, 4H), the input projection.
        b: (4H), its bias.
        y0: (B, H), the first h; zero when absent.
        c0: (B, H), the first c; zero when absent.
        mask: (T, B), non-zero on real frames. The state carries over the others.
        lengths: (B), in place of `mask`.
        start: the first visited frame, counted from the end for a negative step.
        step: the distance between visited frames; -1 runs each sequence backward.
        gate_order: "gifo" (RETURNN) or "ifgo" (PyTorch, Keras).
        training: False keeps nothing for backward.
    """
    packed = None
    if isinstance(w, PackedLstmWeights):
        if w_in is not None or b is not None:
            raise ValueError("with packed weights, give w_in and b to pack_lstm_weights instead")
        if gate_order is not _GIFO and gate_order != w.gate_order:
            raise ValueError(f"gate_order is {gate_order!r}, but w was packed as {w.gate_order!r}")
        weights, packed, gate_order = w._weights, w._buffer, w.gate_order
    else:
        weights = convert_weights(w, w_in, b)
    data = _convert.floats("z", z, 3)
    return _forward(
        "lstm2", data, weights, packed, y0, c0, mask, lengths, start, step, gate_order, training
    )


def lstm_generic(
    z: ArrayLike,
    w: ArrayLike,
    *,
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
    data, weights = _convert.floats("z", z, 3), convert_weights(w, None, None)
    return _forward(
        "generic", data, weights, None, y0, c0, mask, lengths, start, step, gate_order, training
    )


def lstm_lowmem(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None,
    *,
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
    recurrent weights. Its gradient `d_w` is stacked alike.
    """
    data, stacked = _convert.floats("x", x, 3), _convert.floats("w", w, 2, either_major=True)
    width = data.shape[2]
    if stacked.shape[1] != 4 * (stacked.shape[0] - width):
        raise ValueError(f"w has shape {stacked.shape}, expected (I+H, 4H) with I = {width}")
    weights = convert_weights(stacked[width:], stacked[:width], b)
    return _forward(
        "lowmem", data, weights, None, y0, c0, mask, lengths, start, step, gate_order, training
    )
