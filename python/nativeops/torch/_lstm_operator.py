"""The operators of one LSTM layer, whose one or two directions write halves of one output.

`input` is x where there is a w_in, and otherwise z. States and `saved` have the direction as their
first axis. The second direction runs at -step, with the weights named *_reverse.

In place of a variant, `variant` may be the precision of `packed`. Such a call keeps nothing, and
its backward is an error.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from nativeops._core import calls
from nativeops._core.descriptions import ENTRIES
from nativeops._ops.packed import PRECISIONS, WEIGHTS, pack
from nativeops.torch._operator import Operator, Values, kept
from nativeops.torch._place import TorchPlace, advise_huge_pages

FORWARD, _BACKWARD = ENTRIES["lstm_forward"], ENTRIES["lstm_backward"]
_ALIGNMENT = 64
# The kernels leave the rows of padded frames in `saved` unwritten. Clearing a buffer this small
# costs next to nothing, and lets tools that compare two runs' outputs, such as opcheck, work.
_CLEARED_BYTES = 256 << 10


def _shaped_like(output: str) -> set[str]:
    arguments = FORWARD.inputs | FORWARD.outputs | _BACKWARD.inputs | _BACKWARD.outputs
    return {name for name, each in arguments.items() if each.shape == arguments[output].shape}


_STACKED = _shaped_like("y_final") | _shaped_like("c_final") | {"saved"}
_SIDE_BY_SIDE = _shaped_like("y")
_PER_DIRECTION = (*WEIGHTS, "packed", *(f"d_{name}" for name in WEIGHTS))


def no_gradient(precision: str) -> RuntimeError:
    """The error for training with weights that serve inference only."""
    return RuntimeError(
        f"this LSTM runs on {precision} weights that are packed for inference, and has no "
        "gradient: train the original. To train only what follows it, run it under torch.no_grad()"
    )


def _count(given: Values) -> int:
    return 1 if given["w_reverse"] is None else 2


def _input_name(given: Values) -> str:
    return "z" if given["w_in"] is None else "x"


def _share(values: Values, direction: int, count: int) -> Values:
    """One direction's share of values that are all present."""
    share = dict(values)
    for name in _STACKED & values.keys():
        share[name] = values[name][direction]
    if count > 1:
        for name in _SIDE_BY_SIDE & values.keys():
            share[name] = values[name].tensor_split(count, -1)[direction]
        for name in [name for name in values if name.endswith("_reverse")]:
            del share[name]
        for name in _PER_DIRECTION if direction else ():
            share.pop(name, None)
            if (own := values.get(name + "_reverse")) is not None:
                share[name] = own
    return share


def _directions(given: Values, place: TorchPlace, outputs: Values) -> list[tuple[Values, Values]]:
    """Each direction's inputs and outputs, under C's names."""
    values = {name: value for name, value in given.items() if value is not None}
    if given["input"].dim() > 1:
        values[_input_name(given)] = given["input"]
    if _count(given) == 1:
        return [(_share(values, 0, 1), _share(outputs, 0, 1))]
    for name in values.keys() & {"z", "x", "mask", "lengths"}:  # converted once for both
        values[name] = place.convert(FORWARD.inputs[name], values[name])
    both = [(_share(values, direction, 2), _share(outputs, direction, 2)) for direction in (0, 1)]
    both[1][0]["step"] *= -1
    return both


def _in_todays_format(values: Values, place: TorchPlace, precision: str) -> Tensor:
    """A stored graph may hold `packed` in a layout that served one CPU. It has the weights too."""
    packed: Any = values["packed"]
    if ctypes.string_at(packed.data_ptr(), min(packed.numel(), 8)) != b"NOPSPCK4":
        return values["packed"]  # type: ignore[no-any-return]
    if not hasattr(packed, "repacked"):
        weights = {name: values.get(name) for name in WEIGHTS}
        packed.repacked = pack(place, weights, values["gate_order"], precision)
    return packed.repacked  # type: ignore[no-any-return]


