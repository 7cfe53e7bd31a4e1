"""The LSTM functions for TensorFlow and JAX. Their parameters have C's names."""

from dataclasses import dataclass
from typing import Any

from nativeops._core import convert
from nativeops._core.descriptions import ENTRIES
from nativeops._traced.framework import Framework, Values

_FORWARD = ENTRIES["lstm_forward"]
_OUTPUTS = ("y", "y_final", "c_final")
LstmOutputs = tuple[Any, Any, Any]


@dataclass(frozen=True)
class Lstms:
    """An adapter exports these methods as functions."""

    framework: Framework

    def _run(self, variant: str, values: Values) -> LstmOutputs:
        framework, given = self.framework, values.pop("z")
        dtype = "float32"
        if framework.is_tensor(given):
            given = framework.tensor(given)
            dtype = given.dtype
        if convert.integer("step", values["step"]) == 0:
            raise ValueError("step must not be 0")
        if values.get("b") is not None and values.get("w_in") is None:
            raise ValueError("b is the bias of w_in, which is absent: add it to z instead")
        name = "z" if values.get("w_in") is None else "x"
        values |= {name: framework.convert(_FORWARD.inputs[name], given), "variant": variant}
        values["w"] = framework.convert(_FORWARD.inputs["w"], values["w"])
        out = framework.call("lstm_forward", values, _OUTPUTS)
        y, y_final, c_final = (framework.cast(out[each], dtype) for each in _OUTPUTS)
        return y, y_final, c_final

    def lstm2(
        self,
        z: Any,
        w: Any,
        *,
        w_in: Any = None,
        b: Any = None,
        w_proj: Any = None,
        y0: Any = None,
        c0: Any = None,
        mask: Any = None,
        lengths: Any = None,
        start: int = 0,
        step: int = 1,
        gate_order: str = "gifo",
        training: bool = True,
    ) -> LstmOutputs:
        """The fastest LSTM: (y, y_final, c_final) for the arguments of `nativeops.lstm2`.

        The outputs have the dtype of `z`. In TensorFlow, `training=False` keeps nothing for
        backward, so that a gradient has to run forward again. JAX knows by itself.
        """
        return self._run("lstm2", locals())

    def lstm_generic(
        self,
        z: Any,
        w: Any,
        *,
        w_proj: Any = None,
        y0: Any = None,
        c0: Any = None,
        mask: Any = None,
        lengths: Any = None,
        start: int = 0,
        step: int = 1,
        gate_order: str = "gifo",
        training: bool = True,
    ) -> LstmOutputs:
        """As `lstm2` on a projected input, but it keeps four floats per cell and frame."""
        return self._run("generic", locals())

    def lstm_lowmem(
        self,
        x: Any,
        w: Any,
        b: Any,
        *,
        w_proj: Any = None,
        y0: Any = None,
        c0: Any = None,
        mask: Any = None,
        lengths: Any = None,
        start: int = 0,
        step: int = 1,
        gate_order: str = "gifo",
        training: bool = True,
    ) -> LstmOutputs:
        """As `lstm2`, but backward recomputes the gates, so that next to nothing is kept.

        `x` is (T, B, I), and `w` is (I+H, 4H): the input weights above the recurrent ones.
        """
        values, framework = locals().copy(), self.framework
        width = framework.extent(framework.convert(_FORWARD.inputs["x"], x), 2)
        w = framework.convert(_FORWARD.inputs["w"], w)
        return self._run("lowmem", values | {"z": x, "w_in": w[:width], "w": w[width:]})
