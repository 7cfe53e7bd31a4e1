"""The operators of one LSTM layer, whose one or two directions write halves of one output.

`input` is x where there is a w_in, and otherwise z. States and `saved` have the direction as their
first axis. The second direction runs at -step, with the weights named *_reverse.
"""

from collections.abc import Iterator
from typing import Any

import torch

from nativeops._core import calls
from nativeops._core.descriptions import ENTRIES
from nativeops._ops.packed import WEIGHTS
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


_STACKED, _SIDE_BY_SIDE = _shaped_like("y_final") | {"saved"}, _shaped_like("y")


def _count(given: Values) -> int:
    return 1 if given["w_reverse"] is None else 2


def _input_name(given: Values) -> str:
    return "z" if given["w_in"] is None else "x"


def _share(values: Values, direction: int, count: int) -> Values:
    """One direction's share of the values that are present."""
    share = {}
    for name, whole in values.items():
        value = values.get(f"{name}_reverse", whole) if direction else whole
        if value is None or name.endswith("_reverse"):
            continue
        if name in _STACKED:
            value = value[direction]
        elif count > 1 and name in _SIDE_BY_SIDE:
            value = value.tensor_split(count, -1)[direction]
        share[name] = -value if direction and name == "step" else value
    return share


def _directions(given: Values, outputs: Values) -> Iterator[tuple[Values, Values]]:
    """Each direction's inputs and outputs."""
    count = _count(given)
    for direction in range(count):
        yield _share(given, direction, count), _share(outputs, direction, count)


def _in_common(given: Values, place: TorchPlace) -> Values:
    """`given` under C's names, with what both directions read converted once."""
    values: Values = given | {
        _input_name(given): given["input"] if given["input"].dim() > 1 else None
    }
    for name in ("z", "x", "mask", "lengths"):
        if values.get(name) is not None:
            values[name] = place.convert(FORWARD.inputs[name], values[name])
    return values


class _Forward(Operator):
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
            outputs = outputs | {"saved": None}
        elif outputs["saved"].numel() <= _CLEARED_BYTES:
            outputs["saved"].zero_()
        place.check_lengths("lengths", given["lengths"], len(given["input"]))
        for values, results in _directions(_in_common(given, place), outputs):
            sources = {n: values.pop(n, None) for n in WEIGHTS} if "packed" in values else None
            calls.call(FORWARD, place, values, results, sources=sources)

    def request(self, given: Values) -> None:
        given["training"] = True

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
        return _LSTM_BACKWARD(**given if ctx.z is None else given | {"input": ctx.z})


class _Backward(Operator):
    """Bit k of `wanted` asks for the gradient of argument k."""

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
        d_input = outputs.get("d_input")
        for direction, (values, results) in enumerate(
            _directions(_in_common(given, place), outputs)
        ):
            if (part := results.pop("d_input", None)) is not None:
                if direction:
                    advise_huge_pages(part := torch.empty_like(part))
                results[f"d_{_input_name(given)}"] = part
            complete = "z" in values or "x" in values
            sources = {name: values.get(name) for name in ("z", "c0")} if complete else None
            calls.call(_BACKWARD, place, values, results, sources=sources)
            if direction and d_input is not None:
                d_input += part


_ARGUMENTS = (
    "Tensor input, Tensor? y0, Tensor? c0, Tensor w, Tensor? w_in, Tensor? b, Tensor? w_reverse, "
    "Tensor? w_in_reverse, Tensor? b_reverse, Tensor? packed, Tensor? packed_reverse, "
    "Tensor? mask, Tensor? lengths, str variant, str gate_order, int start, int step, bool training"
)
_LSTM_BACKWARD = _Backward(
    "lstm_backward",
    f"lstm_backward({_ARGUMENTS}, Tensor y, Tensor saved, Tensor? d_y, Tensor? d_y_final, "
    "Tensor? d_c_final, int wanted)",
    "d_input d_y0 d_c0 d_w d_w_in d_b d_w_reverse d_w_in_reverse d_b_reverse",
)
LSTM = _Forward("lstm_forward", f"lstm({_ARGUMENTS})", "y y_final c_final saved", _LSTM_BACKWARD)
