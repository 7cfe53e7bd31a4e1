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
from nativeops._core.calls import Values
from nativeops._core.descriptions import Entry
from nativeops._core.packing import pack
from nativeops._front.lstm import BACKWARD, FORWARD, PRECISIONS, WEIGHTS
from nativeops.torch._operator import Operator, kept
from nativeops.torch._place import TorchPlace, laid_out_like

_ALIGNMENT = 64


def _shaped_like(output: str) -> set[str]:
    arguments = FORWARD.inputs | FORWARD.outputs | BACKWARD.inputs | BACKWARD.outputs
    return {name for name, each in arguments.items() if each.shape == arguments[output].shape}


_STACKED = _shaped_like("y_final") | _shaped_like("c_final") | {"saved"}
_SIDE_BY_SIDE = _shaped_like("y")
_PER_DIRECTION = {n: f"{n}_reverse" for n in (*WEIGHTS, "packed", *(f"d_{w}" for w in WEIGHTS))}


def no_gradient(precision: str) -> RuntimeError:
    """The error for training with weights that serve inference only."""
    return RuntimeError(
        f"this LSTM runs on {precision} weights that are packed for inference, and has no "
        "gradient: train the original. To train only what follows it, run it under torch.no_grad()"
    )


def saved_bytes(frames: Any, batch: Any, cells: Any, variant: str, start: int, step: int) -> Any:
    """The size of `saved` in training. C's own query cannot take symbolic extents."""
    visited = torch.sym_max((frames - max(start, 0) - 1) // abs(step) + 1, 0)
    floats = 5 * visited
    if variant != "lstm2":  # these keep the cell state once in each block of frames
        block = 64 if batch < 16 else 32 if batch < 64 else 16
        floats = (visited + block - 1) // block + (4 * visited if variant == "generic" else 0)
    return 64 + 4 * batch * cells * floats


def _new_outputs(x: Tensor, count: int, cells: int, outputs: int) -> Values:
    frames, batch, _ = x.shape
    return {
        "y": x.new_empty(frames, batch, count * outputs),
        "y_final": x.new_empty(count, batch, outputs),
        "c_final": x.new_empty(count, batch, cells),
    }


def _by_direction(values: Values, count: int) -> list[Values]:
    """Each direction's share of the values that are present."""
    present = {name: value for name, value in values.items() if value is not None}
    reverse = {name: present.pop(own, None) for name, own in _PER_DIRECTION.items()}
    shares = [present] if count == 1 else [present, present.copy()]
    for name in (_STACKED | _SIDE_BY_SIDE) & present.keys():
        parts = values[name].unbind() if name in _STACKED else values[name].tensor_split(count, -1)
        for share, part in zip(shares, parts, strict=True):
            share[name] = part
    for share in shares[1:]:
        for name, own in reverse.items():
            share.pop(name, None)
            if own is not None:
                share[name] = own
    return shares


def _directions(
    values: Values, outputs: Values, count: int, place: TorchPlace
) -> list[tuple[Values, Values]]:
    """Each direction's values and outputs."""
    if count == 1 and not calls.is_recording():
        return [(values, outputs)]  # the extension skips their first axis, of extent 1
    shares = _by_direction(values, count)
    for share in shares[1:]:
        share["step"] *= -1
    for name in ("z", "x", "mask", "lengths") if place.gpu >= 0 else ():  # uploaded once for both
        if name in shares[0]:
            fitted = place.fitted(FORWARD.inputs[name], values[name])
            shares = [share | {name: fitted} for share in shares]
    return list(zip(shares, _by_direction(outputs, count), strict=True))


def _run(entry: Entry, place: TorchPlace, directions: list[tuple[Values, Values]]) -> None:
    """Two directions go into one call, so that on a GPU they share their launches."""
    if len(directions) > 1 and not calls.is_recording():
        calls.run_unobserved(entry, place, *directions[0], *directions[1])
    else:
        for values, outputs in directions:
            calls.run(entry, place, values, outputs)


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
    reads_the_host = False

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        x, (outputs, gates) = given["input"], given["w"].shape
        count, size = 1 if given["w_reverse"] is None else 2, 0
        if given["training"]:
            options = given["variant"], given["start"], given["step"]
            size = saved_bytes(x.shape[0], x.shape[1], gates // 4, *options)
            size = (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        saved = x.new_empty(count, size, dtype=torch.uint8)
        return _new_outputs(x, count, gates // 4, outputs) | {"saved": saved}

    def compute(self, given: Values, place: TorchPlace) -> Values:
        results = self.allocate(given, place)
        outputs = results.copy()
        if not given["training"]:
            del outputs["saved"]
        place.check_lengths("lengths", given["lengths"], given["input"].shape[0])
        given["z" if given["w_in"] is None else "x"] = given["input"]
        precision = "float32"
        if given["variant"] in PRECISIONS:
            precision, given["variant"] = given["variant"], "lstm2"
        directions = _directions(given, outputs, results["saved"].shape[0], place)
        for values, _ in directions:
            if values.get("packed") is not None:
                values["packed"] = _in_todays_format(values, place, precision)
                values["sources"] = {n: values.pop(n, None) for n in WEIGHTS}
                values["sources"]["precision"] = precision
        _run(FORWARD, place, directions)
        return results

    def request(self, given: Values, is_direct: bool) -> None:
        given["training"] = given["variant"] not in PRECISIONS

    def keep(self, ctx: Any, given: Values, outputs: Values) -> None:
        # Backward does not read z, so it is kept only while recording. It is not among the saved
        # tensors, since checkpointing needs the same ones whenever it runs forward.
        ctx.z = None
        if given["training"] and given["w_in"] is None:
            ctx.z = given["input"].detach() if calls.is_recording() else None
            given["input"] = given["input"].new_empty(0)
        given |= {"y": outputs["y"], "saved": outputs["saved"]}
        super().keep(ctx, given | {"packed": None, "packed_reverse": None}, outputs)

    def differentiate(self, ctx: Any, gradients: Values, needed: list[str]) -> Values:
        given = kept(ctx)
        if not given["training"] and given["variant"] not in PRECISIONS:  # as in a stored graph
            given["training"] = True
            given["saved"] = self(**given)["saved"]
        given |= gradients | {"wanted": sum(1 << self.names.index(name) for name in needed)}
        assert self.gradient
        return self.gradient(**given if ctx.z is None else given | {"input": ctx.z})


class _Backward(Operator):
    """Bit k of `wanted` asks for the gradient of argument k."""

    reads_the_host = False

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        outputs = {}
        for index, name in enumerate(self.outputs):
            like = given[self.names[index]]
            if like is not None and given["wanted"] >> index & 1:
                if name == "d_input" and given["w_in"] is None:  # z may be absent
                    outputs[name] = like.new_empty(*given["y"].shape[:2], given["w"].shape[1])
                else:
                    outputs[name] = laid_out_like(like, like.shape, like.dtype)
        return outputs

    def compute(self, given: Values, place: TorchPlace) -> Values:
        if given["variant"] in PRECISIONS:
            raise no_gradient(given["variant"])
        results, name = self.allocate(given, place), "z" if given["w_in"] is None else "x"
        given[name] = given["input"] if given["input"].dim() > 1 else None
        outputs = results.copy()
        d_input = outputs.pop("d_input", None)
        directions = _directions(given, outputs, given["saved"].shape[0], place)
        for index, (values, own) in enumerate(directions):
            if d_input is not None:
                own[f"d_{name}"] = torch.empty_like(d_input) if index else d_input
            if given[name] is not None:
                values["sources"] = {key: values.get(key) for key in ("z", "c0")}
        _run(BACKWARD, place, directions)
        if len(directions) > 1 and d_input is not None:
            d_input += directions[1][1][f"d_{name}"]
        return results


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
        count = 1 if given["packed_reverse"] is None else 2
        return _new_outputs(given["input"], count, given["cells"], given["outputs"])

    def compute(self, given: Values, place: TorchPlace) -> Values:
        outputs = self.allocate(given, place)
        given |= {"x": given["input"], "gate_order": "ifgo", "step": 1}
        _run(FORWARD, place, _directions(given, outputs, len(outputs["y_final"]), place))
        return outputs

    def differentiate(self, ctx: Any, gradients: Values, needed: list[str]) -> Values:
        given, incoming = kept(ctx), [each for each in gradients.values() if each is not None]
        assert self.gradient
        return {f"d_{n}": self.gradient(like=given[n], incoming=incoming[0])["d"] for n in needed}


class _NoGradient(Operator):
    """Fails when it runs. The compiler traces backward even if nobody is going to call it."""

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        return {"d": torch.empty_like(given["like"]), "unused": given["like"].new_empty(0)}

    def compute(
        self,
        given: Values,
        place: TorchPlace,
    ) -> Values:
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
