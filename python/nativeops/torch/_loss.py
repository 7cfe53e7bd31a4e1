"""What the losses' operators share. Forward computes the gradient for a d_loss of ones."""

import math
from typing import Any

import torch
from torch import Tensor

from nativeops._core.calls import Values, is_recording, run_unobserved
from nativeops._core.descriptions import ENTRIES
from nativeops._core.settings import is_checked
from nativeops.torch._operator import Operator, kept
from nativeops.torch._place import TorchPlace, holds_its_values, place_of
from nativeops.torch._watchers import is_plain, is_transformed, is_watched


class Reducing(Operator):
    """Takes the flags `zero_infinity` and `summed`, with which the loss is the batch's sum."""

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        outputs = super().allocate(given, place)
        return outputs | {"loss": outputs["loss"].new_empty(())} if given["summed"] else outputs

    def shares(self, given: Values, place: TorchPlace) -> Tensor | None:
        """Each sequence's factor in a mean.

        The mean is then a sum, whose backward passes a one, so that the gradient needs no scaling.
        """
        return None

    def compute(self, given: Values, place: TorchPlace) -> Values:
        shares, d_loss = self.shares(given, place), given["d_loss"]
        if shares is not None:
            given["d_loss"] = shares if d_loss is None else shares * d_loss
        elif given["summed"] and d_loss is not None:
            given["d_loss"] = d_loss.expand(self.entry.extents(given)["B"])
        outputs = super().compute(given, place)
        if shares is not None:
            outputs["loss"] *= shares
        if given["zero_infinity"]:
            outputs["loss"].masked_fill_(outputs["loss"] == math.inf, 0)
        if given["summed"]:
            outputs["loss"] = outputs["loss"].sum()
        return outputs


class Loss(Operator):
    """An operator that takes `scores` and the flag `gradient`, and gives loss and d_scores."""

    def request(self, given: Values, is_direct: bool) -> None:
        scores, weights = given["scores"], given.get("weights")
        # Edge counts are summed over sequences, each times its d_loss, so they wait for backward.
        given["gradient"] = weights is None or not weights.requires_grad
        if is_transformed():  # its backward is itself tracked, so it has to call the operator
            given["gradient"] = False
        # A rounded gradient serves only a d_loss of ones, which a GPU or a tracer cannot tell.
        if self.rounds_gradient(given) and not (is_direct and scores.is_cpu):
            given["gradient"] = False

    def keep(self, ctx: Any, given: Values, outputs: Values) -> None:
        ctx.token = given.get("fsa")  # keeps the Fsa alive, as a saved-tensor hook's copy does not
        # As a saved tensor, autograd would have to copy it.
        ctx.held = [outputs["d_scores"]] if given["gradient"] else []
        if ctx.is_direct:  # the caller has no use for it
            outputs.pop("d_scores", None)
        ctx.mark_non_differentiable(*[each for name, each in outputs.items() if name != "loss"])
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


def must_recompute() -> bool:
    """Whether backward has to call C: under create_graph, in the checked mode, or to record it."""
    return torch.is_grad_enabled() or is_checked() or is_recording()


def _take(ctx: Any, d_loss: Tensor) -> Tensor | None:
    """The held gradient for `d_loss`, or None if the gradient operator has to compute it.

    The tensor is handed over, not shared: it is scaled in place, becomes a .grad as it is, and may
    be added to. That is why a second backward, with retain_graph, finds nothing here.
    """
    if not ctx.held or must_recompute():
        return None
    is_rounded = ctx.held[0].dtype is not torch.float32
    is_batch_major = ctx.held[0].dim() == 4  # a transducer's
    # A batched d_loss has no one value, and a traced graph has to serve every value.
    if not (ctx.is_direct and is_plain(d_loss)) or is_watched():
        factor = d_loss[..., None, None, None] if is_batch_major else d_loss[..., None]
        return None if is_rounded else scaled(ctx.held[0], factor)
    d_scores: Tensor = ctx.held.pop()
    # On a GPU, the kernel finds out whether they are ones.
    if d_scores.is_cpu and holds_its_values(d_loss):
        factors: Any = d_loss.tolist()
        if factors == 1 or factors == [1] * d_loss.numel():
            return d_scores
    if is_rounded:
        return None
    rows = d_scores.flatten(1, 2).transpose(0, 1) if is_batch_major else d_scores
    values = {"unscaled": rows, "d_loss": d_loss.expand(rows.shape[1])}
    run_unobserved(ENTRIES["scale_gradient"], place_of(rows), values, {"d_scores": rows})
    return d_scores


def scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """scale_gradient in PyTorch's own operations: zero times NaN or infinity is zero."""
    return torch.where((gradient == 0) | (factor == 0), 0, gradient * factor)