class _Forward(Operator):
    reads_the_host, has_plans = False, True

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        count, outputs = _count(given), {}
        extents = FORWARD.extents({_input_name(given): given["input"], "w": given["w"]})
        size = 0
        if given["training"]:
            variant = FORWARD.inputs["variant"].choices[given["variant"]]
            size = FORWARD.saved_bytes(given | extents | {"variant": variant}, torch.sym_max)
        for name, argument in FORWARD.outputs.items():
            shape = argument.shape_from(extents) or [
                (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
            ]
            shape = [count, *shape] if name in _STACKED else [*shape[:-1], count * shape[-1]]
            outputs[name] = place.empty(argument, shape, None)
        return outputs

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        if not given["training"]:
            outputs = {name: each for name, each in outputs.items() if name != "saved"}
        elif outputs["saved"].numel() <= _CLEARED_BYTES:
            outputs["saved"].zero_()
        place.check_lengths("lengths", given["lengths"], len(given["input"]))
        directions, precision = [], "float32"
        if given["variant"] in PRECISIONS:
            precision, given["variant"] = given["variant"], "lstm2"
        for values, results in _directions(given, place, outputs):
            sources = None
            if "packed" in values:
                values["packed"] = _in_todays_format(values, place, precision)
                sources = {n: values.pop(n, None) for n in WEIGHTS} | {"precision": precision}
            directions.append(calls.Direction(values, results, sources))
        calls.call_directions(FORWARD, place, directions)

    def request(self, given: Values, is_direct: bool) -> None:
        given["training"] = given["variant"] not in PRECISIONS

    def keep(self, ctx: Any, given: Values, outputs: Values) -> None:
        # Backward does not read z, so it is kept only while recording. It is not among the saved
        # tensors, since checkpointing needs the same ones whenever it runs forward.
        ctx.z = None
        if given["w_in"] is None:
            ctx.z = given["input"].detach() if calls.is_recording() else None
            given["input"] = given["input"].new_empty(0)
        read = {name: output for name, output in outputs.items() if name in _BACKWARD.inputs}
        super().keep(ctx, given | read | {"packed": None, "packed_reverse": None}, outputs)

    def differentiate(self, ctx: Any, gradients: Values, needed: list[str]) -> Values:
        given = kept(ctx) | gradients | {"wanted": sum(1 << self.names.index(n) for n in needed)}
        assert self.gradient
        return self.gradient(**given if ctx.z is None else given | {"input": ctx.z})


class _Backward(Operator):
    """Bit k of `wanted` asks for the gradient of argument k."""

    reads_the_host, has_plans = False, True

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        outputs = {}
        for index, name in enumerate(self.outputs):
            like = given[self.names[index]]
            if like is not None and given["wanted"] >> index & 1:
                if name == "d_input" and given["w_in"] is None:  # z is absent
                    inputs = {"y": given["y"], "w": given["w"]}
                    outputs[name] = calls.outputs_for(_BACKWARD, place, ["d_z"], inputs)["d_z"]
                else:
                    outputs[name] = place.gradient_for(like, like.shape, like.dtype)
        return outputs

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        if given["variant"] in PRECISIONS:
            raise no_gradient(given["variant"])
        directions: list[calls.Direction] = []
        name = f"d_{_input_name(given)}"
        for values, results in _directions(given, place, outputs):
            if "d_input" in results:
                d_input = results.pop("d_input")
                results[name] = torch.empty_like(d_input) if directions else d_input
                advise_huge_pages(results[name])
            complete = "z" in values or "x" in values
            sources = {key: values.get(key) for key in ("z", "c0")} if complete else None
            directions.append(calls.Direction(values, results, sources))
        calls.call_directions(_BACKWARD, place, directions)
        if len(directions) > 1 and "d_input" in outputs:
            outputs["d_input"] += directions[1].outputs[name]


def _define(name: str, differentiable: str) -> Operator:
    """An operator and its backward. Each of the leading arguments has a gradient."""
    arguments = (
        f"{differentiable}, Tensor? packed, Tensor? packed_reverse, Tensor? mask, Tensor? lengths, "
        "str variant, str gate_order, int start, int step, bool training"
    )
    backward = _Backward(
        "lstm_backward",
        f"{name}_backward({arguments}, Tensor y, Tensor saved, Tensor? d_y, Tensor? d_y_final, "
        "Tensor? d_c_final, int wanted)",
        " ".join("d_" + each.split()[1] for each in differentiable.split(",")),
    )
    return _Forward("lstm_forward", f"{name}({arguments})", "y y_final c_final saved", backward)


_PLAIN = (
    "Tensor input, Tensor? y0, Tensor? c0, Tensor w, Tensor? w_in, Tensor? b, Tensor? w_reverse, "
    "Tensor? w_in_reverse, Tensor? b_reverse"
)
LSTM = _define("lstm", _PLAIN)
# An operator of its own, since stored graphs unpack lstm_backward's outputs by their number.
PROJECTED_LSTM = _define("projected_lstm", f"{_PLAIN}, Tensor w_proj, Tensor? w_proj_reverse")


class _Packed(Operator):
    """A layer of a quantised module, which has no plain weights. `outputs` is P."""

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        x, count = given["input"], 1 if given["packed_reverse"] is None else 2
        return {
            "y": x.new_empty(x.shape[0], x.shape[1], count * given["outputs"]),
            "y_final": x.new_empty(count, x.shape[1], given["outputs"]),
            "c_final": x.new_empty(count, x.shape[1], given["cells"]),
        }

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        values = {name: value for name, value in given.items() if value is not None}
        values |= {"x": given["input"], "gate_order": "ifgo"}
        count = len(outputs["y_final"])
        for direction in range(count):
            share = _share(values, direction, count) | {"step": -1 if direction else 1}
            calls.call(FORWARD, place, share, _share(outputs, direction, count))

    def differentiate(self, ctx: Any, gradients: Values, needed: list[str]) -> Values:
        given, incoming = kept(ctx), [each for each in gradients.values() if each is not None]
        assert self.gradient
        return {f"d_{n}": self.gradient(like=given[n], incoming=incoming[0])["d"] for n in needed}


class _NoGradient(Operator):
    """Fails when it runs. The compiler traces backward even if nobody is going to call it."""

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        return {"d": torch.empty_like(given["like"]), "unused": given["like"].new_empty(0)}

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        raise no_gradient("quantised")


PACKED_LSTM = _Packed(
    "lstm_forward",
    "packed_lstm(Tensor input, Tensor? y0, Tensor? c0, Tensor packed, Tensor? b, "
    "Tensor? packed_reverse, Tensor? b_reverse, Tensor? lengths, int cells, int outputs)",
    "y y_final c_final",
    _NoGradient(
        "lstm_backward", "no_gradient(Tensor like, Tensor incoming, bool flag)", "d unused"
    ),
)
