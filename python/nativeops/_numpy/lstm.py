"""An LSTM call on NumPy arrays, and its backward."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from nativeops._core.calls import Values, arguments_for, is_recording, run
from nativeops._core.convert import flag, is_column_major
from nativeops._core.memory import Array, empty
from nativeops._core.place import HOST
from nativeops._front.lstm import BACKWARD, FORWARD, WEIGHTS

_OUTPUTS = dict.fromkeys(("y", "y_final", "c_final"))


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
        values = tape.tensors | BACKWARD.with_named_choices(tape.options)
        values |= {"d_y": d_y, "d_y_final": d_y_final, "d_c_final": d_c_final}
        d_input = "d_x" if "x" in values else "d_z"
        d_weights = [f"d_{name}" for name in WEIGHTS if values.get(name) is not None]
        wanted: Values = dict.fromkeys([d_input, "d_y0", "d_c0", *d_weights])
        if tape.stacked:
            w, width = values["w"], len(values["w_in"])
            stacked = empty((width + len(w), w.shape[1]), w.dtype)
            wanted |= {"d_w_in": stacked[:width], "d_w": stacked[width:]}
        found = run(BACKWARD, HOST, values | {"sources": tape.sources}, wanted)
        if tape.stacked:
            found |= {"d_w": stacked, "d_w_in": None}
        absent: Values = dict.fromkeys(BACKWARD.outputs)
        return LstmGradients(**absent | found | {"d_z": found[d_input]})


def run_lstm(given: ArrayLike, values: Values) -> LstmResult:
    """A forward call. With packed weights, `values` has their plain form as "sources"."""
    weights = values.get("sources", values)
    name = "z" if weights["w_in"] is None else "x"
    if given is None or weights["w"] is None:
        raise TypeError(f"{'z' if given is None else 'w'} must be an array, got None")
    values[name] = given
    if values["training"] is False or not flag("training", values["training"]):
        found = run(FORWARD, HOST, values, _OUTPUTS)
        return LstmResult(found["y"], found["y_final"], found["c_final"], 0)

    inputs, options = arguments_for(FORWARD, HOST.fitted, values)
    found = run(FORWARD, HOST, values | inputs, _OUTPUTS | {"saved": None})
    found["y"].flags.writeable = False
    # The caller may reuse its arrays before backward. Packed weights are copies already.
    kept = {
        name: array.copy("F" if name in WEIGHTS and is_column_major(array) else "C")
        for name, array in inputs.items()
        if name in BACKWARD.inputs
    }
    kept = (
        {name: weights[name] for name in WEIGHTS}
        | kept
        | {"y": found["y"], "saved": found["saved"]}
    )
    # Backward does not read z, the largest input, so it is kept only while recording.
    sources = None
    if is_recording():
        sources = {k: inputs[k].copy("K") if k in inputs else None for k in ("z", "c0")}
    tape = _Tape(kept, options, sources, stacked=values["variant"] == "lowmem")
    return LstmResult(found["y"], found["y_final"], found["c_final"], found["saved"].nbytes, tape)
