"""The derivative of a loss, whose forward call computes the gradient for a d_loss of ones."""

import math
from typing import Any

import torch
from torch import Tensor

from nativeops._core.calls import execute, is_recording
from nativeops._core.context import is_checked
from nativeops._core.descriptions import ENTRIES
from nativeops.torch._operator import Operator, Values, in_transform, kept
from nativeops.torch._place import TorchPlace


class Loss(Operator):
    """An operator that takes `scores` and the flag `gradient`, and gives loss and d_scores."""

    def request(self, given: Values, is_direct: bool) -> None:
        scores, weights = given["scores"], given.get("weights")
        # Edge counts are summed over sequences, each times its d_loss, so they wait for backward.
        given["gradient"] = weights is None or not weights.requires_grad
        if in_transform():  # its backward is itself tracked, so it has to call the operator
            given["gradient"] = False
        # A rounded gradient serves only a d_loss of ones, which a GPU or a tracer cannot tell.
        if self.rounds_gradient(given) and not (is_direct and scores.is_cpu):
            given["gradient"] = False

    def keep(self, ctx: Any, given: Values, outputs: Values) -> None:
        ctx.token = given.get("fsa")  # keeps the Fsa alive, as a saved-tensor hook's copy does not
        ctx.mark_non_differentiable(*[each for name, each in outputs.items() if name != "loss"])
        # As a saved tensor, autograd would have to copy it.
        ctx.held = [outputs["d_scores"]] if given["gradient"] else []
        super().keep(ctx, given, outputs)

    def differentiate(self, ctx: Any, gradients: Values, needed: list[str]) -> Values:
        d_loss = gradients["d_loss"]
        if d_loss is None:
            return zero_gradients(ctx, needed)
        if "weights" not in needed and (d_scores := _take(ctx, d_loss)) is not None:
            return {"d_scores": d_scores}  # autograd rounds it to the dtype of the scores
        assert self.gradient
        flags = {"gradient": "scores" in needed, "weight_gradient": "weights" in needed}
        return self.gradient(**kept(ctx) | flags | {"d_loss": d_loss})


def zero_gradients(ctx: Any, needed: list[str]) -> Values:
    """For a loss whose own gradient is undefined. A hook on an input expects a tensor."""
    return {
        f"d_{name}": torch.zeros_like(each) for name, each in kept(ctx).items() if name in needed
    }


def zeroed_infinity(loss: Tensor) -> Tensor:
    """The losses, with 0 for the sequences that have no path."""
    return loss.masked_fill(loss == math.inf, 0)


def _stands_for_many(d_loss: Tensor) -> bool:
    """Whether d_loss is batched, or a tracer is watching whose graph has to serve every value."""
    return bool(
        type(d_loss) is not Tensor
        or not torch._C._has_storage(d_loss)
        or torch._C._len_torch_dispatch_stack()
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        or torch._C._get_tracing_state() is not None
    )


def _take(ctx: Any, d_loss: Tensor) -> Tensor | None:
    """The held gradient for `d_loss`, or None if the gradient operator has to compute it.

    The tensor is handed over, not shared: it is scaled in place, becomes a .grad as it is, and may
    be added to. That is why a second backward, with retain_graph, finds nothing here.
    """
    if not ctx.held or torch.is_grad_enabled():
        return None
    is_rounded = ctx.held[0].dtype is not torch.float32
    is_batch_major = ctx.held[0].dim() == 4  # a transducer's
    if _stands_for_many(d_loss):
        factor = d_loss[:, None, None, None] if is_batch_major else d_loss[:, None]
        return None if is_rounded else scaled(ctx.held[0], factor)
    d_scores: Tensor = ctx.held.pop()
    if is_checked() or is_recording():  # they are to see d_loss, and the call of backward
        return None
    if d_scores.is_cpu and set(d_loss.tolist()) <= {1}:  # on a GPU, the kernel finds that out
        return d_scores
    if is_rounded:
        return None
    rows = d_scores.flatten(1, 2).transpose(0, 1) if is_batch_major else d_scores
    tensors = {"unscaled": rows, "d_loss": d_loss, "d_scores": rows}
    execute(ENTRIES["scale_gradient"], TorchPlace(d_scores.device), tensors, {})
    return d_scores


def scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """scale_gradient in PyTorch's own operations: zero times NaN or infinity is zero."""
    return (gradient * factor).masked_fill((gradient == 0) | (factor == 0), 0)
