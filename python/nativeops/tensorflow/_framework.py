"""Shows TensorFlow's tensors and ops to the shared functions."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nativeops._ops.automata import Status
from nativeops._ops.fsa import FIELDS, Fsa, checked_fsa
from nativeops._traced.framework import BOUNDS, Framework, Node, Values
from nativeops.tensorflow._ops import OPS, apply, refuse_xla


class FsaTensors(NamedTuple):
    """The arrays of an `Fsa` as tensors, which a tf.function takes without tracing anew.

    They may come from tf.data, or be computed in the graph. `weights` and `final_weights` get
    gradients.
    """

    edges: Any
    weights: Any
    start_end_states: Any
    final_states: Any = ()  # for none, since an input_signature cannot hold None
    final_weights: Any = ()

    @classmethod
    def of(cls, fsa: Fsa) -> "FsaTensors":
        """The arrays of an `Fsa`."""
        arrays = checked_fsa(fsa)._arrays().values()
        return cls(*(() if each is None else tf.constant(each) for each in arrays))


class _TensorFlow(Framework):
    where = staticmethod(tf.where)
    equal = staticmethod(tf.equal)
    cast = staticmethod(tf.cast)
    clip = staticmethod(tf.clip_by_value)
    sum = staticmethod(tf.reduce_sum)
    stop_gradient = staticmethod(tf.stop_gradient)

    def tensor(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def is_tensor(self, value: Any) -> bool:
        # A Keras variable has only the method.
        return any(tf.is_tensor(v) or hasattr(v, "__tf_tensor__") for v in tf.nest.flatten(value))

    def layout(self, tensor: Any) -> tuple[np.dtype[Any], int | None]:
        return np.dtype(tensor.dtype.as_numpy_dtype), tensor.shape.rank

    def extent(self, tensor: Any, axis: int) -> Any:
        known = tf.compat.dimension_value(tensor.shape[axis]) if tensor.shape.rank else None
        return tf.shape(tensor)[axis] if known is None else known

    def _prepared(self, fsa: Fsa | FsaTensors) -> Values:
        refuse_xla()
        arrays = {}
        for name in FIELDS:
            value, holds = getattr(fsa, name), "floats" if name.endswith("weights") else "integers"
            if name.startswith("final"):
                is_absent = value is None or (isinstance(value, tuple) and not value)
                arrays[name] = [] if is_absent else [self.numbers(name, value, holds)]
            else:
                arrays[name] = self.numbers(name, value, holds)
        if arrays["final_weights"] and not arrays["final_states"]:
            raise ValueError("final_weights goes with final_states, which is absent")
        buffer, bounds = OPS.nativeops_prepare_fsa(**arrays)
        return {"fsa.buffer": buffer, **dict(zip(BOUNDS, tf.unstack(bounds), strict=True))}

    def automata(self, fsa: Any) -> Values:
        if isinstance(fsa, Fsa):
            return self._prepared(fsa)
        if not isinstance(fsa, FsaTensors):
            raise TypeError(f"fsa must be an Fsa or FsaTensors, got {type(fsa).__name__}")
        return self._prepared(fsa) | {"weights": self.numbers("weights", fsa.weights, "floats")}

    def full_sum(self, values: Values, outputs: Iterable[str]) -> Values:
        """Gives `final_weights` its gradient, for which C has no output.

        Each final state gets a shift that is 0, but has its weight's derivative. An edge pays the
        shift of the state that it enters, and gets back that of the state that it leaves. So a path
        pays that of its last state less that of the start, which the loss then adds again.
        """
        fsa = values["fsa"]
        if not (isinstance(fsa, FsaTensors) and self.is_tensor(fsa.final_weights)):
            return super().full_sum(values, outputs)
        made = self.automata(fsa)
        costs = self.numbers("final_weights", fsa.final_weights, "floats")
        finals = self.numbers("final_states", fsa.final_states, "integers")
        order = tf.argsort(finals)
        shifts = tf.where(tf.math.is_finite(costs), costs - tf.stop_gradient(costs), 0.0)
        shifts = tf.concat([tf.gather(shifts, order), [0.0]], 0)
        finals = tf.gather(finals, order)

        def shift_of(states: Any) -> Any:
            first, end = (tf.searchsorted(finals, states, side) for side in ("left", "right"))
            return tf.gather(shifts, tf.where(first < end, first, tf.size(finals)))

        edges = self.numbers("edges", fsa.edges, "integers")
        given = made["weights"] if values["weights"] is None else values["weights"]
        weights = self.numbers("weights", given, "floats") + shift_of(edges[1]) - shift_of(edges[0])
        out = self.call("full_sum", values | {"weights": weights}, outputs, made)
        starts = self.numbers("start_end_states", fsa.start_end_states, "integers")[0]
        has_path = tf.equal(out["status"], Status.OK)
        return out | {"loss": out["loss"] + tf.where(has_path, shift_of(starts), 0.0)}

    def edge_list(self, edges: Any, weights: Any, start_end_states: Any, am_scores: Any) -> Values:
        return self._prepared(FsaTensors(edges, weights, start_end_states))

    def apply(self, node: Node, tensors: Values) -> Values:
        return apply(node, tensors)


TENSORFLOW = _TensorFlow()
