"""A shortcut for one direction of an LSTM in inference.

A decoder makes one call for each frame, and an operator's bookkeeping takes longer than a frame.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from nativeops._core.calls import Values, is_recording, run
from nativeops._front.lstm import FORWARD
from nativeops.torch._place import place_of
from nativeops.torch._private import is_profiling
from nativeops.torch._watchers import is_plain, is_transformed, is_watched

State: TypeAlias = tuple[Tensor, Tensor]

_PLAIN_OR_ABSENT = {Tensor, torch.nn.Parameter, type(None)}


def needs_no_operator(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a call is on plain tensors that need no gradient, and nobody is watching it."""
    if is_watched() or is_transformed() or is_profiling() or is_recording():
        return False
    if not (is_plain(x) and _PLAIN_OR_ABSENT.issuperset(map(type, others))):
        return False
    return not torch.is_grad_enabled() or not any(
        t is not None and t.requires_grad for t in (x, *others)
    )


def infer(x: Tensor, values: Values, cells: int, outputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """y, y_final and c_final as the operator gives them, for values under C's names."""
    frames, batch, _ = x.shape
    y = x.new_empty(frames, batch, outputs)
    h, c = x.new_empty(1, batch, outputs), x.new_empty(1, batch, cells)
    run(FORWARD, place_of(x), values, {"y": y, "y_final": h, "c_final": c})
    return y, h, c


# These two take unchecked arguments. They give None for any that need a conversion or an error.


def infer_frame(values: Values, cells: int) -> State | None:
    """A cell's h and c."""
    x, y0, c0 = values["x"], values["y0"], values["c0"]
    shape = (*x.shape[:-1], cells)
    if x.dtype is not torch.float32 or x.dim() not in (1, 2):
        return None
    if y0 is not None and not y0.shape == c0.shape == shape:
        return None
    h, c = x.new_empty(*shape), x.new_empty(*shape)
    try:
        run(FORWARD, place_of(x), values, {"y": h, "c_final": c})  # one frame's output is its h
    except (TypeError, ValueError):
        return None
    return h, c


def infer_layers(
    x: Tensor, y0: Any, c0: Any, layers: list[Values], cells: int, outputs: int
) -> tuple[Tensor, State] | None:
    """A module's results, from each layer's weights."""
    if x.dtype is not torch.float32 or x.dim() != 3:
        return None
    (frames, batch, _), count, place = x.shape, len(layers), place_of(x)
    if y0 is not None and (y0.shape, c0.shape) != ((count, batch, outputs), (count, batch, cells)):
        return None
    h, c = x.new_empty(count, batch, outputs), x.new_empty(count, batch, cells)
    for layer, values in enumerate(layers):
        state = y0, c0, h, c
        own = state if count == 1 else [each if each is None else each[layer] for each in state]
        values["x"], values["y0"], values["c0"] = x, own[0], own[1]
        x = x.new_empty(frames, batch, outputs)
        try:
            run(FORWARD, place, values, {"y": x, "y_final": own[2], "c_final": own[3]})
        except (TypeError, ValueError):
            return None
    return x, (h, c)
